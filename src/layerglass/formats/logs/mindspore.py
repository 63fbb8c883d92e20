"""MindSpore's summary files. Field numbers are those of its .proto files."""

from __future__ import annotations

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from layerglass.base.arrays import Array
from layerglass.formats.assembly import sort_nodes, unread_results
from layerglass.formats.logs import events
from layerglass.formats.logs.entries import Histogram, Image
from layerglass.formats.logs.index import Index
from layerglass.formats.logs.records import read_payload
from layerglass.formats.protobuf import declare
from layerglass.graph import Graph, Node, Value

_Event = declare(
    "mindspore",
    {
        "Event": "time=1:double step=2:int64 graph=4:Graph summary=5:Summary",
        "Summary": "value=1:Value*",
        "Value": "tag=1:bytes scalar=3:float image=4:Image tensor=8:Tensor histogram=9:Histogram",
        "Image": "height=1:int32 width=2:int32 encoded=4:bytes",
        "Histogram": """buckets=1:Bucket* nan=2:int64 pos_inf=3:int64 neg_inf=4:int64 max=5:double min=6:double
            sum=7:double""",
        "Bucket": "left=1:double width=2:double count=3:int64",
        "Tensor": """dims=1:int64* dtype=2:int32 floats=3:float* ints=4:int32* int64s=5:int64* doubles=6:double*
            uint64s=7:uint64* raw=8:bytes""",
        "Graph": "nodes=1:Node* name=2:string parameters=3:Named* outputs=4:Named* constants=5:Attribute*",
        "Named": "name=1:string type=2:Type",
        "Node": """inputs=1:Input* name=2:string op=3:string scope=4:string attributes=5:Attribute* type=6:Type
            full_name=8:string""",
        "Input": "name=1:string",
        "Attribute": "name=1:string value=2:Setting",
        "Setting": """flag=2:bool signed=3:int64 unsigned=4:uint64 single=5:float wide=6:double text=7:string
            flags=10:bool* signeds=11:int64* unsigneds=12:uint64* singles=13:float* wides=14:double* texts=15:string*
            nested=18:Setting*""",
        "Type": "dtype=1:int32 tensor=2:TensorType",
        "TensorType": "dtype=1:int32 shape=2:Shape",
        "Shape": "dim=1:Axis*",
        "Axis": "size=1:int64",
    },
    {},
)["Event"]
_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_DTYPES = dict(enumerate(_NAMES.split(), 1))


def scan(block: bytes, index: Index) -> int:
    return events.scan(block, index, _add, _lone_scalar)


def load(file: BinaryIO, place: int, position: int, kind: str) -> Any:
    event = _Event.FromString(read_payload(file, place))
    if kind == "graph":
        return _graph(event.graph)
    value = event.summary.value[position]
    if kind == "image":
        return Image(value.image.height, value.image.width, value.image.encoded)
    return _histogram(value.histogram) if kind == "histogram" else _array(value.tensor)


def _add(payload: bytes, place: int, index: Index) -> None:
    event = _Event.FromString(payload)
    for position, value in enumerate(event.summary.value):
        for kind in ("scalar", "histogram", "image", "tensor"):
            if value.HasField(kind):
                number = value.scalar if kind == "scalar" else position
                index.add(kind, events.as_text(value.tag), event.step, event.time, number, place)
    if event.HasField("graph"):
        index.add("graph", "", 0, event.time, 0, place)


def _lone_scalar(payload: bytes) -> tuple[bytes, float] | None:
    values = _Event.FromString(payload).summary.value
    return (values[0].tag, values[0].scalar) if len(values) == 1 and values[0].HasField("scalar") else None


def _histogram(proto: Any) -> Histogram:
    buckets = proto.buckets
    edges = [bucket.left for bucket in buckets] + [bucket.left + bucket.width for bucket in buckets[-1:]]
    counts = np.array([bucket.count for bucket in buckets], np.float64)
    low, high = (proto.min, proto.max) if buckets else (np.nan, np.nan)
    return Histogram(np.array(edges), counts, low, high, proto.sum, proto.nan, proto.pos_inf, proto.neg_inf)


def _array(tensor: Any) -> Array:
    """The writer puts every dtype among the floats."""
    dtype = _DTYPES.get(tensor.dtype, "float32")
    if tensor.raw:
        return np.frombuffer(tensor.raw, dtype).reshape(tensor.dims)
    stored = tensor.floats or tensor.ints or tensor.int64s or tensor.doubles or tensor.uint64s
    return np.array(stored).astype(dtype).reshape(tensor.dims)


def _graph(proto: Any) -> Graph:
    graph = Graph(proto.name, format="mindspore")
    known: dict[str, int] = {}
    for parameter in proto.parameters:
        is_input = parameter.name.startswith("inputs")
        known[parameter.name] = graph.add_value(_value(parameter.name, parameter.type, constant=not is_input))
        if is_input:
            graph.inputs[parameter.name] = known[parameter.name]
    for node in proto.nodes:
        known[node.name] = graph.add_value(_value(node.full_name or node.name, node.type, constant=False))
    for node in proto.nodes:
        for name in (source.name for source in node.inputs if source.name not in known):
            known[name] = graph.add_value(Value(name, constant=True, auxiliary=True))
        inputs = tuple(known[source.name] for source in node.inputs)
        # Each level of a scope reads "attribute-Class".
        scope = tuple(level.partition("-")[0] or level for level in node.scope.split("/") if level)
        attributes = {attribute.name: _setting(attribute.value) for attribute in node.attributes}
        name = node.full_name or node.name
        graph.nodes.append(Node(name, node.op, inputs, (known[node.name],), scope, attributes=attributes))
    sort_nodes(graph, Path("the logged graph"))
    outputs = [known[output.name] for output in proto.outputs if output.name in known]
    graph.outputs = {graph.values[value].name: value for value in outputs} or unread_results(graph)
    return graph


def _value(name: str, kind: Any, constant: bool) -> Value:
    if not kind.HasField("tensor"):
        return Value(name, _DTYPES.get(kind.dtype), constant=constant)
    shape = tuple(axis.size if axis.size >= 0 else None for axis in kind.tensor.shape.dim)
    return Value(name, _DTYPES.get(kind.tensor.dtype), shape, constant)


def _setting(proto: Any) -> Any:
    for field, stored in proto.ListFields():
        if field.name == "nested":
            return tuple(map(_setting, stored))
        return stored if isinstance(stored, int | float | str) else tuple(stored)
    return None
