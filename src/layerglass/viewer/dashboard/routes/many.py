"""Answers about any number of runs: the list, their curves, what differs and what matters."""

from __future__ import annotations

import itertools
import json
import math
from typing import Annotated

import flask
from msgspec import Meta, Struct

from layerglass.viewer.dashboard import comparison, curves
from layerglass.viewer.dashboard.importance import FEWEST_RUNS, importance
from layerglass.viewer.dashboard.routes.asking import asked, catalog, numbers, opened
from layerglass.viewer.replies import reply

_FIRST_PATIENCE, _PATIENCE = 1.5, 0.2


class _Changes(Struct):
    since: int = 0


def answer_list() -> flask.Response:
    since = asked(_Changes).since
    catalog().follow(_PATIENCE if since else _FIRST_PATIENCE)
    # Rows are strict JSON already, and a second pass over a thousand of them would show.
    return flask.Response(json.dumps(catalog().changes(since)), mimetype="application/json")


class _Line(Struct):
    run: str
    tag: str
    rank: int | None = None


class _Chart(curves.View):
    lines: list[_Line]


def answer_curves() -> flask.Response:
    chart, found = asked(_Chart), []
    for name, lines in itertools.groupby(chart.lines, lambda line: line.run):
        with opened(name) as run:
            found += curves.curves(run, [(line.tag, line.rank) for line in lines], chart)
    return numbers(found)


def answer_points() -> flask.Response:
    parts = []
    for line in asked(_Chart).lines:
        with opened(line.run) as run:
            parts.append(curves.csv_lines(catalog().find(line.run).row["name"], run, line.tag, line.rank))
    return flask.Response(itertools.chain([curves.CSV_HEADER], *parts), mimetype="text/csv")


class _Runs(Struct):
    runs: Annotated[list[str], Meta(min_length=1)]


def answer_comparison() -> flask.Response:
    sides = []
    for name in asked(_Runs).runs:
        with opened(name) as run:
            sides.append(comparison.Side.of(run))
    return reply(comparison.compare(sides))


class _Sweep(Struct):
    runs: list[str]
    settings: list[str]
    """As "config.KEY" or "recorded.KEY"."""
    metric: str


def answer_importance() -> flask.Response:
    sweep = asked(_Sweep)
    rows = [row for name in sweep.runs if sweep.metric in (row := catalog().find(name).row)["metrics"]]
    scored = [row for row in rows if not math.isnan(float(row["metrics"][sweep.metric]))]
    places = {setting: setting.partition(".") for setting in sweep.settings}
    settings = {
        setting: [row["config" if group == "config" else "recorded"].get(key) for row in scored]
        for setting, (group, _, key) in places.items()
    }
    found = importance(settings, [float(row["metrics"][sweep.metric]) for row in scored])
    return reply({"settings": found, "runs": len(scored), "nan": len(rows) - len(scored), "fewest": FEWEST_RUNS})
