"""Question 1 for a weight that is quantized in blocks: are its errors those of a sound quantizer?

Such a quantizer searches for its scales, and may round several elements together, so no single element is held to
the nearest level. The whole weight, each row and each block are tested, in one pass and with no large copy.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array
from layerglass.locating.noise.residual import threshold
from layerglass.locating.noise.weights import Damage, Fit, Restored, Stored
from layerglass.runtimes.blocks import BlockRounding
from layerglass.runtimes.trace import UNIFORM_ERROR

# tests/runtimes/test_gguf_types.py holds llama.cpp's quantizers to these, with and without an importance matrix.
_WHOLE = 1.5
"""In units of the declared error: the most for a whole weight."""
_OUTLYING = 3.0
"""The same for one block. Rounding to nearest stays below √3."""
_RUINED = 0.75
"""No fit of a scale leaves this share of a block's own size as its error."""
_SLOPE = 2.5
"""Rounding changes the slope by up to this many times the square of the noise."""
_SCALE_ROUNDOFF = 2.0**-8
_CHUNK = 1 << 16


class _Sums(NamedTuple):
    """Each has a row for each of the weight's, and a column for each block."""

    errors: Array
    """The sum of their squares."""
    along: Array
    """The sum of each error times the golden's value."""
    squares: Array
    peaks: Array
    """The square of the golden's largest value. The suspect's own must not widen its allowance."""

    def against(self, factor: float) -> _Sums:
        """The same for the golden times a factor."""
        slope = factor - 1
        errors = np.maximum(self.errors - 2 * slope * self.along + slope**2 * self.squares, 0)
        along = factor * (self.along - slope * self.squares)
        return _Sums(errors, along, self.squares * factor**2, self.peaks * factor**2)


class StoredInBlocks(Stored):
    """`step` and `at_limit` are rough, and are made only for a weight that is no plain rounding."""

    def __init__(self, real: Array, rounding: BlockRounding) -> None:
        self.real, self.rounding = real, rounding

    @functools.cached_property
    def _peaks(self) -> Array:
        peaks = np.abs(self.real).reshape(-1, self.rounding.block).max(1)
        return np.repeat(peaks, self.rounding.block).reshape(self.real.shape)

    @functools.cached_property
    def step(self) -> Array:  # type: ignore[override]
        return self._peaks * np.float32(self.rounding.error / UNIFORM_ERROR) + np.float32(2 * self.rounding.floor)

    @functools.cached_property
    def at_limit(self) -> Array:  # type: ignore[override]
        return (np.abs(self.real) == self._peaks) & (self._peaks > 0)

    def part(self, axis: int, start: int, stop: int) -> Stored:
        if axis == self.real.ndim - 1:
            return super().part(axis, start, stop)
        return StoredInBlocks(self.real[(slice(None),) * axis + (slice(start, stop),)], self.rounding)

    def reshaped(self, shape: tuple[int, ...]) -> Stored:
        if shape[-1] % self.rounding.block:
            return super().reshaped(shape)
        return StoredInBlocks(self.real.reshape(shape), self.rounding)

    def beside(self, other: StoredInBlocks) -> StoredInBlocks:
        """For a golden that is quantized too, so that the errors add up."""
        own, theirs = self.rounding, other.rounding
        summed = math.hypot(own.error, theirs.error), own.floor + theirs.floor, own.shrink + theirs.shrink
        return StoredInBlocks(self.real, BlockRounding(own.block, *summed, own.fitted or theirs.fitted))

    def restored(self, golden: Array) -> Restored | None:
        """None if it is neither a rounding of the golden's, nor that times a number or with a few parts damaged."""
        sums = _sums(self.real, golden, self.rounding.block)
        damaged = self._damaged(sums)
        if damaged is not None and not damaged.any():
            return Restored(Fit.ROUNDED, golden)
        if damaged is not None:
            count, block = int(damaged.sum()), self.rounding.block
            text = (
                f"is a rounding of the golden's, except for {count:,} of its {damaged.size:,} blocks of {block} values"
            )
            tensor = np.where(damaged.reshape(-1, 1), self.real.reshape(-1, block), golden.reshape(-1, block))
            damage = Damage("weight-damaged", text, {"count": count * block})
            return Restored(Fit.DAMAGED, tensor.reshape(golden.shape), None, damage)
        energy = float(sums.squares.sum()) or 1.0
        factor = 1 + float(sums.along.sum()) / energy
        scaled = sums.against(factor)
        if (damaged := self._damaged(scaled)) is None or damaged.any() or not factor:
            return None
        noise = float(scaled.errors.sum()) / energy / factor**2
        error = math.hypot(noise / 2, math.sqrt(noise / golden.size))
        return Restored(Fit.ROUNDED, golden * np.float32(factor), np.full((1,) * golden.ndim, error))

    def _damaged(self, sums: _Sums) -> Array | None:
        """Which blocks are no rounding. None if that holds for much of the weight."""
        block, error, floor, _, fitted = self.rounding
        expected = block * (error**2 * sums.peaks + floor**2) + 1e-37
        outlying = ~(sums.errors <= _OUTLYING**2 * expected)
        damaged = outlying
        if fitted and outlying.any():
            most_of_row = outlying.sum(1, keepdims=True) > max(outlying.shape[1] // 2, 1)
            damaged = outlying & (most_of_row | ~(sums.errors <= _RUINED**2 * sums.squares))
        kept = sums if not outlying.any() else _Sums(*(np.where(outlying, 0, x) for x in sums))
        usual = np.minimum(kept.errors, _WHOLE * expected)  # A slope must not excuse itself by its own errors.
        rows = [x.sum(1, np.float64) for x in (usual, kept.along, kept.squares, usual * kept.peaks)]
        sloped = self._has_slope(rows, sums.errors.shape[1] * block)
        damaged = damaged | sloped[:, None]
        whole = [x[~sloped].sum(keepdims=True) for x in rows]
        is_noisy = np.mean(kept.errors / expected, where=~damaged) > _WHOLE**2 if not damaged.all() else True
        if is_noisy or (damaged | outlying).mean() > 0.25 or self._has_slope(whole, self.real.size)[0]:
            return None
        return damaged

    def _has_slope(self, sums: list[Array], count: int) -> Array:
        # `variance` is that of `along` if each block's whole error were on its largest value.
        errors, along, squares, variance = sums
        steady = _SLOPE * errors + (_SCALE_ROUNDOFF + self.rounding.shrink) * squares
        chance = threshold(len(along)) * np.sqrt(variance) + self.rounding.floor * np.sqrt(count * squares)
        return np.abs(along) > steady + chance


def _sums(real: Array, golden: Array, block: int) -> _Sums:
    width = real.shape[-1]
    real, golden = real.reshape(-1, width), golden.reshape(-1, width)
    sums = np.empty((4, real.size // block), np.float32)
    rows = max(_CHUNK // width, 1)
    for start in range(0, len(real), rows):
        own = golden[start : start + rows].reshape(-1, block)
        errors = real[start : start + rows].reshape(-1, block) - own
        part = sums[:, start * width // block :][:, : len(own)]
        for into, pair in zip(part, ((errors, errors), (errors, own), (own, own)), strict=False):
            np.einsum("ij,ij->i", *pair, out=into)
        np.square(own, out=errors)
        # Squares are in the order of their bits, and NumPy finds the largest of a few integers much sooner.
        part[3] = np.maximum.reduceat(errors.view(np.int32).reshape(-1), np.arange(0, own.size, block)).view(np.float32)
    return _Sums(*sums.reshape(4, len(real), -1))
