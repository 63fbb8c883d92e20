"""Steps that only rearrange or convert values. They run in NumPy, and the tracer checks them against the real ones."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import FLOAT32_ROUNDOFF, Array, dtype_name, roundoff
from layerglass.runtimes.llama_cpp.frames import Frame
from layerglass.runtimes.llama_cpp.records import Operator
from layerglass.runtimes.trace import StepError

COPIES = ("CONT", "CPY", "DUP")


class Table:
    def __init__(self, table: Array) -> None:
        self._table = table

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> list[Array]:
        return [self._table]


class Move:
    def __init__(self, source: Frame, result: Frame, arrange: Callable[[Array], Array]) -> None:
        self._source, self._result, self._arrange = source, result, arrange

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> list[Array]:
        whole, result = self._source.padded(inputs[0]), self._result
        if not result.type.dtype and whole.dtype != np.uint8:
            raise StepError("it rearranges quantized blocks")
        moved = result.shown(self._arrange(whole))
        return [converted(moved, result.dtype, exact) if self._source.dtype != result.dtype else moved]


def converted(tensor: Array, dtype: np.dtype[Any], exact: bool) -> Array:
    is_narrow = roundoff(dtype_name(dtype)) > FLOAT32_ROUNDOFF
    with np.errstate(over="ignore"):
        return tensor.astype(np.float32 if exact and is_narrow else dtype, copy=False)


def axes_of(operator: Operator) -> tuple[int, ...]:
    """For `np.transpose`. ggml lists the place that each axis goes to."""
    places = (1, 0, 2, 3) if operator.name == "TRANSPOSE" else struct.unpack_from("4i", operator.parameters)
    return tuple(3 - places.index(3 - axis) for axis in range(4))


def transposing(axes: tuple[int, ...]) -> Callable[[Array], Array]:
    return lambda whole: whole.transpose(axes)


def reshaping(result: Frame) -> Callable[[Array], Array]:
    return lambda whole: whole.reshape(*result.operand.shape[:-1], -1)


def viewing(result: Frame, offset: int) -> Callable[[Array], Array]:
    """A view of a contiguous tensor, which may now have a wider dtype. `offset` is in bytes of the recorded one."""

    def arrange(whole: Array) -> Array:
        flat, size = np.ascontiguousarray(whole).reshape(-1), result.dtype.itemsize
        shape = (*result.operand.shape[:-1], result.type.size(result.operand.shape[-1]) // size)
        strides = [stride // size * flat.itemsize for stride in result.strides]
        return np.ndarray(shape, flat.dtype, flat.view(np.uint8), offset // size * flat.itemsize, strides)

    return arrange
