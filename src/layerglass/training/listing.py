"""A table of runs: its columns, and filtering, sorting and exporting it."""

from __future__ import annotations

import collections
import csv
import difflib
import fnmatch
import io
import json
import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.base.printing import csv_text
from layerglass.training.tags import is_internal

Entry = Mapping[str, Any]
"""What `RunLog.to_dict` gives."""

_CONDITION = re.compile(r"\s*(.+?)\s*(<=|>=|!=|==|=|<|>)\s*(.*?)\s*")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OWN = ("name", "status", "tool", "step", "updated", "findings")


def flat(facts: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, item in facts.items():
        found |= flat(item, f"{prefix}{key}.") if isinstance(item, dict) and item else {f"{prefix}{key}": item}
    return found


def columns_of(entry: Entry) -> dict[str, Any]:
    """The run's own, then "config.KEY" and "metric.TAG", which holds the last value."""
    own = {name: entry[name] for name in _OWN} | {"findings": [finding["kind"] for finding in entry["findings"]]}
    metrics = {tag: facts["last"] for tag, facts in entry["scalars"].items()} | entry["lineage"].get("metrics", {})
    numbers = {tag: float(last) if last in ("nan", "inf", "-inf") else last for tag, last in metrics.items()}
    return own | flat(entry["config"], "config.") | flat(numbers, "metric.")


def differing(rows: Sequence[Mapping[str, Any]], prefix: str = "") -> list[str]:
    keys = dict.fromkeys(key for row in rows for key in row if key.startswith(prefix))
    return [key for key in keys if any(row.get(key) != rows[0].get(key) for row in rows)]


def metric_columns(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Losses and accuracies first, and then those that most runs have."""
    keys = [key for row in rows for key in row if key.startswith("metric.") and not is_internal(key[7:])]
    counts = collections.Counter(keys)
    return sorted(counts, key=lambda key: (not re.search("loss|acc", key, re.IGNORECASE), -counts[key], len(key), key))


def column_named(name: str, rows: Sequence[Mapping[str, Any]]) -> str:
    known = {key for row in rows for key in row}
    found = [key for key in (name, f"config.{name}", f"metric.{name}") if key in known]
    if found[:1] == [name] or len(found) == 1:
        return found[0]
    if found:
        raise LayerglassError(f"{name!r} is both a config key and a metric; write {' or '.join(found)}")
    near = difflib.get_close_matches(name, {key.partition(".")[2] or key for key in known}, 3, 0.4)
    remedy = f"did you mean {' or '.join(near)}?" if near else f"use a config key, a tag or one of {', '.join(_OWN)}"
    raise LayerglassError(f"no run has {name!r}; {remedy}")


def chosen(entries: Sequence[Entry], conditions: Sequence[str], orders: Sequence[str]) -> list[Entry]:
    """Those that meet every condition, sorted. An order that starts with a minus is descending."""
    if not entries:
        return []
    rows = [columns_of(entry) for entry in entries]
    kept = list(range(len(rows)))
    for condition in conditions:
        if (match := _CONDITION.fullmatch(condition)) is None:
            raise LayerglassError(f"{condition!r} is no condition; write one such as lr<0.1 or status=failed")
        key = column_named(match[1], rows)
        if match[2] in _ORDERS and _number(match[3]) is None:
            raise LayerglassError(f"{condition!r}: {match[3]!r} is not a number; write it as in 0.001 or 1e-3")
        kept = [at for at in kept if _holds(rows[at].get(key), match[2], match[3])]
    for order in reversed(orders):
        key = column_named(order.removeprefix("-"), rows)
        keys = {at: _sort_key(rows[at].get(key)) for at in kept}
        ranked = sorted((at for at in kept if keys[at]), key=keys.__getitem__, reverse=order.startswith("-"))
        kept = ranked + [at for at in kept if not keys[at]]  # What is missing or NaN comes last either way.
    return [entries[at] for at in kept]


def is_latest(entry: Entry) -> bool:
    return bool(entry["attempt"]["number"] == entry["attempt"]["count"])


def folded(entries: Sequence[Entry]) -> list[Entry]:
    """Without the earlier attempts whose latest is there to stand for them."""
    shown = {entry["attempt"]["folder"] for entry in entries if is_latest(entry)}
    return [entry for entry in entries if is_latest(entry) or entry["attempt"]["folder"] not in shown]


def as_csv(entries: Sequence[Entry]) -> str:
    rows = [columns_of(entry) for entry in entries]
    keys = [*_OWN, *dict.fromkeys(key for row in rows for key in row if key.startswith("config."))]
    keys += metric_columns(rows)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([keys, *([csv_cell(row.get(key)) for key in keys] for row in rows)])
    return text.getvalue()


def csv_cell(item: Any) -> Any:
    if isinstance(item, list | dict):
        item = " ".join(item) if all(isinstance(part, str) for part in item) else json.dumps(item, ensure_ascii=False)
    return csv_text(item) if isinstance(item, str) and _number(item) is None else item


def _holds(item: Any, relation: str, wanted: str) -> bool:
    if relation in _ORDERS:
        number = _number(len(item) if isinstance(item, list) else item)
        return number is not None and _ORDERS[relation](number, float(wanted))
    return _equals(item, wanted) == (relation != "!=")


def _equals(item: Any, wanted: str) -> bool:
    if isinstance(item, list):
        return any(_equals(part, wanted) for part in item) or (not item and not wanted)
    if item is None or isinstance(item, bool):
        return wanted.lower() in (("", "none", "null") if item is None else (str(item).lower(), str(int(item))))
    if isinstance(item, int | float) and (number := _number(wanted)) is not None:
        return math.isclose(item, number, rel_tol=1e-7) or (math.isnan(item) and math.isnan(number))
    return str(item) == wanted or fnmatch.fnmatchcase(str(item), wanted)


def _sort_key(item: Any) -> tuple[Any, ...]:
    if item is None or item != item:
        return ()
    if isinstance(item, list):
        return 0, len(item)
    return (0, item) if isinstance(item, int | float) else (1, str(item))


def _number(item: Any) -> float | None:
    try:
        return float(item)
    except (TypeError, ValueError, OverflowError):
        return None
