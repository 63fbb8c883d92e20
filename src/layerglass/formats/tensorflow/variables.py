"""The values of a model's variables, from the checkpoint beside it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError

from layerglass.base.errors import LayerglassError
from layerglass.formats.contents import damaged
from layerglass.formats.stored_bytes import WeightFile, array_of
from layerglass.formats.tensorflow import nodes
from layerglass.formats.tensorflow.constants import plain_dtype, tensor_of
from layerglass.formats.tensorflow.schema import MESSAGES
from layerglass.formats.wire import read_varint
from layerglass.graph import ABSENT, Graph

if TYPE_CHECKING:
    from layerglass.base.arrays import Array

_FOOTER = 48
_MOST_COMPRESSION = 32
_MAGIC = bytes.fromhex("57fb808b247547db")


def attach_variables(graph: Graph, graph_def: Any, path: Path) -> None:
    """A SavedModel has its checkpoint in a folder, and a `.meta` file under its own name."""
    prefix = path.with_suffix("") if path.suffix.lower() == ".meta" else path.parent / "variables" / "variables"
    variables = [node for node in graph.nodes if node.op in nodes.VARIABLES and node.outputs[0] != ABSENT]
    if not variables or not Path(f"{prefix}.index").is_file():
        return
    checkpoint, keys = _Checkpoint(prefix), _keys(graph_def)
    for node in variables:
        if node.name in keys:
            graph.values[node.outputs[0]].load = functools.partial(checkpoint.array, keys[node.name])


def _keys(graph_def: Any) -> dict[str, bytes]:
    """Each variable's key in the checkpoint. That is often not its name, but the code that restores it has both."""
    keys = _restored(graph_def.node)
    functions = {function.signature.name: function for function in graph_def.library.function}
    for node in graph_def.node:
        for entry in node.attr if node.op.endswith("PartitionedCall") else ():
            if (function := functions.get(entry.value.func.name)) is not None:
                inner = _restored(function.node_def)
                passed = zip(function.signature.input_arg, node.input, strict=False)
                keys |= {variable: inner[argument.name] for argument, variable in passed if argument.name in inner}
    return keys


def _restored(protos: Sequence[Any]) -> dict[str, bytes]:
    by_name = {proto.name: proto for proto in protos}

    def maker(reference: str) -> Any:
        return by_name.get(reference.partition(":")[0])

    keys = {}
    for assign in (proto for proto in protos if proto.op in ("Assign", "AssignVariableOp") and proto.input[1:]):
        reference = assign.input[1]
        if (source := maker(reference)) is not None and source.op == "Identity" and source.input:
            source = maker(reference := source.input[0])
        if source is None or source.op != "RestoreV2" or not source.input[1:]:
            continue
        listing = None if (names := maker(source.input[1])) is None else tensor_of(names)
        digits = reference.rpartition(":")[2] if ":" in reference else "0"
        position = int(digits[:9]) if digits.isdecimal() else 0
        if listing is not None and position < len(listing.string_val):
            keys[assign.input[0]] = listing.string_val[position]
    return keys


class _Checkpoint:
    """A table in LevelDB's format, which says where each tensor lies in the files of data."""

    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix
        self._index = WeightFile(Path(f"{prefix}.index"))

    def array(self, key: bytes) -> Array:
        name = key.decode(errors="replace")
        try:
            if key not in self._entries:
                raise LayerglassError(f"{self._index.path}: it does not hold {name}")
            header = MESSAGES["BundleHeader"].FromString(self._entries.get(b"", b""))
            entry = MESSAGES["BundleEntry"].FromString(self._entries[key])
            if entry.slices or header.endianness:
                raise LayerglassError(f"{self._index.path}: {name} is partitioned or big-endian, which is not read")
            data = WeightFile(Path(f"{self._prefix}.data-{entry.shard_id:05}-of-{header.num_shards:05}"))
        except (DecodeError, IndexError) as error:
            raise damaged(self._index.path, "a checkpoint's index", error) from error
        except OSError as error:
            raise LayerglassError(f"{error.filename}: {error.strerror}; copy the whole checkpoint") from error
        shape = [axis.size for axis in entry.shape.dim]
        return array_of(data.read(entry.offset, entry.size), plain_dtype(entry.dtype), shape, name)

    @functools.cached_property
    def _entries(self) -> dict[bytes, bytes]:
        table = self._index.read(0, self._index.size)
        if not table.endswith(_MAGIC):
            raise DecodeError("it does not end as one")
        *_, offset, size = _varints(table[-_FOOTER:], 0, 4)[0]
        blocks = {tuple(_varints(handle, 0, 2)[0]) for _, handle in _block(table, offset, size)}
        if sum(size for _, size in blocks) > len(table):
            raise DecodeError("its blocks overlap")
        return {key: value for offset, size in blocks for key, value in _block(table, offset, size)}


def _varints(data: bytes, position: int, count: int) -> tuple[list[int], int]:
    numbers = []
    for _ in range(count):
        number, position = read_varint(data, position, len(data))
        numbers.append(number)
    return numbers, position


def _decompressed(block: bytes) -> bytes:
    import pyarrow

    size, _ = read_varint(block, 0, len(block))
    if size > _MOST_COMPRESSION * len(block):
        raise DecodeError("a block is too large")
    try:
        return pyarrow.decompress(block, size, "snappy", asbytes=True)
    except (OSError, ValueError) as error:
        raise DecodeError("a block cannot be decompressed") from error


def _block(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Each key is written as what it adds to the start of the one before."""
    block = _decompressed(table[offset : offset + size]) if table[offset + size] else table[offset : offset + size]
    end, position, key = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little")), 0, b""
    while position < end:
        (shared, added, length), position = _varints(block, position, 3)
        key = key[:shared] + block[position : position + added]
        position += added + length
        yield key, block[position - length : position]
