"""Runs the suspect again with right values in the place of its culprits' results."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.base.distance import relative_error
from layerglass.graph import ABSENT
from layerglass.locating.anchors import Replay
from layerglass.locating.outputs import OutputPair, Outputs
from layerglass.locating.replay.resync import Pair
from layerglass.runtimes.store import RecentTensors, TensorStore
from layerglass.runtimes.trace import OUTLIER_SHARE, StepError

_ROUNDING = 2.0**-10


def next_pairs(replay: Replay, pair: Pair, output_pairs: Sequence[OutputPair]) -> list[Pair]:
    """The first pairs after a golden value on each path to the outputs, except those that share its counterpart."""
    golden, outputs = replay.golden, replay.suspect.trace.graph.outputs
    ends = {golden.trace.graph.outputs.get(output.golden): output for output in output_pairs}
    found, seen, stack = [], {pair.value}, [pair.value]
    while stack:
        value = stack.pop()
        anchor = replay.anchors.get(value)
        if anchor and value != pair.value and anchor.counterpart != pair.counterpart:
            found.append(Pair(value, anchor.counterpart, anchor.layout))
            continue
        if (output := ends.get(value)) and output.layout:
            found.append(Pair(value, outputs[output.suspect], output.layout))
        later = {made for step in golden.consumers[value] for made in golden.outputs_of(step)} - seen
        seen |= later
        stack += later
    return found


class FixedRun:
    """A fixed value is what the golden's steps give from the suspect's inputs, themselves fixed where needed.

    Only the steps that follow from one are taken again. Methods raise StepError.
    """

    def __init__(self, replay: Replay, pairs: Iterable[Pair], released: Collection[int]) -> None:
        """The golden computes the `released` values itself, since their counterparts are wrong."""
        self._replay, self._suspect = replay, replay.suspect
        self._released = released
        self._fixed = TensorStore()
        self._counterparts: list[int] = []
        self._recent = RecentTensors(1 / 2)
        self._affected: set[int] = set()
        self.is_cut_off = False
        """A right value does not fit its quantizer's range, which was calibrated on the wrong one."""
        self._furthest = ABSENT  # No later value has been computed yet.
        for pair in sorted(set(pairs)):
            self._fix(pair)

    def outputs(self) -> Outputs:
        trace = self._suspect.trace
        for guard in sorted(trace.guards & self._affected):
            if not np.array_equal(self._tensor(guard), self._suspect.tensor(guard)):
                fixed = {counterpart: self._fixed.get(counterpart) for counterpart in self._counterparts}
                if guard < max(fixed) or (retraced := self._suspect.retraced(fixed)) is None:
                    raise StepError("once fixed, the suspect takes other steps")
                return Outputs.of_run(retraced.trace)
        return Outputs(Outputs.of_run(trace).shapes, lambda name: self._tensor(trace.graph.outputs[name]))

    def _fix(self, pair: Pair) -> None:
        replay, suspect = self._replay, self._suspect

        def known(value: int) -> Any:
            anchor = replay.anchors.get(value)
            given = replay.golden.given(value)
            if anchor is None or (given is None and (value == pair.value or value in self._released)):
                return given
            tensor, grid = self._tensor(anchor.counterpart), suspect.trace.grids.get(anchor.counterpart)
            arranged = anchor.layout.arrange(grid.real(tensor) if grid else tensor, replay.golden.shapes[value])
            return np.asarray(arranged, numpy_dtype(replay.golden.values[value].dtype or "float32"))

        right = replay.golden.evaluate(pair.value, known, lambda *_: None, exact=False)
        if right.size != suspect.sizes[pair.counterpart]:
            raise StepError("the golden's result has another size")
        self._counterparts.append(pair.counterpart)
        self._invalidate(pair.counterpart)
        steps = self._keep(pair.counterpart, pair.layout.restore(right, suspect.shapes[pair.counterpart]))
        # A value that overflowed is fixed by keeping it in float32, as far as the first result that fits again.
        while steps:
            step = min(steps)
            steps.remove(step)
            node = suspect.steps[step]
            inputs = [None if value == ABSENT else self._tensor(value) for value in node.inputs]
            for value, tensor in zip(node.outputs, suspect.take(step, inputs, exact=True), strict=False):
                steps |= self._keep(value, tensor) if value != ABSENT else set()

    def _keep(self, counterpart: int, right: Array) -> set[int]:
        """Returns the steps that read it, if it does not fit the suspect's dtype."""
        stored = self._as_stored(counterpart, right)
        fits = stored.dtype != np.float16 or relative_error(right, stored) <= _ROUNDING
        self._fixed.put(counterpart, stored if fits else right.astype(np.float32))
        return set() if fits else set(self._suspect.consumers[counterpart])

    def _invalidate(self, counterpart: int) -> None:
        suspect = self._suspect
        stack, later = [counterpart], {counterpart}
        while stack:
            made = {value for step in suspect.consumers[stack.pop()] for value in suspect.outputs_of(step)} - later
            made = {value for value in made if value <= self._furthest or value not in self._affected}
            later |= made
            stack += made
        self._affected |= later
        for value in later:
            self._recent.drop(value)

    def _as_stored(self, counterpart: int, right: Array) -> Array:
        dtype = numpy_dtype(self._suspect.values[counterpart].dtype or "float32")
        if (grid := self._suspect.trace.grids.get(counterpart)) and dtype.kind in "iu":
            levels = np.rint(right / grid.scale + grid.zero_point)
            right = levels.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
            self.is_cut_off |= bool((np.abs(levels - right) > 1).mean() > OUTLIER_SHARE)
        return np.asarray(right, dtype, order="C")

    def _tensor(self, value: int) -> Any:
        self._furthest = max(self._furthest, value)
        tensor = self._known(value)
        return self._suspect.evaluate(value, self._known, self._recent.put, exact=False) if tensor is None else tensor

    def _known(self, value: int) -> Any:
        if value in self._fixed:
            return self._fixed.get(value)
        if value == ABSENT or value in self._affected:
            return self._recent.get(value)
        return self._suspect.tensor(value)
