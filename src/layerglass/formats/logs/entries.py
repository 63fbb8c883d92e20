"""What a log holds besides numbers and text, the same whichever tool wrote it."""

from __future__ import annotations

from dataclasses import dataclass, field

from layerglass.base.arrays import Array


@dataclass(frozen=True, eq=False)
class Histogram:
    """Of a tensor's finite elements. The others are only counted."""

    edges: Array
    """One more than `counts`, unless both are empty."""
    counts: Array
    min: float
    max: float
    sum: float
    nan: int = 0
    pos_inf: int = 0
    neg_inf: int = 0

    def __post_init__(self) -> None:
        if self.counts.ndim != 1 or self.edges.ndim != 1 or max(len(self.edges) - 1, 0) != len(self.counts):
            raise ValueError("a histogram's edges do not fit its counts")
        counts = self.counts.min(initial=0), self.counts.sum(), self.nan, self.pos_inf, self.neg_inf
        if not all(0 <= count < 2.0**64 for count in counts):
            raise ValueError("a histogram has an impossible count")

    @property
    def nonfinite(self) -> int:
        return int(self.nan + self.pos_inf + self.neg_inf)

    @property
    def size(self) -> int:
        """All elements, finite or not."""
        return round(float(self.counts.sum())) + self.nonfinite


@dataclass(frozen=True)
class Image:
    height: int
    width: int
    encoded: bytes = field(repr=False)
    """A PNG file, or whichever kind of picture another tool stored."""
