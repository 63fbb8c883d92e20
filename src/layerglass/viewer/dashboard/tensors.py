"""A logged tensor, in the size that a page draws."""

from __future__ import annotations

from typing import Any

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.report.previews import finite_statistics

_WINDOW = 48


def tensor_window(tensor: Array, start: list[int]) -> dict[str, Any]:
    """Statistics of the whole, and a corner of its last two axes.

    `start` has an index for each axis. It is made to fit, since a tag's shape may change from step to step.
    """
    start = start if len(start) == tensor.ndim else [0] * tensor.ndim
    start = [min(at, max(size - 1, 0)) for at, size in zip(start, tensor.shape, strict=True)]
    values = np.abs(tensor) if tensor.dtype.kind == "c" else widened(tensor)
    found = finite_statistics(values.astype(np.float64))
    window: tuple[Any, ...] = (*start[:-2], *(slice(at, at + _WINDOW) for at in start[-2:]))
    return {
        "dtype": tensor.dtype.name,
        "shape": list(tensor.shape),
        "start": start,
        "statistics": {name: found[name] for name in ("min", "max", "mean", "std") if name in found},
        "nonfinite": int(found["nonFinite"]),
        "cells": np.atleast_2d(values[window]).tolist() if values.size else [],
    }
