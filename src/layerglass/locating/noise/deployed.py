"""Checks a trace against the run as deployed, since tracing changes what runs: compiled code falls back to eager."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerglass.base.arrays import (
    FLOAT32_FLOOR,
    FLOAT32_OUTPUT,
    PLAIN_FLOAT32,
    Array,
    dtype_name,
    is_float,
    is_numeric,
    roundoff,
    widened,
)
from layerglass.base.distance import MASKED_BELOW
from layerglass.base.layouts import SAME_ORDER
from layerglass.graph import ABSENT
from layerglass.locating.outputs import OutputPair, Outputs, output_errors
from layerglass.locating.pieces.joining import Joined
from layerglass.runtimes.abilities import RoundsAsDeployed
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import StepError, Trace

_LARGE = 1 << 20
_SIMULATIONS = 3
_MARGIN = 4.0
"""Two runs that round independently differ by about 1.4 times what either does. The rest is for small outputs."""


@dataclass(frozen=True, slots=True)
class Deviation:
    """An output that is further from the trace's than rounding explains."""

    output: str
    error: float
    expected: float


def deviation(
    flow: Dataflow, deployed: Mapping[str, Any], padding: Array | None, tolerance: float | None = None
) -> Deviation | None:
    """The first output of the run as deployed that rounding cannot have moved so far from the trace's."""
    errors = errors_against(flow.trace, deployed, padding)
    hidden = hidden_rounding(flow)
    # Rounding the last step alone would give this much.
    expected = dict.fromkeys(errors, max((roundoff(dtype) / 2 for dtype in hidden.values()), default=0.0))

    def unexplained() -> list[str]:
        # Where no step can run again, rounding cannot be simulated, and the usual sum has to do.
        floor = max(FLOAT32_FLOOR if flow.can_rerun else max(FLOAT32_OUTPUT, _MARGIN * flow.roundoff), tolerance or 0.0)
        return [name for name, error in errors.items() if not error <= max(floor, _MARGIN * expected[name])]

    for seed in range(_SIMULATIONS):
        if unexplained() and flow.can_rerun:
            with contextlib.suppress(StepError):  # Rounding sent a token to another expert, say.
                for name, error in errors_against(flow.trace, _rounded_anew(flow, seed, hidden), padding).items():
                    expected[name] = max(expected[name], error if math.isfinite(error) else 0.0)
    return next((Deviation(name, errors[name], expected[name]) for name in unexplained()), None)


def hidden_rounding(flow: Dataflow) -> Mapping[int, str]:
    """The steps that round more as deployed than they do in the trace, each with its precision."""
    if isinstance(flow, Joined):
        return flow.by_step(hidden_rounding(flow.original))
    return flow.model.deployed_rounding(flow) if isinstance(flow.model, RoundsAsDeployed) else {}


def drift(trace: Trace, other: Mapping[str, Any]) -> float:
    """The largest error of any output, between a trace and another way to run the same model."""
    return max(errors_against(trace, other).values(), default=0.0)


def errors_against(trace: Trace, other: Mapping[str, Any], padding: Array | None = None) -> dict[str, float]:
    return errors_between(Outputs.of_run(trace), other, padding)


def errors_between(traced: Outputs, other: Mapping[str, Any], padding: Array | None) -> dict[str, float]:
    """An output that is missing or has another shape is infinitely far off."""
    same = [name for name, shape in traced.shapes.items() if np.shape(other.get(name, ())) == shape and name in other]
    _, each = output_errors(traced, Outputs.of(other), [OutputPair(name, name, SAME_ORDER) for name in same], padding)
    return {name: each.get(name, math.inf) or 0.0 for name in traced.shapes}


def _rounded_anew(flow: Dataflow, seed: int, hidden: Mapping[int, str]) -> dict[str, Any]:
    """The outputs when every step rounds in its own way, as the kernels of another back end do."""
    generator = np.random.default_rng(seed)
    outputs, draws = flow.trace.graph.outputs, set(flow.random_draws)
    steps = [step for step in sorted(flow.used_steps) if flow.reads[step]]
    readers = Counter([*(value for step in steps for value in flow.reads[step]), *outputs.values()])
    changed: dict[int, Any] = {ABSENT: None}
    for step in steps:
        node = flow.steps[step]
        results = flow.take(step, [changed[v] if v in changed else flow.tensor(v) for v in node.inputs])
        for value, tensor in zip(node.outputs, results, strict=False):
            if readers[value] and value not in draws:
                dtype = hidden.get(step) or flow.trace.compute_dtypes.get(step)
                changed[value] = shaken(tensor, dtype, generator) if flow.works[step] or step in hidden else tensor
        readers.subtract(flow.reads[step])
        for value in flow.reads[step]:
            if not readers[value]:
                changed.pop(value, None)
    return {name: changed[value] if value in changed else flow.tensor(value) for name, value in outputs.items()}


def shaken(tensor: Any, compute_dtype: str | None, generator: np.random.Generator) -> Any:
    if not is_numeric(tensor) or not (is_float(dtype_name(tensor.dtype)) or tensor.dtype.kind == "c"):
        return tensor
    if "int" in (compute_dtype or "") and tensor.dtype.kind != "c":
        return _on_other_levels(tensor, int((compute_dtype or "").rpartition("t")[2]), generator)
    if tensor.size > _LARGE and np.count_nonzero(used := tensor != 0) < tensor.size / 8:  # As an embedding's gradient.
        (tensor := tensor.copy())[used] = shaken(tensor[used], compute_dtype, generator)
        return tensor
    size = max(PLAIN_FLOAT32, 1.5 * roundoff(compute_dtype or dtype_name(tensor.dtype)))
    factors = 1 + size * (2 * generator.random(tensor.shape, np.float32) - 1)
    if tensor.dtype.kind == "c":
        return np.asarray(tensor * factors, tensor.dtype)
    wide = widened(tensor)
    return np.asarray(np.where(wide < MASKED_BELOW, wide, wide * factors), tensor.dtype)


def _on_other_levels(tensor: Array, bits: int, generator: np.random.Generator) -> Array:
    """With the errors of integers whose range is that of each row."""
    wide = widened(tensor)
    reach = np.abs(wide).max(-1, keepdims=True, initial=0, where=wide > MASKED_BELOW) if wide.ndim else np.abs(wide)
    return np.asarray(wide + reach / 2 ** (bits - 1) * (generator.random(wide.shape, np.float32) - 0.5), tensor.dtype)
