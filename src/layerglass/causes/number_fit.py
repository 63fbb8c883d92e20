"""Fits one of the golden's numbers, such as an epsilon, so that it gives the suspect's result."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.distance import MASKED_BELOW
from layerglass.base.printing import number
from layerglass.causes.scene import Scene

Trial = Callable[[float], Array | None]

FEWEST_VALUES = 8
"""One free number can fit a result with fewer by chance."""
_MOST_STEPS = 10
_LEAST_ALIGNED = 0.4


class Fit(NamedTuple):
    value: float
    result: Array
    text: str


def fit(scene: Scene, trial: Trial, start: float, probe: float) -> Fit | None:
    """By secant steps from the golden's number `start` and another, `probe`. Gives the roundest number that fits."""
    target = widened(scene.suspect.result)
    usable = np.isfinite(target) & (target > MASKED_BELOW)
    if np.count_nonzero(usable) < FEWEST_VALUES:
        return None

    def residual(result: Array) -> Array:
        return (widened(result)[usable] - target[usable]).astype(np.float64)

    last, before = start, residual(scene.golden.result)
    value, best = probe, (math.inf, start)
    for step in range(_MOST_STEPS):
        result = trial(value)
        if result is None or not np.isfinite(now := residual(result)).all():
            value = (value + last) / 2
            continue
        best = min(best, (scene.remaining(result), value))
        change = now - before
        size, along = change.dot(change), change.dot(before)
        if not size or (not step and abs(along) < _LEAST_ALIGNED * math.sqrt(size * before.dot(before))):
            break
        following = value - (value - last) * change.dot(now) / size
        if abs(following - value) <= 1e-7 * abs(value):
            break
        last, before, value = value, now, float(following)
    return _rounded(scene, trial, *best, start) if best[0] <= scene.noise else None


def _rounded(scene: Scene, trial: Trial, remaining: float, value: float, start: float) -> Fit | None:
    good = min(scene.noise, max(1.2 * remaining, 2e-7))
    for candidate in dict.fromkeys((0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 8)))):
        if candidate != start and (result := trial(candidate)) is not None and scene.remaining(result) <= good:
            return Fit(candidate, result, f"about {number(candidate)}" if scene.rounds else number(candidate))
    return None
