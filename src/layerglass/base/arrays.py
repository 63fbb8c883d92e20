"""NumPy arrays of any dtype that models use, ml_dtypes' included."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

FLOAT32_ROUNDOFF = 2.0**-24
PLAIN_FLOAT32 = 1e-6
"""Two float32 kernels for one operator usually differ by less than this."""
FLOAT32_FLOOR = 1e-5
"""No smaller error of a step is a fault, unless it is a steady factor."""
APPROXIMATE_KERNELS = 1e-3
"""A smaller error may come from approximate kernels that could not be measured."""
FLOAT32_OUTPUT = 1e-4
"""What float32 rounding adds up to over a deep model."""
LARGEST_FLOAT16 = 65504
_ROUNDOFF = {"float32": FLOAT32_ROUNDOFF, "float16": 2.0**-11, "bfloat16": 2.0**-8, "tfloat32": 2.0**-11}


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy works the name out anew each time, which shows when it is done for every tensor."""
    return dtype.name


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "string":
        return np.dtype(object)
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes  # Slow to import, and most models need none of its types.

    return np.dtype(getattr(ml_dtypes, name))


def is_float(dtype: str | None) -> bool:
    return dtype is not None and "float" in dtype


@functools.cache
def roundoff(dtype: str | None) -> float:
    """The largest relative error of rounding to `dtype`. Nothing is held to better than float32."""
    if dtype is not None and dtype.startswith(("float8", "float4")):
        return 2.0 ** -(int(dtype.partition("m")[2][0]) + 1)
    return _ROUNDOFF.get(dtype or "", FLOAT32_ROUNDOFF)


def widened(array: Array) -> Array:
    """The same numbers in a dtype that NumPy computes with quickly."""
    if array.dtype == np.float32 or array.dtype == np.float64:
        return array
    if array.dtype.kind == "c":
        return np.stack((array.real, array.imag), axis=-1)
    return array.astype(np.float64 if array.dtype.itemsize > 2 else np.float32)


def finite(array: Array) -> Array:
    """With 0 for each NaN and Inf. It is the array itself if it has none."""
    return array if (kept := np.isfinite(array)).all() else np.where(kept, array, 0)


def as_numbers(array: Array) -> Array:
    """Widened, with the shape that it has: complex numbers stay whole."""
    return array if is_complex(array) else widened(array)


def is_complex(tensor: object) -> bool:
    return isinstance(tensor, np.ndarray) and tensor.dtype.kind == "c"


def is_numeric(tensor: object) -> bool:
    """False for ONNX's sequences and strings."""
    return isinstance(tensor, np.ndarray) and tensor.dtype.kind not in "OUS"
