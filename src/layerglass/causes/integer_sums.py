"""Hypotheses that an integer kernel saturates, as on x86 without VNNI, which adds each two products in 16 bits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from layerglass.base.arrays import Array
from layerglass.causes.scene import Guess, Scene
from layerglass.causes.segment import Operation
from layerglass.graph.operators import Op
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import QuantizedWeight

_CORNER = np.s_[:16, :256]
_SAFE_PAIR = 128
"""Two weights whose sum is no further from 0 cannot saturate, even with activations of 255."""
_SATURATES = "saturates: this processor adds products of uint8 and int8 in 16 bits."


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
            text = f"{operation.op} {_SATURATES} Quantize with reduce_range=True, or with uint8 weights."
            fixed = scene.suspect.result_if({}, {operation.made: exact.reshape(operation.result.shape)})
            yield Guess("saturation", text, fixed, {"node": operation.name}, reference=scene.golden.result)


def saturating_kernel(scene: Scene) -> Iterator[Guess]:
    """For a product that is written on dequantized tensors, and that the runtime moves to an integer kernel."""
    golden = scene.golden
    stored: Dataflow = getattr(golden.flow, "rounded", golden.flow)
    for operation in (op for op in golden.operations if op.canonical is Op.MATMUL and op.signals == [0]):
        grid = stored.trace.grids.get(stored.levels_behind(operation.node.inputs[0]))
        if grid is None or grid.scale.size > 1 or (weight := _int8_weight(stored, operation)) is None:
            continue
        data = operation.inputs[0].reshape(-1, operation.inputs[0].shape[-1])
        left = np.rint(data / grid.scale.item() + grid.zero_point.item()).clip(0, 255).astype(np.int32)
        levels, scales = np.broadcast_arrays(weight.levels.astype(np.int32), weight.grid.scale)
        for right, scale in ((levels.T, scales.T), (levels, scales)):
            if right.shape == (left.shape[1], operation.result.shape[-1]) and (lost := _lost(left, right)).any():
                result = operation.result - (lost * grid.scale.item() * scale[0]).reshape(operation.result.shape)
                text = (
                    f"{operation.label} {_SATURATES} Quantize the weights to 7 bits, as NNCF does with "
                    "overflow_fix=OverflowFix.ENABLE."
                )
                yield Guess("saturation", text, golden.result_if({}, {operation.made: result}))


def _int8_weight(flow: Dataflow, product: Operation) -> QuantizedWeight | None:
    weights, steps = flow.real_forms().weights, flow.cone(product.node.inputs[1:2], (), static=True)
    for value in (read for step in steps for read in flow.reads[step] if read in weights):
        weight = weights[value]()
        if isinstance(weight, QuantizedWeight) and weight.levels.dtype == np.int8 and weight.levels.ndim == 2:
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
