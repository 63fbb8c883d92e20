"""Question 1: is a stored weight a rounding of the golden's? If so, gives it back as it was before that rounding."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array, roundoff
from layerglass.base.pages import release
from layerglass.locating.noise.residual import threshold
from layerglass.runtimes.trace import UNIFORM_ERROR

_NEAREST = 0.55
"""Rounding to nearest is off by half a step. The rest allows for a scale that was rounded too."""
_FAR = 1.5
"""No kind of rounding is off by this many steps, unless it moves other elements too, as GPTQ does."""
_FEW = 0.02
"""With no more than this share of the elements beyond `_NEAREST`, the bulk was rounded to nearest."""
_OFFSET = 0.25
"""In steps. Rounding leaves an offset of 0, cutting off the fraction 0.5, and a wrong zero point 1 or more."""
_COARSE = 0.04
"""The squared noise of a grid whose step is about as large as a typical value."""
_UNSEEN = 0.07
"""In steps: the typical size of weights that are all rounded to zero."""
_SCALE_ROUNDOFF = 2.0**-8
"""Scales may be stored in bfloat16."""
_BLOCK = 1 << 18
_RELEASED = 1 << 25
"""A larger weight of a mapped file is never resident as a whole."""


@dataclass(eq=False)
class Stored:
    """A weight as real numbers, and how finely it is stored."""

    real: Array
    step: Array
    """The spacing of the numbers that each element can take. It broadcasts against `real`."""
    at_limit: Array | None = None
    """Where an integer is its type's lowest or highest. None for floats."""

    @property
    def numbers(self) -> Array:
        """As `real`, but in any dtype, so that reading a few of them costs little."""
        return self.real

    def part(self, axis: int, start: int, stop: int) -> Stored:
        return self._each(lambda array: array[(slice(None),) * axis + (slice(start, stop),)])

    def reshaped(self, shape: tuple[int, ...]) -> Stored:
        return self._each(lambda array: array.reshape(shape))

    def _each(self, change: Callable[[Array], Array]) -> Stored:
        step = np.broadcast_to(self.step, self.real.shape)
        return Stored(change(self.real), change(step), None if self.at_limit is None else change(self.at_limit))


class Fit(enum.Enum):
    ROUNDED = enum.auto()
    MOVED = enum.auto()
    """Further off than rounding, evenly and with no slope, as after GPTQ. The layer's result has to decide."""
    DAMAGED = enum.auto()
    UNRELATED = enum.auto()


class Damage(NamedTuple):
    kind: str
    text: str
    """Follows "The weight NAME"."""
    details: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Restored:
    fit: Fit
    tensor: Array
    """The weight with its rounding taken out. Anything else that was done to it stays in."""
    factor_error: Array | None = None
    """If it is the golden's times factors, as after folding a norm into it: their relative standard errors."""
    damage: Damage | None = None
    load: Callable[[], Array] | None = None
    """Gives `tensor` again, if that need not be kept."""


def joined(parts: Sequence[Restored], axis: int) -> Restored:
    """Fits as badly as its worst part."""
    errors = None
    if any(part.factor_error is not None for part in parts):
        errors = np.concatenate(
            [np.broadcast_to(0.0 if x.factor_error is None else x.factor_error, x.tensor.shape) for x in parts], axis
        )
    worst = max(parts, key=lambda part: part.fit.value)
    return Restored(worst.fit, np.concatenate([part.tensor for part in parts], axis), errors, worst.damage)


def is_rounding(stored: Stored, golden: Array) -> bool:
    """Every element is the nearest that can be stored."""
    if golden.size > _BLOCK and len(golden) > 1:
        rows = max(_BLOCK * len(golden) // golden.size, 1)
        for start in range(0, len(golden), rows):
            if not is_rounding(stored.part(0, start, start + rows), golden[start : start + rows]):
                return False
            if golden.size > _RELEASED and golden.flags.c_contiguous:
                release(golden[start : start + rows])
        return True
    errors = np.abs(stored.real - golden)
    if not (beyond := errors > _NEAREST * stored.step).any() or stored.at_limit is None:
        return not beyond.any()
    # The highest of 256 levels moves by an eighth of a step when its scale is stored in float16.
    slack = np.minimum(roundoff("float16") * np.abs(stored.real), stored.step / 8)
    return not ((errors - slack > _NEAREST * stored.step) & ~_cut_off(stored, golden)).any()


def restore(stored: Stored, golden: Array) -> Restored:
    """For a weight that fails `is_rounding`. `golden` has its shape."""
    step = np.maximum(np.broadcast_to(stored.step, golden.shape), 1e-30).astype(np.float64)
    inner = np.ones(golden.shape, bool) if stored.at_limit is None else ~stored.at_limit
    base, factor_error = _with_factors(stored.real / step, golden / step, inner)
    base = (base * step).astype(np.float32) if factor_error is not None else golden
    counted, errors, beyond, far = _misfit(stored, step, base, factor_error)
    if factor_error is not None and far.any():
        if (plain := _misfit(stored, step, golden, None))[2].mean() <= _FEW:  # The factors only fitted the damage.
            base, factor_error, (counted, errors, beyond, far) = golden, None, plain
        else:  # Damage must not pass for the error of its channel's factor.
            shared = tuple(axis for axis, length in enumerate(factor_error.shape) if length == 1)
            factor_error = np.where(far.any(shared, keepdims=True), factor_error.min(), factor_error)
    if beyond.mean() <= _FEW:
        if not far.any():
            return Restored(Fit.ROUNDED, base, factor_error)
        text = f"is a rounding of the golden's, except for {int(far.sum()):,} of its {far.size:,} values"
        damage = Damage("weight-damaged", text, {"count": int(far.sum())})
        return Restored(Fit.DAMAGED, np.where(beyond, stored.real, base), factor_error, damage)
    if stored.at_limit is None:
        return Restored(Fit.UNRELATED, stored.real)
    if found := _wrong_offset(errors, counted, step) or _wrong_scales(errors, np.where(counted, base / step, 0), step):
        return Restored(Fit.DAMAGED, stored.real, None, found)
    return Restored(Fit.MOVED, base, factor_error)


def _misfit(stored: Stored, step: Array, base: Array, factor_error: Array | None) -> tuple[Array, Array, Array, Array]:
    """The elements that count, their errors in steps, and where those are beyond `_NEAREST` and `_FAR`."""
    counted = np.ones(base.shape, bool) if stored.at_limit is None else ~_cut_off(stored, base)
    errors = np.where(counted, (stored.real - base) / step, 0)
    # A fitted factor is a little off, which shows in the largest elements.
    slack = 0.0 if factor_error is None else 4 * factor_error * np.abs(base) / step
    return counted, errors, np.abs(errors) > _NEAREST + slack, np.abs(errors) > _FAR + slack


def _cut_off(stored: Stored, golden: Array) -> Array:
    """A quantizer may choose a range that leaves the largest values out."""
    return stored.at_limit & (np.abs(golden) > np.abs(stored.real))  # type: ignore[operator]


def _with_factors(own: Array, golden: Array, inner: Array) -> tuple[Array, Array | None]:
    """The golden times the simplest factors that clearly fit better than none, and their relative standard errors.

    Both are in steps, so that every element's rounding has the same size.
    """
    own, used = np.where(inner, own, 0), np.where(inner, golden, 0)
    energy, count = float(np.square(own).sum()) or 1.0, max(int(inner.sum()), 1)
    best: tuple[Array, Array | None] = golden, None
    left = float(np.square(own - used).sum())
    for axes in _factor_axes(golden.shape):
        factors, variance, free = _fitted(own, used, axes)
        rest = float(np.square(own - used * factors).sum())
        # On a coarse grid small values round to zero, which lowers the slope by about the square of the noise.
        bias = rest / energy
        by_chance = rest / count * (1.5 * free + threshold(1) * math.sqrt(2 * free) + threshold(1) ** 2)
        if left - rest > by_chance + (1.5 * bias + (_SCALE_ROUNDOFF if bias > 1e-5 else 0)) ** 2 * energy:
            noise = max(rest / count, UNIFORM_ERROR**2 / 4)
            each = np.maximum(bias, noise * variance * count / free)  # A channel of small weights has a coarser grid.
            steady = np.where(each > _COARSE, each, each / 4)  # On a finer grid, only leaving the ends out biases it.
            best, left = (golden * factors, np.minimum(np.sqrt(noise * variance + steady**2), 2)), rest
            if rest / count < 1.1 * UNIFORM_ERROR**2 and free > 1:
                break
    return best


def _fitted(own: Array, golden: Array, axes: tuple[int | None, ...]) -> tuple[Array, Array, int]:
    """The factors, their relative variances under errors of size 1, and how many there are."""
    across = [tuple(other for other in range(golden.ndim) if other != axis) for axis in axes]
    factors = np.ones(())
    for others in across * len(axes) ** 2:  # Factors along two axes are fitted in turns.
        scaled = golden * factors
        squares = np.square(scaled).sum(others, keepdims=True) + 1e-30
        slopes = (scaled * own).sum(others, keepdims=True) / squares
        # A channel that was rounded to zeros had some factor too small to measure, not a factor of 0.
        slopes = np.copysign(
            np.maximum(np.abs(slopes), _UNSEEN * np.sqrt(golden.size / squares.size / squares)), slopes
        )
        factors = factors * np.where(squares > 1e-20, slopes, 1)
    energies = [np.square(golden * factors).sum(others, keepdims=True) + 1e-30 for others in across]
    return factors, np.asarray(sum(1 / energy for energy in energies)), sum(energy.size for energy in energies)


def _factor_axes(shape: tuple[int, ...]) -> Iterator[tuple[int | None, ...]]:
    """One factor for all, one for each output or input channel, and both."""
    yield (None,)
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    if len(axes) > 1:
        yield from ((axis,) for axis in axes[:2])
        yield tuple(axes[:2])


def _wrong_offset(errors: Array, counted: Array, step: Array) -> Damage | None:
    count = max(int(counted.sum()), 1)
    offset = float(errors.sum()) / count
    spread = math.sqrt(max(float(np.square(errors).sum()) / count - offset**2, 0))
    if abs(offset) > _OFFSET + threshold(1) * spread / math.sqrt(count) and spread < 2 * UNIFORM_ERROR:
        steps, side = round(2 * abs(offset)) / 2, "above" if offset > 0 else "below"
        why = "it is cut off where it had to be rounded" if steps == 0.5 else "its zero point is wrong"
        text = f"lies {steps:g} step{'s' * (steps != 1)} of its grid {side} the golden's: {why}"
        return Damage("weight-offset", text, {"steps": math.copysign(steps, offset)})
    return None


def _wrong_scales(errors: Array, golden: Array, step: Array) -> Damage | None:
    """Tests the slope of each run of elements that share a scale."""
    options: list[tuple[Array, Any]] = []
    for order in ("C", "F"):
        steps = step.ravel(order)
        options.append((np.concatenate(([0], np.cumsum(steps[1:] != steps[:-1]))), order))
    groups, order = min(options, key=lambda option: option[0][-1])
    error, own = errors.ravel(order), golden.ravel(order)
    counts, squares = np.bincount(groups), np.bincount(groups, own * own) + 1e-30
    along = np.bincount(groups, error * own) ** 2 / squares
    rest = np.maximum(np.bincount(groups, error * error) - along, 0)
    noise = np.maximum(rest / np.maximum(counts - 1, 1), max(rest.sum() / counts.sum(), UNIFORM_ERROR**2))
    bias = 1.5 * noise * counts / squares + _SCALE_ROUNDOFF
    wrong = int(
        (
            (np.sqrt(along) > 1.5 * threshold(len(counts)) * np.sqrt(noise) + bias * np.sqrt(squares)) & (counts >= 8)
        ).sum()
    )
    text = f"has the golden's integers, but at least {wrong:,} of its {len(counts):,} scales are not theirs"
    return Damage("weight-scales", text, {"count": wrong}) if wrong else None
