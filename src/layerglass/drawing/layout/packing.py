"""Lays out a group's unconnected pieces one by one, and packs them. A file of weights has no lines at all."""

from __future__ import annotations

import math

from layerglass.drawing.layout.geometry import Point, Rect
from layerglass.drawing.layout.layers import Level
from layerglass.drawing.layout.routing import Solved, solve

_GAP = 24.0
_NARROWEST_SHELF = 700.0


def solve_in_pieces(level: Level) -> Solved:
    """The piece with the group's entries and exits, or else the tallest, is first. The others follow on shelves."""
    pieces = _pieces(level)
    if len(pieces) < 2:
        return solve(level)
    solved = [solve(_part_of(level, boxes, links)) for boxes, links in pieces]
    if level.entries or level.exits:
        origins = [(0.0, 0.0), *_shelved(solved[1:], solved[0].width + _GAP, _GAP / 2)]
    else:
        main = max(range(len(pieces)), key=lambda piece: solved[piece].height if pieces[piece][1] else 0)
        pieces.insert(0, pieces.pop(main))
        solved.insert(0, solved.pop(main))
        origins = _shelved(solved, 0.0, 0.0)
    width = max(left + piece.width for (left, _), piece in zip(origins, solved, strict=True))
    bottoms = [top + piece.height for (_, top), piece in zip(origins, solved, strict=True)]
    height = max(bottoms[0], max(bottoms[1:]) + _GAP / 2 * bool(level.exits))
    places = [Rect(0, 0, 0, 0)] * len(level.sizes)
    lines: list[list[Point] | None] = [None] * len(level.links)
    exits = set(level.exits)
    for (boxes, links), (left, top), piece in zip(pieces, origins, solved, strict=True):
        for box, place in zip(boxes, piece.boxes, strict=True):
            places[box] = place._replace(x=place.x + left, y=height if box in exits else place.y + top)
        for link, line in zip(links, piece.lines, strict=True):
            if line:
                onward = [(line[-1][0], height)] * (level.links[link].target in exits)
                lines[link] = [(x + left, y + top) for x, y in line] + onward
    return Solved(width, height, places, lines)


def _pieces(level: Level) -> list[tuple[list[int], list[int]]]:
    """Each piece's boxes and links. All that touches the group's border is one piece, the first."""
    leader = list(range(len(level.sizes)))

    def find(box: int) -> int:
        while leader[box] != box:
            leader[box] = leader[leader[box]]
            box = leader[box]
        return box

    border = (*level.entries, *level.exits)
    for first, second in (*((link.source, link.target) for link in level.links), *((box, border[0]) for box in border)):
        leader[find(second)] = find(first)
    pieces: dict[int, tuple[list[int], list[int]]] = {find(box): ([], []) for box in border[:1]}
    for box in range(len(leader)):
        pieces.setdefault(find(box), ([], []))[0].append(box)
    for index, link in enumerate(level.links):
        pieces[find(link.source)][1].append(index)
    return list(pieces.values())


def _part_of(level: Level, boxes: list[int], links: list[int]) -> Level:
    local = {box: index for index, box in enumerate(boxes)}
    inside = (level.links[index] for index in links)
    return Level(
        tuple(level.sizes[box] for box in boxes),
        tuple(link._replace(source=local[link.source], target=local[link.target]) for link in inside),
        tuple(local[box] for box in level.entries if box in local),
        tuple(local[box] for box in level.exits if box in local),
    )


def _shelved(pieces: list[Solved], left: float, top: float) -> list[Point]:
    """In reading order, filling roughly a square."""
    area = sum((piece.width + _GAP) * (piece.height + _GAP) for piece in pieces)
    limit = max(_NARROWEST_SHELF, math.sqrt(area))
    origins = []
    x, bottom = 0.0, top
    for piece in pieces:
        if x and x + piece.width > limit:
            x, top = 0.0, bottom + _GAP
        origins.append((left + x, top))
        x, bottom = x + piece.width + _GAP, max(bottom, top + piece.height)
    return origins
