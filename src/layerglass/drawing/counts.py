"""Counts a model's operators and weights."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from layerglass.formats.assembly import all_graphs
from layerglass.graph import Graph, Value
from layerglass.graph.core import elements

_BITS = re.compile(r"\d+")


def is_weight(value: Value) -> bool:
    return value.constant and not value.auxiliary


def operators(model: Graph) -> dict[str, dict[str, int]]:
    """Each node counts once, where it is written: in the main graph, in a function, or in a branch or a loop."""
    counts: dict[str, Counter[str]] = {"ops": Counter(), "function_ops": Counter(), "subgraph_ops": Counter()}
    pending = [(model, "ops"), *((function, "function_ops") for function in model.functions.values())]
    seen = {id(graph) for graph, _ in pending}
    while pending:
        graph, place = pending.pop()
        counts[place].update(node.op for node in graph.nodes if not node.structural)
        for node in graph.nodes:
            for inner in node.subgraphs.values():
                if id(inner) not in seen:
                    seen.add(id(inner))
                    # What is nested in mere syntax, as in Relay, is part of the graph around it.
                    pending.append((inner, "subgraph_ops" if place == "ops" and not node.structural else place))
    return {place: dict(sorted(found.items(), key=lambda item: (-item[1], item[0]))) for place, found in counts.items()}


def weights(model: Graph) -> list[Value]:
    """Graphs that share a weight hold the same Value."""
    return list(
        {id(value): value for graph in all_graphs(model) for value in graph.values if is_weight(value)}.values()
    )


def by_dtype(values: Iterable[Value]) -> dict[str, dict[str, Any]]:
    groups: dict[str, list[Value]] = {}
    for value in values:
        groups.setdefault(value.dtype or "unknown", []).append(value)
    return {
        dtype: {
            "tensors": len(group),
            "parameters": total(elements(value.shape) for value in group),
            "bytes": total(map(_bytes, group)),
        }
        for dtype, group in sorted(groups.items())
    }


def total(counts: Iterable[int | None]) -> int | None:
    """A sum with an unknown part is unknown."""
    result = 0
    for count in counts:
        if count is None:
            return None
        result += count
    return result


def _bytes(value: Value) -> int | None:
    count, dtype = elements(value.shape), value.dtype or "unknown"
    if count is not None and isinstance(stored := (value.quantization or {}).get("bits"), float):
        return round(count * stored / 8)  # With its share of each block's scales.
    bits = _BITS.search("8" if dtype == "bool" else dtype[:32])
    return None if count is None or bits is None else -(-count * int(bits[0]) // 8)
