"""One report from the results of all steps and ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from layerglass.base.printing import counted
from layerglass.formats.calls import Place
from layerglass.graph import Graph
from layerglass.locating.recorded.ranks import StepVerdict
from layerglass.locating.recorded.step_result import StepResult, merge_repeats
from layerglass.locating.verdict import PASSING, WORST_FIRST, Facts, decide
from layerglass.report.result import Report


def first_worst(verdicts: Sequence[StepVerdict]) -> StepVerdict:
    """The first step and rank with the worst verdict."""
    return min(verdicts, key=lambda judged: (WORST_FIRST.index(judged.verdict), judged.inherits))


def report_of(
    verdicts: Sequence[StepVerdict],
    shown: StepResult,
    routes: Sequence[dict[str, Any]],
    labels: tuple[str, str],
    unpaired: Sequence[str],
) -> Report:
    """`shown` is the result of the `first_worst` place, in full. `unpaired` are the places that only one side has."""
    first = first_worst(verdicts)
    culprits = [culprit for _, culprit in merge_repeats(entry for judged in verdicts for entry in judged.culprits)]
    several = len(verdicts) > 1
    if culprits:
        _, headline = decide(Facts(faults=len(culprits), difference=f"The first is in {shown.place}." * several))
    elif first.verdict == "match" and several:
        headline = f"{first.reason} That holds for all {len(verdicts)} steps and ranks."
    else:
        headline = f"In {shown.place}: {first.reason}" if several else first.reason
    return Report(
        verdict=first.verdict,
        headline=headline,
        output_error=shown.output_error,
        coverage=shown.coverage,
        culprits=culprits,
        contributors=shown.contributors,
        not_compared=[*shown.not_compared, *unpaired],
        notes=[*route_notes(routes), *shown.notes],
        outputs=shown.outputs,
        golden=labels[0],
        suspect=labels[1],
        graph=shown.graph or Graph(),
        proof=shown.proof if len(culprits) == len(shown.findings) else None,
        recorded={
            **shown.place._asdict(),
            **shown.details,
            "overflow_routes": list(routes),
            "places": [_row(judged) for judged in verdicts],
        },
    )


def unless_skipped(report: Report, skipped: Sequence[Place]) -> Report:
    """The suspect does not pass while one of its chosen steps and ranks had no golden."""
    if not skipped or report.verdict not in PASSING:
        return report
    headline = (
        f"What was compared shows no fault, but there is no golden for {listed(skipped)}. "
        "Choose what to compare with --step and --rank."
    )
    return dataclasses.replace(report, verdict="inconclusive", headline=headline)


def listed(places: Sequence[Place]) -> str:
    return f"{places[0]}" + (f" and {counted(len(places) - 1, 'other')}" if places[1:] else "")


def _row(judged: StepVerdict) -> dict[str, Any]:
    return {
        **judged.result.place._asdict(),
        "verdict": judged.verdict,
        "largest_error": judged.result.largest_error,
        "culprits": [culprit.node for _, culprit in judged.culprits],
        "reason": None if judged.culprits else judged.reason,
    }


def route_notes(routes: Sequence[dict[str, Any]]) -> list[str]:
    if not routes:
        return []
    step, rank, through, origin = (routes[0][key] for key in ("step", "rank", "through", "origin"))
    maker = "no recorded call makes it"
    if origin:
        earlier = f" in step {origin['step']}" if origin["step"] != step else ""
        maker = f"rank {origin['rank']} makes it{earlier}, at {origin['node']}"
    others = f" It reaches {counted(len(routes) - 1, 'other place')} too." if routes[1:] else ""
    return [f"In step {step}, rank {rank} gets NaN or Inf through {through}; {maker}.{others}"]
