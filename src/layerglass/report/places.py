"""What a report on recordings says of each step and rank, and the table that shows it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from layerglass.base.printing import percent
from layerglass.report.result import Report
from layerglass.report.wording import Line

_MOST_ROWS = 12


def culprits_at(report: Report, place: tuple[int, int]) -> set[str]:
    """The names of the calls at fault in one step and rank."""
    rows = (report.recorded or {}).get("places", ())
    names = {name for row in rows if (row["step"], row["rank"]) == place for name in row["culprits"]}
    return names.union(*(culprit.repeats for culprit in report.culprits if culprit.node in names))


def table_lines(places: Sequence[dict[str, Any]], width: int) -> Iterator[Line]:
    """Neighbouring ranks with one result share a row, and so do neighbouring steps."""

    def said(row: dict[str, Any]) -> tuple[str, str]:
        reason = row["reason"] if row["verdict"] == "inconclusive" else ""
        return row["verdict"], ", ".join(row["culprits"]) or reason or ""

    by_step = []
    for step, rows in itertools.groupby(places, lambda row: row["step"]):
        groups = [(result, list(alike)) for result, alike in itertools.groupby(rows, said)]
        by_step.append((step, [(_span([row["rank"] for row in alike]), *result) for result, alike in groups], groups))
    table = []
    for shape, steps in itertools.groupby(by_step, lambda entry: entry[1]):
        run = list(steps)
        for index, (ranks, verdict, detail) in enumerate(shape):
            errors = [row["largest_error"] for *_, groups in run for row in groups[index][1]]
            known = [float(error) for error in errors if error is not None]
            table.append(
                (_span([step for step, *_ in run]), ranks, verdict, percent(max(known)) if known else "", detail)
            )
    yield [(f"{'step':12}{'rank':9}{'verdict':14}{'error':12}culprits", "dim")]
    for step_span, ranks, verdict, error, detail in table[:_MOST_ROWS]:
        line = f"{step_span:11} {ranks:8} {verdict:14}{error:11} {detail}".rstrip()
        yield [(line if len(line) <= width else f"{line[: width - 3]}...", "")]
    if table[_MOST_ROWS:]:
        yield [(f"... and {len(table) - _MOST_ROWS} more rows; --json lists them all.", "")]
    yield []


def _span(numbers: Sequence[int]) -> str:
    return str(numbers[0]) if len(numbers) == 1 else f"{numbers[0]}-{numbers[-1]}"
