"""Names, numbers and tables as text for people. Text from users' files is made safe and short enough to show."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence

_LONGEST_CELL = 100
_FORMULA_SIGNS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def printable(text: str, longest: int | None = None) -> str:
    """The text with its control characters escaped, so that a terminal shows them and does not act on them."""
    if longest is not None and len(text) > longest:
        text = text[: longest - 3] + "..."
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shortened(text: str, most: int) -> str:
    """The text without its middle, since similar names differ at their ends."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[len(text) - (most - 1) // 2 :]}"


def csv_text(cell: str) -> str:
    """Quoting does not keep a spreadsheet from running a cell as a formula; an apostrophe does."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_SIGNS) or cell.startswith(("\t", "\r")) else cell


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], shown: int = 1, more: str = "more") -> str:
    """As in "a, b and 3 more"."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} {more}" if names[shown:] else "")


def percent(error: float) -> str:
    """An error as people read it: a percentage, or a power of ten once that gets small."""
    if not math.isfinite(error):
        return "NaN or Inf"
    if error >= 0.995:
        return f"{error:,.0%}"
    return f"{100 * error:.2g}%" if error >= 1e-3 else f"{error:.1e}" if error else "0"


def duration(seconds: float) -> str:
    return _scaled(seconds, (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)))


def size(count: float) -> str:
    return _scaled(count, (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1.0)))


def _scaled(amount: float, units: tuple[tuple[str, float], ...]) -> str:
    unit, scale = next((unit for unit in units if abs(amount) >= 0.9995 * unit[1]), units[-1])
    digits = 0 if abs(amount) >= 99.95 * scale or scale == units[-1][1] else 1 if abs(amount) >= 9.995 * scale else 2
    return f"{amount / scale:,.{digits}f} {unit}"


def table(rows: Sequence[Sequence[str]], numbers: Container[int] = ()) -> str:
    """The rows in aligned columns. The columns at the positions in `numbers` are aligned to the right.

    Rich's own Table is over 40 times slower on 5,000 rows, and it wraps or cuts cells to fit a console's width.
    """
    from rich.cells import cell_len

    cells = [[printable(cell, _LONGEST_CELL) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(cell: str, column: int) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return padding + cell if column in numbers else cell + padding

    return "\n".join("  ".join(map(padded, row, itertools.count())).rstrip() for row in cells)


def number(value: float) -> str:
    """As people write it: 1e-3 rather than 0.001 or 1e-03."""
    if value and math.isfinite(value) and not 0.01 <= abs(value) < 1e6:
        digits, _, exponent = f"{value:.4e}".partition("e")
        return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"
    return f"{value:.6g}"
