"""A stored blob as a constant, whose numbers are read on demand."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError

from layerglass.formats.caffe.fields import BLOB, Fields
from layerglass.formats.contents import damaged
from layerglass.formats.stored_bytes import WeightFile
from layerglass.formats.wire import with_data
from layerglass.graph import Value

if TYPE_CHECKING:
    from layerglass.base.arrays import Array

_LEGACY_AXES = ("num", "channels", "height", "width")
_DOUBLE_DATA = 8


def stored_weight(name: str, blob: Fields, file: WeightFile) -> Value:
    if "shape" not in blob and blob.keys() & set(_LEGACY_AXES):
        shape = tuple(blob.one(axis, 0) for axis in _LEGACY_AXES)
    else:
        shape = tuple(blob.part("shape").all("dim", int))
    is_double = "double_data" in blob or any(
        message.double_data or _DOUBLE_DATA in message.left_in_file[::3] for message in blob.get(BLOB, ())
    )
    dtype, field = ("float64", "double_data") if is_double else ("float32", "data")
    load = functools.partial(_array, blob, field, dtype, shape, file) if blob.keys() & {BLOB, field} else None
    return Value(name, dtype, shape, constant=True, load=load)


def _array(blob: Fields, field: str, dtype: str, shape: Any, file: WeightFile) -> Array:
    import numpy as np  # A model can be described without it.

    try:
        numbers = getattr(with_data(blob[BLOB][0], file.read), field) if BLOB in blob else blob[field]
        return np.array(numbers, dtype).reshape(shape)
    except (DecodeError, ValueError, TypeError, OverflowError) as error:
        raise damaged(file.path, "a Caffe net", "a blob's numbers do not fit its shape") from error
