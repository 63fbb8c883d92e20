"""NNCF's two forms of quantization as steps: weights that are unpacked, and FakeQuantize."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array, is_float, numpy_dtype, widened
from layerglass.graph import ABSENT, Graph, Node, Value
from layerglass.graph.operators import Op
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.grids import levels_on
from layerglass.runtimes.trace import UNIFORM_ERROR, Grid, QuantizedWeight, RealForms, StepError

_CODES = ("nf4", "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2")


class Packed(NamedTuple):
    """The layers Convert, Subtract and Multiply on stored integers, and perhaps a Reshape of their groups."""

    levels: int
    zero_point: int
    scale: int
    codebook: int
    """For levels that are looked up in a table."""
    last: Node
    nodes: list[Node]


def packed_weights(graph: Graph) -> list[Packed]:
    producers = graph.producers()
    readers: dict[int, list[Node]] = {}
    for node in graph.nodes:
        for value in node.inputs:
            readers.setdefault(value, []).append(node)

    def stored(value: int, passed: list[Node]) -> int:
        """The constant that a value is converted from, if any."""
        while (node := graph.nodes[producers[value]]).op == "Convert":
            passed.append(node)
            value = node.inputs[0]
        return value if node.op == "Const" else ABSENT

    found = []
    for node in (node for node in graph.nodes if node.op == "Multiply"):
        passed, zero_point, codebook = [node], ABSENT, ABSENT
        value, scale = node.inputs[0], stored(node.inputs[1], passed)
        while (maker := graph.nodes[producers[value]]).op in ("Convert", "Subtract", "Gather"):
            passed.append(maker)
            value = maker.inputs[maker.op == "Gather"]
            if maker.op != "Convert":
                other = stored(maker.inputs[maker.op == "Subtract"], passed)
                if other == ABSENT or (zero_point, codebook) != (ABSENT, ABSENT):
                    break
                zero_point, codebook = (other, ABSENT) if maker.op == "Subtract" else (ABSENT, other)
        levels = graph.values[value]
        is_low = levels.dtype in _CODES or (levels.dtype or "").rpartition("int")[2] in ("2", "3", "4", "6", "8", "16")
        if maker.op != "Const" or scale == ABSENT or not is_low or not is_float(graph.values[node.outputs[0]].dtype):
            continue
        if graph.values[node.outputs[0]].shape != levels.shape:
            continue
        later = readers.get(node.outputs[0], [])
        merges = len(later) == 1 and later[0].op == "Reshape" and node.outputs[0] not in graph.outputs.values()
        if merges and None not in (graph.values[later[0].outputs[0]].shape or [None]):
            passed.append(later[0])
            node = later[0]
        found.append(Packed(value, zero_point, scale, codebook, node, passed))
    return found


@dataclass(frozen=True, slots=True)
class Unpack:
    """A packed weight's layers as one kernel. It gives float32, as OpenVINO's kernels do not round in between."""

    groups: tuple[int, ...]
    """The shape that the scales and the zero points fit."""
    scale: Array
    zero_point: Array
    codebook: Array | None

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        levels = inputs[0].reshape(self.groups)
        real = levels.astype(np.float32) if self.codebook is None else self.codebook[levels]
        if self.zero_point.any():
            real -= self.zero_point
        real *= self.scale
        return [real.reshape(inputs[0].shape)]

    def weight(self, load: Callable[[], Array]) -> QuantizedWeight:
        levels = load()

        def spread(part: Array) -> Array:
            return part if levels.shape == self.groups else np.broadcast_to(part, self.groups).reshape(levels.shape)

        if self.codebook is not None:
            return QuantizedWeight.from_codes(levels, spread(self.scale), self.codebook)
        return QuantizedWeight(levels, Grid(spread(self.scale), spread(self.zero_point)))


@dataclass(frozen=True, slots=True)
class Quantize:
    """The first half of a FakeQuantize. Its integers show the rounding, and where the range cuts values off."""

    grid: Grid
    dtype: str
    highest: int

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        try:
            held = numpy_dtype("uint16" if self.highest > 255 else "uint8")
            return [
                levels_on(self.grid, widened(inputs[0]), held, self.highest).astype(numpy_dtype(self.dtype), copy=False)
            ]
        except ValueError as error:
            raise StepError(str(error)) from error


@dataclass(frozen=True, slots=True)
class Dequantize:
    """The second half. Its range may be another than the first half's."""

    given: Grid
    grid: Grid
    dtype: str

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        return [self.grid.real(inputs[0]).astype(np.float32 if exact else numpy_dtype(self.dtype), copy=False)]

    def on_real_numbers(self, inputs: Sequence[Any]) -> Sequence[Any]:
        given, grid = self.given, self.grid
        if np.array_equal(given.scale, grid.scale) and np.array_equal(given.zero_point, grid.zero_point):
            return inputs[:1]
        return [(inputs[0] / given.scale + (given.zero_point - grid.zero_point)) * grid.scale]


def halves(node: Node, ranges: Sequence[Array], dtype: str) -> tuple[Quantize, Dequantize] | None:
    """None unless the levels fill an integer type, apart from the one that a symmetric range leaves out."""
    highest = node.attributes["levels"] - 1
    low, high, new_low, new_high = (widened(part).astype(np.float32) for part in ranges)
    bits = next((bits for bits in (4, 8, 16) if 2**bits - highest in (1, 2)), None)
    if bits is None or (high == low).any() or (new_high == new_low).any():
        return None

    def grid(low: Array, high: Array) -> Grid:
        scale = (high - low) / np.float32(highest)
        return Grid(np.asarray(scale), np.asarray(-low / scale))

    return Quantize(grid(low, high), f"uint{bits}", highest), Dequantize(
        grid(low, high), grid(new_low, new_high), dtype
    )


def real_forms(flow: Dataflow) -> RealForms:
    forms = RealForms()
    for step, (node, kernel) in enumerate(zip(flow.steps, flow.trace.kernels, strict=True)):
        if isinstance(kernel, Unpack):
            forms.weights[node.inputs[0]] = functools.partial(kernel.weight, flow.values[node.inputs[0]].load)  # type: ignore[arg-type]
        if isinstance(kernel, Dequantize):
            forms.kernels[step] = kernel.on_real_numbers
        elif isinstance(kernel, Unpack | Quantize) or node.op == "FakeConvert":
            forms.kernels[step] = _first
        elif flow.canonical[step] is Op.ADD:
            forms.corrected |= _corrected_bias(flow, step)
    return forms


def _corrected_bias(flow: Dataflow, step: int) -> dict[int, tuple[int, Array]]:
    """NNCF runs each quantized layer on the mean of each input channel, and takes its error off the bias.

    That error has three terms: the mean's own rounding times the weights, the weights' rounding times the mean, and
    what a convolution's strides and borders see of the input that its mean does not show.
    """
    result, added = sorted(flow.steps[step].inputs, key=lambda value: not flow.signal[value])
    product, bias = flow.producer[flow.source[result]], flow.source[added]
    if product == ABSENT or not flow.is_layer(product) or not (flow.values[bias].constant and flow.real[bias]):
        return {}
    node = flow.steps[product]
    grid, rounding = flow.trace.grids.get(flow.levels_behind(node.inputs[0])), _unpacker(flow, node.inputs[1])
    if grid is None or rounding is None:
        return {}
    weight, channels = widened(flow.tensor(node.inputs[1])), flow.sizes[bias]
    if flow.canonical[product] is Op.MATMUL and not node.attributes.get("transpose_b"):
        weight = weight.swapaxes(-1, -2)
    elif flow.canonical[product] is Op.CONV_TRANSPOSE:
        weight = weight.swapaxes(*((1, 2) if node.op.startswith("Group") else (0, 1)))
    window = math.prod(weight.shape[2 + node.op.startswith("Group") :]) if "Convolution" in node.op else 1
    if weight.size % (channels * window):
        return {}
    weight, spacing = weight.reshape(channels, -1, window), np.abs(grid.scale).reshape(-1)
    spacing = spacing if spacing.size == channels and weight.shape[1] == 1 else spacing.max()
    scales = np.abs(rounding.scale).reshape(-1)
    data = widened(flow.tensor(node.inputs[0]))
    from_data = np.square(spacing) * np.square(weight.sum(2)).sum(1)
    # In a depthwise layer each output reads one channel, which may be far larger than the others.
    energy = np.square(data).mean((0, *range(2, data.ndim))) if spacing.ndim else np.square(data).mean()
    from_weights = np.square(scales if scales.size == channels else scales.max()) * weight[0].size * energy
    variance = UNIFORM_ERROR**2 * (from_data + from_weights)
    if window > 1 or max(node.attributes.get("strides", [1])) > 1:
        axes = (0, *range(2, data.ndim))
        evened = np.ascontiguousarray(np.broadcast_to(data.mean(axes, keepdims=True), data.shape))
        (steady,) = flow.take(product, [evened.astype(flow.tensor(node.inputs[0]).dtype), flow.tensor(node.inputs[1])])
        unseen = np.square(widened(steady).mean(axes) - widened(flow.tensor(node.outputs[0])).mean(axes))
        variance = variance + np.maximum(unseen, unseen.mean())  # On other data, it differs in each channel.
    deviation = np.asarray(np.sqrt(variance), np.float32)
    return {bias: (flow.source[node.inputs[1]], deviation.reshape(flow.shapes[bias]))}


def _unpacker(flow: Dataflow, weight: int) -> Unpack | None:
    kernels = (flow.trace.kernels[step] for step in flow.cone([weight], (), static=True) if not flow.signal[weight])
    return next((kernel for kernel in kernels if isinstance(kernel, Unpack)), None)


def label_of(value: Value) -> str:
    return (value.dtype or "int8").lstrip("u").partition("_")[0]


def _first(inputs: Sequence[Array]) -> Sequence[Array]:
    return [widened(inputs[0])]
