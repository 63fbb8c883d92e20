"""A user's own table of operators, as a spreadsheet saves it."""

from __future__ import annotations

import csv
import difflib
import io
import re
from pathlib import Path

from layerglass.base.errors import LayerglassError, one_line, refuse_newer
from layerglass.base.limits import LARGEST_TABLE
from layerglass.formats.contents import read_text
from layerglass.formats.onnx.schema import ELEMENT_TYPES
from layerglass.op_support.dtypes import spelled
from layerglass.op_support.rules import Rule, Rules
from layerglass.op_support.tables import Opsets
from layerglass.op_support.targets.lists import Entry, ListTarget

VERSION = 1
_COLUMNS = ("op", "domain", "opsets", "dtypes", "supported", "subject", "test", "operand")
_TRUTH = dict.fromkeys(("", "1", "1.0", "true", "yes", "y"), True) | dict.fromkeys(
    ("0", "0.0", "false", "no", "n"), False
)
_DTYPES = {*ELEMENT_TYPES, "float8", "float4"}
_OPERATOR = re.compile(r"\w([ -~]*[\w)\]>])?", re.ASCII)
_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_VERSION_LINE = re.compile(r'"?#\s*layerglass-operators\s+(\d{1,9})', re.IGNORECASE)


def read_table(path: Path) -> ListTarget:
    entries: list[Entry] = []
    rules: list[Rule] = []
    for line, row in _rows(path):
        try:
            if unread := [column for column in _COLUMNS if _UNDECODED in row[column]]:
                raise ValueError(f"the column {unread[0]} holds text that is not UTF-8; save the table as CSV UTF-8")
            if not row["op"]:
                raise ValueError("the op is empty")
            if not _OPERATOR.fullmatch(row["op"]):
                raise ValueError(f"{row['op']!r} is no operator's name, such as Conv")
            if row["subject"] or row["test"]:
                rules.append(Rule(row["op"], row["subject"], row["test"].lower(), tuple(row["operand"].split())))
                if not any(row[column] for column in ("opsets", "dtypes", "supported")):
                    continue  # As an entry it would lift the limits that another row sets.
            entries.append(_entry(row))
        except ValueError as error:
            raise LayerglassError(f"{path}, line {line}: {one_line(error)}") from error
    spellings = {entry.op.lower(): entry.op for entry in entries}
    for op in sorted({rule.op for rule in rules} - {entry.op for entry in entries}):
        if op.lower() in spellings:  # As an operator of its own, it would lift the other row's limits.
            raise LayerglassError(
                f"{path}: a rule is for {op}, but {spellings[op.lower()]} is listed; spell them alike"
            )
    entries += [Entry(op) for op in {rule.op for rule in rules} - {entry.op for entry in entries}]
    if not entries:
        raise LayerglassError(f"{path}: it lists no operator; add a row for each one that the target has")
    target = ListTarget(path.stem, f"the table {path}", entries, Rules(rules))
    target.formats, target.inlines = None, False
    ends = {end for entry in entries for span in entry.opsets.spans for end in (span[0], span[-1]) if end < 100}
    target.opsets = sorted(ends, reverse=True)[:6]
    return target


def _entry(row: dict[str, str]) -> Entry:
    if row["supported"].lower() not in _TRUTH:
        raise ValueError(f"supported is {row['supported']!r}; write 1 or 0")
    dtypes = frozenset(map(spelled, row["dtypes"].replace(",", " ").replace("*", " ").split()))
    for dtype in sorted(dtypes - _DTYPES):
        if "(" not in dtype:
            raise ValueError(f"{dtype!r} is no dtype, such as float32, bfloat16 or int8")
    return Entry(row["op"], row["domain"], _TRUTH[row["supported"].lower()], Opsets.parse(row["opsets"]), dtypes)


def _rows(path: Path) -> list[tuple[int, dict[str, str]]]:
    """The header is the first row with the column `op`, and it tells the separator."""
    # Excel saves CSV in the system's code page. That matters only in the columns that are read.
    text = read_text(path, LARGEST_TABLE, errors="replace")
    if "\0" in text:
        raise LayerglassError(f"{path}: not UTF-8 text; save it as CSV UTF-8")
    if stated := _VERSION_LINE.match(text):
        refuse_newer(f"{path}: the table", int(stated[1]), VERSION)
    found = []
    for separator in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise LayerglassError(f"{path}: not a CSV file ({one_line(error)}); save it as one") from error
        rows = [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith("#")]
        start = next((index for index, (_, cells) in enumerate(rows) if "op" in map(str.lower, cells)), None)
        if start is not None:
            found = rows[start:]
            break
    if not found:
        raise LayerglassError(f"{path}: no column is named op; start with the header op,opsets,dtypes")
    header = [name.lower() for name in found[0][1]]
    for name in header:  # Other columns are the user's own, but a misspelt one would lift its limits without a word.
        meant = difflib.get_close_matches(name, _COLUMNS, n=1, cutoff=0.7)
        if meant and (meant != [name] or header.count(name) > 1):
            raise LayerglassError(f"{path}: the column {name!r} is unknown or repeated; have one named {meant[0]}")
    for line, cells in found[1:]:
        if any(cells[len(header) :]):
            raise LayerglassError(f"{path}, line {line}: more cells than columns; separate a cell's items with spaces")
    return [(line, dict.fromkeys(_COLUMNS, "") | dict(zip(header, cells, strict=False))) for line, cells in found[1:]]
