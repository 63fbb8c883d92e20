"""Step three for a group: choose each vertex's x.

Vertices are first tied into rigid columns, as in Brandes and Köpf, "Fast and Simple Horizontal Coordinate
Assignment" (2001). Their method then averages four alignments, which makes a residual network zigzag. Here the
longest path is one straight column, and the others gather around it.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from dataclasses import dataclass, field

from layerglass.drawing.layout.layers import Segment, Vertex

_GAPS = (24.0, 16.0, 10.0)
"""Between two boxes, a box and a line, and two lines."""


@dataclass(slots=True, eq=False)
class _Column:
    boxes: int = 0
    turn: int = 0
    """Its place in an order in which each column comes after all that are on its left."""
    x: float = 0.0
    placed: bool = False
    least: float = -math.inf
    most: float = math.inf
    left: dict[_Column, float] = field(default_factory=dict)
    """Each neighbour, and the smallest distance to it."""
    right: dict[_Column, float] = field(default_factory=dict)
    pulls: list[tuple[_Column, float]] = field(default_factory=list)
    """For each line to another column: the distance from that column at which the line would be straight."""


def place(layers: list[list[Vertex]]) -> None:
    column_of = _tie_columns(layers)
    for layer in layers:
        for first, second in itertools.pairwise(layer):
            gap = _GAPS[(not first.width) + (not second.width)]
            distance = first.x - second.x + (first.width + second.width) / 2 + gap
            left, right = column_of[first], column_of[second]
            left.right[right] = right.left[left] = max(distance, left.right.get(right, distance))
        for vertex in layer:
            for segment in vertex.below:
                upper, lower = column_of[vertex], column_of[segment.bottom]
                if upper is not lower and not _is_bypass(segment):
                    offset = vertex.x + segment.top_port - segment.bottom.x - segment.bottom_port
                    lower.pulls.append((upper, offset))
                    upper.pulls.append((lower, -offset))
    columns = _left_to_right(list(dict.fromkeys(column_of.values())))
    _gather(columns)
    for _ in range(2):
        for column in (*columns, *reversed(columns)):
            least = max((other.x + distance for other, distance in column.left.items()), default=-math.inf)
            most = min((other.x - distance for other, distance in column.right.items()), default=math.inf)
            column.x = min(max(_wish(column), least), most)
    for vertex, column in column_of.items():
        vertex.x += column.x


def _tie_columns(layers: list[list[Vertex]]) -> dict[Vertex, _Column]:
    """Pick the segments that will be vertical. This leaves each vertex's x relative to its column."""
    column_of: dict[Vertex, _Column] = {}
    for layer in layers:
        tops: list[int] = []
        bottoms: list[int] = []
        arriving = [segment for vertex in layer for segment in vertex.above if not _is_bypass(segment)]
        for segment in _by_claim(arriving, column_of):
            top, bottom = segment.top, segment.bottom
            slot = bisect.bisect_left(tops, top.position)
            if slot and bottoms[slot - 1] >= bottom.position:
                continue
            if slot < len(tops) and (tops[slot] == top.position or bottoms[slot] <= bottom.position):
                continue
            tops.insert(slot, top.position)
            bottoms.insert(slot, bottom.position)
            column_of[bottom] = column_of[top]
            bottom.x = top.x + segment.top_port - segment.bottom_port
        for vertex in layer:
            if vertex not in column_of:
                column_of[vertex] = _Column()
            column_of[vertex].boxes += not vertex.passing
    return column_of


def _is_bypass(segment: Segment) -> bool:
    """A line enters a group above its first reader, and not above the residual connection that branches off."""
    entry = segment.top
    return segment.bottom.passing and not entry.width and not all(other.bottom.passing for other in entry.below[:8])


def _by_claim(segments: list[Segment], column_of: dict[Vertex, _Column]) -> list[Segment]:
    """Trunks have the first claim to be straight, then the longest path, the longest column, the middle of a fan."""
    if len(segments) < 2:
        return segments
    middle_below = {s.top: 0.0 for s in segments}
    middle_above = {s.bottom: 0.0 for s in segments}
    for segment in segments:
        middle_below[segment.top] += segment.bottom.position / len(segment.top.below)
        middle_above[segment.bottom] += segment.top.position / len(segment.bottom.above)

    def claim(segment: Segment) -> tuple[float, ...]:
        top, bottom = segment.top, segment.bottom
        kind = 0 if top.passing and bottom.passing else 1 + (top.passing or bottom.passing)
        # Of two arguments, the first is usually the data and the second a mask or a bias.
        is_second = len(bottom.above) == 2 and segment is bottom.above[1]
        off_centre = abs(bottom.position - middle_below[top]) + abs(top.position - middle_above[bottom])
        length = (-min(top.reach, bottom.reach), -column_of[top].boxes)
        return kind, *length, is_second, round(off_centre, 3), top.position + bottom.position

    return sorted(segments, key=claim)


def _left_to_right(columns: list[_Column]) -> list[_Column]:
    waiting = {column: len(column.left) for column in columns}
    ordered = [column for column in columns if not column.left]
    for turn, column in enumerate(ordered):
        column.turn = turn
        for other in column.right:
            waiting[other] -= 1
            if not waiting[other]:
                ordered.append(other)
    return ordered


def _gather(columns: list[_Column]) -> None:
    """Place the longest column, then those joined to what is placed, always leaving room for the rest."""
    for seed in sorted(columns, key=lambda column: -column.boxes):
        queue = [(0, seed.turn)]
        while queue:
            column = columns[heapq.heappop(queue)[1]]
            if column.placed:
                continue
            column.x = column.least = column.most = min(max(_wish(column), column.least), column.most)
            column.placed = True
            _reserve_room(column, columns)
            for other, _ in column.pulls:
                if not other.placed:
                    heapq.heappush(queue, (-other.boxes, other.turn))


def _reserve_room(start: _Column, columns: list[_Column]) -> None:
    queue = [start.turn]
    while queue:
        column = columns[heapq.heappop(queue)]
        for other, distance in column.right.items():
            if column.least + distance > other.least + 1e-6:
                other.least = column.least + distance
                heapq.heappush(queue, other.turn)
    queue = [-start.turn]
    while queue:
        column = columns[-heapq.heappop(queue)]
        for other, distance in column.left.items():
            if column.most - distance < other.most - 1e-6:
                other.most = column.most - distance
                heapq.heappush(queue, -other.turn)


def _wish(column: _Column) -> float:
    """The median makes the lines' sideways travel least. Of two medians, either makes a line straight."""
    wishes = sorted(other.x + offset for other, offset in column.pulls if other.placed)
    if not wishes:
        return column.x
    return min(wishes[(len(wishes) - 1) // 2], wishes[len(wishes) // 2], key=lambda wish: abs(wish - column.x))
