"""Lays out a tree with some of its groups open. The work grows with what is on screen, not with the tree."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from layerglass.base.printing import printable, shortened
from layerglass.drawing import placement
from layerglass.drawing.diagram import Box, Diagram, Edge
from layerglass.drawing.layout import Rect
from layerglass.drawing.operators import family_of
from layerglass.drawing.style import is_control, tags_of
from layerglass.graph import Value
from layerglass.viewer.graphs.tree import NO_ENTRY, ROOT, Tree

_HANDLE = 16.0


def scene_of(tree: Tree, opened: Collection[int], micro_step: int | None = None) -> dict[str, Any]:
    shown, stands_for = _shown(tree, set(opened), micro_step)
    arriving = _arriving(tree, stands_for)
    boxes: dict[int, Box] = {}
    for entry, is_open in shown.items():
        box = boxes[entry] = tree.box(entry, is_open, arriving.get(entry, []))
        box.part.id, box.part.parent = entry, tree.parents[entry] or None
    placed = placement.place(Diagram("", [], boxes, [edge for edges in arriving.values() for edge in edges]), _HANDLE)
    drawn = [_drawn(box, rect) | {"titleX": round(title.x, 1)} for box, rect, title in placed.frames]
    for stack, rect in placed.stacks:
        y = rect.y
        for position, box in enumerate(stack):
            height = placement.height_of(box, position)
            place = {"first": position == 0, "last": position == len(stack) - 1, "oneLine": placement.is_one_line(box)}
            drawn.append(_drawn(box, rect._replace(y=y, height=height)) | place)
            y += height
    lines = [
        {
            "source": edge.source,
            "target": edge.target,
            "points": [round(number, 1) for point in route.points for number in point],
            "whole": route.whole,
            "data": edge.value is not None and not is_control(edge),
            "label": _shape(edge.value) if boxes[edge.source].part.kind != "input" else "",
        }
        for edge, route in placed.lines
    ]
    return {"width": placed.width, "height": placed.height, "boxes": drawn, "lines": lines}


def _shape(value: Value | None) -> str:
    """Named sizes are cut short, as "batch" and "seq" are. The panel has them in full."""
    sizes = (value.shape if value else None) or ()
    if all(size is None for size in sizes):
        return ""
    words = [str("?" if size is None else size) for size in sizes]
    brief = (w if len(w) < 7 or not w.isidentifier() else w[: w.find("_") if "_" in w[1:7] else 3] or w for w in words)
    return printable(shortened("×".join(brief), 32))


def _shown(tree: Tree, opened: set[int], micro_step: int | None) -> tuple[dict[int, bool], list[int]]:
    """Each entry on screen and whether it is open; and for every entry, the one that stands for it there."""
    shown = {}
    stands_for = [NO_ENTRY] * len(tree.names)
    entry = ROOT + 1
    while entry < len(tree.names):
        end = tree.ends[entry]
        if micro_step is None or tree.micro_steps.get(entry, micro_step) == micro_step:
            shown[entry] = entry in opened and tree.has_members(entry)
            end = entry + 1 if shown[entry] else end
            stands_for[entry:end] = [entry] * (end - entry)
        entry = end
    return shown, stands_for


def _arriving(tree: Tree, stands_for: list[int]) -> dict[int, list[Edge]]:
    """One edge for each pair of boxes."""
    firsts: dict[tuple[int, int], Value | None] = {}
    for source, target, carried in zip(tree.sources, tree.targets, tree.carried, strict=True):
        if stands_for[source] != stands_for[target]:
            firsts.setdefault((stands_for[source], stands_for[target]), carried)
    arriving: dict[int, list[Edge]] = {}
    ports: dict[int, dict[int, int]] = {}
    for (source, target), carried in firsts.items():
        if NO_ENTRY not in (source, target):
            own = ports.setdefault(source, {})
            port = own.setdefault(id(carried), len(own))
            arriving.setdefault(target, []).append(Edge(source, target, carried, port))
    return arriving


def _drawn(box: Box, rect: Rect) -> dict[str, Any]:
    return {
        "entry": box.part.id,
        "kind": box.part.kind,
        **dict(zip(("x", "y", "width", "height"), (round(number, 1) for number in rect), strict=True)),
        "title": printable(box.title),
        "name": printable(box.name),
        "details": [printable(line) for line in box.details],
        "tag": " ".join(tags_of(box.part)),
        "stacked": box.part.count > 1,
        "family": family_of(box.part.nodes[0].op).name.lower() if box.part.kind == "call" else "",
    }
