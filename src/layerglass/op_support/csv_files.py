"""result.csv as msit writes it, and the matrix of several targets."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from layerglass.base.printing import csv_text
from layerglass.op_support.answers import Answer, Verdict
from layerglass.op_support.cases import Site
from layerglass.op_support.target_result import TargetResult

COLUMNS = ("ori_op_name", "ori_op_type", "op_name", "op_type", "soc_type", "engine", "is_supported", "details")
_WORDS = {Verdict.SUPPORTED: "True", Verdict.UNSUPPORTED: "False", Verdict.UNKNOWN: "Unknown"}


def result_sheet(results: Sequence[TargetResult]) -> bytes:
    return _encoded(COLUMNS, (row for result in results for row in _rows(result)))


def matrix_sheet(sites: Sequence[Site], results: Sequence[TargetResult]) -> bytes:
    words = {answer: _WORDS[answer.verdict] for result in results for answer in set(result.answers.values())}
    header = (*COLUMNS[:2], *(csv_text(result.name) for result in results))
    return _encoded(
        header,
        ((csv_text(s.node.name), csv_text(s.node.op), *(words[o.answers[s]] for o in results)) for s in sites),
    )


def _rows(result: TargetResult) -> Iterator[tuple[str, ...]]:
    cells = {answer: _cells(answer, result.name) for answer in set(result.answers.values())}
    for site, answer in result.answers.items():
        yield csv_text(site.node.name), csv_text(site.node.op), *cells[answer]


def _cells(answer: Answer, target: str) -> tuple[str, ...]:
    engine = f"{answer.engine} (predicted)" if answer.predicted else answer.engine
    details = ";".join(reason.text for reason in sorted(answer.reasons, key=lambda reason: reason.verdict))
    return tuple(map(csv_text, (answer.op_name, answer.op_type, target, engine, _WORDS[answer.verdict], details)))


def _encoded(header: Sequence[str], rows: Iterable[Sequence[str]]) -> bytes:
    """Excel needs a BOM to read UTF-8, and scripts written for msit expect none. ASCII serves both without."""
    sheet = io.StringIO(newline="")
    writer = csv.writer(sheet)
    writer.writerow(header)
    writer.writerows(rows)
    text = sheet.getvalue()
    return text.encode("ascii" if text.isascii() else "utf-8-sig", errors="backslashreplace")
