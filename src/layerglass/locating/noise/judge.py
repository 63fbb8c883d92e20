"""Decides whether rounding explains the difference between a golden value and a suspect one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR, FLOAT32_ROUNDOFF, PLAIN_FLOAT32, Array, roundoff, widened
from layerglass.base.distance import gain, relative_error, without_padding
from layerglass.base.layouts import Layout
from layerglass.graph import ABSENT
from layerglass.locating.anchors import Anchor, Replay
from layerglass.locating.noise.rounding import Rounding, Shadow, magnification
from layerglass.runtimes.trace import StepError

_STEADY_FACTOR = 2e-6
_FLOAT_MARGIN = 6.0
_NARROW_MARGIN = 4.0  # For 16-bit floats, once a tensor is large enough for its noise to vary little.
_STEADY_SIZE = 512
_QUANTIZED_MARGIN = 2.5  # Tighter, since this noise is simulated more faithfully and is large to begin with.
_QUANTIZED_GOLDEN = 0.05  # Its rounding is not simulated, since the float weights are on the other side.
_MOST_SHADOWS = 3
_MOST_EXCUSED_BY_EXACT_RUN = 0.1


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

    def anchor(self, counterpart: int, layout: Layout, verifies: bool = True) -> Anchor:
        blames = not self.passed and not self.inherited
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
        plain = max(PLAIN_FLOAT32, 1.5 * roundoff(dtype))
        if error <= plain:
            return Judgement(
                error, max(roundoff(dtype), error), plain, True, dtype if plain > PLAIN_FLOAT32 else "float32"
            )
        return self._excusing_padding(replay, own, theirs, _simulated(replay, value, counterpart, layout, error))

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
        if found.passed or found.error <= found.allowed:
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
    if not golden.is_float32:
        own = Rounding()
        own.include(golden, steps, value)
        rounding.dtype = max(rounding.dtype, own.dtype, key=roundoff)
        rounding.table_dtype = max(rounding.table_dtype, own.table_dtype, key=roundoff)
        rounding.stored_dtype = max(rounding.stored_dtype, own.stored_dtype, key=roundoff)
        if own.label and not rounding.label:
            rounding.label = own.label
            rounding.assumed = max([_QUANTIZED_GOLDEN, *own.weights.values()])
    if not suspect.signal[counterpart]:
        rounding.include_tables(suspect, suspect.cone([counterpart], (), static=True))
    return rounding, steps


def unrounded(replay: Replay, counterpart: int) -> Array | None:
    """What the suspect's own steps give from the last anchors on, if they do not round. None if they cannot."""
    suspect = replay.suspect

    def known(value: int) -> Any:
        if value in replay.taken or (not suspect.signal[value] and not suspect.real[value]) or suspect.is_weight(value):
            return suspect.tensor(value)
        tensor = replay.unrounded.get(value)
        return suspect.given(value) if tensor is None else tensor

    try:
        tensor = suspect.evaluate(counterpart, known, replay.unrounded.__setitem__, exact=True)
    except StepError:
        return None
    grid = suspect.trace.grids.get(counterpart)
    return grid.real(tensor) if grid else tensor


def _simulated(replay: Replay, value: int, counterpart: int, layout: Layout, error: float) -> Judgement:
    rounding, steps = rounding_of(replay, value, counterpart)
    own = replay.tensor(value)
    theirs = layout.arrange(replay.suspect.numbers(counterpart), own.shape)
    narrow = roundoff(rounding.dtype) > FLOAT32_ROUNDOFF
    # Rounding inside a long segment is measured on the suspect itself, since the golden lacks those tensors.
    judged, measured = error, 0.0
    if rounding.removable or (narrow and 2 * roundoff(rounding.dtype) < error <= _MOST_EXCUSED_BY_EXACT_RUN):
        exact = unrounded(replay, counterpart)
        if exact is not None and (remaining := relative_error(own, layout.arrange(exact, own.shape))) < error:
            judged, measured = remaining, relative_error(layout.arrange(exact, own.shape), theirs)
    longest = max(
        (
            replay.golden.sizes[read]
            for step in steps
            for read in replay.golden.reads[step]
            if replay.golden.signal[read]
        ),
        default=1,
    )
    summing = FLOAT32_ROUNDOFF * math.sqrt(longest) / 4
    floor = max(FLOAT32_FLOOR, summing, 2 * roundoff(rounding.dtype))
    margin = _QUANTIZED_MARGIN if rounding.quantized or rounding.assumed else _FLOAT_MARGIN
    if narrow and own.size >= _STEADY_SIZE:
        margin = min(margin, _NARROW_MARGIN)
    expected = rounding.assumed
    for seed in range(_MOST_SHADOWS):
        expected = max(expected, _response(replay, value, steps, rounding, seed))
        allowed = max(floor, margin * expected)
        if not allowed < judged < 4 * allowed:
            break
    passed = judged <= allowed
    # Rounding errors point every way. A wrong epsilon scales everything alike.
    stands_out = error > max(_STEADY_FACTOR, summing, margin * expected) and not narrow and not rounding.label
    if passed and stands_out and own.size >= 32 and abs(gain(own, theirs) - 1) > 0.7 * error:
        passed, allowed = False, error / 2
    return Judgement(error, math.hypot(expected, measured), allowed + measured * passed, passed, rounding.precision)


def _response(replay: Replay, value: int, steps: list[int], rounding: Rounding, seed: int) -> float:
    golden = replay.golden
    scale = magnification(rounding)
    read = {golden.values[value].dtype, *(golden.values[read].dtype for step in steps for read in golden.reads[step])}
    exact = max(map(roundoff, read)) > FLOAT32_ROUNDOFF  # A narrow golden would round the errors away.
    try:
        shaken = Shadow(replay, rounding, seed, scale).run(value, steps, exact)
    except StepError:
        return 0.0
    own = widened(replay.tensor(value))
    if shaken.shape != own.shape:
        return 0.0
    shaken = widened(shaken)
    response = relative_error(own, np.where(np.isfinite(shaken), shaken, own))
    return response / scale if math.isfinite(response) else 0.0
