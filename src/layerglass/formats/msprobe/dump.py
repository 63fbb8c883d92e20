"""An msprobe dump folder: `step<N>/rank<R>/` with dump.json, construct.json and stack.json."""

from __future__ import annotations

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.base.limits import checked_shape, read_within
from layerglass.formats.calls import DEEPEST, GRADIENTS, MODULE, OPERATOR, Call, CallTree, Part, Place, Sides, Slot
from layerglass.formats.contents import damaged
from layerglass.formats.msprobe.names import ROOT, call_named, dtype_named, in_other_pass, number, setting, tensor_in
from layerglass.formats.msprobe.order import is_shuffled, restore_order
from layerglass.formats.recordings import levels_in


def dump_parts(path: Path) -> dict[Place, Part]:
    """`path` is the whole dump, one step, one rank, or a dump.json."""
    top = path.parent if path.is_file() else path
    folders = [top, *(below for level in levels_in(top) for below in (level, *levels_in(level)))]
    parts: dict[Place, Part] = {}
    for folder in (folder for folder in folders if (folder / "dump.json").is_file()):
        place = Place(_numbered("step", folder.parent.name), _numbered("rank", folder.name))
        if place in parts:
            raise LayerglassError(f"{folder.parent}: several runs are dumped there; name the folder of one of them")
        parts[place] = partial(read_dump, folder)
    return parts


def _numbered(word: str, name: str) -> int:
    found = re.fullmatch(rf"{word}(\d+)", name, re.IGNORECASE)
    return int(found[1]) if found else 0


def read_dump(folder: Path) -> Sides:
    records = _document(folder / "dump.json").get("data")
    parents, stacks = (_document(folder / name, needed=False) for name in ("construct.json", "stack.json"))
    if not isinstance(records, dict):
        raise damaged(folder / "dump.json", "an msprobe dump", "it has no data")
    try:
        calls = {name: _call(name, record, folder / "dump_tensor_data") for name, record in records.items()}
        return Sides(_tree(calls, parents, stacks))
    except (TypeError, ValueError, AttributeError, IndexError, RecursionError, OverflowError) as error:
        raise damaged(folder, "an msprobe dump", error) from error


def _tree(calls: dict[str, Call], parents: dict[str, Any], stacks: dict[str, Any]) -> CallTree:
    for call in calls.values():
        if call.backward and call.kind != GRADIENTS:
            call.forward = calls.get(in_other_pass(call.name))
    shuffled = is_shuffled(list(calls.values()))
    listing_holds = not is_shuffled([calls[name] for name in parents if name in calls])
    calls = _with_silent_operators(calls, parents)
    for names, frames in stacks.values() if "0" in stacks else (([name], f) for name, f in stacks.items()):
        for name in calls.keys() & names:
            calls[name].stack = [str(frame) for frame in frames or ()]
    root = _nested({name: call for name, call in calls.items() if call.kind != GRADIENTS}, parents)
    if shuffled:
        restore_order(root, _sites(stacks), {name: at for at, name in enumerate(parents) if listing_holds})
    # msprobe 8 writes a module's gradients right after its forward record, long before they exist.
    ended = (call for call in root.walk() if call.name in calls) if shuffled else calls.values()
    last_backward = {call.module: call for call in ended if call.kind == MODULE and call.backward}
    for call in calls.values():
        if call.kind == GRADIENTS:
            last_backward.get(call.module, root).children.append(call)
    return CallTree(root, "msprobe", reordered=shuffled)


def _sites(stacks: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Since msprobe 8.1, stack.json numbers each distinct stack and lists the calls that have it."""
    if "0" in stacks:
        return {name: (at, int(key)) for key, (names, _) in stacks.items() for at, name in enumerate(names)}
    return {} if is_shuffled(list(map(call_named, stacks))) else {name: (0, at) for at, name in enumerate(stacks)}


def _document(path: Path, needed: bool = True) -> dict[str, Any]:
    try:
        if not path.resolve().is_relative_to(path.parent.resolve()):
            raise LayerglassError(f"{path}: a link that leads out of the dump; put the file itself there")
        content = read_within(path) if needed or path.exists() else b""
        document = json.loads(content) if needed or content.strip() else {}
    except OSError as error:
        raise LayerglassError(f"{path}: {error.strerror}; check the path") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, "an msprobe dump", error) from error
    if not isinstance(document, dict):
        raise damaged(path, "an msprobe dump", "it is no JSON object")
    return document


def _call(name: str, record: dict[str, Any], tensors: Path) -> Call:
    call = call_named(name)
    settings: dict[str, Any] = {}

    def slots(key: str, thing: Any, noted: dict[str, Any]) -> list[Slot]:
        if isinstance(thing, dict) and isinstance(thing.get("type"), str):
            if isinstance(thing.get("shape"), list) and thing.get("dtype"):
                return [_slot(key, thing, tensors)]
            if (value := setting(thing["type"], thing.get("value"))) is not None:
                noted[key] = value
            return []
        parts = thing.items() if isinstance(thing, dict) else enumerate(thing) if isinstance(thing, list) else ()
        return [slot for inner, part in parts for slot in slots(f"{key}.{inner}".lstrip("."), part, noted)]

    if call.kind == GRADIENTS:
        call.outputs = sorted(slots("", record, {}), key=lambda slot: slot.key)
        return call
    taken = (record.get(field) for field in ("input_args", "input_kwargs", "input"))
    call.inputs = [slot for thing in taken for slot in slots("", thing, settings)]
    call.outputs = slots("", record.get("output"), {})
    call.parameters = slots("", record.get("parameters"), {})
    call.settings = settings or None
    return call


def _slot(key: str, fields: dict[str, Any], tensors: Path) -> Slot:
    high, low, mean, norm = (number(fields.get(name)) for name in ("Max", "Min", "Mean", "Norm"))
    dtype, shape = dtype_named(fields["dtype"]), checked_shape(map(int, fields["shape"]))
    checksum, load = fields.get("md5") or None, tensor_in(tensors, fields.get("data_name"))
    return Slot(key, dtype, shape, high, low, mean, norm, checksum, load)


def _with_silent_operators(calls: dict[str, Call], parents: dict[str, Any]) -> dict[str, Call]:
    """construct.json may name operators that have no record. Each goes before the next that has one."""
    before: dict[str, list[Call]] = {}
    waiting: list[Call] = []
    for name in parents:
        if name not in calls and (call := call_named(name)).kind == OPERATOR:
            waiting.append(call)
        elif waiting and name in calls and calls[name].kind == OPERATOR:
            before[name], waiting = waiting, []
    return {call.name: call for name, known in calls.items() for call in (*before.get(name, ()), known)}


def _nested(calls: dict[str, Call], parents: dict[str, Any]) -> Call:
    """Siblings come in the order in which they ended, which is that of the records."""
    root = Call(ROOT, MODULE, ROOT, "")

    def named_parent(name: str) -> str | None:
        parent = parents.get(name)
        return parent[0] if isinstance(parent, list) else parent  # Megatron's runs add the micro step.

    def parent_of(call: Call) -> Call:
        name = named_parent(call.name)
        if name is None and call.backward:
            name = in_other_pass(named_parent(in_other_pass(call.name)) or "")
            return calls.get(name, root)
        if name is not None and name not in calls:  # A dump that is limited to some records still names their parents.
            calls[name] = call_named(name)
        return root if name is None else calls[name]

    above: dict[Call, Call] = {}
    recorded = set(calls)
    for call in list(calls.values()):
        if call.forward and not call.stack:
            call.stack = call.forward.stack
        while call not in above:
            parent = above[call] = parent_of(call)
            parent.children.append(call)
            if call.module is None and parent is not root:
                call.module = parent.module
            if parent is root or parent.name in recorded:
                break
            call = parent
    for call in above:
        for _ in range(DEEPEST):
            if (call := above[call]) is root:
                break
        else:
            raise ValueError(f"its calls are nested in a circle, or over {DEEPEST} deep")
    return root
