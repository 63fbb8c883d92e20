"""A model, or the report of a comparison that ran."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layerglass.base.errors import LayerglassError
from layerglass.base.printing import first_few
from layerglass.drawing import counts
from layerglass.graph import Graph
from layerglass.graph.core import elements
from layerglass.graph.scopes import find_scopes
from layerglass.viewer.graphs.document import Choice, Document, Sheet, report_shown
from layerglass.viewer.graphs.later_shapes import LaterShapes
from layerglass.viewer.graphs.models import ModelTree
from layerglass.viewer.graphs.tree import ROOT, Tree

if TYPE_CHECKING:
    from layerglass.report.result import Report
    from layerglass.report.side_by_side import Weights


class ModelDocument(Document):
    def __init__(self, graph: Graph, report: Report | None = None, path: Path | None = None) -> None:
        self._graph, self._report = graph, report
        self._sheets: dict[bool, Sheet] = {}
        self._shapes = LaterShapes.of(graph, path)

    def sheet(self, choice: Choice) -> Sheet:
        if choice.constants not in self._sheets:
            self._sheets[choice.constants] = self._made(fold=not choice.constants)
        return self._sheets[choice.constants]

    def opening(self, choice: Choice) -> Sheet:
        sheet = self.sheet(choice)
        [tree, *_] = sheet.trees
        assert isinstance(tree, ModelTree)
        # The tree stays, so that its entries keep their numbers.
        if self._shapes and sheet.about["shapesPending"] and self._shapes.fill_in(tree.graph):
            sheet.about |= {"shapesPending": False, "ends": tree.ends_described()}
        return sheet

    def pending_work(self, choice: Choice) -> Callable[[], None] | None:
        return self._shapes.infer if self._shapes and self.opening(choice).about["shapesPending"] else None

    def _made(self, fold: bool) -> Sheet:
        graph, report = self._graph, self._report
        steps = report.contributors if report and not report.culprits else []
        harmful = {step.node: step.error for step in steps if step.node}
        tree = ModelTree(graph, report.suspect if report else graph.name, fold, harmful)
        about: dict[str, Any] = {"folded": tree.folded, "shapesPending": self._shapes is not None, **_counts(graph)}
        if not report:
            facts = {"format": graph.format, **_missing(graph), **graph.metadata}
            return Sheet([tree], {**about, "facts": list(facts.items()), "ends": tree.ends_described()})
        sheet = Sheet([tree], {**about, "facts": [], **report_shown(report)})
        if "accumulated" not in tree.overlays and "error" in tree.overlays:
            tree.overlays["estimated"] = _estimated(tree)
        # A step that only reads weights, such as a lookup of positions, is measured by the search for harm alone.
        for entry in tree.entries.values():
            if tree.names[entry] in harmful:
                tree.overlays.setdefault("error", {}).setdefault(entry, harmful[tree.names[entry]])
        if side_by_side := report.side_by_side:
            golden = _for_viewing(side_by_side.golden, side_by_side.weights[1])
            statuses = graph.overlays.get("status", {})
            # Equal blocks fold where the suspect's do, and the partners of culprits stay in sight.
            lent = {own: statuses.get(theirs) for own, theirs in side_by_side.suspect_of.items()}
            golden.overlays = {**golden.overlays, "status": lent}
            other = ModelTree(golden, report.golden, fold, harmful)
            own = {node.name: index for index, node in enumerate(graph.nodes) if node.name in harmful}
            namesakes = {own[node.name]: index for index, node in enumerate(golden.nodes) if node.name in own}
            _pair(tree, other, namesakes | side_by_side.golden_of)
            _pair(other, tree, {theirs: index for index, theirs in namesakes.items()} | side_by_side.suspect_of)
            sheet.trees.append(other)
            previews = side_by_side.previews.items()
            sheet.previews = {tree.entries[node]: preview for node, preview in previews if node in tree.entries}
        return sheet


def _counts(graph: Graph) -> dict[str, Any]:
    """Those that `summary` prints."""
    operators = counts.operators(graph)
    parameters = counts.total(elements(weight.shape) for weight in counts.weights(graph))
    tallies = {place: list(tally.items()) for place, tally in operators.items() if tally}
    return {"operators": sum(operators["ops"].values()), "tallies": tallies, "parameters": parameters}


def _missing(graph: Graph) -> dict[str, str]:
    names = [value.name for value in graph.values if value.missing]
    return {"missing": f"nothing in the file makes {first_few(names, 3)}, so it cannot run"} if names else {}


def of_report(report: Report, name: str) -> ModelDocument:
    if not report.graph.nodes:
        raise LayerglassError(f"{name}: the report holds no graph, as --json prints none; save it with diff -o")
    return ModelDocument(
        _for_viewing(report.graph, report.side_by_side.weights[0] if report.side_by_side else {}), report
    )


def _for_viewing(graph: Graph, weights: Weights) -> Graph:
    """A copy with scopes and readable weights, so that a live report stays as it is."""
    values = [dataclasses.replace(v, load=weights[n]) if n in weights else v for n, v in enumerate(graph.values)]
    copy = dataclasses.replace(graph, nodes=[dataclasses.replace(node) for node in graph.nodes], values=values)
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
