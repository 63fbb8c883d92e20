"""The ways in which frameworks resize an image, each as one matrix per axis."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from layerglass.base.arrays import Array

_SOURCES: dict[str, Callable[[Array, int, int], Array]] = {
    "half-pixel centres": lambda index, old, new: (index + 0.5) * old / new - 0.5,
    "aligned corners": lambda index, old, new: index * (old - 1) / max(new - 1, 1),
    "asymmetric coordinates": lambda index, old, new: index * old / new,
}


def _linear(distance: Array) -> Array:
    return np.maximum(1 - distance, 0)


def _cubic(a: float, distance: Array) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, np.where(distance < 2, a * (distance - 1) * (distance - 2) ** 2, 0))


def _filtered(weigh: Callable[[Array], Array], source: str, antialias: bool, old: int, new: int) -> Array:
    centres = _SOURCES[source](np.arange(new), old, new)[:, None]
    if antialias:
        weights = weigh(np.abs(np.arange(old) - centres) / max(old / new, 1))
        return weights / weights.sum(1, keepdims=True)
    taps = np.arange(-2, old + 2)
    return weigh(np.abs(taps - centres)) @ np.eye(old)[taps.clip(0, old - 1)]


def _nearest(offset: float, old: int, new: int) -> Array:
    return np.eye(old)[np.floor((np.arange(new) + offset) * old / new + 1e-9).astype(int).clip(0, old - 1)]


def _resize(matrix: Callable[[int, int], Array], x: Array, shape: tuple[int, ...]) -> Array:
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if old != new:
            x = np.moveaxis(np.moveaxis(x, axis, -1) @ matrix(old, new).T.astype(x.dtype), -1, axis)
    return x


_FILTERS: dict[str, Callable[[Array], Array]] = {
    "linear": _linear,
    "cubic (a = -0.75)": functools.partial(_cubic, -0.75),
    "cubic (a = -0.5)": functools.partial(_cubic, -0.5),
}
_MATRICES = {
    "nearest, rounding down": functools.partial(_nearest, 0.0),
    "nearest, by pixel centres": functools.partial(_nearest, 0.5),
    **{
        f"{name} with {source}": functools.partial(_filtered, weigh, source, False)
        for name, weigh in _FILTERS.items()
        for source in _SOURCES
    },
    **{
        f"{name} with antialiasing": functools.partial(_filtered, weigh, "half-pixel centres", True)
        for name, weigh in _FILTERS.items()
    },
}
RESIZES = {name: functools.partial(_resize, matrix) for name, matrix in _MATRICES.items()}
