"""The ranges of quantized tensors, and whether what they cut off is calibration, an activation function or a fault."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array
from layerglass.runtimes.trace import OUTLIER_SHARE, Grid


class Cut(NamedTuple):
    bound: Any
    saturates: bool
    """Else it is a ReLU or a ReLU6 that was folded into the range."""


def limits(grid: Grid, levels: Array) -> tuple[Array, Array]:
    """The lowest and the highest real number that a quantized tensor can hold."""
    import ml_dtypes

    ends = ml_dtypes.iinfo(levels.dtype) if "int" in levels.dtype.name else ml_dtypes.finfo(levels.dtype)
    low, high = (grid.real(np.array(float(end))) for end in (ends.min, ends.max))
    return np.minimum(low, high), np.maximum(low, high)


def saturates(excess: Array, width: Any) -> bool:
    """`excess` is how far each value lies outside a quantizer's range.

    Any input can go a little beyond what calibration saw, and in a small tensor that is soon a large share.
    """
    return bool(excess.size and (excess > 0).mean() > OUTLIER_SHARE and (excess > width / 2).any())


def cuts(tensor: Array, low: Any, high: Any, spacing: Any) -> list[Cut | None]:
    """For the lower and the upper end of a range. None for one that cuts off only outliers, as calibration does."""
    # A GELU's negative values may all be too small for a level of their own. That is no ReLU.
    from_zero = bool(np.all(low == 0) and (tensor < -spacing).any())
    found: list[Cut | None] = []
    for bound, excess, folded in ((low, low - tensor, 0.0), (high, tensor - high, 6.0)):
        if from_zero and np.allclose(bound, folded, 1e-4):
            found.append(Cut(folded, False))
        else:
            found.append(Cut(bound, True) if saturates(excess - spacing, high - low) else None)
    return found


def without_outliers(tensor: Array, low: Any, high: Any, spacing: Any) -> Array:
    """Cut off at those ends of the range that hold all but a few of its values.

    If one end saturates, neither cuts: the error at the other end would excuse it.
    """
    lower, upper = found = cuts(tensor, low, high, spacing)
    if any(cut and cut.saturates for cut in found):
        return tensor
    return np.asarray(tensor.clip(-np.inf if lower else low, np.inf if upper else high), tensor.dtype)
