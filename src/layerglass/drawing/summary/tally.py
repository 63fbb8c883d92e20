"""Adds up nodes, weights and multiply-adds for each scope."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from layerglass.drawing.counts import is_weight
from layerglass.drawing.summary.cost import multiply_adds
from layerglass.graph import Graph
from layerglass.graph.core import elements
from layerglass.graph.scopes import Scope

_DEEPEST = 32


@dataclass(slots=True)
class Tally:
    ops: dict[str, int] = field(default_factory=dict)
    parameters: int = 0
    multiply_adds: int = 0
    unknown_weights: int = 0
    unknown_costs: int = 0

    def add(self, other: Tally) -> None:
        for op, count in other.ops.items():
            self.ops[op] = self.ops.get(op, 0) + count
        self.parameters += other.parameters
        self.multiply_adds += other.multiply_adds
        self.unknown_weights += other.unknown_weights
        self.unknown_costs += other.unknown_costs


def tally_scopes(model: Graph) -> dict[Scope, Tally]:
    """Each scope with all that is inside it, every scope before its members. The whole model is `()`."""
    own = _Work().of(model)
    _add_weights(model, (), own, set())
    totals: defaultdict[Scope, Tally] = defaultdict(Tally, {(): Tally()})
    for scope, tally in own.items():
        for length in range(len(scope) + 1):
            totals[scope[:length]].add(tally)
    rank = {scope: position for position, scope in enumerate(totals)}
    ordered = sorted(totals, key=lambda scope: [rank[scope[: length + 1]] for length in range(len(scope))])
    return {scope: totals[scope] for scope in ordered}


def _within(outer: Scope, inner: Scope) -> Scope:
    """Names in a branch or a loop often repeat the path to it."""
    return (inner if inner[: len(outer)] == outer else outer + inner)[:_DEEPEST]


class _Work:
    """A function counts once for each call, but is gone through only once."""

    def __init__(self) -> None:
        self._done: dict[int, defaultdict[Scope, Tally]] = {}

    def of(self, graph: Graph) -> defaultdict[Scope, Tally]:
        if id(graph) in self._done:
            return self._done[id(graph)]
        own = self._done[id(graph)] = defaultdict(Tally)
        costs = multiply_adds(graph)
        # A SavedModel also holds other signatures and the code that saves it.
        needed = graph.needed_for(graph.outputs.values() or range(len(graph.values)))
        for index, node in enumerate(graph.nodes):
            tally = own[node.scope[:_DEEPEST]]
            if not node.structural:
                tally.ops[node.op] = tally.ops.get(node.op, 0) + 1
            if (index not in costs and not node.subgraphs) or needed.isdisjoint(node.outputs):
                continue
            cost = costs.get(index, 0)
            tally.multiply_adds += cost or 0
            tally.unknown_costs += cost is None
            for inner in node.subgraphs.values():
                for scope, inside in self.of(inner).items():
                    own[_within(node.scope, scope)].add(inside)
        return own


def _add_weights(graph: Graph, outer: Scope, own: defaultdict[Scope, Tally], seen: set[int]) -> None:
    """A weight belongs to the scope of the node that holds it, or else of the first that reads it."""
    seen.add(id(graph))
    places: dict[int, Scope] = {}
    for node in graph.nodes:
        for index in (*node.inputs, *node.outputs) if node.scope else ():
            places.setdefault(index, node.scope)
        for inner in node.subgraphs.values():
            if id(inner) not in seen:
                _add_weights(inner, _within(outer, node.scope), own, seen)
    for index, value in enumerate(graph.values):
        if is_weight(value) and id(value) not in seen:
            seen.add(id(value))
            tally, count = own[_within(outer, places.get(index, ()))], elements(value.shape)
            tally.parameters += count or 0
            tally.unknown_weights += count is None
