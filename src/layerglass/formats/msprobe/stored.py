"""Reads and updates msprobe's graph files. A node's tensors stay JSON text until they are needed.

A `.vis` file is JSON and holds one step of one rank. A `.vis.db` file is SQLite and holds them all.
"""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import sqlite3
import stat
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.files import write_atomically
from layerglass.base.limits import read_within
from layerglass.formats.calls import Place
from layerglass.formats.contents import damaged

REPORT_KEY = "layerglass"
BY_HAND = "None"
"""tb-graph-ascend starts a link with this if a user made it."""
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError, sqlite3.Error)
_NO_PARENT = ("", "None", None)
_SIDES = ("NPU", "Bench")
_PREFIXES = ("N___", "B___")
_NOTHING = Raw(b"null")
_COLOUR = re.compile(r"#[0-9a-fA-F]{6}")

Slots = dict[str, dict[str, Any]]
_Decoded = TypeVar("_Decoded")


class StoredNode(Struct, gc=False):
    node_type: Any = 0
    upnode: Any = None
    subnodes: list[str] | None = None
    matched_node_link: list[Any] | None = None
    data: dict[str, Any] | None = None
    micro_step_id: Any = None
    input_data: Raw = _NOTHING
    output_data: Raw = _NOTHING
    stack_info: Raw = _NOTHING
    suggestions: Raw = _NOTHING
    matched_distributed: Raw = _NOTHING
    parallel_merge_info: Raw = _NOTHING
    unmatched_by_hand: bool = False
    """Our own key. Without it, a config could not say that one of msprobe's pairs is wrong."""

    @property
    def is_operator(self) -> bool:
        return self.node_type in (1, "1")

    @property
    def partner(self) -> str | None:
        name = self.matched_node_link[-1] if self.matched_node_link else None
        return (name[4:] if name.startswith(_PREFIXES) else name) if isinstance(name, str) else None

    @property
    def by_hand(self) -> bool:
        return bool(self.matched_node_link and self.matched_node_link[0] == BY_HAND)


class StoredSide(Struct):
    root: str = ""
    node: dict[str, StoredNode] = {}
    dump_data_dir: str | None = None


class _File(StoredSide):
    NPU: StoredSide | None = None
    Bench: StoredSide | None = None
    task: Any = None
    Colors: Any = None
    ToolTip: Any = None
    layerglass: str | None = None


@dataclass(slots=True)
class StoredGraph:
    """One step of one rank."""

    sides: list[StoredSide]
    """The suspect, and the golden if there is one."""
    task: str
    colours: Any
    tips: Any
    report: str | None
    """The JSON of the report from which layerglass wrote the file."""
    changed: dict[tuple[int, str], StoredNode] = field(default_factory=dict)
    """By side and name, each node that differs from the file, as the file has it."""

    @property
    def graded(self) -> bool:
        """From msprobe 26 on, a precision index is one of pass, warning and error."""
        return "accuracy_level" in str(self.colours)

    def bands(self) -> list[dict[str, Any]]:
        """Most files describe all their bands with one sentence, which then names none of them."""
        found = []
        for colour, band in self.colours.items() if isinstance(self.colours, dict) else ():
            ends = band.get("value") if isinstance(band, dict) and _COLOUR.fullmatch(colour) else None
            if isinstance(ends, list) and len(ends) == 2 and all(isinstance(end, int | float) for end in ends):
                words = {"name": str(band.get("accuracy_level") or ""), "hint": str(band.get("description") or "")}
                found.append({"from": ends[0], "to": ends[1], "colour": colour, **words})
        if len({band["hint"] for band in found}) == len(found):
            found = [{**band, "name": band["name"] or band["hint"]} for band in found]
        return sorted(found, key=lambda band: band["from"])


def decoded(text: Raw | bytes | str | None) -> Any:
    """None where a field is empty or no JSON."""
    try:
        return json.loads(bytes(text) if isinstance(text, Raw) else text or "")
    except (ValueError, TypeError, RecursionError):  # A database's cell may hold a number.
        return None


def slots_of(text: Raw) -> Slots:
    slots = decoded(text)
    entries = slots.items() if isinstance(slots, dict) else ()
    return {name: fields if isinstance(fields, dict) else {"value": fields} for name, fields in entries}


def read_stored(path: Path, place: Place) -> StoredGraph:
    graph = _from_database(path, place) if is_database(path) else _from_json(path)
    if any(side.root not in side.node for side in graph.sides):
        raise damaged(path, "an msprobe graph", "it has no root node")
    return graph


def _from_json(path: Path) -> StoredGraph:
    try:
        content = read_within(path)  # Not mapped: the nodes keep pointing into it, and other tools write in place.
        file = decode_leniently(content, msgspec.json.Decoder(_File))
    except OSError as error:
        raise LayerglassError(f"{path}: {error.strerror}; check the path") from error
    except DAMAGE as error:
        raise damaged(path, "a .vis graph", error) from error
    sides = [file.NPU or file, *([file.Bench] if file.Bench else [])]
    tips = decoded(file.ToolTip) if isinstance(file.ToolTip, str) else file.ToolTip
    return StoredGraph(sides, str(file.task or "summary"), file.Colors, tips, file.layerglass)


def _from_database(path: Path, place: Place) -> StoredGraph:
    sides: dict[str, StoredSide] = {}
    names = msgspec.json.Decoder(list[str]).decode
    with open_database(path) as database:
        task, colours, tips = database.execute("SELECT task, node_colors, tool_tip FROM tb_config").fetchone()
        stacks: dict[Any, Raw] = {}
        rows = database.execute(
            "SELECT data_source, dump_data_dir, node_name, node_type, up_node, sub_nodes, matched_node_link, modified, "
            "precision_index, overflow_level, micro_step_id, input_data, output_data, stack_id, matched_distributed, "
            "parallel_merge_info FROM tb_nodes WHERE step = ? AND rank = ?",
            place,
        )
        for source, folder, name, kind, parent, children, link, modified, index, overflow, micro, *texts in rows:
            side = sides.get(source) or sides.setdefault(source, StoredSide("", {}, folder))
            inputs, outputs, stack, peers, merged = (text or "" for text in texts)
            link = names(link or "[]")
            if not isinstance(name, str):  # SQLite keeps any type in any column.
                raise TypeError("a node's name is not text")
            if stack not in stacks:
                row = database.execute("SELECT stack_info FROM tb_stack WHERE id = ?", (stack,)).fetchone()
                stacks[stack] = Raw(row[0]) if row and row[0] else _NOTHING
            side.node[name] = StoredNode(
                kind,
                parent,
                names(children) if children else None,
                [BY_HAND, *link] if link and modified else link,
                {"precision_index": index, "overflow_level": overflow},
                micro,
                Raw(inputs),
                Raw(outputs),
                stacks[stack],
                matched_distributed=Raw(peers),
                parallel_merge_info=Raw(merged),
                unmatched_by_hand=bool(modified and not link),
            )
            if parent in _NO_PARENT:
                side.root = name
        report = None
        if database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (REPORT_KEY,)).fetchone():
            (report,) = database.execute(f"SELECT report FROM {REPORT_KEY}").fetchone()
        found = [sides["NPU"], *([sides["Bench"]] if "Bench" in sides else [])]
    return StoredGraph(found, task or "summary", decoded(colours), decoded(tips), report)


def decode_leniently(content: Any, decoder: msgspec.json.Decoder[_Decoded]) -> _Decoded:
    """Python's own parser is slower, but also takes a byte order mark, UTF-16 and a bare NaN."""
    try:
        return decoder.decode(content)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        return decoder.decode(json.dumps(json.loads(bytes(content), parse_constant=str)))


def is_database(path: Path) -> bool:
    return path.suffix.lower() == ".db"


@contextlib.contextmanager
def open_database(path: Path) -> Iterator[sqlite3.Connection]:
    """SQLite puts files beside a database in WAL mode, even to read it, unless it is told that nothing changes."""
    with contextlib.ExitStack() as stack:
        address = f"{path.as_uri()}?immutable=1"
        journals = [path.with_name(path.name + ending) for ending in ("-wal", "-journal")]
        try:
            # The latest edits may be only in a journal, as is the way back from a write that was cut off.
            if journal := next((file for file in journals if file.is_file() and file.stat().st_size), None):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="layerglass-")))
                shutil.copyfile(journal, folder / journal.name)
                address = shutil.copyfile(path, folder / path.name).as_uri()
            database = stack.enter_context(contextlib.closing(sqlite3.connect(address, uri=True)))
            database.set_authorizer(_refuse_own_queries)
            yield database
        except DAMAGE as error:
            raise damaged(path, "a .vis.db graph", error) from error
        except OSError as error:
            raise LayerglassError(f"{path}: cannot copy it with its journal ({error.strerror}); set TMPDIR") from error


def _refuse_own_queries(*asked: Any) -> int:
    """A view or a trigger would run the file's own query, which need never end."""
    return sqlite3.SQLITE_DENY if asked[-1] else sqlite3.SQLITE_OK


def write_changes(path: Path, graphs: dict[Place, StoredGraph], check: Callable[[], None] = lambda: None) -> None:
    """Put the changed nodes into the file, all or none, and leave everything else in it as it is.

    `check` runs at the last moment before the write, and may raise.
    """
    if is_database(path):
        check()
        _update_database(path, graphs)
    else:
        [graph] = graphs.values()
        _update_json(path, graph, check)
    for graph in graphs.values():
        graph.changed.clear()


def _update_json(path: Path, graph: StoredGraph, check: Callable[[], None]) -> None:
    document = json.loads(path.read_bytes())
    for side, name in graph.changed:
        node, written = graph.sides[side].node[name], document[_SIDES[side]]["node"][name]
        written["matched_node_link"] = node.matched_node_link
        if side == 0:
            written.pop("unmatched_by_hand", None)
            written |= {"unmatched_by_hand": True} if node.unmatched_by_hand else {}
            edited = {"data": node.data, "input_data": decoded(node.input_data)}
            edited["output_data"] = decoded(node.output_data)
            written.update({key: value for key, value in edited.items() if value is not None})
    for key, stored in zip(("npu_match_nodes", "bench_match_nodes"), graph.sides, strict=True):
        document[key] = {name: node.partner for name, node in stored.node.items() if node.partner}
    content = json.dumps(document).encode()
    check()
    write_atomically(path.resolve(), content, stat.S_IMODE(path.stat().st_mode))


def _update_database(path: Path, graphs: dict[Place, StoredGraph]) -> None:
    rows = []
    for place, graph in graphs.items():
        for side, name in graph.changed:
            node = graph.sides[side].node[name]
            link = json.dumps([node.partner] if node.partner else [])
            slots = bytes(node.input_data).decode(), bytes(node.output_data).decode()
            rows.append((link, (node.data or {}).get("precision_index"), *slots, *place, _SIDES[side], name))
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=20)) as database, database:
            database.set_authorizer(_refuse_own_queries)
            database.executemany(
                "UPDATE tb_nodes SET matched_node_link = ?, precision_index = ?, input_data = ?, output_data = ?, "
                "modified = 1 WHERE step = ? AND rank = ? AND data_source = ? AND node_name = ?",
                rows,
            )
    except sqlite3.Error as error:
        raise LayerglassError(f"{path}: cannot write it ({one_line(error)}); it is as it was") from error
