"""The colours and words for the times of a profile."""

from __future__ import annotations

from layerglass.base.printing import duration
from layerglass.drawing.diagram import Part

_BANDS = (
    (0.3, "#f5a65b", "over 30% of the time"),
    (0.1, "#f9c58d", "10% to 30%"),
    (0.02, "#fde5c6", "2% to 10%"),
    (0.0, "#fbf8f3", "under 2%"),
)


def colour_of(share: float) -> tuple[str, str]:
    return next((colour, meaning) for least, colour, meaning in _BANDS if max(share, 0.0) >= least)


def describe(part: Part) -> list[str]:
    return [f"{duration(part.seconds)}, {part.share:.1%}"] if part.seconds else []
