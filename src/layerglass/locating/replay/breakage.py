"""Makes sure that a NaN or Inf in the outputs is blamed on the step that first makes it.

The replay can miss that step: its NaN may lie at padded positions and spread only later, or it may not arise once
the rounding is taken out.
"""

from __future__ import annotations

import math

import numpy as np

from layerglass.base.arrays import widened
from layerglass.base.distance import without_padding
from layerglass.graph import ABSENT
from layerglass.locating.anchors import Replay
from layerglass.locating.noise.judge import Judgement
from layerglass.locating.outputs import OutputPair
from layerglass.locating.replay.descriptions import describe_breakage
from layerglass.locating.replay.faults import Fault
from layerglass.locating.replay.log import ReplayLog
from layerglass.locating.replay.narrowing import Origin
from layerglass.locating.replay.nonfinite import count_broken, first_broken
from layerglass.locating.replay.resync import Pair


def blame_breakage(log: ReplayLog) -> None:
    replay, suspect = log.replay, log.replay.suspect
    ends = [suspect.trace.graph.outputs[pair.suspect] for pair in log.pairs if _is_broken(replay, pair)]
    step = first_broken(suspect, [suspect.producer[end] for end in ends if suspect.producer[end] != ABSENT])
    if step is None:
        return
    made = suspect.outputs_of(step)
    needs_rounding = log.exact is not None and not any(count_broken(log.exact.suspect, value) for value in made)
    # The replay may have met the NaN layers later, where its cause cannot be seen.
    met_later = log.drop(lambda fault: fault.breaks and fault.step == step and step not in fault.region)
    # An earlier fault may have sent this step values on which the golden's breaks too.
    may_follow = not (needs_rounding or met_later)
    if any(step in fault.region or (may_follow and fault.step <= step) for fault in log.faults):
        return
    fault = Fault(step, suspect.steps[step].scope, [step], math.inf, 0.0, describe_breakage(suspect, step), breaks=True)
    fault.precision = suspect.values[made[0]].dtype or "float32"
    if pair := _next_pair(replay, made):
        fault.origin, fault.noticed = Origin(pair, Judgement(math.inf, 0.0, 0.0, False, fault.precision)), pair
        fault.replay = replay.without(())
        fault.replay.padding = None
    log.add(ABSENT, [fault])


def _is_broken(replay: Replay, pair: OutputPair) -> bool:
    """At a real position, where the golden's output is finite."""
    golden, suspect = replay.golden, replay.suspect
    value, counterpart = golden.trace.graph.outputs[pair.golden], suspect.trace.graph.outputs[pair.suspect]
    if (
        pair.layout is None
        or golden.sizes[value] != suspect.sizes[counterpart]
        or not count_broken(suspect, counterpart)
    ):
        return False
    own = widened(golden.tensor(value))
    broken = np.isfinite(own) & ~np.isfinite(
        widened(pair.layout.arrange(suspect.numbers(counterpart), golden.shapes[value]))
    )
    real = None if replay.padding is None else without_padding(broken, replay.padding)
    return bool((broken if real is None else real).any())


def _next_pair(replay: Replay, values: list[int]) -> Pair | None:
    suspect = replay.suspect
    pending = set(values)
    while pending:
        pending.remove(counterpart := min(pending))
        if (value := replay.taken.get(counterpart)) is not None:
            return Pair(value, counterpart, replay.anchors[value].layout)
        pending.update(made for step in suspect.consumers[counterpart] for made in suspect.outputs_of(step))
    return None
