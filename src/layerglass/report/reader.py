"""A comparison's report, saved or live, as the suspect's graph with the findings as overlays."""

from __future__ import annotations

from pathlib import Path

from layerglass.base.errors import LayerglassError
from layerglass.base.printing import first_few
from layerglass.graph import Graph
from layerglass.graph.scopes import find_scopes
from layerglass.graph.stored import bare
from layerglass.report.redaction import without_values
from layerglass.report.result import Report


def read(model: Path | Report) -> Graph:
    report = Report.load(model) if isinstance(model, Path) else model
    source = model if isinstance(model, Path) else "<Report>"
    if not report.graph.nodes:
        raise LayerglassError(f"{source}: the report holds no graph, as --json prints none; save it with diff -o")
    facts: dict[str, str] = {"golden": report.golden, "suspect": report.suspect, "verdict": report.verdict}
    if report.verdict == "degraded":
        if unfit := [output.suspect for output in report.outputs if output.shortfall]:
            facts["unfit"] = first_few(unfit, 3)
        if report.contributors:
            facts["most_harm"] = ", ".join(step.node for step in report.contributors[:3])
    graph = bare(without_values(report).graph)  # It goes into pictures and notebooks.
    graph.metadata = {key: str(fact) for key, fact in facts.items()}
    find_scopes(graph)
    return graph
