"""For a suspect that cannot run again: what its calibrated ranges do to a segment.

A model that can run again has all of that taken out instead.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.distance import MASKED_BELOW, ratio, relative_error
from layerglass.base.layouts import Layout
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.locating.anchors import Replay
from layerglass.locating.noise.ranges import cuts, limits, without_outliers
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import UNIFORM_ERROR, Grid


class InputGrid(NamedTuple):
    """The grid that a quantizer puts `value` on, perhaps after multiplying it by `factors`, as SmoothQuant does."""

    value: int
    spacing: float
    low: float
    high: float
    factors: Array | None

    def rounded(self, tensor: Array, layout: Layout) -> Array:
        """`tensor` is the value in the golden's layout."""
        factors = np.float32(1) if self.factors is None else layout.arrange(self.factors, tensor.shape)
        scaled = np.rint(tensor * factors / self.spacing) * self.spacing
        result = without_outliers(scaled, self.low, self.high, self.spacing) / factors
        return np.asarray(np.where(tensor > MASKED_BELOW, result, tensor), tensor.dtype)


def input_grid(flow: Dataflow, quantizer: int) -> InputGrid | None:
    """None if the flow can run again, or if each channel has its own grid."""
    made, value = flow.outputs_of(quantizer)[0], flow.source[flow.reads[quantizer][0]]
    grid = flow.trace.grids.get(made)
    if flow.can_rerun or grid is None or grid.scale.size > 1 or not grid.scale.item():
        return None
    factors, maker = None, flow.producer[value]
    if maker != ABSENT and flow.canonical[maker] is Op.MUL and len(flow.reads[maker]) == 2:
        scales, scaled = sorted(flow.reads[maker], key=flow.signal.__getitem__)
        is_smoothing = not flow.signal[scales] and flow.shapes[scaled] == flow.shapes[value]
        if is_smoothing and flow.numbers(scales).all() and flow.sizes[scales] > 1:
            value, factors = scaled, np.broadcast_to(widened(flow.numbers(scales)), flow.shapes[value])
    low, high = limits(grid, flow.tensor(made))
    return InputGrid(value, abs(grid.scale.item()), low.item(), high.item(), factors)


def with_outliers(replay: Replay, own: Array, counterpart: int, layout: Layout) -> tuple[Array, bool]:
    """The suspect's value in the golden's layout, and whether its range is too narrow for the golden's.

    The few values that a sound range cuts off are the golden's.
    """
    suspect = replay.suspect
    theirs = layout.arrange(suspect.numbers(counterpart), own.shape)
    if suspect.can_rerun or own.dtype.kind != "f":
        return theirs, False
    levels = suspect.levels_behind(counterpart)
    grid = suspect.trace.grids.get(levels)
    if grid is None or (grid.scale.size > 1 and suspect.shapes[levels] != suspect.shapes[counterpart]):
        return theirs, False
    parts = np.abs(grid.scale), *limits(grid, suspect.tensor(levels))
    spacing, low, high = (
        x.reshape(()) if x.size == 1 else layout.arrange(np.broadcast_to(x, suspect.shapes[levels]), own.shape)
        for x in parts
    )
    lower, upper = cuts(own, low, high, spacing)
    if lower is None:
        theirs = np.where((own < theirs) & (theirs < low + 1.5 * spacing), own, theirs)
    if upper is None:
        theirs = np.where((own > theirs) & (theirs > high - 1.5 * spacing), own, theirs)
    return theirs, any(cut and cut.saturates for cut in (lower, upper))


def unsimulated_error(replay: Replay, counterpart: int) -> float:
    """The rounding of those integer tensors inside a segment that the golden has no place for, each against its size.

    Such are a norm's variance, and a layer's input after it was scaled channel by channel.
    """
    suspect, errors = replay.suspect, []
    for step in suspect.cone([counterpart], replay.taken) if suspect.trace.grids and not suspect.can_rerun else ():
        made = suspect.outputs_of(step)[0]
        grid = suspect.trace.grids.get(made)
        is_quantizer = suspect.canonical[step] is Op.QUANTIZE
        if grid is None or made == suspect.levels_behind(counterpart) or not (is_quantizer or suspect.works[step]):
            continue
        given = input_grid(suspect, step) if is_quantizer else None
        is_read = given is not None and given.value in replay.taken
        if not (is_read or _is_simulated(replay, suspect.reads[step][0] if is_quantizer else made)):
            size = suspect.sketch(made).norm / math.sqrt(suspect.sizes[made] or 1)
            errors.append(min(ratio(UNIFORM_ERROR * float(np.abs(grid.scale).mean()), size), 1.0))
            errors += [_outliers(suspect, step, grid)] if is_quantizer else []
    return math.hypot(*errors)


def _outliers(suspect: Dataflow, quantizer: int, grid: Grid) -> float:
    """The error from the values that its range cuts off, as far as calibration explains them."""
    given = widened(suspect.numbers(suspect.reads[quantizer][0]))
    ends = limits(grid, suspect.tensor(suspect.outputs_of(quantizer)[0]))
    return relative_error(given, without_outliers(given, *ends, np.abs(grid.scale)))


def _is_simulated(replay: Replay, value: int) -> bool:
    """It is an anchor, or the result of a layer."""
    suspect = replay.suspect
    while value not in replay.taken and (step := suspect.producer[value]) >= 0 and suspect.reads[step]:
        if suspect.works[step]:
            return suspect.is_layer(step)
        value = suspect.reads[step][0]
    return True
