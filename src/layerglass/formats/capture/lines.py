"""The lines of a capture's step, which docs/reference/capture.md describes. Later versions may add fields."""

from __future__ import annotations

from typing import Any

import numpy as np
from msgspec import Struct

from layerglass.base.arrays import Array

FORMAT = "layerglass-capture"
VERSION = 2
WEIGHT, BUFFER, EMPTY = "weight", "buffer", "empty"
BY_HAND = "array"
"""The operator of a step that is known only by its result."""


class Line(Struct, tag_field="is", omit_defaults=True, gc=False):
    pass


class Tensor(Line, tag="tensor"):
    id: int
    dtype: str
    shape: tuple[int, ...]
    statistics: list[float | str] | None = None
    """Maximum, minimum, mean and L2 norm."""
    at: int | None = None
    """Where its first element lies in the step's file of tensors, in bytes."""
    strides: tuple[int, ...] | None = None
    name: str | None = None
    role: str | None = None
    grid: tuple[int, int] | None = None
    """The scale and the zero point of a quantized tensor."""
    levels: tuple[int, int, int] | None = None
    """For a quantized weight, however it is packed: its integers, their scale and their zero point. See `spread`."""
    correction: tuple[int, int] | None = None
    """For a bias that was moved to cancel its layer's mean error: the layer's weight, and that error's usual size."""
    spacing: tuple[float, float, float] | None = None
    """For real numbers that lie on a grid: its step, and the lowest and the highest of them."""
    approximation: list[float | str] | None = None
    """The two numbers of an `Approximation`."""


class Stack(Line, tag="stack"):
    id: int
    frames: list[str]


class Called(Line, tag="call"):
    id: int
    kind: str
    op: str
    module: str | None = None
    parent: int | None = None
    in_backward: bool = False
    """It ran in the backward pass of `parent`."""
    backward: bool = False
    inputs: dict[str, int] = {}
    outputs: dict[str, int] = {}
    parameters: dict[str, int] = {}
    settings: dict[str, Any] | None = None
    stack: int | None = None
    seconds: float | None = None
    micro_step: int = 0
    name: str | None = None
    domain: str = ""
    effect: str = "arithmetic"
    """Or "move", "shape" or "random"."""
    precision: str | None = None
    quantization: dict[str, Any] | None = None
    accumulator: str | None = None
    canonical: str | None = None
    """Its canonical operator. Without it, `op` is looked up as ONNX or PyTorch spells it."""
    compiled: bool = False
    """The module ran as compiled code, so nothing inside it was recorded."""


class Returned(Line, tag="return"):
    id: int
    outputs: dict[str, int]
    seconds: float | None = None
    random: int | None = None
    """If the call drew random numbers: a checksum of the generator's state before it."""


class Differentiated(Line, tag="backward"):
    """The gradients of the outputs and of the inputs of a module's call."""

    id: int
    inputs: dict[str, int]
    outputs: dict[str, int]
    seconds: float | None = None


class End(Line, tag="end"):
    pass


def spread(part: Array, shape: tuple[int, ...]) -> Array:
    """A scale or a zero point, so that it broadcasts. Each element may stand for a block. Raises ValueError."""
    if part.size == 1:
        return part.reshape(())
    for axis, (own, length) in enumerate(zip(part.shape, shape, strict=True)):
        if not own or length % own or length < own:
            raise ValueError("a scale does not fit its tensor")
        part = np.repeat(part, length // own, axis) if 1 < own < length else part
    return part
