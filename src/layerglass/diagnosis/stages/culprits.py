"""Turns a replay's faults into culprits, with their causes and, if asked, their reproducers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from layerglass.diagnosis.options import Options
from layerglass.locating.replay.log import ReplayLog
from layerglass.locating.replay.step_results import StepResults
from layerglass.report.result import Culprit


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
    culprits = list(map(reword, found))
    if options.reproduce is None:
        return culprits
    return [
        dataclasses.replace(culprit, repro=options.reproduce(log.replay, group[0], culprit))
        for group, culprit in zip(results.groups, culprits, strict=True)
    ]
