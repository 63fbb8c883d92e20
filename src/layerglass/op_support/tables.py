"""The tables that come with the package, and where each is from."""

from __future__ import annotations

import csv
import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_DATA = Path(__file__).with_name("data")
_SPAN = re.compile(r"(\d{1,9})(?:(-)(\d{1,9})?|(\+))?")
_OPEN_END = 2**31


@functools.cache
def rows(table: str) -> list[dict[str, str]]:
    with (_DATA / f"{table}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@functools.cache
def _credits() -> Any:
    return json.loads((_DATA / "sources.json").read_text(encoding="utf-8"))


def credit(*tables: str, only: str | None = None) -> str:
    """The tables' sources with their dates and licences, in one phrase."""
    keys = [only] if only else [key for table in tables for key in _credits()["tables"][f"{table}.csv"]["sources"]]
    sources = [_credits()["sources"][key] for key in dict.fromkeys(keys)]
    return "; ".join(f"{s['title']} ({', '.join(filter(None, [s['date'], s['licence']]))})" for s in sources)


@dataclass(frozen=True)
class Opsets:
    """A cell such as "1 8-13 17+". An empty one, or "*", holds every opset."""

    spans: tuple[range, ...] = ()

    @staticmethod
    @functools.cache
    def parse(cell: str) -> Opsets:
        spans = []
        for word in cell.replace(",", " ").replace("*", " ").split():
            match = _SPAN.fullmatch(word)
            if not match or int(match[3] or _OPEN_END) < int(match[1]):
                raise ValueError(f"{word!r} is no opset or range of opsets, such as 13, 9-17 or 11+")
            last = int(match[3] or _OPEN_END) if match[2] or match[4] else int(match[1])
            spans.append(range(int(match[1]), last + 1))
        return Opsets(tuple(spans))

    def __contains__(self, opset: int | None) -> bool:
        return opset is None or not self.spans or any(opset in span for span in self.spans)

    def __str__(self) -> str:
        return ", ".join(
            f"{span[0]}+" if span[-1] == _OPEN_END else f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0])
            for span in self.spans
        )
