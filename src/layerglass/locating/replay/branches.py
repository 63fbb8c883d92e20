"""Follows the golden where the suspect's values send it another way: down a branch, or to other experts."""

from __future__ import annotations

from layerglass.base.arrays import PLAIN_FLOAT32, Array
from layerglass.base.distance import relative_error
from layerglass.graph import ABSENT
from layerglass.locating.anchors import Replay
from layerglass.runtimes.dataflow import Dataflow

_MOST_RERUNS = 400


class Decisions:
    def __init__(self) -> None:
        self._pins: dict[int, Array] = {}
        self._reruns = 0

    def retraced(self, replay: Replay, guard: int) -> Dataflow | None:
        """The golden traced anew, if `guard` is no longer what it was traced with. Raises StepError."""
        golden = replay.golden
        now, traced = replay.tensor(guard), golden.trace.store.get(guard)
        if now.shape != traced.shape or relative_error(traced, now) <= (PLAIN_FLOAT32 if golden.real[guard] else 0):
            return None
        if self._reruns >= _MOST_RERUNS:
            return None
        self._reruns += 1
        pins = {pinned: tensor for pinned, tensor in self._pins.items() if pinned < guard}
        pins.update((choice, replay.tensor(choice)) for choice in _choices_behind(golden, guard))
        if (retraced := golden.retraced(pins)) is None:
            return None
        shared = golden.producer[guard] + 1
        if [node.op for node in retraced.steps[:shared]] != [node.op for node in golden.steps[:shared]]:
            return None
        self._pins = pins
        return retraced


def _choices_behind(golden: Dataflow, guard: int) -> set[int]:
    """The indices and flags that the guard was worked out from, which must agree with it."""
    found, stack = {guard}, [guard]
    while stack:
        for read in golden.reads[golden.producer[stack.pop()]]:
            if golden.signal[read] and not golden.real[read] and golden.producer[read] != ABSENT and read not in found:
                found.add(read)
                stack.append(read)
    return found
