"""The figures of an output, as text."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from layerglass.base.printing import percent

if TYPE_CHECKING:
    from layerglass.report.result import Output

FIGURES = {
    "error": "error",
    "kl": "KL divergence",
    "top1": "same first choice",
    "agreement": "same ids",
    "cosine": "cosine",
    "worst_part": "worst part",
}


def figure_text(name: str, figure: float) -> str:
    if name in ("error", "worst_part") or not math.isfinite(figure):
        return percent(figure)
    if name == "kl":
        return f"{figure:.2g}"
    # Rounded down, so that only a perfect result reads as one.
    if name == "cosine":
        return f"{math.floor(figure * 1e4 + 1e-9) / 1e4:.4f}"
    return f"{math.floor(figure * 100 + 1e-9)}%"


def output_text(output: Output) -> str:
    """Empty if the output has no figure besides its error."""
    found = {name: figure for name in FIGURES if name != "error" and (figure := getattr(output, name)) is not None}
    return ", ".join(f"{FIGURES[name]} {figure_text(name, figure)}" for name, figure in found.items())
