"""Finds a fault that one norm hides between two recorded tensors: in one slice, or as a slope or an offset.

The tests are those of a live comparison. No step can run again here, so the noise to expect is not simulated. It is
what the call inherits, or what is spread evenly over its result, whichever is larger.
"""

from __future__ import annotations

import math

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.distance import comparable, compared_positions, gain, norm
from layerglass.formats.calls import OPERATOR, Call, Slot
from layerglass.locating.noise.residual import Excess, excess, threshold
from layerglass.locating.recorded.measure import JUMP, paired, side_by_side

_UNIFORM = math.sqrt(3)
"""The largest of uniform errors, over their root mean square."""


def new_pattern(own: Call, call: Call, golden: Slot, suspect: Slot, unit: float, inherited: float) -> str:
    """Words for what rounding to `unit` does not explain in a result, and its inputs do not show. Else empty."""
    if any((read.max, read.min) == (suspect.max, suspect.min) for read in call.inputs) and call.kind == OPERATOR:
        return ""  # It only moves values about.
    found = _tested(golden, suspect, max(unit / _UNIFORM, inherited))
    # A call may amplify one token's error as much as a whole tensor's. One standard deviation is always there.
    if found.ratio <= JUMP / threshold(1):
        return ""
    reads = [pair for pair in paired(own.inputs, call.inputs) if "float" in pair[0].dtype]
    return found.text if all(found.ratio > JUMP * _tested(*pair, unit / _UNIFORM).ratio for pair in reads) else ""


def _tested(golden: Slot, suspect: Slot, noise: float) -> Excess:
    tensors = side_by_side(golden, suspect)
    if tensors is None or not golden.size or tensors[0].dtype.kind == "c" or tensors[1].dtype.kind == "c":
        return Excess(0.0)
    own, theirs = map(widened, tensors)
    noise = max(noise, _even_noise(own, theirs))
    # The rounding of a weight repeats in every token, so all the errors of a slice may be one draw.
    steady = own + noise * norm(comparable(own, theirs)[0]) / math.sqrt(own.size)
    return excess(own, theirs, [steady], _UNIFORM * noise)


def _even_noise(own: Array, theirs: Array) -> float:
    """The relative error of a typical row or column, without slope and offset. A local fault does not widen it."""
    if (kept := compared_positions(own, theirs)) is not None:
        own, theirs = np.where(kept, own, 0), np.where(kept, theirs, 0)
    rest = theirs - gain(own, theirs) * own
    width = own.shape[-1] if own.ndim else 1
    squares = [np.square(x.reshape(-1, width), dtype=np.float64) for x in (rest - rest.mean(), own)]
    sums = [[x.sum(axis) for x in squares] for axis in (0, 1)]
    medians = [np.median(errors[sizes > 0] / sizes[sizes > 0]) for errors, sizes in sums if sizes.any()]
    return math.sqrt(min(medians, default=0.0))
