"""What is known of one log file so far: its scalars, and where each larger entry lies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array

Key = tuple[str, str]
"""A kind of entry and a tag. The kinds are scalar, histogram, image, text, tensor, graph, finding and profile."""


class Points(NamedTuple):
    """One series, in the order in which it was written."""

    steps: Array
    times: Array
    values: Array
    """For any kind but scalars: which of its record's entries this is."""
    places: Array
    """Where each point's record starts in the file."""

    def take(self, chosen: Any) -> Points:
        return Points(*(column[chosen] for column in self))


def joined(pieces: Sequence[Points]) -> Points:
    return pieces[0] if len(pieces) == 1 else Points(*map(np.concatenate, zip(*pieces, strict=True)))


def by_code(codes: Array, points: Points) -> Iterator[tuple[int, Points]]:
    """Split points by a number that stands for their series, keeping their order."""
    if codes.min() == codes.max():
        yield int(codes[0]), points
        return
    # NumPy sorts 16-bit numbers in linear time.
    order = np.argsort(codes.astype(np.uint16) if codes.max() < 2**16 else codes, kind="stable")
    codes, points = codes[order], points.take(order)
    starts = [0, *(np.flatnonzero(codes[1:] != codes[:-1]) + 1).tolist()]
    for start, end in zip(starts, [*starts[1:], len(codes)], strict=True):
        yield int(codes[start]), points.take(slice(start, end))


@dataclass
class Index:
    offset: int = 0
    """The end of the last whole record. Scanning goes on from here when the file grows."""
    series: dict[Key, list[Points]] = field(default_factory=dict)
    restarts: list[tuple[int, int | None, float, dict[str, Any]]] = field(default_factory=list)
    """For each: its place in the file, its step if that is told, its time, and the lineage until then."""
    lineage: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    """What a format has to remember between scans. Like `lineage`, it holds JSON values only."""
    skipped: int = 0
    """Damaged bytes that lie before a whole record."""
    _rows: dict[Key, list[tuple[int, float, float, int]]] = field(default_factory=dict)
    _pieces: dict[Key, list[Points]] = field(default_factory=dict)

    def add(self, kind: str, tag: str, step: int, time: float, value: float, place: int) -> None:
        self._rows.setdefault((kind, tag), []).append((step, time, value, place))

    def extend(self, kind: str, tag: str, points: Points) -> None:
        self._pieces.setdefault((kind, tag), []).append(points)

    def describe(self, facts: dict[str, Any]) -> None:
        merge_facts(self.lineage, facts)

    def restart(self, place: int, step: int | None, time: float) -> None:
        self.restarts.append((place, step, time, dict(self.lineage)))

    def advance(self, length: int) -> None:
        """End a scan, which may have added its points in any order."""
        for key, rows in self._rows.items():
            columns = zip(zip(*rows, strict=True), (np.int64, np.float64, np.float64, np.int64), strict=True)
            self.extend(*key, Points(*(np.array(column, dtype) for column, dtype in columns)))
        for key, pieces in self._pieces.items():
            points = joined(pieces)
            if (points.places[1:] < points.places[:-1]).any():
                points = points.take(np.argsort(points.places, kind="stable"))
            self.series.setdefault(key, []).append(points)
        self._rows, self._pieces = {}, {}
        self.offset += length

    def points(self, key: Key) -> Points:
        pieces = self.series[key]
        pieces[:] = [joined(pieces)]
        return pieces[0]


def merge_facts(lineage: dict[str, Any], facts: dict[str, Any]) -> None:
    """A later fact replaces an earlier one, but these mappings are gathered key by key."""
    for name, fact in facts.items():
        gathered = name in ("config", "metrics", "packages", "seeds")
        if not gathered:
            lineage[name] = fact
        elif isinstance(fact, dict):
            lineage[name] = {**lineage.get(name, {}), **fact}
