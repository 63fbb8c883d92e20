"""Turns integer products whose sums are not exact into faults.

Such a step is wrong on its own evidence, so the replay runs it exactly and need not look for it. That also keeps the
replay in step where one layer after another is off by about as much as its rounding.
"""

from __future__ import annotations

from layerglass.base.arrays import Array
from layerglass.base.distance import relative_error
from layerglass.locating.anchors import Replay
from layerglass.locating.noise.judge import Judgement
from layerglass.locating.noise.unrounded import Unrounded
from layerglass.locating.replay.blame import blame
from layerglass.locating.replay.log import ReplayLog
from layerglass.locating.replay.narrowing import Origin
from layerglass.locating.replay.resync import Pair
from layerglass.runtimes.trace import StepError

_LEAST_SHARE = 0.25
"""Of the layer's rounding. A smaller error adds 3% to that, and fewer bits to avoid it would cost more."""


def blame_wrong_sums(log: ReplayLog) -> None:
    """`log` has been carried over to the real traces."""
    if log.exact is None or not isinstance(exact := log.exact.suspect, Unrounded):
        return
    replay, suspect = log.replay, log.replay.suspect
    blamed = {step for fault in log.faults for step in (fault.step, *fault.region)}
    for step in sorted((exact.wrong_sums.keys() & suspect.used_steps) - blamed):
        (made,) = suspect.outputs_of(step)
        try:
            pair = _next_pair(replay, made)
            alone = replay.without([pair.value])
            judgement = _measured(alone, pair, {made: exact.wrong_sums[step]()}, replay.anchors[pair.value].precision)
        except StepError:
            log.unjudged.append(made)
            continue
        if not judgement.passed:
            fault = blame(alone, origin := Origin(pair, judgement))
            fault.step, fault.region, fault.has_wrong_sums = step, [step], True
            fault.explanation = f"{suspect.steps[step].op} adds products of integers, and its sums are not exact."
            fault.origin, fault.noticed = origin, pair
            log.add(pair.value, [fault])


def _next_pair(replay: Replay, made: int) -> Pair:
    """The first anchor that follows from a value of the suspect. Raises StepError."""
    suspect, pending = replay.suspect, {made}
    while pending:
        pending.remove(counterpart := min(pending))
        if (value := replay.taken.get(counterpart)) is not None:
            return Pair(value, counterpart, replay.anchors[value].layout)
        pending.update(later for step in suspect.consumers[counterpart] for later in suspect.outputs_of(step))
    raise StepError("nothing that follows from it was compared")


def _measured(replay: Replay, pair: Pair, right: dict[int, Array], precision: str) -> Judgement:
    """With the right sums, what is left is the layer's rounding. Raises StepError."""
    suspect = replay.suspect
    own, theirs = replay.tensor(pair.value), replay.as_golden(*pair)
    fixed, grid = suspect.value_if(pair.counterpart, right, replay.taken), suspect.trace.grids.get(pair.counterpart)
    fixed = pair.layout.arrange(grid.real(fixed) if grid else fixed, own.shape)
    rounding = relative_error(own, fixed)
    is_harmless = relative_error(fixed, theirs) <= _LEAST_SHARE * rounding
    return Judgement(relative_error(own, theirs), rounding, rounding, is_harmless, precision)
