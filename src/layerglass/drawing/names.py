"""Short names for parts."""

from __future__ import annotations

import re

from layerglass.graph import Node
from layerglass.graph.groups import Group

_LONGEST_PATH = 36
_MADE_UP = re.compile(r"node_.*|[%n]?\d+|\w+_output_\d+_\w+|\w+_(quant(_\w+_mul)?|(Q|Deq)uantizeLinear)")
"""An exporter's counter, or what ONNX Runtime's quantizer makes of the name of a tensor or a node."""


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
    if node.name.startswith(f"{node.op}."):  # As msprobe names a call.
        return node.name.removeprefix(f"{node.op}.")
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
