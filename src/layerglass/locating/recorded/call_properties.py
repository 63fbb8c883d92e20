"""Properties of a recorded call that follow from its own tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from layerglass.base.arrays import FLOAT32_ROUNDOFF, roundoff, widened
from layerglass.base.distance import relative_error
from layerglass.formats.calls import GRADIENTS, OPERATOR, Call, Slot
from layerglass.graph.operators import Op
from layerglass.locating.recorded.measure import ErrorMeter, floor_of, side_by_side, statistics_error, typical


def is_backward_of(backward: Call, forward: Call) -> bool:
    """Whether it is the backward pass of `forward` or of a module around it. A fault shows again there."""
    if forward.backward or not backward.module:
        return not forward.backward and backward.op == forward.op
    return f"{forward.module}.".startswith(f"{backward.module}.")


def scale_around(call: Call, parent: Call) -> float:
    """The size of the numbers that went into a result. One far smaller may be all rounding, as is the gradient of
    an attention key's bias, which is zero in exact arithmetic."""
    if call.inputs and call.canonical is Op.REDUCE_SUM and typical(call.inputs[0]) and call.outputs[0].size:
        return typical(call.inputs[0]) * math.sqrt(call.inputs[0].size / call.outputs[0].size)
    if call.kind != GRADIENTS:
        return max(map(typical, call.inputs[:1]), default=0.0) / (1 if call.backward else 4)
    siblings = (other for other in parent.children if other.kind == GRADIENTS and other.module == call.module)
    return max(typical(slot) for other in siblings for slot in other.outputs)


def is_rearranged(golden: Slot, suspect: Slot, error: float) -> bool:
    if not golden.checksum or not suspect.checksum or golden.checksum == suspect.checksum:
        return False
    same_ends = (golden.dtype, golden.shape, golden.max, golden.min) == (
        suspect.dtype, suspect.shape, suspect.max, suspect.min,
    )  # fmt: skip
    return same_ends and error <= 16 * FLOAT32_ROUNDOFF


def first_reader(module: Call, weight: Slot) -> Call:
    """The operator that computes with a weight, if operators were recorded."""
    ends = (weight.max, weight.min)

    def holds(slots: Sequence[Slot]) -> bool:
        return any((slot.max, slot.min) == ends for slot in slots)

    return next((c for c in module.walk() if c.kind == OPERATOR and holds(c.inputs) and not holds(c.outputs)), module)


def changes_nothing(call: Call) -> bool:
    if not call.inputs:
        return False
    taken, given = call.inputs[0], call.outputs[0]
    if taken.size != given.size or taken.finite != given.finite:
        return False
    cast = 1e-6 if taken.dtype == given.dtype else floor_of(taken, given)
    error = ErrorMeter().error(taken, given) if taken.shape == given.shape else statistics_error(taken, given)
    return error is not None and error <= cast


def is_finite(call: Call) -> bool:
    return not any(slot.broken for inner in (call, *call.walk()) for slot in inner.outputs)


def is_kink(golden: Slot, suspect: Slot, forward_error: float, allowed: float) -> bool:
    """Whether two gradients differ only where rounding has put a value on the other side of a ReLU or a maximum.

    About as large a share of the values lies that near the kink as the forward pass is off.
    """
    if not 0 < forward_error < math.inf or suspect.broken or (tensors := side_by_side(golden, suspect)) is None:
        return False
    own, theirs = map(widened, tensors)
    flipped = (own == 0) != (theirs == 0)
    count = int(np.count_nonzero(flipped))
    return 0 < count <= 2 + 4 * forward_error * own.size and relative_error(own[~flipped], theirs[~flipped]) <= allowed


def hidden_precision(golden: Call, suspect: Call, inputs_differ: bool) -> str | None:
    """The dtype in which a side computes inside the call, as under autocast or TF32. Its tensors need not show it.

    Where both use it, the same inputs round alike, but the least difference can tip a value the other way.
    """
    own, theirs = ((call.forward or call).precision for call in (golden, suspect))
    return max(filter(None, (own, theirs)), key=roundoff, default=None) if own != theirs or inputs_differ else None


def approximation_error(golden: Slot, suspect: Slot, exact: bool) -> float:
    """What approximate kernels are known to have changed in two tensors, or with `exact` off, in their statistics."""
    effects = [slot.approximation for slot in (golden, suspect) if slot.approximation]
    return sum(filter(math.isfinite, (effect.error if exact else effect.in_statistics for effect in effects)))


def hides_kernels(call: Call | None) -> bool:
    """Whether it takes or gives a result of compiled code that may hold approximate kernels."""
    slots = (*call.inputs, *call.outputs) if call else ()
    return any(slot.approximation and slot.approximation.error == math.inf for slot in slots)


def declared_error(call: Call, result: Slot) -> float:
    """What a narrow accumulator or an integer grid adds to a result, relative to its size.

    A running sum that is rounded after each of n terms is off by √(n/2) roundings. The longest axis stands in for n.
    """
    terms = max((length for slot in (*call.inputs, *call.parameters) for length in slot.shape), default=1)
    summing = roundoff(call.accumulator) * math.sqrt(terms / 2) if call.accumulator else 0.0
    return max(summing, result.grid.step / typical(result) if result.grid and typical(result) else 0.0)
