"""Any report as a `.vis` or `.vis.db` file, coloured by what it found."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from layerglass.base.errors import LayerglassError
from layerglass.base.redaction import redacted_text
from layerglass.formats.calls import MODULE, OPERATOR, Call, Place, Slot
from layerglass.formats.msprobe import writer
from layerglass.formats.msprobe.writer import Marked
from layerglass.graph import ABSENT, Graph, Shape
from layerglass.locating.recorded.comparison import StepComparison
from layerglass.locating.recorded.overflow import overflow_level
from layerglass.locating.recorded.step_result import Task
from layerglass.report.places import culprits_at
from layerglass.report.result import Report
from layerglass.report.status import CULPRIT, VERIFIED


def export(report: Report, path: Path, stored: str) -> None:
    """`stored` is the report's own JSON. It goes into the file, so that `diff` can show it again."""
    if not report.tasks and not report.graph.nodes:
        raise LayerglassError(f"{path}: the report holds no graph to write; compare the models again with -o")
    shown = _shown(report)
    if path.suffix.lower() == ".db":
        places = (_of_task(task, report) for task in report.tasks) if report.tasks else [_of_graph(report, shown)]
        writer.write_database(path, places, stored)
    else:
        task = next((task for task in report.tasks if task.place == shown), None)
        writer.write_json(path, _of_task(task, report) if task else _of_graph(report, shown), stored)


def _of_task(task: Task, report: Report) -> Marked:
    with np.errstate(all="ignore"):
        found = StepComparison(task)
    confirmed = culprits_at(report, task.place)
    status = {c: s for c, s in found.status.items() if s != CULPRIT or c.name in confirmed}
    golden = found.golden.root if found.golden else None
    indexes = _indexes(found.suspect.root, status, found.partners) if golden else {}
    calls = [*found.calls, *(golden.walk() if golden else ())]
    overflows = {call: level for call in calls if (level := overflow_level(call))}
    advice = {f.call: f.explanation for f in found.walk.findings if f.call.name in confirmed}
    if not report.holds_values:
        advice = {call: redacted_text(sentence) for call, sentence in advice.items()}
    root = found.suspect.root
    if task.place == _shown(report):
        _mark_harm(report, root, indexes, advice)
    return Marked(task.place, root, golden, found.partners, indexes, overflows, advice, report.holds_values)


def _of_graph(report: Report, place: Place) -> Marked:
    """A report keeps only the suspect's steps, so the golden's side is their mirror, with no numbers."""
    (suspect, calls), (golden, mirrored) = _tree(report.graph), _tree(report.graph)
    statuses = report.graph.overlays.get("status", {})
    status = {call: statuses.get(index, "") for index, call in enumerate(calls)}
    for module in (call for call in suspect.walk() if call.children):
        status[module] = VERIFIED if all(status[child] == VERIFIED for child in module.children) else ""
    partners = dict(zip((suspect, *suspect.walk()), (golden, *golden.walk()), strict=True))
    named = {culprit.node: culprit for culprit in report.culprits}
    for call, mirror in zip(calls, mirrored, strict=True):
        mirror.name = (named[call.name].golden_node if call.name in named else None) or mirror.name
    advice = {call: named[call.name].explanation for call in calls if call.name in named}
    indexes = _indexes(suspect, status, partners)
    _mark_harm(report, suspect, indexes, advice)
    return Marked(place, suspect, golden, partners, indexes, advice=advice)


def _shown(report: Report) -> Place:
    facts = report.recorded or {}
    return Place(facts.get("step", 0), facts.get("rank", 0))


def _mark_harm(report: Report, root: Call, indexes: dict[Call, float], advice: dict[Call, str]) -> None:
    """A degraded build has no culprit, and must not look as if it passed."""
    if report.verdict != "degraded":
        return
    steps = {step.node: step for step in report.contributors}
    for call in (*root.walk(), root):
        if step := steps.get(call.name):
            sentence = "The outputs are not fit for use, and this step's rounding is among the most harmful."
            advice[call] = step.cause.text if step.cause else sentence
        if step or call is root or any(indexes.get(child) == writer.CONTAINS for child in call.children):
            indexes[call] = writer.CONTAINS


def _indexes(root: Call, status: Mapping[Call, str], partners: Mapping[Call, Call]) -> dict[Call, float]:
    indexes: dict[Call, float] = {}
    for call in (*root.walk(), root):
        inner = max((indexes.get(child, 0.0) for child in call.children), default=0.0)
        if status.get(call) == CULPRIT:
            indexes[call] = writer.CULPRIT
        elif inner >= writer.CONTAINS:
            indexes[call] = writer.CONTAINS
        elif call in partners:
            agrees = status.get(call) == VERIFIED or (call not in status and call.children and not inner)
            indexes[call] = writer.AGREES if agrees else writer.INHERITS
    return indexes


def _sizes(shape: Shape | None) -> tuple[int, ...]:
    """msprobe's shapes hold numbers only."""
    sizes = tuple(size for size in shape or () if isinstance(size, int) and 0 <= size < 2**63)
    return sizes if sizes == shape else ()


def _tree(graph: Graph) -> tuple[Call, list[Call]]:
    """The root, and the call for each node. A module is called anew each time that the steps come back to it."""
    root = Call("", MODULE, "", "")
    opened, calls = [root], []
    counts: dict[str, int] = {}

    def slots(values: tuple[int, ...]) -> list[Slot]:
        known = [graph.values[value] for value in values if value != ABSENT]
        return [Slot(str(i), v.dtype or "unknown", _sizes(v.shape)) for i, v in enumerate(known)]

    for index, node in enumerate(graph.nodes):
        for depth in range(1, len(node.scope) + 1):
            path = ".".join(node.scope[:depth])
            if len(opened) <= depth or opened[depth].module != path:
                counts[path] = counts.get(path, -1) + 1
                opened[depth:] = [Call(f"Module.{path}.Module.forward.{counts[path]}", MODULE, "Module", path)]
                opened[depth - 1].children.append(opened[depth])
        del opened[len(node.scope) + 1 :]
        call = Call(node.name or f"{node.op}.{index}", OPERATOR, node.op, ".".join(node.scope))
        call.inputs, call.outputs = slots(node.inputs), slots(node.outputs)
        call.stack = [node.source] if node.source else []
        opened[-1].children.append(call)
        calls.append(call)
    return root, calls
