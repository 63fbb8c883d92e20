"""The ways in which two tensors can hold the same values in another order, such as NCHW and NHWC."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.distance import sketch_positions

_MOST_AXES = 5
_HEAD_SIZES = (8, 16, 24, 32, 48, 64, 72, 80, 96, 112, 128, 160, 192, 256)
Dimensions = tuple[int, ...]


class Layout(NamedTuple):
    """Read the suspect's tensor with `shape`, and put its axes in the order `axes`."""

    shape: Dimensions = (-1,)
    axes: Dimensions = (0,)
    within_heads: bool = False
    """It reorders each head's channels: one side rotates adjacent pairs, and the other a head's two halves."""

    def arrange(self, suspect: Array, golden_shape: Dimensions) -> Array:
        if self is SAME_ORDER:
            return suspect.reshape(golden_shape)
        return suspect.reshape(self.shape).transpose(self.axes).reshape(golden_shape)

    def restore(self, golden: Array, suspect_shape: Dimensions) -> Array:
        """The reverse of `arrange`."""
        arranged = golden.reshape([self.shape[axis] for axis in self.axes])
        return arranged.transpose(np.argsort(self.axes)).reshape(suspect_shape)


SAME_ORDER = Layout()


class Layouts(NamedTuple):
    options: list[Layout]
    positions: Array
    """For each option, where the golden's sample lies in the flat suspect."""
    natural: list[int]
    """The options that the shapes alone suggest."""


@functools.lru_cache(maxsize=4096)
def layouts(golden_shape: Dimensions, suspect_shape: Dimensions, heads: bool = False) -> Layouts:
    """Either tensor's axes may be permuted, and the other's merged or split. The same order comes first.

    With `heads`, the channels may also be reordered within each head, as those of queries and keys may be.
    """
    golden, suspect = (tuple(size for size in shape if size != 1) for shape in (golden_shape, suspect_shape))
    wanted = sketch_positions(math.prod(golden))
    options, positions, natural = [SAME_ORDER], [wanted], []
    known = {wanted.tobytes()}
    permuted = [*_permuted_suspect(suspect), *_permuted_golden(golden)]
    for layout in (*permuted, *(_reordered_heads(golden, suspect, permuted) if heads else ())):
        arranged = tuple(layout.shape[axis] for axis in layout.axes)
        index = np.unravel_index(wanted, arranged)
        found = np.ravel_multi_index([index[layout.axes.index(axis)] for axis in range(len(arranged))], layout.shape)
        if found.tobytes() not in known:
            known.add(found.tobytes())
            if layout.shape == suspect and arranged == golden != suspect:
                natural.append(len(options))
            options.append(layout)
            positions.append(found)
    natural = natural or [options.index(layout) for layout in _unstacked(golden, suspect) if layout in options]
    return Layouts(options, np.stack(positions), natural[:2] or [0])


def likely_layouts(own: Array, theirs: Array, heads: bool = False) -> list[tuple[float, Layout]]:
    """For two values that may be counterparts although they differ: ways to line them up, and a rough error."""
    if own.dtype.kind == "c" or theirs.dtype.kind == "c":
        return [(1.0, SAME_ORDER)] if own.dtype.kind == theirs.dtype.kind else []
    options = layouts(own.shape, theirs.shape, heads)
    sample = widened(own.reshape(-1)[options.positions[0]]).astype(np.float64)
    samples = widened(theirs.reshape(-1)[options.positions]).astype(np.float64)
    cosines = samples @ sample / np.sqrt(np.square(samples).sum(1)) / math.sqrt(sample.dot(sample))
    # In plain Python, since a repair calls this a thousand times on a handful of numbers.
    unlike = [min(max(1 - cosine, 0.0), 1.0) if math.isfinite(cosine) else 1.0 for cosine in cosines.tolist()]
    chosen = list(options.natural)
    for index in chosen[1:]:  # Rows and columns of one size fit both ways round. Chance must not swap them.
        unlike[index] = unlike[index] if unlike[index] < unlike[chosen[0]] / 2 else max(unlike[i] for i in chosen)
    if min(unlike) < min(0.4, *(unlike[index] / 2 for index in chosen)):
        chosen.insert(0, unlike.index(min(unlike)))
    return [(math.sqrt(unlike[index]), options.options[index]) for index in chosen]


def moved_channels(shape: Dimensions) -> list[Layout]:
    """For images with as many channels as rows and columns, whose shape does not show where the channels are."""
    if len(shape) < 4 or len(set(shape[1:])) > 1 or shape[1] == 1:
        return []
    rank = len(shape)
    return [Layout(shape, (0, rank - 1, *range(1, rank - 1))), Layout(shape, (0, *range(2, rank), 1))]


def _permuted_suspect(shape: Dimensions) -> list[Layout]:
    return [Layout(shape, axes) for axes in _orders(len(shape))]


def _permuted_golden(shape: Dimensions) -> list[Layout]:
    return [Layout(tuple(shape[axes.index(axis)] for axis in range(len(shape))), axes) for axes in _orders(len(shape))]


def _unstacked(golden: Dimensions, suspect: Dimensions) -> list[Layout]:
    """The suspect's first axis counts heads or shards, which the golden has side by side in a later axis."""
    own, theirs = ({*itertools.accumulate(shape, operator.mul)} for shape in (golden, suspect))
    if own <= theirs or theirs <= own:
        return []
    places = range(2, len(suspect))
    fitting = [at for at in places if {(outer := math.prod(suspect[1:at])), outer * suspect[0] * suspect[at]} <= own]
    return [Layout(suspect, (*range(1, at), 0, *range(at, len(suspect)))) for at in fitting]


def _reordered_heads(golden: Dimensions, suspect: Dimensions, permuted: list[Layout]) -> Iterator[Layout]:
    """A head is a part of the last axis, all of it if other axes are permuted, or some rows of a matrix."""
    if not golden or not suspect:
        return
    count, widths = math.prod(golden), (golden[-1], suspect[-1])
    for size in _HEAD_SIZES:
        for pairs in ((size // 2, 2), (2, size // 2)):
            if not any(width % size for width in widths):
                yield Layout((count // size, *pairs), (0, 2, 1), True)
            if len(golden) == 2 and golden == suspect[::-1] and not suspect[1] % size:
                yield Layout((suspect[0], suspect[1] // size, *pairs), (1, 3, 2, 0), True)
            if len(golden) == 2 == len(suspect) and not suspect[0] % size and suspect in (golden, golden[::-1]):
                rows = suspect[0] // size, *pairs, suspect[1]
                if suspect == golden:
                    yield Layout(rows, (0, 2, 1, 3), True)
                if suspect == golden[::-1]:
                    yield Layout(rows, (3, 0, 2, 1), True)
    for shape, axes, _ in permuted:
        if axes[-1] == len(axes) - 1 and shape[-1] in _HEAD_SIZES:
            for pairs in ((shape[-1] // 2, 2), (2, shape[-1] // 2)):
                yield Layout((*shape[:-1], *pairs), (*axes[:-1], len(axes), len(axes) - 1), True)


def _orders(rank: int) -> list[Dimensions]:
    return list(itertools.permutations(range(rank)))[1:] if rank <= _MOST_AXES else []
