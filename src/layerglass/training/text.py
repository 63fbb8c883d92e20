"""Runs and their differences as text for a terminal."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from layerglass.base.printing import printable, table
from layerglass.training.diagnoses.finding import KINDS, Finding
from layerglass.training.listing import Entry, column_named, columns_of, differing, flat, is_latest, metric_columns
from layerglass.training.tags import is_internal

_MOST_SETTINGS = 6
_MOST_METRICS = 4
_LONGEST_CELL = 28
_MAIN_PACKAGES = ("python", "torch", "jax", "tensorflow", "transformers", "lightning")


def listing(entries: Sequence[Entry], wanted: Sequence[str], is_folded: bool) -> str:
    """`wanted` columns take the place of those that would be picked."""
    rows = [columns_of(entry) for entry in entries]
    settings = differing([row for row, entry in zip(rows, entries, strict=True) if entry["config"]], "config.")
    settings.sort(key=lambda key: -len({str(row[key]) for row in rows if key in row}))  # The sweep's own keys first.
    metrics = metric_columns(rows)
    picked = [column_named(name, rows) for name in wanted] or settings[:_MOST_SETTINGS] + metrics[:_MOST_METRICS]
    lines = [["Run", "Status", "Step", *(key.partition(".")[2] or key for key in picked), "Findings"]]
    for row in rows:
        cells = [_shown(row.get(key), _LONGEST_CELL) for key in ("status", "step", *picked)]
        lines.append([row["name"], *cells, ", ".join(KINDS[kind][0] for kind in row["findings"])])
    notes = [_about_attempt(entry, is_folded) for entry in entries]
    if any(notes):
        lines = [[*line[:3], note, *line[3:]] for line, note in zip(lines, ["Attempts", *notes], strict=True)]
    parts = [table(lines)]
    if is_folded and (earlier := sum(entry["attempt"]["count"] - 1 for entry in entries if is_latest(entry))):
        parts[0] += f"\nEarlier attempts left out: {earlier}. Show them with --attempts."
    if not wanted and (hidden := len(settings) + len(metrics) - len(picked)):
        parts[0] += f"\nColumns left out: {hidden}. Choose with --column, or see them all with --csv."
    if len(entries) == 1 and not wanted:
        parts += _details(entries[0])
    for entry in entries:
        prefix = f"{entry['name']}: " * (len(entries) > 1)
        parts += [_finding(prefix, finding) for finding in entry["findings"]]
    return "\n\n".join(parts)


def comparison(found: Mapping[str, Any]) -> str:
    facts = {key: _stages(*sides) if key == "pipeline" else sides for key, sides in found["lineage"].items()}
    rows = [[key, *(_shown(side, 60) for side in sides)] for key, sides in facts.items()]
    parts = [table([["Differs", *found["runs"]], *rows]) if rows else "Nothing that is known of their lineage differs."]
    shared = {tag: curve for tag, curve in found["curves"].items() if curve["shared_steps"]}
    if not shared:
        return "\n\n".join([*parts, "They share no curve with a step in common, so it is unknown where they split."])
    first = found["parts_at"]
    parts.append(
        "Their curves agree at every shared step." if first is None else f"Their curves split at step {first}."
    )
    shown = [tag for tag in shared if not is_internal(tag)]
    shown += [tag for tag in shared if is_internal(tag) and first is not None and shared[tag]["parts_at"] == first][:3]
    lines = [["Curve", "Splits at", "Values there", "5% apart at"]]
    for tag in shown:
        curve = shared[tag]
        values = " and ".join(f"{float(value):.7g}" for value in curve["values"] or ())
        lines.append([tag, _shown(curve["parts_at"]) or "never", values, _shown(curve["apart_at"]) or "never"])
    parts.append(table(lines))
    for run, tags in zip(found["runs"], found["only"], strict=True):
        if own := [tag for tag in tags if not is_internal(tag)]:
            parts.append(printable(f"Only in {run}: {', '.join(own)}", 100))
    if found["commands"]:
        parts.append("\n    ".join(["To find out why, capture both runs there:", *found["commands"]]))
    return "\n\n".join(parts)


def _about_attempt(entry: Entry, is_folded: bool) -> str:
    attempt = entry["attempt"]
    if attempt["count"] == 1:
        return ""
    if is_folded and is_latest(entry):
        return f"+{attempt['count'] - 1} earlier"
    origin = f", from {attempt['parent']} at step {attempt['branched_at']}" if attempt["parent"] else ""
    return f"{attempt['number']} of {attempt['count']}{origin}"


def _stages(*sides: list[str] | None) -> list[str]:
    """Long pipelines are shown from the last stage that they share."""
    pairs = zip(sides[0] or [], sides[1] or [], strict=False)
    start = max(sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)) - 1, 0)
    return [" > ".join(["..."] * bool(start) + (side or [])[start:]) for side in sides]


def _details(entry: Entry) -> list[str]:
    lineage = dict(entry["lineage"])
    saved = lineage.pop("checkpoints", [])
    lineage["pipeline"] = " > ".join(stage["name"] for stage in lineage.get("pipeline", [])) or None
    lineage["packages"] = {name: got for name, got in lineage.get("packages", {}).items() if name in _MAIN_PACKAGES}
    facts = flat({"config": entry["config"], **lineage})
    facts.pop("resumed_from.time", None)
    rows = [[key, _shown(fact)] for key, fact in facts.items() if fact not in (None, {})]
    files = [[_shown(each.get("step")), _shown(each.get("metrics")), str(each.get("path"))] for each in saved]
    return [table(rows)] * bool(rows) + [table([["Step", "Metrics", "Checkpoint"], *files])] * bool(files)


def _finding(prefix: str, stored: Mapping[str, Any]) -> str:
    finding = Finding(**{key: fact for key, fact in stored.items() if key not in ("title", "advice")})
    return "\n  ".join(printable(line, 1000) for line in f"{prefix}{finding}".split("\n  "))


def _shown(item: Any, longest: int = 100) -> str:
    if isinstance(item, dict):
        text = ", ".join(f"{key} {_shown(part)}" for key, part in item.items())
    elif isinstance(item, list):
        text = json.dumps(item, ensure_ascii=False)
    else:
        text = "" if item is None else f"{item:.5g}" if isinstance(item, float) else str(item)
    return printable(text, longest)
