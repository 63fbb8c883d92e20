"""What LiteRT's quantized operators round, and their weights as the numbers that they stand for."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from layerglass.base.arrays import Array, is_float
from layerglass.graph import ABSENT, Value
from layerglass.graph.operators import Op
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.grids import result_range, weight_error
from layerglass.runtimes.litert.kernels import OperatorKernel
from layerglass.runtimes.trace import Grid, Kind, Quantization, QuantizedWeight, RealForms, Trace

_PRODUCTS = (Op.LINEAR, Op.MATMUL, Op.CONV, Op.CONV_TRANSPOSE, Op.RECURRENT)


def is_quantized(value: Value) -> bool:
    """Converters also leave a scale on some floats, and a scale of 0 on some indices."""
    steps = value.quantization
    if not steps or "int" not in (value.dtype or ""):
        return False
    return "block_size" in steps or bool(np.any(steps["scale"]))


def grid_of(value: Value, values: Sequence[Value]) -> Grid:
    """`values` are the file's, since the scales of blocks are tensors of their own."""
    steps = value.quantization or {}
    if size := steps.get("block_size"):

        def spread(index: int) -> Array:
            load = values[index].load if index >= 0 else None
            rows = (value.shape or ())[:-1]
            return load().astype(np.float32).reshape(*rows, -1).repeat(size, -1) if load else np.zeros((), np.float32)

        return Grid(spread(steps["scale_tensor"]), spread(steps["zero_point_tensor"]))
    rank = len(value.shape or ())
    # Old converters give a bias the axis of its weight.
    shape = [-1 if axis == min(steps["axis"], rank - 1) else 1 for axis in range(rank)] if "axis" in steps else []
    return Grid(*(np.array(steps[part], np.float32).reshape(shape) for part in ("scale", "zero_point")))


def declare(trace: Trace, step: int, kernels: str) -> None:
    """Declares the step's rounding. One that only moves levels about has none."""
    node, values = trace.graph.nodes[step], trace.graph.values
    reads, made = ([values[at] for at in ends if at != ABSENT] for ends in (node.inputs, node.outputs))
    if not (quantized := [value for value in (*reads, *made) if is_quantized(value)]):
        return
    converts = trace.canonical[step] in (Op.QUANTIZE, Op.DEQUANTIZE)
    if trace.kinds[step] is Kind.MOVE and not converts and all(map(is_quantized, made)):
        if any(value.quantization != quantized[0].quantization for value in quantized):
            trace.kinds[step] = Kind.ARITHMETIC  # It has to be checked, since it may copy levels that it should scale.
        elif trace.canonical[step] not in (Op.PAD, Op.GATHER) and "SPACE_TO_BATCH" not in node.op:
            return
    if trace.kinds[step] is Kind.SHAPE and not is_quantized(made[0]):
        return
    weights = {
        (levels := value.load()).size: weight_error(levels, np.asarray((value.quantization or {}).get("zero_point", 0)))
        for value in reads
        if value.load and is_quantized(value)
    }
    spacing = 0.0
    if grid := trace.grids.get(node.inputs[0]):
        spacing = float(grid.scale.max())
    elif is_float(reads[0].dtype) and trace.canonical[step] in _PRODUCTS and node.inputs[0] in trace.store:
        spacing = _dynamic_spacing(trace.store.get(node.inputs[0]), kernels == "xnnpack")
    result = None
    if grid := trace.grids.get(node.outputs[0]):
        ends = np.iinfo(made[0].dtype or "int8")
        result = result_range(grid, ends.min, ends.max)
    trace.quantization[step] = Quantization(
        min((_label(value) for value in quantized), key=lambda label: int(label[3:])),
        weights,
        spacing,
        result,
    )


def _dynamic_spacing(activations: Array, has_zero_point: bool) -> float:
    """The largest that any row gets. LiteRT's own kernels may take a range that is symmetric, and so coarser."""
    low, high = float(activations.min(initial=0)), float(activations.max(initial=0))
    return (high - low) / 255 if has_zero_point else max(high, -low) / 127


def _label(value: Value) -> str:
    return f"int{(value.quantization or {}).get('bits') or (value.dtype or 'int8').rpartition('t')[2]}"


def real_forms(flow: Dataflow, stored: Sequence[Value]) -> RealForms:
    forms = RealForms()
    for index, value in enumerate(flow.values):
        if value.load and is_quantized(value):
            forms.weights[index] = functools.partial(_weight, value, stored)
            if "block_size" not in (value.quantization or {}):
                forms.grids[index] = grid_of(value, stored)
    for step, kernel in enumerate(flow.trace.kernels):
        sources = (flow.values[flow.source[read]].dtype for read in flow.reads[step])
        has_narrow_weights = flow.canonical[step] is Op.LINEAR and "float16" in sources
        if step in flow.trace.quantization or has_narrow_weights:
            forms.kernels[step] = kernel.on_real_numbers() if isinstance(kernel, OperatorKernel) else _first
    return forms


def _weight(value: Value, stored: Sequence[Value]) -> QuantizedWeight:
    assert value.load
    return QuantizedWeight(value.load(), grid_of(value, stored))


def _first(inputs: Sequence[Array]) -> Sequence[Array]:
    return inputs[:1]
