"""The figures that people judge an output by: KL divergence, first choices, cosine, and the worst part's error."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.distance import MASKED_BELOW, compared_positions, without_padding

_CHUNK = 1 << 20
"""Elements at a time. The logits of a long text take gigabytes."""
_NEAR_TIE = math.log(2)
"""A first choice is clear if the golden finds it at least twice as likely as the suspect's."""
_NEAR_TIE_SHARE = 0.1
"""Logits too small for that, as in an untrained model, need a lead of this share of their size."""
_GAP = 8.0
"""Slices that are this many times smaller than all larger ones hold another kind of value."""
_FEWEST_ELEMENTS = 8
"""Fewer values than this can be small by chance."""
NEGLIGIBLE = 0.01
"""Beside larger values, smaller ones than this count as zero, like the scores of classes that are absent."""


class Choices(NamedTuple):
    kl: float
    positions: int
    changed: int
    """Positions with another first choice."""
    lost: int
    """Those of them at which the golden's choice was no near tie."""


class Part(NamedTuple):
    error: float
    place: str
    """As an index, such as "[:, :, 4]"."""


def as_rows(tensor: Array, axis: int, real: Array | None) -> Array:
    """One row for each real position."""
    moved = np.moveaxis(tensor, axis, -1)
    rows = moved.reshape(-1, moved.shape[-1])
    kept = _real_rows(moved.shape[:-1], real)
    return rows if kept is None else rows[kept]


def _real_rows(shape: tuple[int, ...], real: Array | None) -> Array | None:
    kept = None if real is None else without_padding(np.arange(math.prod(shape)).reshape(shape), real)
    return None if kept is None else kept.reshape(-1)


def compare_choices(golden: Array, suspect: Array, are_probabilities: bool) -> Choices:
    """Both have one row for each position. Rows in which the golden has NaN are left out."""
    total, positions, changed, lost = 0.0, 0, 0, 0
    step = max(1, _CHUNK // golden.shape[1])
    for start in range(0, len(golden), step):
        own, theirs = (widened(side[start : start + step]) for side in (golden, suspect))
        if not (usable := np.isfinite(own.max(1))).all():
            own, theirs = own[usable], theirs[usable]
        if are_probabilities:
            # A quantized probability of 0 stands for anything below half a step.
            half_step = theirs[theirs > 0].min(initial=1) / 2
            own, theirs = np.log(own), np.log(np.where(theirs <= 0, np.minimum(own, half_step), theirs))
        first, other = own.argmax(1), theirs.argmax(1)
        moved = (first != other) | np.isnan(theirs.max(1))
        total, positions, changed = total + _kl_sum(own, theirs), positions + len(own), changed + int(moved.sum())
        lost += clear_losses(own[moved], other[moved])
    return Choices(max(total / (positions or 1), 0.0) if total < math.inf else math.inf, positions, changed, lost)


def _kl_sum(golden: Array, suspect: Array) -> float:
    own, theirs = (side - side.max(1, keepdims=True) for side in (golden, suspect))
    weights = np.exp(own)
    sums = weights.sum(1, dtype=np.float64)
    terms = np.where(weights > 0, weights * (own - theirs), 0).sum(1, dtype=np.float64)
    return float((terms / sums + np.log(np.exp(theirs).sum(1, dtype=np.float64) / sums)).sum())


def clear_losses(scores: Array, chosen: Array) -> int:
    """In how many rows the golden's best score is well ahead of its score for the suspect's choice."""
    lead = scores.max(1, initial=-math.inf) - np.take_along_axis(scores, chosen[:, None], 1)[:, 0]
    size = np.sqrt(np.square(np.where(scores > MASKED_BELOW, scores, 0)).mean(1))
    return int((lead > np.minimum(_NEAR_TIE, _NEAR_TIE_SHARE * size)).sum())


def worst_cosine(golden: Array, suspect: Array, axis: int, real: Array | None) -> float:
    """That of the worst sample in the batch. A sample with several vectors has their mean."""
    own, theirs = (widened(as_rows(side, axis, real)) for side in (golden, suspect))
    shape = np.moveaxis(golden, axis, -1).shape[:-1]
    rows = _real_rows(shape, real)
    samples = (np.arange(len(own)) if rows is None else rows) // math.prod(shape[1:])
    products, squares, other_squares = (
        np.einsum("ij,ij->i", a, b, dtype=np.float64) for a, b in ((own, theirs), (own, own), (theirs, theirs))
    )
    usable = np.isfinite(squares) & (squares > 0)
    cosines = np.nan_to_num(products / np.sqrt(squares * other_squares), posinf=0, neginf=0)[usable]
    counts = np.bincount(samples[usable])
    return float((np.bincount(samples[usable], cosines)[counts > 0] / counts[counts > 0]).min(initial=1.0))


def worst_part(golden: Array, suspect: Array, real: Array | None) -> Part | None:
    """The slice with the largest relative error, along any axis. None if the output is too small to have parts."""
    if "c" in (golden.dtype.kind, suspect.dtype.kind) or not golden.size:
        return None
    own, theirs = widened(golden), widened(suspect)
    kept = compared_positions(own, theirs)
    if (places := _real_rows(own.shape, real)) is not None:
        is_real = np.zeros(own.shape, bool)
        is_real.flat[places] = True
        kept = is_real if kept is None else kept & is_real
    difference = theirs - own
    if kept is not None:
        own, difference = np.where(kept, own, 0), np.where(kept, difference, 0)
    sizes = np.abs(own)
    squares = np.square(sizes, dtype=np.float64), np.square(difference, dtype=np.float64)
    parts = [part for axis in range(own.ndim) if own.shape[axis] > 1 for part in _parts_along(axis, sizes, *squares)]
    return max(parts, key=lambda part: part.error, default=None)


def _parts_along(axis: int, sizes: Array, squares: Array, errors: Array) -> list[Part]:
    """Each slice is set against the slices of its own size: a confidence against confidences, not against boxes."""
    others = tuple(other for other in range(sizes.ndim) if other != axis)
    peaks, squares, errors = sizes.max(others), squares.sum(others), errors.sum(others)
    elements, parts = sizes.size // len(peaks), []
    for group in _by_size(peaks, elements):
        if not (typical := squares[group].mean()):
            continue
        each = np.sqrt(np.nan_to_num(errors[group], nan=math.inf) / np.maximum(squares[group], typical))
        if elements >= _FEWEST_ELEMENTS:
            error, index = each.max(), f"{group[each.argmax()]}"
        else:
            error, index = math.sqrt(errors[group].mean() / typical), f"{group.min()}:{group.max() + 1}"
        parts.append(Part(float(error) if error < 1e100 else math.inf, f"[{':, ' * axis}{index}]"))
    return parts


def _by_size(peaks: Array, elements: int) -> list[Array]:
    """The slices in groups of like size. Values within 1 are one group, since scores near 0 decide nothing."""
    order = np.argsort(-peaks, kind="stable")
    larger, smaller = peaks[order[:-1]], peaks[order[1:]]
    enough = np.arange(len(smaller), 0, -1) * elements >= _FEWEST_ELEMENTS
    return np.split(
        order, 1 + np.flatnonzero((larger > _GAP * smaller) & (larger > 1) & (smaller >= NEGLIGIBLE) & enough)
    )
