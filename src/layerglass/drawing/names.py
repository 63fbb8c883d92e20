"""Names for parts, and what makes any text safe to show."""

from __future__ import annotations

import re

from layerglass.graph import Node
from layerglass.graph.groups import Group

_LONGEST_PATH = 36
_MADE_UP = re.compile(r"node_.*|[%n]?\d+")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Spell out what would steer a terminal, break a line, reverse the text around it, or be illegal in XML."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def end_of(path: str) -> str:
    """The last steps of a long path."""
    for separator in "/." if len(path) > _LONGEST_PATH else ():
        if len(end := path[-_LONGEST_PATH:].partition(separator)[2]) > _LONGEST_PATH // 3:
            return f"…{end}"
    return path


def node_name(node: Node, around: tuple[str, ...]) -> str:
    """What is left to say of a node inside the frame of the scope `around`."""
    scope = ".".join(node.scope[len(around) :])
    if scope.isdigit() and around:
        scope = f"{around[-1]}.{scope}"
    path, _, leaf = node.name.rpartition("/") if node.scope or node.name.startswith("/") else ("", "", node.name)
    if _is_made_up(leaf or node.name, node.op):
        rest = scope if node.scope else path.strip("/")
        return "" if re.sub(r"_\d+$", "", rest) == node.op else rest
    if not path or not leaf or not any(step in path for step in node.scope):
        return node.name
    return f"{scope}/{leaf}" if scope and leaf != node.scope[-1] else leaf


def _is_made_up(name: str, op: str) -> bool:
    return not name or bool(_MADE_UP.fullmatch(name)) or re.sub(r"_\d+$", "", name).lower() in op.lower().split(".")


def group_name(group: Group, around: tuple[str, ...]) -> str:
    """The path below the scope `around`. A run is named by its ends, with a dash between them."""
    if group.scope == around:
        return "block"
    # A number alone says little, so it keeps the name of its list.
    start = len(around) - (bool(around) and group.scope[len(around)].isdigit())
    first, last = (".".join(end.scope[start:]) for end in (group, [group, *group.copies][-1]))
    if first == last:
        return first
    stem = first.rstrip("0123456789")
    return f"{first}–{last.removeprefix(stem)}" if last.removeprefix(stem).isdigit() else f"{first} – {last}"
