"""For a suspect that cannot run again: gives the golden the suspect's own rounded weights.

Then the rounding of the weights is no longer noise that a fault could hide in. Only the rounding is carried over:
whatever else was done to a weight stays out of the golden, for the replay to find.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.locating.noise.counterparts import Counterpart, GoldenWeights
from layerglass.locating.noise.stored import is_narrow, levels_of, quantized_by_hand, stored_weights
from layerglass.locating.noise.weights import Fit, Stored
from layerglass.runtimes.dataflow import Dataflow, Uncertain
from layerglass.runtimes.trace import StepError

_GROUPS = (128, 64, 32, 16)


class WithSuspectWeights(Dataflow):
    """The golden. Its steps and values keep their numbers."""

    def __init__(self, golden: Dataflow, suspect: Dataflow) -> None:
        values, uncertain = list(golden.values), {}
        given = _counterparts(golden, suspect)
        for value, (load, found) in given.items():
            rounded = functools.cache(functools.partial(_with_rounding, golden, load, found))
            values[value] = dataclasses.replace(values[value], load=rounded)
            if (errors := found.restored.factor_error) is not None:
                shaken = functools.partial(_with_other_factors, rounded, found, errors)
                uncertain[value] = Uncertain(float(errors.mean()), shaken)
        trace = dataclasses.replace(golden.trace, graph=dataclasses.replace(golden.trace.graph, values=values))
        super().__init__(golden.model, golden.feeds, False, trace)
        self.original, self._suspect = golden, suspect
        self.shared_weights, self.uncertain = set(given), uncertain

    def retraced(self, replaced: Mapping[int, Array]) -> Dataflow | None:
        again = self.original.retraced(replaced)
        return again and WithSuspectWeights(again, self._suspect)


def with_suspect_weights(golden: Dataflow, suspect: Dataflow) -> Dataflow:
    """The golden as it is, if it rounds too or the suspect holds no rounding of its weights."""
    suspect.corrected = {bias: size for bias, (_, size) in suspect.real_forms().corrected.items()}
    if not golden.is_float32:
        return golden
    given = WithSuspectWeights(golden, suspect)
    return given if given.shared_weights else golden


def _counterparts(golden: Dataflow, suspect: Dataflow) -> dict[int, tuple[Callable[[], Stored], Counterpart]]:
    forms = suspect.real_forms()
    weights = GoldenWeights(golden, {})
    claims: dict[int, list[tuple[Callable[[], Stored], Counterpart]]] = defaultdict(list)
    unpacked = {v: functools.partial(_unpacked, suspect, v, found) for v, found in quantized_by_hand(suspect).items()}
    for value, load in (stored_weights(suspect, forms) | unpacked).items():
        is_float = suspect.values[value].constant and suspect.real[value] and value not in forms.weights
        if is_float and not is_narrow(suspect.tensor(value)):
            continue
        try:
            found = weights.counterpart(load())
        except StepError:
            continue
        # A weight that was moved further, as by GPTQ, is judged on its layer's result, against simulated rounding.
        if found and found.restored.fit is not Fit.MOVED and golden.values[found.value].constant:
            claims[found.value].append((load, found))
            if found.restored.damage:
                suspect.damage[value] = found.restored.damage
    return {
        value: first
        for value, (first, *others) in claims.items()
        if _has_one_use(golden, value) and all(np.array_equal(load().real, first[0]().real) for load, _ in others)
    }


def _unpacked(suspect: Dataflow, value: int, candidates: list[int]) -> Stored:
    """A weight that recorded steps unpack. Its spacing is fitted to each group of integers. Raises StepError."""
    real = np.asarray(widened(suspect.tensor(value)), np.float32)
    if (source := levels_of(suspect, candidates)) is None:
        raise StepError("its integers were not recorded")
    levels = widened(suspect.tensor(source)).reshape(real.shape)
    for axis in (-1, -2):
        own, whole = (np.moveaxis(x, axis, -1) for x in (real, levels))
        for size in (size for size in (own.shape[-1], *_GROUPS) if not own.shape[-1] % size):
            numbers, integers = (x.reshape(-1, size) - x.reshape(-1, size).min(1, keepdims=True) for x in (own, whole))
            step = numbers.max(1, keepdims=True) / np.maximum(integers.max(1, keepdims=True), 1)
            if size > 2 and (np.abs(numbers - integers * step) <= step / 4).all():
                steps = np.moveaxis(np.broadcast_to(step, numbers.shape).reshape(own.shape), -1, axis)
                return Stored(real, steps, (levels == levels.min()) | (levels == levels.max()))
    raise StepError("its levels are not evenly spaced")


def _has_one_use(golden: Dataflow, weight: int) -> bool:
    """A table that is also the head's matrix may be rounded in one of those places only."""
    uses, stack = set(), [weight]
    while stack:
        for step in golden.consumers[stack.pop()]:
            made = golden.outputs_of(step)
            if golden.works[step] or any(golden.signal[value] for value in made):
                is_backward = golden.trace.backward_from is not None and step >= golden.trace.backward_from
                uses |= set() if is_backward else {golden.canonical[step]}
            else:
                stack += made
    return len(uses) == 1


def _with_rounding(golden: Dataflow, load: Callable[[], Stored], found: Counterpart) -> Array:
    own, real, restored = golden.tensor(found.value), load().real, found.restored
    if restored.fit is Fit.ROUNDED and restored.factor_error is None:
        return _in_golden_order(real, own, found)
    arranged = found.arranged(widened(own))
    if restored.factor_error is None:
        return _in_golden_order(arranged + (real - restored.tensor), own, found)
    # The golden applies the factors in a step of its own, such as a norm, unless they are a fault.
    ratios = np.divide(real, restored.tensor, out=np.ones_like(real), where=restored.tensor != 0)
    return _in_golden_order(arranged * ratios, own, found)


def _in_golden_order(stored: Array, own: Array, found: Counterpart) -> Array:
    result = np.empty(own.size, own.dtype)
    result[found.arranged(np.arange(own.size).reshape(own.shape)).reshape(-1)] = stored.reshape(-1)
    return result.reshape(own.shape)


def _with_other_factors(
    rounded: Callable[[], Array], found: Counterpart, errors: Array, chance: np.random.Generator
) -> Array:
    weight = rounded()
    factors = 1 + errors * chance.choice((-1.0, 1.0), errors.shape)
    return _in_golden_order(found.arranged(weight) * factors, weight, found)
