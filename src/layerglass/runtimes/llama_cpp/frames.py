"""Between ggml's tensors and the arrays of a trace, which leave out the cache's empty cells."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array, is_numeric, numpy_dtype
from layerglass.formats.gguf.file import TYPES, TensorType
from layerglass.runtimes.llama_cpp.records import Axes, Extent, Operand
from layerglass.runtimes.trace import StepError


class Frame(NamedTuple):
    """A quantized tensor's array has the bytes of each row."""

    operand: Operand
    used: Axes
    """The corner of the tensor that the trace shows."""
    fill: float = 0.0
    """What the rest holds."""
    least_rank: int = 2

    @classmethod
    def whole(cls, operand: Operand, least_rank: int = 2) -> Frame:
        return cls(operand, operand.shape, 0.0, least_rank)

    @property
    def type(self) -> TensorType:
        return TYPES[self.operand.code]

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.type.dtype or "uint8")

    @property
    def shape(self) -> tuple[int, ...]:
        """As the trace shows it."""
        shape = self._counted(self.used)
        while len(shape) > self.least_rank and shape[0] == 1:
            shape = shape[1:]
        return shape

    def _counted(self, shape: Axes) -> Axes:
        return shape if self.type.dtype else (*shape[:-1], self.type.size(shape[-1]))

    @property
    def strides(self) -> Axes:
        return self.operand.strides if self.type.dtype else (*self.operand.strides[:-1], 1)

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        steps = zip(self._counted(self.operand.shape), self.strides, strict=True)
        return self.dtype.itemsize + sum((length - 1) * stride for length, stride in steps)

    def over(self, content: Array, offset: int = 0) -> Array:
        """The whole tensor, with four axes, as a view of bytes."""
        return np.ndarray(self._counted(self.operand.shape), self.dtype, content, offset, self.strides)

    def shown(self, whole: Array) -> Array:
        corner = whole[tuple(map(slice, self._counted(self.used)))]
        return np.ascontiguousarray(corner).reshape(self.shape)

    def read(self, extent: Extent) -> Array:
        return self.shown(self.over(np.fromfile(extent.path, np.uint8, extent.size, offset=extent.offset)))

    def corner(self, tensor: Any) -> Array:
        """An array of the trace, with four axes. One in place of a quantized tensor may hold its numbers."""
        shape = self._counted(self.used) if is_numeric(tensor) and tensor.dtype == np.uint8 else self.used
        if not is_numeric(tensor) or tensor.size != math.prod(shape):
            raise StepError("llama.cpp's step takes only tensors of the size that it had")
        return tensor.reshape(shape)

    def padded(self, tensor: Any) -> Array:
        corner = self.corner(tensor)
        if self.used == self.operand.shape:
            return corner
        whole = np.full(self.operand.shape, self.fill, corner.dtype)
        whole[tuple(map(slice, self.used))] = corner
        return whole

    def laid_out(self, tensor: Any) -> Array:
        """As bytes with the recorded type and strides, since those choose the code that runs."""
        whole = self.padded(tensor)
        if not self.type.dtype and whole.dtype != np.uint8:
            raise StepError(f"llama.cpp's step takes a tensor in {self.type.name}")
        content = np.zeros(self.span, np.uint8)
        self.over(content)[...] = whole
        return content

    @property
    def is_contiguous(self) -> bool:
        shape = self._counted(self.operand.shape)
        wanted = (self.dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return all(n == 1 or own == stride for n, own, stride in zip(shape, self.strides, wanted, strict=True))
