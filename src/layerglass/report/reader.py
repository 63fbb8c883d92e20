"""A comparison's report, saved or live, as the suspect's graph with the findings as overlays."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from layerglass.errors import LayerglassError
from layerglass.graph import Graph
from layerglass.graph.scopes import find_scopes
from layerglass.report.result import Report


def read(model: Path | Report) -> Graph:
    report = Report.load(model) if isinstance(model, Path) else model
    source = model if isinstance(model, Path) else "<Report>"
    if not report.graph.nodes:
        raise LayerglassError(f"{source}: the report holds no graph, as --json prints none; save it with diff -o")
    facts = {"golden": report.golden, "suspect": report.suspect, "verdict": report.verdict}
    # A copy, so that a live report stays as it is.
    nodes = [dataclasses.replace(node) for node in report.graph.nodes]
    graph = dataclasses.replace(report.graph, nodes=nodes, metadata={key: str(fact) for key, fact in facts.items()})
    find_scopes(graph)
    return graph
