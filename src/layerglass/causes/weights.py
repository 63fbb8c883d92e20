"""Hypotheses that a stored tensor was changed on its way into the suspect.

Where the suspect's tensor was found, a change is checked against it. Where it was folded or quantized out of
sight, each change is tried on the golden's.
"""

from __future__ import annotations

import cmath
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import FLOAT32_ROUNDOFF, Array, as_numbers, is_complex, numpy_dtype, widened
from layerglass.base.distance import gain, norm, relative_error
from layerglass.base.printing import number
from layerglass.causes.number_fit import fit
from layerglass.causes.orders import find_order, named_orders
from layerglass.causes.scene import Guess, Hypothesis, Scene, Weight
from layerglass.locating.noise.unrounded import Unrounded

_MOST_UNSEEN = 4
_MOST_NEIGHBOURS = 8


class Change(NamedTuple):
    kind: str
    text: str
    """Follows "The weight NAME"."""
    tensor: Array
    details: dict[str, Any]


def weight_hypothesis(changes: Callable[[Scene, Weight], Iterator[Change]]) -> Hypothesis:
    @functools.wraps(changes)
    def guesses(scene: Scene) -> Iterator[Guess]:
        others = {weight.value: weight.suspect for weight in scene.weights[1:] if weight.suspect is not None}
        too = f" {scene.weights[1].name} differs too." if others else ""
        for weight in scene.weights[:1] or _unseen(scene):
            for change in changes(scene, weight):
                if weight.suspect is None or _is_suspects(weight, change.tensor):
                    result = scene.golden.result_if({}, {**others, weight.value: change.tensor})
                    text = f"The weight {weight.name} {change.text}.{too}"
                    if weight.suspect is None:
                        text = f"The suspect's counterpart of the weight {weight.name} {change.text}."
                    yield Guess(change.kind, text, result, {"weight": weight.name, **change.details})

    return guesses


def _is_suspects(weight: Weight, tensor: Array) -> bool:
    assert weight.suspect is not None
    close = max(8 * FLOAT32_ROUNDOFF, 2 * weight.roundoff)
    first = np.s_[: 1 + 4096 * len(tensor) // tensor.size]  # Most changes fail on the first rows.
    if relative_error(weight.suspect[first], tensor[first]) > max(10 * close, 0.1):
        return False
    return relative_error(weight.suspect, tensor) <= min(close, relative_error(weight.suspect, weight.golden) / 3)


def _unseen(scene: Scene) -> list[Weight]:
    """The golden's weights, less those of which the suspect has a copy."""
    flow = scene.golden.flow
    held = [norm(widened(op.inputs[i])) for op in scene.suspect.operations for i in op.weights]
    copies = [widened(op.inputs[i]).ravel() for op in scene.suspect.operations for i in op.weights]
    found = {}
    for operation in scene.golden.operations:
        for position in operation.weights:
            value, tensor = operation.node.inputs[position], as_numbers(operation.inputs[position])
            flat = widened(tensor)
            size = norm(flat)
            alike = (x for x, other in zip(copies, held, strict=True) if math.isclose(size, other, rel_tol=1e-2))
            if tensor.ndim > 1 or not any(x.size == flat.size and relative_error(flat, x) < 5e-3 for x in alike):
                found[value] = Weight(value, flow.values[flow.source[value]].name, tensor, None, 0.0)
    return sorted(found.values(), key=lambda weight: -weight.golden.size)[:_MOST_UNSEEN]


@weight_hypothesis
def rearranged(scene: Scene, weight: Weight) -> Iterator[Change]:
    own = weight.golden
    if is_complex(own):
        yield Change("weight-conjugated", "is the complex conjugate of the golden's", own.conj(), {})
    axes = [axis for axis, size in enumerate(own.shape) if size > 1]
    for first, second in itertools.combinations(axes, 2):
        swapped = np.swapaxes(own, first, second)
        details = {"axes": [first, second]}
        if swapped.shape == own.shape:
            how = "transposed" if len(axes) == 2 else f"with its axes {first} and {second} swapped"
            yield Change("weight-transposed", f"is the golden's weight, {how}", swapped, details)
        else:
            text = "is the golden's weight, reshaped where it had to be transposed"
            yield Change("weight-transposed", text, swapped.reshape(own.shape), details)
            yield Change("weight-transposed", text, np.swapaxes(own.reshape(swapped.shape), first, second), details)
    for order in ((2, 3, 1, 0), (0, 2, 3, 1)) if own.ndim == 4 else ():
        text = f"is the golden's weight in the axis order {order}, reshaped where it had to be transposed"
        yield Change("weight-transposed", text, own.transpose(order).reshape(own.shape), {"axes": list(order)})
    kernel = tuple(axis for axis in axes if axis >= 2)
    for flipped in dict.fromkeys(filter(None, (kernel, *((axis,) for axis in axes), tuple(axes)))):
        where = "with its kernel flipped" if flipped == kernel else f"flipped along {_axes(own, flipped)}"
        if own.ndim == 4 and flipped == (1,) and own.shape[1] == 3:
            where = "with its 3 input channels reversed, as when one side takes RGB and the other BGR"
        yield Change(
            "weight-flipped", f"is the golden's weight, {where}", np.flip(own, flipped), {"axes": list(flipped)}
        )
    for axis, shift in itertools.product(axes[:2], (1, -1)):
        text = f"is the golden's weight, shifted by one place along {_axes(own, (axis,))}"
        shifted = np.roll(own, shift, axis)
        if weight.suspect is not None and own.shape[axis] > 4:  # What comes in at the end may be anything.
            end = min(shift, 0)
            np.moveaxis(shifted, axis, 0)[end] = weight.suspect.take(end, axis)
        yield Change("weight-shifted", text, shifted, {"axis": axis, "places": shift})


def _axes(tensor: Array, axes: tuple[int, ...]) -> str:
    sizes = " and ".join(f"{tensor.shape[axis]:,}" for axis in axes)
    return f"its {'axes' if axes[1:] else 'axis'} of {sizes}"


@weight_hypothesis
def reordered(scene: Scene, weight: Weight) -> Iterator[Change]:
    own, theirs = weight.golden, weight.suspect
    if theirs is not None and not math.isclose(norm(widened(own)), norm(widened(theirs)), rel_tol=0.02):
        return
    for axis in [axis for axis, size in enumerate(own.shape) if size > 1][:2]:
        orders = named_orders(own.shape[axis], False) if theirs is None else [find_order(own, theirs, axis)]
        for order in orders:
            if len(set(order.rows.tolist())) == len(order.rows):
                details = {"axis": axis, **order.details}
                yield Change(
                    "weight-reordered", f"is the golden's weight, {order.text}", own.take(order.rows, axis), details
                )


@weight_hypothesis
def another_weight(scene: Scene, weight: Weight) -> Iterator[Change]:
    flow, own = scene.golden.flow, weight.golden
    source = flow.source[weight.value]
    alike = [
        value
        for value, stored in enumerate(flow.values)
        if stored.constant and value != source and flow.real[value] and flow.shapes[value] == flow.shapes[source]
    ]
    alike.sort(key=lambda value: abs(value - source))
    for value in alike[: _MOST_NEIGHBOURS if weight.suspect is None else None]:
        other = flow.tensor(value)
        if weight.suspect is not None:
            corner = weight.suspect.flat[0] if own.size == other.size else other.flat[0]
            if not cmath.isclose(corner, other.flat[0], rel_tol=0.05, abs_tol=20 * weight.roundoff * abs(own.flat[0])):
                continue
        moved = other if source == weight.value else scene.golden.value_if(weight.value, {}, {source: other})
        if moved is not None and (moved != moved.flat[0]).any():
            name = flow.values[value].name
            text = f"holds the golden's {name} instead of its {flow.values[source].name}"
            yield Change("weight-swapped", text, moved, {"other": name})


@weight_hypothesis
def rescaled(scene: Scene, weight: Weight) -> Iterator[Change]:
    own = as_numbers(weight.golden)
    for offset in (1.0, -1.0):
        text = f"is the golden's weight {'plus' if offset > 0 else 'minus'} one, as when a gain is stored as 1 + w"
        yield Change("weight-shifted", text, own + offset, {"offset": offset})
    if weight.suspect is None:
        yield from _fitted(scene, weight)
        return
    theirs = as_numbers(weight.suspect)
    for factor in _roundest(gain(own, theirs)):
        yield _scaled(scene, own, factor, number(factor))
    for offset in _roundest(float(np.mean((theirs - own).real, dtype=np.float64))):
        yield _offset(own, offset, number(offset))
    for axis in range(own.ndim) if sum(size > 1 for size in own.shape) > 1 else ():
        others = tuple(other for other in range(own.ndim) if other != axis)
        products, squares = ((own.conj() * x).real.sum(others, float, keepdims=True) for x in (theirs, own))
        factors = np.nan_to_num(products / squares, nan=1)
        if own.size >= 4 * factors.size and factors.min() > 0:
            low, high = float(factors.min()), float(factors.max())
            text = f"is the golden's weight with each channel scaled by its own factor, from {low:.5g} to {high:.5g}"
            if own.ndim > 2 and not axis:
                text += ", as when a BatchNorm with another epsilon or other statistics is folded in"
            yield Change("weight-scaled", text, own * factors, {"axis": axis, "factors": [low, high]})


def _roundest(value: float) -> list[float]:
    return [x for x in dict.fromkeys(float(f"{value:.{digits}g}") for digits in range(1, 9)) if x and math.isfinite(x)]


def _fitted(scene: Scene, weight: Weight) -> Iterator[Change]:
    own = weight.golden
    if own.ndim == 1 and not scene.rounds and not any(op.weights for op in scene.suspect.operations):
        return  # Scaling a gain is scaling the result, and the suspect shows no weight to blame for that.
    if found := fit(scene, lambda factor: scene.golden.result_if({}, {weight.value: own * factor}), 1.0, 1.5):
        yield _scaled(scene, own, found.value, found.text)
    step = float(own.std())
    if found := fit(scene, lambda offset: scene.golden.result_if({}, {weight.value: own + offset}), 0.0, step):
        yield _offset(own, found.value, found.text)


def _scaled(scene: Scene, own: Array, factor: float, text: str) -> Change:
    flow = scene.suspect.flow
    quantization = (flow.rounded if isinstance(flow, Unrounded) else flow).trace.quantization
    if own.ndim > 1 and any(quantization[step].weights for step in scene.suspect.steps if step in quantization):
        sentence = f"dequantizes to {text} times the golden's weight: its quantization scale is wrong by that factor"
        return Change("quantization-scale", sentence, own * factor, {"factor": factor})
    return Change("weight-scaled", f"is {text} times the golden's weight", own * factor, {"factor": factor})


def _offset(own: Array, offset: float, text: str) -> Change:
    return Change("weight-shifted", f"is the golden's weight with {text} added to it", own + offset, {"offset": offset})


@weight_hypothesis
def rounded(scene: Scene, weight: Weight) -> Iterator[Change]:
    own = widened(weight.golden)
    if scene.judgement.error > 0.5:
        return
    for dtype in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"):
        tensor = own.astype(numpy_dtype(dtype)).astype(own.dtype)
        yield Change("weight-rounded", f"is the golden's weight, rounded to {dtype}", tensor, {"dtype": dtype})
    if weight.suspect is None:
        return
    theirs = widened(weight.suspect)
    levels = np.unique(theirs)
    if 2 < len(levels) <= own.size / 4:
        spacing = float(np.diff(levels).min())
        spacing = float(np.ptp(levels)) / round(float(np.ptp(levels)) / spacing)
        tensor = levels[0] + np.rint((own - levels[0]) / spacing) * spacing
        tensor = np.where(np.abs(theirs - own) <= 0.501 * spacing, theirs, tensor)  # Ties go either way.
        text = f"is the golden's weight, rounded to steps of {spacing:.3g} ({len(levels):,} levels)"
        yield Change("weight-rounded", text, tensor, {"step": spacing, "levels": len(levels)})
    for bits, axis in itertools.product((8, 4), range(min(own.ndim, 2))):
        others = tuple(other for other in range(own.ndim) if other != axis)
        steps = np.abs(own).max(others, keepdims=True) / (2 ** (bits - 1) - 1)
        text = f"is the golden's weight, rounded to int{bits} by channel"
        yield Change("weight-rounded", text, np.rint(own / steps) * steps, {"dtype": f"int{bits}"})


@weight_hypothesis
def cut(scene: Scene, weight: Weight) -> Iterator[Change]:
    if weight.suspect is None:
        return
    own, theirs = as_numbers(weight.golden), as_numbers(weight.suspect)
    zeroed = (theirs == 0) & (own != 0)
    if (count := int(zeroed.sum())) > 0 and theirs.any():
        text = f"is the golden's weight with {count:,} of its {own.size:,} values set to zero"
        yield Change("weight-zeroed", text, np.where(zeroed, 0, own), {"count": count})
    own, theirs = widened(own), widened(theirs)
    low, high = float(theirs.min()), float(theirs.max())
    if low < high:
        text = f"is the golden's weight, clipped to the range from {low:.4g} to {high:.4g}"
        yield Change("weight-clipped", text, own.clip(low, high), {"range": [low, high]})


@weight_hypothesis
def never_loaded(scene: Scene, weight: Weight) -> Iterator[Change]:
    if weight.suspect is None:
        return
    own, theirs = (widened(x).astype(np.float64).ravel() for x in (weight.golden, weight.suspect))
    if theirs[0] in (0, 1) and (as_numbers(weight.suspect) == theirs[0]).all():
        kind, filling = ("weight-not-loaded", "ones") if theirs[0] else ("weight-zeroed", "zeros")
        yield Change(kind, f"is all {filling}, as if it was never loaded", weight.suspect, {"value": float(theirs[0])})
        return
    chance = 4 / math.sqrt(own.size)
    unrelated = own.size >= 64 and abs(np.corrcoef(own, theirs)[0, 1]) < chance
    if not unrelated or relative_error(np.sort(own), np.sort(theirs)) <= max(1e-5, 2 * weight.roundoff):
        return
    if weight.roundoff <= FLOAT32_ROUNDOFF and np.isin(theirs[:256], own).mean() > 0.5:
        return  # Many are the golden's values, in other places.
    spread, bound = theirs.std(), np.abs(theirs).max()
    kurtosis = np.mean((theirs / spread) ** 4)
    if abs(theirs.mean()) < chance * spread:
        if abs(kurtosis - 1.8) < 0.02 + 2 * chance and bound < 3**0.5 * spread * (1.01 + chance):
            drawn = f"uniform within ±{bound:.3g}"
        elif abs(kurtosis - 3) < 0.02 + 5 * chance:
            drawn = f"normal with a deviation of {spread:.2g}"
        else:
            return
        text = f"is unrelated to the golden's and {drawn}, like a fresh initialization that no checkpoint replaced"
        yield Change("weight-not-loaded", text, weight.suspect, {"distribution": drawn})
