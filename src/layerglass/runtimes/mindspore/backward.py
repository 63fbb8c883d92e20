"""Adds the backward pass to a trace.

MindSpore shows only some of the operators of its own backward pass. So each forward step is differentiated alone, by
MindSpore, from the last to the first. `diff` checks the result against the gradients of the whole cell.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np

from layerglass.base.arrays import Array, is_float
from layerglass.graph import Node
from layerglass.graph.operators import Op
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.mindspore.calls import Call, as_tensors, guarded
from layerglass.runtimes.mindspore.tracer import Tracer
from layerglass.runtimes.trace import GRADIENT, Kernel, Kind, StepError


def gradients(
    forward: Callable[..., Sequence[Any]], tensors: Sequence[Any], weights: Sequence[Any], seeds: Sequence[Any]
) -> list[Any]:
    """Those of the tensors, then those of the weights. From the tensors, `forward` gives a result for each seed."""

    def total(*given: Any) -> Any:
        products = [
            (result * seed).sum().astype(ms.float32) for result, seed in zip(forward(*given), seeds, strict=True)
        ]
        return functools.reduce(ms.ops.add, products)

    found = ms.grad(total, tuple(range(len(tensors))) or None, list(weights) or None)(*tensors)
    return list(_flat(found))


def _flat(found: Any) -> list[Any]:
    return [x for part in found for x in _flat(part)] if isinstance(found, list | tuple) else [found]


@dataclass(frozen=True)
class _Derivative:
    """Its inputs are the gradients of some of a call's results, then the call's own inputs."""

    call: Call
    seeded: Sequence[int]
    wanted: Sequence[int]

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        return guarded(lambda: self._run(as_tensors(inputs, exact and not self.call.weights), exact))

    def _run(self, given: list[Any], exact: bool) -> list[Any]:
        call, seeds, operands = self.call, given[: len(self.seeded)], given[len(self.seeded) :]
        count = len(operands) - len(call.weights)
        varied = [place for place in self.wanted if place < count]

        def forward(*tensors: Any) -> list[Any]:
            changed = dict(zip(varied, (x * 1 if call.writes else x for x in tensors), strict=True))
            results = call.apply([changed.get(place, x) for place, x in enumerate(operands)], exact)
            return [results[place] for place in self.seeded]

        weights = [call.weights[place - count] for place in self.wanted if place >= count]
        return gradients(forward, [operands[place] for place in varied], weights, seeds)


def _added(inputs: Sequence[Any], exact: bool = False) -> list[Array]:
    first, second = (np.asarray(x, np.float32) if exact else x for x in inputs)
    if first.shape != second.shape:
        raise StepError("the gradients differ in shape")
    return [np.asarray(first + second)]


@dataclass(frozen=True)
class _Moved:
    """The derivative of a move needs only the shapes of what was moved."""

    derivative: _Derivative
    operands: Sequence[Callable[[], Array]]

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        return self.derivative([*inputs, *(operand() for operand in self.operands)], exact)


def add_backward(flow: Dataflow, seeds: Mapping[str, Array], tracer: Tracer) -> None:
    """`flow` is the forward pass. Raises StepError."""
    trace, graph = flow.trace, flow.trace.graph
    ends = {name: value for name, value in graph.inputs.items() if is_float(graph.values[value].dtype)}
    ends = {x.name: value for value, x in enumerate(graph.values) if x.constant and not x.auxiliary} | ends
    depends = set(ends.values())
    for node, kind in zip(graph.nodes, trace.kinds, strict=True):
        if kind is not Kind.SHAPE and node.op != "StopGradient" and not depends.isdisjoint(node.inputs):
            depends.update(value for value in node.outputs if flow.real[value])
    found: dict[int, int] = {}

    def add_step(like: Node, op: str, reads: Sequence[int], kernel: Kernel, kind: Kind, canonical: Op) -> Sequence[int]:
        results = kernel(inputs := [flow.tensor(value) for value in reads])
        tracer.approximations.after_derivative(op.removesuffix("Grad"), kernel, inputs, results)
        module = ".".join(like.scope)
        name = tracer.unique(f"{module}/backward/{op}".lstrip("/"))
        made = trace.record(
            name, op, reads, results, kernel=kernel, kind=kind, canonical=canonical, module=module, source=like.source
        )
        tracer.note_inexact(results)
        return made

    def accumulate(like: Node, value: int, gradient: int) -> None:
        if value in found:
            (gradient,) = add_step(like, "Add", [found[value], gradient], _added, Kind.ARITHMETIC, Op.ADD)
        found[value] = gradient

    trace.backward_from = len(graph.nodes)
    for name, seed in seeds.items():
        output = graph.outputs[name]
        accumulate(
            graph.nodes[-1], output, trace.add_input(GRADIENT + name, np.asarray(seed, flow.tensor(output).dtype))
        )
    for step in reversed(range(trace.backward_from)):
        node, call = graph.nodes[step], trace.kernels[step]
        seeded = [place for place, value in enumerate(node.outputs) if value in found and value in depends]
        wanted = [place for place, value in enumerate(node.inputs) if value in depends]
        if not seeded or not wanted:
            continue
        if not isinstance(call, Call) or trace.kinds[step] is Kind.RANDOM:
            raise StepError(f"{node.name} draws random numbers; call set_train(False)")
        given, derivative = (
            [found[node.outputs[place]] for place in seeded],
            _Derivative(call.differentiable(), seeded, wanted),
        )
        if trace.kinds[step] is Kind.MOVE and len(wanted) == len(node.inputs) and trace.canonical[step] is not Op.PAD:
            zeros = [functools.partial(np.zeros, flow.shapes[v], flow.tensor(v).dtype) for v in node.inputs]
            kind = Kind.MOVE if flow.sizes[node.inputs[0]] >= flow.sizes[node.outputs[0]] else Kind.ARITHMETIC
            made = add_step(node, f"{node.op}Grad", given, _Moved(derivative, zeros), kind, Op.OTHER)
        else:
            canonical = Op.OTHER_PRODUCT if flow.is_product(step) else Op.OTHER
            made = add_step(node, f"{node.op}Grad", [*given, *node.inputs], derivative, Kind.ARITHMETIC, canonical)
        for place, gradient in zip(wanted, made, strict=True):
            accumulate(node, node.inputs[place], gradient)
    for name, value in ends.items():
        if value not in found:  # Zeros show a gradient that only the other side has.
            found[value] = trace.add_weight("constant", nothing := np.zeros_like(flow.tensor(value)))
            trace.store.put(found[value], nothing)
        trace.add_output(GRADIENT + name, found[value])
