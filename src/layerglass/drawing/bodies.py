"""Brings functions, branches and loop bodies into one graph, each as a scope."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import replace

from layerglass.drawing.diagram import Part
from layerglass.graph import ABSENT, CONTROL, Graph, Node, Value

BOUNDARY = "layerglass.boundary"
"""The domain of the nodes that stand for a body's inputs and for its result."""

_MOST_INLINED = 200_000


def with_bodies(model: Graph, inline: bool) -> Graph:
    """With `inline`, each call is replaced by its function. Otherwise a body is there once and feeds all its users."""
    if not any(node.subgraphs for node in model.nodes):
        return model
    flattener = _Flattener(model, inline and _inlined_size(model, {}) <= _MOST_INLINED)
    flat = flattener.graph
    values = flattener.add(model, (), {})
    flat.inputs = {name: values[value] for name, value in model.inputs.items()}
    flat.outputs = {name: values[value] for name, value in model.outputs.items()}
    return flat


def is_boundary(part: Part) -> bool:
    """Whether an input or an output is that of a body, and not of the model."""
    return bool(part.nodes) and part.nodes[0].domain == BOUNDARY


def _inlined_size(graph: Graph, known: dict[int, int]) -> int:
    if id(graph) not in known:
        bodies = [body for node in graph.nodes for body in node.subgraphs.values()]
        known[id(graph)] = len(graph.nodes) + sum(_inlined_size(body, known) for body in bodies)
    return known[id(graph)]


class _Flattener:
    def __init__(self, model: Graph, inline: bool) -> None:
        self.graph = Graph(model.name, format=model.format, metadata=model.metadata)
        self._inline = inline
        self._results: dict[int, int] = {}
        self._scopes: Counter[tuple[str, ...]] = Counter()

    def add(self, graph: Graph, scope: tuple[str, ...], given: dict[int, int]) -> dict[int, int]:
        """Copy the nodes in. `given` and the result have the new index of each of the graph's values."""
        values = {ABSENT: ABSENT, **given}
        for index, value in enumerate(graph.values):
            if index not in values:
                values[index] = self.graph.add_value(value)
        for position, node in enumerate(graph.nodes):
            place = scope + node.scope[_repeated(node.scope, scope[:-1]) :]
            inputs = [values[value] for value in node.inputs]
            if self._inline and (function := _called(node, graph)):
                given = dict(zip(function.inputs.values(), inputs, strict=False)) | _captured(function, values)
                inner = self.add(function, self._unique(place, function.name or node.name or node.op), given)
                # What only waits for the call, by a control edge, now waits for a result.
                for output, result in zip(node.outputs, itertools.cycle(function.outputs.values())):
                    if output != ABSENT and inner[result] != ABSENT:
                        values[output] = self._typed_as(inner[result], graph.values[output])
                continue
            inputs += [self._result(role, body, place, values) for role, body in node.subgraphs.items()]
            outputs = tuple(values[value] for value in node.outputs)
            for name, overlay in graph.overlays.items():
                if position in overlay:
                    self.graph.overlays.setdefault(name, {})[len(self.graph.nodes)] = overlay[position]
            self.graph.nodes.append(replace(node, inputs=tuple(inputs), outputs=outputs, scope=place, subgraphs={}))
        return values

    def _result(self, role: str, body: Graph, place: tuple[str, ...], values: dict[int, int]) -> int:
        """A value that stands for all that the body gives back."""
        if id(body) in self._results and not self._inline and not body.captures:
            return self._results[id(body)]
        scope = self._unique(place, role)
        given = _captured(body, values)
        for name, value in body.inputs.items():
            given[value] = self.graph.add_value(body.values[value])
            self.graph.nodes.append(Node(name, "parameter", (), (given[value],), scope, BOUNDARY))
        inner = self.add(body, scope, given)
        name = role if body.name in ("", role) else f"{role} {body.name}"
        result = self._results[id(body)] = self.graph.add_value(Value(name))
        results = tuple(inner[value] for value in body.outputs.values())
        self.graph.nodes.append(Node(name, "subgraph", results, (result,), scope, BOUNDARY))
        return result

    def _unique(self, place: tuple[str, ...], name: str) -> tuple[str, ...]:
        self._scopes[(*place, name)] += 1
        count = self._scopes[(*place, name)]
        return (*place, name if count == 1 else f"{name} ({count})")

    def _typed_as(self, result: int, outer: Value) -> int:
        """A function that serves many shapes records none, but each of its calls may."""
        value = self.graph.values[result]
        if value.shape is None and outer.dtype != CONTROL:
            self.graph.values[result] = replace(value, shape=outer.shape, dtype=value.dtype or outer.dtype)
        return result


def _repeated(inner: tuple[str, ...], outer: tuple[str, ...]) -> int:
    """Names in a branch or a loop often begin with the path to it."""
    return len(outer) if inner[: len(outer)] == outer else 0


def _captured(body: Graph, values: dict[int, int]) -> dict[int, int]:
    return {inner: values[outer] for inner, outer in body.captures.items()}


def _called(node: Node, graph: Graph) -> Graph | None:
    """The function, if running it once on the node's inputs is all that the node does."""
    if len(node.subgraphs) != 1:
        return None
    [body] = node.subgraphs.values()
    results = sum(value == ABSENT or graph.values[value].dtype != CONTROL for value in node.outputs)
    fits = len(node.inputs) >= len(body.inputs) and results == len(body.outputs) > 0
    return body if fits and (node.structural or "call" in node.op.lower() or node.op == body.name) else None
