"""Decides which groups are drawn open, which closed, and which need no frame."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field

from layerglass.drawing.constants import Constants
from layerglass.drawing.operators import Family, family_of, is_minor, is_quantized
from layerglass.graph import Graph
from layerglass.graph.groups import Group, Member, groups_in, nodes_of

SMALL = 40
"""A picture with no more calls than this shows them all."""
_MOST_BOXES = 200
_MOST_FOLLOWED = 8
_LARGEST_LAYER = 16
_LARGEST_STACK = 4


@dataclass(slots=True)
class Outline:
    root: Group
    closed: set[Group] = field(default_factory=set)
    frameless: set[Group] = field(default_factory=set)


def to_depth(root: Group, depth: int | None) -> Outline:
    """Groups that are `depth` frames deep are closed."""
    outline = Outline(without_wrappers(root))
    if depth is not None:
        level = [outline.root]
        for _ in range(depth):
            if not (level := _inner(level)):
                break
        outline.closed.update(level)
    return outline


def to_fit(root: Group, graph: Graph, constants: Constants, depth: int | None, culprits: Collection[int]) -> Outline:
    """For a picture: without a `depth`, open as much as a person can take in, and always the way to the culprits."""
    outline = to_depth(root, depth)
    groups = list(groups_in(outline.root))
    stacks = {group for group in groups if is_stack(group, graph, constants)}
    inside = nodes_of([outline.root])
    if depth is None and len(inside) > SMALL:
        followed = set(sorted(set(culprits).intersection(inside))[:_MOST_FOLLOWED])
        if followed:
            opened = {group for group in groups if not followed.isdisjoint(nodes_of([group]))}
        else:
            opened = _levels_that_fit(outline.root, unneeded := _unneeded(groups, graph))
            if sum(len(group.members) for group in (outline.root, *opened)) > SMALL:
                layers = {group for group in groups if group not in stacks and is_one_layer(group, graph, constants)}
                opened = _levels_that_fit(outline.root, layers | unneeded)
        outline.closed = set(groups) - opened
    outline.frameless = stacks - outline.closed
    return outline


def _inner(groups: list[Group]) -> list[Group]:
    return [member for group in groups for member in group.members if isinstance(member, Group)]


def _unneeded(groups: list[Group], graph: Graph) -> set[Group]:
    """Those that lead to no output, as the code that saves and restores a TensorFlow model does."""
    needed = graph.needed_for(graph.outputs.values())
    return {
        group
        for group in (groups if needed else ())
        if all(needed.isdisjoint(graph.nodes[index].outputs) for index in nodes_of([group]))
    }


def _levels_that_fit(root: Group, closed: set[Group]) -> set[Group]:
    opened: set[Group] = set()
    level, boxes = [root], len(root.members)
    while level := [group for group in _inner(level) if group not in closed]:
        boxes += sum(len(group.members) - 1 for group in level)
        if boxes > _MOST_BOXES:
            break
        opened.update(level)
    return opened


def without_wrappers(root: Group) -> Group:
    """A frame around one thing says no more than a longer name does."""

    def unwrapped(member: Member) -> Member:
        if not isinstance(member, Group):
            return member
        member.members = [unwrapped(inner) for inner in member.members]
        if len(member.members) != 1:
            return member
        [only] = member.members
        if member.copies and isinstance(only, Group) and not only.copies:
            member.members = only.members
        return member if member.copies else only

    top = unwrapped(root)
    return top if isinstance(top, Group) and not top.copies else root


def _data_reads(index: int, graph: Graph, constants: Constants) -> set[int]:
    return {value for value in graph.reads(graph.nodes[index]) if value not in constants.fixed}


def _flat_nodes(group: Group, most: int) -> list[int]:
    nodes = [member for member in group.members if isinstance(member, int)]
    return nodes if not group.copies and len(nodes) == len(group.members) <= most else []


def is_stack(group: Group, graph: Graph, constants: Constants) -> bool:
    """One operator and those that finish its work, as MatMul and Add are: they are drawn as one box already."""
    nodes = _flat_nodes(group, _LARGEST_STACK)
    if not nodes or sum(not is_minor(graph.nodes[index].op) for index in nodes) > 1:
        return False
    links = ((_data_reads(after, graph, constants), before) for before, after in itertools.pairwise(nodes))
    return all(len(reads) == 1 and reads <= set(graph.nodes[before].outputs) for reads, before in links)


def is_one_layer(group: Group, graph: Graph, constants: Constants) -> bool:
    """A layer that an exporter has spelled out in arithmetic, as LayerNorm, GELU and a quantized Linear often are."""
    nodes = _flat_nodes(group, _LARGEST_LAYER)
    made = {value for index in nodes for value in graph.nodes[index].outputs}
    inputs = {value for index in nodes for value in _data_reads(index, graph, constants)} - made
    ops = [graph.nodes[index].op for index in nodes]
    weighted = sum(family_of(op) in (Family.WEIGHTED, Family.LOOKUP) for op in ops)
    if weighted == 1 and any(map(is_quantized, ops)):  # A tensor comes with its scale and its zero point.
        return len(nodes) > 2 and len({constants.producers[value] for value in inputs}) == 1
    return len(nodes) > 2 and len(inputs) == 1 and not weighted
