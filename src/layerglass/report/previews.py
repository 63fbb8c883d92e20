"""Statistics, histograms and differences of one tensor or a pair, small enough to send to the page."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, is_numeric, widened
from layerglass.base.distance import MASKED_BELOW, relative_error
from layerglass.base.errors import LayerglassError
from layerglass.base.files import strict
from layerglass.base.layouts import likely_layouts

_BINS = 48
_ROWS, _COLUMNS = 48, 96
_MOST_BLOCKS = 8
_SMALLEST_BLOCK = 64
_WORST = 8
_FIRST = 12


def preview_of(tensor: Array, golden: Array | None = None) -> dict[str, Any]:
    """With a `golden` of as many elements, also where the two differ."""
    if not is_numeric(tensor):
        raise LayerglassError("this tensor holds no numbers")
    arrays = [widened(array) for array in (tensor, golden) if array is not None and is_numeric(array)]
    with np.errstate(all="ignore"):
        found = {"statistics": [finite_statistics(array) for array in arrays], **_histograms(arrays)}
        if len(arrays) == 2 and arrays[0].size == arrays[1].size > 0:
            found |= _differences(arrays[0], _arranged_like(arrays[0], arrays[1]))
        else:
            found["first"] = arrays[0].reshape(-1)[:_FIRST].tolist()
    return strict(found)


def _arranged_like(own: Array, golden: Array) -> Array:
    if own.shape == golden.shape:
        return golden
    return likely_layouts(own, golden)[0][1].arrange(golden, own.shape)


def finite_statistics(array: Array) -> dict[str, float]:
    """For showing a tensor. NaN and Inf are only counted, whereas in a recording's statistics they have to show."""
    finite = np.isfinite(array)
    values = array if finite.all() else array[finite]
    found = {"elements": float(array.size), "nonFinite": float(array.size - values.size)}
    if values.size:
        found |= {"min": float(values.min()), "max": float(values.max()), "mean": float(values.mean(dtype=np.float64))}
        found |= {"std": float(values.std()), "zeros": 1 - int(np.count_nonzero(values)) / values.size}
    return found


def _histograms(arrays: list[Array]) -> dict[str, Any]:
    """On one scale. A mask's values are left out, since they would squeeze all others into one bin."""
    kept = [array[np.isfinite(array)] for array in arrays]
    unmasked = [values[values > MASKED_BELOW] for values in kept]
    if all(values.size and values.min() > MASKED_BELOW / 8 for values in unmasked):
        kept = unmasked
    if not any(values.size for values in kept):
        return {}
    low = min(float(values.min()) for values in kept if values.size)
    high = max(float(values.max()) for values in kept if values.size)
    half = high / 2 - low / 2 or 1.0
    bins = (np.clip((values / 2 - low / 2) / half * _BINS, 0, _BINS - 1).astype(np.intp) for values in kept)
    return {"low": low, "high": high, "histograms": [np.bincount(each, minlength=_BINS).tolist() for each in bins]}


def _blocks(own: Array, golden: Array) -> dict[str, Any]:
    """The relative error in a few large blocks, each to the nearest power of ten. No tensor can be read from that."""
    grids = [array.reshape(-1, own.shape[-1] if own.ndim else 1) for array in (golden, own)]
    rows, columns = grids[0].shape
    counts = [min(rows, _MOST_BLOCKS), min(columns, _MOST_BLOCKS)]
    while counts != [1, 1] and (rows // counts[0]) * (columns // counts[1]) < _SMALLEST_BLOCK:
        counts[counts[1] > counts[0]] -= 1
    if counts == [1, 1]:
        return {}
    blocks = [[np.array_split(band, counts[1], 1) for band in np.array_split(grid, counts[0])] for grid in grids]
    errors = np.array([list(map(relative_error, *bands)) for bands in zip(*blocks, strict=True)])
    cells = [[float(f"{n:.0e}") for n in row] for row in (10 ** np.rint(np.log10(errors))).tolist()]
    return {"blocks": {"cells": cells, "rows": rows, "columns": columns}}


def _differences(own: Array, golden: Array) -> dict[str, Any]:
    agree = (own == golden) | (np.isnan(own) & np.isnan(golden))
    apart = np.where(agree, 0, np.nan_to_num(np.abs(own - golden), nan=np.inf, posinf=np.inf))
    flat = apart.reshape(-1)
    worst = np.argpartition(flat, -min(_WORST, flat.size))[-_WORST:]
    places = [np.unravel_index(at, own.shape) for at in sorted(worst, key=lambda at: (-flat[at], at)) if flat[at]]
    # Each cell holds the largest difference that falls into it, so that one wrong element still shows.
    grid = apart.reshape(-1, own.shape[-1] if own.ndim else 1)
    rows, columns = grid.shape
    for axis, most in enumerate((_ROWS, _COLUMNS)):
        grid = np.maximum.reduceat(grid, range(0, grid.shape[axis], math.ceil(grid.shape[axis] / most)), axis)
    return {
        "error": relative_error(golden, own),
        **_blocks(own, golden),
        "heat": {
            "cells": [[float(f"{n:.3g}") for n in row] for row in grid.tolist()],
            "rows": rows,
            "columns": columns,
        },
        "worst": [
            {"index": list(map(int, at)), "suspect": float(own[at]), "golden": float(golden[at])} for at in places
        ],
    }
