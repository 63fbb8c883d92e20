"""Joins one tag's points from the launches that make up an attempt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layerglass.base.errors import LayerglassError
from layerglass.formats.logs.index import Key, Points, joined
from layerglass.training.launches import Launch, Part
from layerglass.training.logfiles import LogFile

_NEVER = int(np.iinfo(np.int64).max)


class Segment(NamedTuple):
    """One launch's share of an attempt. An attempt has a segment for each time that it was resumed."""

    launch: Launch
    resumed_at: int | None = None
    cut: int | None = None
    """What earlier segments logged from this step on is left to the parent."""
    parent_end: int | None = None
    """Where the parent's main tag ended, if the cut was inferred from that tag. None if the writer declared the cut."""
    is_evaluation: bool = False
    """It did not train, but added results."""


class Series(NamedTuple):
    points: Points
    """In the order in which they were written. Steps may repeat and go back."""
    files: list[tuple[LogFile, int]]
    """Where they come from, and how many from each."""

    def source(self, position: int) -> LogFile:
        ends = np.cumsum([count for _, count in self.files])
        return self.files[int(ends.searchsorted(position, side="right"))][0]


def resolve(segments: Sequence[Segment], key: Key, rank: int) -> Series:
    limit = _NEVER
    cuts: list[Segment] = []
    kept: dict[Part, Points] = {}
    for segment in reversed(segments):
        for part in reversed(segment.launch.parts):
            if part.file.rank == rank and key in part.counts and part not in kept:
                points = part.points(key)
                limit, cuts = min([limit, *(_limit(later, key, points) for later in cuts)]), []
                points = _before(limit, points)
                kept[part] = _without_copies(points, part.file, key[0]) if part.file.reader == "mindspore" else points
        cuts += [segment] * (segment.cut is not None)
    pieces = list(reversed(kept.items()))
    return Series(joined([points for _, points in pieces]), [(part.file, len(got.steps)) for part, got in pieces])


def _limit(segment: Segment, key: Key, earlier: Points) -> int:
    """A tag may count something else than steps, such as epochs or tokens. It is cut where it starts again."""
    counts_more = segment.parent_end is not None and earlier.steps[-1] > 2 * segment.parent_end > 0
    limit = _NEVER if segment.cut is None or counts_more else segment.cut
    again = segment.launch.first_step(key)
    if again is not None and again < limit and (earlier.steps[1:] > earlier.steps[:-1]).all():
        return again
    return limit


def _before(limit: int, points: Points) -> Points:
    if limit == _NEVER:
        return points
    kept = points.steps < limit
    count = int(np.count_nonzero(kept))
    return points.take(slice(count) if kept[:count].all() else kept)  # A slice copies nothing.


def _without_copies(points: Points, file: LogFile, kind: str) -> Points:
    """MindSpore writes an epoch's last step twice."""
    again = np.flatnonzero(points.steps[1:] == points.steps[:-1]) + 1
    if kind == "scalar":
        bits = points.values.view(np.int64)
        copies = again[bits[again] == bits[again - 1]].tolist()
    else:
        copies = [at for at in again.tolist() if _are_alike(points.take([at - 1, at]), file, kind)]
    return Points(*(np.delete(column, copies) for column in points)) if copies else points


def _are_alike(pair: Points, file: LogFile, kind: str) -> bool:
    from layerglass.formats.logs.native import pack

    try:
        entries = [file.load(int(place), int(row), kind) for place, row in zip(pair.places, pair.values, strict=True)]
    except LayerglassError:  # Whoever asks for the entry is told.
        return False
    return pack(kind, entries[0]) == pack(kind, entries[1])
