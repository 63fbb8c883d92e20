"""Reads the overlays of a comparison. A node that they do not mention was not compared."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from layerglass.base.printing import percent
from layerglass.drawing.diagram import Finding
from layerglass.graph import Graph
from layerglass.report.status import CULPRIT, IGNORED, NOT_COMPARED, VERIFIED

_WORST_FIRST = CULPRIT, NOT_COMPARED, IGNORED, VERIFIED

# Blue and red can be told apart with every common kind of colour blindness.
_COLOURS = {CULPRIT: "#f6a89e", NOT_COMPARED: "#f1f1f1", VERIFIED: "#f1f6fb", IGNORED: "#ffffff"}
_BANDS = (
    (1e-5, "#dcebf8", "error up to 1e-5"),
    (1e-3, "#c6def4", "error up to 0.1%"),
    (1e-2, "#aed0ee", "error up to 1%"),
    (math.inf, "#93bfe6", "error over 1%, within noise"),
)
_MOST_NAMED = 3
_OF_DEGRADED = {"unfit": "Not fit for use", "most_harm": "Most harm"}


def findings_of(graph: Graph) -> list[Finding]:
    """One for each node; none if the graph is not that of a comparison."""
    if "status" not in graph.overlays:
        return []
    statuses, errors, expected = (graph.overlays.get(name, {}) for name in ("status", "error", "expected"))
    return [
        Finding(status if status in _WORST_FIRST else NOT_COMPARED, errors.get(index), expected.get(index))
        for index in range(len(graph.nodes))
        for status in [statuses.get(index)]
    ]


def worst(findings: Iterable[Finding]) -> Finding:
    return max(findings, key=lambda finding: (-_WORST_FIRST.index(finding.status), _size(finding.error)))


def _size(error: float | None) -> float:
    return -1.0 if error is None else math.inf if math.isnan(error) else error


def colour_of(finding: Finding) -> tuple[str, str]:
    """A colour, and what it means. Only the comparison decides what is a fault, so no error alone turns a box red."""
    if finding.status != VERIFIED:
        return _COLOURS[finding.status], finding.status
    if finding.error is None:
        return _COLOURS[VERIFIED], "verified by a later tensor"
    return next((colour, meaning) for limit, colour, meaning in _BANDS if _size(finding.error) <= limit)


def word_for(status: str) -> str:
    return "verified" if status == VERIFIED else status


def describe(finding: Finding) -> str:
    words = [finding.status] * (finding.status in (NOT_COMPARED, IGNORED))
    if finding.error is not None and finding.status != NOT_COMPARED:
        words.append(f"error {percent(finding.error)}")
        if finding.expected is not None and finding.status == CULPRIT:
            words.append(f"expected {percent(finding.expected)}")
    return ", ".join(words)


def notes_on(graph: Graph, findings: list[Finding]) -> list[str]:
    """They speak of the whole model, so that a picture of one part of it hides no fault and no gap."""
    counts = Counter(finding.status for finding in findings)
    tally = ", ".join(f"{counts[status]:,} {word_for(status)}" for status in _WORST_FIRST if counts[status])
    facts = graph.metadata
    notes = [f"{role.capitalize()}: {facts[role]}" for role in ("golden", "suspect") if role in facts]
    notes.append(f"Nodes: {tally}")
    notes += [f"{title}: {facts[key]}" for key, title in _OF_DEGRADED.items() if key in facts]
    culprits = [node for node, finding in zip(graph.nodes, findings, strict=True) if finding.status == CULPRIT]
    notes += [f"Culprit: {node.name or '.'.join(node.scope)} ({node.op})" for node in culprits[:_MOST_NAMED]]
    return notes + [f"and {len(culprits) - _MOST_NAMED:,} more"] * (len(culprits) > _MOST_NAMED)
