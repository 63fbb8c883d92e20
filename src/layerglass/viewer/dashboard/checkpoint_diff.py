"""Compares two checkpoints of a model, weight by weight."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.training.checkpoints import stored_weights
from layerglass.training.storage import Location

_CHUNK = 2**20
# A checkpoint does not say which tensors are trained. These are the frameworks' names for the others.
_STATISTIC = re.compile(
    r"(running|moving)_(mean|var|std|min|max)|(^|[./])(batch_stats[./]|(_mean|_variance|min_val|max_val|_?amax)$)"
)


def compare_checkpoints(first: Location, second: Location) -> list[dict[str, Any]]:
    """In the model's order. One pair of tensors is in memory at a time."""
    with stored_weights(first) as before, stored_weights(second) as after:
        rows = []
        for name in {**before, **after}:
            a, b = (side[name]() if name in side else None for side in (before, after))
            row: dict[str, Any] = {"name": name, "shapes": [None if side is None else side.shape for side in (a, b)]}
            if a is not None and b is not None and a.shape == b.shape:
                row |= _difference(a.ravel(), b.ravel())
                row["statistic"] = a.dtype.kind in "iub" or bool(_STATISTIC.search(name))
            rows.append(row)
        return rows


def _difference(first: Array, second: Array) -> dict[str, Any]:
    """`change` is the norm of the difference over the first's norm, and is None where that is zero."""
    sums, largest, nonfinite = np.zeros(4), 0.0, [0, 0]
    with np.errstate(all="ignore"):
        for at in range(0, len(first), _CHUNK):
            a, b = (widened(side[at : at + _CHUNK]).astype(np.float64).ravel() for side in (first, second))
            nonfinite = [count + int((~np.isfinite(side)).sum()) for count, side in zip(nonfinite, (a, b), strict=True)]
            if any(nonfinite):  # A mask's -inf that both have is no difference.
                same = ~np.isfinite(a) & (a == b)
                a, b = np.where(same, 0, a), np.where(same, 0, b)
            gap = b - a
            sums += a @ a, b @ b, a @ b, gap @ gap
            largest = float(np.maximum(largest, np.abs(gap).max()))
        norms, moved = np.sqrt(sums[:2]), float(np.sqrt(sums[3]))
        return {
            "norms": norms.tolist(),
            "change": moved / float(norms[0]) if norms[0] else None if moved else 0.0,
            "cosine": float(sums[2] / norms[0] / norms[1]) if norms.all() else None,
            "largest": largest,
            "nonfinite": nonfinite,
        }
