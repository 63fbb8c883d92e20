"""A value's type and a node's attributes as text."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from layerglass.base.printing import shortened
from layerglass.graph.core import Node, Value

_MOST_ITEMS = 8
_LONGEST_SETTING = 2000


def type_of(value: Value) -> str:
    """As in "float32[1, 3, 224, 224]"; empty where nothing is known."""
    shape = "" if value.shape is None else f"[{', '.join(map(size_of, value.shape))}]"
    return f"{value.dtype or ''}{shape}"


def spelled(setting: Any) -> str:
    if isinstance(setting, Value):
        return type_of(setting)
    if isinstance(setting, float):
        return f"{setting:.4g}"
    if isinstance(setting, Mapping):
        setting = [f"{key}={spelled(inner)}" for key, inner in itertools.islice(setting.items(), _MOST_ITEMS + 1)]
    if isinstance(setting, list | tuple):
        return f"[{', '.join([*map(spelled, setting[:_MOST_ITEMS]), *['…'] * (len(setting) > _MOST_ITEMS)])}]"
    if isinstance(setting, bytes) or "\0" in str(setting):
        return "(binary)"
    return shortened(str(setting), 60)


def settings_of(node: Node) -> dict[str, str]:
    """For looking up: with all digits, and with lists in full."""

    def in_full(setting: Any) -> str:
        if isinstance(setting, list | tuple):
            return f"[{', '.join(map(in_full, setting[:_LONGEST_SETTING]))}]"
        if isinstance(setting, float):
            return f"{setting:.7g}"
        return setting if isinstance(setting, str) and "\0" not in setting else spelled(setting)

    return {key: shortened(in_full(setting), _LONGEST_SETTING) for key, setting in node.attributes.items()}


def size_of(size: int | str | None) -> str:
    return "?" if size is None else str(size)
