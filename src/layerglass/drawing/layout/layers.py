"""Step one for a group: put boxes in layers, so that every line joins two neighbouring layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_TURN_WIDTH = 16.0


class Link(NamedTuple):
    """An arrow within one group. A port is a fixed distance from the box's centre, or None where any will do."""

    source: int
    target: int
    net: int
    """Links of one net have one source, and share a trunk."""
    source_port: float | None = None
    target_port: float | None = None


class Level(NamedTuple):
    """All that decides the layout of one group, and so the key under which it is cached."""

    sizes: tuple[tuple[float, float], ...]
    links: tuple[Link, ...]
    entries: tuple[int, ...] = ()
    """Boxes of no size on the group's top edge, where arrows come in."""
    exits: tuple[int, ...] = ()


@dataclass(slots=True, eq=False)
class Vertex:
    """A box, or a point where a trunk passes through a layer."""

    width: float = 0.0
    height: float = 0.0
    passing: bool = False
    layer: int = 0
    reach: int = 0
    """The length of the longest path through this box. The longest of all is drawn straight."""
    position: int = 0
    x: float = 0.0
    above: list[Segment] = field(default_factory=list)
    below: list[Segment] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Segment:
    top: Vertex
    bottom: Vertex
    net: int
    top_port: float = 0.0
    bottom_port: float = 0.0
    top_free: bool = False
    bottom_free: bool = False


@dataclass(slots=True)
class Layered:
    boxes: list[Vertex]
    layers: list[list[Vertex]]
    trunks: dict[int, list[Segment]]
    """For each net, the segments that end at its passing points, top first."""
    arrivals: list[Segment | None]
    """For each link, its last segment, or None if it was too long to route."""
    loops: dict[int, int]
    """For each link that closes a cycle, the first of the two extra links that lead it back up and down again."""


def layered(level: Level) -> Layered:
    boxes = [Vertex(width, height) for width, height in level.sizes]
    links = list(level.links)
    loops = _open_cycles(boxes, links)
    _assign_layers(boxes, links, level)
    layers: list[list[Vertex]] = [[] for _ in range(1 + max((box.layer for box in boxes), default=-1))]
    for box in boxes:
        layers[box.layer].append(box)
    longest = _longest_routed(boxes, links)
    trunks: dict[int, list[Segment]] = {}
    arrivals: list[Segment | None] = []
    for link in links:
        source, target = boxes[link.source], boxes[link.target]
        passes = target.layer - source.layer - 1
        if passes > longest:
            arrivals.append(None)
            continue
        trunk = trunks.setdefault(link.net, [])
        while len(trunk) < passes:
            point = Vertex(passing=True, layer=source.layer + len(trunk) + 1)
            layers[point.layer].append(point)
            trunk.append(_join(trunk[-1].bottom if trunk else source, point, link))
        arrivals.append(_join(trunk[passes - 1].bottom if passes else source, target, link))
    return Layered(boxes, layers, trunks, arrivals, loops)


def _join(top: Vertex, bottom: Vertex, link: Link) -> Segment:
    start = 0.0 if top.passing else link.source_port
    end = 0.0 if bottom.passing else link.target_port
    segment = Segment(top, bottom, link.net, start or 0.0, end or 0.0, start is None, end is None)
    top.below.append(segment)
    bottom.above.append(segment)
    return segment


def _open_cycles(boxes: list[Vertex], links: list[Link]) -> dict[int, int]:
    """Replace each link that closes a cycle by three that point down, to and from a turn below and a turn above."""
    loops = {}
    net = max((link.net for link in links), default=0)
    side = _TURN_WIDTH / 2
    for index in _closing_links(len(boxes), links):
        link, upper, lower = links[index], len(boxes), len(boxes) + 1
        boxes += [Vertex(_TURN_WIDTH), Vertex(_TURN_WIDTH)]
        loops[index] = len(links)
        links[index] = link._replace(target=lower, target_port=-side)
        links.append(Link(upper, lower, net + 1, side, side))
        links.append(Link(upper, link.target, net + 2, -side, link.target_port))
        net += 2
    return loops


def _closing_links(count: int, links: Sequence[Link]) -> list[int]:
    if all(link.source < link.target for link in links):
        return []
    leaving: list[list[int]] = [[] for _ in range(count)]
    for index, link in enumerate(links):
        leaving[link.source].append(index)
    closing = []
    on_path: dict[int, bool] = {}
    for start in range(count):
        path = [] if start in on_path else [start]
        while path:
            box = path[-1]
            on_path[box] = bool(leaving[box])
            if not leaving[box]:
                path.pop()
                continue
            index = leaving[box].pop()
            if links[index].target not in on_path:
                path.append(links[index].target)
            elif on_path[links[index].target]:
                closing.append(index)
    return closing


def _assign_layers(boxes: list[Vertex], links: Sequence[Link], level: Level) -> None:
    """A box with no input comes as late as it can, next to its reader. Every other comes as early as it can."""
    before: list[list[int]] = [[] for _ in boxes]
    after: list[list[int]] = [[] for _ in boxes]
    for link in links:
        before[link.target].append(link.source)
        after[link.source].append(link.target)
    waiting = [len(sources) for sources in before]
    order = [box for box, count in enumerate(waiting) if not count]
    for box in order:
        for target in after[box]:
            waiting[target] -= 1
            if not waiting[target]:
                order.append(target)

    entries, exits = set(level.entries), set(level.exits)
    layer = [int(bool(entries) and box not in entries) for box in range(len(boxes))]

    def settle() -> None:
        for box in order:
            if before[box]:
                layer[box] = 1 + max(layer[source] for source in before[box])

    settle()
    earliest, remaining = layer.copy(), [0] * len(boxes)
    for box in reversed(order):
        if after[box]:
            remaining[box] = 1 + max(remaining[target] for target in after[box])
            if box not in entries:
                layer[box] = min(layer[target] for target in after[box]) - 1
    settle()
    last = 1 + max((depth for box, depth in enumerate(layer) if box not in exits), default=0)
    for box, vertex in enumerate(boxes):
        vertex.layer = last if box in exits else layer[box]
        vertex.reach = earliest[box] + remaining[box]


def _longest_routed(boxes: Sequence[Vertex], links: Sequence[Link]) -> int:
    """A training graph joins each forward node to its backward node: routing all of those takes quadratic time."""
    budget = 30_000 + 6 * len(boxes)
    passes = [boxes[link.target].layer - boxes[link.source].layer - 1 for link in links]
    longest = max(passes, default=0)
    while longest > 4:
        trunks: dict[int, int] = {}
        for link, count in zip(links, passes, strict=True):
            if trunks.get(link.net, 0) < count <= longest:
                trunks[link.net] = count
        if sum(trunks.values()) <= budget:
            break
        longest //= 2
    return longest
