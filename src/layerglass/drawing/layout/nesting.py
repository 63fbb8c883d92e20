"""Lays out groups inside groups. An arrow is cut at each border that it crosses, and joined again at the end."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from layerglass.drawing.layout.geometry import Arrow, Item, Layout, Point, Rect, Route
from layerglass.drawing.layout.layers import Level, Link
from layerglass.drawing.layout.packing import solve_in_pieces
from layerglass.drawing.layout.routing import Solved, without_straight_runs

_PADDING = 12.0
_BORDER = -1
"""Stands for the group's own edge, at one end of a piece of an arrow."""

_Net = tuple[int, int]
_solve_cached = functools.lru_cache(maxsize=256)(solve_in_pieces)
_LARGEST_CACHED = 2_000


@dataclass(slots=True, eq=False)
class _Group:
    members: list[int] = field(default_factory=list)
    pieces: dict[tuple[int, int, _Net], int] = field(default_factory=dict)
    """Each distinct (source, target, net), and its number."""
    entry_ports: dict[_Net, float] = field(default_factory=dict)
    exit_ports: dict[_Net, float] = field(default_factory=dict)
    solved: Solved = field(init=False)
    size: tuple[float, float] = (0.0, 0.0)
    title_x: float = 0.0
    origin: Point = (0.0, 0.0)
    """Where the contents start: within the group at first, and in the whole picture at the end."""


_Groups = dict[int | None, _Group]


def lay_out(items: Sequence[Item], arrows: Sequence[Arrow]) -> Layout:
    """Place `items` so that none overlap and no arrow crosses a box. Cycles are allowed."""
    groups: _Groups = {None: _Group()}
    depths: list[int] = []
    for index, item in enumerate(items):
        if item.parent is not None and not 0 <= item.parent < index:
            raise ValueError(f"item {index} must come after its parent, {item.parent}")
        depths.append(0 if item.parent is None else depths[item.parent] + 1)
        if item.parent not in groups:
            groups[item.parent] = _Group()
        groups[item.parent].members.append(index)
    journeys = [_cut_at_borders(arrow, items, depths, groups) for arrow in arrows]
    frames = sorted(index for index in groups if index is not None)
    for index in reversed(frames):
        _solve_group(groups[index], items[index], items, groups)
    _solve_group(groups[None], None, items, groups)

    boxes = [Rect(0, 0, 0, 0)] * len(items)
    titles = {}
    for frame in (None, *frames):
        group = groups[frame]
        if frame is not None:
            x, y, _, _ = boxes[frame]
            group.origin = (x + group.origin[0], y + group.origin[1])
            titles[frame] = Rect(x + group.title_x, y, items[frame].width, items[frame].height)
        for member, (x, y, width, height) in zip(group.members, group.solved.boxes, strict=False):
            boxes[member] = Rect(x + group.origin[0], y + group.origin[1], width, height)
    routes = [_joined(journey, boxes[a.source], boxes[a.target]) for a, journey in zip(arrows, journeys, strict=True)]
    return Layout(*groups[None].size, boxes, routes, titles)


def _cut_at_borders(
    arrow: Arrow, items: Sequence[Item], depths: list[int], groups: _Groups
) -> list[tuple[_Group, int]]:
    """The arrow's pieces in order, each as a group and its number there."""
    net = (arrow.source, arrow.port)
    source, target = arrow.source, arrow.target
    leaving, entering = [], []
    while items[source].parent != items[target].parent:
        outer_source, outer_target = items[source].parent, items[target].parent
        if outer_source is not None and depths[source] >= depths[target]:
            leaving.append((outer_source, source, _BORDER))
            source = outer_source
        elif outer_target is not None:
            entering.append((outer_target, _BORDER, target))
            target = outer_target
    journey = []
    for index, start, end in (*leaving, (items[source].parent, source, target), *reversed(entering)):
        pieces = groups[index].pieces
        journey.append((groups[index], pieces.setdefault((start, end, net), len(pieces))))
    return journey


def _solve_group(group: _Group, title: Item | None, items: Sequence[Item], groups: _Groups) -> None:
    local = {member: index for index, member in enumerate(group.members)}
    sizes = [groups[member].size if member in groups else items[member][:2] for member in group.members]
    entries: dict[_Net, int] = {}
    exits: dict[_Net, int] = {}
    nets: dict[tuple[int, _Net], int] = {}

    def end(member: int, net: _Net, leaving: bool) -> tuple[int, float | None]:
        if member == _BORDER:
            border = entries if leaving else exits
            if net not in border:
                border[net] = len(sizes)
                sizes.append((0.0, 0.0))
            return border[net], 0.0
        if member in groups:
            return local[member], (groups[member].exit_ports if leaving else groups[member].entry_ports).get(net)
        return local[member], None

    links = []
    for source, target, net in group.pieces:
        (start, start_port), (stop, stop_port) = end(source, net, True), end(target, net, False)
        links.append(Link(start, stop, nets.setdefault((source, net), len(nets)), start_port, stop_port))
    level = Level(tuple(sizes), tuple(links), tuple(entries.values()), tuple(exits.values()))
    solved = group.solved = _solve_cached(level) if len(sizes) <= _LARGEST_CACHED else solve_in_pieces(level)
    if title is None:
        group.size = (solved.width, solved.height)
        return

    title_x = _title_place(title.width, solved.width, sorted(solved.boxes[entry].x for entry in level.entries))
    left = min(0.0, title_x) - _PADDING
    width = max(solved.width, title_x + title.width) + _PADDING - left
    top = title.height + (0.0 if entries else _PADDING / 2)
    group.size = (width, top + solved.height + (0.0 if exits else _PADDING))
    group.origin, group.title_x = (-left, top), title_x - left
    group.entry_ports = {net: solved.boxes[box].x - left - width / 2 for net, box in entries.items()}
    group.exit_ports = {net: solved.boxes[box].x - left - width / 2 for net, box in exits.items()}


def _title_place(title: float, contents: float, entries: list[float]) -> float:
    """The leftmost place between arriving lines that fits; failing that, the side where the group grows least."""
    clearance = 8.0
    if not entries:
        return min(0.0, (contents - title) / 2)
    for before, after in itertools.pairwise([-clearance, *entries, contents + clearance]):
        if after - before >= title + 2 * clearance:
            return before + clearance
    on_left, on_right = entries[0] - clearance - title, entries[-1] + clearance
    return on_left if -on_left <= on_right + title - contents + 2 * _PADDING else on_right


def _joined(journey: list[tuple[_Group, int]], source: Rect, target: Rect) -> Route:
    points: list[Point] = []
    for group, piece in journey:
        line = group.solved.lines[piece]
        if line is None:
            # Off centre, to stay clear of the lines that are drawn whole.
            start = (source.x + 0.9 * source.width, source.y + source.height)
            return Route([start, (target.x + 0.9 * target.width, target.y)], whole=False)
        left, top = group.origin
        points += [(x + left, y + top) for x, y in line]
    return Route(without_straight_runs(points))
