"""Infers the shapes that Relay text without type comments leaves out, for its common operators."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from layerglass.formats import shape_rules as rules
from layerglass.formats.assembly import all_graphs
from layerglass.formats.relay.annotations import NUMBER
from layerglass.graph import Graph, Node, Shape
from layerglass.graph.core import elements

_MOST_PARTS = 4096
_ASSUMPTION = "inferred, taking it that a constant whose shape is not in the text does not enlarge a result"


def infer_shapes(model: Graph) -> None:
    for graph in all_graphs(model):  # Each comes after the graph that it captures from.
        tuples: dict[int, list[Shape | None]] = {}
        for node in graph.nodes:
            for body in node.subgraphs.values():
                for inner, outer in body.captures.items():
                    body.values[inner].shape = rules.refined(body.values[inner].shape, graph.values[outer].shape)
            result, call = graph.values[node.outputs[0]], _Call(graph, node, tuples)
            if not (rule := _RULES.get(node.op)):
                continue
            with contextlib.suppress(*rules.MISFITS):
                if isinstance(found := rule(call), list):
                    tuples[node.outputs[0]] = found
                    continue
                if result.shape is None and found is not None and call.assumes:
                    model.metadata["shapes"] = _ASSUMPTION
                result.shape = rules.refined(result.shape, found)


class _Call:
    """What is unknown is None, on which a rule fails as it does on shapes that do not fit."""

    def __init__(self, graph: Graph, node: Node, tuples: dict[int, list[Shape | None]]) -> None:
        self.inputs = [graph.values[index] for index in node.inputs]
        literals = [value.auxiliary and NUMBER.fullmatch(value.name) for value in self.inputs]
        self.shapes: list[Any] = [() if own else v.shape for v, own in zip(self.inputs, literals, strict=True)]
        self.fields: Any = tuples.get(node.inputs[0]) if node.inputs else None
        """The shapes in the first input, if that is a tuple."""
        self.setting: Callable[..., Any] = node.attributes.get
        self.assumes = False

    def per_axis(self, name: str, default: int, axes: int) -> tuple[int, ...]:
        given = self.setting(name) or default
        sizes = given if isinstance(given, tuple) else (given,)
        return sizes * axes if len(sizes) == 1 else sizes

    def axes(self, name: str = "axis") -> tuple[int, ...]:
        given = self.setting(name)
        return () if given is None else given if isinstance(given, tuple) else (given,)


def _elementwise(call: _Call) -> Shape:
    pairs = zip(call.inputs, call.shapes, strict=True)
    shapes = [shape for value, shape in pairs if shape is not None or not value.constant]
    call.assumes = len(shapes) < len(call.shapes)
    return rules.broadcast(*shapes)


def _windowed(call: _Call, rank: int, kernel: Any, channels: rules.Size) -> Shape:
    layout = call.setting("data_layout") or call.setting("layout") or f"NC{'DHW'[-rank:]}"
    if not layout.isalpha() or call.setting("out_layout") not in (None, "", layout):
        raise ValueError("its channels are split or moved")
    sizes = list(call.shapes[0] or (None,) * len(layout))
    widths = (call.per_axis("padding", 0, rank) * 2)[: 2 * rank]
    strides, dilations = (call.per_axis(name, 1, rank) for name in ("strides", "dilation"))
    for at, axis in enumerate(map(layout.index, "DHW"[-rank:])):
        padding, round_up = widths[at] + widths[rank + at], bool(call.setting("ceil_mode"))
        sizes[axis] = kernel(at, sizes[axis], strides[at], dilations[at], padding, round_up)
    if channels != "same":
        sizes[layout.index("C")] = channels
    return tuple(sizes)


def _convolution(rank: int, transposed: bool = False) -> Callable[[_Call], Shape]:
    def rule(call: _Call) -> Shape:
        layout = call.setting("kernel_layout") or f"{'IO' if transposed else 'OI'}{'DHW'[-rank:]}"
        weight = dict(zip(layout, call.shapes[1] or (), strict=False))
        extents = call.setting("kernel_size") or [weight.get(axis) for axis in "DHW"[-rank:]]
        extra = call.per_axis("output_padding", 0, rank)

        def size_after(at: int, size: rules.Size, stride: int, dilation: int, padding: int, _: bool) -> rules.Size:
            if transposed:
                return rules.scaled(size, stride, dilation * (extents[at] - 1) + 1 - stride - padding + extra[at])
            return rules.windows(size, extents[at], stride, dilation, padding)

        is_plain = call.setting("groups", 1) == 1  # The weights of groups are laid out in several ways.
        return _windowed(call, rank, size_after, call.setting("channels") or (weight.get("O") if is_plain else None))

    return rule


def _pooling(rank: int) -> Callable[[_Call], Shape]:
    def rule(call: _Call) -> Shape:
        extents = call.per_axis("pool_size", 1, rank)
        return _windowed(call, rank, lambda at, size, *rest: rules.windows(size, extents[at], *rest), "same")

    return rule


def _to_size(name: str, default: int | None) -> Callable[[_Call], Shape]:
    def rule(call: _Call) -> Shape:
        given = call.setting(name) or default
        sizes = given if isinstance(given, tuple) else (given,)
        return _windowed(call, 2, lambda at, *_: sizes[at % len(sizes)], "same")

    return rule


def _reshape(call: _Call) -> Shape:
    """Here 0 copies a size, -2 copies the rest, -3 joins two axes and -4 splits one."""
    asked, rest, sizes = iter(call.axes("newshape")), list(call.shapes[0] or ()), list[rules.Size]()
    for size in asked:
        if size == 0 and not call.setting("allowzero"):
            sizes.append(rest.pop(0) if call.shapes[0] else None)
        elif size == -2:
            sizes += call.shapes[0][len(call.shapes[0]) - len(rest) :]
            rest.clear()
        elif size == -3:
            sizes.append(elements((rest.pop(0), rest.pop(0))))
        elif size == -4:
            sizes += rules.reshaped((rest.pop(0),), list(itertools.islice(asked, 2)))
        else:
            sizes.append(size)
            del rest[:1]
    return rules.reshaped(call.shapes[0], sizes)


def _reduction(call: _Call) -> Shape:
    every = range(len(call.shapes[0]))
    named = {every[axis] for axis in call.axes()}
    axes = set(every) - named if call.setting("exclude") else named or every
    return rules.reduced(call.shapes[0], axes, call.setting("keepdims"))


def _split(call: _Call) -> list[Shape]:
    data, axis, cuts = call.shapes[0], call.setting("axis", 0), call.setting("indices_or_sections")
    if isinstance(cuts, int):
        return [rules.resized(data, axis, rules.divided(data[axis], cuts))] * min(cuts, _MOST_PARTS)
    parts = itertools.starmap(slice, itertools.pairwise([0, *cuts, None]))
    return [rules.resized(data, axis, rules.sliced(data[axis], part)) for part in parts]


def _strided_slice(call: _Call) -> Shape:
    sizes, starts = list(call.shapes[0]), call.axes("begin")
    strides = itertools.chain(call.axes("strides"), itertools.repeat(1))
    for axis, first, last, stride in zip(
        call.axes("axes") or itertools.count(), starts, call.axes("end"), strides, strict=False
    ):
        is_size = call.setting("slice_mode") == "size"
        part = slice(first, None if last < 0 else first + last) if is_size else slice(first, last, stride)
        sizes[axis] = rules.sliced(sizes[axis], part)
    return tuple(sizes)


def _take(call: _Call) -> Shape:
    return rules.resized(call.shapes[0], call.axes()[0], *call.shapes[1]) if call.axes() else call.shapes[1]


def _batch_product(call: _Call) -> Shape:
    left, right = (shape or (None,) * 3 for shape in call.shapes[:2])
    return rules.product(left, right, call.setting("transpose_a"), call.setting("transpose_b", True))


_FAMILIES: dict[str, Callable[[_Call], Any]] = {
    """nn.relu nn.leaky_relu nn.prelu nn.softmax nn.log_softmax nn.bias_add nn.layer_norm nn.group_norm nn.instance_norm
    nn.lrn nn.l2_normalize sigmoid tanh erf exp log sqrt rsqrt negative abs sign sin cos floor ceil round clip cast copy
    logical_not zeros_like ones_like qnn.quantize qnn.dequantize qnn.requantize""": lambda call: call.shapes[0],
    """add subtract multiply divide floor_divide mod power maximum minimum equal not_equal less less_equal greater
    greater_equal logical_and logical_or left_shift right_shift where""": _elementwise,
    "nn.batch_norm": lambda call: [call.shapes[0], *[(call.shapes[0][call.setting("axis", 1)],)] * 2],
    "nn.dropout": lambda call: [call.shapes[0]] * 2,
    "Tuple": lambda call: list(call.shapes),
    "TupleGetItem": lambda call: call.fields[call.setting("index")],
    **{f"nn.conv{rank}d qnn.conv{rank}d": _convolution(rank) for rank in (1, 2, 3)},
    **{f"nn.conv{rank}d_transpose": _convolution(rank, transposed=True) for rank in (1, 2, 3)},
    **{f"nn.max_pool{rank}d nn.avg_pool{rank}d": _pooling(rank) for rank in (1, 2, 3)},
    "nn.global_avg_pool2d nn.global_max_pool2d nn.adaptive_avg_pool2d nn.adaptive_max_pool2d": _to_size(
        "output_size", 1
    ),
    "image.resize2d": _to_size("size", None),
    "nn.dense qnn.dense": lambda call: (*call.shapes[0][:-1], call.setting("units") or (call.shapes[1] or (None,))[0]),
    "nn.batch_matmul": _batch_product,
    "nn.matmul": lambda call: rules.product(
        call.shapes[0], call.shapes[1], call.setting("transpose_a"), call.setting("transpose_b")
    ),
    "nn.batch_flatten": lambda call: (call.shapes[0][0], elements(call.shapes[0][1:])),
    "nn.pad": lambda call: rules.padded(call.shapes[0], call.setting("pad_width")),
    "mean sum max min prod variance all any argmax argmin": _reduction,
    "reshape": _reshape,
    "zeros ones full broadcast_to": lambda call: tuple(call.setting("shape")),
    "transpose": lambda call: tuple(call.shapes[0][axis] for axis in call.axes("axes")) or call.shapes[0][::-1],
    "expand_dims": lambda call: rules.expanded(
        call.shapes[0], call.setting("axis"), *[1] * min(call.setting("num_newaxis", 1), _MOST_PARTS)
    ),
    "squeeze": lambda call: rules.squeezed(call.shapes[0], call.axes()),
    "concatenate": lambda call: rules.joined(call.fields, call.setting("axis", 0)),
    "stack": lambda call: rules.expanded(call.fields[0], call.setting("axis", 0), len(call.fields)),
    "split": _split,
    "strided_slice": _strided_slice,
    "take": _take,
}
_RULES = {op: rule for ops, rule in _FAMILIES.items() for op in ops.split()}
