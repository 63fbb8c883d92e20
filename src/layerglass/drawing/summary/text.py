"""A summary as tables for the terminal."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from layerglass.base.printing import table
from layerglass.graph.formatting import size_of

_Row = Mapping[str, Any]

_MOST_ENDS = 20
_NUMBERS = (1, 2, 3)
_DIGITS = re.compile(r"\d+")
_COUNTED = {"ops": "Count", "function_ops": "In functions", "subgraph_ops": "In subgraphs"}


def as_text(facts: Mapping[str, Any]) -> str:
    tables = [
        table(_heading(facts)),
        table(_ends("Input", facts["inputs"])),
        table(_ends("Output", facts["outputs"])),
        table(_operators(facts), _NUMBERS),
        table(_dtypes(facts["dtypes"]), _NUMBERS),
        table(_scopes(facts["scopes"]), _NUMBERS),
    ]
    return "\n\n".join(filter(None, tables))


def lines_by_depth(rows: Sequence[_Row]) -> list[int]:
    """The length of the table of scopes at depth 1, 2 and so on."""
    levels = Counter(len(row["path"]) for row, _ in _folded(_tree(rows)))
    return list(itertools.accumulate(levels[depth] for depth in sorted(levels)))


def _heading(facts: Mapping[str, Any]) -> list[list[str]]:
    weights = _number(facts["parameters"])
    cost = _number(facts["multiply_adds"])
    if facts["uncounted_nodes"]:
        cost += f" (not counted: {facts['uncounted_nodes']:,} of the nodes, for a dynamic size or a fused layer)"
    rows = [["Format", facts["format"]], ["Name", facts["name"]]]
    rows += [[key[:1].upper() + key[1:], fact] for key, fact in facts["metadata"].items()]
    rows += [["Parameters", f"{weights} ({_size(facts['bytes'])})" if facts["bytes"] else weights]]
    rows += [["Multiply-adds", cost]] * bool(facts["ops"])
    return [row for row in rows if row[1]]


def _ends(title: str, ends: Sequence[_Row]) -> list[list[str]]:
    rows = [[end["name"], end["dtype"] or "?", _shape(end["shape"]), _steps(end)] for end in ends[:_MOST_ENDS]]
    if len(ends) > _MOST_ENDS:
        rows.append([f"and {len(ends) - _MOST_ENDS:,} more", "", "", ""])
    return [[title, "Dtype", "Shape", ""], *rows] if rows else []


def _steps(end: _Row) -> str:
    steps = end.get("quantization")
    if not steps:
        return ""
    if "axis" in steps:
        return f"a scale for each index of axis {steps['axis']}"
    return f"scale {steps['scale']:g}, zero point {steps['zero_point']}"


def _operators(facts: Mapping[str, Any]) -> list[list[str]]:
    columns = {title: facts[key] for key, title in _COUNTED.items() if facts[key]}
    totals = sum(map(Counter, columns.values()), Counter[str]())
    rows = [[op, *(f"{ops[op]:,}" if op in ops else "" for ops in columns.values())] for op, _ in totals.most_common()]
    return [["Operator", *columns], *rows] if rows else []


def _dtypes(dtypes: Mapping[str, _Row]) -> list[list[str]]:
    rows = [[dtype, *map(_number, (n["tensors"], n["parameters"], n["bytes"]))] for dtype, n in dtypes.items()]
    return [["Weights", "Tensors", "Parameters", "Bytes"], *rows] if rows else []


def _scopes(scopes: Sequence[_Row]) -> list[list[str]]:
    rows = []
    for row, copies in _folded(_tree(scopes)):
        name = row["path"][-1] + (f" to {copies[-1]['path'][-1]} (× {len(copies) + 1}, each)" if copies else "")
        cost = _number(row["multiply_adds"]) + "+" * bool(row["multiply_adds"] and row["uncounted_nodes"])
        rows.append(["  " * (len(row["path"]) - 1) + name, _number(row["nodes"]), _number(row["parameters"]), cost])
    cells = [["Scope", "Nodes", "Parameters", "Multiply-adds"], *rows]
    columns = [column for column in zip(*cells, strict=True) if set(column[1:]) - {"0", "?"} or column[0] == "Scope"]
    return [list(row) for row in zip(*columns, strict=True)] if rows else []


@dataclass(slots=True)
class _Branch:
    row: _Row
    members: list[_Branch] = field(default_factory=list)

    def numbers(self) -> tuple[Any, ...]:
        """Equal for numbered siblings with the same operators, weights and cost, at every level."""
        own = [value for key, value in self.row.items() if key != "path"]
        return (_DIGITS.sub("0", self.row["path"][-1]), *own, *(member.numbers() for member in self.members))


def _tree(rows: Sequence[_Row]) -> list[_Branch]:
    levels: list[list[_Branch]] = [[]]
    for row in rows:
        del levels[len(row["path"]) :]
        levels[-1].append(branch := _Branch(row))
        levels.append(branch.members)
    return levels[0]


def _folded(branches: list[_Branch]) -> Iterator[tuple[_Row, list[_Row]]]:
    """Each line's row, and the rows after it that it stands for too."""
    for _, equal in itertools.groupby(branches, key=_Branch.numbers):
        first, *copies = equal
        yield first.row, [copy.row for copy in copies]
        yield from _folded(first.members)


def _shape(shape: Sequence[Any] | None) -> str:
    return "?" if shape is None else f"[{', '.join(map(size_of, shape))}]"


def _number(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


def _size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count} bytes"
