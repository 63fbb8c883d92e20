"""A model, or the report of a comparison that ran."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

from layerglass.base.errors import LayerglassError
from layerglass.graph import Graph
from layerglass.graph.scopes import find_scopes
from layerglass.viewer.graphs.document import Choice, Document, Sheet, report_shown
from layerglass.viewer.graphs.models import ModelTree
from layerglass.viewer.graphs.tree import ROOT, Tree

if TYPE_CHECKING:
    from layerglass.report.result import Report


class ModelDocument(Document):
    def __init__(self, graph: Graph, report: Report | None = None) -> None:
        self._graph, self._report = graph, report
        self._sheets: dict[bool, Sheet] = {}

    def sheet(self, choice: Choice) -> Sheet:
        if choice.constants not in self._sheets:
            self._sheets[choice.constants] = self._made(fold=not choice.constants)
        return self._sheets[choice.constants]

    def _made(self, fold: bool) -> Sheet:
        graph, report = self._graph, self._report
        tree = ModelTree(graph, report.suspect if report else graph.name, fold)
        facts = {"format": graph.format, **graph.metadata}
        about: dict[str, Any] = {"facts": list(facts.items()), "folded": tree.folded, "operators": len(graph.nodes)}
        if not report:
            return Sheet([tree], {**about, "ends": tree.ends_described()})
        sheet = Sheet([tree], {**about, "facts": [], **report_shown(report)})
        if "accumulated" not in tree.overlays and "error" in tree.overlays:
            tree.overlays["estimated"] = _estimated(tree)
        if side_by_side := report.side_by_side:
            golden = _with_scopes(side_by_side.golden)
            statuses = graph.overlays.get("status", {})
            # Equal blocks fold where the suspect's do, and the partners of culprits stay in sight.
            lent = {own: statuses.get(theirs) for own, theirs in side_by_side.suspect_of.items()}
            golden.overlays = {**golden.overlays, "status": lent}
            other = ModelTree(golden, report.golden, fold)
            _pair(tree, other, side_by_side.golden_of)
            _pair(other, tree, side_by_side.suspect_of)
            sheet.trees.append(other)
            previews = side_by_side.previews.items()
            sheet.previews = {tree.entries[node]: preview for node, preview in previews if node in tree.entries}
        return sheet


def of_report(report: Report, name: str) -> ModelDocument:
    if not report.graph.nodes:
        raise LayerglassError(f"{name}: the report holds no graph, as --json prints none; save it with diff -o")
    return ModelDocument(_with_scopes(report.graph), report)


def _with_scopes(graph: Graph) -> Graph:
    """A copy, so that a live report stays as it is."""
    copy = dataclasses.replace(graph, nodes=[dataclasses.replace(node) for node in graph.nodes])
    find_scopes(copy)
    return copy


def _estimated(tree: Tree) -> dict[int, float]:
    """Where only each step's own error is known: those along the worst path, added as independent errors add."""
    errors = tree.overlays["error"]
    reached = dict(errors)
    for target, source in sorted(zip(tree.targets, tree.sources, strict=True)):
        if source in reached:
            reached[target] = max(reached.get(target, 0.0), math.hypot(reached[source], errors.get(target, 0.0)))
    return reached


def _pair(tree: ModelTree, other: ModelTree, nodes: dict[int, int]) -> None:
    """A group's partner is the smallest entry that holds the partners of all its members."""
    pairs = ((tree.entries.get(own), other.entries.get(theirs)) for own, theirs in nodes.items())
    tree.partners = {own: theirs for own, theirs in pairs if own and theirs}
    spans = {own: (theirs, theirs) for own, theirs in tree.partners.items()}
    namesakes = {name: entry for entry, name in enumerate(other.names) if other.kinds[entry] != "call"}
    for entry in range(len(tree.names) - 1, ROOT, -1):
        namesake = namesakes.get(tree.names[entry]) if tree.kinds[entry] != "call" else None
        if entry not in spans:
            tree.partners |= {entry: namesake} if namesake else {}
            continue
        first, last = spans[entry]
        before = spans.get(tree.parents[entry], spans[entry])
        spans[tree.parents[entry]] = min(first, before[0]), max(last, before[1])
        around = first
        while other.ends[around] <= last:
            around = other.parents[around]
        overlaps = namesake and namesake <= last and first < other.ends[namesake]
        tree.partners[entry] = namesake if overlaps and namesake else around or first
