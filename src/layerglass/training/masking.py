"""Turns a config or a command into JSON values with the secrets masked."""

from __future__ import annotations

import dataclasses
import enum
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from layerglass.training.secret_names import Secrecy, in_list, is_secret, secrecy_of
from layerglass.training.secret_texts import MASK, has_scheme, masked_text

_Path = tuple[str, ...]
_DEEPEST = 16
_LONGEST_ARRAY = 256
_NAME = re.compile(r"[\w.+/@-]+:?")
_LABEL = re.compile(r"(.*?)(?:name|key|header)", re.IGNORECASE)
_USER_OPTIONS = ("-u", "--user", "--proxy-user")


def plain(thing: Any) -> Any:
    """Mappings, dataclasses, namespaces, arrays and paths as JSON values. Anything else is named."""
    return _plain(thing, (), 0)


def plain_facts(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Like `plain`, but a config of the user's own class gives its public attributes."""
    found = plain(facts)
    if not isinstance(found.get("config", {}), dict):
        found["config"] = plain({k: v for k, v in vars(facts["config"]).items() if not k.startswith("_")})
    return found


def masked_command(arguments: Sequence[str]) -> list[str]:
    return _items(list(arguments), (), 0)


def _plain(thing: Any, path: _Path, depth: int) -> Any:
    if isinstance(thing, enum.Enum):
        return _plain(thing.value, path, depth + 1)
    is_count = isinstance(thing, int | float) and "".join(path).lower().endswith(("token", "tokens"))
    if path and not is_count and is_secret(thing, secrecy_of(*path)):
        return MASK
    for kind in (bool, int, float):
        if isinstance(thing, kind):
            return kind(thing)
    if thing is None:
        return None
    if isinstance(thing, str | os.PathLike):
        return _text(os.fsdecode(thing), path, depth)
    if depth > _DEEPEST:
        return "..."
    if (fields := _fields(thing)) is not None:
        return _mapping({str(name): item for name, item in fields.items()}, path, depth + 1)
    if isinstance(thing, set | frozenset):
        return [_plain(item, path, depth + 1) for item in sorted(thing, key=str)]
    if isinstance(thing, Sequence) and not isinstance(thing, bytes | bytearray | range):
        return _items(list(thing), path, depth + 1)
    if hasattr(thing, "tolist") and hasattr(thing, "shape") and not isinstance(thing, type):
        is_small = all(size <= _LONGEST_ARRAY for size in thing.shape) and len(thing.shape) < 2
        return _plain(thing.tolist(), path, depth + 1) if is_small else f"array {list(thing.shape)}"
    if hasattr(thing, "__qualname__"):
        return str(thing.__qualname__)
    # An address would make every run differ from every other.
    return masked_text(re.sub(r" at 0x[0-9a-fA-F]+", "", str(thing)))


def _text(text: str, path: _Path, depth: int) -> str:
    if any("header" in name.lower() for name in path[-2:]) and has_scheme(text):
        return MASK
    if text.startswith(("{", "[")) and depth <= _DEEPEST:
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError):
            return masked_text(text)
        masked = json.dumps(_plain(parsed, path, depth + 1), ensure_ascii=False)
        return masked if masked.count(MASK) > text.count(MASK) else text
    return masked_text(text)


def _mapping(fields: dict[str, Any], path: _Path, depth: int) -> dict[str, Any]:
    """In {"name": "API_KEY", "value": ...} and its like, one field names the other."""
    lowered = {name.lower(): name for name in fields}
    paths = {name: (*path, name) for name in fields}
    for name, item in fields.items():
        label = _LABEL.fullmatch(name) if isinstance(item, str) else None
        value = lowered.get(f"{label[1].lower()}value", lowered.get("value", lowered.get("val"))) if label else None
        if value is not None and secrecy_of(*path, item) > secrecy_of(*paths[value]):
            paths[value] = (*path, item)
        if value is not None and secrecy_of(name) < Secrecy.USUAL:
            paths[name] = ()
    return {masked_text(name): _plain(item, paths[name], depth) for name, item in fields.items()}


def _items(items: list[Any], path: _Path, depth: int) -> list[Any]:
    """An item may name the next one, as in a command, a pair, or a list of overrides."""
    masked: list[Any] = []
    before, secrecy = "", Secrecy.NONE
    for item in items:
        word = item.decode(errors="replace") if isinstance(item, bytes) else item if isinstance(item, str) else ""
        is_option = word.startswith("--")
        if not is_option and is_secret(item, secrecy):
            masked.append(MASK)
            if not (before.startswith("--") and before.endswith(("keys", "tokens"))):  # Those take several values.
                before, secrecy = "", Secrecy.NONE
            continue
        name, assigns, value = word.partition("=")
        if before in _USER_OPTIONS and word:
            masked.append(masked_text(f"{before} {word}").removeprefix(f"{before} "))
        elif assigns and value and _NAME.fullmatch(name) and isinstance(item, str):
            shown = _plain(value, (*path, name), depth)
            masked.append(_plain(f"{name}={shown}", path, depth) if shown == value else f"{masked_text(name)}={shown}")
        else:
            masked.append(_plain(item, path, depth))
        before = word if _NAME.fullmatch(word) else ""
        secrecy = secrecy_of(*path, before) if any(map(str.isalpha, before)) else Secrecy.NONE
        if not before.startswith("-"):
            secrecy = in_list(secrecy)
    return masked


def _fields(thing: Any) -> Mapping[Any, Any] | None:
    if isinstance(thing, Mapping):
        return thing
    if isinstance(thing, type):
        return None
    if dataclasses.is_dataclass(thing):
        return {field.name: getattr(thing, field.name, None) for field in dataclasses.fields(thing)}
    if type(thing).__name__ in ("Namespace", "SimpleNamespace"):
        return vars(thing)
    for name in ("_asdict", "to_dict", "model_dump"):
        if callable(getattr(thing, name, None)) and isinstance(found := getattr(thing, name)(), Mapping):
            return found
    return None
