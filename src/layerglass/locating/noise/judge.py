"""Decides whether rounding explains the difference between a golden value and a suspect one."""

from __future__ import annotations

import functools
import math
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from layerglass.base.arrays import (
    APPROXIMATE_KERNELS,
    FLOAT32_FLOOR,
    FLOAT32_ROUNDOFF,
    PLAIN_FLOAT32,
    Array,
    as_numbers,
    finite,
    roundoff,
)
from layerglass.base.distance import gain, relative_error, without_padding
from layerglass.base.layouts import Layout
from layerglass.graph import ABSENT
from layerglass.locating.anchors import Anchor, Replay
from layerglass.locating.noise.corrections import corrected_in, drawn_corrections, fitted_correction
from layerglass.locating.noise.recorded_grids import unsimulated_error, with_outliers
from layerglass.locating.noise.residual import Excess, excess
from layerglass.locating.noise.rounding import Rounding, Shadow, magnification
from layerglass.runtimes.dataflow import Dataflow, Uncertain
from layerglass.runtimes.trace import StepError

_STEADY_FACTOR = 2e-6
# How many times its simulated noise a whole tensor may be off. benchmarks/margins.py measures what healthy steps need.
_FLOAT_MARGIN = 6.0
_NARROW_MARGIN = 4.0  # For 16-bit floats, once a tensor is large enough for its noise to vary little.
_STEADY_SIZE = 512
_QUANTIZED_MARGIN = 2.5  # Tighter, since this noise is simulated more faithfully and is large to begin with.
_COARSE = 0.01
_FITTED = 3e-3
"""What may be left in a channel once its weight's factors and its bias's correction are both fitted."""
_AMPLIFIED = 3
"""How much more than their own size the roundings that are not simulated may make of a result."""
_MOST_SIMULATIONS = 4
_BEYOND_DOUBT = 1000
"""With no simulation to go by, only an error this many times the format's floor is taken for a fault."""


@dataclass(frozen=True, slots=True)
class Judgement:
    error: float
    expected: float
    """What rounding alone would give."""
    allowed: float
    passed: bool
    precision: str = "float32"
    only_padding_differs: bool = False
    inherited: bool = False
    """The two differ because of an earlier fault, so nothing is known of the steps between."""
    unknown: bool = False
    """The rounding could not be simulated, so the steps between are not compared."""
    pattern: str = ""
    """What gives the difference away, if its size alone does not."""

    def anchor(self, counterpart: int, layout: Layout, verifies: bool = True) -> Anchor:
        blames = not (self.passed or self.inherited or self.unknown)
        return Anchor(counterpart, layout, self.error, self.expected, verifies and self.passed, self.precision, blames)


class Judge:
    def __init__(self, tolerance: float | None) -> None:
        """A `tolerance` replaces the expected noise."""
        self.tolerance = tolerance

    def weigh(self, replay: Replay, value: int, counterpart: int, layout: Layout) -> Judgement:
        """Raises StepError."""
        own = replay.tensor(value)
        theirs = layout.arrange(replay.suspect.numbers(counterpart), own.shape)
        error = relative_error(own, theirs)
        if self.tolerance is not None:
            return self._excusing_padding(replay, own, theirs, Judgement(error, self.tolerance, self.tolerance, False))
        if not replay.golden.real[value]:
            return self._excusing_padding(replay, own, theirs, Judgement(error, 0.0, 0.0, False))
        dtype = replay.suspect.values[counterpart].dtype or "float32"
        if error <= PLAIN_FLOAT32 or (error <= roundoff(dtype) and excess(own, theirs, [], roundoff(dtype)).ratio <= 1):
            plain = max(PLAIN_FLOAT32, roundoff(dtype))
            return Judgement(
                error, max(roundoff(dtype), error), plain, True, dtype if plain > PLAIN_FLOAT32 else "float32"
            )
        return self._excusing_padding(replay, own, theirs, _calibrated(replay, value, counterpart, layout, error))

    def accuse(self, replay: Replay, value: int, counterpart: int, layout: Layout) -> Judgement:
        """As `weigh`, with a second look before a fault is declared.

        A noisy anchor may sit a small step early or late, say before a bias, so the pair is also judged without it.
        """
        first = self.weigh(replay, value, counterpart, layout)
        golden = replay.golden
        roots = {read for step in golden.cone([value], replay.anchors) for read in golden.reads[step]} | {value}
        anchors = {root: replay.anchors[root] for root in roots if root in replay.anchors}
        noisy = {
            root: anchor
            for root, anchor in anchors.items()
            if anchor.verifies and anchor.error > PLAIN_FLOAT32 and golden.producer[root] != ABSENT
            if not corrected_in(replay.suspect, replay.suspect.producer[anchor.counterpart])  # Its bias is in it.
        }
        if first.passed or not noisy or self.tolerance is not None:
            return first
        try:
            for root in noisy:
                replay.release(root)
            replay.forget_tensors()
            second = self.weigh(replay, value, counterpart, layout)
        finally:
            for root, anchor in noisy.items():
                replay.anchor(root, anchor)
            replay.forget_tensors()
        return second if second.passed else first

    @staticmethod
    def _excusing_padding(replay: Replay, own: Array, theirs: Array, found: Judgement) -> Judgement:
        if found.passed or (found.error <= found.allowed and not found.unknown):
            return Judgement(found.error, found.expected, found.allowed, True, found.precision)
        if replay.padding is not None and (real := without_padding(own, replay.padding)) is not None:
            error = relative_error(real, without_padding(theirs, replay.padding))  # type: ignore[arg-type]
            if error <= min(found.allowed, found.error / 2):
                return Judgement(error, found.expected, found.allowed, True, found.precision, True)
        return found


def rounding_of(replay: Replay, value: int, counterpart: int) -> tuple[Rounding, list[int]]:
    """The rounding on both sides of a segment, and the golden's steps in it."""
    golden, suspect = replay.golden, replay.suspect
    steps = golden.cone([value], replay.anchors, static=not golden.signal[value])
    rounding = Rounding()
    rounding.include(
        suspect, suspect.cone([counterpart], replay.taken, static=not suspect.signal[counterpart]), counterpart
    )
    if grid := suspect.trace.grids.get(counterpart):
        rounding.output_step = float(grid.scale.max())
        last = suspect.trace.quantization.get(suspect.producer[counterpart])
        if last and last.result == rounding.result and not suspect.can_rerun:
            rounding.result = None  # It would be applied to the golden's layer, before a norm that was folded into it.
    if not golden.is_float32:
        own = Rounding()
        own.include(golden, steps, value)
        rounding.dtype = max(rounding.dtype, own.dtype, key=roundoff)
        rounding.table_dtype = max(rounding.table_dtype, own.table_dtype, key=roundoff)
        rounding.stored_dtype = max(rounding.stored_dtype, own.stored_dtype, key=roundoff)
        if own.label and not rounding.label:
            rounding.label = own.label
            # It has integers where errors would be put in, so its weights' error is passed straight on.
            # Its activations, which have at least as many bits, are taken to add as much again.
            rounding.assumed = math.sqrt(2) * math.hypot(*own.weights.values())
    rounding.include_inexact(golden, steps)
    if not suspect.signal[counterpart]:
        rounding.include_tables(suspect, suspect.cone([counterpart], (), static=True))
    return rounding, steps


def _calibrated(replay: Replay, value: int, counterpart: int, layout: Layout, error: float) -> Judgement:
    """What calibration rightly does to the value is taken out first, so that it excuses nothing else."""
    own, suspect, bias = replay.tensor(value), replay.suspect, ABSENT
    theirs, saturates = with_outliers(replay, own, counterpart, layout)
    if suspect.corrected and (fit := fitted_correction(replay, counterpart, layout, theirs - own)):
        bias, theirs = fit[0], theirs - fit[1]
    rest = relative_error(own, theirs) if bias != ABSENT or not suspect.can_rerun else error
    found = _simulated(replay, (value, counterpart, layout), theirs, rest, bias, saturates)
    if not found.passed or not rest < error:
        return found
    taken_out = math.sqrt(error**2 - rest**2)
    return Judgement(error, math.hypot(found.expected, taken_out), found.allowed + taken_out, True, found.precision)


def _simulated(
    replay: Replay, pair: tuple[int, int, Layout], theirs: Array, error: float, bias: int, saturates: bool
) -> Judgement:
    """The correction of `bias` is no longer in `theirs`."""
    golden, (value, counterpart, _) = replay.golden, pair
    rounding, steps = rounding_of(replay, value, counterpart)
    if saturates:  # What the input's range cuts off then excuses nothing, as in a model that can run again.
        rounding.read_grids.clear()
    own, inside = replay.tensor(value), unsimulated_error(replay, counterpart)
    rounding.assumed = max(rounding.assumed, inside)
    uncertain = _uncertain(golden, value, replay.anchors), _uncertain(replay.suspect, counterpart, replay.taken)
    uncertain[1].pop(bias, None)
    stored_error = max((weight.error for side in uncertain for weight in side.values()), default=0.0)
    narrow = roundoff(rounding.dtype) > FLOAT32_ROUNDOFF
    longest = max(
        (golden.sizes[read] for step in steps for read in golden.reads[step] if golden.signal[read]), default=1
    )
    summing = FLOAT32_ROUNDOFF * math.sqrt(longest) / 4
    unit = max(roundoff(rounding.dtype), stored_error if stored_error < _COARSE else 0.0)
    unit = max(unit, _FITTED) if stored_error and replay.suspect.corrected else unit
    floor = max(FLOAT32_FLOOR, summing, 2 * unit)
    margin = _QUANTIZED_MARGIN if rounding.quantized or rounding.assumed or stored_error >= _COARSE else _FLOAT_MARGIN
    if narrow and own.size >= _STEADY_SIZE:
        margin = min(margin, _NARROW_MARGIN)
    is_float32 = not (narrow or stored_error or rounding.label or rounding.accumulator)

    expected, allowed, found, simulated = rounding.assumed, floor, Excess(0.0), []
    for seed in range(_MOST_SIMULATIONS):
        if (result := _with_rounding(replay, pair, steps, rounding, uncertain, bias, seed)) is None:
            continue
        simulated.append(result)
        expected = max(expected, relative_error(own, result))
        allowed = max(floor, margin * expected)
        # The tests are costly, so after a clear failure they wait until all the simulations are in.
        if error <= allowed and not (is_float32 or inside) and (found.ratio < 2 or seed == _MOST_SIMULATIONS - 1):
            found = excess(own, theirs, simulated, max(floor / 2, rounding.assumed))
        # One simulation can come out small by chance, so a near miss gets another.
        if (error <= allowed and found.ratio <= 1) or error > (4 if is_float32 else 12) * allowed:
            break
    if not simulated and floor < error < _BEYOND_DOUBT * floor:
        return Judgement(error, math.nan, floor, False, rounding.precision, unknown=True)
    # Rounding errors point every way. A wrong epsilon scales everything alike.
    stands_out = is_float32 and error > max(_STEADY_FACTOR, summing, margin * expected) and own.size >= 32
    has_pattern = error <= allowed and (found.ratio > 1 or (stands_out and abs(gain(own, theirs) - 1) > 0.7 * error))
    is_doubtful = (rounding.is_unmeasured and error < APPROXIMATE_KERNELS) or (inside and error < _AMPLIFIED * allowed)
    if is_doubtful and (has_pattern or error > allowed):
        return Judgement(error, math.nan, allowed, False, rounding.precision, unknown=True)
    if has_pattern:
        return Judgement(error, expected, error / 2, False, rounding.precision, pattern=found.text)
    return Judgement(error, expected, allowed, error <= allowed, rounding.precision)


def _uncertain(flow: Dataflow, target: int, boundary: Container[int]) -> dict[int, Uncertain]:
    steps = flow.cone([target], boundary, static=True) if flow.uncertain else []
    return {read: flow.uncertain[read] for step in steps for read in flow.reads[step] if read in flow.uncertain}


def _with_rounding(
    replay: Replay,
    pair: tuple[int, int, Layout],
    steps: list[int],
    rounding: Rounding,
    uncertain: tuple[dict[int, Uncertain], dict[int, Uncertain]],
    fitted: int,
    seed: int,
) -> Array | None:
    """The golden's result, moved as honest rounding would move it. None if that cannot be simulated.

    Whatever passes for a correction of the bias `fitted` is left out, as it is of the suspect's result.
    """
    golden, suspect = replay.golden, replay.suspect
    value, counterpart, layout = pair
    scale, chance = magnification(rounding), np.random.default_rng(seed)
    read = {golden.values[value].dtype, *(golden.values[read].dtype for step in steps for read in golden.reads[step])}
    exact = max(map(roundoff, read)) > FLOAT32_ROUNDOFF  # A narrow golden would round the errors away.
    own = as_numbers(replay.tensor(value))
    shaken = [{weight: one.shaken(chance) for weight, one in side.items()} for side in uncertain]
    try:
        moves = []
        if not (seed and scale > 1 and any(shaken)):  # Beside a rounded weight, float32's share need be seen only once.
            moves.append((as_numbers(Shadow(replay, rounding, seed, scale).run(value, steps, exact)) - own) / scale)
        if shaken[0]:
            moves.append(replay.tensor_if(value, shaken[0], golden.cone([value], replay.anchors, static=True)) - own)
        if shaken[1]:
            moved = suspect.value_if(counterpart, shaken[1], replay.taken) - suspect.tensor(counterpart)
            moves.append(layout.arrange(moved, own.shape))
        if suspect.corrected and not suspect.can_rerun:
            drawn = drawn_corrections(suspect, suspect.cone([counterpart], replay.taken), counterpart, fitted, chance)
            moves.append(layout.arrange(drawn, own.shape))
        moved = finite(functools.reduce(np.add, moves))
        fit = fitted_correction(replay, counterpart, layout, moved) if fitted != ABSENT else None
        return np.asarray(own + (moved - fit[1] if fit else moved))
    except (StepError, ValueError):  # The second is for a result of another shape.
        return None
