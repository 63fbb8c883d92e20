"""Moves blame off a mask or a table that other layers read too, and are right to."""

from __future__ import annotations

import contextlib

from layerglass.base.arrays import FLOAT32_FLOOR
from layerglass.base.distance import relative_error
from layerglass.locating.anchors import Replay
from layerglass.locating.noise.judge import Judgement
from layerglass.locating.replay.faults import Fault
from layerglass.locating.replay.narrowing import Origin
from layerglass.locating.replay.resync import Pair
from layerglass.runtimes.trace import StepError

_MOST_READERS = 4
_CLEAR_HARM = 10


def blame_the_reader(replay: Replay, fault: Fault, noticed: Pair, judgement: Judgement) -> None:
    """If fixing a static value would spoil a layer that agrees, the fault is that this layer reads it."""
    suspect = replay.suspect
    if fault.origin is None or suspect.signal[fault.origin.pair.counterpart]:
        return
    shared = fault.origin.pair
    after, right = _following(replay, shared.counterpart)
    with contextlib.suppress(StepError):
        right = [counterpart for counterpart in right[:_MOST_READERS] if _needs(replay, counterpart, shared, after)]
        if not right:
            return
        others = {step for counterpart in right for step in _steps_to(replay, counterpart)}
        own = [step for step in _steps_to(replay, noticed.counterpart) if step not in others]
        readers = [step for step in own if after.intersection(suspect.reads[step])]
        if not readers:
            return
        fault.step, fault.region, fault.constant, fault.weights = readers[0], readers[:1], None, ()
        fault.scope = suspect.steps[readers[0]].scope
        fault.origin = Origin(noticed, judgement)
        fault.error, fault.expected, fault.precision = judgement.error, judgement.expected, judgement.precision
        fault.golden_node = replay.golden.steps[replay.golden.producer[noticed.value]].name
        other = suspect.steps[suspect.producer[suspect.source[right[0]]]]
        read = next(value for value in suspect.reads[readers[0]] if value in after)
        fault.explanation = (
            f"{suspect.steps[readers[0]].op} reads {suspect.values[read].name}, which is right for "
            f"{'.'.join(other.scope) or other.name}; here the golden reads another mask or table."
        )


def _following(replay: Replay, counterpart: int) -> tuple[set[int], list[int]]:
    """The values computed from a counterpart as far as the next anchors, and those of the anchors that agree."""
    suspect = replay.suspect
    after, stack, right = {counterpart}, [counterpart], []
    while stack:
        for made in {made for step in suspect.consumers[stack.pop()] for made in suspect.outputs_of(step)} - after:
            after.add(made)
            if made not in replay.taken:
                stack.append(made)
            elif replay.anchors[replay.taken[made]].verifies:
                right.append(made)
    return after, sorted(right)


def _steps_to(replay: Replay, counterpart: int) -> list[int]:
    maker = replay.suspect.producer[counterpart]
    return [*replay.suspect.cone(replay.suspect.reads[maker], replay.taken, static=True), maker]


def _needs(replay: Replay, counterpart: int, shared: Pair, after: set[int]) -> bool:
    """With the golden's tensor in the place of the shared one, the counterpart would no longer agree."""
    suspect = replay.suspect
    fixed = shared.layout.restore(replay.tensor(shared.value), suspect.shapes[shared.counterpart])

    def known(value: int) -> object:
        if value == shared.counterpart:
            return fixed.astype(suspect.tensor(value).dtype, order="C")
        return None if value == counterpart or (value in after and value not in replay.taken) else suspect.tensor(value)

    harm = relative_error(
        suspect.tensor(counterpart), suspect.evaluate(counterpart, known, lambda *_: None, exact=False)
    )
    anchor = replay.anchors[replay.taken[counterpart]]
    return harm > _CLEAR_HARM * max(anchor.error, anchor.expected, FLOAT32_FLOOR)
