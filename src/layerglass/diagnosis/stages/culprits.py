"""Turns a replay's findings into culprits, with their causes and, if asked, their reproducers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from layerglass.diagnosis.options import Options
from layerglass.locating.replay.evidence import Evidence
from layerglass.locating.replay.ledger import Ledger
from layerglass.report.result import Culprit


def culprits_of(
    ledger: Ledger, evidence: Evidence, options: Options, reword: Callable[[Culprit], Culprit] = lambda culprit: culprit
) -> list[Culprit]:
    if not evidence.groups:
        return []
    from layerglass.causes.trials import find_causes

    found, evidence.groups = find_causes(ledger.replay, evidence.groups, evidence.culprits(), options.hypotheses)
    culprits = list(map(reword, found))
    if options.reproduce is None:
        return culprits
    return [
        dataclasses.replace(culprit, repro=options.reproduce(ledger.replay, group[0], culprit))
        for group, culprit in zip(evidence.groups, culprits, strict=True)
    ]
