"""Tests whether a difference looks like rounding: spread over the whole tensor, with no slope and no offset.

One norm over a tensor hides a fault in one token among thousands. So each token, channel, head and border is
tested on its own, against simulated rounding of the same tensor.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, finite, widened
from layerglass.base.distance import compared_positions

FALSE_ALARMS = 1e-7
"""The chance, for each kind of slice, that normal errors of the expected size fail. A model has about 1e4 of those."""
_HEAD_WIDTHS = (16, 64)
_SMALLEST = 32
"""A smaller tensor has no slices worth testing, and too few elements to show a slope."""
_LONG_ROW = 1 << 16
"""A longer sum loses digits in float32."""


class Excess(NamedTuple):
    ratio: float
    """The statistic over its threshold. Above 1, the difference is not rounding."""
    text: str = ""
    """Where and how, as in "a factor of 1.02 at index 7 of axis 2"."""


@functools.cache
def threshold(tests: int) -> float:
    """In standard deviations, so that all the tests together fail by chance at the rate `FALSE_ALARMS`."""
    from statistics import NormalDist

    return -NormalDist().inv_cdf(FALSE_ALARMS / (2 * tests))


def excess(golden: Array, suspect: Array, simulated: Sequence[Array], roundoff: float) -> Excess:
    """The worst of the tests. `simulated` are results with honest rounding; `roundoff` is that of the format."""
    if golden.size < _SMALLEST or golden.dtype.kind == "c" or suspect.dtype.kind == "c":
        return Excess(0.0)
    own, theirs = widened(golden), widened(suspect)
    kept = compared_positions(own, theirs)
    values = own if kept is None else own[kept]
    size = max(float(values.max(initial=0)), -float(values.min(initial=0))) or 1.0  # Squares must not overflow.

    def scaled(tensor: Array) -> Array:
        return np.asarray((tensor if kept is None else np.where(kept, tensor, 0)) / size, np.float32)

    error = scaled(theirs - own)
    if not np.isfinite(error).all():
        return Excess(math.inf, "NaN or Inf")
    noises = [finite(scaled(widened(x) - own)) for x in simulated]
    parts = _Parts(scaled(own), error, noises or [np.zeros_like(error)], kept)
    return max(found for sums, place in _slicings(own.shape) for found in parts.tested(sums, place, roundoff))


class _Margins(NamedTuple):
    """A tensor added up along its last axis, and along all the others. Every slice's sum follows from these."""

    rows: Array
    columns: Array


def _margins(*factors: Array) -> _Margins:
    """Of the factors' product, which is never made."""
    shape = factors[0].shape
    matrices, terms = [x.reshape(-1, shape[-1]) for x in factors], ",".join(["ij"] * len(factors))
    rows = np.einsum(f"{terms}->i", *matrices, dtype=np.float64 if shape[-1] > _LONG_ROW else None)
    columns = np.einsum(f"{terms}->j", *matrices)
    return _Margins(rows.astype(np.float64).reshape(shape[:-1]), columns.astype(np.float64))


Sums = Callable[[_Margins], Array]


def _slicings(shape: tuple[int, ...]) -> Iterator[tuple[Sums, Callable[[int], str]]]:
    """Ways to add a tensor up into one number for each slice, each with the words for a slice."""
    yield lambda x: x.rows.sum().reshape(1), lambda _: ""
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    if len(axes) < 2:
        return
    for axis in axes:
        yield functools.partial(_along, axis), lambda at, axis=axis: f" at index {at} of axis {axis}"  # type: ignore[misc]
    if len(axes) > 2:
        yield lambda x: x.rows.reshape(-1), lambda at: f" at {list(map(int, np.unravel_index(at, shape[:-1])))}"
    for width in (width for width in _HEAD_WIDTHS if shape[-1] > width and not shape[-1] % width):
        yield (
            lambda x, width=width: x.columns.reshape(-1, width).sum(1),  # type: ignore[misc]
            lambda at, width=width: f" in the channels {at * width} to {(at + 1) * width - 1}",  # type: ignore[misc]
        )


def _along(axis: int, margins: _Margins) -> Array:
    rows, columns = margins
    return columns if axis == rows.ndim else rows.sum(tuple(other for other in range(rows.ndim) if other != axis))


class _Parts:
    """The products that the tests add up, made once for all ways to slice."""

    def __init__(self, own: Array, error: Array, noises: Sequence[Array], kept: Array | None) -> None:
        *outer, width = own.shape
        every = _Margins(np.full(outer, float(width)), np.full(width, own.size / width))
        self._squares, self._counts = _margins(own, own), every if kept is None else _margins(kept.astype(np.float32))
        self._errors = _margins(error, error), _margins(error, own), _margins(error)
        energies = [_margins(noise, noise) for noise in noises]
        self._noise = _Margins(*(np.mean(side, axis=0) for side in zip(*energies, strict=True)))
        self._noises = [(_margins(noise, own), _margins(noise)) for noise in noises]

    def tested(self, sums: Sums, place: Callable[[int], str], roundoff: float) -> Iterator[Excess]:
        squares, counts, noise = (sums(x) + 1e-60 for x in (self._squares, self._counts, self._noise))
        # A weight's rounding repeats in every token, so a simulation can miss a slice's noise by chance.
        # No slice is therefore held to less than the tensor's average, in absolute or in relative terms.
        share = np.maximum(counts / counts.sum(), squares / squares.sum())
        expected = np.sqrt(np.maximum(noise, share * max(noise.sum(), roundoff**2 / 3 * squares.sum())))
        limit = threshold(len(squares))
        energy, *along = map(sums, self._errors)
        if len(squares) > 1:  # The threshold holds even if all the errors in a slice are one draw.
            at = int((ratios := np.sqrt(energy) / (limit * expected)).argmax())
            yield Excess(float(ratios[at]), f"an error of {math.sqrt(energy[at] / squares[at]):.2%}{place(at)}")
        # Rounding to nearest moves the small values of a coarse grid one way, by up to the square of its noise.
        bias = 1.5 * roundoff + 2 * noise.sum() / squares.sum()
        for kind, (found, lengths) in enumerate(zip(along, (np.sqrt(squares), np.sqrt(counts)), strict=True)):
            # The simulation shows how many independent errors a slice holds: all, or one shared by its tokens.
            chance = np.array([sums(products[kind]) for products in self._noises]) / lengths / expected
            typical = math.sqrt(np.square(chance).mean()) * (1 + 2 / chance.size**0.5)
            spread = np.maximum(np.sqrt(np.square(chance).mean(0)), np.maximum(typical, counts**-0.5))
            allowed = limit * np.minimum(spread, 1) * expected + bias * np.sqrt(squares)
            at = int((ratios := np.abs(found) / lengths / allowed).argmax())
            what = f"a factor of {1 + found[at] / squares[at]:.4g}" if kind == 0 else "a steady offset"
            yield Excess(float(ratios[at]), what + place(at))
