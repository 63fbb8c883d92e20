"""Finds each of ONNX Runtime's kernels in the graph as it was written, before fusions and changes of layout."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from layerglass.graph import ABSENT, Graph

_ADDED = re.compile(r"(_nchwc|_nhwc)?(_token_\d+)?$")
_HEAVY = re.compile("Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN")


class Kernel(NamedTuple):
    name: str
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()


def place_kernels(graph: Graph, kernels: Sequence[Kernel]) -> dict[str, int]:
    """The node for each kernel's name. For a fused kernel, it is the node that does the most work."""
    producers = graph.producers()
    by_value = {value.name: producers[at] for at, value in enumerate(graph.values) if producers[at] != ABSENT}
    by_name = {node.name: at for at, node in enumerate(graph.nodes) if node.name}
    last: dict[str, int] = {}
    for kernel in kernels:
        bare = _ADDED.sub("", kernel.name, 1)  # A kernel in another layout is named after the value that it makes.
        known = [*map(by_value.get, kernel.outputs), by_value.get(bare), by_name.get(kernel.name), by_name.get(bare)]
        if found := [node for node in known if node is not None]:
            last[kernel.name] = found[0]
    ends = set(last.values())
    data = _reading_data(graph)
    placed = {name: _main_node(graph, producers, data - ends, end) for name, end in last.items()}
    # A kernel with no known value, such as a change of layout, goes with the one that it serves.
    readers: dict[str, int] = {}
    for kernel in reversed(kernels):
        served = [readers[value] for value in kernel.outputs if value in readers]
        if kernel.name in placed or served:
            readers |= dict.fromkeys(kernel.inputs, placed.setdefault(kernel.name, served[-1] if served else 0))
    return placed


def _reading_data(graph: Graph) -> set[int]:
    """The nodes that depend on an input. The others are folded into constants."""
    values, nodes = set(graph.inputs.values()), set()
    for index, node in enumerate(graph.nodes):
        if not values.isdisjoint(graph.reads(node)):
            nodes.add(index)
            values.update(node.outputs)
    return nodes


def _main_node(graph: Graph, producers: list[int], fused: set[int], end: int) -> int:
    region, seen = [end], {end}
    for index in region:
        if _HEAVY.search(graph.nodes[index].op):
            return index
        earlier = [producers[value] for value in graph.reads(graph.nodes[index])]
        region += [node for node in dict.fromkeys(earlier) if node in fused and node not in seen]
        seen.update(earlier)
    return end
