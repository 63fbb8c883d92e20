"""Hypotheses that an integer kernel saturates, as on x86 without VNNI, which adds each two products in 16 bits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array
from layerglass.causes.scene import Guess, Scene
from layerglass.causes.segment import Operation
from layerglass.graph.operators import Op
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import QuantizedWeight

_CORNER = np.s_[:16, :256]
_MOST_TERMS = 3 * 3 * 512
_SAFE_PAIR = 128
"""Two weights whose sum is no further from 0 cannot saturate, even with activations of 255."""
_SATURATES = "saturates: this processor adds products of uint8 and int8 in 16 bits."
_REDUCE_RANGE = "Quantize with reduce_range=True, or with uint8 weights."


def saturating_sums(scene: Scene) -> Iterator[Guess]:
    """For a step on integers."""
    for operation in (op for op in scene.suspect.operations if op.canonical is Op.INTEGER_MATMUL):
        inputs: list[Any] = [*operation.inputs, None, None]
        if inputs[0].dtype != np.uint8 or inputs[1].dtype != np.int8 or inputs[1].ndim != 2:
            continue
        depth, width = inputs[1].shape
        zeros = [np.asarray(0 if zero is None else zero, np.int32) for zero in inputs[2:4]]
        left, right = inputs[0].reshape(-1, depth).astype(np.int32), inputs[1].astype(np.int32)
        exact = (left - zeros[0]).astype(np.float64) @ (right - zeros[1]).astype(np.float64)
        recorded = operation.result.reshape(-1, width)
        rows, columns = (np.argsort(-np.abs(exact - recorded).sum(1 - axis))[_CORNER[axis]] for axis in (0, 1))
        lost, corner = _lost(left[rows], right[:, columns]), np.ix_(rows, columns)
        if lost.any() and np.array_equal(exact[corner] - lost, recorded[corner]):
            text = f"{operation.op} {_SATURATES} {_REDUCE_RANGE}"
            fixed = scene.suspect.result_if({}, {operation.made: exact.reshape(operation.result.shape)})
            yield Guess("saturation", text, fixed, {"node": operation.name}, scene.golden.result, is_seen=True)


def saturating_signed_weights(scene: Scene) -> Iterator[Guess]:
    """For a product that also scales its sums. The kernel is given the same weights as uint8, which cannot saturate."""
    for operation in (op for op in scene.suspect.operations if scene.suspect.flow.is_layer(op.step)):
        signed = operation.positions(lambda flow, value: flow.values[value].dtype == "int8")
        if len(signed) == 2 and 0 not in signed:  # The weight and its zero point.
            unsigned = [
                np.asarray(x.astype(np.int16) + 128, np.uint8) if at in signed else x
                for at, x in enumerate(operation.inputs)
            ]
            fixed = scene.suspect.result_if({}, {operation.made: operation.run(unsigned)[0]})
            text = f"{operation.op} {_SATURATES} {_REDUCE_RANGE}"
            yield Guess("saturation", text, fixed, {"node": operation.name}, scene.golden.result, is_seen=True)


def saturating_kernel(scene: Scene) -> Iterator[Guess]:
    """For a product that is written on dequantized tensors, and that the runtime moves to an integer kernel."""
    golden = scene.golden
    stored: Dataflow = getattr(golden.flow, "rounded", golden.flow)
    for operation in (op for op in golden.operations if op.canonical in (Op.MATMUL, Op.CONV) and op.signals == [0]):
        grid = stored.trace.grids.get(stored.levels_behind(operation.node.inputs[0]))
        if grid is None or grid.scale.size > 1 or (weight := _int8_weight(stored, operation)) is None:
            continue
        for data, right, scale, arranged in _as_matrices(operation, weight):
            left = np.rint(data / grid.scale.item() + grid.zero_point.item()).clip(0, 255).astype(np.int32)
            if (lost := _lost(left, right)).any():
                result = operation.result - arranged(lost * grid.scale.item() * scale)
                text = (
                    f"{operation.label} {_SATURATES} Quantize the weights to 7 bits, as NNCF does with "
                    "overflow_fix=OverflowFix.ENABLE."
                )
                yield Guess("saturation", text, golden.result_if({}, {operation.made: result}))


class _Product(NamedTuple):
    data: Array
    levels: Array
    scales: Array
    """One for each column."""
    arranged: Callable[[Array], Array]
    """Gives the product the shape of the step's result."""


def _as_matrices(operation: Operation, weight: QuantizedWeight) -> Iterator[_Product]:
    """The ways in which the step can be a product of two matrices, whose neighboring terms the kernel adds first."""
    data, shape = operation.inputs[0], operation.result.shape
    levels, scales = np.broadcast_arrays(weight.levels.astype(np.int32), weight.grid.scale)
    if operation.canonical is Op.MATMUL:
        for right, scale in ((levels.T, scales.T), (levels, scales)):
            if right.shape == (data.shape[-1], shape[-1]):
                yield _Product(data.reshape(-1, len(right)), right, scale[0], lambda x: x.reshape(shape))
    elif levels.shape[:2] == (shape[1], data.shape[1]) and (terms := levels[0].size) <= _MOST_TERMS:
        # Filters that each pick one element give the windows, whatever the strides and the padding are.
        picking = np.eye(terms, dtype=np.float32).reshape(terms, *levels.shape[1:])
        windows = np.moveaxis(operation.run([data, picking])[0], 1, -1).reshape(-1, *levels.shape[1:])
        yield _Product(
            _channels_last(windows),
            _channels_last(levels).T,
            scales.reshape(len(levels), -1)[:, 0],
            lambda x: np.moveaxis(x.reshape(shape[0], *shape[2:], -1), -1, 1),
        )


def _channels_last(windows: Array) -> Array:
    """As rows. An odd channel has no neighbor."""
    moved = np.moveaxis(windows, 1, -1)
    return np.pad(moved, [*[(0, 0)] * (moved.ndim - 1), (0, moved.shape[-1] % 2)]).reshape(len(moved), -1)


def _int8_weight(flow: Dataflow, product: Operation) -> QuantizedWeight | None:
    weights, steps = flow.real_forms().weights, flow.cone(product.node.inputs[1:2], (), static=True)
    for value in (read for step in steps for read in flow.reads[step] if read in weights):
        weight = weights[value]()
        if isinstance(weight, QuantizedWeight) and weight.levels.dtype == np.int8:
            return weight
    return None


def _lost(left: Array, right: Array) -> Array:
    """What saturation takes from each sum of the product of two matrices."""
    lost = np.zeros((len(left), right.shape[1]), np.int64)
    for start in range(0, len(right) - 1, 2):
        pair = slice(start, start + 2)
        columns = np.flatnonzero(np.abs(right[pair].sum(0)) > _SAFE_PAIR)
        sums = left[:, pair] @ right[pair, columns]
        lost[:, columns] += sums - sums.clip(-(2**15), 2**15 - 1)
    return lost
