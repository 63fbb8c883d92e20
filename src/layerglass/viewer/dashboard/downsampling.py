"""Reduces a curve to what a chart of a given width can show, and keeps every extreme."""

from __future__ import annotations

import itertools
from typing import Any, Literal, NamedTuple

import numpy as np

from layerglass.base.arrays import Array

_MOST_PASSES = 12
_LARGEST_STEP = np.nextafter(2.0**63, 0)


class Passes(NamedTuple):
    """A *pass* is a stretch of a curve in which it does not go back on the axis."""

    parts: list[slice | Array]
    """Each selects points whose places do not fall."""
    total: int


def passes_of(xs: Array) -> Passes:
    """More passes than the eye can tell apart make one part, in the order of the axis."""
    turns = np.flatnonzero(xs[1:] < xs[:-1]) + 1
    if len(turns) >= _MOST_PASSES:
        return Passes([np.argsort(xs, kind="stable")], len(turns) + 1)
    return Passes([slice(*ends) for ends in itertools.pairwise([0, *turns.tolist(), len(xs)])], len(turns) + 1)


class Downsampled(NamedTuple):
    kept: Array
    """The positions of the points to draw, rising."""
    centres: Array
    means: Array
    counts: Array
    """Of each column's finite points: a smoothed line has to follow these, since the extremes are no fair sample."""


def downsample(
    xs: Array, values: Array, columns: int, low: float | None = None, high: float | None = None
) -> Downsampled:
    """Keeps each column's lowest, highest and first non-finite point, so the picture is that of the whole curve.

    `xs` must not fall. One point on each side of the range stays too, for the line to leave the chart.
    """
    first = 0 if low is None else int(_positions(xs, low, "left"))
    end = len(xs) if high is None else int(_positions(xs, high, "right"))
    outer = np.arange(max(first - 1, 0), min(end + 1, len(xs))) if end - first <= 2 * columns else None
    if outer is not None:
        finite = outer[np.isfinite(values[outer])]
        return Downsampled(outer, xs[finite], values[finite], np.ones(len(finite)))
    inside, seen = xs[first:end], values[first:end]
    edges = np.linspace(inside[0], inside[-1], columns, endpoint=False)
    starts = _distinct(np.append(0, np.minimum(_positions(inside, edges[1:], "left"), len(inside) - 1)))
    sizes = np.diff(starts, append=len(seen))
    lows, highs = np.minimum.reduceat(seen, starts), np.maximum.reduceat(seen, starts)
    if np.isfinite(lows).all() and np.isfinite(highs).all():  # A point that is not finite would show in one of them.
        counts, marks = sizes, [seen == np.repeat(ends, sizes) for ends in (lows, highs)]
    else:
        is_finite = np.isfinite(seen)
        marks = [~is_finite]
        for extreme, absent in ((np.minimum, np.inf), (np.maximum, -np.inf)):
            marks.append(seen == np.repeat(extreme.reduceat(np.where(is_finite, seen, absent), starts), sizes))
        counts, seen = np.add.reduceat(is_finite, starts, dtype=np.int64), np.where(is_finite, seen, 0)
    ends = np.clip([first - 1, first, end - 1, end], 0, len(xs) - 1)
    kept = _distinct(np.sort(np.concatenate([ends, *(first + _first_in_each(mark, starts) for mark in marks)])))
    centres, filled = inside[starts] / 2 + inside[starts + sizes - 1] / 2, counts > 0
    with np.errstate(over="ignore"):
        sums = np.add.reduceat(seen, starts)
    return Downsampled(kept, centres[filled], sums[filled] / counts[filled], counts[filled])


def _positions(xs: Array, places: Array | float, side: Literal["left", "right"]) -> Any:
    """Given floats, `searchsorted` would first convert all the steps."""
    if xs.dtype.kind == "i":
        whole = np.ceil(places) if side == "left" else np.floor(places)
        places = np.clip(whole, -_LARGEST_STEP, _LARGEST_STEP).astype(xs.dtype)
    return xs.searchsorted(places, side=side)


def _distinct(ordered: Array) -> Array:
    """`np.unique` would hash them, which takes as long as all the rest."""
    return ordered[np.diff(ordered, prepend=-1) > 0]


def _first_in_each(marked: Array, starts: Array) -> Array:
    found = np.flatnonzero(marked)
    at = found.searchsorted(starts)
    return found[at[at < len(found)]]
