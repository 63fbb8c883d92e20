"""ONNX's sequences and maps as the tensors in them, which are named as those in a PyTorch model's lists."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import dtype_name, is_numeric
from layerglass.formats.onnx.schema import ELEMENT_TYPES, pb


class TensorList(list[Any]):
    """An ONNX sequence. An empty one still has a dtype."""

    dtype_code: int = pb.TensorProto.FLOAT


def element_code(tensor: Any) -> int:
    return ELEMENT_TYPES.get(dtype_name(tensor.dtype), pb.TensorProto.STRING)


def joined(inputs: Sequence[Any], exact: bool = False) -> list[TensorList]:
    """The kernel that makes a sequence."""
    sequence = TensorList(inputs)
    sequence.dtype_code = element_code(inputs[0])
    return [sequence]


def tensors_in(name: str, thing: Any) -> dict[str, Any]:
    """A sequence of maps, as a classifier gives, is one matrix with a column for each key, in sorted order."""
    if isinstance(thing, list) and thing:
        if isinstance(thing[0], Mapping):
            return {name: np.array([[row[key] for key in sorted(row)] for row in thing], np.float32)}
        if is_numeric(thing[0]):
            return {f"{name}.{index}": tensor for index, tensor in enumerate(thing)}
    return {name: thing}


def taken_apart(inputs: Sequence[Any], exact: bool = False) -> list[Any]:
    """The kernel that gives the tensors in a sequence."""
    return list(tensors_in("", inputs[0]).values())
