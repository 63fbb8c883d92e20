"""ONNX's quantized operators as arithmetic on real numbers, and their weights as the numbers that they stand for."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.formats.onnx.reader import Attributes
from layerglass.formats.onnx.schema import pb
from layerglass.graph import ABSENT
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.onnx.kernels import NodeKernel
from layerglass.runtimes.onnx.quantization import grid_of
from layerglass.runtimes.onnx.sessions import NodeRunner
from layerglass.runtimes.trace import Grid, Kind, QuantizedWeight, RealForms, StepError

Inputs = Sequence[Any]
Form = Callable[[Inputs], Any]

# Each is its float operator on triples of integers, scale and zero point. Then come the attributes that it keeps.
_QLINEAR = {
    "QLinearMatMul": ("MatMul", 2, ()),
    "QLinearAdd": ("Add", 2, ()),
    "QLinearMul": ("Mul", 2, ()),
    "QLinearSigmoid": ("Sigmoid", 1, ()),
    "QLinearLeakyRelu": ("LeakyRelu", 1, ("alpha",)),
    "QLinearSoftmax": ("Softmax", 1, ("axis",)),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", 1, ()),
}
_WINDOW = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
_POOL = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")


def real_forms(flow: Dataflow, runner: NodeRunner) -> RealForms:
    """A step that gets no form here keeps its rounding, which is then simulated."""
    forms = RealForms()
    for step, node in enumerate(flow.steps):
        if not node.attributes.get("channels_last") and (form := _Step(flow, step, runner, forms).form()):
            forms.kernels[step] = functools.partial(_run, form)
    return forms


def _run(form: Form, inputs: Inputs) -> list[Array]:
    try:
        result = form([*inputs, None, None, None, None])  # Optional inputs may be left off the end.
    except (ValueError, IndexError) as error:
        raise StepError(str(error)) from error
    return result if isinstance(result, list) else [np.asarray(result, np.float32)]


class _Step:
    def __init__(self, flow: Dataflow, step: int, runner: NodeRunner, forms: RealForms) -> None:
        self._flow, self._step, self._runner, self._forms = flow, step, runner, forms
        self._node = flow.steps[step]

    def form(self) -> Form | None:
        op = self._node.op
        if op == "QuantizeLinear":
            return lambda inputs: widened(inputs[0])
        if op == "DequantizeLinear":
            return self._operand(0, 1, 2, self._node.attributes.get("axis", 1))
        if op == "DynamicQuantizeLinear":
            return self._dynamic_levels
        if op in ("MatMulInteger", "ConvInteger"):
            return self._integer_product()
        if op == "MatMulIntegerToFloat":
            left, right = self._operand(0, 2, 4), self._operand(1, 3, 5)
            return lambda inputs: _biased(left(inputs) @ right(inputs), inputs[6])
        if op == "DynamicQuantizeMatMul":
            right = self._operand(1, 2, 3)
            return lambda inputs: _biased(inputs[0] @ right(inputs), inputs[4])
        if op == "MatMulNBits" and self._constant(1) is not None:
            self._forms.weights[self._node.inputs[1]] = self._unpacked
            return lambda inputs: _biased(_times_transposed(widened(inputs[0]), inputs[1]), inputs[5])
        if op == "MatMulBnb4" and self._constant(1) is not None and self._node.attributes.get("transB", 1):
            self._forms.weights[self._node.inputs[1]] = self._decoded
            return lambda inputs: _times_transposed(widened(inputs[0]), inputs[1])
        return self._qlinear(op)

    def _qlinear(self, op: str) -> Form | None:
        if op == "QLinearConv":
            return self._float("Conv", _WINDOW, [self._operand(0, 1, 2), self._operand(3, 4, 5, 0), *self._bias(8)])
        if op == "QGemm":
            operands = [self._operand(0, 1, 2), self._operand(3, 4, 5, 0 if self._node.attributes.get("transB") else 1)]
            alpha = self._node.attributes.get("alpha", 1.0)
            return self._float("Gemm", ("alpha", "transA", "transB"), [*operands, *self._bias(6, alpha)])
        if op == "QLinearConcat":
            operands = [self._operand(at, at + 1, at + 2) for at in range(2, len(self._node.inputs), 3)]
            return self._float("Concat", ("axis",), operands)
        if op == "QLinearAveragePool":
            return self._float("AveragePool", _POOL, [self._operand(0, 1, 2)])
        if op in _QLINEAR:
            name, count, kept = _QLINEAR[op]
            return self._float(name, kept, [self._operand(at, at + 1, at + 2) for at in range(0, 3 * count, 3)])
        return None

    def _operand(self, at: int, scale: int, zero_point: int, axis: int = -1) -> Form:
        """The real numbers of an input, as this step reads them. Its maker may have used another scale."""
        flow, value = self._flow, self._node.inputs[at]
        block = self._node.attributes.get("block_size", 0)

        def grid(inputs: Inputs) -> Grid:
            return grid_of(flow.shapes[value], inputs[scale], inputs[zero_point], axis, block)

        given = flow.trace.grids.get(value) or self._forms.grids.get(value)
        if given is None and not flow.signal[self._node.inputs[scale]]:
            given = self._stored(value, grid({scale: self._constant(scale), zero_point: self._constant(zero_point)}))  # type: ignore[arg-type]

        def real(inputs: Inputs) -> Array:
            wanted = grid(inputs)
            if given is None:
                return np.asarray((inputs[at] - wanted.zero_point.astype(np.float64)) * wanted.scale, np.float32)
            if np.array_equal(given.scale, wanted.scale) and np.array_equal(given.zero_point, wanted.zero_point):
                return inputs[at]
            return (inputs[at] / given.scale + (given.zero_point - wanted.zero_point)) * wanted.scale

        return real

    def _stored(self, value: int, grid: Grid) -> Grid | None:
        """Declare a weight. One that rows are looked up in is declared together with the steps that carry the rows."""
        flow, carriers = self._flow, []
        while flow.signal[value]:
            step = flow.producer[value]
            if step == ABSENT or flow.trace.kinds[step] is not Kind.MOVE or grid.scale.size > 1:
                return None
            carriers.append(value)
            value = flow.steps[step].inputs[0]
        if "int" not in (flow.values[value].dtype or ""):
            return None
        self._forms.grids.update(dict.fromkeys([*carriers, value], grid))
        self._forms.weights[value] = lambda: QuantizedWeight(flow.tensor(value), grid)
        return grid

    def _bias(self, at: int, alpha: float = 1.0) -> list[Form]:
        """Its scale is the product of the other two."""
        if self._constant(at) is None:
            return []
        scale = np.asarray(alpha * self._constant(1) * self._constant(4), np.float32)
        self._stored(self._node.inputs[at], Grid(scale.reshape(-1), np.zeros((), np.float32)))
        return [lambda inputs: inputs[at]]

    def _dynamic_levels(self, inputs: Inputs) -> list[Array]:
        """In float64, since float32 would round away the digits below a zero point of 128."""
        _, scale, zero_point = self._flow.take(self._step, inputs[:1])
        return [inputs[0].astype(np.float64) / scale + zero_point, scale, zero_point]

    def _integer_product(self) -> Form | None:
        """The graph applies the weight's scale after the product, so the result stays in units of that scale."""
        flow, is_conv = self._flow, self._node.op == "ConvInteger"
        weight, scale = self._node.inputs[1], self._later_scale()
        if flow.signal[weight] or scale is None or self._node.inputs[0] in flow.trace.grids:
            return None
        if not self._stored(weight, grid_of(flow.shapes[weight], scale, self._constant(3), 0 if is_conv else -1)):
            return None

        def centred(inputs: Inputs) -> Array:
            return np.subtract(inputs[0], 0 if inputs[2] is None else inputs[2], dtype=np.float64).astype(np.float32)

        if is_conv:
            conv = self._float("Conv", _WINDOW, [centred, lambda inputs: inputs[1]])
            return lambda inputs: conv(inputs)[0] / scale.reshape(-1, *[1] * (inputs[0].ndim - 2))
        return lambda inputs: centred(inputs) @ inputs[1] / scale.reshape(-1)

    def _later_scale(self) -> Array | None:
        """The quantizer multiplies the input's scale by the weight's, and the product's result by both."""
        flow, value = self._flow, self._node.outputs[0]
        while len(flow.consumers[value]) == 1:
            node = flow.steps[flow.consumers[value][0]]
            if node.op == "Mul":
                (factor,) = (read for read in node.inputs if read != value)
                scales = flow.node_of(factor)
                stored = [read for read in (scales.inputs if scales else ()) if not flow.signal[read]]
                found = widened(flow.tensor(stored[0])) if len(stored) == 1 else None
                return found if found is not None and found.all() else None
            if node.op != "Cast":
                break
            value = node.outputs[0]
        return None

    def _unpacked(self) -> QuantizedWeight:
        """MatMulNBits keeps a row for each output, in blocks along the input, with the low bits of a byte first."""
        rows, length, size = (self._node.attributes[name] for name in ("N", "K", "block_size"))
        bits = self._node.attributes.get("bits", 4)

        def fields(packed: Array) -> Array:
            shifts = np.arange(0, 8, bits, dtype=np.uint8)
            return (packed.reshape(rows, -1, 1) >> shifts & (2**bits - 1)).reshape(rows, -1)

        groups, zero_points = self._constant(4), self._constant(3)
        groups = np.arange(length) // size if groups is None else groups[:length]
        if zero_points is None:
            zero_point = np.array(2.0 ** (bits - 1), np.float32)
        else:
            each = fields(zero_points) if zero_points.dtype == np.uint8 else zero_points.reshape(rows, -1)
            zero_point = each.astype(np.float32)[:, groups]
        scale = widened(self._constant(2)).reshape(rows, -1)[:, groups]
        return QuantizedWeight(fields(self._constant(1))[:, :length], Grid(scale, zero_point))

    def _decoded(self) -> QuantizedWeight:
        """MatMulBnb4 keeps codes, with the high bits of a byte first. The kernel is asked what each stands for."""
        rows, length, size = (self._node.attributes[name] for name in ("N", "K", "block_size"))
        kernel = NodeKernel(self._node, self._runner, ()).changed({"N": 1, "K": 16, "block_size": 16})
        every = np.arange(16, dtype=np.uint8)
        (codebook,) = kernel([np.eye(16, dtype=np.float32), every[::2] << 4 | every[1::2], np.ones(1, np.float32)])
        packed = self._constant(1).reshape(-1, 1)
        codes = np.hstack([packed >> 4, packed & 15]).reshape(-1)[: rows * length]
        scales = np.repeat(widened(self._constant(2)), size)[: codes.size]
        return QuantizedWeight.from_codes(codes.reshape(rows, -1), scales.reshape(rows, -1), codebook.reshape(-1))

    def _constant(self, at: int) -> Any:
        value = self._node.inputs[at] if at < len(self._node.inputs) else ABSENT
        return None if value == ABSENT or self._flow.signal[value] else self._flow.tensor(value)

    def _float(self, op: str, kept: Sequence[str], operands: Sequence[Form]) -> Form:
        original: Any = self._node.attributes
        proto = pb.NodeProto(op_type=op, input=[f"x{at}" for at in range(len(operands))], output=["y"])
        proto.attribute.extend(attribute for attribute in original.proto.attribute if attribute.name in kept)
        node = dataclasses.replace(self._node, op=op, domain="", attributes=Attributes(proto, self._runner.file))
        kernel = NodeKernel(node, self._runner, ())
        return lambda inputs: list(kernel([np.asarray(operand(inputs), np.float32, order="C") for operand in operands]))


def _times_transposed(x: Array, weight: Array) -> Array:
    return (x.reshape(-1, x.shape[-1]) @ weight.T).reshape(*x.shape[:-1], -1)


def _biased(product: Array, bias: Array | None) -> Array:
    return product if bias is None else product + widened(bias)
