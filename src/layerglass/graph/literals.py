"""The contents of constants that are settings and not weights: one number, or a few integers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.graph.core import Value

_MOST_INTEGERS = 8


class ListingLoader(ABC):
    """A Value's `load` that needs no NumPy for a few numbers. Importing that is a fifth of the time to a picture."""

    __slots__ = ()

    @abstractmethod
    def __call__(self) -> Any:
        """The array."""

    @abstractmethod
    def listed(self) -> Any | None:
        """As the array's `tolist` would give them, or None if it takes the array."""


def literal_in(value: Value) -> Any | None:
    """A number or nested lists of them; None for anything larger."""
    dtype, shape = value.dtype or "", value.shape
    if value.load is None or shape is None:
        return None
    sizes = [size for size in shape if isinstance(size, int) and size > 0]
    most = _MOST_INTEGERS if dtype in ("int64", "int32") else 1
    if len(sizes) < len(shape) or math.prod(sizes) > most or not any(k in dtype for k in ("int", "float", "bool")):
        return None
    if isinstance(value.load, ListingLoader) and (listed := value.load.listed()) is not None:
        return listed
    try:
        array = value.load()
    except LayerglassError:  # A model whose weight files are missing can still be drawn.
        return None
    return array if array is None else (array.astype(float) if "float" in dtype else array).tolist()
