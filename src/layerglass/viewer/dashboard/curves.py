"""A scalar's points: downsampled for a chart, or whole as CSV."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from layerglass.base.arrays import Array
from layerglass.training.listing import csv_cell
from layerglass.training.log import RunLog
from layerglass.viewer.dashboard.axes import AxisMap, axis_map
from layerglass.viewer.dashboard.downsampling import downsample, passes_of

CSV_HEADER = "run,tag,rank,step,time,value\n"
_CSV_ROWS = 50_000


class View(msgspec.Struct, kw_only=True):
    axis: Literal["step", "epoch", "time"] = "step"
    columns: Annotated[int, msgspec.Meta(ge=1, le=8192)] = 600
    low: float | None = None
    high: float | None = None
    trends: bool = False
    """Whether each column's mean is wanted too, for smoothing."""


def curves(run: RunLog, lines: Iterable[tuple[str, int | None]], view: View) -> list[list[dict[str, Any]] | None]:
    """For each tag and rank, its passes. None where the run has no such curve, or cannot place it on that axis."""
    place, known, restarts = axis_map(run, view.axis), set(run.tags()), run.restarts

    def drawn(tag: str, rank: int | None, place: AxisMap) -> list[dict[str, Any]]:
        steps, values = run.scalar(tag, rank)
        xs = place(steps, run.times(tag, rank=rank))
        parts, total = passes_of(xs)
        shared = {"restarts": restarts, "passes": total}
        return [_curve(xs[part], steps[part], values[part], view) | shared for part in parts]

    return [drawn(tag, rank, place) if place and tag in known else None for tag, rank in lines]


def _curve(xs: Array, steps: Array, values: Array, view: View) -> dict[str, Any]:
    sample = downsample(xs, values, view.columns, view.low, view.high)
    kept = sample.kept
    nonfinite = np.flatnonzero(~np.isfinite(values[kept]))
    found = {
        "extent": [float(xs[0]), float(xs[-1])],
        "xs": (steps if view.axis == "step" else xs)[kept].tolist(),
        "ys": values[kept].tolist(),
        "nonfinite": {str(at): str(values[kept[at]]) for at in nonfinite.tolist()},
    }
    if view.axis != "step":
        found["steps"] = steps[kept].tolist()
    if view.trends and (sample.counts > 1).any():
        found["trend"] = {
            "xs": sample.centres.tolist(),
            "ys": sample.means.tolist(),
            "weights": sample.counts.tolist(),
        }
    return found


def csv_lines(name: str, run: RunLog, tag: str, rank: int | None) -> Iterator[str]:
    """Every point. The run is read at once, and the text is made as it is asked for."""
    if tag not in run.tags():
        return iter(())
    columns = run.steps(tag, rank=rank), run.times(tag, rank=rank), run.scalar(tag, rank)[1]
    labels = csv_cell(name), csv_cell(tag), run.ranks_of(tag)[0] if rank is None else rank

    def part(start: int) -> str:
        text, numbers = io.StringIO(), (column[start : start + _CSV_ROWS].tolist() for column in columns)
        csv.writer(text, lineterminator="\n").writerows(zip(*map(itertools.repeat, labels), *numbers, strict=False))
        return text.getvalue()

    return map(part, range(0, len(columns[0]), _CSV_ROWS))
