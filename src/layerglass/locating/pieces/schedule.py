"""Decides which families become one step, and puts the steps in an order in which they can run."""

from __future__ import annotations

import contextlib
import heapq
from collections.abc import Sequence

import numpy as np

from layerglass.base.arrays import is_numeric
from layerglass.graph import ABSENT
from layerglass.locating.pieces.families import Families, Family
from layerglass.runtimes.cutting import Cutting
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import Kind, StepError

Pieces = tuple[int, ...]
"""One value of each step of a family."""


def operands(flow: Dataflow, family: Family) -> list[Pieces]:
    return list(zip(*(flow.steps[step].inputs for step in family), strict=True))


def results(flow: Dataflow, family: Family) -> list[Pieces]:
    return list(zip(*(flow.steps[step].outputs for step in family), strict=True))


def cutting_of(flow: Dataflow, pieces: Pieces) -> Cutting | None:
    """None if these values cannot be one tensor."""
    if ABSENT in pieces or len(set(pieces)) < len(pieces) or len({piece in flow.trace.grids for piece in pieces}) > 1:
        return None
    dtypes = {flow.values[piece].dtype for piece in pieces}
    return Cutting.of([flow.shapes[piece] for piece in pieces]) if len(dtypes) == 1 and None not in dtypes else None


class Schedule:
    def __init__(self, flow: Dataflow, other: Dataflow, families: Families) -> None:
        self._flow, self._families = flow, families
        self._sizes = {size for value, size in enumerate(other.sizes) if other.signal[value] and other.real[value]}
        self._equal: dict[Pieces, bool] = {}
        self._slices: set[Pieces] = set()
        self._feeding: set[Family] = set()
        self._group_of: list[Family] = [(step,) for step in range(len(flow.steps))]
        for family in (*sorted(families.seeds), *families.others):
            self._add(family)
        for family in sorted({group for group in self._group_of if group[1:]}):
            self._add_feeding(family)
        self.groups = self._ordered()
        """Each is one step of the joined trace."""

    def are_equal(self, pieces: Pieces) -> bool:
        """They are one value, or static ones that each piece makes anew, such as a weight's transpose."""
        flow = self._flow
        if len(set(pieces)) == 1:
            return True
        if pieces not in self._equal:
            self._equal[pieces] = False
            if ABSENT not in pieces and not any(flow.signal[piece] for piece in pieces):
                forms = {(flow.shapes[piece], flow.values[piece].dtype) for piece in pieces}
                with contextlib.suppress(StepError):
                    self._equal[pieces] = len(forms) == 1 and _hold_the_same(flow, pieces)
        return self._equal[pieces]

    def are_shards(self, pieces: Pieces) -> bool:
        """Slices of a weight, which become one stored tensor."""
        flow = self._flow
        is_plain = all(piece != ABSENT and flow.is_weight(piece) and flow.real[piece] for piece in pieces)
        if self._families.unit == "call" or not is_plain or flow.trace.quantization or self.are_equal(pieces):
            return False
        return cutting_of(flow, pieces) is not None

    def _add(self, family: Family) -> bool:
        flow = self._flow
        nodes = [flow.steps[step] for step in family]
        forms = {(node.op, len(node.inputs), len(node.outputs)) for node in nodes}
        kinds = {flow.trace.kinds[step] for step in family}
        if len(forms) > 1 or kinds not in ({Kind.ARITHMETIC}, {Kind.MOVE}) or not nodes[0].inputs:
            return False
        if len(set(family)) < len(family) or any(self._group_of[step][1:] for step in family):
            return False
        made = [pieces for pieces in results(flow, family) if set(pieces) != {ABSENT}]
        if not made or not all(cutting_of(flow, pieces) for pieces in made):
            return False
        if not flow.signal[made[0][0]] and (self.are_equal(made[0]) or self.are_shards(made[0])):
            return False
        for step in family:
            self._group_of[step] = family
        return True

    def _add_feeding(self, family: Family) -> None:
        """The steps that make a family's inputs are families too: its tables, and what comes before any weight."""
        flow, stack = self._flow, [family]
        while stack:
            for pieces in operands(flow, stack.pop()):
                makers = tuple(ABSENT if piece == ABSENT else flow.producer[piece] for piece in pieces)
                is_new = ABSENT not in makers and not any(
                    flow.signal[piece] and maker in self._families.piece_of
                    for piece, maker in zip(pieces, makers, strict=True)
                )
                if is_new and len(set(map(flow.whole, pieces))) > 1 and self._add(makers):
                    self._feeding.add(makers)
                    stack.append(makers)

    def _ordered(self) -> list[Family]:
        """A family that waits for itself, as the steps of a cache do, stays in pieces."""
        flow, group_of = self._flow, self._group_of
        readers: list[list[int]] = [[] for _ in flow.steps]
        waiting = [0] * len(flow.steps)
        for step, node in enumerate(flow.steps):
            for maker in {flow.producer[read] for read in node.inputs if read != ABSENT} - {ABSENT}:
                readers[maker].append(step)
                waiting[step] += 1
        ready = [(min(group), group) for group in set(group_of) if not any(waiting[step] for step in group)]
        heapq.heapify(ready)
        order: list[Family] = []
        done, first = [False] * len(flow.steps), 0

        def dissolve(family: Family) -> None:
            for step in family:
                group_of[step] = (step,)
                if not waiting[step]:
                    heapq.heappush(ready, (step, (step,)))

        while first < len(done):
            if done[first]:
                first += 1
            elif not ready or first < (flow.trace.backward_from or 0) <= ready[0][0]:
                dissolve(group_of[first])
            elif (group := heapq.heappop(ready)[1])[1:] and not self._joins(group):
                dissolve(group)
            else:
                order.append(group)
                for step in group:
                    done[step] = True
                    for reader in readers[step]:
                        waiting[reader] -= 1
                        if not waiting[reader] and not any(waiting[twin] for twin in group_of[reader]):
                            heapq.heappush(ready, (min(group_of[reader]), group_of[reader]))
        return order

    def _joins(self, family: Family) -> bool:
        """Copies and terms of a sum stay apart, since each has the size of the other model's tensor."""
        flow = self._flow
        made = results(flow, family)
        is_fed = any(pieces in self._slices for pieces in operands(flow, family))
        if family in self._families.seeds:
            # Slices of an input times slices of a weight are terms of a sum.
            if is_fed and self._families.unit != "call" and flow.is_layer(family[0]):
                return True
        elif not flow.signal[made[0][0]]:
            return True
        elif not is_fed and family not in self._feeding:
            sizes = [flow.sizes[piece] for piece in made[0]]
            if sum(sizes) not in self._sizes or (self._sizes.issuperset(sizes) and not self._cuts(family, sum(sizes))):
                return False
        self._slices.update(made)
        return True

    def _cuts(self, family: Family, size: int) -> bool:
        """Its steps share out one tensor, as a scatter does."""
        flow = self._flow
        reads = {read for read in flow.reads[family[0]] if flow.signal[read]}
        if flow.works[family[0]]:  # A reduce-scatter gives each rank its part of what all of them send.
            return all(reads <= set(flow.reads[step]) for step in family) and {flow.sizes[r] for r in reads} == {size}
        return any(flow.sizes[flow.source[read]] == size for read in reads)


def _hold_the_same(flow: Dataflow, pieces: Sequence[int]) -> bool:
    first = flow.tensor(pieces[0])
    if not is_numeric(first):
        return False
    for tensor in map(flow.tensor, pieces[1:]):
        # Views of one weight need not be read.
        if tensor.__array_interface__ != first.__array_interface__ and not np.array_equal(tensor, first):
            return False
    return True
