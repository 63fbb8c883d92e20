"""Rewrites a trace so that each family of steps is one step on whole tensors. The replay then needs nothing new.

The joined trace computes exactly what the model did. So a wrong family can cost a match, but passes no fault.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array
from layerglass.graph import ABSENT, Node, Value
from layerglass.graph.operators import Op
from layerglass.locating.pieces import families as find
from layerglass.locating.pieces.families import Families, Family
from layerglass.locating.pieces.schedule import Pieces, Schedule, cutting_of, operands, results
from layerglass.locating.pieces.stores import only_stores
from layerglass.locating.pieces.trace import JoinedKernel, JoinedStore, JoinedTrace, Operand
from layerglass.runtimes.cutting import Cutting
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import Grid, Kind, RealForms


def made_whole(golden: Dataflow, suspect: Dataflow, notes: list[str]) -> tuple[Dataflow, Dataflow]:
    """Each as it is, unless it computes in pieces what the other computes at once."""
    suspect = _joined(suspect, golden)
    # A golden whose values choose its steps has to be traced again, and a joined one cannot be.
    if not any(golden.signal[guard] for guard in golden.trace.guards):
        golden = _joined(golden, suspect)
    for role, flow in (("golden", golden), ("suspect", suspect)):
        if isinstance(trace := flow.trace, JoinedTrace):
            pieces = f"{trace.most_pieces} {'part' if trace.unit == 'shard' else trace.unit}s"
            notes.append(f"The {role} computes some layers in up to {pieces}. Their results were compared as a whole.")
    return golden, suspect


def as_recorded(flow: Dataflow) -> Dataflow:
    return as_recorded(flow.original) if isinstance(flow, Joined) else flow


def _joined(flow: Dataflow, other: Dataflow) -> Dataflow:
    for finder in (find.of_ranks, find.of_calls, find.of_shards):
        if families := finder(flow, other):
            schedule = Schedule(flow, other, families)
            if not families.seeds.isdisjoint(schedule.groups):
                flow = Joined(flow, families, schedule)
    return flow


class Joined(Dataflow):
    def __init__(self, original: Dataflow, families: Families, schedule: Schedule) -> None:
        self.original = original
        self._built = _Builder(original, families, schedule)
        super().__init__(original.model, original.feeds, False, self._built.trace)

    def retraced(self, replaced: Mapping[int, Array]) -> Dataflow | None:
        return None

    def by_step(self, noted: Mapping[int, str]) -> dict[int, str]:
        """What a runtime says of the original's steps, for the steps of this trace."""
        return {step: noted[one] for step, group in self._built.groups.items() for one in group if one in noted}

    def real_forms(self) -> RealForms:
        forms, built = self.original.real_forms(), self._built
        found = RealForms()
        for name in (field.name for field in dataclasses.fields(forms) if field.name != "kernels"):  # All by value.
            kept = {built.moved[value]: x for value, x in getattr(forms, name).items() if value in built.moved}
            setattr(found, name, kept)
        found.grids = built.grids(forms.grids)
        for step, group in built.groups.items():
            if all(member in forms.kernels for member in group):
                kernels = [forms.kernels[member] for member in group]
                joined: Any = self.trace.kernels[step]
                found.kernels[step] = joined.with_kernels(kernels) if group[1:] else kernels[0]
        return found


class _Builder:
    def __init__(self, flow: Dataflow, families: Families, schedule: Schedule) -> None:
        self._flow, self._schedule, self._piece_of = flow, schedule, families.piece_of
        source = flow.trace
        self._store = JoinedStore(source.store)
        self.trace = trace = JoinedTrace(
            graph=dataclasses.replace(source.graph, nodes=[], values=[], inputs={}, outputs={}),
            operators=source.operators,
            scopes_are_calls=source.scopes_are_calls,
            store=self._store,
            skipped=source.skipped,
            unit=families.unit,
            labels=families.labels,
            most_pieces=max(map(len, schedule.groups)),
        )
        self.moved: dict[int, int] = {ABSENT: ABSENT}
        """The new number of each value that is still there by itself."""
        self.groups: dict[int, Family] = {}
        self._wholes: dict[Pieces, int] = {}
        self._part_of: dict[int, Pieces] = {}
        trace.graph.inputs = {name: self._value(value) for name, value in source.graph.inputs.items()}
        for group in self._needed():
            if group[1:]:
                self._add_family(group)
            else:
                self._add_step(group[0])
        trace.graph.outputs = {name: self._value(value) for name, value in source.graph.outputs.items()}
        trace.guards = {self._value(value) for value in sorted(source.guards)}
        trace.grids = self.grids(source.grids)
        self._note_steps()

    def grids(self, grids: Mapping[int, Grid]) -> dict[int, Grid]:
        found = {self.moved[value]: grid for value, grid in grids.items() if value in self.moved}
        for pieces, whole in self._wholes.items():
            if all(piece in grids for piece in pieces):
                found[whole] = _joined_grid([grids[piece] for piece in pieces], self.trace.cuttings[whole])
        return found

    def _needed(self) -> list[Family]:
        """Without the static steps whose results the pieces now share, or that a joined weight stands for."""
        flow, schedule = self._flow, self._schedule
        wanted = {*flow.trace.graph.outputs.values(), *flow.trace.guards}
        was_read = {read for node in flow.steps for read in node.inputs}
        needed = []
        for group in reversed(schedule.groups):
            made = [value for step in group for value in flow.outputs_of(step)]
            is_spare = wanted.isdisjoint(made) and not was_read.isdisjoint(made)
            if is_spare and not any(flow.signal[value] for value in made):
                continue
            if wanted.isdisjoint(made) and any(place is not None for place in flow.trace.by_rank.values()):
                continue  # Another rank's right copy would take the anchors that show the wrong one's fault.
            needed.append(group)
            for pieces in operands(flow, group):
                if schedule.are_equal(pieces):
                    wanted.add(pieces[0])
                elif not schedule.are_shards(pieces):
                    wanted.update(pieces)
        return needed[::-1]

    def _note_steps(self) -> None:
        source, trace = self._flow.trace, self.trace
        for step, group in self.groups.items():
            if declared := [source.quantization[one] for one in group if one in source.quantization]:
                trace.quantization[step] = max(declared, key=lambda one: one.input_step)  # Each piece has its range.
            for name in ("compute_dtypes", "accumulators", "inexact"):
                if noted := [getattr(source, name)[one] for one in group if one in getattr(source, name)]:
                    getattr(trace, name)[step] = noted[0]
        placed = {member: step for step, group in self.groups.items() for member in group}

        def place(start: int) -> int:
            return next((placed[step] for step in range(start, len(source.kinds)) if step in placed), len(trace.kinds))

        trace.idle_modules = [(place(step), scope) for step, scope in source.idle_modules]
        trace.files = [(place(step), name) for step, name in source.files]
        trace.calls = [] if trace.unit == "call" else [place(step) for step in source.calls]
        if source.backward_from is not None:
            trace.backward_from = 1 + max(step for member, step in placed.items() if member < source.backward_from)

    def _value(self, value: int) -> int:
        """The new number of one of the original's values. A piece is split off its whole when it is first read."""
        if value not in self.moved:
            if (pieces := self._part_of.get(value)) is None:
                self._add_value(value)
            else:
                whole = self._wholes[pieces]
                cutting, made = self.trace.cuttings[whole], [self._add_value(piece) for piece in pieces]
                self._add_move(Op.SPLIT, value, [whole], made, lambda inputs, exact=False: cutting.split(inputs[0]))
                self.trace.carried.update(dict.fromkeys(made, whole))
        return self.moved[value]

    def _add_value(self, value: int) -> int:
        new = self.moved[value] = self.trace.graph.add_value(self._flow.values[value])
        self._store.refer(new, [value], None)
        return new

    def _add_whole(self, pieces: Pieces, cutting: Cutting, described: Value) -> int:
        new = self._wholes[pieces] = self.trace.graph.add_value(dataclasses.replace(described, shape=cutting.shape))
        self.trace.cuttings[new] = cutting
        self._store.refer(new, pieces, cutting)
        return new

    def _add_move(self, op: Op, like: int, reads: Sequence[int], made: Sequence[int], kernel: Any) -> None:
        maker = self._flow.node_of(like) or Node(self._flow.values[like].name, "", (), ())
        node = Node(f"{maker.name}/{op.value}", op.value, tuple(reads), tuple(made), maker.scope, source=maker.source)
        self.trace.added.add(self.trace.add_step(node, Kind.MOVE, kernel, op))

    def _add_step(self, step: int) -> None:
        flow, node = self._flow, self._flow.steps[step]
        reads = tuple(map(self._value, node.inputs))
        made = tuple(ABSENT if value == ABSENT else self._add_value(value) for value in node.outputs)
        # A write to a cache is no arithmetic, or each call would seem one step deeper than the last.
        kind = Kind.MOVE if step in self._piece_of and only_stores(flow, step) else flow.trace.kinds[step]
        node = dataclasses.replace(node, inputs=reads, outputs=made)
        new = self.trace.add_step(node, kind, flow.trace.kernels[step], flow.canonical[step])
        self.groups[new] = (step,)
        if step in self._piece_of:
            self.trace.piece_of[new] = self._piece_of[step]
            wholes = {self.trace.carried.get(self.moved[read]) for read in flow.reads[step] if flow.signal[read]}
            if kind is Kind.MOVE and len(wholes) == 1 and (whole := wholes.pop()) is not None:
                self.trace.carried.update(dict.fromkeys(made, whole))

    def _add_family(self, family: Family) -> None:
        flow, first = self._flow, family[0]
        columns = operands(flow, family)
        reads, plan = [ABSENT] * len(columns), []
        for place, pieces in enumerate(columns):
            if self._schedule.are_equal(pieces):
                reads[place], operand = self._value(pieces[0]), Operand((place,))
            elif (whole := self._whole(pieces)) is not None:
                reads[place], operand = whole, Operand((place,), self.trace.cuttings[whole])
            else:  # The first piece's inputs keep their places, which say what each is for.
                operand = Operand((place, *range(len(reads), len(reads) + len(pieces) - 1)))
                reads[place] = self._value(pieces[0])
                reads += map(self._value, pieces[1:])
            plan.append(operand)
        made, cuttings = [], []
        for pieces in results(flow, family):
            cuttings.append(cutting := cutting_of(flow, pieces))
            made.append(self._add_whole(pieces, cutting, flow.values[pieces[0]]) if cutting else ABSENT)
            self._part_of.update(dict.fromkeys(pieces, pieces))
        kernels: list[Any] = [flow.trace.kernels[step] for step in family]
        kernel: Any = None if None in kernels else JoinedKernel((), plan, cuttings).with_kernels(kernels)
        node = dataclasses.replace(flow.steps[first], inputs=tuple(reads), outputs=tuple(made))
        new = self.trace.add_step(node, flow.trace.kinds[first], kernel, flow.canonical[first])
        self.groups[new], self.trace.members[new] = family, tuple(flow.steps[step] for step in family)

    def _whole(self, pieces: Pieces) -> int | None:
        """One value for a family's different inputs. None for those that are better left apart, as a cache's are."""
        flow = self._flow
        if pieces in self._wholes:
            return self._wholes[pieces]
        if (cutting := cutting_of(flow, pieces)) is None:
            return None
        described = flow.values[pieces[0]]
        if self._schedule.are_shards(pieces):
            name = _common_name([flow.values[flow.source[piece]].name for piece in pieces])
            load = functools.partial(_joined_weight, flow, pieces, cutting)
            return self._add_whole(pieces, cutting, Value(name, described.dtype, constant=True, load=load))
        if any(flow.signal[piece] or flow.values[flow.source[piece]].constant for piece in pieces):
            return None
        reads = [self._value(piece) for piece in pieces]
        whole = self._add_whole(pieces, cutting, described)
        self._add_move(Op.CONCAT, pieces[0], reads, [whole], lambda inputs, exact=False: [cutting.join(inputs)])
        return whole


def _joined_weight(flow: Dataflow, pieces: Pieces, cutting: Cutting) -> Array:
    return cutting.join([flow.tensor(piece) for piece in pieces])


def _joined_grid(grids: Sequence[Grid], cutting: Cutting) -> Grid:
    """Dynamic quantization gives each piece a scale of its own."""

    def joined(parts: Sequence[Array]) -> Array:
        if all(np.size(part) == 1 and np.array_equal(part, parts[0]) for part in parts):
            return parts[0]
        return cutting.join([np.broadcast_to(*both) for both in zip(parts, cutting.shapes, strict=True)])

    return Grid(joined([grid.scale for grid in grids]), joined([grid.zero_point for grid in grids]))


def _common_name(names: Sequence[str]) -> str:
    """With a star where they differ, as in "shards.*.weight"."""
    parts = [name.split(".") for name in names]
    if len({len(one) for one in parts}) > 1 or len({one[-1] for one in parts}) > 1:
        return " + ".join(names)
    return ".".join(same[0] if len(set(same)) == 1 else "*" for same in zip(*parts, strict=True))
