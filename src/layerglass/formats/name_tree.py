"""A graph for weights that come with no computation: the tree of their dotted names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from layerglass.graph import Graph, Node, Value

_DEEPEST = 32
_DOMAIN = "names"
_DIGITS = re.compile(r"\d+")


def is_name_tree(graph: Graph) -> bool:
    return bool(graph.nodes) and graph.nodes[-1].domain == _DOMAIN


def in_natural_order(tensors: Iterable[Value]) -> list[Value]:
    """Layer 2 comes before layer 10."""
    return sorted(tensors, key=lambda value: _DIGITS.sub(lambda number: number[0].zfill(20), value.name))


def name_tree(name: str, tensors: list[Value], kinds: Mapping[str, str]) -> Graph:
    """Each prefix is a node that gathers what is under it. `kinds` has the operator of those that are layers."""
    graph = Graph(values=list(tensors))

    def gather(scope: tuple[str, ...], members: list[tuple[list[str], int | None]]) -> int:
        inputs = []
        groups: dict[str, list[tuple[list[str], int | None]]] = {}
        for parts, index in members:
            if len(parts) > len(scope):
                groups.setdefault(parts[len(scope)], []).append((parts, index))
            elif index is not None:
                inputs.append(index)
        inputs += [gather((*scope, part), inner) for part, inner in groups.items()]
        path = ".".join(scope)
        result = graph.add_value(Value(path or name))
        op = kinds.get(path, "group")
        graph.nodes.append(
            Node(path or name, op, tuple(inputs), (result,), scope, _DOMAIN, structural=path not in kinds)
        )
        return result

    layers = [(path.split(".", _DEEPEST - 1), None) for path in kinds if path]
    stored = [(tensor.name.split(".", _DEEPEST)[:-1], index) for index, tensor in enumerate(tensors)]
    graph.outputs[name] = gather((), [*layers, *stored])
    return graph
