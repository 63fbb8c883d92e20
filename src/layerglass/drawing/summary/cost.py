"""The multiply-adds of convolutions, matrix products, attention and recurrent layers, in each format's layout."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from layerglass.graph import ABSENT, Graph, Node, Shape
from layerglass.graph.core import elements

Sizes = tuple[int, ...]

_RESHAPES = re.compile(r"reshape|flatten|view", re.IGNORECASE)
_SELECTS = re.compile(r"non_?zero|non_?max|nms|where|unique|compress|masked_select|range", re.IGNORECASE)
_RESIZES = re.compile(r"cat|tile|slice|split|pad|gather|index", re.IGNORECASE)


class _Unknown(Exception):
    pass


@dataclass(frozen=True, slots=True)
class _Call:
    node: Node
    sizes: Callable[[int], Sizes]

    def input(self, position: int) -> Sizes:
        return self.sizes(self.node.inputs[position])

    def output(self) -> Sizes:
        return self.sizes(self.node.outputs[0])

    def setting(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)


_Rule = Callable[[_Call], int]


def multiply_adds(graph: Graph) -> dict[int, int | None]:
    """For each node that multiplies and adds, how often, with a dynamic batch as 1. None where shapes are unknown."""
    rules = {op: rule for op in {node.op for node in graph.nodes} if (rule := _RULES.get(op.replace("qnn.", "nn.")))}
    if not rules:
        return {}
    batches = _batch_sizes(graph)

    def sizes(index: int) -> Sizes:
        shape = None if index == ABSENT else graph.values[index].shape
        if shape is not None and index in batches:
            shape = tuple(size if isinstance(size, int) else batches[index] for size in shape)
        if elements(shape) is None:
            raise _Unknown
        return shape  # type: ignore[return-value]

    counts: dict[int, int | None] = {}
    for index, node in enumerate(graph.nodes):
        if node.op in rules and not node.structural:
            try:
                counts[index] = rules[node.op](_Call(node, sizes))
            except (_Unknown, LookupError, ArithmeticError, TypeError, ValueError):  # Shapes that do not fit the op.
                counts[index] = None
    return counts


def _batch_sizes(graph: Graph) -> dict[int, int]:
    """For each value whose one unknown axis follows from the batch: that axis's size for a batch of 1."""
    shapes = {index: graph.values[index].shape or () for index in graph.inputs.values()}
    if any(elements(shape[1:]) is None for shape in shapes.values()):  # Any unknown axis could be that other one.
        return {}
    found = {index: 1 for index, shape in shapes.items() if _known_part(shape)}
    names = {shapes[index][0] for index in found} - {None}
    for node in graph.nodes if found else ():
        source = next((index for index in node.inputs if index in found), None)
        for index in node.outputs:
            shape = None if index == ABSENT else graph.values[index].shape
            if shape is None or not (known := _known_part(shape)):
                continue
            if names.intersection(shape):
                found[index] = 1
            elif source is not None and not _SELECTS.search(node.op):
                before = _known_part(graph.values[source].shape or ())
                if _RESHAPES.search(node.op):
                    found[index] = found[source] * before // known
                elif before != known or not _RESIZES.search(node.op):  # Or else it is the unknown axis that changed.
                    found[index] = found[source]
    return found


def _known_part(shape: Shape) -> int:
    """The product of the other axes if exactly one is unknown, and otherwise 0."""
    known = tuple(size for size in shape if isinstance(size, int))
    return elements(known) or 0 if len(known) == len(shape) - 1 else 0


def _convolution(*channel_axes: int, weight: int = 1) -> _Rule:
    """Each output element takes one filter. `channel_axes` are the weight's axes that tell the filters apart."""

    def count(call: _Call) -> int:
        kernel = call.input(weight)
        return math.prod(call.output()) * math.prod(kernel) // math.prod(kernel[axis] for axis in channel_axes)

    return count


def _transposed(channel_axis: int, *, data: int = 0) -> _Rule:
    """Here it is each input element that takes one filter."""
    return lambda call: math.prod(call.input(data)) * math.prod(call.input(1)) // call.input(1)[channel_axis]


def _torch_convolution(call: _Call) -> int:
    return (_transposed(0) if call.setting("transposed") else _convolution(0))(call)


def _conv2d(call: _Call) -> int:
    """TensorFlow and MindSpore share this name, and not the layout of its weight."""
    return _convolution(0 if call.node.domain == "mindspore" else -1)(call)


def _dot_general(call: _Call) -> int:
    return math.prod(call.output()) * math.prod(call.input(0)[axis] for axis in call.setting("contracted_axes"))


def _relay_convolution(data_of: Callable[[_Call], Sizes], layout: str) -> _Rule:
    """Depthwise kernels are laid out in several ways, so the channels are taken from the data."""

    def count(call: _Call) -> int:
        data = data_of(call)
        axes = re.findall("[A-Za-z]", call.setting(layout) or call.setting("data_layout") or "NC" + "X" * len(data))
        positions = math.prod(size for size, axis in zip(data, axes, strict=False) if axis not in "Cc")
        return positions * math.prod(call.input(1))

    return count


def _dense(weight: int) -> _Rule:
    """The weight is a matrix, whichever way round."""
    return lambda call: math.prod(call.output()[:-1]) * math.prod(call.input(weight))


def _product(left: int = 0) -> _Rule:
    def count(call: _Call) -> int:
        transposed = any(call.setting(name) for name in ("transA", "adj_x", "transpose_a"))
        return math.prod(call.output()) * call.input(left)[-2 if transposed else -1]

    return count


def _einsum(call: _Call) -> int:
    terms = str(call.setting("equation")).replace(" ", "").partition("->")[0].split(",")
    if len(terms) != 2:
        return 0 if len(terms) == 1 else _not_worked_out(call)
    sizes: dict[str | int, int] = {}
    for position, term in enumerate(terms):
        shape = call.input(position)
        before, _, after = term.partition("...")
        broadcast = range(len(before) + len(after) - len(shape), 0)
        labels: list[str | int] = [*before, *broadcast, *after]
        for label, size in zip(labels, shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    return math.prod(sizes.values())


def _attention(call: _Call) -> int:
    if call.node.domain == "com.microsoft":  # An operator of the same name that takes weights, not keys.
        raise _Unknown
    return (math.prod(call.input(0)) + math.prod(call.output())) * call.input(1)[-2]


def _recurrent(call: _Call) -> int:
    """Every step takes each weight matrix once. Only ONNX's layers are laid out so."""
    if "hidden_size" not in call.node.attributes:
        raise _Unknown
    return math.prod(call.input(0)[:2]) * (math.prod(call.input(1)) + math.prod(call.input(2)))


def _not_worked_out(call: _Call) -> int:
    raise _Unknown


_FAMILIES: Mapping[str, _Rule] = {
    "Conv ConvInteger FusedConv NhwcConv Convolution ConvolutionDepthwise DepthwiseConvolution": _convolution(0),
    "CONV_2D conv1d conv2d conv3d": _convolution(0),
    "GroupConvolution": _convolution(0, 1),
    "ConvolutionBackpropData": _transposed(0),
    "GroupConvolutionBackpropData": lambda call: math.prod((*call.input(0), *call.input(1)[2:])),
    "QLinearConv": _convolution(0, weight=3),
    "Conv2D Conv3D": _conv2d,
    "Conv1DExt Conv2DExt Conv3DExt Conv2DPadding": _convolution(0),
    "conv_general_dilated": lambda call: _convolution(call.setting("filter_axis"))(call),
    "dot_general": _dot_general,
    "_FusedConv2D DEPTHWISE_CONV_2D CONV_3D": _convolution(-1),
    "DepthwiseConv2dNative": _convolution(-2, -1),
    "convolution _convolution": _torch_convolution,
    "nn.conv1d nn.conv2d nn.conv3d nn.contrib_conv2d_NCHWc": _relay_convolution(_Call.output, "out_layout"),
    "nn.conv1d_transpose nn.conv2d_transpose nn.conv3d_transpose": _relay_convolution(
        lambda c: c.input(0), "data_layout"
    ),
    "ConvTranspose Deconvolution conv_transpose1d conv_transpose2d conv_transpose3d": _transposed(0),
    "Conv2DBackpropInput Conv3DBackpropInputV2 TRANSPOSE_CONV CONV_3D_TRANSPOSE": _transposed(-1, data=2),
    "Dense Gemm FusedGemm InnerProduct FULLY_CONNECTED nn.dense nn.contrib_dense_pack linear": _dense(1),
    "MatMul MatMulInteger QLinearMatMul FusedMatMul MatMulNBits DynamicQuantizeMatMul MatMulIntegerToFloat": _product(),
    "_FusedMatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 BATCH_MATMUL nn.matmul nn.batch_matmul": _product(),
    "matmul mm bmm mv dot MatMulExt BatchMatMulExt": _product(),
    "addmm baddbmm addmv": _product(1),
    "Einsum einsum": _einsum,
    "Attention scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention ScaledDotProductAttention": _attention,
    "LSTM GRU RNN": _recurrent,
    "lstm gru rnn_tanh rnn_relu mkldnn_rnn_layer _cudnn_rnn bilinear tensordot": _not_worked_out,
    "_native_multi_head_attention _transformer_encoder_layer_fwd": _not_worked_out,
    "MultiHeadAttention GroupQueryAttention QAttention DynamicQuantizeLSTM": _not_worked_out,
    "LSTMSequence GRUSequence RNNSequence LSTMCell GRUCell RNNCell": _not_worked_out,
    "UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM BlockLSTM BlockLSTMV2 CudnnRNN SVDF": _not_worked_out,
}
_RULES = {op: rule for ops, rule in _FAMILIES.items() for op in ops.split()}
