"""One tensor that stands for several of a trace: the same result in each call, shard or rank."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.pieces import Dimensions
from layerglass.runtimes.trace import StepError


class Cutting(NamedTuple):
    """How pieces lie in a joined tensor.

    Equal pieces are stacked on a new first axis, since their shapes do not tell where the other model has them.
    The matcher then finds that axis by value, as it does for any other layout.
    """

    shapes: tuple[Dimensions, ...]
    axis: int | None

    @classmethod
    def of(cls, shapes: Sequence[Dimensions]) -> Cutting | None:
        """None if they differ in more than one axis."""
        if len({len(shape) for shape in shapes}) > 1:
            return None
        axes = [axis for axis, lengths in enumerate(zip(*shapes, strict=True)) if len(set(lengths)) > 1]
        return None if axes[1:] else cls(tuple(shapes), axes[0] if axes else 0 if len(shapes[0]) == 1 else None)

    @property
    def shape(self) -> Dimensions:
        first = self.shapes[0]
        if self.axis is None:
            return (len(self.shapes), *first)
        return (*first[: self.axis], sum(shape[self.axis] for shape in self.shapes), *first[self.axis + 1 :])

    def join(self, pieces: Sequence[Array]) -> Array:
        if tuple(np.shape(piece) for piece in pieces) != self.shapes:
            raise StepError("its pieces have other shapes than were recorded")
        return np.stack(pieces) if self.axis is None else np.concatenate(pieces, self.axis)

    def split(self, whole: Array) -> list[Array]:
        if whole.size != math.prod(self.shape):
            raise StepError("its pieces have other shapes than were recorded")
        whole = whole.reshape(self.shape)
        if self.axis is None:
            return [np.asarray(piece, order="C") for piece in whole]
        ends = list(itertools.accumulate(shape[self.axis] for shape in self.shapes))[:-1]
        return [np.asarray(piece, order="C") for piece in np.split(whole, ends, self.axis)]
