"""Turns scopes into a tree of groups that can be drawn as boxes inside boxes, with no cycle between them."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from layerglass.graph.core import ABSENT, Graph

_DEEPEST = 64
"""Deeper scopes are cut off, so that whoever walks the tree can recurse."""


@dataclass(slots=True, eq=False)
class Group:
    """One call of a scope. A module that the data leaves and enters again is a group for each visit."""

    scope: tuple[str, ...]
    members: list[Member]
    """Node indices and groups, in an order in which they can run."""
    copies: list[Group] = field(default_factory=list)
    """The equal blocks that follow this one, once `fold_repeats` has taken them out of the tree."""


Member = int | Group


def nodes_of(members: Iterable[Member]) -> list[int]:
    """The nodes at any depth, in order, with those of folded copies."""
    found: list[int] = []
    for member in members:
        if isinstance(member, Group):
            found += nodes_of([*member.members, *member.copies])
        else:
            found.append(member)
    return found


def groups_in(group: Group) -> Iterator[Group]:
    """The groups at any depth below `group`, each before those inside it."""
    for member in group.members:
        if isinstance(member, Group):
            yield member
            yield from groups_in(member)


def group_nodes(graph: Graph, nodes: Sequence[int]) -> Group:
    """The tree around `nodes`, which are indices in rising order."""

    @functools.cache
    def needs() -> dict[int, set[int]]:
        """Only scopes whose nodes are interleaved call for this, and most graphs have none."""
        producers = graph.producers()
        return {index: {producers[value] for value in graph.reads(graph.nodes[index])} - {ABSENT} for index in nodes}

    def build(scope: tuple[str, ...], inside: Sequence[int]) -> Group:
        depth = len(scope)
        if depth == _DEEPEST or all(len(graph.nodes[index].scope) == depth for index in inside):
            return Group(scope, list(inside))
        units: dict[str | int, list[int]] = {}
        for index in inside:
            path = graph.nodes[index].scope
            units.setdefault(path[depth] if len(path) > depth else index, []).append(index)
        members: list[Member] = []
        for visit in _visits(list(units.values()), needs):
            path = graph.nodes[visit[0]].scope
            members.append(build(path[: depth + 1], visit) if len(path) > depth else visit[0])
        return Group(scope, members)

    return build((), nodes)


def _visits(units: list[list[int]], find_needs: Callable[[], dict[int, set[int]]]) -> list[list[int]]:
    """The units in an order in which they can run, after splitting those that wait for each other."""
    if all(unit[-1] < following[0] for unit, following in itertools.pairwise(units)):
        return units
    needs = find_needs()
    unit_of = {index: number for number, unit in enumerate(units) for index in unit}
    before = [sorted({unit_of[need] for index in unit for need in needs[index] if need in unit_of}) for unit in units]
    visits = []
    for component in _components(before):
        if len(component) == 1:
            visits.append(units[component[0]])
        else:
            visits += _split_cycle(sorted(index for number in component for index in units[number]), unit_of, needs)
    return visits


def _components(before: list[list[int]]) -> Iterator[list[int]]:
    """Strongly connected components, each after those that it needs: Gabow's path-based search, with no recursion."""
    place: dict[int, int] = {}  # On `pending`, or ABSENT once finished.
    pending: list[int] = []
    starts: list[int] = []
    path = [(ABSENT, iter(range(len(before))))]
    while path:
        unit, onward = path[-1]
        other = next(onward, None)
        if other is None:
            path.pop()
            if path and starts[-1] == place[unit]:
                component = pending[starts.pop() :]
                del pending[-len(component) :]
                place.update(dict.fromkeys(component, ABSENT))
                yield component
        elif other not in place:
            place[other] = len(pending)
            starts.append(len(pending))
            pending.append(other)
            path.append((other, iter(before[other])))
        elif place[other] != ABSENT:
            while starts[-1] > place[other]:
                starts.pop()


def _split_cycle(nodes: list[int], unit_of: dict[int, int], needs: dict[int, set[int]]) -> list[list[int]]:
    """Enter the unit of the earliest node that is left, and stay in it for as long as it has nodes that can run."""
    needed_by: dict[int, list[int]] = {index: [] for index in nodes}
    waiting = dict.fromkeys(nodes, 0)
    ready: dict[int, list[int]] = {unit_of[index]: [] for index in nodes}
    for index in nodes:
        for need in needs[index] & needed_by.keys():
            needed_by[need].append(index)
            waiting[index] += 1
        if not waiting[index]:
            ready[unit_of[index]].append(index)
    visits = []
    for first in nodes:
        if first not in waiting:
            continue
        visit, runnable = [], ready[unit_of[first]]
        while runnable:
            visit.append(done := heapq.heappop(runnable))
            del waiting[done]
            for index in needed_by[done]:
                waiting[index] -= 1
                if not waiting[index]:
                    heapq.heappush(ready[unit_of[index]], index)
        visits.append(visit)
    return visits
