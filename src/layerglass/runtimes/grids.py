"""What runtimes need to declare quantized tensors."""

from __future__ import annotations

import math

import numpy as np

from layerglass.base.arrays import Array
from layerglass.runtimes.trace import UNIFORM_ERROR, Grid

_SAMPLED = 1 << 14


def levels_on(grid: Grid, real: Array, dtype: np.dtype[np.integer], highest: int | None = None) -> Array:
    """The nearest integers that the type holds. A NaN becomes the lowest."""
    ends = np.iinfo(dtype)
    levels = np.rint(real / grid.scale + grid.zero_point)
    return np.asarray(np.fmin(np.fmax(levels, ends.min), ends.max if highest is None else highest), dtype)


def weight_error(levels: Array, zero_point: Array) -> float:
    """For `Quantization.weights`. It is taken from the integers, so that a wrong scale cannot excuse itself."""
    sample = levels.reshape(-1)[:: levels.size // _SAMPLED | 1].astype(np.float32) - np.mean(zero_point)
    size = math.sqrt(np.mean(np.square(sample))) if sample.size else 0.0
    return min(UNIFORM_ERROR / size, 1.0) if size else 0.0


def result_range(grid: Grid, lowest: int, highest: int) -> tuple[float, float, float]:
    """For `Quantization.result`, from the lowest and the highest level."""
    low, high = (grid.real(np.array(end)) for end in (lowest, highest))
    return float(grid.scale.max()), float(low.min()), float(high.max())
