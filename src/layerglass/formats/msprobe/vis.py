"""msprobe's graphs: `.vis` is JSON and holds one step of one rank, `.vis.db` is SQLite and holds them all."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from layerglass.base.errors import LayerglassError
from layerglass.base.limits import LARGEST_DOCUMENT, check_size
from layerglass.formats.calls import DEEPEST, GRADIENTS, MODULE, Call, CallTree, Part, Place, Sides, Slot
from layerglass.formats.contents import damaged, map_file
from layerglass.formats.msprobe.names import ROOT, call_named, dtype_named, number, setting, shape_written, tensor_in
from layerglass.formats.recordings import graphs_in

REPORT_KEY = "layerglass"
BY_HAND = "None"
"""tb-graph-ascend starts a link with this if a user made it."""
NO_PARENT = ("", "None", None)
_PLACE = re.compile(r"step(\d+)|rank(\d+)", re.IGNORECASE)
_API, _COLLECTION = (1, "1"), (9, "9")
_ROUNDING = 1e-6
_NO_LINK = Raw(b"[]")
_MADE_BY_HAND = re.compile(rb'\[\s*"%s"' % BY_HAND.encode())
_Shape = TypeVar("_Shape")
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError, sqlite3.Error)


# Only the fields named here are decoded, which is several times faster than decoding all.
class _Slot(Struct, gc=False):
    type: Any = None
    dtype: Any = None
    shape: Any = None
    Max: Any = None
    Min: Any = None
    Mean: Any = None
    Norm: Any = None
    md5: Any = None
    data_name: Any = None
    value: Any = None


_Slots = dict[str, _Slot | list[Any] | str | float | None]


class _Node(Struct, gc=False):
    node_type: Any = 0
    subnodes: list[str] | None = None
    input_data: _Slots | None = None
    output_data: _Slots | None = None
    stack_info: Any = None
    matched_node_link: Raw = _NO_LINK


class _Graph(Struct):
    root: str | None = None
    node: dict[str, _Node] | None = None
    dump_data_dir: str | None = None


class _File(_Graph):
    NPU: _Graph | None = None
    Bench: _Graph | None = None
    layerglass: str | None = None


def graph_parts(path: Path, tensors: Sequence[Path]) -> dict[Place, Part]:
    for folder in tensors:
        if not folder.is_dir():
            raise LayerglassError(f"--tensors {folder}: no such folder; check the path")
    parts: dict[Place, Part] = {}
    for file in graphs_in(path) if path.is_dir() else [path]:
        found: dict[Place, Part]
        if is_database(file):
            with open_database(file) as database:
                places = [Place(*map(int, row)) for row in database.execute("SELECT DISTINCT step, rank FROM tb_nodes")]
            found = {place: partial(_read_database, file, place, tensors) for place in places}
        else:
            found = {place_named(file): partial(_read_json, file, tensors)}
        if found.keys() & parts.keys():
            raise LayerglassError(f"{path}: several graphs there show the same step and rank; name one file")
        parts.update(found)
    return parts


def place_named(path: Path) -> Place:
    """Only its name says which step and rank a `.vis` file holds."""
    numbers = _PLACE.findall(path.name)
    return Place(*(next((int(pair[side]) for pair in numbers if pair[side]), 0) for side in (0, 1)))


def series_of(path: Path) -> str:
    """The same for the files of one comparison."""
    return _PLACE.sub("#", path.name)


def _read_json(path: Path, tensors: Sequence[Path]) -> Sides:
    check_size(path, path.stat().st_size, LARGEST_DOCUMENT)
    content = map_file(path)
    try:
        file = decode_leniently(content, msgspec.json.Decoder(_File))
        return _sides(path, file.NPU or file, file.Bench, tensors, file.layerglass)
    except DAMAGE as error:
        raise damaged(path, "a .vis graph", error) from error


def decode_leniently(content: Any, decoder: msgspec.json.Decoder[_Shape]) -> _Shape:
    """Python's own parser is slower, but also takes a byte order mark, UTF-16 and a bare NaN."""
    try:
        return decoder.decode(content)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        return decoder.decode(json.dumps(json.loads(content[:], parse_constant=str)))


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
            database.set_authorizer(refuse_own_queries)
            yield database
        except DAMAGE as error:
            raise damaged(path, "a .vis.db graph", error) from error
        except OSError as error:
            raise LayerglassError(f"{path}: cannot copy it with its journal ({error.strerror}); set TMPDIR") from error


def refuse_own_queries(*asked: Any) -> int:
    """A view or a trigger would run the file's own query, which need never end."""
    return sqlite3.SQLITE_DENY if asked[-1] else sqlite3.SQLITE_OK


def checked_name(cell: Any) -> str:
    """SQLite keeps any type in any column."""
    if not isinstance(cell, str):
        raise TypeError("a node's name is not text")
    return cell


def _read_database(path: Path, place: Place, tensors: Sequence[Path]) -> Sides:
    decoder = msgspec.json.Decoder(_Slots | None)

    def slots(text: str | None) -> Any:
        return decode_leniently(text or "{}", decoder)

    graphs: dict[str, _Graph] = {}
    with open_database(path) as database:
        stacks: dict[str, Any] = {}
        rows = database.execute(
            "SELECT data_source, node_name, node_type, up_node, sub_nodes, input_data, output_data, stack_id, "
            "modified, matched_node_link, dump_data_dir FROM tb_nodes WHERE step = ? AND rank = ?",
            place,
        )
        for side, name, kind, parent, children, inputs, outputs, stack, modified, link, folder in rows:
            graph = graphs.get(side) or graphs.setdefault(side, _Graph(None, {}, folder))
            if stack not in stacks:
                row = database.execute("SELECT stack_info FROM tb_stack WHERE id = ?", (stack,)).fetchone()
                stacks[stack] = json.loads(row[0]) if row and row[0] else None
            node = _Node(kind, json.loads(children) if children else None, slots(inputs), slots(outputs), stacks[stack])
            if modified and (partner := json.loads(link or "[]")):
                node.matched_node_link = Raw(json.dumps([BY_HAND, partner[-1]]).encode())
            graph.node[checked_name(name)] = node  # type: ignore[index]
            if parent in NO_PARENT:
                graph.root = name
        report = None
        if database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (REPORT_KEY,)).fetchone():
            (report,) = database.execute(f"SELECT report FROM {REPORT_KEY}").fetchone()
        return _sides(path, graphs["NPU"], graphs.get("Bench"), tensors, report)


def _sides(path: Path, suspect: _Graph, golden: _Graph | None, tensors: Sequence[Path], report: str | None) -> Sides:
    if not tensors:
        return Sides(_tree(suspect, None), _tree(golden, None) if golden else None, report)
    theirs = tensor_folder(tensors[-1], suspect.dump_data_dir)
    own = tensor_folder(tensors[0], golden.dump_data_dir) if golden else None
    if own == theirs:
        raise LayerglassError(
            f"{path}: {theirs} cannot hold the tensors of both sides; give --tensors twice, the golden's folder first"
        )
    return Sides(_tree(suspect, theirs), _tree(golden, own) if golden else None, report)


def tensor_folder(given: Path, recorded: str | None) -> Path:
    """The recorded path is another machine's, so only its end is looked for, and only below `given`."""
    names = [name for name in re.split(r"[/\\:]", recorded or "") if name.strip(".")]
    for start in range(len(names)):
        if (folder := given.joinpath(*names[start:])).is_dir() and folder.resolve().is_relative_to(given.resolve()):
            return folder
    return given.resolve()


def _tree(graph: _Graph, tensors: Path | None) -> CallTree:
    if graph.node is None or graph.root not in graph.node:
        raise ValueError("it has no root node")
    nodes = graph.node
    tree = CallTree(Call(graph.root or ROOT, MODULE, ROOT, ""), "msprobe graph", resolution=_ROUNDING)

    def add_children(parent: Call, names: list[str], depth: int) -> None:
        if depth > DEEPEST:
            raise RecursionError
        for name in names:
            node = nodes.pop(name, None)  # Each node counts once, even in a file that lists it twice.
            if node is None:
                continue
            if node.node_type in _COLLECTION and node.subnodes:
                add_children(parent, node.subnodes, depth + 1)
                continue
            call = call_named(name, node.node_type in _API)
            if call.module is None:
                call.module = parent.module
            _fill(call, node, tensors)
            if _MADE_BY_HAND.match(node.matched_node_link):
                tree.links[name] = str(json.loads(bytes(node.matched_node_link))[-1])
            parent.children.append(call)
            if node.subnodes:
                add_children(call, node.subnodes, depth + 1)

    add_children(tree.root, nodes.pop(tree.root.name).subnodes or [], 0)
    return tree


def _fill(call: Call, node: _Node, tensors: Path | None) -> None:
    start = len(call.name) + 1
    inputs: list[Slot] = []
    outputs: list[Slot] = []
    for found, slots in ((inputs, node.input_data), (outputs, node.output_data)):
        for name, fields in slots.items() if slots else ():
            if not isinstance(fields, _Slot):
                continue
            role, _, key = name[start:].partition(".")
            if fields.value is not None or fields.shape is None or not fields.dtype:
                if found is inputs and (value := setting(fields.type, fields.value)) is not None:
                    call.settings = {**(call.settings or {}), key: value}
                continue
            slot = Slot(key, dtype_named(str(fields.dtype)), shape_written(str(fields.shape)))
            try:
                slot.max, slot.min = float(fields.Max), float(fields.Min)
                slot.mean, slot.norm = float(fields.Mean), float(fields.Norm)
            except (TypeError, ValueError):
                slot.max, slot.min, slot.mean, slot.norm = map(
                    number, (fields.Max, fields.Min, fields.Mean, fields.Norm)
                )
            if fields.md5 and fields.md5 not in ("N/A", "null", "00000000"):
                slot.checksum = str(fields.md5).strip()
            if tensors:
                slot.load = tensor_in(tensors, fields.data_name)
            if role == "parameters":
                call.parameters = [*call.parameters, slot]
            elif call.kind == GRADIENTS:
                slot.key = name[start:]
                outputs.append(slot)
            else:
                found.append(slot)
    call.inputs, call.outputs = inputs, outputs
    if isinstance(node.stack_info, list):
        call.stack = node.stack_info
