"""The ways in which two tensors can hold the same values in another order, such as NCHW and NHWC."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.distance import sample_positions

_MOST_AXES = 5
Dimensions = tuple[int, ...]


class Layout(NamedTuple):
    """Read the suspect's tensor with `shape`, and put its axes in the order `axes`."""

    shape: Dimensions = (-1,)
    axes: Dimensions = (0,)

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
def layouts(golden_shape: Dimensions, suspect_shape: Dimensions) -> Layouts:
    """Either tensor's axes may be permuted, and the other's merged or split. The same order comes first."""
    golden, suspect = (tuple(size for size in shape if size != 1) for shape in (golden_shape, suspect_shape))
    wanted = sample_positions(math.prod(golden))
    options, positions, natural = [SAME_ORDER], [wanted], []
    known = {wanted.tobytes()}
    for layout in (*_permuted_suspect(suspect), *_permuted_golden(golden)):
        arranged = tuple(layout.shape[axis] for axis in layout.axes)
        index = np.unravel_index(wanted, arranged)
        found = np.ravel_multi_index([index[layout.axes.index(axis)] for axis in range(len(arranged))], layout.shape)
        if found.tobytes() not in known:
            known.add(found.tobytes())
            if layout.shape == suspect and arranged == golden != suspect:
                natural.append(len(options))
            options.append(layout)
            positions.append(found)
    return Layouts(options, np.stack(positions), natural[:2] or [0])


def likely_layouts(own: Array, theirs: Array) -> list[tuple[float, Layout]]:
    """For two values that may be counterparts although they differ: ways to line them up, and a rough error."""
    if own.dtype.kind == "c" or theirs.dtype.kind == "c":
        return [(1.0, SAME_ORDER)] if own.dtype.kind == theirs.dtype.kind else []
    options = layouts(own.shape, theirs.shape)
    sample = widened(own.reshape(-1)[options.positions[0]]).astype(np.float64)
    samples = widened(theirs.reshape(-1)[options.positions]).astype(np.float64)
    cosines = samples @ sample / np.sqrt(np.square(samples).sum(1)) / math.sqrt(sample.dot(sample))
    # In plain Python, since a repair calls this a thousand times on a handful of numbers.
    unlike = [min(max(1 - cosine, 0.0), 1.0) if math.isfinite(cosine) else 1.0 for cosine in cosines.tolist()]
    chosen = list(options.natural)
    if min(unlike) < min(0.4, *(unlike[index] / 2 for index in chosen)):
        chosen.insert(0, unlike.index(min(unlike)))
    return [(math.sqrt(unlike[index]), options.options[index]) for index in chosen]


def _permuted_suspect(shape: Dimensions) -> list[Layout]:
    return [Layout(shape, axes) for axes in _orders(len(shape))]


def _permuted_golden(shape: Dimensions) -> list[Layout]:
    return [Layout(tuple(shape[axes.index(axis)] for axis in range(len(shape))), axes) for axes in _orders(len(shape))]


def _orders(rank: int) -> list[Dimensions]:
    return list(itertools.permutations(range(rank)))[1:] if rank <= _MOST_AXES else []
