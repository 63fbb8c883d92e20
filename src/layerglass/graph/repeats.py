"""Finds blocks that follow one another and are equal in structure, whether or not scopes mark them out."""

from __future__ import annotations

import itertools
import operator
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from layerglass.graph.core import Graph
from layerglass.graph.equality import Equality, Form
from layerglass.graph.groups import Group, Member, nodes_of

_MOST_PERIODS = 128
_LEAST_SAVED = 3
"""Nodes. Below this, a count takes more reading than the nodes themselves."""
_LEAST_PARALLEL = 4
"""Blocks that do not feed each other. Query, key and value are equal, but each has its own role."""
_DIGITS = re.compile(r"\d+")


class Repeats(NamedTuple):
    runs: list[list[list[int]]]
    """For each run, outer ones first: each block's nodes. Nodes at the same position are counterparts."""
    differing: set[int]
    """The nodes that set a block apart from its otherwise equal siblings."""


class _Run(NamedTuple):
    """Equal blocks of `period` members each."""

    start: int
    period: int
    blocks: int
    form: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.blocks


def fold_repeats(
    graph: Graph, root: Group, fixed: Mapping[int, int], traits: Mapping[int, Hashable] | None = None
) -> Repeats:
    """Move each repeated block under `root` into the `copies` of the first of its run.

    `fixed` has each value that is no data, with the stored constant behind it or ABSENT. Nodes whose `traits` differ
    are never equal.
    """
    equality = Equality(graph, fixed, traits or {})
    found = Repeats([], set())
    pending = [root]
    while pending:
        group = pending.pop()
        if len(group.members) > 1:
            search = max(_searches(group.members, equality), key=lambda search: search.saved)
            found.runs.extend(map(search.nodes_of_blocks, search.runs))
            found.differing.update(search.differing_nodes())
            if search.runs:
                group.members = search.folded(group.scope)
        pending += [member for member in group.members if isinstance(member, Group)]
    return found


def _searches(members: list[Member], equality: Equality) -> Iterator[_Search]:
    """Most files list each block's nodes together and in the same order. For the others, the wiring gives an order."""
    yield (search := _Search(members, equality))
    if len(members) >= 2 * _LEAST_PARALLEL and 2 * search.saved < search.sizes[-1]:
        yield _Search([members[position] for position in _depth_first(search.needs())], equality)


def _depth_first(needs: list[list[int]]) -> list[int]:
    needed = {position for before in needs for position in before}
    order: dict[int, None] = {}
    path = [(-1, iter([position for position in range(len(needs)) if position not in needed]))]
    while path:
        position, onward = path[-1]
        other = next(onward, None)
        if other is None:
            order[position] = None
            path.pop()
        elif other not in order:
            path.append((other, iter(needs[other])))
    return list(order)[:-1]


class _Search:
    """The runs among one group's members, taken in one order."""

    def __init__(self, members: list[Member], equality: Equality) -> None:
        self._members = members
        self._equality = equality
        self._nodes = [nodes_of([member]) for member in members]
        self._forms = [equality.form(nodes) for nodes in self._nodes]
        self._outliers: set[int] = set()
        self.sizes = [0, *itertools.accumulate(map(len, self._nodes))]
        self.runs: list[_Run] = []
        self.saved = 0

        stretches = sorted(_periodic([form.number for form in self._forms]), key=self._most_saved_first)
        taken = bytearray(len(members))
        for start, end, period in stretches:
            if self.sizes[end] - self.sizes[start + period] < _LEAST_SAVED:
                break
            for free in re.compile(rb"\0{%d,}" % (2 * period)).finditer(bytes(taken[start:end])):
                for run in self._runs_in(start + free.start(), start + free.end(), period):
                    taken[run.start : run.end] = b"\1" * (run.end - run.start)
                    self.runs.append(run)
                    self.saved += self.sizes[run.end] - self.sizes[run.start + period]
        self.runs.sort()

    def needs(self) -> list[list[int]]:
        """For each member, the members that it reads from."""
        makers = {value: position for position, form in enumerate(self._forms) for value in form.made}
        return [[makers[value] for value in form.inputs if value in makers] for form in self._forms]

    def nodes_of_blocks(self, run: _Run) -> list[list[int]]:
        return [self._block(start, start + run.period) for start in range(run.start, run.end, run.period)]

    def folded(self, scope: tuple[str, ...]) -> list[Member]:
        members: list[Member] = []
        done = 0
        for run in self.runs:
            blocks = [self._members[start : start + run.period] for start in range(run.start, run.end, run.period)]
            whole = [block[0] for block in blocks if run.period == 1 and isinstance(block[0], Group)]
            first, *copies = whole if len(whole) == len(blocks) else [Group(scope, block) for block in blocks]
            first.copies = copies
            members += [*self._members[done : run.start], first]
            done = run.end
        return members + self._members[done:]

    def differing_nodes(self) -> set[int]:
        differing = set(self._outliers)
        for before, after in itertools.pairwise(self.runs):
            if before.form == after.form and 0 < after.start - before.end <= 2 * before.period:
                model = self._block(before.start, before.start + before.period)
                differing |= self._equality.differences(self._block(before.end, after.start), model)
        families: dict[str, list[int]] = {}
        for position, member in enumerate(self._members if self.runs else ()):
            families.setdefault(_family(member), []).append(position)
        families.pop("", None)
        for siblings in families.values():
            [(usual, count)] = Counter(self._forms[position].number for position in siblings).most_common(1)
            if 2 * count > len(siblings):
                model = next(self._nodes[position] for position in siblings if self._forms[position].number == usual)
                for position in (position for position in siblings if self._forms[position].number != usual):
                    differences = self._equality.differences(self._nodes[position], model)
                    # The first block of a stage often adapts the sizes, which takes several changes and is no news.
                    if position != siblings[0] or (len(differences) == 1 and len(self._nodes[position]) == len(model)):
                        differing |= differences
        return differing

    def _most_saved_first(self, stretch: tuple[int, int, int]) -> tuple[int, int]:
        start, end, period = stretch
        return self.sizes[start + period] - self.sizes[end], period

    def _block(self, start: int, end: int) -> list[int]:
        return [index for nodes in self._nodes[start:end] for index in nodes]

    def _best_start(self, start: int, end: int, period: int) -> int:
        """A stretch may begin mid-block. A block starts where the fewest values pass, as outside a residual branch."""
        starts = range(start, min(start + period, end - 2 * period + 1))
        window = self._forms[start : min(end, start + 3 * period)]
        makers = {value: position for position, form in enumerate(window) for value in form.made}
        last_reads = {
            value: position
            for position, form in enumerate(window)
            for value in form.inputs
            if value in makers and position - makers[value] <= period
        }
        steps = [0] * (len(window) + 1)
        for value, position in last_reads.items():
            steps[makers[value] + 1] += 1
            steps[position + 1] -= 1
        widths = dict(zip(starts, list(itertools.accumulate(steps))[period:], strict=False))
        narrowest = min(widths.values())
        known = {self._numbers(run.start, period) for run in self.runs[:_MOST_PERIODS] if run.period == period}
        return max(
            (first for first in starts if widths[first] == narrowest),
            key=lambda first: (bool(known) and self._numbers(first, period) in known, (end - first) // period, first),
        )

    def _numbers(self, start: int, period: int) -> tuple[int, ...]:
        return tuple(form.number for form in self._forms[start : start + period])

    def _runs_in(self, start: int, end: int, period: int) -> Iterator[_Run]:
        """The members repeat here. Check the wiring between them, and the small constants."""
        starts = range(self._best_start(start, end, period), end - period + 1, period)
        blocks = {first: self._block(first, first + period) for first in starts}
        forms = {first: self._forms[first] if period == 1 else self._equality.form(blocks[first]) for first in starts}
        for number, alike in itertools.groupby(starts, key=lambda first: forms[first].number):
            firsts = list(alike)
            outliers = self._equality.outliers([blocks[first] for first in firsts])
            for usual, equal in itertools.groupby(firsts, key=lambda first: outliers.isdisjoint(blocks[first])):
                together = list(equal)
                run = _Run(together[0], period, len(together), number)
                if usual and self._worth_folding(run, [forms[first] for first in together]):
                    self._outliers |= outliers
                    yield run

    def _worth_folding(self, run: _Run, forms: Sequence[Form]) -> bool:
        if self.sizes[run.end] - self.sizes[run.start + run.period] < _LEAST_SAVED:
            return False
        fed = [not before.made.keys().isdisjoint(after.inputs) for before, after in itertools.pairwise(forms)]
        if any(fed):
            return all(fed)
        # Side by side, equal blocks are one thing only if they are numbered or many.
        families = set(map(_family, self._members[run.start : run.end]))
        if len(families) == 1 and "" not in families:
            return True
        return run.blocks >= _LEAST_PARALLEL and bool(forms[0].inputs)


def _family(member: Member) -> str:
    """What "layer.3" and "layer.10" have in common; empty for a node, or a group with no number."""
    if isinstance(member, Group) and _DIGITS.search(member.scope[-1] if member.scope else ""):
        return _DIGITS.sub("0", member.scope[-1])
    return ""


def _periodic(numbers: list[int]) -> Iterator[tuple[int, int, int]]:
    """The start, end and period of each stretch that holds its period at least twice."""
    # Trying every period takes quadratic time. A true one is the distance between many pairs of nearby equals.
    distances: Counter[int] = Counter()
    places: dict[int, list[int]] = {}
    for position, number in enumerate(numbers):
        earlier = places.setdefault(number, [])
        for place in earlier[-4:]:
            distances[position - place] += 1
        earlier.append(position)
    periods = [period for period, count in distances.most_common() if 4 * count >= period <= len(numbers) // 2]
    for period in periods[:_MOST_PERIODS]:
        agrees = bytes(map(operator.eq, numbers, numbers[period:])) + b"\0"
        end = 0
        while (start := agrees.find(b"\1" * period, end)) >= 0:
            end = agrees.index(0, start)
            yield start, end + period, period
