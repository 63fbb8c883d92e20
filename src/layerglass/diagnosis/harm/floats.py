"""Causes that lie in a narrow float: large positions, a difference that cancels, and a long sum."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from layerglass.base.arrays import FLOAT32_ROUNDOFF, roundoff
from layerglass.base.distance import MASKED_BELOW, norm
from layerglass.diagnosis.harm.injection import Injector
from layerglass.diagnosis.harm.places import Place, precision_of
from layerglass.diagnosis.harm.trials import Trial
from layerglass.graph.operators import Op, plain_name
from layerglass.runtimes.dataflow import Dataflow

# These only choose what is tried and how it is worded. A trial decides.
_NEARBY = 6
"""Steps from a rounding to the sine, or to the difference, that makes it count."""
_CANCELS = 8
"""A difference that is this many times smaller than its terms has lost three bits."""
_LONG_SUM = 32


def narrow_float(injector: Injector, place: Place) -> Iterator[Trial]:
    """Each trial keeps some steps in float32, while all others round as they did."""
    exact, flow = injector.exact, injector.rounded
    dtype = precision_of(flow, place)
    if "float" not in dtype or roundoff(dtype) <= FLOAT32_ROUNDOFF:
        return

    def trial(kind: str, text: str, steps: list[int]) -> Trial:
        others = injector.rounding(injector.sizes.keys() - {*steps, *place.steps})
        return Trial(kind, text, "With that in float32", others, None, {"dtype": dtype})

    later = _nearby(exact, place.steps[-1])
    waves = [step for step in later if plain_name(exact.steps[step].op) in ("sin", "cos")]
    if waves or _rounds_positions(injector, place):
        what = "angles" if waves else "positions"
        text = f"It computes {what} in {dtype}, which is too coarse for large ones. Compute them in float32."
        yield trial("positions-in-16-bits", text, _steps_before(exact, waves, place))
    for step in later:
        if exact.canonical[step] in (Op.SUB, Op.ADD) and (factor := _cancellation(exact, step)) >= _CANCELS:
            text = (
                f"{exact.steps[step].name} takes the difference of values that are {factor:,.0f} times as large as it, "
                f"so mostly their rounding to {dtype} is left. Compute it and its terms in float32."
            )
            yield trial("cancellation", text, _steps_before(exact, [step], place))
            break
    additions = sum(flow.canonical[step] is Op.ADD for step in place.steps)
    if additions >= _LONG_SUM or any(step in flow.trace.accumulators for step in place.steps):
        terms = f"{additions:,} terms" if additions >= _LONG_SUM else "its products"
        yield trial("long-sum", f"It adds up {terms} in {dtype}, and rounds after each. Keep the sum in float32.", [])
    yield trial("low-precision", f"It needs more precision than {dtype}. Keep it in float32.", [])


def _nearby(flow: Dataflow, step: int) -> list[int]:
    """The step and those just after it, up to the next layer."""
    found, last = {step}, {step}
    for _ in range(_NEARBY):
        readers = {reader for one in last for made in flow.outputs_of(one) for reader in flow.consumers[made]}
        last = {reader for reader in readers - found if not flow.is_layer(reader)}
        found |= last
    return sorted(found)


def _steps_before(flow: Dataflow, ends: list[int], place: Place) -> list[int]:
    """These steps and the nearest that they are computed from, within the place's module."""
    scope = flow.steps[place.step].scope
    found, last = set(ends), set(ends)
    for _ in range(_NEARBY):
        makers = {flow.producer[read] for one in last for read in flow.reads[one]} - found
        last = {one for one in makers if one >= 0 and not flow.is_layer(one) and flow.steps[one].scope == scope}
        found |= last
    return sorted(found)


def _rounds_positions(injector: Injector, place: Place) -> bool:
    """Whole numbers that come from no activation, and that the format cannot hold."""
    exact = injector.exact
    for value in (exact.outputs_of(step)[0] for step in place.steps):
        if not exact.signal[value]:
            tensor = exact.tensor(value)
            if np.array_equal(tensor, np.rint(tensor)) and tensor.min(initial=0) > MASKED_BELOW:
                return True
    return False


def _cancellation(flow: Dataflow, step: int) -> float:
    result = flow.tensor(flow.outputs_of(step)[0])
    if result.dtype.kind != "f" or not (size := norm(result)):
        return 1.0
    return max(norm(np.broadcast_to(flow.tensor(read), result.shape)) for read in flow.reads[step]) / size
