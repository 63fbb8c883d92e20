"""The table of two training runs: each step, stage by stage."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from layerglass.base.printing import percent
from layerglass.report.wording import Line

_MOST_ROWS = 8
_COLUMN = 11
_CELLS = {"fault": ("FAULT", "bold red"), "follows": ("follows", "dim"), "not compared": ("?", "magenta")}


def stage_lines(rows: Sequence[dict[str, Any]], parts_at: dict[str, Any] | None) -> Iterator[Line]:
    """Of many steps, it shows those around the one in which the runs part, or else the last."""
    stages = [key for key in rows[0] if key != "step"]
    steps = [row["step"] for row in rows]
    first = steps.index(parts_at["step"]) - 2 if parts_at else len(rows)
    first = max(0, min(first, len(rows) - _MOST_ROWS))
    shown = rows[first : first + _MOST_ROWS]
    yield [("step".ljust(8) + "".join(stage.ljust(_COLUMN) for stage in stages).rstrip(), "dim")]
    for row in shown:
        cells = [_cell(row[stage]) for stage in stages]
        padded = [(text.ljust(_COLUMN), style) for text, style in cells[:-1]]
        yield [(str(row["step"]).ljust(8), ""), *padded, cells[-1]]
    if len(shown) < len(rows):
        yield [(f"... and {len(rows) - len(shown)} more steps; --json lists them all.", "")]
    if any(row[stage]["status"] == "follows" for row in shown for stage in stages):
        yield [("follows: it differs because of the fault above", "dim")]
    yield []


def _cell(cell: dict[str, Any]) -> tuple[str, str]:
    if cell["status"] in _CELLS:
        return _CELLS[cell["status"]]
    error = float(cell["error"] or 0)
    return f"ok {percent(error)}" if error and math.isfinite(error) else "ok", "green"
