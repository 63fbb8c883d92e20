"""Runs an IR as it is written, one layer at a time and in float32, and writes down each step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.formats.openvino.layers import dtype_of
from layerglass.formats.openvino.operators import OPENVINO_OPERATORS
from layerglass.graph import Node, Value
from layerglass.graph.operators import Op
from layerglass.runtimes.grids import result_range
from layerglass.runtimes.openvino.kernels import KINDS, LayerKernel
from layerglass.runtimes.openvino.plan import Plan
from layerglass.runtimes.openvino.quantization import halves
from layerglass.runtimes.trace import Kernel, Kind, Quantization, StepError, Trace

STATE = "state."
"""Begins the names under which a call reads and leaves its variables."""
_SHAPED_BY = {"NonZero": 0, "Unique": 0}
_SIZED_BY = {"Range": 1, "Broadcast": 1, "Reshape": 1, "Tile": 1}

Held = tuple[int, Any]
"""A value's index in the trace, and its tensor."""


class Tracer:
    def __init__(self, plan: Plan, record: bool, pins: Mapping[int, Array]) -> None:
        self.trace = Trace(operators=OPENVINO_OPERATORS)
        self.state: dict[str, Held] = {}
        """What the run left in each variable."""
        self.ports: dict[int, tuple[str, int]] = {}
        """For each result that depends on the inputs: its layer, and its place among that layer's results."""
        self._plan, self._record, self._pins = plan, record, pins
        self._fixed: set[int] = set()  # Values that depend on no input can be computed again, and are not stored.
        self._computed: set[int] = set()  # Values that depend on the inputs' contents, not only on their shapes.

    def run(self, feeds: Mapping[str, Any], defaults: Mapping[str, Array]) -> Trace:
        """`feeds` may hold variables too, and the others start as the file says. `defaults` become constants."""
        plan, trace, graph = self._plan, self.trace, self._plan.graph
        trace.graph.name = graph.name
        given = {name: (trace.add_input(name, array), array) for name, array in feeds.items()}
        self._computed.update(trace.graph.inputs.values())
        given |= {name: self._literal(name, array) for name, array in defaults.items()}
        live = {index: given[name] for name, index in graph.inputs.items()}
        reads = [() if node.outputs[0] in plan.packed else node.inputs for node in plan.steps]
        last_read = {value: place for place, values in enumerate(reads) for value in values}
        last_read.update(dict.fromkeys(graph.outputs.values(), len(reads)))
        for place, node in enumerate(plan.steps):
            try:
                live.update(
                    {value: self._constant(plan.constant(value)) for value in reads[place] if value not in live}
                )
                results = self._visit(node, [live[value] for value in reads[place]], given)
            except StepError as error:
                raise StepError(f"at {node.name} ({node.op}): {error}") from error
            live.update((made, held) for made, held in zip(node.outputs, results, strict=True) if made in last_read)
            for port, (value, _) in enumerate(results):
                if value in self._computed and node.op not in ("Assign", "ReadValue"):
                    self.ports[value] = node.name, port
            for value in reads[place]:
                if last_read[value] == place:
                    live.pop(value, None)
        for name, value in graph.outputs.items():
            trace.add_output(name, self._kept(live.get(value) or self._constant(plan.constant(value)))[0])
        return trace

    def _visit(self, node: Node, inputs: list[Held], given: Mapping[str, Held]) -> Sequence[Held]:
        plan, trace = self._plan, self.trace
        if node.op == "Assign":
            self.state[STATE + str(node.attributes["variable_id"])] = self._kept(inputs[0])
            return inputs[:1]
        if node.op == "ReadValue":
            held = given.get(STATE + str(node.attributes["variable_id"]))
            return [held] if held else inputs[:1] or [self._zeros(node)]
        if node.outputs[0] in plan.packed:
            levels, unpack, rounding = plan.unpacking(node.outputs[0])
            trace.quantization[len(trace.kinds)] = rounding
            step = Node(f"{levels.name} (dequantized)", "Multiply", (), (), node.scope)
            return self._step(step, Kind.MOVE, unpack, [self._constant(levels)], Op.DEQUANTIZE)
        dtypes = [plan.graph.values[value].dtype for value in node.outputs]
        if node.op == "FakeQuantize" and (results := self._fake_quantize(node, inputs, dtypes[0] or "float32")):
            return results
        if node.op == "FakeConvert":
            trace.compute_dtypes[len(trace.kinds)] = dtype_of(node.attributes["destination_type"]) or "float8_e5m2"
        if node.subgraphs:
            trace.skipped.append((f"the inside of {node.name}, which ran as one step", 0))
        for deciding in (inputs[at[node.op]] for at in (_SHAPED_BY, _SIZED_BY) if node.op in at):
            if deciding[0] in self._computed:
                trace.guards.add(self._kept(deciding)[0])
        kernel = LayerKernel(node, dtypes, [value not in self._computed for value, _ in inputs], plan.weights)
        return self._step(node, KINDS.get(node.op, Kind.ARITHMETIC), kernel, inputs)

    def _fake_quantize(self, node: Node, inputs: list[Held], dtype: str) -> list[Held]:
        """No results if it has to stay one step, whose rounding is then simulated."""
        trace, ranges = self.trace, [tensor for _, tensor in inputs[1:]]
        is_static = self._fixed.issuperset(value for value, _ in inputs[1:])
        if not is_static or (kernels := halves(node, ranges, dtype)) is None:
            steps = max(node.attributes["levels"] - 1, 1)
            spacing = float(np.abs(ranges[1] - ranges[0]).max()) / steps
            result = spacing, float(ranges[2].min()), float(ranges[3].max())
            trace.quantization[len(trace.kinds)] = Quantization(f"{steps.bit_length()}-bit", {}, spacing, result)
            return []
        first, second = kernels
        result = result_range(first.grid, 0, first.highest)
        trace.quantization[len(trace.kinds)] = Quantization(first.dtype.lstrip("u"), result=result)
        (levels,) = self._step(node, Kind.MOVE, first, inputs[:1], Op.QUANTIZE)
        trace.grids[levels[0]] = first.grid
        step = Node(f"{node.name} (dequantized)", node.op, (), (), node.scope)
        return self._step(step, Kind.MOVE, second, [levels], Op.DEQUANTIZE)

    def _step(self, node: Node, kind: Kind, kernel: Kernel, inputs: Sequence[Held], op: Op | None = None) -> list[Held]:
        trace, read = self.trace, tuple(value for value, _ in inputs)
        is_fixed = kind is not Kind.RANDOM and self._fixed.issuperset(read)
        made = []
        for port, tensor in enumerate(kernel([tensor for _, tensor in inputs])):
            value = trace.add_tensor(f"{node.name}:{port}" if port else node.name, tensor)
            made.append((value, self._pins.get(value, tensor)))
            if is_fixed:
                self._fixed.add(value)
            if kind in (Kind.SHAPE, Kind.RANDOM) or (self._record and not is_fixed):
                self._kept(made[-1])
        outputs = tuple(value for value, _ in made)
        if kind is Kind.RANDOM or (kind is not Kind.SHAPE and not self._computed.isdisjoint(read)):
            self._computed.update(outputs)
        trace.add_step(Node(node.name, node.op, read, outputs, node.scope, "", dict(node.attributes)), kind, kernel, op)
        return made

    def _constant(self, value: Value) -> Held:
        if value.load is None:
            raise StepError(f"the constant {value.name} has an unknown type")
        self._fixed.add(index := self.trace.graph.add_value(value))
        return index, value.load()

    def _zeros(self, node: Node) -> Held:
        """A variable with no first value. It is empty along the axes that grow."""
        declared = self._plan.graph.values[node.outputs[0]]
        array = np.zeros([int(size or 0) for size in declared.shape or ()], numpy_dtype(declared.dtype or "float32"))
        return self._literal(node.name, array)

    def _literal(self, name: str, array: Array) -> Held:
        return self._constant(Value(name, array.dtype.name, array.shape, True, lambda: array, auxiliary=True))

    def _kept(self, held: Held) -> Held:
        if held[0] not in self.trace.store:
            self.trace.store.put(*held)
        return held
