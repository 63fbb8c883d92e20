"""Finds what does not depend on the data: stored constants, and arithmetic on them or on the sizes of tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from layerglass.drawing.operators import Family, family_of, reads_only_sizes
from layerglass.graph import ABSENT, CONTROL, Graph, Node, Value
from layerglass.graph.core import elements


class Constants:
    def __init__(self, graph: Graph, fold: bool, shown: Collection[int] = ()) -> None:
        """With `fold`, nodes that compute constants are hidden too, apart from those in `shown`."""
        self._graph = graph
        self.folded = fold
        self.producers = graph.producers()
        self.fixed = {index: index for index, value in enumerate(graph.values) if value.constant}
        """Each value that is no data, and the largest stored constant behind it, or ABSENT."""
        self.hidden: set[int] = set()
        """The nodes that make those values."""
        candidates = self._candidates(fold, shown)
        # Hiding a node that leads to no drawn one would lose it.
        needed: set[int] = set()
        results = set(graph.outputs.values())
        for index in reversed(range(len(graph.nodes))):
            node = graph.nodes[index]
            if index in candidates and not needed.isdisjoint(node.outputs) and results.isdisjoint(node.outputs):
                self.hidden.add(index)
            if index in self.hidden or index not in candidates:
                needed.update(graph.reads(node))
        for index, node in enumerate(graph.nodes):
            self._settle(index, node)

    def behind(self, values: Iterable[int]) -> list[Value]:
        """Every stored constant that the fixed ones among `values` come from."""
        found = dict.fromkeys(value for value in values if value in self.fixed)
        pending = list(found)
        while pending:
            producer = self.producers[pending.pop()]
            for value in self._graph.nodes[producer].inputs if producer != ABSENT else ():
                if value in self.fixed and value not in found:
                    found[value] = None
                    pending.append(value)
        return [self._graph.values[value] for value in found if self._graph.values[value].constant]

    def _candidates(self, fold: bool, shown: Collection[int]) -> set[int]:
        graph, known = self._graph, set(self.fixed)
        inputs = set(graph.inputs.values())
        found = set()
        for index, node in enumerate(graph.nodes):
            reads = [value for value in graph.reads(node) if graph.values[value].dtype != CONTROL]
            if index in shown or not inputs.isdisjoint(node.outputs):
                known.difference_update(node.outputs)
            elif is_constant(graph, node) or (
                fold and reads and (reads_only_sizes(node.op) or (known.issuperset(reads) and not self._is_layer(node)))
            ):
                found.add(index)
                known.update(node.outputs)
        return found

    def _is_layer(self, node: Node) -> bool:
        """Looking up position embeddings needs no data, and yet it is a layer of the model."""
        operands = (self._graph.values[value] for value in node.inputs if value != ABSENT)
        return family_of(node.op) in (Family.WEIGHTED, Family.LOOKUP) and any(
            value.constant and len(value.shape or ()) > 1 and "int" not in (value.dtype or "") for value in operands
        )

    def _settle(self, index: int, node: Node) -> None:
        if index not in self.hidden:
            for value in node.outputs:
                self.fixed.pop(value, None)
            return
        sources = [self.fixed.get(value, ABSENT) for value in node.inputs if value != ABSENT]
        sized = reads_only_sizes(node.op) or ABSENT in sources or not sources
        largest = ABSENT if sized else max(sources, key=lambda value: elements_in(self._graph.values[value]))
        for value in node.outputs:
            if value != ABSENT:
                self.fixed.setdefault(value, largest)


def without_group_edges(tree: Graph) -> Graph:
    """A tree of names without the edges from members to their groups, since a picture's frames show the same."""
    nodes = []
    for node in tree.nodes:
        held = tuple(value for value in node.inputs if tree.values[value].constant)
        if held or not node.inputs:
            nodes.append(replace(node, name="" if node.scope else node.name, inputs=held, outputs=()))
    return replace(tree, nodes=nodes, outputs={})


def is_constant(graph: Graph, node: Node) -> bool:
    """Whether the node only holds a constant, in a format that lists those as nodes."""
    for made in node.outputs:
        if made != ABSENT and graph.values[made].constant:
            return all(graph.values[value].dtype == CONTROL for value in graph.reads(node))
    return False


def elements_in(value: Value) -> int:
    """The number of elements, or 0 if that is unknown."""
    return elements(value.shape) or 0
