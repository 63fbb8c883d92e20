"""Runs one of ggml's steps again: in the user's build as it ran, or in float32 without its rounding."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array, dtype_name, is_float
from layerglass.base.hosting import Hosted
from layerglass.base.processes import ChildError
from layerglass.formats.gguf.file import StoredTensor
from layerglass.runtimes.llama_cpp.frames import Frame
from layerglass.runtimes.llama_cpp.operators import settings_of, with_settings
from layerglass.runtimes.llama_cpp.real_forms import FORMS
from layerglass.runtimes.llama_cpp.records import Extent, Operand, Operator
from layerglass.runtimes.trace import StepError

PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")


class Source(NamedTuple):
    frame: Frame
    stored: StoredTensor | None = None

    def content(self, tensor: Any) -> tuple[Operand, Array | Extent]:
        """The child reads a weight from the file itself, unless it was changed."""
        if (stored := self.stored) and isinstance(tensor, np.ndarray):
            own = stored.array()
            if (tensor.ctypes.data, tensor.strides, tensor.shape) == (own.ctypes.data, own.strides, own.shape):
                return self.frame.operand, extent_of(stored)
        return self.frame.operand, self.frame.laid_out(tensor)


def extent_of(stored: StoredTensor) -> Extent:
    return Extent(str(stored.path.absolute()), stored.offset, stored.size)


def reordered(name: str, inputs: Sequence[Any]) -> list[Any]:
    """ggml's products take the weight first, and a trace's the activation. This turns either order into the other."""
    return [inputs[1], inputs[0], *inputs[2:]] if name in PRODUCTS else list(inputs)


@dataclass(frozen=True, slots=True)
class NodeKernel:
    computer: Hosted
    operator: Operator
    sources: tuple[Source | None, ...]
    result: Frame
    always_exact: bool = False

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> list[Array]:
        pairs = list(zip(self.sources, reordered(self.operator.name, inputs), strict=True))
        if (exact or self.always_exact) and self.operator.name in FORMS:
            return [self._exactly([source and _numbers(source.frame, tensor) for source, tensor in pairs])]
        contents = [source and source.content(tensor) for source, tensor in pairs]
        try:
            made = self.computer.call("compute", self.operator, self.result.operand, contents)
        except ChildError as error:
            raise StepError(str(error)) from error
        return [self.result.shown(self.result.over(made))]

    def _exactly(self, tensors: list[Any]) -> Array:
        try:
            with np.errstate(all="ignore"):
                return self.result.shown(FORMS[self.operator.name](self.operator, *tensors))
        except (ValueError, IndexError) as error:
            raise StepError(str(error)) from error

    def settings(self) -> dict[str, Any]:
        return settings_of(self.operator)

    def changed(self, settings: Mapping[str, Any]) -> NodeKernel:
        # ggml ends the process when one of its assertions fails.
        if settings.get("n_dims", 0) > self.result.used[-1] or settings.get("eps", 0) < 0:
            raise StepError("ggml does not take that setting")
        try:
            return dataclasses.replace(self, operator=with_settings(self.operator, settings))
        except ValueError as error:
            raise StepError(str(error)) from error


def _numbers(frame: Frame, tensor: Any) -> Array:
    corner = frame.corner(tensor)
    if corner.dtype == np.uint8:
        raise StepError("it needs the weight's numbers, not its blocks")
    return corner.astype(np.float32, copy=False) if is_float(dtype_name(corner.dtype)) else corner
