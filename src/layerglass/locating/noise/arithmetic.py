"""Question 2: is a step's real result a rounding of what its own inputs and weights give in float32?"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR, Array, is_numeric, roundoff, widened
from layerglass.base.distance import MASKED_BELOW, relative_error
from layerglass.graph.operators import Op
from layerglass.locating.noise.ranges import limits
from layerglass.locating.noise.residual import excess, threshold
from layerglass.locating.noise.rounding import accumulation_error, on_grid
from layerglass.locating.noise.stored import SUBNORMAL_FLOAT16
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import UNIFORM_ERROR, Grid, StepError

MOST_UNDERFLOW = 0.1
"""Rounding to nearest that costs more of a tensor than this is an underflow, which is a fault if it does harm."""
_MARGIN = 2.5
"""A kernel may round a few more times inside than the simulation does."""


def rounds_honestly(
    flow: Dataflow,
    step: int,
    exact: Callable[[Sequence[Any]], Sequence[Any]],
    inputs: Sequence[Any],
    grids: dict[int, Grid],
) -> bool:
    """`exact` runs the step on real numbers, and `inputs` are the recorded ones as such. Raises StepError."""
    node = flow.steps[step]
    results = exact(inputs)
    for index, (value, wanted) in enumerate(zip(node.outputs, results, strict=True)):
        if value < 0 or not is_numeric(wanted) or wanted.dtype.kind not in "f" or not wanted.size:
            continue
        grid, recorded = grids.get(value), flow.tensor(value)
        found = grid.real(recorded) if grid else widened(recorded)
        if found.shape != wanted.shape:
            return False
        if flow.canonical[step] is Op.ADD and found.min() == -np.inf:
            # A mask at its type's limit overflows under a negative score, and masks as before.
            for mask in (x for read, x in zip(node.inputs, inputs, strict=True) if read >= 0 and not flow.signal[read]):
                found = np.where(np.isneginf(found) & (widened(mask) <= MASKED_BELOW), wanted, found)
        dtype = flow.values[value].dtype or "float32"
        # Integers that stand for no grid are levels, or exact sums.
        spacing = np.abs(grid.scale) if grid else float(not flow.real[value] and dtype != "int32")
        ends = limits(grid, recorded) if grid else None
        wanted = wanted.clip(*ends) if ends else wanted
        if is_nearest(wanted, found, dtype, spacing):
            if dtype == "float16" and relative_error(wanted, found) > MOST_UNDERFLOW:
                return False
        elif (np.isfinite(wanted) & ~np.isfinite(found)).any():
            return False
        elif not index and not _is_like_rounding(flow, step, exact, inputs, wanted, found, spacing, ends):
            return False  # Later results are statistics or scratch space, which the first depends on.
    return True


def is_nearest(wanted: Array, found: Array, dtype: str, spacing: Any) -> bool:
    size = np.abs(wanted)
    # A float32 sum is itself off by a share of the tensor's typical value, where its terms cancel.
    floor = FLOAT32_FLOOR / 3 * float(np.mean(size, where=size < -MASKED_BELOW) if size.min() < -MASKED_BELOW else 0)
    size *= 1.01 * roundoff(dtype)
    size += floor + SUBNORMAL_FLOAT16 * (dtype == "float16") + 0.51 * spacing
    return bool(((np.abs(found - wanted) <= size) | (found == wanted)).all())


def _is_like_rounding(
    flow: Dataflow,
    step: int,
    exact: Callable[[Sequence[Any]], Sequence[Any]],
    inputs: Sequence[Any],
    wanted: Array,
    found: Array,
    spacing: Any,
    ends: tuple[Array, Array] | None,
) -> bool:
    """For a kernel that also rounds inside: its inputs to integers, or its partial results to 16 bits.

    `ends` are those of the result's grid. What they cut off, as a folded ReLU does, is no noise to excuse errors with.
    """
    node, trace = flow.steps[step], flow.trace
    dtypes = [
        trace.compute_dtypes.get(step),
        *(flow.values[value].dtype for value in (*node.inputs, *node.outputs) if value >= 0),
    ]
    unit = max(FLOAT32_FLOOR / 3, *map(roundoff, dtypes))
    declared = trace.quantization.get(step)
    input_step = (
        declared.input_step if declared and flow.real[node.inputs[0]] and node.inputs[0] not in trace.grids else 0.0
    )
    summing = accumulation_error(flow, step, wanted, roundoff(trace.accumulators.get(step)))
    generator, simulated = np.random.default_rng(step), []

    def shaken(tensor: Any, spread: Any = 0.0) -> Any:
        if not is_numeric(tensor) or tensor.dtype.kind in "biuc":
            return tensor
        tensor = widened(tensor)
        moved, errors = np.asarray(np.abs(tensor)), np.asarray(generator.random(tensor.shape, np.float32))
        errors -= 0.5
        moved *= 2 * unit  # In place, since these tensors are large.
        moved += 2 * spread
        moved *= errors
        moved += tensor
        np.copyto(moved, tensor, where=tensor < MASKED_BELOW)
        return moved

    error, expected, margin = relative_error(wanted, found), unit, _MARGIN + threshold(1) / math.sqrt(wanted.size)
    for really_rounds in (True, False):
        with contextlib.suppress(StepError):
            moved = [
                shaken(x) if value >= 0 and flow.signal[value] else x
                for value, x in zip(node.inputs, inputs, strict=True)
            ]
            if declared and declared.input_block:
                steps = _block_steps(moved[0], declared.input_block)
                moved[0] = np.rint(moved[0] / steps) * steps if really_rounds else shaken(moved[0], steps / 2)
            elif input_step:
                moved[0] = on_grid(moved[0], input_step) if really_rounds else shaken(moved[0], input_step / 2)
            result = exact(moved)[0].clip(*ends) if ends else exact(moved)[0]
            # An integer kernel may be one level off, as it scales in fixed point or looks functions up.
            simulated.append(shaken(result, spacing + summing / (2 * UNIFORM_ERROR)))
            expected = max(expected, relative_error(wanted, simulated[-1]))
            if error <= margin * expected and excess(wanted, found, simulated, unit).ratio <= 1:
                return True
    return False


def _block_steps(activations: Array, block: int) -> Array:
    """Each block's scale is a float16, which may be subnormal."""
    peaks = np.abs(activations).reshape(-1, block).max(1)
    return np.repeat(peaks / 127 + 127 * SUBNORMAL_FLOAT16 / 4 * (peaks < 2**-7), block).reshape(activations.shape)
