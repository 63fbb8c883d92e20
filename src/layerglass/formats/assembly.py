"""The steps that readers share once they have a graph's nodes: order, outputs and function calls."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from layerglass.base.errors import LayerglassError
from layerglass.base.limits import MOST_EXPANDED_NODES
from layerglass.graph import ABSENT, Graph, Node, Value

DEEPEST = 64
"""Graphs nest at most this deep, so that whoever walks them can recurse."""


def sort_nodes(graph: Graph, path: Path) -> None:
    """Converters leave nodes out of order, and runtimes accept that. Keep the file's order where it is valid."""
    producers = graph.producers()
    if all(producers[value] < index for index, node in enumerate(graph.nodes) for value in graph.reads(node)):
        return
    needs = [{producers[value] for value in graph.reads(node)} - {ABSENT} for node in graph.nodes]
    needed_by: list[list[int]] = [[] for _ in needs]
    for index, before in enumerate(needs):
        for earlier in before:
            needed_by[earlier].append(index)
    ready = [index for index, before in enumerate(needs) if not before]
    order = []
    while ready:
        order.append(done := heapq.heappop(ready))
        for index in needed_by[done]:
            needs[index].remove(done)
            if not needs[index]:
                heapq.heappush(ready, index)
    if len(order) < len(needs):
        raise LayerglassError(f"{path}: the graph has a cycle, so it cannot run; export it again")
    graph.nodes = [graph.nodes[index] for index in order]
    graph.listed_order = order


def unread_results(graph: Graph) -> dict[str, int]:
    """The outputs of a graph whose format names none: whatever a node makes and no node reads."""
    read = {value for node in graph.nodes for value in graph.reads(node)} | {ABSENT}
    results: dict[str, int] = {}
    for value in (value for node in graph.nodes for value in node.outputs if value not in read):
        results[unique_name(graph.values[value].name, results)] = value
    return results


def unique_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name = f"{name} ({len(taken)})"
    return name


def is_literal(value: Value) -> bool:
    """Where constants are nodes, single numbers, shapes, indices and strings are part of the code, not weights."""
    return value.dtype in ("int32", "int64", "bool", "string") or all(size in (0, 1) for size in value.shape or ())


def all_graphs(model: Graph) -> Iterator[Graph]:
    """The main graph, its functions and every subgraph, once each."""
    pending, seen = [*reversed(model.functions.values()), model], set()
    while pending:
        graph = pending.pop()
        if id(graph) not in seen:
            seen.add(id(graph))
            yield graph
            pending += [inner for node in graph.nodes if node.subgraphs for inner in node.subgraphs.values()]


def link_calls(model: Graph, callees: Callable[[Node], Iterable[tuple[str, str]]], path: Path | str) -> None:
    """Give each node the functions that it calls as subgraphs. `callees` gives their roles and names."""
    entered: set[int] = set()
    extents: dict[int, tuple[int, int]] = {}  # For each finished graph: its nodes with all calls expanded, its height.

    def link(graph: Graph, depth: int) -> tuple[int, int]:
        if id(graph) not in extents and depth <= DEEPEST:
            entered.add(id(graph))
            size, height = len(graph.nodes), 0
            for node in graph.nodes:
                for role, name in callees(node):
                    function = model.functions.get(name)
                    if function is not None and (id(function) in extents or id(function) not in entered):
                        node.subgraphs = {**node.subgraphs, role: function}
                for inner in node.subgraphs.values():
                    inner_size, inner_height = link(inner, depth + 1)
                    size, height = size + inner_size, max(height, inner_height + 1)
            extents[id(graph)] = size, height
        size, height = extents.get(id(graph), (0, 0))
        if depth + height > DEEPEST:
            raise LayerglassError(f"{path}: its functions are nested too deeply; inline them and export again")
        if size > MOST_EXPANDED_NODES:
            raise LayerglassError(
                f"{path}: its functions are nested too deeply, and expand to over {MOST_EXPANDED_NODES:,} nodes; "
                "export a smaller model"
            )
        return size, height

    for graph in (model, *model.functions.values()):
        link(graph, 0)
