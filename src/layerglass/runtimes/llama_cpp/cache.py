"""Follows values through llama.cpp's cache, whose writes and reads the graph does not link.

Each element that is read is traced to its write by its place in memory, so no layout of the cache is assumed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array, is_numeric
from layerglass.runtimes.llama_cpp.frames import Frame
from layerglass.runtimes.llama_cpp.records import Record
from layerglass.runtimes.trace import StepError


class Gather(NamedTuple):
    """The kernel of a read. Its inputs are the values that were written."""

    frame: Frame
    places: Array
    """For each element, its place among all the inputs' elements."""
    total: int

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> list[Array]:
        if not all(map(is_numeric, inputs)) or sum(tensor.size for tensor in inputs) != self.total:
            raise StepError("the cache takes only tensors of the size that it had")
        return [np.concatenate([tensor.reshape(-1) for tensor in inputs]).take(self.places)]


class Cache:
    """The layers write to the same places of their own tensors, so they share what is worked out."""

    def __init__(self) -> None:
        self._writes: dict[int, list[tuple[int, Any]]] = {}
        self._places: dict[Any, Array] = {}
        self._reads: dict[Any, Gather | None] = {}

    def write(self, target: Record, value: int, rows: Array | None) -> None:
        """`rows`, with four axes, are those of the target that are set. None sets all of it."""
        key = (target.operand, target.offset, None if rows is None else (rows.shape, rows.tobytes()))
        if key not in self._places:
            *starts, columns = _places_along_axes(target)
            if rows is not None:
                starts[2] = starts[2].reshape(-1)[rows[0, ..., None]]
            self._places[key] = (sum(starts) + columns).reshape(-1)
        self._writes.setdefault(target.root, []).append((value, key))

    def written(self, view: Record) -> list[int]:
        return [value for value, _ in self._writes.get(view.root, ())]

    def read(self, view: Record) -> Gather | None:
        """Without the empty cells at the end. None if it reads others that nothing has written."""
        key = (view.operand, view.offset, *(key for _, key in self._writes.get(view.root, ())))
        if key not in self._reads:
            self._reads[key] = self._gather(view, [self._places[write] for write in key[2:]]) if key[2:] else None
        return self._reads[key]

    def _gather(self, view: Record, writes: list[Array]) -> Gather | None:
        places, wanted = np.concatenate(writes), np.asarray(sum(_places_along_axes(view)))
        origins = np.full(max(places.max(), wanted.max()) + 1, -1, np.int32)
        origins[places] = np.arange(places.size)
        index = origins[wanted]
        if not (filled := index >= 0).any():
            return None
        others = [tuple(other for other in range(4) if other != axis) for axis in range(4)]
        frame = Frame(view.operand, tuple(int(np.flatnonzero(filled.any(axes))[-1]) + 1 for axes in others))
        index = frame.shown(index)
        return Gather(frame, index, places.size) if index.min() >= 0 else None


def _places_along_axes(record: Record) -> list[Array]:
    """Their sum is each element's place in the root, counted in elements."""
    size = Frame.whole(record.operand).dtype.itemsize
    steps = zip(np.indices(record.operand.shape, sparse=True), record.operand.strides, strict=True)
    first, *others = (counts * (stride // size) for counts, stride in steps)
    return [first + record.offset // size, *others]
