"""TensorBoard's event files. Field numbers are those of its .proto files."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.formats.assembly import sort_nodes, unread_results
from layerglass.formats.logs import events
from layerglass.formats.logs.entries import Histogram, Image
from layerglass.formats.logs.events import as_text
from layerglass.formats.logs.index import Index
from layerglass.formats.logs.records import read_payload
from layerglass.formats.protobuf import declare
from layerglass.formats.tensorflow import schema
from layerglass.formats.tensorflow.body import Body
from layerglass.graph import Graph
from layerglass.graph.scopes import find_scopes

_MESSAGES = declare(
    "tensorboard",
    {
        "Event": "time=1:double step=2:int64 graph=4:bytes summary=5:Summary session=7:Session meta_graph=9:MetaGraph",
        "MetaGraph": "graph=2:bytes",
        "Session": "status=1:int32",
        "Summary": "value=1:Value*",
        "Value": """tag=1:bytes scalar=2:float image=4:Image histogram=5:Histogram node=7:bytes tensor=8:Tensor
            metadata=9:Metadata""",
        "Metadata": "plugin=1:Plugin",
        "Plugin": "name=1:string content=2:bytes",
        "Image": "height=1:int32 width=2:int32 encoded=4:bytes",
        "Histogram": "min=1:double max=2:double sum=4:double limits=6:double* counts=7:double*",
        "Tensor": """dtype=1:int32 shape=2:Shape content=4:bytes floats=5:float* doubles=6:double* ints=7:int32*
            strings=8:bytes* int64s=10:int64* bools=11:bool* halves=13:int32* uint32s=16:uint32* uint64s=17:uint64*""",
        "Shape": "dim=2:Axis*",
        "Axis": "size=1:int64",
        "Hparams": "start=3:Start",
        "Start": "entries=1:Entry*",
        "Entry": "key=1:string value=2:Setting",
        "Setting": "number=2:double text=3:string flag=4:bool",
    },
    {},
)
_Event = _MESSAGES["Event"]
_SESSION_START = 1
_STRING = 7
_PLUGIN_KINDS = {"text": "text", "histograms": "histogram"}
_MOST_FILLED = 2**24
_PICTURE = 2**24  # An entry's position also tells which of its pictures is meant.
_TORCH_SCOPE = re.compile(r"\w+\[(.+)\]")


def scan(block: bytes, index: Index) -> int:
    return events.scan(block, index, _add, _lone_scalar)


def load(file: BinaryIO, place: int, position: int, kind: str) -> Any:
    event = _Event.FromString(read_payload(file, place))
    if kind == "graph":
        return _graph(event.graph or event.meta_graph.graph)
    picture, position = divmod(position, _PICTURE)
    value = event.summary.value[position]
    if value.HasField("image"):
        return Image(value.image.height, value.image.width, value.image.encoded)
    if value.HasField("histogram"):
        return _histogram(value.histogram)
    array = _array(value.tensor)
    if kind == "text":
        return "\n".join(map(as_text, array.ravel()))
    if kind == "image":  # TensorFlow 2 writes the width, the height, and then a few pictures.
        return Image(int(array[1]), int(array[0]), array[2 + picture])
    return _bucket_table(array) if kind == "histogram" else array


def _add(payload: bytes, place: int, index: Index) -> None:
    event = _Event.FromString(payload)
    step, time = event.step, event.time
    for position, value in enumerate(event.summary.value):
        tag = as_text(value.tag or value.node)
        plugin = value.metadata.plugin
        if plugin.name == "hparams":
            _add_hyperparameters(plugin.content, index)
        elif (number := _number(value)) is not None:
            index.add("scalar", tag, step, time, number, place)
        elif value.HasField("image") or value.HasField("histogram"):
            index.add("image" if value.HasField("image") else "histogram", tag, step, time, position, place)
        elif value.HasField("tensor"):
            if plugin.name:  # A writer may name the plugin only with a tag's first value.
                index.state[tag] = plugin.name
            name = index.state.get(tag, "")
            if name == "scalars":
                index.add("scalar", tag, step, time, float(_array(value.tensor).item()), place)
            elif name == "images":
                for at in range(len(value.tensor.strings) - 2):
                    index.add("image", f"{tag}/{at}" if at else tag, step, time, at * _PICTURE + position, place)
            elif name in _PLUGIN_KINDS:
                index.add(_PLUGIN_KINDS[name], tag, step, time, position, place)
            elif value.tensor.dtype != _STRING:
                index.add("tensor", tag, step, time, position, place)
    if event.graph or event.meta_graph.graph:
        index.add("graph", "", 0, time, 0, place)
    if event.session.status == _SESSION_START:
        index.restart(place, step, time)


def _lone_scalar(payload: bytes) -> tuple[bytes, float] | None:
    values = _Event.FromString(payload).summary.value
    number = _number(values[0]) if len(values) == 1 else None
    return None if number is None else (values[0].tag, number)


def _number(value: Any) -> float | None:
    if value.HasField("scalar"):
        return float(value.scalar)
    tensor = value.tensor
    if tensor.dtype in (0, _STRING) or tensor.shape.dim or value.metadata.plugin.name not in ("", "scalars"):
        return None
    return float(_array(tensor).real.astype(np.float64))


def _array(tensor: Any) -> Array:
    name = schema.DTYPES.get(tensor.dtype, "")
    if not name.startswith(("float", "bfloat", "int", "uint", "bool", "string", "complex")):
        raise ValueError(f"a tensor has the type {name or tensor.dtype}")
    dtype, shape = numpy_dtype(name), [axis.size for axis in tensor.shape.dim]
    if tensor.content and name != "string":
        return np.frombuffer(tensor.content, dtype).reshape(shape)
    if tensor.halves:
        items = np.array(tensor.halves).astype(np.uint16).view(dtype)
    else:
        lists = (stored for field, stored in tensor.ListFields() if field.number > 4)
        items = np.array(list(next(lists, [])), object if name == "string" else None).astype(dtype)
    size = math.prod(shape)
    if 0 < len(items) < size <= _MOST_FILLED:  # TensorFlow leaves out the repeats of a last element.
        items = np.concatenate([items, np.repeat(items[-1:], size - len(items))])
    return items.reshape(shape)


def _histogram(proto: Any) -> Histogram:
    """Only right edges are stored, and the outermost may be as large as a double can be."""
    limits, counts = np.array(proto.limits), np.array(proto.counts)
    if len(limits) != len(counts):
        raise ValueError("a histogram's edges do not fit its counts")
    edges = np.clip(np.append(proto.min, limits), proto.min, proto.max) if len(limits) else limits
    return Histogram(edges, counts, proto.min, proto.max, proto.sum)


def _bucket_table(table: Array) -> Histogram:
    """TensorFlow 2 writes a left edge, a right edge and a count for each bucket, and no sum."""
    if not table.size:
        return Histogram(np.zeros(0), np.zeros(0), math.nan, math.nan, math.nan)
    edges = np.append(table[:, 0], table[-1, 1]).astype(np.float64)
    return Histogram(edges, table[:, 2].astype(np.float64), float(edges[0]), float(edges[-1]), math.nan)


def _add_hyperparameters(content: bytes, index: Index) -> None:
    config = {}
    for entry in sorted(_MESSAGES["Hparams"].FromString(content).start.entries, key=lambda entry: entry.key):
        setting = next((stored for _, stored in entry.value.ListFields()), None)
        # Every number is stored as a double.
        whole = isinstance(setting, float) and setting.is_integer() and abs(setting) < 2**53
        config[entry.key] = int(setting or 0) if whole else setting
    if config:
        index.describe({"config": config})


def _graph(serialized: bytes) -> Graph:
    body = Body("", schema.MESSAGES["GraphDef"].FromString(serialized).node, {}, None)
    body.connect()
    graph = body.graph
    sort_nodes(graph, Path("the logged graph"))
    find_scopes(graph)
    ends = [node for node in graph.nodes if node.op in ("IO Node", "Placeholder")]
    if any(node.op == "IO Node" for node in ends):  # PyTorch names a node as in "Net/Linear[head]/66".
        for node in graph.nodes:
            named = map(_TORCH_SCOPE.fullmatch, node.name.split("/")[:-1])
            node.scope = tuple(match[1] for match in named if match)
        for value in body.missing.values():  # It leaves out the nodes that fetch a module's weights.
            graph.values[value].constant = True
        body.missing.clear()
    graph.inputs = {node.name: node.outputs[0] for node in ends if not node.inputs} | body.missing
    graph.outputs = {node.name: node.outputs[0] for node in ends if node.inputs} or unread_results(graph)
    graph.format = "tensorboard"
    return graph
