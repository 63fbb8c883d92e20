"""One LiteRT operator as a step that can run again: as the file has it, or on real numbers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.errors import one_line
from layerglass.base.hosting import Hosted
from layerglass.base.processes import ChildError
from layerglass.graph import Node
from layerglass.runtimes.litert.operands import Operand
from layerglass.runtimes.trace import Kind, StepError

_MOVES = """BATCH_TO_SPACE_ND BROADCAST_TO CAST CONCATENATION DENSIFY DEPTH_TO_SPACE DEQUANTIZE DYNAMIC_UPDATE_SLICE
EMBEDDING_LOOKUP EXPAND_DIMS GATHER GATHER_ND MIRROR_PAD PACK PAD PADV2 QUANTIZE RESHAPE REVERSE_V2 SLICE
SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK"""
KINDS = {
    **dict.fromkeys(_MOVES.split(), Kind.MOVE),
    **dict.fromkeys(("SHAPE", "RANK", "ZEROS_LIKE"), Kind.SHAPE),
    **dict.fromkeys(("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM_INT", "MULTINOMIAL"), Kind.RANDOM),
}
ORDERS = {"EMBEDDING_LOOKUP": (1, 0), "SPLIT": (1, 0), "TRANSPOSE_CONV": (2, 1, 3, 0)}
"""The places in the file of the inputs, for operators whose data does not come first."""
_RANGES = {"NONE": None, "RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}


def window_of(node: Node, shapes: Sequence[Any]) -> dict[str, Any]:
    """For a convolution or a pooling on inputs of these shapes. SAME padding puts an odd row after, not before."""
    given = node.attributes
    if node.op not in ("CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D") or "padding" not in given:
        return {}
    kernel = (given["filter_height"], given["filter_width"]) if "POOL" in node.op else tuple(shapes[1][1:3])
    strides = given["stride_h"], given["stride_w"]
    totals = [
        max((size - 1) // stride * stride + (width - 1) * given.get(f"dilation_{axis}_factor", 1) + 1 - size, 0)
        for size, width, stride, axis in zip(shapes[0][1:3], kernel, strides, "hw", strict=True)
        if given["padding"] == "SAME"
    ]
    pads = (*(total // 2 for total in totals), *(total - total // 2 for total in totals)) or (0, 0, 0, 0)
    return {"channels_last": True, "kernel_size": kernel, "stride": strides, "pads": pads}


@dataclass(frozen=True, slots=True)
class OperatorKernel:
    engine: Hosted
    index: int
    node: Node
    """As in the file."""
    order: Sequence[int]
    stored: Sequence[Callable[[], Array] | None]
    """For each input in the file's order, the weight that the file has there."""
    constant: Sequence[bool]
    narrow: Sequence[bool]
    """Which inputs are quantized or have 16 bits."""
    window: Mapping[str, Any]
    """Settings in the form that causes take, which the file has in another."""
    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_real: bool = False

    def settings(self) -> dict[str, Any]:
        return (
            {} if self.node.domain or self.node.subgraphs else {**self.node.attributes, **self.window, **self.changes}
        )

    def changed(self, settings: Mapping[str, Any]) -> OperatorKernel:
        known = {name: x for name, x in settings.items() if x is not None and name in self.node.attributes}
        if not any(settings.get("pads") or [1]):
            known["padding"] = "VALID"
        return dataclasses.replace(self, changes={**self.changes, **known})

    def on_real_numbers(self) -> OperatorKernel:
        return dataclasses.replace(self, is_real=True)

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        placed = dict(zip(self.order, inputs, strict=True))
        arrays = [placed[place] for place in range(len(self.stored))]
        widens = any(x is not None and x.dtype == np.float32 for x, low in zip(arrays, self.narrow, strict=True) if low)
        is_real = self.is_real or widens or (exact and any(x is not None and x.dtype == np.float16 for x in arrays))
        if is_real:
            arrays = [widened(x) if x is not None and x.dtype == np.float16 else x for x in arrays]
        try:
            if (result := self._in_numpy(arrays, is_real)) is not None:
                return [np.asarray(result)]
            operands = [
                Operand() if x is None or (load and x is load()) else Operand(x, constant and x.size > 0)
                for x, load, constant in zip(arrays, self.stored, self.constant, strict=True)
            ]
            return self.engine.call("step", self.index, operands, self.changes, is_real)
        except (ChildError, ValueError, IndexError) as error:
            raise StepError(one_line(error)) from error

    def _in_numpy(self, x: Sequence[Any], is_real: bool) -> Array | None:
        """For what LiteRT gives to the bit, and for weights that would be slow to send. Else None."""
        op, settings = self.node.op, self.settings()
        if op == "TRANSPOSE":
            return np.asarray(x[0].transpose(x[1]), order="C")
        if op == "RESHAPE":
            return x[0].reshape(x[1] if x[1:] and x[1] is not None and x[1].ndim == 1 else settings["new_shape"])
        if op == "DEQUANTIZE" and x[0].dtype.kind == "f":
            return widened(x[0])
        if any(one is not None and one.dtype != np.float32 for one in (x[1:] if op == "EMBEDDING_LOOKUP" else x[:1])):
            return None
        if op == "QUANTIZE" and is_real:
            return x[0]
        if op == "EMBEDDING_LOOKUP":
            return x[1][x[0]]
        if op == "GATHER" and not settings.get("batch_dims"):
            return x[0].take(x[1], settings.get("axis", 0))
        if (fused := settings.get("fused_activation_function", "NONE")) not in _RANGES:
            return None
        if op in ("ADD", "SUB", "MUL"):
            result = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply}[op](x[0], x[1])
        elif op == "FULLY_CONNECTED" and is_real and not settings.get("weights_format"):
            result = x[0].reshape(-1, x[1].shape[1]) @ x[1].T
            result += x[2] if x[2:] and x[2] is not None else 0
            result = result.reshape(*x[0].shape[:-1], -1) if settings.get("keep_num_dims") else result
        else:
            return None
        return result.clip(*bounds) if (bounds := _RANGES[fused]) else result
