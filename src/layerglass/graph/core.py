"""Nodes in nested scopes, joined by values. Both are referred to by their index in the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from layerglass.base.display import DisplayedWithGraph

ABSENT = -1
"""Stands for an optional input or output that a node leaves out, and for the producer of an input or a constant."""

CONTROL = "control"
"""The dtype of a value that carries no data and only orders two nodes, as TensorFlow's control edges do."""

Shape = tuple[int | str | None, ...]
"""Each axis has a size, the name of a dynamic size, or None where nothing is known."""

Overlay = dict[int, Any]
"""One answer about a graph, keyed by node index."""

_EMPTY: Mapping[str, Any] = {}  # Shared, and never written to. A mapping proxy could not be pickled.
_MOST_ELEMENTS = 2**63


def elements(shape: Shape | None) -> int | None:
    """None if a size is unknown, or if no tensor could have that shape."""
    if shape is None:
        return None
    count = 1
    for size in shape:
        if not isinstance(size, int) or size < 0 or (count := count * size) > _MOST_ELEMENTS:
            return None
    return count


@dataclass(slots=True)
class Value:
    name: str
    dtype: str | None = None
    """Spelled as NumPy and ml_dtypes do: "float32", "bfloat16", "int4"."""
    shape: Shape | None = None
    constant: bool = False
    """Stored in the model, as a weight is. Where a format lists constants as nodes, such a node makes it."""
    load: Callable[[], Any] | None = None
    """Reads a constant's array. Describing a model never calls it."""
    auxiliary: bool = False
    """A constant that is no weight: a literal in the code, or a PyTorch buffer."""
    quantization: Mapping[str, Any] | None = None
    """`scale` and `zero_point`, and the `axis` along which they vary if there are several."""
    missing: bool = False
    """A node reads it, but nothing in the file supplies it."""


@dataclass(slots=True)
class Node:
    name: str
    op: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scope: tuple[str, ...] = ()
    """The groups around the node, outermost first. Joined by dots they give a PyTorch module's path."""
    domain: str = ""
    attributes: Mapping[str, Any] = field(default_factory=lambda: _EMPTY)
    subgraphs: Mapping[str, Graph] = field(default_factory=lambda: _EMPTY)
    source: str | None = None
    """The line of model code behind the node, as "file:line"."""
    structural: bool = False
    """No operator, but part of how the model is written: a tuple, a call of a Relay function, a group of tensors."""


@dataclass(slots=True)
class Graph(DisplayedWithGraph):
    """`nodes` are in an order in which they can run."""

    name: str = ""
    nodes: list[Node] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    inputs: dict[str, int] = field(default_factory=dict)
    outputs: dict[str, int] = field(default_factory=dict)
    captures: dict[int, int] = field(default_factory=dict)
    """In a subgraph: each value that comes from the enclosing graph, and its index there."""
    overlays: dict[str, Overlay] = field(default_factory=dict)
    format: str = ""
    """The name of the reader that made the graph."""
    functions: dict[str, Graph] = field(default_factory=dict)
    """The model's named functions. Each call has that same object among its `subgraphs`, unless it is recursive."""
    metadata: dict[str, str] = field(default_factory=dict)
    """What the file says of itself, such as its producer."""
    listed_order: list[int] | None = None
    """Each node's position in the file, if they had to be put in another order."""

    def _caption(self) -> str:
        return f"{self.name or 'A graph'}: {len(self.nodes):,} nodes"

    def add_value(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def producers(self) -> list[int]:
        """For each value, the node that makes it."""
        found = [ABSENT] * len(self.values)
        for index, node in enumerate(self.nodes):
            for value in node.outputs:
                if value != ABSENT:
                    found[value] = index
        return found

    def reads(self, node: Node) -> list[int]:
        """The values that a node depends on: its inputs, and what its subgraphs capture."""
        if not node.subgraphs and ABSENT not in node.inputs:
            return list(node.inputs)
        values = [value for value in node.inputs if value != ABSENT]
        for subgraph in node.subgraphs.values():
            values.extend(subgraph.captures.values())
        return values

    def needed_for(self, values: Iterable[int]) -> set[int]:
        """`values`, and every value that they depend on."""
        needed = set(values) - {ABSENT}
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(self.reads(node))
        return needed
