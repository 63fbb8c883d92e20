"""Chooses the histograms of a tag that a page draws: an even sample, and the outliers between them."""

from __future__ import annotations

import itertools
import time
from typing import Any

import numpy as np

from layerglass.base.arrays import Array
from layerglass.formats.logs.entries import Histogram
from layerglass.training.log import RunLog
from layerglass.training.tags import spread

_BINS = 40
_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_READ_SECONDS = 0.3
_OUTLIER = 0.5  # It exceeds its neighbours' range by this share of it.


class HistogramRanges:
    """The range of each histogram of a tag. Each is read from its file, so a long series takes several requests."""

    def __init__(self) -> None:
        self._times: Array = np.zeros(0)
        self._ranges: Array = np.zeros((0, 3))
        """The lowest and highest element of each that was read, and how many are not finite."""

    def selection(self, run: RunLog, tag: str, most: int, first: int = 0, end: int | None = None) -> dict[str, Any]:
        """Of the positions from `first` to `end`: an even spread of `most`, and what stands out between those."""
        steps = run.steps(tag, "histogram")
        self._read_more(run, tag)
        shown = np.arange(len(steps))[first:end]
        if len(shown) > most:
            even = spread(shown, most).tolist()
            odd = [at for gap in itertools.pairwise(even) for at in self._outliers(*gap)]
            shown = np.unique(even + odd)
        nonfinite = np.flatnonzero(self._ranges[:, 2])
        return {
            "total": len(steps),
            "unchecked": len(steps) - len(self._ranges),
            "nonfinite_from": int(steps[nonfinite[0]]) if len(nonfinite) else None,
            "steps": [
                {"position": at, "step": int(steps[at]), **_outline(run.entry(tag, "histogram", position=at))}
                for at in shown.tolist()
            ],
        }

    def _read_more(self, run: RunLog, tag: str) -> None:
        times, deadline = run.times(tag, "histogram"), time.monotonic() + _READ_SECONDS
        is_same = np.array_equal(times[: len(self._times)], self._times, equal_nan=True)
        known, new = self._ranges if is_same else self._ranges[:0], []
        for at in range(len(known), len(times)):
            histogram = run.entry(tag, "histogram", position=at)
            new.append((histogram.min, histogram.max, histogram.nonfinite))
            if time.monotonic() > deadline:
                break
        self._ranges = np.vstack([known, *new])
        self._times = times[: len(self._ranges)].copy()

    def _outliers(self, before: int, after: int) -> list[int]:
        """Between two that are shown: the first that is not finite, and the lowest and highest if they reach far."""
        between, sides = self._ranges[before + 1 : after], self._ranges[before : after + 1 : after - before]
        if not len(between):
            return []
        found = np.flatnonzero(between[:, 2])[:1].tolist()
        low, high = np.fmin.reduce(sides[:, 0]), np.fmax.reduce(sides[:, 1])
        with np.errstate(all="ignore"):
            for beyond in (low - between[:, 0], between[:, 1] - high):
                at = int(np.nan_to_num(beyond).argmax())
                found += [at] if beyond[at] > _OUTLIER * (high - low) else []
        return [before + 1 + at for at in found]


def _outline(histogram: Histogram) -> dict[str, Any]:
    """Equal bins from `min` to `max`, whatever bins the tool chose."""
    counts, low, high = histogram.counts, float(histogram.min), float(histogram.max)
    if not (counts.sum() > 0 and np.isfinite(high - low) and np.isfinite(histogram.edges).all()):
        return {"counts": [], "quantiles": [], "nonfinite": histogram.nonfinite}
    below = np.append(0, np.cumsum(counts))
    edges = np.linspace(low, high, min(_BINS, len(counts)) + 1)
    inner = np.interp(edges[1:-1], histogram.edges, below)
    return {
        "min": low,
        "max": high,
        "mean": float(histogram.sum) / float(below[-1]),
        "counts": np.diff([0, *inner, below[-1]]).round(2).tolist() if high > low else [float(below[-1])],
        "quantiles": np.interp(np.multiply(_QUANTILES, below[-1]), below, histogram.edges).tolist(),
        "nonfinite": histogram.nonfinite,
    }
