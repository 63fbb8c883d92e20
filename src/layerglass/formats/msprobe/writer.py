"""Writes graphs that tb-graph-ascend opens: one step and rank as `.vis`, any number as `.vis.db`."""

from __future__ import annotations

import contextlib
import json
import math
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from layerglass.base.files import write_atomically
from layerglass.base.redaction import FEWEST_FOR_STATISTICS, LEFT_OUT, is_setting, redacted_statistics
from layerglass.formats.calls import OPERATOR, Call, Place, Slot, micro_steps
from layerglass.formats.msprobe.names import ROOT
from layerglass.formats.msprobe.stored import REPORT_KEY

CULPRIT, INHERITS, CONTAINS, AGREES = 1.0, 0.3, 0.7, 0.0
"""What we give as a node's `precision_index`, which the viewer turns into its colour."""

_COLOURS = {
    "#FFFCF3": {"value": [0, 0.2], "description": "agrees with the golden, within rounding"},
    "#FFEDBE": {"value": [0.2, 0.6], "description": "not verified: it inherits an error, or could not be compared"},
    "#FFC62E": {"value": [0.6, 0.8], "description": "holds a culprit"},
    "#FF704D": {"value": [0.8, 1], "description": "culprit: the error starts here"},
    "#C7C7C7": {"value": [], "description": "unmatched"},
}
_STATISTICS = {"Max": "Max diff", "Min": "Min diff", "Mean": "Mean diff", "Norm": "L2norm diff"}
_TOOL_TIP = json.dumps(dict.fromkeys(_STATISTICS.values(), "the suspect's statistic minus the golden's"))
_SCHEMA = f"""
CREATE TABLE tb_nodes (
    id TEXT PRIMARY KEY, graph_id TEXT NOT NULL, node_order INTEGER NOT NULL, node_name TEXT NOT NULL,
    node_type TEXT NOT NULL, up_node TEXT, sub_nodes TEXT, precision_index INTEGER, overflow_level TEXT,
    micro_step_id INTEGER NOT NULL, matched_node_link TEXT, stack_id TEXT, parallel_merge_info TEXT,
    matched_distributed TEXT, modified INTEGER NOT NULL, input_data TEXT, output_data TEXT, data_source TEXT,
    dump_data_dir TEXT, step INTEGER NOT NULL, rank INTEGER NOT NULL);
CREATE TABLE tb_stack (id TEXT PRIMARY KEY, stack_info TEXT);
CREATE TABLE tb_config (
    id TEXT PRIMARY KEY, graph_type TEXT NOT NULL, task TEXT, tool_tip TEXT, micro_steps INTEGER,
    overflow_check INTEGER, node_colors TEXT NOT NULL, rank_list TEXT NOT NULL, step_list TEXT NOT NULL);
CREATE TABLE {REPORT_KEY} (report TEXT);
CREATE INDEX index1 ON tb_nodes (step, rank, data_source, up_node, node_order);
CREATE INDEX index2 ON tb_nodes (step, rank, data_source, node_name);
CREATE INDEX index3 ON tb_nodes (step, rank, data_source, node_order);
"""


@dataclass(slots=True)
class Marked:
    """One step of one rank, with what a comparison found."""

    place: Place
    suspect: Call
    golden: Call | None
    partners: Mapping[Call, Call]
    indexes: Mapping[Call, float]
    overflows: Mapping[Call, str] = field(default_factory=dict)
    advice: Mapping[Call, str] = field(default_factory=dict)
    with_values: bool = False
    """Write the statistics of tiny tensors too, and arguments that may be data."""


def write_json(path: Path, marked: Marked, report: str) -> None:
    sides: dict[str, Any] = {
        side: {"root": ROOT, "dump_data_dir": None, "node": nodes} for side, nodes in _sides(marked).items()
    }
    facts = {"ToolTip": _TOOL_TIP, "Colors": _COLOURS, "task": "summary"} if marked.golden else {}
    document: dict[str, Any] = {**(sides if marked.golden else sides["NPU"]), **facts, REPORT_KEY: report}
    document.update(MicroSteps=_count_micro_steps(sides["NPU"]["node"]), OverflowCheck=bool(marked.overflows))
    _write(path, json.dumps(document).encode())


def write_database(path: Path, places: Iterable[Marked], report: str) -> None:
    seen, most_micro_steps, two_sided, overflows = [], 1, False, False
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.executescript(_SCHEMA)
        for marked in places:
            for side, nodes in _sides(marked).items():
                _insert(database, side, marked.place, nodes)
                most_micro_steps = max(most_micro_steps, _count_micro_steps(nodes))
            seen.append(marked.place)
            two_sided, overflows = two_sided or bool(marked.golden), overflows or bool(marked.overflows)
        steps, ranks = (json.dumps(sorted(set(numbers))) for numbers in zip(*seen, strict=True))
        kind = ("compare", "summary", _TOOL_TIP) if two_sided else ("build", "", None)
        settings = ("1", *kind, most_micro_steps, overflows, json.dumps(_COLOURS if two_sided else None), ranks, steps)
        database.execute("INSERT INTO tb_config VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", settings)
        database.execute(f"INSERT INTO {REPORT_KEY} VALUES (?)", (report,))
        database.commit()
        _write(path, database.serialize())


def _write(path: Path, content: bytes) -> None:
    write_atomically(path, content)
    with contextlib.suppress(OSError):  # The viewer refuses a file that others may write to.
        path.chmod(path.stat().st_mode & ~0o022)
    for ending in ("-wal", "-shm"):  # A viewer's journal for the file that was here would be applied to this one.
        path.with_name(path.name + ending).unlink(missing_ok=True)


def _insert(database: sqlite3.Connection, side: str, place: Place, nodes: dict[str, dict[str, Any]]) -> None:
    graph = f"{side}_{place.step}_{place.rank}"
    stacks: dict[str, str] = {}

    def rows(name: str, micro_step: int) -> Iterator[tuple[Any, ...]]:
        node = nodes[name]
        micro_step = node.get("micro_step_id", micro_step)
        for child in node["subnodes"]:
            yield from rows(child, micro_step)
        stack = stacks.setdefault(json.dumps(node["stack_info"]), f"{graph}_{len(stacks)}")
        family = ("" if name == ROOT else node["upnode"], json.dumps(node["subnodes"]) if node["subnodes"] else "")
        marks = (node["data"].get("precision_index"), node["data"].get("overflow_level"), micro_step)
        slots = json.dumps(node["input_data"]), json.dumps(node["output_data"])
        link = json.dumps(node["matched_node_link"])
        yield name, str(node["node_type"]), *family, *marks, link, stack, "", "{}", 0, *slots, side, None, *place

    numbered = ((f"{graph}_{row[0]}", graph, order, *row) for order, row in enumerate(rows(ROOT, 0)))
    database.executemany(f"INSERT INTO tb_nodes VALUES ({', '.join('?' * 21)})", numbered)
    database.executemany("INSERT INTO tb_stack VALUES (?, ?)", [(key, frames) for frames, key in stacks.items()])


def _count_micro_steps(nodes: dict[str, dict[str, Any]]) -> int:
    return 1 + max((node.get("micro_step_id", 0) for node in nodes.values()), default=0)


def _sides(marked: Marked) -> dict[str, dict[str, dict[str, Any]]]:
    roots = {"NPU": marked.suspect, **({"Bench": marked.golden} if marked.golden else {})}
    paths: dict[Call, list[str]] = {}
    for root in roots.values():
        paths[root] = [ROOT]
        names = {ROOT}
        for parent in (root, *reversed(list(root.walk()))):
            for call in parent.children:
                name = call.name.encode(errors="backslashreplace").decode()  # SQLite takes no lone surrogate.
                while name in names:
                    name += "_"
                names.add(name)
                paths[call] = [*paths[parent], name]
    partners = {**marked.partners, **{own: theirs for theirs, own in marked.partners.items()}} if marked.golden else {}
    sides = {}
    for side, root in roots.items():
        nodes = sides[side] = {
            paths[call][-1]: _node(call, paths, partners.get(call), marked, side == "NPU")
            for call in (root, *root.walk())
        }
        for number, calls in enumerate(micro_steps(root)):
            for call in calls:
                nodes[paths[call][-1]]["micro_step_id"] = number
    return sides


def _node(
    call: Call, paths: dict[Call, list[str]], partner: Call | None, marked: Marked, suspect: bool
) -> dict[str, Any]:
    name = paths[call][-1]
    other = partner if suspect else None
    inputs = _slots(f"{name}.input", call.inputs, other.inputs if other else (), marked.with_values)
    for key, value in (call.settings or {}).items():
        shown = str(value) if marked.with_values or is_setting(key, value) else LEFT_OUT
        inputs[f"{name}.input.{key}"] = {"type": type(value).__name__, "value": shown}
    inputs.update(_slots(f"{name}.parameters", call.parameters, other.parameters if other else (), marked.with_values))
    data = {"precision_index": marked.indexes.get(call), "overflow_level": marked.overflows.get(call)}
    return {
        "id": name,
        "node_type": int(call.kind == OPERATOR),
        "upnode": paths[call][-2] if paths[call][1:] else "None",
        "subnodes": [paths[child][-1] for child in call.children],
        "input_data": inputs,
        "output_data": _slots(f"{name}.output", call.outputs, other.outputs if other else (), marked.with_values),
        "matched_node_link": paths[partner] if partner else [],
        "stack_info": [*([marked.advice[call]] if call in marked.advice else []), *map(str, call.stack)],
        "suggestions": {},
        "data": {key: value for key, value in data.items() if value is not None},
    }


def _slots(prefix: str, slots: Iterable[Slot], golden: Iterable[Slot], with_values: bool) -> dict[str, dict[str, str]]:
    """msprobe writes every field as a string."""
    written = {}
    others = iter(golden)
    for slot in slots:
        fields = {"type": "torch.Tensor", "dtype": slot.dtype, "shape": str(list(slot.shape))}
        fields.update({name: _text(getattr(slot, name.lower())) for name in _STATISTICS}, data_name="-1")
        if slot.checksum:
            fields["md5"] = slot.checksum
        if (other := next(others, None)) and other.size == slot.size:
            for name, column in _STATISTICS.items():
                theirs, own = getattr(slot, name.lower()), getattr(other, name.lower())
                known = theirs is not None and own is not None
                fields[column] = _text(theirs - own) if known else "N/A"
                relative = abs((theirs - own) / own) if known and own else math.nan
                fields[f"{name}RelativeErr"] = f"{100 * relative:.6g}%" if math.isfinite(relative) else "N/A"
        if not with_values and slot.size < FEWEST_FOR_STATISTICS:
            fields.pop("md5", None)  # Two that read the same would count as equal.
            fields = redacted_statistics(fields)
        written[f"{prefix}.{slot.key}"] = fields
    return written


def _text(number: float | None) -> str:
    return "null" if number is None else f"{number:.9g}"
