"""One report from the outcomes of all steps and ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from layerglass.base.printing import counted
from layerglass.formats.calls import Place
from layerglass.graph import Graph
from layerglass.locating.recorded.outcome import Outcome, merged
from layerglass.locating.recorded.ranks import Ruling
from layerglass.locating.verdict import PASSING, WORST_FIRST
from layerglass.report.result import Report


def leading(rulings: Sequence[Ruling]) -> Ruling:
    """The first step and rank with the worst verdict."""
    return min(rulings, key=lambda ruling: (WORST_FIRST.index(ruling.verdict), ruling.inherits))


def report_of(
    rulings: Sequence[Ruling],
    shown: Outcome,
    routes: Sequence[dict[str, Any]],
    labels: tuple[str, str],
    lacking: Sequence[str],
) -> Report:
    """`shown` is the outcome of the leading ruling, in full. `lacking` are the places that only one side has."""
    first = leading(rulings)
    culprits = [culprit for _, culprit in merged(entry for ruling in rulings for entry in ruling.culprits)]
    several = len(rulings) > 1
    if culprits:
        headline = f"{counted(len(culprits), 'fault')}." + f" The first is in {shown.place}." * several
    elif first.verdict == "match" and several:
        headline = f"{first.reason} That holds for all {len(rulings)} steps and ranks."
    else:
        headline = f"In {shown.place}: {first.reason}" if several else first.reason
    return Report(
        verdict=first.verdict,
        headline=headline,
        output_error=shown.output_error,
        coverage=shown.coverage,
        culprits=culprits,
        contributors=shown.contributors,
        not_compared=[*shown.not_compared, *lacking],
        notes=[*_route_notes(routes), *shown.notes],
        outputs=shown.outputs,
        golden=labels[0],
        suspect=labels[1],
        graph=shown.graph or Graph(),
        proof=shown.proof if len(culprits) == len(shown.findings) else None,
        recorded={
            **shown.place._asdict(),
            **shown.details,
            "overflow_routes": list(routes),
            "places": [_row(ruling) for ruling in rulings],
        },
    )


def unless_skipped(report: Report, skipped: Sequence[Place]) -> Report:
    """The suspect does not pass while one of its chosen steps and ranks had no golden."""
    if not skipped or report.verdict not in PASSING:
        return report
    more = f" and {counted(len(skipped) - 1, 'other')}" if skipped[1:] else ""
    headline = (
        f"What was compared shows no fault, but there is no golden for {skipped[0]}{more}. "
        "Choose what to compare with --step and --rank."
    )
    return dataclasses.replace(report, verdict="inconclusive", headline=headline)


def _row(ruling: Ruling) -> dict[str, Any]:
    return {
        **ruling.outcome.place._asdict(),
        "verdict": ruling.verdict,
        "largest_error": ruling.outcome.largest_error,
        "culprits": [culprit.node for _, culprit in ruling.culprits],
        "reason": None if ruling.culprits else ruling.reason,
    }


def _route_notes(routes: Sequence[dict[str, Any]]) -> list[str]:
    if not routes:
        return []
    step, rank, through, origin = (routes[0][key] for key in ("step", "rank", "through", "origin"))
    maker = "no recorded call makes it"
    if origin:
        earlier = f" in step {origin['step']}" if origin["step"] != step else ""
        maker = f"rank {origin['rank']} makes it{earlier}, at {origin['node']}"
    others = f" It reaches {counted(len(routes) - 1, 'other place')} too." if routes[1:] else ""
    return [f"In step {step}, rank {rank} gets NaN or Inf through {through}; {maker}.{others}"]
