"""Makes one trace from those of several ranks. What all ranks compute alike appears once."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from layerglass.base.arrays import Array
from layerglass.graph import ABSENT, Node, Value
from layerglass.graph.operators import Op
from layerglass.runtimes.collectives import Collective, Combining
from layerglass.runtimes.cutting import Cutting
from layerglass.runtimes.store import TensorStore
from layerglass.runtimes.trace import Kind, StepError, Trace


class Outline(NamedTuple):
    """One rank's trace without its tensors."""

    trace: Trace
    checksums: dict[int, int]
    """Of its constants, and of the values in its store."""


class MergedRanks:
    """Every rank that merges the same outlines gets the same trace. Raises StepError if they do not fit together."""

    def __init__(self, outlines: Mapping[int, Outline]) -> None:
        self._outlines = outlines = dict(sorted(outlines.items()))
        first = next(iter(outlines.values())).trace
        self.trace = Trace(
            graph=dataclasses.replace(first.graph, nodes=[], values=[], inputs={}, outputs={}),
            operators=first.operators,
            scopes_are_calls=first.scopes_are_calls,
            store=TensorStore(),
            skipped=first.skipped,
        )
        self.origins: dict[int, tuple[int, int]] = {}
        """For each value whose tensor has to be fetched: the rank that holds it, and its number there."""
        self.cuttings: dict[str, Cutting] = {}
        """For each output that differs between ranks."""
        self._moved: dict[int, dict[int, int]] = {rank: {ABSENT: ABSENT} for rank in outlines}
        self._known: dict[Hashable, int] = {}
        self._seen: Counter[Hashable] = Counter()
        self._takers: dict[int, list[int]] = defaultdict(list)
        self._sent: dict[Hashable, tuple[list[int], Collective]] = {}
        self._joins: dict[int, tuple[Cutting, list[int]]] = {}
        self._add_inputs(first)
        self._add_steps(first)
        self._add_outputs(first)
        for rank, outline in outlines.items():
            self.trace.guards.update(self._value(rank, guard) for guard in sorted(outline.trace.guards))
        self.trace.ranks = {step: ranks[0] for step, ranks in self._takers.items() if len(ranks) < len(outlines)}

    def complete(self) -> None:
        """Call this once the tensors of `origins` are in place."""
        graph, store = self.trace.graph, self.trace.store
        for value, (cutting, pieces) in self._joins.items():
            loads = [graph.values[piece].load for piece in pieces]
            tensors = [load() if load else store.get(piece) for load, piece in zip(loads, pieces, strict=True)]
            store.put(value, cutting.join(tensors))

    def _add_inputs(self, first: Trace) -> None:
        """Only a gradient that seeds the backward pass may differ between ranks."""
        for name in first.graph.inputs:
            own = {rank: outline.trace.graph.inputs[name] for rank, outline in self._outlines.items()}
            if len({self._outlines[rank].checksums[value] for rank, value in own.items()}) == 1:
                rank, value = next(iter(own.items()))
                new = self.trace.graph.inputs[name] = self._add_value(rank, value)
                for rank, value in own.items():
                    self._moved[rank][value] = new
            else:
                self._add_split_input(name, own)

    def _add_split_input(self, name: str, own: Mapping[int, int]) -> None:
        described = [self._outlines[rank].trace.graph.values[value] for rank, value in own.items()]
        cutting = _cutting(name, described)
        whole = self.trace.graph.add_value(dataclasses.replace(described[0], shape=cutting.shape))
        pieces = [self._add_value(rank, value) for rank, value in own.items()]
        self.trace.graph.inputs[name], self._joins[whole] = whole, (cutting, pieces)
        node = Node(f"{name}/split", "split", (whole,), tuple(pieces))
        self.trace.add_step(node, Kind.MOVE, lambda inputs, exact=False: cutting.split(inputs[0]), Op.SPLIT)

    def _add_steps(self, first: Trace) -> None:
        """Each call and the backward pass begin on all ranks at once."""
        traces = {rank: outline.trace for rank, outline in self._outlines.items()}
        ends = {rank: [*_starts(trace), len(trace.kinds)] for rank, trace in traces.items()}
        if len({len(own) for own in ends.values()}) > 1:
            raise StepError("the ranks make different numbers of calls")
        at, lowest = dict.fromkeys(traces, 0), min(traces)
        idle = defaultdict(list)
        for step, scope in first.idle_modules:
            idle[step].append(scope)
        starts = []
        for phase in range(len(ends[lowest])):
            while waiting := [rank for rank in traces if at[rank] < ends[rank][phase]]:
                before = len(self._sent), sum(at.values())
                for rank in waiting:
                    if rank == lowest:
                        self.trace.idle_modules += [(len(self.trace.kinds), x) for x in idle.pop(at[rank], ())]
                    at[rank] += self._add_step(rank, at[rank])
                if before == (len(self._sent), sum(at.values())):
                    raise StepError("the ranks' collectives do not fit together")
            starts.append(len(self.trace.kinds))
        self.trace.calls = starts[: len(first.calls)]
        self.trace.backward_from = None if first.backward_from is None else starts[-2]

    def _add_step(self, rank: int, step: int) -> bool:
        """False if it is a collective that has to wait for another rank."""
        trace, checksums = self._outlines[rank]
        node, kernel = trace.graph.nodes[step], trace.kernels[step]
        reads = [self._value(rank, value) for value in node.inputs]
        settings: Hashable = repr(node.attributes)
        if isinstance(kernel, Collective) and kernel.parts and self._outlines.keys() >= {*kernel.ranks}:
            self._sent[kernel.ranks, kernel.number, rank] = reads, kernel
            if (combined := self._combined(rank, kernel, trace.graph.values[node.outputs[0]])) is None:
                return False
            reads, kernel = combined
            settings = kernel
        values = trace.graph.values
        made = tuple((values[v].dtype, values[v].shape, checksums.get(v)) for v in node.outputs if v != ABSENT)
        key = self._nth(rank, (node.op, node.scope, settings, tuple(reads), made))
        if key not in self._known:
            results = tuple(ABSENT if value == ABSENT else self._add_value(rank, value) for value in node.outputs)
            node = dataclasses.replace(node, inputs=tuple(reads), outputs=results)
            new = self._known[key] = self.trace.add_step(node, trace.kinds[step], kernel, trace.canonical[step])
            for name in ("quantization", "compute_dtypes", "accumulators", "inexact"):
                if step in getattr(trace, name):
                    getattr(self.trace, name)[new] = getattr(trace, name)[step]
        new = self._known[key]
        self._moved[rank].update(zip(trace.graph.nodes[step].outputs, self.trace.graph.nodes[new].outputs, strict=True))
        self._takers[new].append(rank)
        return True

    def _combined(self, rank: int, collective: Collective, result: Value) -> tuple[list[int], Combining] | None:
        reads, ranges, place = [], [], collective.ranks.index(rank)
        for sender, item in collective.parts:
            if (sent := self._sent.get((collective.ranks, collective.number, collective.ranks[sender]))) is None:
                return None
            reads.append(sent[0][item])
            bounds = [0, *itertools.accumulate(sent[1].splits or ())]
            ranges.append(None if sent[1].splits is None else (bounds[place], bounds[place + 1]))
        return reads, Combining(collective.reduction, tuple(ranges), _shape(result))

    def _nth(self, rank: int, key: Hashable) -> Hashable:
        """What one rank does twice stays two steps."""
        self._seen[rank, key] += 1
        return key, self._seen[rank, key]

    def _value(self, rank: int, value: int) -> int:
        if value not in self._moved[rank]:
            trace, checksums = self._outlines[rank]
            stored = trace.graph.values[value]
            key = self._nth(rank, (stored.name, stored.dtype, stored.shape, checksums.get(value)))
            if key not in self._known:
                self._known[key] = self._add_value(rank, value)
            self._moved[rank][value] = self._known[key]
        return self._moved[rank][value]

    def _add_value(self, rank: int, value: int) -> int:
        trace, checksums = self._outlines[rank]
        new = self._moved[rank][value] = self.trace.graph.add_value(dataclasses.replace(trace.graph.values[value]))
        if value in checksums:
            self.origins[new] = rank, value
        if value in trace.grids:
            self.trace.grids[new] = trace.grids[value]
        return new

    def _add_outputs(self, first: Trace) -> None:
        graph = self.trace.graph
        for name in first.graph.outputs:
            own = {rank: outline.trace.graph.outputs.get(name) for rank, outline in self._outlines.items()}
            pieces = [self._value(rank, value) for rank, value in own.items() if value is not None]
            if len({self._outlines[rank].checksums[value] for rank, value in own.items() if value is not None}) == 1:
                graph.outputs[name] = pieces[0]
                continue
            cutting = self.cuttings[name] = _cutting(name, [graph.values[piece] for piece in pieces])
            whole = graph.outputs[name] = graph.add_value(Value(name, graph.values[pieces[0]].dtype, cutting.shape))
            self._joins[whole] = cutting, pieces
            self.trace.add_step(Node(f"{name}/ranks", "cat", tuple(pieces), (whole,)), Kind.MOVE, _joining(cutting))
            self.trace.by_rank[name] = None


def _joining(cutting: Cutting) -> Callable[..., list[Array]]:
    return lambda inputs, exact=False: [cutting.join(inputs)]


def _starts(trace: Trace) -> list[int]:
    return [*trace.calls, *([] if trace.backward_from is None else [trace.backward_from])]


def _shape(value: Value) -> tuple[int, ...]:
    shape: Any = value.shape
    return tuple(shape)


def _cutting(name: str, values: Sequence[Value]) -> Cutting:
    if (cutting := Cutting.of([_shape(value) for value in values])) is None:
        raise StepError(f"the ranks give {name} shapes that do not fit together")
    return cutting
