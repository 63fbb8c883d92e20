"""What goes into a layout and what comes out. Units are pixels, and y grows downwards."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

Point = tuple[float, float]


class Item(NamedTuple):
    """A box. One that is another's parent is an open group, and its size is that of its title."""

    width: float
    height: float
    parent: int | None = None
    """An earlier item's index."""


class Arrow(NamedTuple):
    """Joins two items. Arrows with one source and port carry the same thing, and share a line until they part."""

    source: int
    target: int
    port: int = 0


class Rect(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class Route(NamedTuple):
    """From the bottom of the source to the top of the target.

    Any curve that stays in the rectangle spanned by two successive points is clear of all boxes.
    """

    points: list[Point]
    whole: bool = True
    """False where a graph has too many long arrows to route. `points` then holds the two ends only."""


@dataclass(frozen=True, slots=True)
class Layout:
    width: float
    height: float
    boxes: list[Rect]
    """One for each item."""
    routes: list[Route]
    """One for each arrow."""
    titles: dict[int, Rect]
    """For each open group, a place along its top that no arrow crosses."""
