"""The last step for a group: choose each layer's y, and trace the lines. They move sideways only between layers."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from layerglass.drawing.layout.columns import place
from layerglass.drawing.layout.geometry import Point, Rect
from layerglass.drawing.layout.layers import Layered, Level, Segment, Vertex, layered
from layerglass.drawing.layout.ordering import order

_LAYER_GAP = 22.0
_BORDER_GAP = 10.0
_ARROWHEAD = 7.0
_PORT_SPACING = 16.0


@dataclass(frozen=True, slots=True)
class Solved:
    width: float
    height: float
    boxes: list[Rect]
    lines: list[list[Point] | None]
    """One for each link; None where it was too long to route."""


def solve(level: Level) -> Solved:
    graph = layered(level)
    order(graph.layers)
    place(graph.layers)
    vertices = [vertex for layer in graph.layers for vertex in layer]
    left = min((vertex.x - vertex.width / 2 for vertex in vertices), default=0.0)
    for vertex in vertices:
        vertex.x -= left
    for box in graph.boxes:
        _spread_ports(box)
    tracer = _Tracer(graph, _bands(graph.layers, level))
    return Solved(
        width=max((vertex.x + vertex.width / 2 for vertex in vertices), default=0.0),
        height=tracer.bands[-1][1] if vertices else 0.0,
        boxes=[tracer.rect(box) for box in graph.boxes[: len(level.sizes)]],
        lines=[tracer.line(link) for link in range(len(level.links))],
    )


def without_straight_runs(points: Iterable[Point]) -> list[Point]:
    kept: list[Point] = []
    for point in points:
        _extend(kept, point)
    return kept


def _extend(line: list[Point], point: Point) -> None:
    if len(line) > 1 and abs(line[-2][0] - point[0]) < 0.01 and abs(line[-1][0] - point[0]) < 0.01:
        line[-1] = point
    elif not line or line[-1] != point:
        line.append(point)


def _spread_ports(box: Vertex) -> None:
    """Give each arriving line, and each leaving net, its own place on the box's edge."""
    arriving = [segment for segment in box.above if segment.bottom_free]
    ports = _ports(box, [segment.top.x + segment.top_port for segment in arriving])
    for segment, port in zip(arriving, ports, strict=True):
        segment.bottom_port = port
    if len(box.below) > 1:
        nets: dict[int, list[Segment]] = {}
        for segment in box.below:
            if segment.top_free:
                nets.setdefault(segment.net, []).append(segment)
        ends = [min((s.bottom.x + s.bottom_port for s in net), key=lambda x: abs(x - box.x)) for net in nets.values()]
        for net, port in zip(nets.values(), _ports(box, ends), strict=True):
            for segment in net:
                segment.top_port = port


def _ports(box: Vertex, far_ends: list[float]) -> list[float]:
    """The line that is nearest to straight keeps the centre, and one that is nearly straight becomes so."""
    ranked = sorted(range(len(far_ends)), key=far_ends.__getitem__)
    ports = [0.0] * len(ranked)
    if len(ranked) > 1:
        centre = min(range(len(ranked)), key=lambda rank: abs(far_ends[ranked[rank]] - box.x))
        spacing = min(_PORT_SPACING, 0.4 * box.width / max(centre, len(ranked) - 1 - centre))
        for rank, index in enumerate(ranked):
            ports[index] = (rank - centre) * spacing
    for rank, index in enumerate(ranked):
        straight = far_ends[index] - box.x
        least = ports[ranked[rank - 1]] + _PORT_SPACING / 2 if rank else -0.4 * box.width
        most = ports[ranked[rank + 1]] - _PORT_SPACING / 2 if rank + 1 < len(ranked) else 0.4 * box.width
        if least <= straight <= most and abs(straight - ports[index]) <= _PORT_SPACING:
            ports[index] = straight
    return ports


def _bands(layers: list[list[Vertex]], level: Level) -> list[tuple[float, float]]:
    """The top and bottom of each layer. A gap grows with the sideways travel in it, so that no curve lies flat."""
    bands: list[tuple[float, float]] = []
    y = 0.0
    for index, layer in enumerate(layers):
        if index:
            arriving = (segment for vertex in layer for segment in vertex.above)
            travel = max((abs(s.top.x + s.top_port - s.bottom.x - s.bottom_port) for s in arriving), default=0.0)
            at_border = (index == 1 and level.entries) or (index == len(layers) - 1 and level.exits)
            y += (_BORDER_GAP if at_border else _LAYER_GAP) + min(1.4 * travel**0.5, 70.0)
        bands.append((y, y := y + max((vertex.height for vertex in layer), default=0.0)))
    return bands


class _Tracer:
    def __init__(self, graph: Layered, bands: list[tuple[float, float]]) -> None:
        self._graph = graph
        self.bands = bands
        # Only a trunk's bends are kept, so that a line costs as much as its bends and not as much as its length.
        self._bends = {
            net: [s for s in trunk if abs(s.top.x + s.top_port - s.bottom.x) > 0.01]
            for net, trunk in graph.trunks.items()
        }

    def rect(self, box: Vertex) -> Rect:
        top, bottom = self.bands[box.layer]
        return Rect(box.x - box.width / 2, (top + bottom - box.height) / 2, box.width, box.height)

    def line(self, link: int) -> list[Point] | None:
        down = self._descent(link)
        if link not in self._graph.loops:
            return down
        back, again = self._descent(self._graph.loops[link]), self._descent(self._graph.loops[link] + 1)
        return down + back[::-1] + again if down and back and again else None

    def _descent(self, link: int) -> list[Point] | None:
        last = self._graph.arrivals[link]
        if last is None:
            return None
        first = self._graph.trunks[last.net][0] if last.top.passing else last
        bends = self._bends[last.net]
        passed = bisect.bisect_left(bends, last.top.layer, key=lambda segment: segment.top.layer)
        source = self.rect(first.top)
        line = [(first.top.x + first.top_port, source.y + source.height)]
        for segment in itertools.chain(bends[:passed], [last]):
            top, bottom = self.bands[segment.top.layer][1], self.bands[segment.bottom.layer][0]
            _extend(line, (segment.top.x + segment.top_port, top))
            _extend(line, (segment.bottom.x + segment.bottom_port, bottom - _ARROWHEAD))
        _extend(line, (last.bottom.x + last.bottom_port, self.rect(last.bottom).y))
        return line
