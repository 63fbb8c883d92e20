"""Tells from a recording's values that its float32 tensors hold 16-bit floats, or integers on a grid.

Programs often widen their tensors before they dump them. Only what holds for the run as a whole counts, so one layer
that wrongly rounds in a float32 model is still held to float32.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, numpy_dtype, roundoff
from layerglass.base.distance import MASKED_BELOW
from layerglass.formats.calls import Call, CallTree, Slot, ValueGrid

_NARROW = ("bfloat16", "float16")
_ON_A_GRID, _ROUND_NUMBERS, _WIDE = "int8", "round numbers", "float32"
_INTEGERS = re.compile(r"u?int([2-8]|16)")
_MOST_SAMPLED = 48
_FIRST_VALUES = 512
_LEAST_SHARE = 0.25
"""Of the results. Under mixed precision the norms and the residual sums stay in float32."""
_FEWEST_LEVELS, _MOST_LEVELS = 6, 256
_FLOAT32_SLACK = 2e-3
"""In steps: what float32 does to a level times a scale, and to a step that is measured from such numbers."""


def integer_bits(precision: str | None) -> int:
    """0 unless the precision is a type of integers."""
    found = _INTEGERS.fullmatch(precision or "")
    return int(found[1]) if found else 0


def infer_precisions(tree: CallTree) -> list[str]:
    """Gives the tensors the precisions that their values show, and returns those."""
    results = list(_computed_results(tree))
    sampled = [slot for _, slot in results[:: len(results) // _MOST_SAMPLED + 1]]
    shown = [kind for slot in sampled if (kind := _shown_by(slot)) != _ROUND_NUMBERS]
    found = [kind for kind in (*_NARROW, _ON_A_GRID) if _is_used_throughout(kind, shown)]
    if not found:
        return found
    # A golden is run on the model's inputs, so round numbers among those stay as they are.
    inputs = [slot for call in tree.root.children for slot in call.inputs if slot.dtype == _WIDE]
    kept = {slot.value for slot in inputs if _shown_by(slot) not in found}
    kept.update(slot.value for call in tree.root.walk() if call.precision == _WIDE for slot in call.outputs)
    kept.discard(None)
    known: dict[object, tuple[str, ValueGrid | None]] = {}
    for call in tree.root.walk():
        for slot in (*call.inputs, *call.parameters, *call.outputs):
            if slot.dtype == _WIDE and slot.load and not slot.grid and slot.value not in kept:
                key = slot if slot.value is None else slot.value
                if key not in known:
                    known[key] = _fitting(slot.load(), found)
                slot.dtype, slot.grid = known[key]
                if slot.dtype != _WIDE:
                    slot.load = functools.partial(_narrowed, slot.load, slot.dtype)
    for call, slot in results:
        if slot.grid and not call.precision:
            call.precision = _ON_A_GRID
    return found


def note_of(role: str, precisions: list[str]) -> list[str]:
    kinds = " and ".join(precisions)
    return [f"The {role}'s float32 tensors hold {kinds} values, so it is judged as {kinds}."] * bool(precisions)


def _computed_results(tree: CallTree) -> Iterator[tuple[Call, Slot]]:
    """The float32 results of the innermost forward calls. What a ReLU or a view only passes on says nothing new."""
    for call in tree.root.walk():
        if not call.outputs or not (slot := call.outputs[0]).load or slot.dtype != _WIDE:
            continue
        if call.children or call.backward or call.precision == _WIDE:
            continue
        if slot.max is None or not any(read.max == slot.max and read.size >= slot.size for read in call.inputs):
            yield call, slot


def _is_used_throughout(kind: str, shown: list[str]) -> bool:
    places = [place for place, one in enumerate(shown) if one == kind]
    return bool(places) and len(places) >= _LEAST_SHARE * len(shown) and 2 * (places[-1] - places[0] + 1) > len(shown)


def _shown_by(slot: Slot) -> str:
    values = _finite(slot.load() if slot.load else None)
    for dtype in _NARROW:
        if _holds(dtype, values):
            return dtype if _uses_every_digit(dtype, values) else _ROUND_NUMBERS
    return _ON_A_GRID if grid_of(values) else _WIDE


def _fitting(array: Array | None, precisions: list[str]) -> tuple[str, ValueGrid | None]:
    values = _finite(array)
    # Round numbers fit either type. The finer one claims less.
    fitting = [dtype for dtype in _NARROW if dtype in precisions and _holds(dtype, values)]
    if fitting and values.size and array is not None:
        dtype = fitting[0] if _uses_every_digit(fitting[0], values) else fitting[-1]
        return dtype if _holds(dtype, array[np.isfinite(array)]) else _WIDE, None
    return _WIDE, grid_of(values) if _ON_A_GRID in precisions else None


def _finite(array: Array | None) -> Array:
    """Flat, and without masks."""
    flat = np.zeros(0, np.float32) if array is None else array.reshape(-1)
    return flat[(flat > MASKED_BELOW) & (flat < np.inf)]


def _holds(dtype: str, values: Array) -> bool:
    with np.errstate(over="ignore"):
        parts = values[:_FIRST_VALUES], values
        return all(np.array_equal(part.astype(numpy_dtype(dtype)).astype(np.float32), part) for part in parts)


def _uses_every_digit(dtype: str, values: Array) -> bool:
    """Rounded floats use their last bit at every size. Integers, halves and the like use it at one size at most."""
    fractions, exponents = np.frexp(values[:: values.size // (64 * _FIRST_VALUES) + 1])
    return len(np.unique(exponents[fractions / roundoff(dtype) % 2 == 1])) > 1


def grid_of(values: Array) -> ValueGrid | None:
    """The evenly spaced levels that all the values lie on, if there are few of them."""
    if len(np.unique(values[:_FIRST_VALUES])) > _MOST_LEVELS:
        return None
    levels = np.unique(values).astype(np.float64)
    if not _FEWEST_LEVELS <= len(levels) <= _MOST_LEVELS:
        return None
    width, nearest = levels[-1] - levels[0], np.diff(levels).min()
    for parts in (1, 2, 3):  # A small tensor may have no two neighbouring levels.
        steps = round(parts * width / nearest)
        places = (levels - levels[0]) / width * steps
        if steps < _MOST_LEVELS and np.abs(places - np.rint(places)).max() < _FLOAT32_SLACK:
            return ValueGrid(float(width / steps), float(levels[0]), float(levels[-1]))
    return None


def _narrowed(load: Callable[[], Any], dtype: str) -> Array | None:
    array = load()
    return None if array is None else array.astype(numpy_dtype(dtype))
