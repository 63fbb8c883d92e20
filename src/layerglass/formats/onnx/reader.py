"""Turns an ONNX file into a Graph."""

from __future__ import annotations

import functools
from collections.abc import ItemsView, Iterator, Mapping
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.formats.assembly import sort_nodes
from layerglass.formats.onnx.file import OnnxFile
from layerglass.formats.onnx.origins import origin_of
from layerglass.formats.onnx.schema import DTYPES, pb
from layerglass.formats.onnx.tensors import StoredTensor
from layerglass.graph import ABSENT, Graph, Node, Shape, Value

_Type = pb.AttributeProto
_FIELDS = {
    _Type.FLOAT: "f",
    _Type.INT: "i",
    _Type.STRING: "s",
    _Type.TENSOR: "t",
    _Type.FLOATS: "floats",
    _Type.INTS: "ints",
    _Type.STRINGS: "strings",
}


class Attributes(Mapping[str, Any]):
    """A node's numbers, strings and tensors, decoded when asked for. A tensor comes as a constant Value."""

    __slots__ = ("_file", "_is_empty", "proto")

    def __init__(self, proto: pb.NodeProto, file: OnnxFile, is_empty: bool = False) -> None:
        """Most nodes have none, and asking the message costs more than all else that is done with such a node."""
        self.proto, self._is_empty = proto, is_empty
        self._file = file

    def __getitem__(self, name: str) -> Any:
        for attribute in self.proto.attribute:
            if attribute.name == name and attribute.type in _FIELDS:
                return self._decoded(getattr(attribute, _FIELDS[attribute.type]))
        raise KeyError(name)

    def items(self) -> ItemsView[str, Any]:
        """In one pass, where looking up each name would take one each."""
        known = (attribute for attribute in self.proto.attribute[:] if attribute.type in _FIELDS)
        return {each.name: self._decoded(getattr(each, _FIELDS[each.type])) for each in known}.items()

    def __iter__(self) -> Iterator[str]:
        return iter(() if self._is_empty else [each.name for each in self.proto.attribute[:] if each.type in _FIELDS])

    def __len__(self) -> int:
        return 0 if self._is_empty else sum(1 for _ in self)

    def _decoded(self, stored: Any) -> Any:
        if isinstance(stored, bytes):
            return stored.decode(errors="replace")
        if isinstance(stored, pb.TensorProto):
            return _constant(stored, self._file)
        return stored if isinstance(stored, int | float) else tuple(map(self._decoded, stored[:]))


def read_graph(file: OnnxFile, proto: pb.GraphProto | None = None, *, tolerant: bool = False) -> Graph:
    """The file's main graph, or another `proto` whose tensors are in that file.

    With `tolerant`, a value that nothing makes is marked as missing, not refused.
    """
    return _GraphReader(file, None, tolerant).read(proto or file.proto.graph)


def add_types(graph: Graph, proto: pb.GraphProto) -> None:
    """Give the graph's own values the dtypes and shapes that `proto` notes for their names."""
    by_name = {value.name: value for value in graph.values}
    for info in (*proto.value_info, *proto.input, *proto.output):
        if (value := by_name.get(info.name)) and not value.constant:
            _describe(value, info.type)


class _GraphReader:
    def __init__(self, file: OnnxFile, outer: _GraphReader | None, tolerant: bool) -> None:
        self._tolerant = tolerant
        self._file = file
        self._outer = outer
        self._graph = Graph()
        self._by_name: dict[str, int] = {"": ABSENT}

    def read(self, proto: pb.GraphProto) -> Graph:
        graph, by_name = self._graph, self._by_name
        graph.name = proto.name
        for tensor in proto.initializer[:]:
            by_name[tensor.name] = graph.add_value(_constant(tensor, self._file))
        for sparse in proto.sparse_initializer:
            name, dtype = sparse.values.name, DTYPES.get(sparse.values.data_type)
            by_name[name] = graph.add_value(Value(name, dtype, tuple(sparse.dims), constant=True))
        for info in proto.input:
            if info.name not in by_name:  # Old files list their weights as inputs too.
                graph.inputs[info.name] = by_name[info.name] = graph.add_value(Value(info.name))
        protos = proto.node[:]  # A slice of a repeated field is several times quicker than a loop over it.
        outputs = [tuple(map(self._define, node.output[:])) for node in protos]
        graph.nodes = [self._node(node, made) for node, made in zip(protos, outputs, strict=True)]
        graph.outputs = {info.name: self._find(info.name) for info in proto.output}
        add_types(graph, proto)
        sort_nodes(graph, self._file.path)
        return graph

    def _define(self, name: str) -> int:
        if not name:
            return ABSENT
        index = self._by_name[name] = len(self._graph.values)
        self._graph.values.append(Value(name))
        return index

    def _find(self, name: str) -> int:
        if name not in self._by_name:
            if self._outer is None and self._tolerant:
                self._graph.values[self._define(name)].missing = True
                return self._by_name[name]
            if self._outer is None:
                raise LayerglassError(f"{self._file.path}: nothing in the graph makes {name!r}; export it again")
            outer = self._outer._find(name)
            self._graph.captures[self._define(name)] = outer
        return self._by_name[name]

    def _node(self, proto: pb.NodeProto, outputs: tuple[int, ...]) -> Node:
        scope, source = origin_of(proto)
        inputs = tuple(map(self._find, proto.input[:]))
        listed = proto.attribute[:]
        subgraphs = {a.name: self._subgraph(a.g) for a in listed if a.type == _Type.GRAPH} if listed else {}
        attributes = Attributes(proto, self._file, not listed)
        return Node(proto.name, proto.op_type, inputs, outputs, scope, proto.domain, attributes, subgraphs, source)

    def _subgraph(self, proto: pb.GraphProto) -> Graph:
        return _GraphReader(self._file, self, self._tolerant).read(proto)


def _constant(tensor: pb.TensorProto, file: OnnxFile) -> Value:
    load = StoredTensor(file, tensor)
    return Value(tensor.name, DTYPES.get(tensor.data_type), tuple(tensor.dims[:]), constant=True, load=load)


def _describe(value: Value, kind: pb.TypeProto) -> None:
    dtype, shape = _type_in(kind.SerializeToString())
    value.dtype, value.shape = dtype or value.dtype, value.shape if shape is None else shape


@functools.lru_cache(maxsize=1024)
def _type_in(written: bytes) -> tuple[str | None, Shape | None]:
    """A large model has few distinct types, and writing one out is quicker than walking it."""
    tensor = pb.TypeProto.FromString(written).tensor_type
    sizes = (
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or None
        for axis in tensor.shape.dim
    )
    return DTYPES.get(tensor.elem_type), tuple(sizes) if tensor.HasField("shape") else None
