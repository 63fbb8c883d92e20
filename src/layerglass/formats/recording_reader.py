"""Reads a capture, a dump or a `.vis` file as a Graph."""

from __future__ import annotations

from pathlib import Path

from layerglass.formats.call_graph import graph_of
from layerglass.formats.calls import OPERATOR
from layerglass.formats.capture.lines import BY_HAND
from layerglass.formats.recordings import COARSE, open_recording
from layerglass.graph import Graph


def read(path: Path) -> Graph:
    """The first step of the first rank; of a two-sided graph, the suspect."""
    parts = open_recording(path).parts
    place = next(iter(parts))
    tree = parts[place]().suspect
    graph, calls = graph_of(tree)
    graph.name, graph.format = path.name, tree.format
    if seconds := {index: call.seconds for index, call in enumerate(calls) if call.seconds is not None}:
        graph.overlays["time"] = seconds
    steps, ranks = (len(set(numbers)) for numbers in zip(*parts, strict=True))
    graph.metadata = {
        "shown": f"{place}{'' if tree.finished else ', unfinished'}",
        "steps": f"{steps}",
        "ranks": f"{ranks}",
    }
    if not tree.tensors or not any(call.kind == OPERATOR and call.op != BY_HAND for call in calls):
        graph.metadata[COARSE] = "whole layers, or functions that may hold several operators"
    if not tree.tensors:
        graph.metadata["edges"] = "inferred from equal statistics"
    return graph
