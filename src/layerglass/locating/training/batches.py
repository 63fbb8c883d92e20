"""The stage `data`: splits a step into micro-batches, and finds each of the suspect's samples in the golden's."""

from __future__ import annotations

import math
import re
import zlib
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from layerglass.base.arrays import Array, is_float, widened
from layerglass.base.distance import sample_positions
from layerglass.formats.calls import MODULE, OPERATOR, Call, CallTree, Slot
from layerglass.locating.recorded.measure import ErrorMeter, statistics_error

_SIDE_INPUT = re.compile(r"mask|label|target|position|type|length")
_SAME_ROW = 2e-2
"""Rows of floats are paired up to this error. They may have been cast, and are then judged more closely."""


@dataclass(eq=False)
class Batch:
    """One forward pass of one rank, with its backward pass."""

    rank: int
    calls: list[Call] = field(default_factory=list)
    twins: list[Batch] = field(default_factory=list)
    """The same batch on other ranks, as under tensor parallelism."""

    @property
    def inputs(self) -> Sequence[Slot]:
        return next((call.inputs for call in self.calls if call.kind == MODULE and not call.backward), ())

    @property
    def has_backward(self) -> bool:
        return any(call.backward for call in self.calls)

    @property
    def samples(self) -> Slot | None:
        """The input that tells its samples apart."""
        slots = [slot for slot in self.inputs if slot.shape and slot.size]
        return min(slots, key=lambda slot: (bool(_SIDE_INPUT.search(slot.key)), -slot.size), default=None)


@dataclass(eq=False)
class Overlap:
    """The samples that a batch of each run shares."""

    golden: Batch
    suspect: Batch
    rows: tuple[list[int], list[int]] | None = None
    """None if the two are the same batch."""
    counts: tuple[int, int] = (0, 0)
    """The number of samples in each."""
    pads_left: bool = False


@dataclass
class Matching:
    overlaps: list[Overlap]
    shared: int = 0
    counts: tuple[int, int] = (0, 0)

    @property
    def is_whole(self) -> bool:
        return bool(self.overlaps) and self.counts == (self.shared, self.shared)


def batches_of(tree: CallTree, rank: int) -> list[Batch]:
    """A batch ends where a module is called again at the top, or after a backward pass."""
    batches: list[Batch] = []
    owners: dict[Call, Batch] = {}
    seen: set[str | None] = set()
    for call in tree.root.children:
        if call.kind == MODULE and not call.backward:
            if not batches or call.module in seen or batches[-1].calls[-1].backward:
                batches.append(Batch(rank))
                seen.clear()
            seen.add(call.module)
            owners[call] = batches[-1]
        # Operators outside the model belong to the loss or to the gradients' handling, which are judged by results.
        if batches and (call.kind != OPERATOR or call.collective):
            owners.get(call.forward or call, batches[-1]).calls.append(call)
    return batches


def without_twins(batches: Sequence[Batch]) -> list[Batch]:
    """Of the ranks that run the same batch in the same turn, the first stands for all."""
    kept: dict[object, Batch] = {}
    turns: dict[int, int] = defaultdict(int)
    for batch in batches:
        turns[batch.rank] += 1
        key = (turns[batch.rank], *((s.shape, s.max, s.min, s.mean, s.norm) for s in batch.inputs), _digest(batch))
        if (first := kept.setdefault(key, batch)) is not batch:
            first.twins.append(batch)
    return list(kept.values())


def _digest(batch: Batch) -> int:
    samples = batch.samples
    return zlib.crc32(np.ascontiguousarray(samples.load()).tobytes()) if samples and samples.load else 0


def has_values(batches: Sequence[Batch]) -> bool:
    return all(batch.samples and batch.samples.load for batch in batches)


def match_batches(golden: Sequence[Batch], suspect: Sequence[Batch]) -> Matching:
    if len(golden) == len(suspect) and all(map(_is_same, golden, suspect)):
        return Matching([Overlap(*pair) for pair in zip(golden, suspect, strict=True)])
    if not has_values([*golden, *suspect]):
        return Matching([])
    # Some models take the batch as their second axis.
    axes = range(min(2, *(len(batch.samples.shape) for batch in (*golden, *suspect))))  # type: ignore[union-attr]
    best = Matching([])
    for axis in axes:
        found = _match_rows(golden, suspect, axis)
        best = found if found.is_whole or not axis else best
        if best.is_whole:
            break
    return best


def _is_same(golden: Batch, suspect: Batch) -> bool:
    own, theirs = golden.samples, suspect.samples
    if own is None or theirs is None:
        return own is theirs
    if own.shape != theirs.shape:
        return False
    error = ErrorMeter().error(own, theirs) if own.load and theirs.load else statistics_error(own, theirs)
    return error is None or error <= (_SAME_ROW if is_float(own.dtype) else 0.0 if own.load and theirs.load else 1e-6)


def _match_rows(golden: Sequence[Batch], suspect: Sequence[Batch], axis: int) -> Matching:
    rows = [[rows_of(batch, axis) for batch in side] for side in (golden, suspect)]
    places = [[(at, row) for at, own in enumerate(side) for row in range(len(own))] for side in rows]
    own, theirs = ([row for batch in side for row in batch] for side in rows)
    if len({row.size for row in (*own, *theirs)}) > 1 and not any(map(_mask_of, (*golden, *suspect))):
        own, theirs = _without_padding(own), _without_padding(theirs)
    pairs = _equal_rows(own, theirs)
    if len(pairs) < len(theirs) and len({row.size for row in (*own, *theirs)}) == 1 and own[0].dtype.kind == "f":
        pairs = _near_rows(own, theirs)
    masks = (mask.load() for batch in (*golden, *suspect) if (mask := _mask_of(batch)) and mask.load)
    pads_left = any(not mask[:, 0].all() for mask in masks if mask.ndim == 2)
    overlaps: dict[tuple[int, int], Overlap] = {}
    for first, second in pairs:
        (at, row), (other, other_row) = places[0][first], places[1][second]
        counts = len(rows[0][at]), len(rows[1][other])
        overlap = overlaps.setdefault((other, at), Overlap(golden[at], suspect[other], ([], []), counts, pads_left))
        overlap.rows[0].append(row)  # type: ignore[index]
        overlap.rows[1].append(other_row)  # type: ignore[index]
    for overlap in overlaps.values():
        shapes = {batch.samples.shape for batch in (overlap.golden, overlap.suspect)}  # type: ignore[union-attr]
        if len(shapes) == 1 and overlap.rows == (list(range(overlap.counts[0])),) * 2:
            overlap.rows = None
    return Matching([overlaps[key] for key in sorted(overlaps)], len(pairs), (len(own), len(theirs)))


def _mask_of(batch: Batch) -> Slot | None:
    shape = batch.samples.shape if batch.samples else None
    return next((slot for slot in batch.inputs if "attention_mask" in slot.key and slot.shape == shape), None)


def rows_of(batch: Batch, axis: int = 0) -> list[Array]:
    """Its samples, flat, and without the positions that its mask leaves out."""
    samples, mask = batch.samples, _mask_of(batch)
    assert samples and samples.load
    values = samples.load()
    values = (
        widened(values).astype(np.float32)
        if is_float(samples.dtype)
        else values.astype(np.complex64 if values.dtype.kind == "c" else np.int64)
    )
    rows = [row.reshape(-1) for row in np.moveaxis(values, axis, 0)]
    if mask is None or mask.load is None:
        return rows
    return [row[kept.reshape(-1) != 0] for row, kept in zip(rows, np.moveaxis(mask.load(), axis, 0), strict=True)]


def _without_padding(rows: Sequence[Array]) -> list[Array]:
    """With no mask, the commonest last value of the rows that repeat theirs is taken for the padding."""
    ends = [row[-1] for row in rows if row.size > 1 and row[-1] == row[-2]]
    padding = max(set(ends), key=ends.count) if ends else 0
    return [row[: np.flatnonzero(row != padding).max(initial=-1) + 1] for row in rows]


def _equal_rows(own: Sequence[Array], theirs: Sequence[Array]) -> list[tuple[int, int]]:
    free: dict[bytes, deque[int]] = defaultdict(deque)
    for index, row in enumerate(own):
        free[row.tobytes()].append(index)
    return [(left.popleft(), index) for index, row in enumerate(theirs) if (left := free.get(row.tobytes()))]


def _near_rows(own: Sequence[Array], theirs: Sequence[Array]) -> list[tuple[int, int]]:
    positions = sample_positions(own[0].size, 512)
    samples = np.nan_to_num(np.stack([row[positions] for row in own]).astype(np.float64))
    sizes = np.square(samples).sum(1)
    taken, pairs = np.zeros(len(own)), []
    for index, row in enumerate(theirs):
        sample = np.nan_to_num(row[positions].astype(np.float64))
        squares = sizes - 2 * samples @ sample + sample @ sample + taken
        if squares[best := int(squares.argmin())] <= _SAME_ROW**2 * sizes[best]:
            pairs.append((best, index))
            taken[best] = math.inf
    return pairs
