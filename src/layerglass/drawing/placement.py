"""Sizes boxes from their text, stacks minor ones under the box before, and asks the layout where they go."""

from __future__ import annotations

import math
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace

from layerglass.base.printing import printable
from layerglass.drawing.diagram import Box, Diagram, Edge
from layerglass.drawing.layout import Arrow, Item, Rect, Route, lay_out
from layerglass.drawing.style import distinct_edges, tags_of

TITLE_SIZE, DETAIL_SIZE = 12.0, 10.5
PADDING = 9.0
TITLE_HEIGHT, DETAIL_HEIGHT, FRAME_TITLE_HEIGHT = 22.0, 13.0, 26.0
GAP = 8.0
_NARROWEST = 72.0
_TALLEST_STACK = 6

# In hundredths of the font's size, rounded up from Helvetica's. Where the bold is wider, it adds about 6.
_WIDTHS = {
    character: width
    for characters, width in (
        ("ijl'|", 24),
        (" ftI.,:;!/\\[]", 28),
        ('r()-`{}"', 35),
        ("cksvxyzJ*^", 50),
        ("abdeghnopquL0123456789_#$?–", 56),
        ("FTZ+<=>~×−", 61),
        ("ABEKPSVXY&", 67),
        ("CDHNRUw", 73),
        ("GOQ", 78),
        ("mM", 84),
        ("W%@…→", 102),
    )
    for character in characters
}


def text_width(text: str, size: float, bold: bool = False) -> float:
    """An estimate that errs on the wide side, since the font is the viewer's choice."""
    text = printable(text)
    width = sum((_WIDTHS.get(character) or _other_width(character)) + 6 * bold for character in text)
    # For one foreign letter, some viewers set the whole line in another font, often a wider one.
    return width * size / (100 if _WIDTHS.keys() >= set(text) else 90)


def _other_width(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    if unicodedata.east_asian_width(character) in "WF":
        return 130 if unicodedata.category(character) == "So" else 92
    return 78 if character.isupper() else 64


def tag_width(tag: str) -> float:
    return text_width(tag, DETAIL_SIZE, bold=True) + 12


def head_width(box: Box) -> float:
    """That of the first line: the title, the name and the tags."""
    name = GAP + text_width(box.name, DETAIL_SIZE) if box.name else 0
    return text_width(box.title, TITLE_SIZE, bold=True) + name + sum(GAP + tag_width(tag) for tag in tags_of(box.part))


def is_one_line(box: Box) -> bool:
    """A minor box with one short detail has room for it beside the title."""
    return box.minor and len(box.details) == 1 and head_width(box) + text_width(box.details[0], DETAIL_SIZE) < 190


def height_of(box: Box, position: int) -> float:
    """`position` counts down the stack."""
    lines = 0 if is_one_line(box) else len(box.details)
    return TITLE_HEIGHT - 3 * (position > 0) + DETAIL_HEIGHT * lines + (lines > 0)


def _width_of(box: Box) -> float:
    details = max((text_width(line, DETAIL_SIZE) for line in box.details), default=0)
    text = head_width(box) + 2 * GAP + details if is_one_line(box) else max(head_width(box), details)
    return max(_NARROWEST, 2 * math.ceil(text / 2 + PADDING + 3 * (box.part.kind in ("input", "output"))))


@dataclass(slots=True)
class Placed:
    width: float
    height: float
    frames: list[tuple[Box, Rect, Rect]]
    """Outer ones first, each with its own place and that of its title."""
    stacks: list[tuple[list[Box], Rect]]
    lines: list[tuple[Edge, Route]]
    labels: list[tuple[str, Rect]]


def place(diagram: Diagram, handle: float = 0.0) -> Placed:
    """`handle` is room before a group's title, for a mark that opens and closes it."""
    edges = distinct_edges(diagram)
    stacks = _stacks(diagram, edges)
    item_of = {box.part.id: number for number, stack in enumerate(stacks) for box in stack}
    items = []
    for stack in stacks:
        top = stack[0]
        parent = None if top.part.parent is None else item_of[top.part.parent]
        if top.part.kind == "frame":
            items.append(Item(math.ceil(head_width(top)) + handle, FRAME_TITLE_HEIGHT, parent))
        else:
            width = max(map(_width_of, stack)) + handle * (top.part.kind == "group")
            items.append(Item(width, sum(height_of(box, position) for position, box in enumerate(stack)), parent))
    arrows: list[Arrow] = []
    drawn: list[tuple[Edge, list[int]]] = []
    labels: dict[int, str] = {}
    for edge in edges:
        source, target = item_of[edge.source], item_of[edge.target]
        if source == target:
            continue
        first = len(arrows)
        if edge.label:  # A label is a box on the way, so nothing can run into it.
            labels[len(items)] = edge.label
            arrows += [Arrow(source, len(items), edge.port), Arrow(len(items), target)]
            items.append(Item(text_width(edge.label, DETAIL_SIZE) + GAP, DETAIL_HEIGHT + 2, items[target].parent))
        else:
            arrows.append(Arrow(source, target, edge.port))
        drawn.append((edge, list(range(first, len(arrows)))))
    layout = lay_out(items, arrows)
    places = list(zip(stacks, layout.boxes, strict=False))
    return Placed(
        layout.width,
        layout.height,
        frames=[(stacks[number][0], layout.boxes[number], title) for number, title in sorted(layout.titles.items())],
        stacks=[place for number, place in enumerate(places) if number not in layout.titles],
        lines=[(edge, _joined([layout.routes[piece] for piece in pieces])) for edge, pieces in drawn],
        labels=[(label, layout.boxes[number]) for number, label in labels.items()],
    )


def _joined(routes: list[Route]) -> Route:
    points = [point for route in routes for point in route.points]
    return Route(points) if all(route.whole for route in routes) else Route([points[0], points[-1]], whole=False)


def _stacks(diagram: Diagram, edges: list[Edge]) -> list[list[Box]]:
    leaving = Counter(edge.source for edge in edges)
    arriving: dict[int, list[Edge]] = {}
    for edge in edges:
        arriving.setdefault(edge.target, []).append(edge)
    stacks: list[list[Box]] = []
    ending_in: dict[int, list[Box]] = {}
    for number, box in diagram.boxes.items():
        feeds = arriving.get(number, [])
        stack = []
        if box.part.kind == "call" and len(feeds) == 1 and leaving[feeds[0].source] == 1 and not feeds[0].label:
            stack = ending_in.get(feeds[0].source, [])
        if not stack or not _belongs(box, stack):
            stacks.append(stack := [])
        stack.append(box)
        if box.part.kind == "call":
            ending_in[number] = stack
    return [_named_once(stack) if len(stack) > 1 else stack for stack in stacks]


def _belongs(box: Box, stack: list[Box]) -> bool:
    """A main operator starts a stack, unless its own module reshapes the input first, as PyTorch's Linear does."""
    if len(stack) == _TALLEST_STACK or stack[0].part.parent != box.part.parent:
        return False
    return box.minor or (bool(box.name) and all(above.minor and above.name == box.name for above in stack))


def _named_once(stack: list[Box]) -> list[Box]:
    bearers: dict[str, Box] = {}
    for box in sorted(stack, key=lambda box: box.minor):
        bearers.setdefault(box.name, box)
    return [box if bearers[box.name] is box else replace(box, name="") for box in stack]
