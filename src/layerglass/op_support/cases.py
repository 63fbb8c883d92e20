"""A model's operators, and the groups of equal operators that need to be checked only once."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from layerglass.base.errors import LayerglassError
from layerglass.graph import Graph, Node, Value
from layerglass.graph.core import elements

if TYPE_CHECKING:
    from layerglass.formats.onnx.schema import pb
    from layerglass.op_support.onnx.schemas import Schema

SIZES, ANY_OP = -1, ""
Watched = Collection[tuple[str, int]]
"""What a target checks besides dtypes and ranks: an operator, and the position of a constant input or else SIZES."""

_MOST_ELEMENTS = 1 << 20


def own_domain(domain: str) -> str:
    """ONNX spells its standard domain in two ways. Here it is always empty."""
    return "" if domain == "ai.onnx" else domain


class Known(IntEnum):
    """When a value is known. A result is known once the last of its inputs is."""

    AT_CONVERSION = 0
    WITH_SHAPES = 1
    AT_RUN_TIME = 2


@dataclass(eq=False, slots=True)
class Case:
    """Operators that every check treats alike, described by the first of them. A large model has a few dozen cases."""

    graph: Graph
    node: Node
    op: str
    domain: str
    opset: int | None
    inputs: list[Value | None]
    outputs: list[Value | None]
    known: list[Known]
    schema: Schema | None = None
    standard: bool = False
    """Some opset of a standard domain defines the operator."""
    calls: bool = False
    """It calls one of an ONNX model's own functions."""
    runs: list[Case] = field(default_factory=list)
    """For such a call, the function's operators as this call runs them."""

    @property
    def proto(self) -> pb.NodeProto:
        return self.node.attributes.proto  # type: ignore[attr-defined]

    @property
    def dtype(self) -> str | None:
        """Of the data, which is not always the first input: Where starts with a mask, and HannWindow with a size."""
        pairs = self.schema.ports(self.inputs, self.outputs) if self.schema else ()
        data = [value for port, value in pairs if port.dtypes - {"bool", "int32", "int64"}]
        first = next(filter(None, (*data, *self.inputs, *self.outputs)), None)
        return first.dtype if first else None


@dataclass(eq=False, slots=True)
class Site:
    """One operator as the file lists it, which is one row of the result."""

    graph: Graph
    node: Node
    index: int
    """Of the node in its graph."""
    place: str
    """The function or subgraph that holds it; empty in the main graph."""
    cases: list[Case] = field(default_factory=list)
    """An operator in a function has one for each way in which the function is called."""
    bodies: list[list[Site]] = field(default_factory=list)
    reached: bool = True
    """False in a function that nothing calls."""


def array_of(value: Value) -> Any:
    """A constant's contents, or None if they are large or not at hand."""
    count = elements(value.shape or ())
    try:
        return value.load() if value.load and count is not None and count <= _MOST_ELEMENTS else None
    except LayerglassError:  # External data need not be there.
        return None
