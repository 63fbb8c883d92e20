"""Finds a model's weights as real numbers: floats, a runtime's quantized weights, and those quantized by hand."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, dtype_name, is_float, roundoff, widened
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.locating.noise.blocks import StoredInBlocks
from layerglass.locating.noise.weights import Stored
from layerglass.runtimes.blocks import BlockWeight
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import QuantizedWeight, RealForms, StepError

_PACKINGS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")
_MOST_PER_WORD = 16
_SMALLEST_PACKED = 16
MOST_DEVIATIONS = 4
SUBNORMAL_FLOAT16 = 2.0**-23
"""Twice the smallest float16. Converters also raise what is smaller to 1e-7."""


def stored_weights(flow: Dataflow, forms: RealForms) -> dict[int, Callable[[], Stored]]:
    """By value. Each is read only when asked for."""
    found: dict[int, Callable[[], Stored]] = {
        index: functools.partial(_as_floats, flow, index)
        for index, value in enumerate(flow.values)
        if value.constant and is_float(value.dtype) and flow.sizes[index] and flow.consumers[index]
    }
    found |= {
        value: functools.partial(_by_hand, flow, value, levels) for value, levels in quantized_by_hand(flow).items()
    }
    found |= {value: functools.partial(_corrected, flow, value, size) for value, (_, size) in forms.corrected.items()}
    return found | {value: functools.partial(_dequantized, weight) for value, weight in forms.weights.items()}


class _StoredAsFloats(Stored):
    """`real` and `step` are made on demand, since a large weight is tested a part at a time."""

    def __init__(self, numbers: Array, dtype: str | None) -> None:
        self._numbers, self._dtype = numbers, dtype

    @property
    def numbers(self) -> Array:
        return self._numbers

    @functools.cached_property
    def real(self) -> Array:  # type: ignore[override]
        return np.asarray(widened(self._numbers), np.float32)

    @functools.cached_property
    def step(self) -> Array:  # type: ignore[override]
        """That of the largest numbers with each exponent, which also allows for cutting digits off."""
        least = np.float32(2 * SUBNORMAL_FLOAT16 * (self._dtype == "float16"))
        return np.abs(self.real) * np.float32(2 * roundoff(self._dtype)) + least

    def part(self, axis: int, start: int, stop: int) -> Stored:
        return _StoredAsFloats(self._numbers[(slice(None),) * axis + (slice(start, stop),)], self._dtype)


def _as_floats(flow: Dataflow, value: int) -> Stored:
    return _StoredAsFloats(np.asarray(flow.tensor(value)), flow.values[value].dtype)


def _corrected(flow: Dataflow, value: int, deviation: Array) -> Stored:
    """As if it were rounded so coarsely that half a step holds any such correction."""
    stored = _as_floats(flow, value)
    return Stored(stored.real, stored.step + np.float32(2 * MOST_DEVIATIONS) * deviation)


def _dequantized(load: Callable[[], QuantizedWeight | BlockWeight]) -> Stored:
    weight = load()
    if isinstance(weight, BlockWeight):
        return StoredInBlocks(*weight)
    levels = weight.levels.astype(np.float32)
    return Stored(weight.grid.real(levels), np.abs(weight.grid.scale), _at_limit(levels))


def _at_limit(levels: Array) -> Array:
    return (levels == levels.min()) | (levels == levels.max())


def quantized_by_hand(flow: Dataflow) -> dict[int, list[int]]:
    """Each matrix that the model's own code unpacks from stored integers, with the values that may hold its levels."""
    packed = {
        index
        for index, value in enumerate(flow.values)
        if value.constant and value.dtype in _PACKINGS and flow.sizes[index] >= _SMALLEST_PACKED
    }
    found: dict[int, list[int]] = {}
    for step, reads in enumerate(flow.reads if packed else ()):
        if step in flow.trace.quantization or not any(flow.signal[read] for read in reads):
            continue
        is_lookup = flow.canonical[step] is Op.GATHER
        for read in reads[:1] if is_lookup else reads if flow.is_product(step) else ():
            value = flow.whole(read)
            if flow.signal[value] or sum(length > 1 for length in flow.shapes[value]) < 2:
                continue
            steps = flow.cone([value], (), static=True)
            made = [made for inner in steps for made in flow.outputs_of(inner)]
            sources = packed.intersection([value, *(source for inner in steps for source in flow.reads[inner])])
            is_own = flow.trace.quantization.keys().isdisjoint(flow.cone([read], (), static=True))
            if is_own and any(flow.sizes[value] <= _MOST_PER_WORD * flow.sizes[source] for source in sources):
                found[value] = [one for one in (*sources, *made) if flow.sizes[one] == flow.sizes[value]]
    return found


def levels_of(flow: Dataflow, candidates: list[int]) -> int | None:
    """Of the values on the way from packed words to real numbers, the whole numbers with the smallest range."""
    whole = [(np.ptp(x), value) for value in candidates if np.array_equal(x := widened(flow.tensor(value)), np.rint(x))]
    return min(whole)[1] if whole else None


def _by_hand(flow: Dataflow, value: int, candidates: list[int]) -> Stored:
    """The spacing is measured, by moving each level by one. That holds for any scales, zero points and codebook."""
    source = levels_of(flow, candidates)

    def unpacked(levels: Any = None) -> Array:
        def known(wanted: int) -> Any:
            return levels if wanted == source and levels is not None else flow.given(wanted)

        return np.asarray(widened(flow.evaluate(value, known, lambda *_: None, exact=True)), np.float32)

    real = unpacked()
    if source is not None:
        with contextlib.suppress(StepError):
            levels = flow.tensor(source)
            high, low = levels == levels.max(), levels == levels.min()
            up, down = (
                np.abs(unpacked(np.where(end, levels, (widened(levels) + move).astype(levels.dtype))) - real)
                for end, move in ((high, 1), (low, -1))
            )
            return Stored(real, np.maximum(up, down), (up == 0) | (down == 0))
    return Stored(real, np.abs(real) * np.float32(2 * roundoff(flow.values[value].dtype)))


def label_of(flow: Dataflow, candidates: list[int]) -> str:
    source = levels_of(flow, candidates)
    bits = 8 if source is None else max(math.ceil(math.log2(float(np.ptp(widened(flow.tensor(source)))) + 1)), 1)
    return "int8" if bits in (7, 8) else f"{bits}-bit"


def rounding_steps(flow: Dataflow) -> list[int]:
    """The steps that round activations or weights to whole numbers, other than to use them as indices."""
    return [
        step
        for step, op in enumerate(flow.canonical)
        if op is Op.ROUND
        and step not in flow.trace.quantization
        and (flow.signal[made := flow.steps[step].outputs[0]] or flow.sizes[made] >= _SMALLEST_PACKED)
        and made != ABSENT
        and not any(
            flow.values[later].dtype == "int64" for reader in flow.consumers[made] for later in flow.outputs_of(reader)
        )
    ]


def is_narrow(tensor: Any) -> bool:
    return isinstance(tensor, np.ndarray) and roundoff(dtype_name(tensor.dtype)) > roundoff("float32")


def note_quantization_by_hand(golden: Dataflow, suspect: Dataflow) -> None:
    """A model that rounds as often as the other does so as part of its function."""
    rounding = rounding_steps(golden), rounding_steps(suspect)
    for flow, own, other in ((golden, *rounding), (suspect, *rounding[::-1])):
        noted = dict.fromkeys(own if len(own) > len(other) else (), "integers")
        for value, candidates in quantized_by_hand(flow).items():
            readers = [flow.producer[value]] if flow.producer[value] != ABSENT else flow.consumers[value]
            noted |= dict.fromkeys(readers, label_of(flow, candidates))
        flow.by_hand = noted
        flow.is_float32 &= not noted
