"""SVG from our own layout. It uses no script, no style sheet and no outside file, so it can be pasted anywhere."""

from __future__ import annotations

import html
import itertools
import math
import unicodedata
from collections.abc import Iterator

from layerglass.base.printing import printable, shortened
from layerglass.drawing import placement
from layerglass.drawing.diagram import Box, Diagram, Edge
from layerglass.drawing.layout import Point, Rect, Route
from layerglass.drawing.placement import DETAIL_HEIGHT, DETAIL_SIZE, GAP, PADDING, TITLE_SIZE, text_width
from layerglass.drawing.style import (
    EAST_ASIAN_FONT,
    FAINT_INK,
    FONT,
    FRAME,
    INK,
    LINE,
    REPEAT,
    Stroke,
    is_control,
    outline_of,
    tags_of,
)
from layerglass.report.status import NOT_COMPARED

_MARGIN = 20.0
_HEADING_SIZE = 15.0
_NOTE_HEIGHT = 16.0
_LONGEST_NOTE = 110
_RADIUS = 5.0
_HEAD_LENGTH = 6.0
_STUB = 12.0
_TINT = "#f5f7fa"
_DASHES = ' stroke-dasharray="4 3"'
_HATCH = (
    '<defs><pattern id="hatch" width="7" height="7" patternUnits="userSpaceOnUse" patternTransform="rotate(45)">'
    '<rect width="2" height="7" fill="#000" fill-opacity="0.1"/></pattern></defs>'
)


class SvgPlotter:
    def plot(self, diagram: Diagram) -> str:
        placed = placement.place(diagram)
        title, *notes = (shortened(line, _LONGEST_NOTE) for line in (diagram.title, *diagram.notes))
        widths = [text_width(title, _HEADING_SIZE, bold=True), *(text_width(note, DETAIL_SIZE + 1) for note in notes)]
        keys = sorted({box.legend: box for box in diagram.boxes.values() if box.legend}.values(), key=_key_order)
        inner = max(placed.width, *widths, 380 * bool(keys))
        heading = [_text(title, 0, 12, _HEADING_SIZE, INK, bold=True)]
        heading += [
            _text(note, 0, 31 + _NOTE_HEIGHT * row, DETAIL_SIZE + 1, FAINT_INK) for row, note in enumerate(notes)
        ]
        legend, top = _legend(keys, inner, 24 + _NOTE_HEIGHT * len(notes))
        top += 12
        width, height = math.ceil(inner + 2 * _MARGIN), math.ceil(top + placed.height + 2 * _MARGIN)
        elements = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
            f' font-family="{FONT}">',
            _HATCH,
            f'<rect width="{width}" height="{height}" fill="#ffffff"/>',
            f'<g transform="translate({_MARGIN:g} {_MARGIN:g})">',
            *heading,
            *legend,
            f'<g transform="translate({round((inner - placed.width) / 2)} {top:g})">',
            *_frames(placed.frames),
            *(element for line in placed.lines for element in _line(*line)),
            *(element for label in placed.labels for element in _label(*label)),
            *(element for stack in placed.stacks for element in _stack(*stack)),
            "</g></g></svg>",
        ]
        return "\n".join(elements) + "\n"


def _key_order(box: Box) -> tuple[str, float]:
    finding = box.part.finding
    return (finding.status, -1.0 if finding.error is None else finding.error) if finding else ("", box.part.share)


def _legend(keys: list[Box], width: float, top: float) -> tuple[list[str], float]:
    """Its elements, and where it ends."""
    elements, x = [], 0.0
    for box in keys:
        needed = 22 + text_width(box.legend, DETAIL_SIZE)
        if x and x + needed > width:
            x, top = 0.0, top + _NOTE_HEIGHT + 2
        swatch = _outline(Rect(x, top + 2, 17, 12), 2, 2)
        stroke = outline_of(box.part)
        elements += [*_filled(swatch, box), _stroked(swatch, stroke._replace(width=min(stroke.width, 1)))]
        elements.append(_text(box.legend, x + 22, top + 12, DETAIL_SIZE, FAINT_INK))
        x += needed + 14
    return elements, top + (_NOTE_HEIGHT + 2) * bool(keys)


def _frames(frames: list[tuple[Box, Rect, Rect]]) -> Iterator[str]:
    tinted: dict[int | None, bool] = {None: False}
    for box, place, title in frames:
        tinted[box.part.id] = not tinted[box.part.parent]
        stroke = f'stroke="{REPEAT}" stroke-width="1.4"' if box.part.count > 1 else f'stroke="{FRAME}"'
        yield f'<g class="frame">{_tooltip(box)}'
        yield f'<path d="{_outline(place, 9, 9)}" fill="{_TINT if tinted[box.part.id] else "#ffffff"}" {stroke}/>'
        yield from _head(box, title.x, title.y + 17, REPEAT)
        yield "</g>"


def _stack(boxes: list[Box], place: Rect) -> Iterator[str]:
    first = boxes[0].part
    is_end = first.kind in ("input", "output")
    radius = min(place.height / 2, 14) if is_end else 0 if first.kind == "constant" else _RADIUS
    if first.count > 1:  # A second card, behind the first.
        behind = _outline(place._replace(x=place.x + 3, y=place.y + 3), radius, radius)
        yield f'<path d="{behind}" fill="#ffffff" stroke="{LINE}"/>'
    y, borders = place.y, []
    for position, box in enumerate(boxes):
        height = placement.height_of(box, position)
        shape = _outline(place._replace(y=y, height=height), radius * (not position), radius * (box is boxes[-1]))
        borders.append((outline_of(box.part), shape))
        yield f'<g class="{box.part.kind}">{_tooltip(box)}'
        yield from _filled(shape, box)
        left, base = place.x + PADDING, y + (13.5 if position else 15.3)
        if is_end and not box.name and not tags_of(box.part):
            yield _text(box.title, place.x + place.width / 2, base, TITLE_SIZE, INK, bold=True, anchor="middle")
        else:
            yield from _head(box, left + 3 * is_end, base, INK)
        for row, line in enumerate(box.details, 1):
            if placement.is_one_line(box):
                yield _text(line, place.x + place.width - PADDING, base, DETAIL_SIZE, FAINT_INK, anchor="end")
            else:
                x, anchor = (place.x + place.width / 2, "middle") if is_end else (left, "")
                yield _text(line, x, base + DETAIL_HEIGHT * row + 0.5, DETAIL_SIZE, FAINT_INK, anchor=anchor)
        yield "</g>"
        y += height
    for stroke, shape in sorted(borders, key=lambda border: border[0].width):
        yield _stroked(shape, stroke)


def _head(box: Box, x: float, base: float, colour: str) -> Iterator[str]:
    yield _text(box.title, x, base, TITLE_SIZE, colour, bold=True)
    x += text_width(box.title, TITLE_SIZE, bold=True) + GAP
    if box.name:
        yield _text(box.name, x, base, DETAIL_SIZE, FAINT_INK)
        x += text_width(box.name, DETAIL_SIZE) + GAP
    for tag, fill in tags_of(box.part).items():
        width = placement.tag_width(tag)
        yield f'<path d="{_outline(Rect(x, base - 11.3, width, 14.5), 7, 7)}" fill="{fill}"/>'
        yield _text(tag, x + width / 2, base - 0.3, DETAIL_SIZE, "#ffffff", bold=True, anchor="middle")
        x += width + GAP


def _line(edge: Edge, route: Route) -> Iterator[str]:
    (start_x, start_y), (end_x, end_y) = route.points[0], route.points[-1]
    if route.whole:
        path = _curve([*route.points[:-1], (end_x, end_y - _HEAD_LENGTH + 1)])
    else:
        path = f"M{start_x:.1f} {start_y:.1f}v{_STUB:g}M{end_x:.1f} {end_y - _STUB - _HEAD_LENGTH:.1f}v{_STUB:g}"
    dashed = not route.whole or is_control(edge)
    yield f'<path class="edge" d="{path}" fill="none" stroke="{LINE}" stroke-width="1.2"{_DASHES * dashed}/>'
    yield f'<path d="M{end_x:.1f} {end_y - 0.5:.1f}l-3.2 -{_HEAD_LENGTH:g}h6.4z" fill="{LINE}"/>'


def _curve(points: list[Point]) -> str:
    """Each sideways step leaves and arrives vertically, and stays within the rectangle that the layout keeps clear."""
    steps = [f"M{points[0][0]:.1f} {points[0][1]:.1f}"]
    for (x, y), (next_x, next_y) in itertools.pairwise(points):
        middle = (y + next_y) / 2
        bend = f"C{x:.1f} {middle:.1f} {next_x:.1f} {middle:.1f} " if abs(next_x - x) > 0.05 else "L"
        steps.append(f"{bend}{next_x:.1f} {next_y:.1f}")
    return "".join(steps)


def _label(text: str, place: Rect) -> Iterator[str]:
    yield f'<path d="{_outline(place, 3, 3)}" fill="#ffffff"/>'
    yield _text(text, place.x + place.width / 2, place.y + 11, DETAIL_SIZE, FAINT_INK, anchor="middle")


def _outline(place: Rect, top: float, bottom: float) -> str:
    """A rectangle whose upper and lower corners each have their own radius."""

    def corner(radius: float, right: int, down: int) -> str:
        return f"a{radius:g} {radius:g} 0 0 1 {right * radius:g} {down * radius:g}" if radius else ""

    x, y, width, height = place
    return (
        f"M{x + top:.1f} {y:.1f}H{x + width - top:.1f}{corner(top, 1, 1)}V{y + height - bottom:.1f}"
        f"{corner(bottom, -1, 1)}H{x + bottom:.1f}{corner(bottom, -1, -1)}V{y + top:.1f}{corner(top, 1, -1)}z"
    )


def _filled(shape: str, box: Box) -> Iterator[str]:
    yield f'<path d="{shape}" fill="{_escaped(box.color)}"/>'
    if box.part.finding and box.part.finding.status == NOT_COMPARED:
        yield f'<path d="{shape}" fill="url(#hatch)"/>'


def _stroked(shape: str, stroke: Stroke) -> str:
    dashes = _DASHES * stroke.dashed
    return f'<path d="{shape}" fill="none" stroke="{stroke.colour}" stroke-width="{stroke.width:g}"{dashes}/>'


def _text(text: str, x: float, y: float, size: float, colour: str, bold: bool = False, anchor: str = "") -> str:
    extras = ' font-weight="bold"' * bold + f' text-anchor="{anchor}"' * bool(anchor)
    if not text.isascii() and any(unicodedata.east_asian_width(character) == "W" for character in text):
        extras += f' font-family="{EAST_ASIAN_FONT}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size:g}" fill="{colour}"{extras}>{_escaped(text)}</text>'


def _tooltip(box: Box) -> str:
    lines = "\n".join(map(_escaped, box.tooltip.split("\n")))
    return f"<title>{lines}</title>" if lines else ""


def _escaped(text: str) -> str:
    return html.escape(printable(text))
