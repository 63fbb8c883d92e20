"""Runs the suspect again with right values in the place of its culprits' results."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from layerglass.arrays import Array, numpy_dtype
from layerglass.compare.distance import relative_error
from layerglass.compare.outputs import OutputPair, Outputs
from layerglass.compare.repair import Join
from layerglass.compare.replay import Replay
from layerglass.graph import ABSENT
from layerglass.runners.execution import StepError
from layerglass.runners.store import MEMORY_BUDGET, RecentTensors, TensorStore

_ROUNDING = 2.0**-10


def next_joins(replay: Replay, join: Join, pairs: Sequence[OutputPair]) -> list[Join]:
    """The first pairs after a golden value on each path to the outputs, leaving out those that share its twin."""
    golden, outputs = replay.golden, replay.suspect.execution.graph.outputs
    ends = {golden.execution.graph.outputs.get(pair.golden): pair for pair in pairs}
    found, seen, stack = [], {join.value}, [join.value]
    while stack:
        value = stack.pop()
        anchor = replay.anchors.get(value)
        if anchor and value != join.value and anchor.twin != join.twin:
            found.append(Join(value, anchor.twin, anchor.layout))
            continue
        if (pair := ends.get(value)) and pair.layout:
            found.append(Join(value, outputs[pair.suspect], pair.layout))
        later = {made for step in golden.consumers[value] for made in golden.outputs_of(step)} - seen
        seen |= later
        stack += later
    return found


class Mended:
    """A mended value is what the golden's steps give from the suspect's inputs, themselves mended where needed.

    Only the steps that follow from one are taken again. Methods raise StepError.
    """

    def __init__(self, replay: Replay, joins: Iterable[Join], released: Collection[int]) -> None:
        """The golden computes the `released` values itself, since their twins are wrong."""
        self._replay, self._suspect = replay, replay.suspect
        self._released = released
        self._mended = TensorStore()
        self._twins: list[int] = []
        self._recent = RecentTensors(MEMORY_BUDGET // 2)
        self._affected: set[int] = set()
        self._furthest = ABSENT  # No later value has been computed yet.
        for join in sorted(set(joins)):
            self._mend(join)

    def outputs(self) -> Outputs:
        execution = self._suspect.execution
        for guard in sorted(execution.guards & self._affected):
            if not np.array_equal(self._tensor(guard), self._suspect.tensor(guard)):
                if execution.rerun is None or guard < max(self._twins):
                    raise StepError("once mended, the suspect takes other steps")
                return Outputs.of_run(execution.rerun({twin: self._mended.get(twin) for twin in self._twins}))
        return Outputs(Outputs.of_run(execution).shapes, lambda name: self._tensor(execution.graph.outputs[name]))

    def _mend(self, join: Join) -> None:
        replay, suspect = self._replay, self._suspect

        def known(value: int) -> Any:
            anchor = replay.anchors.get(value)
            given = replay.golden.given(value)
            if anchor is None or (given is None and (value == join.value or value in self._released)):
                return given
            tensor, grid = self._tensor(anchor.twin), suspect.execution.grids.get(anchor.twin)
            arranged = anchor.layout.arrange(grid.real(tensor) if grid else tensor, replay.golden.shapes[value])
            return np.asarray(arranged, numpy_dtype(replay.golden.values[value].dtype or "float32"))

        right = replay.golden.evaluate(join.value, known, lambda *_: None, exact=False)
        if right.size != suspect.sizes[join.twin]:
            raise StepError("the golden's result has another size")
        self._twins.append(join.twin)
        self._invalidate(join.twin)
        steps = self._keep(join.twin, join.layout.restore(right, suspect.shapes[join.twin]))
        # A value that overflowed is mended by keeping it in float32, as far as the first result that fits again.
        while steps:
            step = min(steps)
            steps.remove(step)
            node = suspect.steps[step]
            inputs = [None if value == ABSENT else self._tensor(value) for value in node.inputs]
            for value, tensor in zip(node.outputs, suspect.take(step, inputs, exact=True), strict=False):
                steps |= self._keep(value, tensor) if value != ABSENT else set()

    def _keep(self, twin: int, right: Array) -> set[int]:
        """Returns the steps that read it, if it does not fit the suspect's dtype."""
        stored = self._as_stored(twin, right)
        fits = stored.dtype != np.float16 or relative_error(right, stored) <= _ROUNDING
        self._mended.put(twin, stored if fits else right.astype(np.float32))
        return set() if fits else set(self._suspect.consumers[twin])

    def _invalidate(self, twin: int) -> None:
        suspect = self._suspect
        stack, later = [twin], {twin}
        while stack:
            made = {value for step in suspect.consumers[stack.pop()] for value in suspect.outputs_of(step)} - later
            made = {value for value in made if value <= self._furthest or value not in self._affected}
            later |= made
            stack += made
        self._affected |= later
        for value in later:
            self._recent.drop(value)

    def _as_stored(self, twin: int, right: Array) -> Array:
        dtype = numpy_dtype(self._suspect.values[twin].dtype or "float32")
        if (grid := self._suspect.execution.grids.get(twin)) and dtype.kind in "iu":
            right = np.rint(right / grid.scale + grid.zero_point).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(right, dtype, order="C")

    def _tensor(self, value: int) -> Any:
        self._furthest = max(self._furthest, value)
        tensor = self._known(value)
        return self._suspect.evaluate(value, self._known, self._recent.put, exact=False) if tensor is None else tensor

    def _known(self, value: int) -> Any:
        if value in self._mended:
            return self._mended.get(value)
        if value == ABSENT or value in self._affected:
            return self._recent.get(value)
        return self._suspect.tensor(value)
