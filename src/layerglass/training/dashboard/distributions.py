"""Histograms and tensors, in the sizes that a page draws."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from layerglass.arrays import Array, widened
from layerglass.formats.logs.entries import Histogram
from layerglass.training.tags import spread

if TYPE_CHECKING:
    from layerglass.training.log import RunLog

_MOST_STEPS = 160
_BINS = 40
_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_WINDOW = 48


def histograms(run: RunLog, tag: str) -> dict[str, Any]:
    """Each is read from its file, so of very many only an even spread is."""
    steps = run.steps(tag, "histogram")
    shown = spread(steps, _MOST_STEPS) if len(steps) > _MOST_STEPS else steps
    return {
        "total": len(steps),
        "steps": [{"step": step, **_outline(run.entry(tag, "histogram", step))} for step in shown.tolist()],
    }


def _outline(histogram: Histogram) -> dict[str, Any]:
    """Equal bins from `min` to `max`, whatever bins the tool chose."""
    counts, low, high = histogram.counts, float(histogram.min), float(histogram.max)
    spoilt = int(histogram.nan + histogram.pos_inf + histogram.neg_inf)
    if not (counts.sum() > 0 and np.isfinite(high - low) and np.isfinite(histogram.edges).all()):
        return {"counts": [], "quantiles": [], "nonfinite": spoilt}
    below = np.append(0, np.cumsum(counts))
    edges = np.linspace(low, high, min(_BINS, len(counts)) + 1)
    inner = np.interp(edges[1:-1], histogram.edges, below)
    return {
        "min": low,
        "max": high,
        "mean": float(histogram.sum) / float(below[-1]),
        "counts": np.diff([0, *inner, below[-1]]).round(2).tolist() if high > low else [float(below[-1])],
        "quantiles": np.interp(np.multiply(_QUANTILES, below[-1]), below, histogram.edges).tolist(),
        "nonfinite": spoilt,
    }


def tensor_window(tensor: Array, start: list[int]) -> dict[str, Any]:
    """Statistics of the whole, and a corner of its last two axes.

    `start` has an index for each axis. It is made to fit, since a tag's shape may change from step to step.
    """
    start = start if len(start) == tensor.ndim else [0] * tensor.ndim
    start = [min(at, max(size - 1, 0)) for at, size in zip(start, tensor.shape, strict=True)]
    values = np.abs(tensor) if tensor.dtype.kind == "c" else widened(tensor)
    finite = values[np.isfinite(values)].astype(np.float64)
    window: tuple[Any, ...] = (*start[:-2], *(slice(at, at + _WINDOW) for at in start[-2:]))
    facts = (
        {"min": finite.min(), "max": finite.max(), "mean": finite.mean(), "std": finite.std()} if len(finite) else {}
    )
    return {
        "dtype": tensor.dtype.name,
        "shape": list(tensor.shape),
        "start": start,
        "statistics": {name: float(fact) for name, fact in facts.items()},
        "nonfinite": values.size - len(finite),
        "cells": np.atleast_2d(values[window]).tolist() if values.size else [],
    }
