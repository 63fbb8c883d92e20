"""ONNX Runtime GenAI leaves the size of a head free in its cache's inputs, although only one size works."""

from __future__ import annotations

from layerglass.graph import Graph, Shape

_CACHE_INPUTS = {"GroupQueryAttention": (3, 5), "SparseAttention": (3, 5), "MultiHeadAttention": (6, 8)}


def with_head_size(graph: Graph, value: int) -> Shape | None:
    """An input's shape. The size of a head follows from the result of the attention that reads it."""
    shape = graph.values[value].shape
    if not shape or len(shape) != 4 or isinstance(shape[-1], int):
        return shape
    for node in graph.nodes:
        if node.op in _CACHE_INPUTS and value in node.inputs[slice(*_CACHE_INPUTS[node.op])]:
            width, heads = (graph.values[node.outputs[0]].shape or (None,))[-1], node.attributes.get("num_heads")
            if isinstance(width, int) and heads:
                return (*shape[:-1], width // heads)
    return shape
