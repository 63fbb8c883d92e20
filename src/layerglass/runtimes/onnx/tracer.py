"""Walks an ONNX graph node by node, into branches and around loops, and writes down each step."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, is_numeric, numpy_dtype
from layerglass.formats.assembly import is_literal
from layerglass.formats.onnx.operators import ONNX_OPERATORS
from layerglass.graph import ABSENT, Graph, Node, Value
from layerglass.runtimes.onnx.containers import joined, taken_apart, tensors_in
from layerglass.runtimes.onnx.kernels import NodeKernel, kind_of
from layerglass.runtimes.onnx.quantization import note_quantization
from layerglass.runtimes.onnx.sessions import NodeRunner
from layerglass.runtimes.trace import Kernel, Kind, StepError, Trace

MOST_TURNS = 100_000
_SHAPED_BY = {"NonZero": 0, "Compress": 1, "Unique": 0}
_SIZED_BY = {"Range": 1, "ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Tile": 1}

Held = tuple[int, Any]
"""A value's index in the trace, and its tensor."""

_NOTHING: Held = (ABSENT, None)


class Tracer:
    def __init__(self, runner: NodeRunner, record: bool, pins: Mapping[int, Array]) -> None:
        self.trace = Trace(operators=ONNX_OPERATORS)
        self._runner = runner
        self._record = record
        self._pins = pins
        self._fixed = {ABSENT}  # Values that depend on no input can be computed again, and are not stored.
        self._computed: set[int] = set()  # Values that depend on the inputs' contents, not only on their shapes.
        self._tables: dict[int, Array] = {}
        self._constants: dict[int, Held] = {}
        self._branches_taken: dict[int, tuple[Node, set[str]]] = {}

    def run(self, graph: Graph, feeds: Mapping[str, Any]) -> Trace:
        trace = self.trace
        trace.graph.name = graph.name
        arguments = [self._input(name, feeds.get(name)) for name in graph.inputs]
        for name, held in zip(graph.outputs, self._walk(graph, arguments, {}), strict=True):
            parts, names = [held], list(found := tensors_in(name, held[1]))
            if found.get(name) is not held[1]:
                parts = self._step(Node(f"{name} (split)", "SequenceAt", (), ()), Kind.MOVE, taken_apart, [held], names)
            trace.graph.outputs.update((key, self._kept(part)[0]) for key, part in zip(names, parts, strict=True))
        for node, taken in self._branches_taken.values():
            for name in node.subgraphs.keys() - taken:
                count = len(node.subgraphs[name].nodes)
                trace.skipped.append((f"the {name} of {node.name or node.op}, which did not run", count))
        return trace

    def _input(self, name: str, thing: Any) -> Held:
        if thing is None:
            return _NOTHING
        if isinstance(thing, list) and thing:
            parts = [self._input(f"{name}.{index}", tensor) for index, tensor in enumerate(thing)]
            return self._step(Node(name, "SequenceConstruct", (), ()), Kind.MOVE, joined, parts, [name])[0]
        value = self.trace.graph.inputs[name] = self.trace.add_tensor(name, thing)
        self._computed.add(value)
        return self._kept((value, thing))

    def _walk(self, graph: Graph, arguments: Sequence[Held], outer: Mapping[int, Held]) -> list[Held]:
        live = dict(zip(graph.inputs.values(), arguments, strict=True))
        live.update({inner: outer[index] for inner, index in graph.captures.items()})
        live[ABSENT] = _NOTHING
        reads = [graph.reads(node) for node in graph.nodes]
        last_read = {value: index for index, values in enumerate(reads) for value in values}
        last_read.update(dict.fromkeys(graph.outputs.values(), len(reads)))
        for index, node in enumerate(graph.nodes):
            for value in reads[index]:
                if value not in live:
                    live[value] = self._constant(graph.values[value])
            results = self._visit(graph, node, live)
            live.update((made, held) for made, held in zip(node.outputs, results, strict=False) if made in last_read)
            for value in reads[index]:
                if last_read[value] == index:
                    live.pop(value, None)
        return [live.get(value) or self._constant(graph.values[value]) for value in graph.outputs.values()]

    def _visit(self, graph: Graph, node: Node, live: Mapping[int, Held]) -> Sequence[Held]:
        inputs = [live[value] for value in node.inputs]
        names = [graph.values[value].name if value != ABSENT else "" for value in node.outputs]
        if node.op == "Constant" and isinstance(stored := node.attributes.get("value"), Value):
            value = Value(names[0], stored.dtype, stored.shape, True, stored.load, is_literal(stored))
            return [self._constant(value, id(node))]
        if node.op == "If":
            branch = "then_branch" if self._decide(inputs[0]) else "else_branch"
            self._branches_taken.setdefault(id(node), (node, set()))[1].add(branch)
            return self._walk(node.subgraphs[branch], [], live)
        if node.op == "Loop":
            return self._loop(node, inputs, live, names)
        captured = {
            graph.values[value].name: live[value]
            for subgraph in node.subgraphs.values()
            for value in subgraph.captures.values()
        }
        if node.subgraphs:
            self.trace.skipped.append((f"the inside of {node.name or node.op}, which ran as one step", 0))
        if node.op in _SHAPED_BY:
            self._guard(inputs[_SHAPED_BY[node.op]])
        sizes = inputs[_SIZED_BY.get(node.op, len(inputs)) :][:1]
        if sizes and sizes[0][0] in self._computed:  # As when a speech model predicts its own length.
            self._guard(sizes[0])
        kernel = NodeKernel(node, self._runner, list(captured))
        return self._step(node, kind_of(node, [x for _, x in inputs]), kernel, [*inputs, *captured.values()], names)

    def _loop(self, node: Node, inputs: list[Held], live: Mapping[int, Held], names: list[str]) -> list[Held]:
        body = node.subgraphs["body"]
        limit, condition, *carried = inputs
        turns = int(self._guard(limit).item()) if limit is not _NOTHING else None
        if condition is _NOTHING:  # The standard then ignores the body's condition, but ONNX Runtime does not.
            condition = self._literal("condition", np.array(True))
        scans: list[list[Held]] = [[] for _ in range(len(body.outputs) - 1 - len(carried))]
        taken = self._branches_taken.setdefault(id(node), (node, set()))[1]
        for turn in itertools.count() if turns is None else range(turns):
            if not self._decide(condition):
                break
            taken.add("body")
            if turn == MOST_TURNS:
                raise StepError(f"the loop {node.name} is still running after {MOST_TURNS:,} turns")
            counter = self._literal("turn", np.array(turn, np.int64))
            condition, *results = self._walk(body, [counter, condition, *carried], live)
            carried = results[: len(carried)]
            for scan, held in zip(scans, results[len(carried) :], strict=True):
                scan.append(held)
        stacked = []
        declared = [body.values[value] for value in body.outputs.values()][1 + len(carried) :]
        for scan, name, value in zip(scans, names[len(carried) :], declared, strict=False):
            if scan:
                stacked += self._step(node, Kind.MOVE, _stack, scan, [name or "unused"])
            else:
                shape = [size if isinstance(size, int) else 0 for size in value.shape or ()]
                stacked.append(self._literal(name, np.zeros((0, *shape), numpy_dtype(value.dtype or "float32"))))
        return [*carried, *stacked]

    def _step(self, node: Node, kind: Kind, kernel: Kernel, inputs: Sequence[Held], names: list[str]) -> list[Held]:
        trace = self.trace
        read = tuple(value for value, _ in inputs)
        tensors = [tensor for _, tensor in inputs]
        name = node.name or next(filter(None, names), node.op)
        try:
            results = kernel(tensors)
        except StepError as error:
            raise StepError(f"at {name} ({node.op}): {error}") from error
        fixed = kind is not Kind.RANDOM and self._fixed.issuperset(read)
        made = []
        for output, tensor in zip(names, results, strict=True):
            value = trace.add_tensor(output, tensor) if output else ABSENT
            made.append((value, self._pins.get(value, tensor)))
            if fixed:
                self._fixed.add(value)
            if output and (kind in (Kind.SHAPE, Kind.RANDOM) or (self._record and not fixed)):
                self._kept(made[-1])
        outputs = tuple(value for value, _ in made)
        if kind is not Kind.SHAPE and not self._computed.isdisjoint(read):
            self._computed.update(value for value in outputs if value != ABSENT)
        taken = Node(name, node.op, read, outputs, node.scope, node.domain, node.attributes, source=node.source)
        step = trace.add_step(taken, kind, kernel)
        if read and read[0] in self._tables and kind is Kind.MOVE and node.op != "DequantizeLinear":
            self._tables.update(dict.fromkeys(outputs, self._tables[read[0]]))
        elif fixed and node.op == "QuantizeLinear":
            self._tables[outputs[0]] = made[0][1]
        note_quantization(trace, step, tensors, self._tables)
        return made

    def _constant(self, value: Value, key: int | None = None) -> Held:
        """A loop's turns share their constants."""
        key = key or id(value)
        if key not in self._constants:
            if value.load is None:
                raise StepError(f"the sparse tensor {value.name} cannot be fed to single nodes")
            self._constants[key] = self._literal(value.name, value.load(), value.auxiliary)
        return self._constants[key]

    def _literal(self, name: str, tensor: Array, auxiliary: bool = True) -> Held:
        index = self.trace.add_tensor(name, tensor)
        value = self.trace.graph.values[index]
        value.constant, value.auxiliary, value.load = True, auxiliary, lambda: tensor
        self._fixed.add(index)
        if is_numeric(tensor) and value.dtype in ("int8", "uint8", "int16", "uint16", "int32", "int4", "uint4"):
            self._tables[index] = tensor
        return index, tensor

    def _kept(self, held: Held) -> Held:
        if held[0] not in self.trace.store:
            self.trace.store.put(*held)
        return held

    def _guard(self, held: Held) -> Array:
        self.trace.guards.add(held[0])
        return self._kept(held)[1]

    def _decide(self, condition: Held) -> bool:
        return bool(self._guard(condition).item())


def _stack(inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
    try:
        return [np.stack(inputs)]
    except ValueError as error:
        raise StepError("the turns of a loop give different shapes") from error
