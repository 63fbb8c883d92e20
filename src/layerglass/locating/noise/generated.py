"""Judges the results that generated code really stored, each against what its graph gives from those before it.

A fused kernel keeps 16-bit values in float32 between its operators. So the reference is float32 too, and anything
from no rounding to rounding after each operator is right.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR, FLOAT32_ROUNDOFF, Array, dtype_name, is_numeric, roundoff, widened
from layerglass.base.distance import relative_error
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.locating.noise.arithmetic import is_nearest
from layerglass.locating.noise.deployed import shaken
from layerglass.locating.noise.residual import excess, threshold
from layerglass.runtimes.dataflow import Dataflow

_SIMULATIONS = (1, 3, 8)
"""Few results need more than the first, but one that is to be blamed gets all."""
_MARGIN = 2.5
_LARGE = 1 << 20


class Miss(NamedTuple):
    """A real result that rounding does not explain."""

    region: list[int]
    """The steps that make it from stored results."""
    error: float
    expected: float
    pattern: str


class _Stored:
    def __init__(self, flow: Dataflow, hidden: Container[int]) -> None:
        self._store, self._hidden = flow.trace.store, hidden

    def __contains__(self, value: object) -> bool:
        return value in self._store and value not in self._hidden  # type: ignore[operator]


def wrong_results(flow: Dataflow, steps: Iterable[int], tolerance: float | None) -> dict[int, Miss]:
    """Each of the `steps` puts a real result in the place of the graph's."""

    def judged(step: int, hidden: Container[int] = ()) -> Miss | None:
        (computed,), (real,) = flow.steps[step].inputs, flow.steps[step].outputs
        region = flow.cone([computed], _Stored(flow, hidden), static=True)
        return judge(flow, region, computed, flow.tensor(real), tolerance) if region else None

    used = [step for step in steps if step in flow.used_steps and not _is_scratch(flow, flow.steps[step].inputs[0])]
    misses = {step: miss for step in used if (miss := judged(step))}
    # If later kernels agree with the graph's value and not with the one that was read, the reading was wrong.
    for step in list(misses):
        (real,) = flow.steps[step].outputs
        later = [other for other, miss in misses.items() if any(real in flow.reads[inner] for inner in miss.region)]
        if step in misses and later and not any(judged(other, {real}) for other in later):
            misses = {other: miss for other, miss in misses.items() if other not in (step, *later)}
    return misses


def judge(flow: Dataflow, region: Sequence[int], value: int, found: Any, tolerance: float | None) -> Miss | None:
    """`found` is a real result for `value`, which the steps of `region` make. Raises StepError."""
    made = {result for step in region for result in flow.steps[step].outputs}
    given = {read: flow.tensor(read) for step in region for read in flow.steps[step].inputs if read not in made}
    wanted = _run(flow, region, given, None)[value]
    if not is_numeric(found) or not found.size:
        return None
    dtype, rows = dtype_name(found.dtype), _used_rows(wanted, found)
    wanted, found = wanted[rows], found[rows]
    if flow.real[value]:
        if dtype == "float16":  # It overflows as the eager operator does.
            wanted = np.where(np.isinf(narrow := wanted.astype(found.dtype)), narrow, wanted)
        found = widened(found)
        if found.dtype.kind == "f" and is_nearest(wanted, found, dtype, 0.0):
            return None
    measure = relative_error if flow.real[value] else lambda one, other: float(np.mean(one != other))
    if (error := measure(wanted, found)) <= (tolerance or (FLOAT32_FLOOR if flow.real[value] else 0.0)):
        return None
    dtypes = [
        *(flow.values[one].dtype for one in (*given, *made) if one != ABSENT),
        *map(flow.trace.compute_dtypes.get, region),
    ]
    unit = max(FLOAT32_FLOOR / 3, *map(roundoff, dtypes))
    generator, simulated, pattern = np.random.default_rng(value), list[Any](), ""
    for count in _SIMULATIONS:
        simulated += [_run(flow, region, given, generator)[value][rows] for _ in range(count - len(simulated))]
        expected = max(size if math.isfinite(size := measure(wanted, one)) else 0.0 for one in simulated)
        if flow.real[value]:
            is_small = error <= (_MARGIN + threshold(1) / math.sqrt(found.size)) * expected
            if is_small and (worst := excess(wanted, found, simulated, unit)).ratio <= 1:
                return None
            pattern = worst.text if is_small else ""
        elif error <= _MARGIN * expected + (2 / found.size if expected or unit > FLOAT32_FLOOR else 0):
            return None  # Rounding tips a few choices.
    return Miss(list(region), error, expected, pattern)


def outputs_without_rounding(flow: Dataflow) -> dict[str, Any]:
    """The outputs when every step runs in float32. Raises StepError."""
    outputs = flow.trace.graph.outputs
    found = dict(flow.tensors(set(outputs.values()), exact=True))
    return {name: found[value] for name, value in outputs.items()}


def _run(
    flow: Dataflow, region: Sequence[int], given: Mapping[int, Any], generator: np.random.Generator | None
) -> dict[int, Any]:
    """With a generator, each value is off by as much as its own dtype could round it."""

    def rounded(value: int, tensor: Any, dtype: str | None) -> Any:
        if generator is None or not is_numeric(tensor) or not flow.real[value]:
            return tensor
        own = flow.values[value].dtype
        return shaken(
            widened(tensor), dtype if roundoff(dtype) > max(roundoff(own), FLOAT32_ROUNDOFF) else own, generator
        )

    narrowest = max(map(flow.trace.compute_dtypes.get, region), key=roundoff)
    # A kernel that stores a result may go on with its unrounded value.
    held = {
        value: x if value == ABSENT or flow.values[value].constant else rounded(value, x, narrowest)
        for value, x in given.items()
    }
    for step in region:
        node, rounds = flow.steps[step], flow.works[step] or flow.canonical[step] is Op.CAST
        results = flow.take(step, [held[value] for value in node.inputs], exact=True)
        for value, tensor in zip(node.outputs, results, strict=False):
            held[value] = rounded(value, tensor, flow.trace.compute_dtypes.get(step)) if rounds else tensor
    return held


def _used_rows(wanted: Array, found: Array) -> Any:
    """An index that leaves out the rows of zeros in a large matrix, which are most of an embedding's gradient."""
    if found.ndim != 2 or found.size < _LARGE:
        return ...
    used = wanted.any(1) | found.view(f"u{min(found.itemsize, 8)}").any(1) if found.flags.c_contiguous else None
    return ... if used is None or used.all() or not used.any() else used


def _is_scratch(flow: Dataflow, value: int) -> bool:
    """Beside their result, these operators return seeds and workspaces, parts of which are never written."""
    step = flow.producer[value]
    keeps_scratch = step != ABSENT and flow.canonical[step] in (Op.ATTENTION, Op.RECURRENT)
    return keeps_scratch and value != flow.steps[step].outputs[0]
