"""Describes an error whose cause is not known."""

from __future__ import annotations

import math

import numpy as np

from layerglass.base.arrays import Array, as_numbers, widened
from layerglass.base.distance import MASKED_BELOW, gain, norm, without_padding
from layerglass.causes.number_fit import FEWEST_VALUES
from layerglass.causes.scene import Scene

_WIDEST_BORDER = 3


def describe(scene: Scene, padding: Array | None) -> str | None:
    """A pattern holds if what it leaves out is noise."""
    own, theirs = as_numbers(scene.golden.result), as_numbers(scene.suspect.result)
    if own.size < FEWEST_VALUES or own.shape != theirs.shape or not math.isfinite(scene.judgement.error):
        return None
    shown = (own.real > MASKED_BELOW) & np.isfinite(own)
    difference = np.where(shown, theirs - own, 0)
    noise = scene.noise * norm(widened(np.where(shown, own, 0)))
    factor, offset = gain(own, theirs), difference[shown].mean().item()
    if scene.remaining(own * factor) <= scene.noise:
        return f"The result is the golden's times a constant factor, {factor:.6g}."
    if scene.remaining(own + offset) <= scene.noise:
        return f"The result is the golden's plus a constant offset, {offset:.4g}."
    signed, difference = difference, np.abs(difference)
    if padding is not None and (real := without_padding(difference, padding)) is not None and norm(real) <= noise:
        return "The error is confined to the padded positions."
    for width in range(1, _WIDEST_BORDER + 1) if own.ndim >= 4 else ():
        inside = difference[..., width:-width, width:-width]
        if inside.size >= difference.size / 8 and norm(inside) <= noise and not _confined(difference, noise):
            return f"The error is confined to a border {width} wide."
    return _confined(difference, noise) or _by_channel(signed, noise)


def _confined(difference: Array, noise: float) -> str | None:
    found = []
    for axis, length in enumerate(difference.shape):
        energy = np.square(np.moveaxis(difference, axis, 0).reshape(length, -1), dtype=np.float64).sum(1)
        # Noise spreads over all slices, so each has its share of it.
        wrong = np.flatnonzero(energy > 4 * noise**2 / length)
        if 0 < len(wrong) < length and length > 2 and energy.sum() - energy[wrong].sum() <= noise**2:
            found.append((len(wrong) / length, axis, wrong))
    if not found:
        return None
    share, axis, wrong = min(found, key=lambda entry: entry[:2])
    length = difference.shape[axis]
    where = f"along axis {axis} of {list(difference.shape)}"
    if wrong[0] + len(wrong) == length and len(wrong) > 1:
        return f"The error is confined to late positions: from {wrong[0]} on, {where}."
    if share > 0.5:
        return None
    listed = ", ".join(map(str, wrong[:6])) + (" and others" if len(wrong) > 6 else "")
    return f"The error is confined to {len(wrong):,} of {length:,} channels or positions ({listed}), {where}."


def _by_channel(difference: Array, noise: float) -> str | None:
    for axis, length in enumerate(difference.shape):
        others = tuple(other for other in range(difference.ndim) if other != axis)
        left = widened(difference - difference.mean(others, keepdims=True))
        if 1 < length <= difference.size / 4 and norm(left) <= noise:
            return f"The error is a constant offset for each channel, along axis {axis} of {list(difference.shape)}."
    return None
