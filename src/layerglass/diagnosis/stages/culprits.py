"""Turns a replay's faults into culprits, with their causes and, if asked, their reproducers."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Callable

from layerglass.diagnosis.options import Options
from layerglass.diagnosis.stages.defaults import with_argument
from layerglass.locating.replay.faults import Fault
from layerglass.locating.replay.log import ReplayLog
from layerglass.locating.replay.step_results import StepResults
from layerglass.report.result import Culprit
from layerglass.runtimes.trace import Trace


def culprits_of(
    log: ReplayLog,
    results: StepResults,
    options: Options,
    reword: Callable[[Culprit], Culprit] = lambda culprit: culprit,
) -> list[Culprit]:
    if not results.groups:
        return []
    from layerglass.causes.trials import find_causes

    found, results.groups = find_causes(log.replay, results.groups, results.culprits(), options.hypotheses)
    suspect = log.replay.suspect
    found = [with_argument(culprit, group[0], suspect) for culprit, group in zip(found, results.groups, strict=True)]
    culprits = [reword(_with_extent(culprit, group[0])) for culprit, group in zip(found, results.groups, strict=True)]
    trace = suspect.trace
    culprits = [_placed(culprit, trace, group[0].step) for culprit, group in zip(culprits, results.groups, strict=True)]
    if options.reproduce is None:
        return culprits
    return [
        dataclasses.replace(culprit, repro=options.reproduce(log.replay, group[0], culprit))
        for group, culprit in zip(results.groups, culprits, strict=True)
    ]


def _with_extent(culprit: Culprit, fault: Fault) -> Culprit:
    if not fault.extent:
        return culprit
    explanation = f"{culprit.explanation} {fault.extent}"
    cause = culprit.cause and dataclasses.replace(culprit.cause, text=explanation)
    return dataclasses.replace(culprit, explanation=explanation, cause=cause)


def _placed(culprit: Culprit, trace: Trace, step: int) -> Culprit:
    """With the decoder's call and the file that the step belongs to."""
    call = max(bisect.bisect(trace.calls, step) - 1, 0) if trace.calls else None
    file = next((name for first, name in reversed(trace.files) if first <= step), None)
    return dataclasses.replace(culprit, decoding_step=call, file=file)
