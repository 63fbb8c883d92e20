"""SameDiff's UI log: pairs of FlatBuffers, as its LogFileWriter and the schemas uigraph*.fbs define them."""

from __future__ import annotations

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from flatbuffers import number_types as types
from flatbuffers.table import Table

from layerglass.base.arrays import Array
from layerglass.formats.assembly import sort_nodes, unread_results
from layerglass.formats.logs.entries import Histogram
from layerglass.formats.logs.index import Index
from layerglass.graph import Graph, Node, Value
from layerglass.graph.scopes import find_scopes

_LENGTHS = struct.Struct(">ii")
_LONGEST_HEADER = 256
_GRAPH, _START_EVENTS = 0, 2
_NAME, _SCALAR = 0, 1
_KINDS = {2: "tensor", 4: "histogram"}
_VARIABLE, _CONSTANT, _PLACEHOLDER = 0, 1, 3
_DISCRETE, _EQUAL_SPACING = 0, 1
_NUMBERS = "float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_DTYPES = {1: "bool", 3: "float16", **dict(enumerate(_NUMBERS.split(), 5))}
_MALFORMED = (struct.error, TypeError, ValueError, IndexError, KeyError)  # FlatBuffers checks no offset.


class _Table:
    """Fields by their position in the schema."""

    def __init__(self, data: bytes, at: int = 0) -> None:
        self._table = Table(data, at + struct.unpack_from("<I", data, at)[0])

    def number(self, slot: int, flags: Any = types.Int8Flags) -> int:
        return int(self._table.GetSlot(4 + 2 * slot, 0, flags))

    def text(self, slot: int) -> str:
        return self._table.String(self._place(slot)).decode() if self._offset(slot) else ""

    def table(self, slot: int) -> _Table:
        if not self._offset(slot):
            raise ValueError("a table is missing")
        return _Table(self._table.Bytes, self._place(slot))

    def vector(self, slot: int, flags: Any) -> Array | None:
        return self._table.GetVectorAsNumpy(flags, self._offset(slot)) if self._offset(slot) else None

    def tables(self, slot: int) -> list[_Table]:
        return [_Table(self._table.Bytes, at) for at in self._items(slot)]

    def texts(self, slot: int) -> list[str]:
        return [self._table.String(at).decode() for at in self._items(slot)]

    def _items(self, slot: int) -> range:
        if not (offset := self._offset(slot)):
            return range(0)
        return range(first := self._table.Vector(offset), first + 4 * self._table.VectorLen(offset), 4)

    def _offset(self, slot: int) -> int:
        return int(self._table.Offset(4 + 2 * slot))

    def _place(self, slot: int) -> int:
        return int(self._table.Pos) + self._offset(slot)


def recognizes(start: bytes) -> bool:
    """The format has no magic number and its files no fixed name, but the first header is one of few tiny tables."""
    try:
        header, content = _LENGTHS.unpack_from(start)
        if not (12 <= header <= 32 and content >= 0 and len(start) >= 8 + header):
            return False
        (root,) = struct.unpack_from("<I", start, 8)
        (back,) = struct.unpack_from("<i", start, 8 + root)
        shaped = 8 <= root <= header - 4 and back in (4, 6) and start[8 + root - back] == back
        return shaped and _Table(start[8 : 8 + header]).number(0) in (0, 1, 2)
    except _MALFORMED:
        return False


def scan(block: bytes, index: Index) -> int:
    at = 0
    while at + _LENGTHS.size <= len(block):
        header, content = _LENGTHS.unpack_from(block, at)
        middle, end = at + 8 + header, at + 8 + header + content
        is_framed = 0 < header <= _LONGEST_HEADER and content >= 0
        if is_framed and end > len(block):
            break
        try:
            if not is_framed:
                raise ValueError("impossible lengths")
            _add(_Table(block[at + 8 : middle]), block[middle:end], index.offset + at, index)
        except _MALFORMED:  # With no checksum and no marker, nothing after a bad frame can be trusted.
            if block[end if is_framed else at :].strip(b"\0"):  # A crash leaves only zeros.
                index.state["damaged_at"] = index.offset + at
            break
        at = end
    return at


def load(file: BinaryIO, place: int, position: int, kind: str) -> Any:
    file.seek(place)
    try:
        header, length = _LENGTHS.unpack(file.read(_LENGTHS.size))
        content = _Table(file.read(header + length)[header:])
        return {"graph": _graph, "histogram": _histogram, "tensor": _array}[kind](content)
    except _MALFORMED as error:
        raise ValueError("a frame points outside itself") from error


def _add(header: _Table, content: bytes, place: int, index: Index) -> None:
    kind = header.number(0)
    if "names" not in index.state:
        if kind == _GRAPH:
            index.add("graph", "", 0, math.nan, 0, place)
        elif kind == _START_EVENTS:
            index.state["names"] = {}
        return
    names = index.state["names"]
    if kind == _NAME:  # A writer that appends numbers its names from zero again.
        declared = _Table(content)
        if "0" in names and declared.number(0, types.Int32Flags) == 0:
            index.restart(place, None, header.number(3, types.Int64Flags) / 1000)
        names[str(declared.number(0, types.Int32Flags))] = declared.text(1)
    elif kind == _SCALAR or kind in _KINDS:
        tag = names[str(header.number(2, types.Int32Flags))]
        step, time = header.number(4, types.Int32Flags), header.number(3, types.Int64Flags) / 1000
        value = float(_array(_Table(content)).item()) if kind == _SCALAR else 0
        index.add(_KINDS.get(kind, "scalar"), tag, step, time, value, place)


def _array(table: _Table) -> Array:
    """The shape descriptor holds the rank, the sizes, the strides and, last, the order as a letter."""
    descriptor, data = table.vector(0, types.Int64Flags), table.vector(1, types.Uint8Flags)
    # The descriptor is written first, which puts it at the frame's end: a zero-filled tail loses the order.
    if descriptor is None or data is None or chr(descriptor[-1] % 256) not in "cfa":
        raise ValueError("an array has no shape or no data")
    dtype = np.dtype(_DTYPES[table.number(2)])
    items = data.view(dtype.newbyteorder(">" if table.number(3) else "<")).astype(dtype)
    shape = descriptor[1 : 1 + descriptor[0]].tolist()
    return items.reshape(shape, order="F" if descriptor[-1] == ord("f") else "C")


def _histogram(table: _Table) -> Histogram:
    counts = _array(table.table(3)).astype(np.float64).ravel()
    if table.number(0) == _DISCRETE:
        edges = np.arange(len(counts) + 1) - 0.5
    elif table.number(0) == _EQUAL_SPACING:
        low, high = _array(table.table(2)).ravel()
        edges = np.linspace(float(low), float(high), len(counts) + 1)
    else:
        lefts, rights = _array(table.table(2)).astype(np.float64)
        edges = np.append(lefts, rights[-1])
    return Histogram(edges, counts, float(edges[0]), float(edges[-1]), math.nan)


def _graph(table: _Table) -> Graph:
    graph = Graph(format="samediff")
    known = {}
    for variable in table.tables(3):
        name, role, sizes = variable.text(1), variable.number(2), variable.vector(4, types.Int64Flags)
        shape = None if sizes is None else tuple(size if size >= 0 else None for size in sizes.tolist())
        value = Value(name, _DTYPES.get(variable.number(3)), shape, role in (_VARIABLE, _CONSTANT))
        value.auxiliary = role == _CONSTANT
        known[name] = graph.add_value(value)
        if role == _PLACEHOLDER:
            graph.inputs[name] = known[name]
    for op in table.tables(4):
        inputs, outputs = (tuple(known[name] for name in op.texts(slot)) for slot in (2, 3))
        graph.nodes.append(Node(op.text(0), op.text(1), inputs, outputs))
    sort_nodes(graph, Path("the logged graph"))
    find_scopes(graph)
    graph.outputs = {name: known[name] for name in table.texts(2)} or unread_results(graph)
    return graph
