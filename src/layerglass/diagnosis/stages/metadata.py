"""Names the key in the suspect's file that is behind a cause, once a run with the right value has shown it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from layerglass.base.distance import relative_error
from layerglass.base.errors import LayerglassError
from layerglass.base.printing import percent
from layerglass.diagnosis.stages.locate import Located
from layerglass.graph import ABSENT
from layerglass.locating.anchors import Replay
from layerglass.locating.outputs import Outputs, output_errors
from layerglass.locating.replay.faults import Extent, Fault
from layerglass.report.result import Cause, Culprit
from layerglass.runtimes.corrections import Correctable
from layerglass.runtimes.trace import Kind, StepError, Trace

_KEYS = "metadata"
_LEFT = 0.05
"""A key is the cause if its right value leaves no more than this share of the step's error."""


def with_keys(model: Correctable, located: Located, culprits: list[Culprit], notes: list[str]) -> list[Culprit]:
    suspect = located.log.replay.suspect
    traces: dict[tuple[Any, ...], Trace | None] = {}

    def trace_with(keys: Mapping[str, Any]) -> Trace | None:
        """None unless it takes the same steps."""
        if (known := tuple(keys.items())) not in traces:
            traces[known] = None
            with contextlib.suppress(LayerglassError):
                trace = model.corrected(keys).trace(suspect.feeds, False)
                is_alike = [node.name for node in trace.graph.nodes] == [node.name for node in suspect.steps]
                traces[known] = trace if is_alike else None
        return traces[known]

    def cures(keys: Mapping[str, Any], fault: Fault) -> bool:
        extent = fault.explained or (fault.origin and Extent(fault.origin.pair, frozenset([fault.origin.pair.value])))
        return bool(extent and _cures(trace_with(keys), fault.replay or located.log.replay, extent))

    named, faults = list(culprits), [group[0] for group in located.results.groups]
    shown: dict[str, Cause] = {}
    for index, (culprit, fault) in enumerate(zip(culprits, faults, strict=False)):
        if (cause := culprit.cause) is None:
            continue
        for keys, text in model.corrections(cause.kind, cause.details):
            if not keys or cures(keys, fault):
                details = {**cause.details, _KEYS: dict(keys)} if keys else cause.details
                cause = dataclasses.replace(cause, text=f"{cause.text} {text}", details=details)
                named[index] = _with_cause(culprit, cause)
                shown |= {text: cause} if keys else {}
                break
    # One key may be behind several steps, as a soft cap is behind a division and a multiplication.
    for index, (culprit, fault) in enumerate(zip(culprits, faults, strict=False)):
        if culprit.cause is None and (
            same := next((x for x in shown.values() if cures(x.details[_KEYS], fault)), None)
        ):
            named[index] = _with_cause(culprit, same)
    proven = {key: value for cause in shown.values() for key, value in cause.details[_KEYS].items()}
    if proven and (outcome := _outcome(model, located, proven)):
        notes.append(outcome)
    return named


def _with_cause(culprit: Culprit, cause: Cause) -> Culprit:
    return dataclasses.replace(culprit, cause=cause, explanation=cause.text, pattern=None)


def _cures(other: Trace | None, replay: Replay, extent: Extent) -> bool:
    """Runs the steps around the fault on the inputs that they had, with the other trace's settings and tables."""
    if other is None:
        return False
    replay = replay.without(extent.released)
    suspect, (value, counterpart, layout) = replay.suspect, extent.pair
    made: dict[int, Any] = {ABSENT: None}
    with contextlib.suppress(StepError):
        for step in suspect.cone([counterpart], replay.taken, static=True):
            node, kernel = suspect.steps[step], other.kernels[step]
            if kernel is None:
                return False
            if other.kinds[step] is not Kind.MOVE or not made.keys().isdisjoint(node.inputs):
                inputs = [made[read] if read in made else suspect.tensor(read) for read in node.inputs]
                made.update(zip(node.outputs, kernel(inputs, True), strict=True))
        right, wrong = replay.tensor(value), suspect.tensor(counterpart)
        before, after = (
            relative_error(right, layout.arrange(x, right.shape)) for x in (wrong, made.get(counterpart, wrong))
        )
        return after <= _LEFT * before
    return False


def _outcome(model: Correctable, located: Located, keys: Mapping[str, Any]) -> str | None:
    if located.expected is None or located.error is None:
        return None
    with contextlib.suppress(LayerglassError, StepError):
        outputs = model.corrected(keys).run(located.log.replay.suspect.feeds)
        left, _ = output_errors(located.expected, Outputs.of(outputs), located.log.pairs, located.padding)
        if left is not None:
            return (
                f"The whole suspect ran again in its runtime, with the right {' and '.join(keys)}: "
                f"its output error goes from {percent(located.error)} to {percent(left)}."
            )
    return None
