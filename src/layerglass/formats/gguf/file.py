"""The header of a GGUF file, or of its parts: the metadata, and where each tensor lies.

The gguf package's own reader makes an array for each word of the vocabulary, which takes seconds.
"""

from __future__ import annotations

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.base.errors import LayerglassError
from layerglass.base.limits import checked_shape
from layerglass.formats.contents import damaged, map_file

_VERSIONS = (2, 3)
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _LIST = 8, 9
_MOST_AXES = 4
_MOST_ITEMS = 512
"""A longer list is a vocabulary, and only its length is kept."""
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_PLAIN = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
_PLAIN |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}


class TensorType(NamedTuple):
    name: str
    block: int
    """The number of elements that are stored together."""
    block_bytes: int

    @property
    def dtype(self) -> str | None:
        """None for a quantized type."""
        return _PLAIN.get(self.name)

    def size(self, elements: int) -> int:
        return elements // self.block * self.block_bytes


TYPES = {int(code): TensorType(code.name, *sizes) for code, sizes in gguf.GGML_QUANT_SIZES.items()}


class LongList(NamedTuple):
    length: int


class StoredTensor(NamedTuple):
    name: str
    code: int
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of the file's."""
    path: Path
    offset: int
    data: mmap.mmap

    @property
    def type(self) -> TensorType:
        return TYPES[self.code]

    @property
    def size(self) -> int:
        """In bytes."""
        return self.type.size(math.prod(self.shape))

    def array(self) -> Array:
        """A view of the mapped file. A quantized tensor is a row of bytes for each of its rows."""
        raw = np.frombuffer(self.data, np.uint8, self.size, self.offset)
        if self.type.dtype:
            return raw.view(numpy_dtype(self.type.dtype)).reshape(self.shape)
        return raw.reshape(*self.shape[:-1], self.type.size(self.shape[-1]))


class GgufFile:
    def __init__(self, path: Path) -> None:
        """A model in several parts may be named by any of them."""
        self.metadata, tensors = _read(path)
        self.paths = [path]
        if isinstance(count := self.metadata.get("split.count"), int) and count > 1:
            if not (match := _PART.fullmatch(path.name)) or int(match[2]) != count:
                raise LayerglassError(
                    f"{path}: it is one of {count} parts; keep their names, as in model-00001-of-{count:05}.gguf"
                )
            self.paths = [path.with_name(f"{match[1]}-{n + 1:05}-of-{match[2]}{match[3]}") for n in range(count)]
            parts = [_read(part) for part in self.paths]
            self.metadata, tensors = parts[0][0], [tensor for _, own in parts for tensor in own]
        self.tensors = {tensor.name: tensor for tensor in tensors}
        if len(self.tensors) < len(tensors):
            raise damaged(path, "a GGUF file", "two tensors have the same name")

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))


def _read(path: Path) -> tuple[dict[str, Any], list[StoredTensor]]:
    try:
        return _Header(path, map_file(path, "check the path, and that every part is there")).read()
    except (struct.error, OverflowError) as error:
        raise damaged(path, "a GGUF file", "its header ends too soon") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, "a GGUF file", error) from error


class _Header:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, 0

    def read(self) -> tuple[dict[str, Any], list[StoredTensor]]:
        magic, version = self._take("4sI")
        if magic != b"GGUF":
            raise ValueError("it does not start with GGUF")
        if version not in _VERSIONS:
            what = "big-endian" if version and not version & 0xFFFF else f"of version {version}"
            raise LayerglassError(
                f"{self._path}: the GGUF file is {what}; layerglass reads little-endian versions 2 and 3"
            )
        tensors, keys = self._count(), self._count()
        metadata = {self._text(): self._value(*self._take("I")) for _ in range(keys)}
        entries = [self._entry() for _ in range(tensors)]
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError("its alignment is no positive number")
        start = self._at + -self._at % alignment
        found = [entry._replace(offset=start + entry.offset) for entry in entries]
        if cut := next((one for one in found if one.offset + one.size > len(self._data)), None):
            raise ValueError(f"it ends before the end of the tensor {cut.name[:80]}")
        return metadata, found

    def _take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _count(self) -> int:
        (count,) = self._take("Q")
        if count > len(self._data) - self._at:
            raise struct.error
        return count

    def _text(self) -> str:
        return self._take(f"{self._count()}s")[0].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._text()
        if kind == _LIST:
            return self._list(self._take("I")[0], self._count())
        if kind not in _SCALARS:
            raise ValueError(f"a key has the unknown type {kind}")
        (value,) = self._take(_SCALARS[kind])
        return float(str(np.float32(value))) if _SCALARS[kind] == "f" else value

    def _list(self, kind: int, length: int) -> Any:
        if length <= _MOST_ITEMS or kind not in (_STRING, *_SCALARS):
            return [self._value(kind) for _ in range(length)]
        if kind == _STRING:
            size_at = struct.Struct("<Q").unpack_from
            for _ in range(length):
                self._at += 8 + size_at(self._data, self._at)[0]
        else:
            self._at += length * struct.calcsize(f"<{_SCALARS[kind]}")
        self._take("0s")  # Fails beyond the end of the file.
        return LongList(length)

    def _entry(self) -> StoredTensor:
        name, (rank,) = self._text(), self._take("I")
        if rank > _MOST_AXES:
            raise ValueError(f"a tensor has {rank} axes")
        shape = checked_shape(reversed(self._take(f"{rank}Q"))) or (1,)
        code, offset = self._take("IQ")
        if code not in TYPES:
            raise LayerglassError(
                f"{self._path}: the tensor {name[:80]!r} has the unknown type {code}; upgrade the gguf package"
            )
        if shape[-1] % TYPES[code].block:
            raise ValueError(f"the rows of {name[:80]} do not fill the blocks of {TYPES[code].name}")
        return StoredTensor(name, code, shape, self._path, offset, self._data)
