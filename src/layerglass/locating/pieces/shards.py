"""Finds the layers of one model whose weights are slices of one of the other's, as tensor parallelism cuts them."""

from __future__ import annotations

import contextlib
from collections import Counter

from layerglass.base.layouts import likely_layouts
from layerglass.base.pieces import find_slice
from layerglass.graph.operators import Op
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import StepError

_ALIKE = 0.7
"""The cosine of two samples of 64: over five standard deviations of that of unrelated weights."""
_UNLIKE = (1 - _ALIKE) ** 0.5
_NEAREST_LAYERS = 96
_MISSES_TO_GIVE_UP = 12


def weight_of(flow: Dataflow, step: int) -> int | None:
    """The largest weight that a step applies to signal: as it is stored, or the part of it that the step reads."""
    made = flow.outputs_of(step)
    if not flow.works[step] or not made or not flow.signal[made[0]]:
        return None
    weights = [read for read in flow.reads[step] if flow.is_weight(read)]
    return flow.whole(max(weights, key=flow.sizes.__getitem__)) if weights else None


def is_whole_weight(flow: Dataflow, weight: int, other: Dataflow) -> bool:
    """The other model has about the same tensor, in any layout."""
    with contextlib.suppress(StepError):
        rivals = {one for _, one in _layers(other) if other.sizes[one] == flow.sizes[weight]}
        found = (likely_layouts(flow.numbers(weight), other.numbers(one)) for one in sorted(rivals))
        return any(unlike < _UNLIKE for options in found for unlike, _ in options)
    return False


def shard_families(flow: Dataflow, other: Dataflow) -> list[tuple[int, ...]]:
    """Each holds the steps that share out one of the other model's layers. Only samples of the weights are read."""
    own, theirs = _layers(flow), _layers(other)
    if len(own) <= len(theirs):
        return []
    sizes = Counter(flow.sizes[weight] for _, weight in own), Counter(other.sizes[weight] for _, weight in theirs)
    spare, lacking = sizes[0] - sizes[1], sizes[1] - sizes[0]
    # The parts of a fused layer are matched one by one, where its model splits the result.
    theirs = [(step, whole) for step, whole in theirs if not _is_fused(other, step)]
    if not any(other.sizes[whole] in lacking for _, whole in theirs):
        return []
    free = {step: weight for step, weight in own if flow.sizes[weight] in spare}
    found: list[tuple[list[int], int]] = []
    position = misses = 0
    for _, whole in theirs:
        if misses >= _MISSES_TO_GIVE_UP and not found:
            break
        steps, left = [], other.sizes[whole]
        for shard in sorted(sorted(free, key=lambda shard: abs(shard - position))[:_NEAREST_LAYERS]):
            if flow.sizes[free[shard]] <= left and _is_slice(flow, free[shard], other, whole):
                steps.append(shard)
                left -= flow.sizes[free.pop(shard)]
        if steps:
            found.append((steps, left))
            position = steps[-1]
        misses += not steps
    for steps, left in found:  # One shard may be so wrong that its values do not show where it belongs.
        if fitting := [step for step, weight in free.items() if flow.sizes[weight] == left]:
            steps.append(min(fitting, key=lambda step: _distance(flow, step, steps)))
            del free[steps[-1]]
    return [tuple(sorted(steps)) for steps, _ in found if len(steps) > 1]


def _distance(flow: Dataflow, step: int, steps: list[int]) -> tuple[bool, int]:
    return flow.steps[step].source != flow.steps[steps[0]].source, min(abs(step - other) for other in steps)


def _layers(flow: Dataflow) -> list[tuple[int, int]]:
    steps = filter(flow.is_layer, range(flow.trace.backward_from or len(flow.steps)))
    return [(step, weight) for step in steps if (weight := weight_of(flow, step)) is not None]


def _is_fused(flow: Dataflow, step: int) -> bool:
    stack = flow.outputs_of(step)[:1]
    size = flow.sizes[stack[0]]
    while stack:
        for reader in flow.consumers[stack.pop()]:
            adds_bias = flow.canonical[reader] is Op.ADD and not all(flow.signal[read] for read in flow.reads[reader])
            for made in () if flow.works[reader] and not adds_bias else flow.outputs_of(reader):
                if flow.sizes[made] < size:
                    return True
                if flow.sizes[made] == size:
                    stack.append(made)
    return False


def _is_slice(flow: Dataflow, weight: int, other: Dataflow, whole: int) -> bool:
    shape, whole_shape = flow.shapes[weight], other.shapes[whole]
    if len(shape) != len(whole_shape) or flow.sizes[weight] >= other.sizes[whole] or not {*shape} & {*whole_shape}:
        return False
    with contextlib.suppress(StepError):
        piece, tensor = flow.numbers(weight), other.numbers(whole)
        found = (find_slice(tensor, one) for one in ((piece, piece.T) if piece.ndim == 2 else (piece,)))
        return any(one is not None and one.cosine > _ALIKE for one in found)
    return False
