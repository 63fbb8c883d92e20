"""Hypotheses that a number format is at fault: its range or its precision."""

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
from layerglass.runtimes.dataflow import Dataflow

_NARROW = ("float16", "bfloat16")
_SMALLEST_NORMAL_FLOAT16 = 2.0**-14
_LARGEST_INT32 = 2**31 - 1
_HARMFUL_LOSS = 0.01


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


def overflowing_bias(scene: Scene) -> Iterator[Guess]:
    """A quantized bias takes its scale from the weights, so a channel with tiny weights has no room for it."""
    suspect = scene.suspect
    stored = getattr(suspect.flow, "rounded", suspect.flow)
    for operation in (op for op in suspect.operations if suspect.flow.is_layer(op.step)):
        for place in operation.positions(lambda flow, value: flow.values[value].constant):
            levels, bias = stored.tensor(operation.node.inputs[place]), operation.inputs[place]
            if levels.dtype != np.int32 or bias.dtype.kind != "f":
                continue
            if (full := np.abs(levels.astype(np.int64)) >= _LARGEST_INT32).any():
                moved = suspect.result_if({operation: operation.with_inputs({place: bias + 1e3 * full})})
                text = (
                    f"The bias of {operation.label} overflows int32 in {int(full.sum()):,} of {full.size:,} channels, "
                    "whose weights are so small that they leave it no range. Give those weights a larger scale."
                )
                if moved is not None and not full.all():
                    result = np.where(moved != suspect.result, suspect.result, scene.golden.result)
                    yield Guess("overflow", text, result, {"channels": np.flatnonzero(full)[:16].tolist()})


def narrow_grid(scene: Scene) -> Iterator[Guess]:
    """A quantized tensor's range cuts off the values that the golden goes on with."""
    suspect, golden = scene.suspect, scene.golden
    last = _range_of(suspect.flow, suspect.target)
    for operation in (op for op in suspect.operations if op.canonical is Op.QUANTIZE and op.signals == [0]):
        if (ends := _range_of(suspect.flow, operation.made)) is None:
            continue
        text, details = _saturation(operation.op, ends, operation.inputs[0])
        values = {value for op in golden.operations for value in (*op.node.inputs[:2], op.made) if value >= 0}
        for value in sorted(v for v in values if golden.flow.signal[v] and golden.flow.real[v]):
            if golden.flow.sizes[value] == operation.result.size:
                result = golden.result_if({}, {value: golden.tensor(value).clip(*ends)})
                yield Guess("saturation", text, result, details)
                if last and result is not None and relative_error(golden.result, result) > scene.noise:
                    yield Guess("saturation", text, result.clip(*last), details)
        # The golden has no such tensor if a factor was moved into it, as SmoothQuant does.
        readers = (op for op in suspect.operations if op.canonical is Op.DEQUANTIZE)
        if uncut := {op.made: operation.inputs[0] for op in readers if op.node.inputs[0] == operation.made}:
            yield Guess("saturation", text, suspect.result_if({}, uncut), details, reference=golden.result)
    if last:  # An integer kernel quantizes its own result.
        text, details = _saturation(f"The result of {scene.operator}", last, golden.result)
        yield Guess("saturation", text, golden.result.clip(*last), details)


def _range_of(flow: Dataflow, value: int) -> tuple[float, float] | None:
    grid, dtype = flow.trace.grids.get(value), numpy_dtype(flow.values[value].dtype or "float32")
    if grid is None or dtype.kind not in "iu" or grid.scale.size > 1:
        return None
    low, high = (float(grid.real(np.array(limit)).item()) for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    return low, high


def _saturation(subject: str, ends: tuple[float, float], tensor: Array) -> tuple[str, dict[str, Any]]:
    seen = [float(tensor.min()), float(tensor.max())]
    text = (
        f"{subject} saturates: its scale covers {ends[0]:.3g} to {ends[1]:.3g}, "
        f"but the values go from {seen[0]:.3g} to {seen[1]:.3g}. Calibrate it again."
    )
    return text, {"range": list(ends), "seen": seen}
