"""The tensor of a Const node, read on demand."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError

from layerglass.base.limits import check_memory
from layerglass.formats.contents import damaged
from layerglass.formats.stored_bytes import WeightFile, array_of
from layerglass.formats.tensorflow.schema import DTYPES
from layerglass.formats.wire import with_data
from layerglass.graph.literals import ListingLoader

if TYPE_CHECKING:
    from layerglass.base.arrays import Array

_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    **{dtype: f"{dtype}_val" for dtype in ("int64", "uint32", "uint64", "bool")},
    **dict.fromkeys(("float16", "bfloat16"), "half_val"),
    **dict.fromkeys(("int32", "int16", "int8", "uint16", "uint8"), "int_val"),
}
_CODES = {"float32": "f", "int32": "i", "int64": "q", "bool": "?"}
_MOST_LISTED = 64


def plain_dtype(code: int) -> str:
    """A quantized type is stored as the integers of its size."""
    return DTYPES.get(code, "").removeprefix("q")


def tensor_of(node: Any) -> Any | None:
    return next((entry.value.tensor for entry in node.attr if entry.key == "value"), None)


def loader_of(node: Any, file: WeightFile) -> StoredTensor | None:
    """None for strings and the like."""
    tensor = tensor_of(node)
    return StoredTensor(file, tensor) if tensor is not None and plain_dtype(tensor.dtype) in _FIELDS else None


@dataclass(slots=True, eq=False)
class StoredTensor(ListingLoader):
    file: WeightFile
    proto: Any

    def __call__(self) -> Array:
        import numpy as np  # A model can be described without it.

        dtype, shape = plain_dtype(self.proto.dtype), [axis.size for axis in self.proto.tensor_shape.dim]
        try:
            whole = with_data(self.proto, self.file.read)
            if content := whole.tensor_content:
                return array_of(content, dtype, shape, str(self.file.path))
            check_memory(self.file.path, 8 * math.prod(shape))
            field = _FIELDS[dtype]  # Half-precision numbers are listed as their bits.
            given = np.array(getattr(whole, field) or [0]).astype("uint16" if field == "half_val" else dtype)
            # The last number stands for all that follow.
            filled = np.pad(given, (0, max(math.prod(shape) - given.size, 0)), "edge")[: math.prod(shape)]
        except (DecodeError, ValueError, OverflowError) as error:
            raise damaged(self.file.path, "a TensorFlow graph", "a constant does not fit its shape") from error
        return array_of(filled.tobytes(), dtype, shape, str(self.file.path))

    def listed(self) -> Any | None:
        proto, dtype = self.proto, plain_dtype(self.proto.dtype)
        shape = [axis.size for axis in proto.tensor_shape.dim]
        if len(shape) > 1 or dtype not in _CODES or not 0 <= (count := math.prod(shape)) <= _MOST_LISTED:
            return None
        if content := proto.tensor_content:
            layout = f"<{count}{_CODES[dtype]}"
            if len(content) != struct.calcsize(layout):
                return None
            numbers = list(struct.unpack(layout, content))
        else:
            numbers = list(getattr(proto, _FIELDS[dtype])) or [{"float32": 0.0, "bool": False}.get(dtype, 0)]
            numbers = (numbers + numbers[-1:] * count)[:count]
        return None if proto.left_in_file else numbers if shape else numbers[0]
