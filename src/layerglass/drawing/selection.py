"""Chooses the nodes to draw: those of one scope, or those near one node."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Sequence

from layerglass.base.errors import LayerglassError
from layerglass.graph import ABSENT, Graph

_MOST_SUGGESTED_FROM = 5_000


def in_scope(graph: Graph, wanted: str) -> set[int]:
    """`wanted` is a scope's path with dots or slashes, or an end of it that no other scope has."""
    scopes = {scope[:length] for scope in {node.scope for node in graph.nodes} for length in range(1, len(scope) + 1)}
    if not scopes:
        raise LayerglassError(f"it has no scopes, so none named {wanted!r}; choose a node to draw around instead")
    paths = {scope: _dotted(".".join(scope)) for scope in scopes}
    path = _choose("scope", wanted, _dotted(wanted), paths.values())
    chosen = {scope for scope in scopes if f"{paths[scope]}.".startswith(f"{path}.")}
    return {index for index, node in enumerate(graph.nodes) if node.scope in chosen}


def named(graph: Graph, wanted: str) -> list[int]:
    """The nodes with that name or, since many formats name only the values, those that make a value of that name."""
    names: dict[str, list[int]] = {}
    for index, node in enumerate(graph.nodes):
        names.setdefault(node.name, []).append(index)
    for value, producer in zip(graph.values, graph.producers(), strict=True):
        if producer != ABSENT:
            names.setdefault(value.name, [producer])
    names.pop("", None)
    return names[_choose("node", wanted, wanted, names)]


def near(graph: Graph, centres: Sequence[int], hops: int, drawn: set[int]) -> set[int]:
    """The centres, and the `drawn` nodes at most `hops` edges upstream or downstream of them."""
    producers = graph.producers()
    before = {index: {producers[value] for value in graph.reads(graph.nodes[index])} & drawn for index in drawn}
    after: dict[int, set[int]] = {index: set() for index in drawn}
    for index, sources in before.items():
        for source in sources:
            after[source].add(index)
    found: set[int] = set()
    for steps in (before, after):
        reached = frontier = set(centres)
        for _ in range(min(hops, len(drawn))):
            frontier = {other for index in frontier for other in steps[index]} - reached
            reached |= frontier
        found |= reached
    return found


def _dotted(path: str) -> str:
    return re.sub(r"[./]+", ".", path).strip(".")


def _choose(what: str, typed: str, wanted: str, names: Iterable[str]) -> str:
    known = sorted(set(names), key=lambda name: (len(name), name))
    if wanted in known:
        return wanted
    endings = [name for name in known if name.endswith((f".{wanted}", f"/{wanted}"))]
    if len(endings) == 1:
        return endings[0]
    if endings:
        raise LayerglassError(f"{len(endings)} {what}s end in {typed!r}; choose one, such as {endings[0]!r}")
    close = difflib.get_close_matches(wanted, known[:_MOST_SUGGESTED_FROM]) or known[:3]
    advice = f"; try {' or '.join(map(repr, close))}" if close else ""
    raise LayerglassError(f"it has no {what} named {typed!r}{advice}")
