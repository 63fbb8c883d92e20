"""What every set of faults gives to the runner."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import layerglass


@dataclass
class Outcome:
    """`fault` and `control` say what was wrong with that report: empty if nothing was, None if the trial has none."""

    fault: str | None = None
    control: str | None = None
    reports: list[layerglass.Report] = field(default_factory=list)
    truth: str = ""
    states_cause: bool = False
    effect: Callable[[], str] | None = None
    """Measures, without layerglass, how far the suspect and the control really are from the golden."""
    checks: list[tuple[str, bool]] = field(default_factory=list)
    """Further things that were checked, such as a proof, and whether each held."""


class Trial(NamedTuple):
    name: str
    run: Callable[[Path], Outcome]
    """Takes an empty folder."""
    has_fault: bool = True
    has_control: bool = True


def false_alarm(report: Mapping[str, Any]) -> str:
    """What is wrong with the report of a healthy pair. Coarse rounding may really harm the outputs."""
    is_coarse = report["verdict"] == "degraded" and report["output_error"] > 0.01
    blamed = [culprit["node"] for culprit in report["culprits"]]
    is_quiet = (is_coarse or report["verdict"] in ("match", "noise")) and not blamed
    return "" if is_quiet else f"{report['verdict']} on a healthy pair: {blamed[:3]}"


def states_cause(report: layerglass.Report) -> bool:
    return any(culprit.cause for culprit in report.culprits)
