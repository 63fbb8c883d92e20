"""Counts the pieces that a graph splits into when some operators run on the device and the others on the CPU."""

from __future__ import annotations

from typing import NamedTuple

from layerglass.graph import Graph


class Pieces(NamedTuple):
    device: int
    cpu: int


def count_pieces(graph: Graph, on_device: dict[int, bool]) -> Pieces:
    """The fewest pieces that can run one after another. A node that `on_device` leaves out goes with either side."""
    sides = set(on_device.values())
    if len(sides) < 2:
        return Pieces(int(True in sides), int(False in sides))
    reads = [graph.reads(node) for node in graph.nodes]
    return min((_alternating(graph, reads, on_device, first) for first in (True, False)), key=sum)


def _alternating(graph: Graph, reads: list[list[int]], on_device: dict[int, bool], device_first: bool) -> Pieces:
    """The sides take turns, and each node joins the earliest turn of its side in which its inputs are ready."""
    ready = [0] * (len(graph.values) + 1)  # The spare place takes what is written to ABSENT.
    turns = set()
    for index, node in enumerate(graph.nodes):
        turn = max(map(ready.__getitem__, reads[index]), default=0)
        if index in on_device:
            turn += (turn % 2 == 0) != (on_device[index] == device_first)
            turns.add(turn)
        for value in node.outputs:
            ready[value] = turn
    device = sum((turn % 2 == 0) == device_first for turn in turns)
    return Pieces(device, len(turns) - device)
