"""How much of the output error each layer's rounding makes.

The golden runs with each layer's recorded error added in, which gives the suspect's outputs. Then one layer's error
is left out at a time, and the outputs move by that layer's part.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerglass.base.arrays import PLAIN_FLOAT32, Array, widened
from layerglass.base.distance import MASKED_BELOW, comparable, norm, ratio, without_padding
from layerglass.graph import ABSENT
from layerglass.locating.anchors import Anchor
from layerglass.locating.replay.log import ReplayLog
from layerglass.runtimes.low_precision import LowPrecision, Part
from layerglass.runtimes.store import TensorStore

MOST_RUNS = 200
"""Each costs half a run of the golden. More layers than this are measured in groups of neighbours."""


@dataclass(slots=True)
class Layer:
    part: Part
    """The part that it is named after."""
    needs: frozenset[str]
    """The parts to keep in float to be rid of its error."""
    error: float = 0.0
    """As a share of its own result."""
    energy: float = 0.0
    """The squared distance by which it moves the outputs."""
    values: list[int] = field(default_factory=list)


def measure_layers(log: ReplayLog, low: LowPrecision, progress: Callable[[int, int], None]) -> list[Layer]:
    """In execution order. Raises StepError."""
    run = _RunWithErrors(log)
    layers = _layers(low, run)
    size = math.ceil(len(layers) / MOST_RUNS)
    for start in range(0, len(layers), size or 1):
        progress(start, len(layers))
        group = layers[start : start + size]
        energy = run.moved_without({value for layer in group for value in layer.values})
        for layer in group:
            layer.energy = energy * layer.error**2 / sum(other.error**2 for other in group)
    return layers


def _layers(low: LowPrecision, run: _RunWithErrors) -> list[Layer]:
    suspect = low.suspect
    counterparts = {anchor.counterpart for anchor in run.anchors.values()}
    layers: dict[frozenset[str], Layer] = {}
    latest = None
    for value, error in run.sizes.items():
        counterpart = run.anchors[value].counterpart
        steps = suspect.cone([counterpart], counterparts - {counterpart}, static=True)
        if needs := low.to_keep(steps):
            own = [low.parts[step] for step in steps if step in low.parts]
            own = own or [part for part in low.parts.values() if part.name in needs][:1]
            latest = layers.setdefault(needs, Layer(max(own[::-1], key=lambda part: part.weights), needs))
        if latest:  # A step that does not round only makes up for a match that sits a little early or late.
            latest.values.append(value)
            latest.error = max(latest.error, error if needs else 0.0)
    return list(layers.values())


class _RunWithErrors:
    def __init__(self, log: ReplayLog) -> None:
        self._replay = replay = log.replay
        self._golden = golden = replay.golden
        self._padding = replay.padding if log.excused_padding else None
        self.anchors = dict(replay.anchors)
        self._outputs = []
        for pair in log.pairs:
            value, counterpart = (
                golden.trace.graph.outputs[pair.golden],
                replay.suspect.trace.graph.outputs[pair.suspect],
            )
            if pair.layout is not None and golden.real[value]:
                self.anchors.setdefault(value, Anchor(counterpart, pair.layout))
                self._outputs.append(value)
        self._tensors, self._errors = TensorStore(), TensorStore()
        self.sizes: dict[int, float] = {}
        """For each golden value at which the suspect rounds, the relative error."""
        self._steps = golden.cone(self._outputs, ())
        self._last_read = {value: step for step in self._steps for value in golden.reads[step]}
        for step in self._steps:
            for value, tensor in self._take(step, {}) if golden.reads[step] else ():
                self._tensors.put(value, self._as_suspect(value, tensor) if value in self.anchors else tensor)

    def moved_without(self, values: set[int]) -> float:
        """Choices such as routing stay as they are, since the recorded steps follow from them."""
        golden, changed = self._golden, dict[int, Any]()
        for step in self._steps:
            if values.isdisjoint(golden.steps[step].outputs) and not any(v in changed for v in golden.reads[step]):
                continue
            for value, tensor in self._take(step, changed):
                if value in self._errors and value not in values:
                    changed[value] = np.asarray(tensor + self._errors.get(value), tensor.dtype)
                elif golden.real[value]:
                    changed[value] = tensor
            for value in golden.reads[step]:
                if self._last_read[value] == step and value not in self._outputs:
                    changed.pop(value, None)
        moves = [
            self._distance(self._tensors.get(value), changed[value]) for value in self._outputs if value in changed
        ]
        return sum(move * move for move in moves if math.isfinite(move))

    def _take(self, step: int, changed: Mapping[int, Any]) -> list[tuple[int, Any]]:
        node = self._golden.steps[step]
        inputs = [changed[value] if value in changed else self._tensor(value) for value in node.inputs]
        results = zip(node.outputs, self._golden.take(step, inputs), strict=False)
        return [(value, tensor) for value, tensor in results if value != ABSENT]

    def _tensor(self, value: int) -> Any:
        if value == ABSENT:
            return None
        return self._tensors.get(value) if value in self._tensors else self._replay.tensor(value)

    def _as_suspect(self, value: int, computed: Array) -> Array:
        theirs = self._replay.as_golden(value, self.anchors[value].counterpart, self.anchors[value].layout)
        if not self._golden.real[value] or computed.dtype.kind == "c":
            return theirs
        error = widened(theirs) - widened(computed)
        counts = np.isfinite(error) & ((widened(theirs) > MASKED_BELOW) | (widened(computed) > MASKED_BELOW))
        error = np.where(counts, error, 0)
        size = ratio(norm(error), norm(np.where(counts, widened(computed), 0)))
        if size <= PLAIN_FLOAT32:
            return computed
        self._errors.put(value, error)
        self.sizes[value] = size
        return np.asarray(computed + error, computed.dtype)

    def _distance(self, first: Any, second: Any) -> float:
        if self._padding is not None and (real := without_padding(first, self._padding)) is not None:
            first, second = real, without_padding(second, self._padding)
        first, second = comparable(first, second)
        return norm(first - second)
