"""Infers the shapes that a TensorFlow graph does not record, for its common operators."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.formats import shape_rules as rules
from layerglass.formats.assembly import all_graphs
from layerglass.graph import ABSENT, CONTROL, Graph, Node, Shape, Value
from layerglass.graph.core import elements
from layerglass.graph.literals import ListingLoader

_MOST_FOLLOWED = 64
"""Elements of a tensor of integers that may hold sizes."""


def infer_shapes(model: Graph) -> None:
    calls = Counter(id(body) for graph in all_graphs(model) for node in graph.nodes for body in node.subgraphs.values())
    done: set[int] = set()

    def infer(graph: Graph) -> None:
        done.add(id(graph))
        contents: dict[int, Any] = {}
        for node in graph.nodes:
            call = _Call(graph, node, contents)
            results = [None if index == ABSENT else graph.values[index] for index in node.outputs]
            shapes: Sequence[Shape | None] = ()
            if node.op.endswith("PartitionedCall") and (body := node.subgraphs.get("f")) is not None:
                if calls[id(body)] == 1:  # A function with several callers may serve several shapes.
                    _fill([body.values[index] for index in body.inputs.values()], call.shapes)
                if id(body) not in done:
                    infer(body)
                shapes = [None if index == ABSENT else body.values[index].shape for index in body.outputs.values()]
            elif rule := _RULES.get(node.op):
                with contextlib.suppress(*rules.MISFITS, LayerglassError):
                    shapes = found if isinstance(found := rule(call), list) else [found]
            _fill(results, shapes)
            if node.outputs and (follow := _CONTENTS.get(node.op)):
                with contextlib.suppress(*rules.MISFITS, LayerglassError):
                    contents[node.outputs[0]] = follow(call)

    for graph in all_graphs(model):
        if id(graph) not in done:
            infer(graph)


def _fill(values: Sequence[Value | None], shapes: Sequence[Shape | None]) -> None:
    for value, shape in zip(values, shapes, strict=False):
        if value and value.dtype != CONTROL:
            value.shape = rules.refined(value.shape, shape)


class _Call:
    """What is unknown is None, on which a rule fails as it does on shapes that do not fit."""

    def __init__(self, graph: Graph, node: Node, contents: dict[int, Any]) -> None:
        self._graph, self._contents = graph, contents
        self._inputs = [index for index in node.inputs if graph.values[index].dtype != CONTROL]
        self.shapes: list[Any] = [graph.values[index].shape for index in self._inputs]
        self.setting: Callable[..., Any] = node.attributes.get

    def numbers(self, position: int) -> Any:
        """An input's integers, as far as they are constants or the sizes of other tensors."""
        value = self._graph.values[index := self._inputs[position]]
        if index in self._contents:
            return self._contents[index]
        count = elements(value.shape)
        if count is None or count > _MOST_FOLLOWED or value.dtype not in ("int32", "int64"):
            raise ValueError("it holds no sizes")
        if isinstance(value.load, ListingLoader):
            return value.load().tolist() if (listed := value.load.listed()) is None else listed
        return [None] * count if value.shape else None

    def axes(self, position: int) -> list[int]:
        return found if isinstance(found := self.numbers(position), list) else [found]

    @property
    def channel_axis(self) -> int:
        return 1 if str(self.setting("data_format")).startswith("NC") else len(self.shapes[0]) - 1


def _windowed(call: _Call, kernel: Sequence[rules.Size], channels: rules.Size) -> Shape:
    data = call.shapes[0]
    spatial = [axis for axis in range(1, len(data)) if axis != call.channel_axis]
    strides, dilations = call.setting("strides"), call.setting("dilations") or (1,) * len(data)
    widths = call.setting("explicit_paddings") or (0,) * 2 * len(data)
    sizes = list(rules.resized(data, call.channel_axis, channels))
    for axis, extent in zip(spatial, kernel, strict=True):
        padding = widths[2 * axis] + widths[2 * axis + 1]
        is_same = call.setting("padding") == "SAME"
        sizes[axis] = rules.windows(data[axis], 1 if is_same else extent, strides[axis], dilations[axis], padding)
    return tuple(sizes)


def _convolution(call: _Call) -> Shape:
    call.shapes[0] = call.shapes[0] or (None,) * len(call.shapes[1])
    return _windowed(call, call.shapes[1][:-2], call.shapes[1][-1])


def _pooling(call: _Call) -> Shape:
    kernel = [size for axis, size in enumerate(call.setting("ksize")) if axis not in (0, call.channel_axis)]
    return _windowed(call, kernel, call.shapes[0][call.channel_axis])


def _rearranged(call: _Call, to_space: bool) -> Shape:
    block, (batch, *sizes) = call.setting("block_size"), call.shapes[0]
    changes = (rules.scaled, rules.divided) if to_space else (rules.divided, rules.scaled)
    is_channels = [axis == call.channel_axis for axis in range(1, 4)]
    return (batch, *(changes[own](size, block ** (1 + own)) for size, own in zip(sizes, is_channels, strict=True)))


def _slices(call: _Call) -> list[slice | int | None]:
    """As Python would write the index of a StridedSlice. None adds an axis."""
    begin, end, strides = (call.numbers(position) for position in (1, 2, 3))

    def has(mask: str, axis: int) -> bool:
        return bool(call.setting(f"{mask}_mask", 0) >> axis & 1)

    covered = sum(not has("new_axis", axis) and not has("ellipsis", axis) for axis in range(len(begin)))
    parts: list[slice | int | None] = []
    for axis, (first, last, stride) in enumerate(zip(begin, end, strides, strict=True)):
        if has("ellipsis", axis):
            parts += [slice(None)] * (len(call.shapes[0]) - covered)
        elif has("new_axis", axis):
            parts.append(None)
        elif has("shrink_axis", axis):
            parts.append(int(first))
        else:
            start, stop = (None if has(mask, axis) else int(at) for mask, at in (("begin", first), ("end", last)))
            parts.append(slice(start, stop, int(stride)))
    return parts


def _strided_slice(call: _Call) -> Shape:
    rest, sizes = list(call.shapes[0]), list[rules.Size]()
    for part in _slices(call):
        size = 1 if part is None else rest.pop(0)
        if not isinstance(part, int):
            sizes.append(rules.sliced(size, part or slice(None)))
    return (*sizes, *rest)


def _slice(call: _Call) -> Shape:
    rows = zip(call.shapes[0], call.numbers(1), call.numbers(2), strict=True)
    return tuple(rules.scaled(size, plus=-first) if count == -1 else count for size, first, count in rows)


def _split(call: _Call) -> list[Shape]:
    axis, parts, data = call.numbers(0), call.setting("num_split"), call.shapes[1]
    return [rules.resized(data, axis, rules.divided(data[axis], parts))] * min(parts, _MOST_FOLLOWED**2)


def _gather(call: _Call) -> Shape:
    shared = call.setting("batch_dims", 0)
    return rules.resized(call.shapes[0], call.numbers(2) if call.shapes[2:] else shared, *call.shapes[1][shared:])


def _picked(call: _Call) -> Any:
    [part] = _slices(call)
    return call.numbers(0)[part]


def _joined_numbers(call: _Call) -> list[rules.Size]:
    numbers = [number for position in range(len(call.shapes) - 1) for number in call.numbers(position)]
    if len(numbers) > _MOST_FOLLOWED:
        raise ValueError("these are no sizes")
    return numbers


_CONTENTS: dict[str, Callable[[_Call], Any]] = {
    **dict.fromkeys(("Identity", "Cast", "StopGradient", "Enter"), lambda call: call.numbers(0)),
    "Shape": lambda call: list(call.shapes[0]),
    "StridedSlice": _picked,
    "Pack": lambda call: [call.numbers(position) for position in range(len(call.shapes))],
    "ExpandDims": lambda call: [call.numbers(0)],
    "ConcatV2": _joined_numbers,
}

_FAMILIES: dict[str, Callable[[_Call], Any]] = {
    """Identity Cast StopGradient Enter ReadVariableOp PlaceholderWithDefault CheckNumerics ZerosLike OnesLike BiasAdd
    Relu Relu6 LeakyRelu Elu Selu Sigmoid Tanh Softplus Softsign Softmax LogSoftmax Erf Abs Neg Sign Exp Log Log1p Sqrt
    Rsqrt Square Reciprocal Sin Cos Floor Ceil Round LogicalNot IsNan IsInf IsFinite ClipByValue Cumsum LRN AddN
    FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 FakeQuantWithMinMaxVars FakeQuantWithMinMaxArgs Dequantize
    QuantizeV2 Assign AssignAdd AssignSub Reverse ReverseV2 EnsureShape""": lambda call: call.shapes[0],
    """Add AddV2 Sub Mul Div RealDiv DivNoNan FloorDiv FloorMod Pow Maximum Minimum SquaredDifference Equal NotEqual
    Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr SelectV2""": lambda call: rules.broadcast(*call.shapes),
    "Select": lambda call: call.shapes[1],
    "Switch": lambda call: [call.shapes[0]] * 2,
    "Conv2D Conv3D _FusedConv2D": _convolution,
    "DepthwiseConv2dNative": lambda call: _windowed(call, call.shapes[1][:2], elements(call.shapes[1][2:])),
    "MaxPool AvgPool MaxPool3D AvgPool3D": _pooling,
    "MatMul _FusedMatMul": lambda call: rules.product(
        call.shapes[0] or (None, None),
        call.shapes[1] or (None, None),
        call.setting("transpose_a"),
        call.setting("transpose_b"),
    ),
    "BatchMatMul BatchMatMulV2 BatchMatMulV3": lambda call: rules.product(
        call.shapes[0], call.shapes[1], call.setting("adj_x"), call.setting("adj_y")
    ),
    "Mean Sum Max Min Prod All Any": lambda call: rules.reduced(
        call.shapes[0], call.axes(1), call.setting("keep_dims")
    ),
    "ArgMax ArgMin": lambda call: rules.reduced(call.shapes[0], call.axes(1), keep=False),
    "Reshape": lambda call: rules.reshaped(call.shapes[0], call.axes(1)),
    "Fill RandomUniform RandomStandardNormal TruncatedNormal Conv2DBackpropInput": lambda call: tuple(call.numbers(0)),
    "BroadcastTo": lambda call: tuple(call.numbers(1)),
    "Transpose": lambda call: tuple(call.shapes[0][axis] for axis in call.numbers(1)),
    "ExpandDims": lambda call: rules.expanded(call.shapes[0], call.axes(1)[0], 1),
    "Squeeze": lambda call: rules.squeezed(call.shapes[0], call.setting("squeeze_dims") or ()),
    "ConcatV2": lambda call: rules.joined(call.shapes[:-1], call.numbers(-1)),
    "Concat": lambda call: rules.joined(call.shapes[1:], call.numbers(0)),
    "Pack": lambda call: rules.expanded(call.shapes[0], call.setting("axis", 0), len(call.shapes)),
    "Unpack": lambda call: (
        [rules.resized(call.shapes[0], call.setting("axis", 0))] * min(call.setting("num"), _MOST_FOLLOWED**2)
    ),
    "Split": _split,
    "SplitV": lambda call: [rules.resized(call.shapes[0], call.numbers(2), size) for size in call.numbers(1)],
    "Pad PadV2 MirrorPad": lambda call: rules.padded(call.shapes[0], call.numbers(1)),
    "Tile": lambda call: tuple(map(rules.scaled, call.shapes[0], call.numbers(1))),
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "Gather GatherV2 ResourceGather": _gather,
    "DepthToSpace": lambda call: _rearranged(call, to_space=True),
    "SpaceToDepth": lambda call: _rearranged(call, to_space=False),
    "ResizeBilinear ResizeBicubic ResizeNearestNeighbor": lambda call: (
        (call.shapes[0][0], *call.numbers(1), call.shapes[0][3])
    ),
    "Shape": lambda call: (None if call.shapes[0] is None else len(call.shapes[0]),),
    "Size Rank L2Loss": lambda call: (),
}
_RULES = {op: rule for ops, rule in _FAMILIES.items() for op in ops.split()}
