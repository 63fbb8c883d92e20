"""Our own log: an Arrow IPC stream whose batches each carry a checksum.

Each process appends to `layerglass.<nanoseconds>.rank<N>.<random>.arrows`, compressed with zstd. A rank's files are
read in the order of their names. `pyarrow.ipc.open_stream` reads one, but raises on a torn tail.

The columns are `kind`, `tag`, `step`, `time` (seconds since 1970), `value` and `data`. Readers pass over kinds that
they do not know. In JSON, non-finite numbers are "nan", "inf" and "-inf". The kinds are:
- scalar: `value`.
- histogram: JSON with `edges`, `counts`, `min`, `max`, `sum`, and the counts `nan`, `pos_inf` and `neg_inf`.
- image, text, tensor: a PNG file; UTF-8; an .npy file, with bfloat16 widened to float32.
- graph: JSON, as in a saved report.
- lineage: JSON. A later key replaces an earlier one, but `config`, `metrics`, `packages` and `seeds` are merged.
- process: JSON with `machine`, `pid`, `born`, `folder`, `status`, `error` and `checkpoint_step`. `helper` marks a
  forked worker, which has no status.
- finding: JSON with `evidence`, `layer`, `operator` and `batch`. The tag is its kind.
- profile: the tag is the name of a saved profile, without ".profile.json".
- restart: training goes on from `step`, so earlier rows from that step on belong to an earlier attempt. It is the first
  row of its batch.
- heartbeat: nothing. It is written after 30 idle seconds.

Each batch's message has the metadata `checksum`: "crc32:" and eight hexadecimal digits, the CRC-32 of the whole message
with those digits as zeros. Batches are written four times a second, and synced every 30 seconds.
"""

from __future__ import annotations

import io
import itertools
import json
import zlib
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from layerglass.base.arrays import Array
from layerglass.base.errors import refuse_newer
from layerglass.base.files import to_json
from layerglass.formats.logs.entries import Histogram, Image
from layerglass.formats.logs.index import Index, Points, by_code
from layerglass.graph.stored import from_stored, to_stored

VERSION = 1
Row = tuple[str, str, int, float, float, bytes]
"""Kind, tag, step, time, value and data."""
WIDTH = 6

_SCHEMA = pa.schema(
    {
        "kind": pa.string(),
        "tag": pa.string(),
        "step": pa.int64(),
        "time": pa.float64(),
        "value": pa.float64(),
        "data": pa.binary(),
    },
    metadata={"format": "layerglass-run", "version": str(VERSION)},
)
_OPTIONS = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
_MARKER = b"\xff\xff\xff\xff"
_CHECKSUM = b"crc32:"
_UNSET = b"00000000"
_SERIES = ("scalar", "histogram", "image", "text", "tensor", "graph", "finding", "profile")
_MALFORMED = (pa.ArrowException, OSError, EOFError, ValueError)


def header() -> bytes:
    return _SCHEMA.serialize().to_pybytes()


def encode(cells: Sequence[Any]) -> bytes:
    """One batch, of rows laid end to end. Its columns are built from buffers: `pyarrow.array` would import pandas."""
    kinds, tags, steps, times, values, data = (cells[at::WIDTH] for at in range(WIDTH))
    numbers = (steps, np.int64), (times, np.float64), (values, np.float64)
    columns = [
        *map(_strings, (kinds, tags)),
        *(as_arrow(np.fromiter(column, dtype, len(column))) for column, dtype in numbers),
        _ragged(pa.binary(), data),
    ]
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, _SCHEMA, options=_OPTIONS) as writer:
        writer.write_batch(pa.record_batch(columns, _SCHEMA), custom_metadata={"checksum": _CHECKSUM + _UNSET})
        stream = sink.getvalue()
    message = stream[8 + int.from_bytes(stream[4:8], "little") :]  # After the schema.
    return message.replace(_CHECKSUM + _UNSET, b"%b%08x" % (_CHECKSUM, zlib.crc32(message)), 1)


def as_arrow(array: Array) -> Any:
    buffer = pa.py_buffer(np.ascontiguousarray(array))
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, buffer])


def as_numpy(array: Any) -> Array:
    dtype = np.dtype(str(array.type))
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def pack(kind: str, entry: Any) -> bytes:
    """The data of a row."""
    if kind == "text":
        return entry.encode(errors="backslashreplace")
    if kind == "image":
        return entry.encoded
    if kind == "tensor":
        np.save(sink := io.BytesIO(), entry, allow_pickle=False)
        return sink.getvalue()
    if kind == "histogram":
        entry = {**vars(entry), "edges": entry.edges.tolist(), "counts": entry.counts.tolist()}
    return to_json(to_stored(entry) if kind == "graph" else entry).encode()


def load(file: BinaryIO, place: int, position: int, kind: str) -> Any:
    file.seek(place)
    try:
        batch = pa.ipc.read_record_batch(pa.ipc.read_message(file), _SCHEMA)
        batch.validate(full=True)
        data = batch["data"][position].as_py()
    except _MALFORMED as error:
        raise ValueError("the batch has changed since the file was read") from error
    if kind == "tensor":
        try:
            return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        except Exception as error:  # NumPy reads the header as Python source, which can fail in many ways.
            raise ValueError("it is not a NumPy array") from error
    if kind == "text":
        return data.decode(errors="replace")
    if kind == "image":  # A PNG file has its size at a fixed place.
        return Image(int.from_bytes(data[20:24], "big"), int.from_bytes(data[16:20], "big"), data)
    stored = json.loads(data)
    if kind == "histogram":
        edges, counts = (np.array(stored[name], np.float64) for name in ("edges", "counts"))
        low, high, total = (float(stored[name]) for name in ("min", "max", "sum"))
        return Histogram(
            edges, counts, low, high, total, *(int(stored[name]) for name in ("nan", "pos_inf", "neg_inf"))
        )
    if kind == "finding":
        texts = [stored["evidence"], *(stored.get(name) or "" for name in ("layer", "operator", "batch"))]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("a part of it is no text")
    return from_stored(stored) if kind == "graph" else stored


def scan(block: bytes, index: Index) -> int:
    buffer = pa.py_buffer(block)
    at = end = 0
    found = []
    while 0 <= at < len(block):
        stream = pa.BufferReader(buffer.slice(at))
        try:
            message = pa.ipc.read_message(stream)
            if message.type == "schema":
                _check_version(pa.ipc.read_schema(message))
            else:
                found.append((index.offset + at, _checked_batch(message, block[at : at + stream.tell()])))
        except MemoryError:  # Arrow's is an ArrowException too, and the batch would count as damaged.
            raise
        except _MALFORMED:
            at = block.find(_MARKER, at + 1)  # Torn or damaged. Whatever follows counts only if its checksum is right.
            continue
        index.skipped += at - end
        at = end = at + stream.tell()
    if found:
        _add(found, index)
    return end


def _check_version(schema: Any) -> None:
    version = (schema.metadata or {}).get(b"version", b"")
    if version.isdigit():
        refuse_newer("the log", int(version), VERSION)


def _checked_batch(message: Any, raw: bytes) -> Any:
    before, _, after = raw.partition(_CHECKSUM)
    if after[:8] != b"%08x" % zlib.crc32(after[8:], zlib.crc32(before + _CHECKSUM + _UNSET)):
        raise ValueError("wrong checksum")
    batch = pa.ipc.read_record_batch(message, _SCHEMA)
    batch.validate(full=True)
    return batch


def _add(found: list[tuple[int, Any]], index: Index) -> None:
    places, batches = zip(*found, strict=True)
    sizes = [len(batch) for batch in batches]
    if not any(sizes):
        return
    kinds, tags, *numbers = (pa.concat_arrays([batch[at] for batch in batches]) for at in range(5))
    kinds, tags = kinds.dictionary_encode(), tags.dictionary_encode()
    kind_names, tag_names = kinds.dictionary.to_pylist(), tags.dictionary.to_pylist()
    kind_codes = as_numpy(kinds.indices).astype(np.int64)
    steps, times, values = map(as_numpy, numbers)
    is_scalar = np.array([kind == "scalar" for kind in kind_names])[kind_codes]
    rows = np.concatenate([np.arange(size) for size in sizes])
    everything = Points(steps, times, np.where(is_scalar, values, rows), np.repeat(places, sizes))
    index.state["time"] = float(times[-1])
    notes: list[tuple[int, int, int, str]] = []
    for code, points in by_code(kind_codes * len(tag_names) + as_numpy(tags.indices), everything):
        kind, tag = kind_names[code // len(tag_names)], tag_names[code % len(tag_names)]
        if kind in _SERIES:
            index.extend(kind, tag, points)
        else:
            columns = points.places.tolist(), points.values.astype(int).tolist(), points.steps.tolist()
            notes += zip(*columns, itertools.repeat(kind))
    at_place = dict(found)
    for place, row, step, kind in sorted(notes):  # Any other kind is a heartbeat, or from a later release.
        if kind == "restart":
            index.restart(place, step, float(as_numpy(at_place[place]["time"])[row]))
        elif kind in ("lineage", "process"):
            facts = json.loads(at_place[place]["data"][row].as_py())
            if not isinstance(facts, dict):
                raise ValueError(f"a row of the kind {kind} holds no JSON object")
            (index.describe if kind == "lineage" else index.state.update)(facts)


def _strings(texts: Sequence[str]) -> Any:
    spelled = {text: text.encode(errors="backslashreplace") for text in set(texts)}
    items = [*spelled.values()] * len(texts) if len(spelled) == 1 else list(map(spelled.__getitem__, texts))
    return _ragged(pa.string(), items)


def _ragged(kind: Any, items: Sequence[bytes]) -> Any:
    if items.count(items[0]) == len(items):  # As most columns of a batch are.
        offsets, content = np.arange(len(items) + 1, dtype=np.int32) * len(items[0]), items[0] * len(items)
    else:
        offsets, content = np.zeros(len(items) + 1, np.int32), b"".join(items)
        np.cumsum(np.fromiter(map(len, items), np.int32, len(items)), out=offsets[1:])
    return pa.Array.from_buffers(kind, len(items), [None, pa.py_buffer(offsets), pa.py_buffer(content)])
