"""The look that DOT and SVG share."""

from __future__ import annotations

from typing import NamedTuple

from layerglass.drawing.diagram import Diagram, Edge, Part
from layerglass.graph import CONTROL
from layerglass.report.status import CULPRIT, IGNORED, NOT_COMPARED

FONT = "Helvetica, Arial, 'Liberation Sans', sans-serif"
"""All three have the same widths."""
EAST_ASIAN_FONT = f"'Noto Sans CJK SC', 'PingFang SC', 'Microsoft YaHei', {FONT}"
"""Left to itself, the converter to PNG and PDF falls back on any font that has the letters, however thin."""
INK = "#1c2430"
FAINT_INK = "#3f4855"
LINE = "#7b8594"
FRAME = "#b9c1cd"
ALARM = "#b3261e"
ODD = "#b45f06"
FOCUS = "#1d5fd1"
REPEAT = "#3d4f6b"


class Stroke(NamedTuple):
    colour: str
    width: float
    dashed: bool


def outline_of(part: Part) -> Stroke:
    status = part.finding.status if part.finding else None
    if status == CULPRIT:
        return Stroke(ALARM, 2.5, False)
    if part.focus:
        return Stroke(FOCUS, 2.5, status in (NOT_COMPARED, IGNORED))
    if part.differs:
        return Stroke(ODD, 2, False)
    return Stroke(LINE, 1.6 if part.kind == "group" else 1, status in (NOT_COMPARED, IGNORED))


def is_control(edge: Edge) -> bool:
    return edge.value is not None and edge.value.dtype == CONTROL


def distinct_edges(diagram: Diagram) -> list[Edge]:
    """One line is enough between two boxes, however many values it carries. Data goes before control."""
    kept: dict[tuple[int, int, str], Edge] = {}
    for edge in diagram.edges:
        key = (edge.source, edge.target, edge.label)
        if key not in kept or is_control(kept[key]):
            kept[key] = edge
    return list(kept.values())


def tags_of(part: Part) -> dict[str, str]:
    """Words beside a title, and their colours. Nothing that matters is said by colour alone."""
    tags = {f"× {part.count:,}": REPEAT} if part.count > 1 else {}
    if part.finding and part.finding.status == CULPRIT:
        tags["CULPRIT"] = ALARM
    if part.differs:
        tags["differs"] = ODD
    return tags
