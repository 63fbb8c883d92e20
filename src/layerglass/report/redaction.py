"""A report without the values of the user's inputs, weights and activations. People attach reports to bug reports."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from layerglass.base.redaction import (
    LEFT_OUT,
    redacted_message,
    redacted_settings,
    redacted_text,
    rough,
    without_operands,
)
from layerglass.report.status import CULPRIT

if TYPE_CHECKING:
    from layerglass.graph import Graph
    from layerglass.report.result import Cause, Culprit, Report
    from layerglass.report.side_by_side import SideBySide

_MOST_NUMBERS = 8
_SETTINGS_CLAUSE = re.compile(r" has (?:the default \w+|\w+=).* where the (golden|written graph) has .*\.", re.DOTALL)
_BY_INDEX = re.compile(r"embedding.*backward|scatter|index_(put|add)|one_?hot", re.IGNORECASE)
"""These write where an input says, so the places of their errors are the user's tokens or labels."""
_POSITIONS = re.compile(r"(?<=positions) \(.*?\)")
_CRASH = "The suspect stops here"


def without_values(report: Report, with_texts: bool = False) -> Report:
    """`with_texts` keeps the prompt and what the models wrote."""
    if report.generation and report.generation.texts and not with_texts:
        report = replace(report, generation=replace(report.generation, texts=None))
    if not report.holds_values:
        return report
    sweep = report.sweep and {
        **report.sweep,
        "trials": [{**t, "reason": t["reason"] and redacted_message(t["reason"])} for t in report.sweep["trials"]],
    }
    blamed = {step for step, status in report.graph.overlays.get("status", {}).items() if status == CULPRIT}
    return replace(
        report,
        holds_values=False,
        culprits=[_culprit(culprit) for culprit in report.culprits],
        notes=[redacted_message(note) for note in report.notes],
        sweep=sweep,
        graph=_graph(report.graph, blamed),
        side_by_side=report.side_by_side and _side_by_side(report.side_by_side, blamed),
    )


def redacted_preview(preview: dict[str, Any]) -> dict[str, Any]:
    """Keeps only the counts and the errors of a tensor's preview."""
    counts = [{key: side[key] for key in ("elements", "nonFinite")} for side in preview["statistics"]]
    errors = {key: figures for key, figures in preview.items() if key in ("error", "blocks")}
    return {"statistics": counts, **errors, "redacted": True}


def _side_by_side(side_by_side: SideBySide, blamed: set[int]) -> SideBySide:
    previews = {step: redacted_preview(preview) for step, preview in side_by_side.previews.items()}
    partners = {side_by_side.golden_of[step] for step in blamed if step in side_by_side.golden_of}
    return replace(side_by_side, golden=_graph(side_by_side.golden, partners), previews=previews, weights=({}, {}))


def _graph(graph: Graph, blamed: set[int]) -> Graph:
    """At a culprit, a single number that differs may be the fault itself. Elsewhere it could only give data away."""
    if "attributes" not in graph.overlays:
        return graph
    attributes = {
        step: redacted_settings(settings if step in blamed else without_operands(settings))
        for step, settings in graph.overlays["attributes"].items()
    }
    return replace(graph, overlays={**graph.overlays, "attributes": attributes})


def _culprit(culprit: Culprit) -> Culprit:
    cause = culprit.cause and _cause(culprit.cause)
    explanation = culprit.explanation
    if cause and culprit.cause:
        explanation = explanation.replace(culprit.cause.text, cause.text)
    elif _CRASH in explanation:
        explanation = redacted_message(explanation)
    pattern = culprit.pattern
    if pattern and _BY_INDEX.search(culprit.operator):
        pattern = _POSITIONS.sub("", pattern)
    return replace(culprit, cause=cause, explanation=redacted_text(explanation), pattern=pattern)


def _cause(cause: Cause) -> Cause:
    text, details = redacted_text(cause.text), dict(cause.details)
    hidden: dict[str, None] = {}
    for key, detail in cause.details.items():
        if key in ("golden", "suspect") and isinstance(detail, dict):
            details[key] = redacted_settings(detail)
            hidden |= dict.fromkeys(name for name, setting in details[key].items() if setting == LEFT_OUT)
        elif key in ("range", "seen") and isinstance(detail, list):
            # A bound that the sentence still gives is the suspect's setting. The others are elements of a tensor.
            details[key] = [end if key == "range" and _is_bound(end, text) else rough(end) for end in detail]
        elif key != "blocks" and _count(detail) > _MOST_NUMBERS:
            details[key] = LEFT_OUT
    if hidden:
        names = " and ".join(details["suspect"])
        text = _SETTINGS_CLAUSE.sub(lambda found: f" has other values for {names} than the {found[1]}.", text)
    return replace(cause, text=text, details=details)


def _is_bound(end: Any, text: str) -> bool:
    given = re.findall(r"(?:below|above|covers|from|to) (-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)", text)
    return isinstance(end, float) and any(abs(float(bound) - end) <= 0.005 * abs(end) for bound in given)


def _count(detail: Any) -> int:
    """How many numbers and texts are in it."""
    if isinstance(detail, dict):
        detail = list(detail.values())
    return sum(map(_count, detail)) if isinstance(detail, list) else 1
