"""Shapes, constants and attributes in words: in full for text, and cut down to what matters for a picture."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

from layerglass.base.printing import counted, shortened
from layerglass.graph import Node, Value
from layerglass.graph.formatting import size_of, spelled
from layerglass.graph.literals import literal_in

_NEUTRAL_AT_ONE = re.compile(r"stride|dilation|group|^alpha$|^beta$|multiplier|^rates$")
_MEANINGFUL_AT_ZERO = re.compile(r"axis|axes|dim$|dims$|index|perm")
_SAID_BY_WEIGHTS = re.compile(
    r"kernel|^num_output$|channels$|^units$|^trans(pose)?_?[ab]$|features$|^bias", re.IGNORECASE
)
_BOOKKEEPING = re.compile(r"^[A-Z][a-z]*$|^T[A-Z]|cudnn|momentum|_mult$|^to$|^keep_?dims$|name$|^engine$|dtype")
_DEFAULT_WORDS = ("", "NOTSET", "NONE", "None", "none")
_FIRST = re.compile(r"pool|kernel|ksize|stride|group|activation")


def shape_of(value: Value) -> str:
    """The sizes, joined by multiplication signs."""
    return "" if value.shape is None else "×".join(shortened(size_of(size), 16) for size in value.shape) or "scalar"


def literal_of(value: Value) -> str:
    literal = literal_in(value)
    return "" if literal is None else spelled(literal)


def amount(count: int, noun: str) -> str:
    """As in "1 operator" and "25.6 M parameters"."""
    for power, suffix in ((9, "B"), (6, "M"), (3, "k")):
        if count >= max(10**power, 10_000):
            return f"{count / 10**power:,.1f} {suffix} {noun}s"
    return counted(count, noun)


def all_attributes(node: Node) -> list[str]:
    """Those that start with an underscore are a framework's notes to itself."""
    return [f"{key}={spelled(setting)}" for key, setting in node.attributes.items() if not key.startswith("_")]


def main_attributes(node: Node, has_weights: bool) -> list[str]:
    """Those that a designer would mention: not at their usual value, and not plain from the weights' shape."""
    found = []
    for key, setting in sorted(node.attributes.items(), key=lambda item: not _FIRST.search(item[0])):
        items = list(setting) if isinstance(setting, list | tuple) else [setting]
        if not items or not all(isinstance(item, int | float) or _is_word(item) for item in items):
            continue
        if key.startswith("_") or _BOOKKEEPING.search(key) or (has_weights and _SAID_BY_WEIGHTS.search(key)):
            continue
        same = len(set(items)) == 1
        neutral = 1 if _NEUTRAL_AT_ONE.search(key) else None if _MEANINGFUL_AT_ZERO.search(key) else 0
        if not same or (items[0] != neutral and items[0] not in _DEFAULT_WORDS):
            found.append(f"{key} {spelled(items[0] if same else items)}")
    return found


def weight_shapes(values: Sequence[Value]) -> list[str]:
    runs = [(shape, len(list(run))) for shape, run in itertools.groupby(filter(None, map(shape_of, values)))]
    return [shape if count == 1 else f"{shape} ({count})" for shape, count in runs]


def _is_word(setting: Any) -> bool:
    return isinstance(setting, str) and len(setting) <= 24 and setting.isprintable()
