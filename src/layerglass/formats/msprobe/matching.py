"""Matching nodes by hand, by tb-graph-ascend's rules, and the `.vis.config` files that list such matches."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from layerglass.base.errors import LayerglassError
from layerglass.formats.msprobe import scoring
from layerglass.formats.msprobe.names import DIRECTION, in_other_pass
from layerglass.formats.msprobe.stored import BY_HAND, StoredGraph, StoredNode, StoredSide

CONFIG_SUFFIX = ".vis.config"
NO_PARTNER = ""
"""In a config, the partner of a node that was unmatched by hand."""


class Edit(NamedTuple):
    suspect: str
    golden: str
    is_match: bool
    """False to unmatch the two."""


def matching(graph: StoredGraph, suspect: str, golden: str, children: bool) -> list[Edit]:
    """The pair, the same pair in the other pass, and what lies in both under the same names."""
    if reason := _obstacle(graph, suspect, golden):
        raise LayerglassError(reason)
    pairs: dict[str, str] = {}
    taken: set[str] = set()
    pending = [(suspect, golden)]
    for own, theirs in pending:
        if own in pairs or theirs in taken:
            continue
        if _obstacle(graph, own, theirs) is None or _are_partners(graph, own, theirs):
            pairs[own] = theirs
            taken.add(theirs)
            pending.append((in_other_pass(own), in_other_pass(theirs)))
            pending += _children_named_alike(graph, own, theirs) if children else ()
    return [Edit(own, theirs, True) for own, theirs in pairs.items() if not _are_partners(graph, own, theirs)]


def unmatching(graph: StoredGraph, suspect: str, children: bool) -> list[Edit]:
    nodes = graph.sides[0].node
    if suspect not in nodes or not nodes[suspect].partner:
        raise LayerglassError(f"{suspect} is not matched; another window may have unmatched it")
    found: dict[str, None] = {}
    pending = [suspect]
    for name in pending:
        if name in nodes and name not in found:
            found[name] = None
            pending += [in_other_pass(name), *((nodes[name].subnodes or ()) if children else ())]
    return [Edit(name, partner, False) for name in found if (partner := nodes[name].partner)]


def apply(graph: StoredGraph, edit: Edit, folders: Sequence[Path]) -> bool:
    """False if the nodes are gone or taken, as they can be after another program has changed the file."""
    if edit.is_match == _are_partners(graph, edit.suspect, edit.golden):
        return True
    if edit.is_match and _obstacle(graph, edit.suspect, edit.golden):
        return False
    suspect, golden = copy.copy(graph.sides[0].node[edit.suspect]), copy.copy(graph.sides[1].node.get(edit.golden))
    if edit.is_match and golden:
        scoring.score(graph, suspect, golden, folders)
    else:
        scoring.clear(suspect)
    suspect.matched_node_link = _link(graph.sides[1], edit.golden) if edit.is_match else []
    suspect.unmatched_by_hand = not edit.is_match
    _replace(graph, 0, edit.suspect, suspect)
    if golden and (edit.is_match or golden.partner == edit.suspect):
        golden.matched_node_link = _link(graph.sides[0], edit.suspect) if edit.is_match else []
        _replace(graph, 1, edit.golden, golden)
    return True


def _replace(graph: StoredGraph, side: int, name: str, edited: StoredNode) -> None:
    """A node that has the file's partner again gets the file's figures back, which we may be unable to compute."""
    nodes = graph.sides[side].node
    in_file = graph.changed.setdefault((side, name), nodes[name])
    nodes[name] = graph.changed.pop((side, name)) if edited.partner == in_file.partner else edited


def manual_pairs(graph: StoredGraph) -> dict[str, str]:
    return {name: node.partner for name, node in graph.sides[0].node.items() if node.by_hand and node.partner}


def corrections(graph: StoredGraph) -> dict[str, str]:
    """All that was done by hand, as a config lists it."""
    parted = [name for name, node in graph.sides[0].node.items() if node.unmatched_by_hand and not node.partner]
    return manual_pairs(graph) | dict.fromkeys(parted, NO_PARTNER)


def parse_config(content: bytes | str, name: str) -> dict[str, str]:
    try:
        pairs = json.loads(content.removeprefix("\ufeff") if isinstance(content, str) else content)
    except (ValueError, RecursionError):
        pairs = None
    if not isinstance(pairs, dict) or not all(isinstance(partner, str) for partner in pairs.values()):
        raise LayerglassError(f'{name}: not a list of matches; it should read {{"suspect node": "golden node"}}')
    return pairs


def from_config(graph: StoredGraph, pairs: dict[str, str]) -> list[Edit]:
    """The config's pairs replace msprobe's own, but none that was made by hand."""
    suspect, golden = (side.node for side in graph.sides)

    def is_way_back(own: str, theirs: str) -> bool:
        """tb-graph-ascend lists each pair of a database both ways. Two nodes that swap partners look the same."""
        if own == theirs or pairs.get(theirs) != own or theirs not in suspect or own not in golden:
            return False
        if own not in suspect or theirs not in golden:
            return True
        if _are_partners(graph, theirs, own):
            return True
        return bool(_obstacle(graph, own, theirs)) and not _obstacle(graph, theirs, own)

    wanted = {own: theirs for own, theirs in pairs.items() if not is_way_back(own, theirs)}
    parted: dict[Edit, None] = {}
    for own, theirs in wanted.items():
        if own not in suspect or _are_partners(graph, own, theirs):
            continue
        if theirs != NO_PARTNER and (theirs not in golden or not _are_alike(suspect[own], golden[theirs])):
            continue
        holders = [own, golden[theirs].partner or ""] if theirs else [own]
        in_the_way = {name: suspect[name] for name in holders if name in suspect and suspect[name].partner}
        if not any(node.by_hand for node in in_the_way.values()):
            parted |= {Edit(name, node.partner or "", False): None for name, node in in_the_way.items()}
    return [*parted, *(Edit(own, theirs, True) for own, theirs in wanted.items() if theirs != NO_PARTNER)]


def _obstacle(graph: StoredGraph, suspect: str, golden: str) -> str | None:
    for role, name, side in zip(("suspect", "golden"), (suspect, golden), graph.sides, strict=True):
        if name not in side.node:
            return f"the {role} has no node {name}"
        if side.node[name].partner:
            return f"the {role}'s {name} is matched already; unmatch it first"
    if not _are_alike(graph.sides[0].node[suspect], graph.sides[1].node[golden]):
        return f"{suspect} and {golden} are of different kinds; match a module to a module, an operator to an operator"
    return None


def _are_alike(suspect: StoredNode, golden: StoredNode) -> bool:
    return str(suspect.node_type) == str(golden.node_type)


def _are_partners(graph: StoredGraph, suspect: str, golden: str) -> bool:
    node = graph.sides[0].node.get(suspect)
    return node is not None and node.partner == golden


def _children_named_alike(graph: StoredGraph, suspect: str, golden: str) -> Iterator[tuple[str, str]]:
    own, theirs = (_free_children(side, name) for side, name in zip(graph.sides, (suspect, golden), strict=True))
    for key, names in own.items():
        yield from zip(names, theirs.get(key, ()), strict=False)
    nodes = graph.sides[0].node
    inside = set(graph.sides[1].node[golden].subnodes or ())
    for name in nodes[suspect].subnodes or ():
        if name in nodes and (partner := nodes[name].partner) and partner in inside:
            yield name, partner


def _free_children(side: StoredSide, parent: str) -> dict[tuple[str, str], list[str]]:
    found: dict[tuple[str, str], list[str]] = {}
    for name in side.node[parent].subnodes or ():
        if (node := side.node.get(name)) and not node.partner:
            found.setdefault((str(node.node_type), _short_name(name)), []).append(name)
    return found


def _short_name(name: str) -> str:
    """The last word of a module's path, or an operator without its counter."""
    stem, *_ = DIRECTION.split(name)
    words = stem.split(".")
    if stem == name:
        return "parameters_grad" if "parameters_grad" in words else name.rstrip("0123456789")
    if name.endswith(("forward", "backward")):
        return ".".join(words[:-1])
    return next((word for word in reversed(words[:-1]) if not word.isdigit()), stem)


def _link(side: StoredSide, name: str) -> list[str]:
    path: dict[str, None] = {}
    while name in side.node and name not in path:
        path[name] = None
        name = str(side.node[name].upnode)
    return [BY_HAND, *reversed(path)]
