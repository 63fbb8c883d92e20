"""Puts each quantizer of activations with the layers that it serves."""

from __future__ import annotations

from dataclasses import replace

from layerglass.graph import Graph
from layerglass.graph.scopes import Scope, common_scope


def with_quantizers_at_readers(graph: Graph) -> Graph:
    """A dynamic quantizer is named after the tensor that it reads, which makes it seem part of the block before.

    The last of several equal blocks would then lack one, and seem to differ.
    """
    quantizers = [index for index, node in enumerate(graph.nodes) if node.op == "DynamicQuantizeLinear"]
    if not quantizers:
        return graph
    made_by = {value: index for index in quantizers for value in graph.nodes[index].outputs}
    served: dict[int, list[Scope]] = {}
    for node in graph.nodes:
        for value in made_by.keys() & graph.reads(node):
            served.setdefault(made_by[value], []).append(node.scope)
    nodes = list(graph.nodes)
    for index, scopes in served.items():
        nodes[index] = replace(nodes[index], scope=common_scope(scopes))
    return replace(graph, nodes=nodes)
