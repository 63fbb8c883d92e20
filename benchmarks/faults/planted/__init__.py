"""Faults planted in real architectures. A trial counts if every fault is a first culprit, and none lies elsewhere."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

import layerglass
from faults.planted import cases, causes, pairings, subtle
from faults.trial import Outcome, Trial, false_alarm, states_cause


def plain_trials() -> Iterator[Trial]:
    return _trials(cases.CASES, with_causes=True)


def subtle_trials() -> Iterator[Trial]:
    return _trials(subtle.CASES, with_causes=False)


def _trials(listed: Iterable[pairings.Case], with_causes: bool) -> Iterator[Trial]:
    for case in listed:
        for pairing in case.pairings:
            run = functools.partial(_run, case, pairing, with_causes and bool(case.faults))
            yield Trial(f"{case.label}/{pairing}", run, bool(case.faults), not case.faults)


def _run(case: pairings.Case, pairing: str, with_causes: bool, folder: Path) -> Outcome:
    pair = pairings.make(case, pairing, folder)
    repro = folder / "repro" if with_causes else None
    report = layerglass.diff(pair.golden, pair.suspect, pair.inputs, backward=pairing == "backward", repro=repro)
    if not case.faults:
        return Outcome(control=false_alarm(report.to_dict()), reports=[report])
    blamed = [getattr(culprit, pair.field) for culprit in report.culprits]
    found = all(places.intersection(blamed[: len(pair.truth)]) for places in pair.truth)
    innocent = [name for name in blamed if not any(name in places for places in pair.truth)]
    wrong = f"{report.verdict}: blamed {blamed[:4]}, planted in {[sorted(places)[:4] for places in pair.truth]}"
    return Outcome(
        fault="" if report.verdict == "diverged" and found and not innocent else wrong,
        reports=[report],
        states_cause=states_cause(report),
        checks=list(causes.checks(case, report)) if with_causes else [],
    )
