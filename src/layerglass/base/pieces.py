"""Tensors in pieces: whether one array is several others side by side, their sum or their mean."""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, as_numbers, widened
from layerglass.base.distance import norm, relative_error, sketch_positions

Dimensions = tuple[int, ...]

_FUSED_BLOCKS = (2, 3)
"""A gate with its up projection, and queries with keys and values."""
_CLEARLY_BETTER = 0.5


class Way(enum.Enum):
    COPIES = "copies"
    SLICES = "slices"
    SUM = "sum"
    MEAN = "mean"


class Joining(NamedTuple):
    """How pieces make a whole."""

    way: Way
    axis: int | None = None
    """The axis along which slices lie. None for slices of the flattened tensor."""
    blocks: int = 1
    """The whole is this many fused tensors, and each piece holds a slice of every one."""

    def join(self, pieces: Sequence[Array], shape: Dimensions) -> Array:
        """The whole, without any padding at its end. Of copies, the first."""
        if self.way is Way.COPIES:
            return pieces[0].reshape(shape)
        if self.way is not Way.SLICES:
            total = functools.reduce(np.add, map(as_numbers, pieces))
            return np.reshape(total / len(pieces) if self.way is Way.MEAN else total, shape)
        if self.axis is None:
            return np.concatenate([piece.reshape(-1) for piece in pieces])[: math.prod(shape)].reshape(shape)
        parts = [np.split(piece, self.blocks, self.axis) for piece in pieces]
        whole = np.concatenate([part[block] for block in range(self.blocks) for part in parts], self.axis)
        return whole[(slice(None),) * self.axis + (slice(shape[self.axis]),)]

    def describe(self, count: int) -> str:
        if self.way is Way.SLICES:
            return f"{count} slices" if self.axis is None else f"{count} slices along axis {self.axis}"
        return f"{count} copies" if self.way is Way.COPIES else f"the {self.way.value} of {count} terms"


class Joined(NamedTuple):
    joining: Joining
    error: float
    """Relative to the whole. Of copies, the worst one's."""


def joinings(shape: Dimensions, shapes: Sequence[Dimensions]) -> list[Joining]:
    """The ways that the shapes allow, the plainest first. Equal slices may end in padding, as FSDP's do."""
    if not shapes:
        return []
    if all(other == shape for other in shapes):
        return [Joining(Way.COPIES), Joining(Way.SUM), Joining(Way.MEAN)] if shapes[1:] else [Joining(Way.COPIES)]
    found = []
    for axis in range(len(shape)):
        if all(len(other) == len(shape) and _but(other, axis) == _but(shape, axis) for other in shapes):
            lengths = [other[axis] for other in shapes]
            if _fills(lengths, shape[axis]):
                found.append(Joining(Way.SLICES, axis))
            if sum(lengths) == shape[axis]:
                fused = (count for count in _FUSED_BLOCKS if not any(length % count for length in lengths))
                found += [Joining(Way.SLICES, axis, count) for count in fused]
    if not found and _fills([math.prod(other) for other in shapes], math.prod(shape)):
        found.append(Joining(Way.SLICES))
    return found


def best_joining(whole: Array, pieces: Sequence[Array]) -> Joined | None:
    """The way that comes closest, however far that is. None if the shapes allow no way."""
    best = None
    for joining in joinings(whole.shape, [piece.shape for piece in pieces]):
        results = pieces if joining.way is Way.COPIES else [joining.join(pieces, whole.shape)]
        error = max(relative_error(whole, result) for result in results)
        if best is None or error < _CLEARLY_BETTER * best.error:
            best = Joined(joining, error)
        if not best.error:
            break
    return best


def slices_of(whole: Array, joining: Joining, shapes: Sequence[Dimensions]) -> list[Array]:
    """What each slice of these shapes should hold, with zeros as its padding. The reverse of `Joining.join`."""
    axis = joining.axis or 0
    lengths = [math.prod(shape) if joining.axis is None else shape[axis] for shape in shapes]
    whole = whole.reshape(-1) if joining.axis is None else whole
    if padding := sum(lengths) - whole.shape[axis]:
        whole = np.pad(whole, [(0, padding * (index == axis)) for index in range(whole.ndim)])
    ends = list(itertools.accumulate(length // joining.blocks for length in lengths))[:-1]
    blocks = [np.split(block, ends, axis) for block in np.split(whole, joining.blocks, axis)]
    parts = blocks[0] if joining.blocks == 1 else [np.concatenate(part, axis) for part in zip(*blocks, strict=True)]
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


class Slice(NamedTuple):
    axis: int
    start: int
    cosine: float
    """Of samples of 64 elements. That of unrelated tensors has a standard deviation of 0.125."""


def find_slice(whole: Array, piece: Array) -> Slice | None:
    """Where a piece is most like the whole, among the places that slices of its length have from either end.

    It reads only a sample of each. None if the shapes differ in other than one axis.
    """
    axes = [axis for axis in range(piece.ndim) if whole.ndim == piece.ndim and whole.shape[axis] != piece.shape[axis]]
    if len(axes) != 1 or not 0 < piece.shape[axes[0]] < whole.shape[axes[0]] or not piece.size:
        return None
    (axis,) = axes
    last, length = whole.shape[axis] - piece.shape[axis], piece.shape[axis]
    starts = np.array(sorted({*range(0, last + 1, length), *range(last, 0, -length)}))
    index = np.unravel_index(sketch_positions(piece.size), piece.shape)
    sample = widened(piece[index]).astype(np.float64)
    shifted = tuple(places + starts[:, None] * (other == axis) for other, places in enumerate(index))
    samples = widened(whole[shifted]).astype(np.float64)
    cosines = np.nan_to_num(samples @ sample / (np.sqrt(np.square(samples).sum(1)) * norm(sample) + 1e-300))
    return Slice(axis, int(starts[cosines.argmax()]), float(cosines.max()))


def _but(shape: Dimensions, axis: int) -> Dimensions:
    return shape[:axis] + shape[axis + 1 :]


def _fills(lengths: Sequence[int], length: int) -> bool:
    return sum(lengths) == length or set(lengths) == {math.ceil(length / len(lengths))}
