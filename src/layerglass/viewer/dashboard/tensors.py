"""A logged tensor, in the size that a page draws."""

from __future__ import annotations

from typing import Any

import numpy as np

from layerglass.base.arrays import Array, widened

_WINDOW = 48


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
