"""What ONNX's quantized operators round, and by how much."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array
from layerglass.graph import Node
from layerglass.runtimes.trace import UNIFORM_ERROR, Grid, Kind, Quantization, Trace

_SAMPLED_WEIGHTS = 1 << 18

# Integer operators: the positions of the weight, its scale and its zero point.
_WEIGHTS: dict[str, list[tuple[int, int | None, int]]] = {
    "MatMulInteger": [(1, None, 3)],
    "ConvInteger": [(1, None, 3)],
    "MatMulIntegerToFloat": [(1, 3, 5)],
    "DynamicQuantizeMatMul": [(1, 2, 3)],
    "DynamicQuantizeLSTM": [(1, 8, 9), (2, 10, 11)],
    "QAttention": [(1, 4, 7)],
    "QEmbedLayerNormalization": [(2, 8, 13), (3, 9, 14), (4, 10, 15)],
    "QGemm": [(3, 4, 5)],
    "QLinearConv": [(3, 4, 5)],
    "QLinearMatMul": [(3, 4, 5)],
    "QLinearAdd": [(0, 1, 2), (3, 4, 5)],
    "QLinearMul": [(0, 1, 2), (3, 4, 5)],
}
# The position of the result's scale, which its zero point follows.
_OUTPUT_SCALE = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    "QGemm": 7,
    "QLinearWhere": 7,
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearReduceMean"), 3),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), 3),
}
_QUANTIZE_INSIDE = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_BLOCKED = ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized")
_KEEP_GRID = ("MaxPool", "NhwcMaxPool", "Resize", "Relu", "Clip")
QUANTIZED_OPS = frozenset((*_WEIGHTS, *_OUTPUT_SCALE, *_QUANTIZE_INSIDE, *_BLOCKED, "DequantizeLinear"))


def note_quantization(trace: Trace, step: int, inputs: Sequence[Any], tables: dict[int, Array]) -> None:
    """`tables` maps each value that holds stored integers, whole or in part, to those integers."""
    node = trace.graph.nodes[step]
    if node.op not in QUANTIZED_OPS:
        grid = trace.grids.get(node.inputs[0]) if node.inputs else None
        if grid and grid.scale.size == 1 and (trace.kinds[step] is Kind.MOVE or node.op in _KEEP_GRID):
            values = trace.graph.values
            same = [made for made in node.outputs if values[made].dtype == values[node.inputs[0]].dtype]
            trace.grids.update(dict.fromkeys(same, grid))
        return
    at = dict(enumerate(inputs))
    position = _OUTPUT_SCALE.get(node.op)
    if position is not None and at.get(position) is not None:
        trace.grids[node.outputs[0]] = _grid(node, inputs[0], inputs[position], at.get(position + 1))
    if node.op in _BLOCKED:
        trace.quantization[step] = _blocked(node, inputs)
        return
    weights = {}
    for weight, scale, zero_point in [(0, 1, 2)] if node.op == "DequantizeLinear" else _WEIGHTS.get(node.op, []):
        if weight < len(node.inputs) and node.inputs[weight] in tables:
            table = tables[node.inputs[weight]]
            weights[table.size] = _weight_error(node, table, at.get(-1 if scale is None else scale), at.get(zero_point))
    dtypes = (
        trace.graph.values[value].dtype or ""
        for value in (*node.outputs, *node.inputs[2:3], *node.inputs)
        if value >= 0
    )
    narrow = next((name for name in dtypes if re.fullmatch(r"u?int\d+|float[48]_.*", name)), "int8")
    label = "int8" if narrow.endswith(("32", "64")) else narrow.lstrip("u").partition("_")[0]
    if node.op == "QuantizeLinear":
        trace.quantization[step] = Quantization(label)
    elif weights or node.op != "DequantizeLinear":
        spacing = _input_step(trace, node, inputs[0])
        trace.quantization[step] = Quantization(label, weights, spacing, _result_range(trace, node))


def _grid(node: Node, tensor: Array, scale: Array, zero_point: Array | None) -> Grid:
    return grid_of(
        tensor.shape, scale, zero_point, node.attributes.get("axis", 1), node.attributes.get("block_size", 0)
    )


def grid_of(shape: tuple[int, ...], scale: Array, zero_point: Array | None, axis: int, block: int = 0) -> Grid:
    def spread(part: Array) -> Array:
        part = part.astype(np.float32)
        if part.size == 1:
            return part.reshape(())
        if block:
            return np.repeat(part, block, axis).take(range(shape[axis]), axis)
        return part.reshape([-1 if index == axis % len(shape) else 1 for index in range(len(shape))])

    return Grid(spread(scale), spread(np.zeros(()) if zero_point is None else zero_point))


def _input_step(trace: Trace, node: Node, activation: Array) -> float:
    if node.op in _QUANTIZE_INSIDE:
        return (float(activation.max(initial=0)) - float(activation.min(initial=0))) / 255
    grid = trace.grids.get(node.inputs[0])
    return float(grid.scale.max()) if grid else 0.0


def _result_range(trace: Trace, node: Node) -> tuple[float, float, float] | None:
    grid = trace.grids.get(node.outputs[0])
    if grid is None:
        return None
    limits = np.iinfo(trace.graph.values[node.outputs[0]].dtype or "int8")
    low, high = (grid.real(np.array(limit)) for limit in (limits.min, limits.max))
    return float(grid.scale.max()), float(low.min()), float(high.max())


def _weight_error(node: Node, integers: Array, scale: Array | None, zero_point: Array | None) -> float:
    """Taken from the integers, so that a wrong scale cannot excuse itself."""
    if node.op == "DequantizeLinear" and scale is not None and scale.size > 1:
        grid = _grid(node, integers, scale, zero_point)
        size = _rms(grid.real(integers)) / _rms(grid.scale)
    elif zero_point is not None and integers.ndim == 2 and zero_point.shape == integers.shape[1:]:
        size = _rms(integers.astype(np.float32) - zero_point)
    else:
        sample = integers.reshape(-1)[:: integers.size // _SAMPLED_WEIGHTS | 1].astype(np.float32)
        size = _rms(sample - (0 if zero_point is None else zero_point.astype(np.float32).mean()))
    return min(UNIFORM_ERROR / size, 1.0) if size else 0.0


def _blocked(node: Node, inputs: Sequence[Any]) -> Quantization:
    """Each block has its own scale, which spreads its values over the levels: about a fifth of them to each side."""
    bits = node.attributes.get("bits", 4)
    error = UNIFORM_ERROR / (0.19 * 2**bits)
    if node.op == "GatherBlockQuantized":
        return Quantization(f"{bits}-bit", {inputs[0].size: error})
    int8_activations = node.attributes.get("accuracy_level", 0) == 4
    step = float(np.abs(inputs[0]).max(initial=0)) / 127 if int8_activations else 0.0
    return Quantization(f"{bits}-bit", {node.attributes["K"] * node.attributes["N"]: error}, step)


def _rms(array: Array) -> float:
    return math.sqrt(np.mean(np.square(array, dtype=np.float64))) if array.size else 0.0
