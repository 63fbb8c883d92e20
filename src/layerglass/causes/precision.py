"""Hypotheses that a number format is at fault: its range, its precision or a saturating sum."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from layerglass.base.arrays import LARGEST_FLOAT16, Array, dtype_name, is_float, is_numeric, numpy_dtype, widened
from layerglass.base.distance import relative_error
from layerglass.causes.scene import Guess, Scene
from layerglass.causes.segment import Operation
from layerglass.graph.operators import Op

_NARROW = ("float16", "bfloat16")
_SMALLEST_NORMAL_FLOAT16 = 2.0**-14
_HARMFUL_LOSS = 0.01
_CORNER = np.s_[:16, :256]


def out_of_range(scene: Scene) -> Iterator[Guess]:
    """True if the suspect's own steps give the golden's result once they do not round."""
    suspect = scene.suspect
    narrow = [op for op in suspect.operations if is_numeric(op.result) and dtype_name(op.result.dtype) in _NARROW]
    if not narrow:
        return
    wide: dict[Operation, Array] = {}

    def unrounded(operation: Operation, inputs: list[Any]) -> list[Any]:
        results = operation.run(inputs, exact=True)
        wide[operation] = results[0]
        return results

    exact = {op: functools.partial(unrounded, op) for op in suspect.operations if not op.is_random}
    fixed = suspect.result_if(exact)
    for operation in (op for op in narrow if op in wide and op.result.dtype == np.float16):
        sizes = np.abs(wide[operation][np.isfinite(wide[operation]) & (wide[operation] != 0)])
        if not sizes.size:
            continue
        low, high = float(sizes.min()), float(sizes.max())
        count, details = f"of {operation.result.size:,} values", {"node": operation.name, "range": [low, high]}
        if high > LARGEST_FLOAT16 and np.isinf(operation.result).any():
            count = f"{np.count_nonzero(sizes > LARGEST_FLOAT16):,} {count}"
            text = f"{operation.op} overflows float16 in {count}: they reach {high:.3g}, past {LARGEST_FLOAT16}."
            yield Guess("overflow", text, fixed, details, reference=scene.golden.result)
        elif low < _SMALLEST_NORMAL_FLOAT16 and _underflows(wide[operation]):
            count = f"{np.count_nonzero(sizes < _SMALLEST_NORMAL_FLOAT16):,} {count}"
            text = (
                f"{operation.op} underflows float16 in {count}: they go from {low:.3g} to {high:.3g}, "
                f"and float16 loses digits below {_SMALLEST_NORMAL_FLOAT16:.2g}."
            )
            yield Guess("underflow", text, fixed, details, reference=scene.golden.result)
    dtype = dtype_name(narrow[0].result.dtype)
    text = f"{scene.operator} needs more precision than {dtype}: in float32 the same steps give the golden's result."
    yield Guess("low-precision", text, fixed, {"dtype": dtype}, reference=scene.golden.result)


def _underflows(tensor: Array) -> bool:
    return relative_error(tensor, tensor.astype(np.float16)) > _HARMFUL_LOSS


def hidden_rounding(scene: Scene) -> Iterator[Guess]:
    """The suspect's tensors are float32, but its kernel is not."""
    if scene.rounds or scene.judgement.error > 0.05:
        return
    for dtype in _NARROW:

        def rounded(tensor: Any, dtype: str = dtype) -> Any:
            floating = is_numeric(tensor) and is_float(dtype_name(tensor.dtype))
            return widened(tensor).astype(numpy_dtype(dtype)).astype(tensor.dtype) if floating else tensor

        text = f"{scene.operator} rounds its result to {dtype}."
        yield Guess("low-precision", text, rounded(scene.golden.result), {"dtype": dtype})
        for operation in (operation for operation in scene.golden.operations if operation.works):
            narrowed = operation.with_inputs(dict(enumerate(map(rounded, operation.inputs))))
            result = scene.golden.result_if({operation: narrowed})
            text = f"{operation.label} computes from inputs rounded to {dtype}."
            yield Guess("low-precision", text, result, {"dtype": dtype})
            yield Guess("low-precision", text, rounded(result), {"dtype": dtype})


def saturating_sums(scene: Scene) -> Iterator[Guess]:
    """Without VNNI, x86 adds each two products of a uint8 and an int8 in 16 bits."""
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
        products = np.pad(left[rows, :, None] * right[:, columns], ((0, 0), (0, depth % 2), (0, 0)))
        pairs = products[:, ::2] + products[:, 1::2]
        lost = (pairs - pairs.clip(-(2**15), 2**15 - 1)).sum(1)
        corner = np.ix_(rows, columns)
        if lost.any() and np.array_equal(exact[corner] - lost, recorded[corner]):
            text = (
                f"{operation.op} saturates: this processor adds products of uint8 and int8 in 16 bits. "
                "Quantize with reduce_range=True, or with uint8 weights."
            )
            fixed = scene.suspect.result_if({}, {operation.made: exact.reshape(operation.result.shape)})
            yield Guess("saturation", text, fixed, {"node": operation.name}, reference=scene.golden.result)


def narrow_grid(scene: Scene) -> Iterator[Guess]:
    """A quantized input's range cuts off the values that the golden goes on with."""
    suspect, golden = scene.suspect, scene.golden
    for operation in (op for op in suspect.operations if op.canonical is Op.QUANTIZE and op.signals == [0]):
        grid = suspect.flow.trace.grids.get(operation.made)
        if grid is None or operation.result.dtype.kind not in "iu" or grid.scale.size > 1:
            continue
        limits = np.iinfo(operation.result.dtype)
        low, high = (float(grid.real(np.array(limit))) for limit in (limits.min, limits.max))
        seen = [float(operation.inputs[0].min()), float(operation.inputs[0].max())]
        text = (
            f"{operation.op} saturates: its scale covers {low:.3g} to {high:.3g}, "
            f"but the values go from {seen[0]:.3g} to {seen[1]:.3g}. Calibrate it again."
        )
        values = {value for op in golden.operations for value in (*op.node.inputs[:2], op.made) if value >= 0}
        for value in sorted(v for v in values if golden.flow.signal[v] and golden.flow.real[v]):
            if golden.flow.sizes[value] == operation.result.size:
                result = golden.result_if({}, {value: golden.tensor(value).clip(low, high)})
                yield Guess("saturation", text, result, {"range": [low, high], "seen": seen})
