"""Routes about several runs: the list, their curves, what differs, and which settings matter."""

from __future__ import annotations

import itertools
import json
import math
from typing import Annotated, Any

import flask
from msgspec import Meta, Struct

from layerglass.training.comparison import Side
from layerglass.viewer.dashboard import comparison, curves
from layerglass.viewer.dashboard.importance import FEWEST_RUNS, importance
from layerglass.viewer.dashboard.routes.context import catalog, opened, parse_request
from layerglass.viewer.replies import plain_reply

_FIRST_WAIT_SECONDS, _WAIT_SECONDS = 1.5, 0.2


class _Line(Struct):
    run: str
    tag: str
    rank: int | None = None


class _Chart(curves.View):
    lines: list[_Line]


def answer_list(since: int = 0) -> flask.Response:
    catalog().follow(_WAIT_SECONDS if since else _FIRST_WAIT_SECONDS)
    # Rows are strict JSON already, and a second pass over a thousand of them would show.
    return flask.Response(json.dumps(catalog().changes(since)), mimetype="application/json")


def answer_curves() -> flask.Response:
    chart, found = parse_request(_Chart), []
    for name, lines in itertools.groupby(chart.lines, lambda line: line.run):
        with opened(name) as log:
            found += curves.curves(log, [(line.tag, line.rank) for line in lines], chart)
    return plain_reply(found)


def answer_points(lines: list[_Line]) -> flask.Response:
    parts = []
    for line in lines:
        with opened(line.run) as log:
            parts.append(curves.csv_lines(catalog().find(line.run).row["name"], log, line.tag, line.rank))
    return flask.Response(itertools.chain([curves.CSV_HEADER], *parts), mimetype="text/csv")


def answer_comparison(runs: Annotated[list[str], Meta(min_length=1)]) -> dict[str, Any]:
    sides = []
    for name in runs:
        with opened(name) as log:
            sides.append(Side.of(log))
    return comparison.compare(sides)


def answer_importance(runs: list[str], settings: list[str], metric: str) -> dict[str, Any]:
    """Each setting is named as "config.KEY" or "recorded.KEY". A run may have it in either place."""
    rows = [row for name in runs if metric in (row := catalog().find(name).row)["metrics"]]
    scored = [row for row in rows if not math.isnan(float(row["metrics"][metric]))]
    facts = [row["recorded"] | row["config"] for row in scored]
    values = {setting: [each.get(setting.partition(".")[2]) for each in facts] for setting in settings}
    found = importance(values, [float(row["metrics"][metric]) for row in scored])
    return {"settings": found, "runs": len(scored), "nan": len(rows) - len(scored), "fewest": FEWEST_RUNS}
