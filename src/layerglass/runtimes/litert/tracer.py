"""Writes down a LiteRT run, whose tensors were all kept, as a trace."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, dtype_name, numpy_dtype
from layerglass.base.hosting import Hosted
from layerglass.formats.tflite.operators import LITERT_OPERATORS
from layerglass.graph import ABSENT, Graph, Node, Value
from layerglass.graph.operators import Op
from layerglass.runtimes.grids import levels_on
from layerglass.runtimes.litert.kernels import KINDS, ORDERS, OperatorKernel, window_of
from layerglass.runtimes.litert.operands import Operand
from layerglass.runtimes.litert.quantization import declare, grid_of, is_quantized
from layerglass.runtimes.trace import Kernel, Kind, Trace

HANDLES = ("resource", "variant")
_UNPACKED = {"int4": "int8", "int2": "int8", "uint4": "uint8"}


class Plan:
    """What all traces of one file share."""

    def __init__(self, graph: Graph, engine: Hosted, kernels: str) -> None:
        self.graph, self.engine, self.kernels = graph, engine, kernels
        self.places = graph.listed_order or range(len(graph.nodes))
        """Each node's number in the file."""
        self.values = [self._described(value) for value in graph.values]
        self.fixed = {ABSENT, *(index for index, value in enumerate(graph.values) if value.load)}
        """Weights, and what is unpacked from them. XNNPACK does that at loading, and keeps no such tensor."""
        for place, node in zip(self.places, graph.nodes, strict=True):
            if node.op == "DENSIFY":
                dense = functools.cache(lambda place=place: engine.call("step", place, [Operand()], {}, False)[0])
                made = node.outputs[0]
                self.values[made] = dataclasses.replace(self.values[made], constant=True, load=dense)
            if node.op == "DENSIFY" or (node.op == "DEQUANTIZE" and node.inputs[0] in self.fixed):
                self.fixed.update(node.outputs)
        results = (value for node in graph.nodes for value in node.outputs if value not in self.fixed)
        kept = dict.fromkeys(value for value in results if graph.values[value].dtype not in HANDLES)
        self.reshaped = {
            node.outputs[0]: node.inputs[0] for node in graph.nodes if node.op == "RESHAPE" and node.inputs[0] in kept
        }
        """Each with its source. In a transformer they are a third of all that a run makes."""
        self.computed = [value for value in kept if value not in self.reshaped]

    @staticmethod
    def _described(value: Value) -> Value:
        if value.constant and value.auxiliary:  # The state of a recurrent layer, which starts at zero.
            zero = (value.quantization or {}).get("zero_point", 0)
            shape, dtype = tuple(int(size or 1) for size in value.shape or ()), numpy_dtype(value.dtype or "float32")
            return dataclasses.replace(value, shape=shape, load=functools.cache(lambda: np.full(shape, zero, dtype)))
        if value.load is None:
            return value
        value = dataclasses.replace(value, load=functools.cache(value.load))  # Kernels know a weight by its identity.
        value.auxiliary = value.dtype in ("int32", "int64", "bool") and not is_quantized(value)
        if value.dtype in _UNPACKED:
            value.quantization = value.quantization and {**value.quantization, "bits": int(value.dtype[-1])}
            value.dtype = _UNPACKED[value.dtype]
        return value

    def levels(self, tensor: int, array: Array) -> Array:
        """What the file's input takes for these numbers."""
        value = self.graph.values[tensor]
        dtype = numpy_dtype(value.dtype or "float32")
        if is_quantized(value) and array.dtype != dtype:
            return levels_on(grid_of(value, self.graph.values), array.astype(np.float32), dtype)
        return array

    def numbers(self, tensor: int, array: Array) -> Array:
        """The reverse, for an input or an output."""
        value = self.graph.values[tensor]
        if not is_quantized(value):
            return array
        is_levels = dtype_name(array.dtype) == value.dtype
        return grid_of(value, self.graph.values).real(array) if is_levels else array.astype(np.float32)


class Tracer:
    """A value has the number of its tensor in the file."""

    def __init__(self, plan: Plan, recorded: Iterable[tuple[int, Array]], shapes: Sequence[tuple[int, ...]]) -> None:
        """`shapes` are those of the plan's reshaped tensors."""
        self._plan = plan
        self.trace = Trace(Graph(plan.graph.name, values=list(plan.values)), LITERT_OPERATORS)
        for index, array in recorded:
            self._keep(index, array)
        for (index, source), shape in zip(plan.reshaped.items(), shapes, strict=True):
            self.trace.store.put_reshaped(index, source, shape)
            self._describe(index, self.trace.graph.values[source].dtype, shape)
        self._variables: dict[Any, int] = {}
        self._handles: dict[int, Any] = {}

    def run(self, feeds: Mapping[str, tuple[int, Array]], outputs: Mapping[str, int]) -> Trace:
        plan, trace = self._plan, self.trace
        for name, (tensor, array) in feeds.items():
            self._keep(tensor, plan.levels(tensor, array))
            if tensor in trace.grids:
                real = trace.add_input(name, plan.numbers(tensor, array))
                self._convert(f"{name} (quantized)", "QUANTIZE", real, tensor, functools.partial(plan.levels, tensor))
            else:
                trace.graph.inputs[name] = tensor
        names = Counter(node.name for node in plan.graph.nodes)
        for place, node in zip(plan.places, plan.graph.nodes, strict=True):
            name = node.name if node.name and names[node.name] == 1 else f"{node.name or node.op} #{place}"
            self._visit(place, node, name)
        for name, tensor in outputs.items():
            if tensor not in trace.store:
                trace.store.put(tensor, self._unpacked(tensor))
            trace.add_output(name, tensor)
            if is_quantized(plan.values[tensor]):
                convert = functools.partial(plan.numbers, tensor)
                trace.add_output(name, real := trace.add_tensor(name, numbers := convert(trace.store.get(tensor))))
                trace.store.put(real, numbers)
                self._convert(f"{name} (dequantized)", "DEQUANTIZE", tensor, real, convert)
        return trace

    def _keep(self, index: int, array: Array) -> None:
        self.trace.store.put(index, array)
        self._describe(index, dtype_name(array.dtype), array.shape)

    def _describe(self, index: int, dtype: str | None, shape: tuple[int, ...]) -> None:
        values = self.trace.graph.values
        values[index] = dataclasses.replace(values[index], dtype=dtype, shape=shape)
        if is_quantized(values[index]):
            self.trace.grids[index] = grid_of(values[index], values)

    def _unpacked(self, tensor: int) -> Array:
        if load := self._plan.values[tensor].load:
            return load()
        step = self.trace.graph.producers()[tensor]
        kernel: Any = self.trace.kernels[step]
        return kernel([self._unpacked(self.trace.graph.nodes[step].inputs[0])])[0]

    def _convert(self, name: str, op: str, source: int, target: int, function: Callable[[Array], Array]) -> None:
        node = Node(name, op, (source,), (target,))
        step = self.trace.add_step(node, Kind.MOVE, lambda inputs, exact=False: [function(inputs[0])])
        declare(self.trace, step, self._plan.kernels)

    def _visit(self, place: int, node: Node, name: str) -> None:
        plan, trace = self._plan, self.trace
        if node.op == "DENSIFY" or self._is_about_state(node, name):
            return
        order = ORDERS.get(node.op, range(len(node.inputs)))
        reads = [plan.values[index] if index != ABSENT else Value("") for index in node.inputs]
        inputs = tuple(node.inputs[at] if at < len(reads) else ABSENT for at in order)
        # What the file holds in a form of its own, such as a sparse weight or a table, the kernel takes from there.
        hidden = {
            index
            for index, value in zip(node.inputs, reads, strict=True)
            if value.dtype in HANDLES or (value.constant and not value.load)
        }
        kernel: Kernel = OperatorKernel(
            plan.engine,
            place,
            node,
            order,
            [plan.values[i].load if i != ABSENT and plan.graph.values[i].constant else None for i in node.inputs],
            [index in plan.fixed for index in node.inputs],
            [is_quantized(value) or value.dtype == "float16" for value in reads],
            window_of(node, [trace.graph.values[index].shape for index in node.inputs]),
        )
        runs_again = all(plan.values[index].dtype not in HANDLES for index in (*hidden, *node.outputs))
        outputs = tuple(index if plan.values[index].dtype not in HANDLES else ABSENT for index in node.outputs)
        if set(outputs) <= {ABSENT}:
            return
        inputs = tuple(ABSENT if index in hidden else index for index in inputs)
        canonical = LITERT_OPERATORS.canonical(node.attributes["name"]) if "COMPOSITE" in node.op else None
        if node.op == "DEQUANTIZE" and reads[0].dtype == "float16":
            canonical = Op.CAST
        if node.subgraphs:
            trace.skipped.append((f"the inside of {name}, which ran as one step", 0))
        taken = Node(name, node.op, inputs, outputs, node.scope, node.domain, node.attributes)
        kind = KINDS.get(node.op, Kind.ARITHMETIC)
        if node.op == "DEQUANTIZE" and reads[0].load and is_quantized(reads[0]):
            kernel = functools.partial(_dequantized, reads[0], plan.values)  # XNNPACK would not give its result.
        declare(trace, trace.add_step(taken, kind, kernel if runs_again else None, canonical), plan.kernels)

    def _is_about_state(self, node: Node, name: str) -> bool:
        """A variable holds what was assigned to it last. Before that, it is a constant."""
        trace = self.trace
        if node.op == "VAR_HANDLE":
            self._handles[node.outputs[0]] = node.attributes.get("container"), node.attributes.get("shared_name")
        elif node.op == "ASSIGN_VARIABLE":
            self._variables[self._handles.get(node.inputs[0])] = node.inputs[1]
        elif node.op != "READ_VARIABLE":
            return False
        elif (held := self._variables.get(self._handles.get(node.inputs[0]))) is not None:
            trace.add_step(Node(name, node.op, (held,), node.outputs, node.scope), Kind.MOVE, _unchanged)
        else:
            value, array = trace.graph.values[node.outputs[0]], trace.store.get(node.outputs[0])
            value.constant, value.load = True, lambda: array
        return True


def _dequantized(weight: Value, values: Sequence[Value], inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
    return [grid_of(weight, values).real(inputs[0])]


def _unchanged(inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
    return inputs[:1]
