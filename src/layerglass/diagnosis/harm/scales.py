"""Causes that lie in a quantizer's scale: its calibration, and what has to share it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, is_numeric, numpy_dtype, widened
from layerglass.base.distance import MASKED_BELOW
from layerglass.base.printing import counted
from layerglass.diagnosis.harm.injection import Changes, Injector
from layerglass.diagnosis.harm.places import Place
from layerglass.diagnosis.harm.trials import Trial
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.locating.noise.ranges import limits
from layerglass.locating.noise.weights import Stored
from layerglass.runtimes.dataflow import Dataflow

# These only choose what is tried and how it is worded. A trial decides.
_TOO_WIDE = 4
"""Two bits are lost. Sound calibration on many inputs gives a range somewhat wider than any one of them needs."""
_TOO_NARROW = 1.5
_UNEVEN = 8
"""The smaller values that share a scale lose three bits."""
_FEW_CHANNELS = 0.02


class _Range(NamedTuple):
    low: float
    high: float
    steps: int

    def rounded(self, tensor: Array) -> Array:
        spacing = (self.high - self.low) / self.steps or 1.0
        return np.asarray((np.rint(tensor / spacing) * spacing).clip(self.low, self.high), tensor.dtype)


def calibration(injector: Injector, place: Place) -> Iterator[Trial]:
    """A calibration on the wrong data spoils many ranges, so all of them are fitted at once, and then this one."""
    for value, stored in _ranges(injector, place.steps).items():
        if not (misfit := _misfit(stored, injector.exact.tensor(value))):
            continue
        text = f"Its calibrated range is {misfit}. Calibrate again on inputs like these"
        text += " before you keep any layer in float."
        ranges = _ranges(injector, injector.steps)
        fitted = {value: _fitted(stored.steps, injector.exact.tensor(value)) for value, stored in ranges.items()}
        weights = {weight: _as_stored(load) for weight, load in injector.exact.weights.items()}
        everywhere: Changes = weights | {value: one.rounded for value, one in fitted.items()}
        yield Trial("calibration", text, "With every range fitted to the data", everywhere)
        here = {value: fitted[value].rounded}, {value: stored.rounded}
        yield Trial("calibration", text, "With this range fitted to the data", *here)
        return


def shared_scale(injector: Injector, place: Place) -> Iterator[Trial]:
    """One scale for a whole tensor, whose slices differ in size. Each axis is tried with a scale per slice."""
    joins = injector.rounded.canonical[place.step] in (Op.CONCAT, Op.STACK)
    for what, tensor, rounded, steps, put in _quantized_tensors(injector, place):
        for axis, peaks in _uneven_axes(tensor):
            sizes = peaks[peaks > 0]
            massive = int(np.count_nonzero(sizes > _UNEVEN * np.median(sizes)))
            if what != "weight" and not joins and 0 < massive <= max(_FEW_CHANNELS * peaks.size, peaks.size > 8):
                kind = "massive-channel"
                text = (
                    f"Its {what} has one scale, set by {counted(massive, 'massive channel')} of {peaks.size:,} on axis "
                    f"{axis}, up to {sizes.max() / np.median(sizes):,.0f} times the typical size. Leave it in float, "
                    "or move that size into the weights, as SmoothQuant does."
                )
            else:
                kind = "shared-scale"
                remedy = "Quantize the weights per channel" if what == "weight" else "Leave it in float"
                remedy = "Leave this step in float, or keep the parts apart" if joins else remedy
                text = (
                    f"Its {what} has one scale for values of different sizes: along axis {axis}, some are "
                    f"{_spread(peaks):,.0f} times as large as others. {remedy}."
                )
            repaired = put(_rounded_per_slice(tensor, axis, steps))
            yield Trial(kind, text, "With a scale for each index of that axis", repaired, put(rounded), {"axis": axis})


def _quantized_tensors(
    injector: Injector, place: Place
) -> Iterator[tuple[str, Array, Array, int, Callable[[Array], Changes]]]:
    """Each with its role, as it is exactly and as rounded, its number of steps, and how to put another in its place."""
    exact, flow = injector.exact, injector.rounded
    for value, stored in _ranges(injector, place.steps).items():
        tensor, is_read = exact.tensor(value), flow.producer[value] < place.step
        put = functools.partial(_replacing, value)
        yield "input" if is_read else "result", tensor, stored.rounded(tensor), stored.steps, put
    for step in place.steps:
        maker = flow.producer[flow.reads[step][0]]
        quantizer = maker if injector.feeds_products(maker) else step
        quantization, read = flow.trace.quantization.get(quantizer), flow.reads[quantizer][0]
        if quantization and quantization.input_step and flow.real[read] and read not in exact.grids:
            tensor = exact.tensor(read)
            recorded = _fitted(1, widened(flow.tensor(read)))
            own = _fitted(max(round((recorded.high - recorded.low) / quantization.input_step), 1), tensor)
            yield "input", tensor, own.rounded(tensor), own.steps, functools.partial(_reading, injector, quantizer)
        for weight in {exact.source[read] for read in exact.reads[step]} & exact.weights.keys():
            kept = exact.weights[weight]()
            if kept.at_limit is not None and kept.real.ndim > 1 and not np.ptp(kept.step):
                steps = max(round(np.ptp(kept.real) / float(kept.step.max())), 1)
                yield "weight", exact.tensor(weight), kept.real, steps, functools.partial(_replacing, weight)


def _ranges(injector: Injector, steps: list[int]) -> dict[int, _Range]:
    """The values that these steps round to a stored grid with one scale, or to whole numbers by hand."""
    flow, found = injector.rounded, {}
    for step in (step for step in steps if step in flow.trace.quantization):
        value = flow.steps[step].outputs[0]
        grid, dtype = flow.trace.grids.get(value), flow.values[value].dtype or ""
        if grid and grid.scale.size == 1 and "int" in dtype and flow.signal[value] and flow.sizes[value]:
            low, high = (end.item() for end in limits(grid, np.zeros((), numpy_dtype(dtype))))
            found[value] = _Range(low, high, round((high - low) / (abs(grid.scale.item()) or 1)))
    for step in (step for step in steps if step in flow.by_hand and flow.canonical[step] is Op.ROUND):
        if flow.signal[value := flow.steps[step].outputs[0]] and flow.sizes[value]:
            found[value] = _range_by_hand(flow, step)
    return found


def _range_by_hand(flow: Dataflow, step: int) -> _Range:
    """In levels, from the clamp before or after the rounding. Without one, the levels that are in use."""
    levels = widened(flow.tensor(made := flow.steps[step].outputs[0]))
    low, high = min(float(levels.min()), 0.0), max(float(levels.max()), 0.0)
    after = flow.consumers[made]
    shifted = [s for add in after if flow.canonical[add] is Op.ADD for s in flow.consumers[flow.outputs_of(add)[0]]]
    for clamp in (flow.producer[flow.reads[step][0]], *after, *shifted):
        if clamp != ABSENT and flow.canonical[clamp] is Op.CLIP:
            first = flow.tensor(flow.steps[clamp].inputs[0])
            bounds = [None if read == ABSENT else flow.tensor(read) for read in flow.steps[clamp].inputs[1:]]
            zero_point = float(np.median(widened(first) - levels)) if clamp in shifted else 0.0
            ends = [float(flow.take(clamp, [np.full_like(first, end), *bounds])[0].max()) for end in (-np.inf, np.inf)]
            if np.isfinite(ends).all():
                low, high = ends[0] - zero_point, ends[1] - zero_point
    return _Range(low, high, max(round(high - low), 1))


def _fitted(steps: int, tensor: Array) -> _Range:
    counted_in = np.isfinite(tensor) & (tensor > MASKED_BELOW)
    low, high = (float(end(tensor, where=counted_in, initial=0)) for end in (np.min, np.max))
    return _Range(low, high, steps)


def _misfit(stored: _Range, tensor: Array) -> str | None:
    needed = _fitted(stored.steps, tensor)
    has, needs = stored.high - stored.low, needed.high - needed.low
    is_probability = stored.low == 0 and abs(stored.high - 1) < 0.01  # That range is fixed, not calibrated.
    if has >= _TOO_WIDE * needs > 0 and not is_probability:
        return f"{has / needs:,.0f} times as wide as the data"
    return f"too narrow: the data is {needs / has:,.1f} times as wide" if needs >= _TOO_NARROW * has > 0 else None


def _uneven_axes(tensor: Array) -> list[tuple[int, Array]]:
    """Those whose slices differ most in size first, each with the largest size in each slice."""
    if not is_numeric(tensor) or tensor.ndim < 2:
        return []
    sizes = np.abs(tensor)
    axes = [(axis, sizes.max(_others(tensor, axis))) for axis in range(tensor.ndim) if tensor.shape[axis] > 1]
    uneven = [(axis, peaks) for axis, peaks in axes if peaks.size < tensor.size and _spread(peaks) >= _UNEVEN]
    return sorted(uneven, key=lambda entry: -_spread(entry[1]))[:2]


def _spread(peaks: Array) -> float:
    return float(peaks.max() / np.quantile(peaks[peaks > 0], 0.1, method="lower")) if peaks.any() else 1.0


def _rounded_per_slice(tensor: Array, axis: int, steps: int) -> Array:
    low, high = (end(tensor, _others(tensor, axis), keepdims=True, initial=0) for end in (np.min, np.max))
    spacing = np.where(high > low, (high - low) / steps, 1)
    return np.asarray(np.rint(tensor / spacing) * spacing, tensor.dtype)


def _others(tensor: Array, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(tensor.ndim) if other != axis)


def _as_stored(load: Callable[[], Stored]) -> Callable[[Array], Array]:
    """Read only when it is needed, since all weights together are large."""
    return lambda _: load().real


def _always(tensor: Array) -> Callable[[Array], Array]:
    return lambda _: tensor


def _replacing(value: int, tensor: Array) -> Changes:
    return {value: _always(tensor)}


def _reading(injector: Injector, step: int, tensor: Array) -> Changes:
    """Only this step reads the other tensor as its first input."""
    exact, node = injector.exact, injector.exact.steps[step]
    results = exact.take(
        step, [tensor, *(exact.tensor(value) if value != ABSENT else None for value in node.inputs[1:])]
    )
    return {value: _always(result) for value, result in zip(node.outputs, results, strict=True)}
