"""Hypotheses about a layer that does the work of several, such as one projection for Q, K and V."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.distance import relative_error
from layerglass.causes.scene import Guess, Scene
from layerglass.causes.segment import Segment
from layerglass.causes.wiring import before_bias, maker_name
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.runtimes.dataflow import Dataflow

_MOST_PARTS = 3


class _Packing(NamedTuple):
    order: tuple[int, ...]
    groups: int
    """Each holds a slice of every part. With one group, the parts follow each other whole."""

    def pack(self, parts: list[Array]) -> Array:
        rows = len(parts[0])
        return np.concatenate([parts[i].reshape(rows, self.groups, -1) for i in self.order], -1).reshape(rows, -1)

    @property
    def text(self) -> str:
        return "one after the other" if self.groups == 1 else f"head by head, in {self.groups} groups"


class _Fused(NamedTuple):
    step: int
    result: int
    held: Array
    """That result, with a row for each token."""
    names: list[str]
    parts: list[Array]
    """The results of the other side's layers."""


def other_packing(scene: Scene) -> Iterator[Guess]:
    """One side has the fused layer and the other its parts. The results are all there, but are read from elsewhere."""
    for segment, split in ((scene.suspect, scene.golden), (scene.golden, scene.suspect)) if not scene.backward else ():
        for fused in _fused_layers(segment, split):
            packings = _packings([part.shape[1] for part in fused.parts])
            first_rows = [part[:8] for part in fused.parts]
            errors = [relative_error(fused.held[:8], packing.pack(first_rows)) for packing in packings]
            if min(errors) > max(scene.noise, 1e-5):
                continue
            stored = packings[int(np.argmin(errors))]
            name, names = maker_name(segment.flow, fused.result), [fused.names[index] for index in stored.order]
            for read in (packing for packing in packings if packing != stored):
                tensor = read.pack(fused.parts).reshape(segment.flow.shapes[fused.result])
                yield _guess(scene, segment, name, names, stored, read, _result_with(segment, fused.result, tensor))


def _fused_layers(segment: Segment, split: Segment) -> Iterator[_Fused]:
    """The segment's layers that give as many numbers as some layers of `split` that read one input."""
    for step, layer in itertools.product(_layers(segment), _layers(split)):
        result, layers = _with_bias(segment.flow, step), _side_by_side(split.flow, layer)
        values = [_with_bias(split.flow, other) for other in layers]
        rows = {split.flow.shapes[value][:-1] for value in values}
        fits = len(rows) == 1 and sum(split.flow.sizes[value] for value in values) == segment.flow.sizes[result]
        if fits and 1 < len(layers) <= _MOST_PARTS and segment.flow.sizes[result]:
            count = math.prod(rows.pop())
            parts = [_computed(split, other).reshape(count, -1) for other in layers]
            names = [maker_name(split.flow, value) for value in values]
            yield _Fused(step, result, _computed(segment, step).reshape(count, -1), names, parts)


def _computed(segment: Segment, layer: int) -> Array:
    """From the layer's input, since the replay may have put the suspect's wrong result in its place."""
    own = segment.flow.outputs_of(layer)[0], _with_bias(segment.flow, layer)

    def known(value: int) -> Array | None:
        return None if value in own else segment.tensor(value)

    return widened(segment.flow.evaluate(own[1], known, lambda *_: None, exact=False))


def _result_with(segment: Segment, whole: int, tensor: Array) -> Array | None:
    """The segment may start from slices of the fused result, if each is right for some other use."""
    flow, steps = segment.flow, set(segment.steps)
    starts = {read for step in steps for read in flow.reads[step] if flow.producer[read] not in steps}
    slices = [value for value in starts if flow.source[value] == whole != value]
    values = {value: flow.value_if(value, {whole: tensor.astype(flow.tensor(whole).dtype)}, ()) for value in slices}
    return segment.result_if({}, {whole: tensor, **values})


def _guess(
    scene: Scene, fused: Segment, name: str, names: list[str], stored: _Packing, read: _Packing, result: Array | None
) -> Guess:
    # A scene may show only one part, so the order in which the others are read is not known.
    how = read.text if read.groups != stored.groups else "in another order"
    parts = f"{', '.join(names[:-1])} and {names[-1]}"
    details = {"layers": names, "stored_groups": stored.groups, "read_groups": read.groups}
    if fused is scene.suspect:
        text = f"The fused layer {name} holds the golden's {parts} {stored.text}, but its result is read {how}."
        return Guess("fused-order", text, result, details, reference=scene.golden.result)
    text = f"The layers {parts} were cut from the golden's fused {name} {stored.text}, but the golden reads it {how}."
    return Guess("fused-order", text, result, details)


def _packings(widths: list[int]) -> list[_Packing]:
    """A head has at least two channels."""
    common = math.gcd(*widths)
    counts = [groups for groups in range(1, common // 2 + 1) if common % groups == 0]
    return [_Packing(order, groups) for order in itertools.permutations(range(len(widths))) for groups in counts]


def _layers(segment: Segment) -> list[int]:
    """Those in the segment, and those whose results it starts from."""
    flow = segment.flow
    values = [segment.target, *(read for operation in segment.operations for read in flow.reads[operation.step])]
    steps = {before_bias(flow, flow.producer[flow.source[value]]) for value in values if flow.signal[value]}
    return [step for step in sorted(steps) if step != ABSENT and flow.is_layer(step)][-_MOST_PARTS:]


def _with_bias(flow: Dataflow, layer: int) -> int:
    made = flow.outputs_of(layer)[0]
    for step in flow.consumers[made]:
        if flow.canonical[step] is Op.ADD and any(map(flow.is_weight, flow.reads[step])):
            return flow.outputs_of(step)[0]
    return made


def _side_by_side(flow: Dataflow, layer: int) -> list[int]:
    """All the layers that read what this one reads."""
    stack = [flow.source[read] for read in flow.reads[layer] if flow.signal[read]][:1]
    layers = set()
    while stack:
        for step in flow.consumers[stack.pop()]:
            if flow.is_layer(step):
                layers.add(step)
            elif not flow.works[step]:
                stack += flow.outputs_of(step)
    return sorted(layers)
