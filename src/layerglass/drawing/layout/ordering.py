"""Step two for a group: order each layer so that few lines cross.

Sweeps by barycentre with swaps of neighbours, after Gansner et al., "A Technique for Drawing Directed Graphs" (1993).
"""

from __future__ import annotations

import bisect
import random

from layerglass.drawing.layout.layers import Segment, Vertex

Layers = list[list[Vertex]]

_MOST_STARTS = 12
_EFFORT = 24_000
"""Vertices times sweeps. Small graphs get many sweeps, which is where a person would notice a needless crossing."""


def order(layers: Layers) -> None:
    size = sum(map(len, layers))
    sweeps = max(2, min(12, _EFFORT // max(size, 1)))
    best, fewest = layers, None
    for start in range(max(1, min(_MOST_STARTS, _EFFORT // (max(size, 1) * sweeps)))):
        downwards = start % 2 == 0
        # Sweeps seldom move a long trunk across a block, so later starts shuffle. The seed keeps pictures the same.
        trial = _depth_first(layers, downwards, random.Random(start) if start > 1 else None)
        for sweep in range(sweeps + 1 if start < 2 else 5):
            if sweep:
                # Ties flip on every other pair of sweeps, which lets a whole trunk change sides.
                _sweep(trial, downwards=(sweep % 2 == 0) == downwards, flip_ties=sweep % 4 in (0, 3))
                _swap_neighbours(trial)
            count = sum(map(_crossings_below, trial))
            if fewest is None or count < fewest:
                best, fewest = [layer.copy() for layer in trial], count
            if not fewest:
                break
        if not fewest:
            break
    layers[:] = best
    for layer in layers:
        _number(layer)


def _number(layer: list[Vertex]) -> None:
    for position, vertex in enumerate(layer):
        vertex.position = position


def _top(segment: Segment) -> float:
    return segment.top.position + segment.top_port / (segment.top.width + 1)


def _bottom(segment: Segment) -> float:
    return segment.bottom.position + segment.bottom_port / (segment.bottom.width + 1)


def _depth_first(layers: Layers, downwards: bool, chance: random.Random | None) -> Layers:
    """Boxes go before trunks, so that every residual connection starts out on the right of its block."""
    found: Layers = [[] for _ in layers]
    seen: set[Vertex] = set()
    for layer in layers if downwards else reversed(layers):
        stack = chance.sample(layer, len(layer)) if chance else layer[::-1]
        while stack:
            vertex = stack.pop()
            if vertex in seen:
                continue
            seen.add(vertex)
            vertex.position = len(found[vertex.layer])
            found[vertex.layer].append(vertex)
            if downwards:
                onward = [(segment.top_port, segment.bottom) for segment in vertex.below]
            else:
                onward = [(segment.bottom_port, segment.top) for segment in vertex.above]
            if len(onward) > 1:
                onward.sort(key=lambda step: (step[0], chance.random() if chance else step[1].passing))
            stack.extend(other for _, other in reversed(onward))
    return found


def _sweep(layers: Layers, downwards: bool, flip_ties: bool) -> None:
    for layer in layers if downwards else reversed(layers):
        if len(layer) < 2:
            continue
        if downwards:
            pull = {vertex: sum(map(_top, vertex.above)) / len(vertex.above) for vertex in layer if vertex.above}
        else:
            pull = {vertex: sum(map(_bottom, vertex.below)) / len(vertex.below) for vertex in layer if vertex.below}
        moved = iter(sorted(reversed(pull) if flip_ties else pull, key=pull.__getitem__))
        layer[:] = [next(moved) if vertex in pull else vertex for vertex in layer]
        _number(layer)


def _swap_neighbours(layers: Layers) -> None:
    for layer in layers:
        if len(layer) < 2:
            continue
        ends = {vertex: (sorted(map(_top, vertex.above)), sorted(map(_bottom, vertex.below))) for vertex in layer}
        for _ in range(4):
            swapped = False
            for index in range(len(layer) - 1):
                left, right = layer[index], layer[index + 1]
                if _gain(ends[left][0], ends[right][0]) + _gain(ends[left][1], ends[right][1]) > 0:
                    layer[index], layer[index + 1] = right, left
                    swapped = True
            if not swapped:
                break
        _number(layer)


def _gain(left: list[float], right: list[float]) -> int:
    """How many crossings go away if two neighbours, whose lines end at these places, change sides."""
    gain = 0
    for end in left:
        gain += bisect.bisect_left(right, end) + bisect.bisect_right(right, end) - len(right)
    return gain


def _crossings_below(layer: list[Vertex]) -> int:
    lines = sorted((_top(segment), _bottom(segment)) for vertex in layer for segment in vertex.below)
    count = 0
    ends: list[float] = []
    for _, end in lines:
        place = bisect.bisect_right(ends, end)
        count += len(ends) - place
        ends.insert(place, end)
    return count
