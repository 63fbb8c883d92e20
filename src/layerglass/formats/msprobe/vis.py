"""Turns msprobe's `.vis` and `.vis.db` graphs into trees of calls."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from layerglass.base.errors import LayerglassError
from layerglass.formats.calls import DEEPEST, GRADIENTS, MODULE, Call, CallTree, Part, Place, Sides, Slot
from layerglass.formats.contents import damaged
from layerglass.formats.msprobe.names import ROOT, call_named, dtype_named, number, setting, shape_written, tensor_in
from layerglass.formats.msprobe.stored import (
    DAMAGE,
    StoredNode,
    StoredSide,
    decode_leniently,
    decoded,
    is_database,
    open_database,
    read_stored,
)
from layerglass.formats.recordings import graphs_in

_PLACE = re.compile(r"step(\d+)|rank(\d+)", re.IGNORECASE)
_COLLECTION = (9, "9")
_ROUNDING = 1e-6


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


_SLOTS = msgspec.json.Decoder(dict[str, _Slot | list[Any] | str | float | None] | None)


def graph_parts(path: Path, tensors: Sequence[Path]) -> dict[Place, Part]:
    for folder in tensors:
        if not folder.is_dir():
            raise LayerglassError(f"--tensors {folder}: no such folder; check the path")
    parts: dict[Place, Part] = {}
    for file in graphs_in(path) if path.is_dir() else [path]:
        places = [place_named(file)]
        if is_database(file):
            with open_database(file) as database:
                places = [Place(*map(int, row)) for row in database.execute("SELECT DISTINCT step, rank FROM tb_nodes")]
        if not parts.keys().isdisjoint(places):
            raise LayerglassError(f"{path}: several graphs there show the same step and rank; name one file")
        parts |= {place: functools.partial(_read, file, place, tensors) for place in places}
    return parts


def place_named(path: Path) -> Place:
    """Only its name says which step and rank a `.vis` file holds."""
    numbers = _PLACE.findall(path.name)
    return Place(*(next((int(pair[side]) for pair in numbers if pair[side]), 0) for side in (0, 1)))


def series_of(path: Path) -> str:
    """The same for the files of one comparison."""
    return _PLACE.sub("#", path.name)


def _read(path: Path, place: Place, tensors: Sequence[Path]) -> Sides:
    graph = read_stored(path, place)
    folders: list[Path | None] = [None, None]
    if tensors:  # The golden's folder is given first, but its side comes last.
        given = zip((tensors[-1], tensors[0]), graph.sides, strict=False)
        folders = [tensor_folder(folder, side.dump_data_dir) for folder, side in given]
        if folders[1:] == folders[:1]:
            raise LayerglassError(
                f"{path}: {folders[0]} cannot hold the tensors of both sides; "
                "give --tensors twice, the golden's folder first"
            )
    try:
        suspect, *golden = map(_tree, graph.sides, folders)
    except DAMAGE as error:
        raise damaged(path, "a .vis.db graph" if is_database(path) else "a .vis graph", error) from error
    return Sides(suspect, golden[0] if golden else None, graph.report)


def with_links(part: Part, links: Mapping[str, str]) -> Sides:
    """As if these matches were saved in the file. An empty partner takes a saved one back."""
    sides = part()
    sides.suspect.links = {name: partner for name, partner in {**sides.suspect.links, **links}.items() if partner}
    return sides


def tensor_folder(given: Path, recorded: str | None) -> Path:
    """The recorded path is another machine's, so only its end is looked for, and only below `given`."""
    names = [name for name in re.split(r"[/\\:]", recorded or "") if name.strip(".")]
    for start in range(len(names)):
        if (folder := given.joinpath(*names[start:])).is_dir() and folder.resolve().is_relative_to(given.resolve()):
            return folder
    return given.resolve()


def _tree(graph: StoredSide, tensors: Path | None) -> CallTree:
    stack_of = functools.cache(decoded)  # Many calls share a stack.
    nodes = graph.node
    tree = CallTree(Call(graph.root, MODULE, ROOT, ""), "msprobe graph", resolution=_ROUNDING)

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
            call = call_named(name, node.is_operator)
            if call.module is None:
                call.module = parent.module
            _fill(call, node, tensors)
            if isinstance(stack := stack_of(bytes(node.stack_info)), list):
                call.stack = stack
            if node.by_hand and node.partner:
                tree.links[name] = node.partner
            parent.children.append(call)
            if node.subnodes:
                add_children(call, node.subnodes, depth + 1)

    add_children(tree.root, nodes.pop(tree.root.name).subnodes or [], 0)
    return tree


def _fill(call: Call, node: StoredNode, tensors: Path | None) -> None:
    start = len(call.name) + 1
    inputs: list[Slot] = []
    outputs: list[Slot] = []
    for found, text in ((inputs, node.input_data), (outputs, node.output_data)):
        slots = decode_leniently(text, _SLOTS) if text else None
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
                slot.max, slot.min = number(fields.Max), number(fields.Min)
                slot.mean, slot.norm = number(fields.Mean), number(fields.Norm)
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
