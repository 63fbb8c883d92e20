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
from layerglass.locating.replay.faults import Extent
from layerglass.report.result import Culprit
from layerglass.runtimes.corrections import Correctable
from layerglass.runtimes.trace import StepError, Trace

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

    named, proven = list(culprits), {}
    for index, (culprit, group) in enumerate(zip(culprits, located.results.groups, strict=False)):
        cause, fault = culprit.cause, group[0]
        if cause is None or fault.explained is None:
            continue
        for keys, text in model.corrections(cause.kind, cause.details):
            if not keys or _cures(trace_with(keys), fault.replay or located.log.replay, fault.explained):
                details = {**cause.details, "metadata": dict(keys)} if keys else cause.details
                cause = dataclasses.replace(cause, text=f"{cause.text} {text}", details=details)
                named[index] = dataclasses.replace(culprit, cause=cause, explanation=cause.text)
                proven.update(keys)
                break
    if proven and (outcome := _outcome(model, located, proven)):
        notes.append(outcome)
    return named


def _cures(other: Trace | None, replay: Replay, extent: Extent) -> bool:
    """Runs the steps around the fault on the inputs that they had, with the other trace's settings and tables."""
    if other is None:
        return False
    replay = replay.without(extent.released)
    suspect, (value, counterpart, layout) = replay.suspect, extent.pair
    made: dict[int, Any] = {ABSENT: None}
    with contextlib.suppress(StepError):
        for step in suspect.cone([counterpart], replay.taken):
            reads = list(zip(suspect.steps[step].inputs, other.graph.nodes[step].inputs, strict=False))
            for own, theirs in reads:
                if own not in made:
                    table = other.graph.values[theirs]
                    made[own] = table.load() if table.auxiliary and table.load else suspect.tensor(own)
            if (kernel := other.kernels[step]) is None:
                return False
            made.update(zip(suspect.steps[step].outputs, kernel([made[own] for own, _ in reads], True), strict=True))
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
                f"The suspect ran again as deployed, with the right {' and '.join(keys)}: "
                f"its output error goes from {percent(located.error)} to {percent(left)}."
            )
    return None
