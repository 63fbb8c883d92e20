"""Moves arrays between JAX and NumPy."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from layerglass.base.arrays import Array


def is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def is_array(thing: Any) -> bool:
    return isinstance(thing, jax.Array | np.ndarray) and not isinstance(thing, jax.core.Tracer)


def is_real(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, np.inexact))


def to_array(thing: Any) -> Array:
    """A random key becomes its integers."""
    return np.asarray(jax.random.key_data(thing) if is_key(getattr(thing, "dtype", bool)) else thing)


def to_operand(array: Array, recorded: Any, exact: bool) -> Any:
    """The array in the `recorded` dtype of an operand. With `exact`, a narrow float is float32."""
    if is_key(recorded):
        return jax.random.wrap_key_data(array, impl=recorded._impl)
    return np.asarray(array, widest(recorded) if exact else recorded)


def widest(dtype: Any) -> Any:
    is_narrow = isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, np.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype
