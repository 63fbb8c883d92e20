"""Carries a replay of the unrounded traces over to the real ones, to measure what each step's rounding adds."""

from __future__ import annotations

import contextlib
import dataclasses

from layerglass.base.arrays import PLAIN_FLOAT32
from layerglass.base.distance import relative_error, without_padding
from layerglass.locating.anchors import Anchor, Replay
from layerglass.locating.noise.judge import rounding_of
from layerglass.locating.noise.recorded_weights import WithSuspectWeights
from layerglass.locating.noise.unrounded import Unrounded
from layerglass.locating.replay.log import ReplayLog
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import StepError


def remeasure(log: ReplayLog) -> None:
    """The log then holds the real traces, with the same anchors. Each fault stays with the traces that show it best."""
    exact = log.replay
    log.exact = exact if isinstance(exact.suspect, Unrounded) else None
    log.replay = replay = Replay(_as_it_ran(exact.golden), _as_it_ran(exact.suspect))
    golden = replay.golden
    replay.padding = exact.padding
    for value, anchor in sorted(exact.anchors.items()):
        # Integers with no grid cannot stand in for real numbers.
        if golden.real[value] == replay.suspect.real[anchor.counterpart] and value not in golden.trace.grids:
            replay.anchor(value, _measured(log, value, anchor) if golden.producer[value] >= 0 else anchor)
    outputs = golden.trace.graph.outputs, replay.suspect.trace.graph.outputs
    values = {outputs[1][pair.suspect]: outputs[0][pair.golden] for pair in log.pairs}
    log.closing = [_measured(log, values[anchor.counterpart], anchor) for anchor in log.closing]
    for fault in log.faults:
        if not isinstance(exact.suspect, Unrounded) or exact.suspect.kept.isdisjoint([fault.step, *fault.region]):
            fault.replay = exact
        else:
            fault.weights = ()


def _as_it_ran(flow: Dataflow) -> Dataflow:
    if isinstance(flow, WithSuspectWeights):
        return flow.original
    return flow.rounded if isinstance(flow, Unrounded) else flow


def _measured(log: ReplayLog, value: int, anchor: Anchor) -> Anchor:
    replay = log.replay
    if not anchor.verifies or not replay.golden.real[value] or not replay.suspect.real[anchor.counterpart]:
        return anchor
    with contextlib.suppress(StepError):
        own = replay.tensor(value)
        own = grid.real(own) if (grid := replay.golden.trace.grids.get(value)) else own
        theirs = anchor.layout.arrange(replay.suspect.numbers(anchor.counterpart), own.shape)
        if log.excused_padding and replay.padding is not None and without_padding(own, replay.padding) is not None:
            own, theirs = without_padding(own, replay.padding), without_padding(theirs, replay.padding)  # type: ignore[assignment]
        error = relative_error(own, theirs)
        precision = rounding_of(replay, value, anchor.counterpart)[0].precision if error > PLAIN_FLOAT32 else "float32"
        return dataclasses.replace(anchor, error=error, expected=error, precision=precision)
    return anchor
