"""Joins the traces of several calls into one, where each call reads what earlier ones made."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from layerglass.graph import ABSENT
from layerglass.runtimes.trace import Trace


class TraceChain:
    """Nodes keep their names, so a fault that every call repeats is one culprit."""

    def __init__(self) -> None:
        self.trace = Trace()
        self._constants: dict[tuple[object, ...], int] = {}

    def begin_call(self) -> None:
        self.trace.calls.append(len(self.trace.kinds))

    def append(self, trace: Trace, bound: Mapping[str, int], part: str = "") -> dict[str, int]:
        """Add a trace's steps. Returns the chain's value for each of its outputs.

        `bound` gives the chain's value for some of its inputs. The others, such as masks, become constants.
        Traces of one `part` share their weights.
        """
        whole, first = self.trace, len(self.trace.kinds)
        whole.operators, whole.scopes_are_calls = trace.operators, trace.scopes_are_calls
        whole.graph.name = whole.graph.name or trace.graph.name
        known = {trace.graph.inputs[name]: value for name, value in bound.items() if name in trace.graph.inputs}
        inputs, made = set(trace.graph.inputs.values()), trace.graph.producers()
        moved = {ABSENT: ABSENT, **known}
        for index, value in enumerate(trace.graph.values):
            if index in known:
                continue
            key = (part, value.name, value.dtype, value.shape)
            is_stored = value.constant and not value.auxiliary and made[index] == ABSENT
            if is_stored and key in self._constants:
                moved[index] = self._constants[key]
                continue
            if index in inputs:
                tensor = trace.store.get(index)
                value = dataclasses.replace(value, constant=True, auxiliary=True, load=lambda x=tensor: x)  # type: ignore[misc]
            moved[index] = whole.graph.add_value(value)
            if index in trace.store:
                whole.store.put(moved[index], trace.store.get(index))
        for index, value in enumerate(trace.graph.values):
            if value.constant and not value.auxiliary and made[index] == ABSENT:
                self._constants.setdefault((part, value.name, value.dtype, value.shape), moved[index])
        for node, kind, kernel, op in zip(trace.graph.nodes, trace.kinds, trace.kernels, trace.canonical, strict=True):
            reads, results = (tuple(moved[value] for value in values) for values in (node.inputs, node.outputs))
            whole.add_step(dataclasses.replace(node, inputs=reads, outputs=results), kind, kernel, op)
        whole.guards.update(moved[value] for value in trace.guards)
        whole.grids.update({moved[value]: grid for value, grid in trace.grids.items()})
        whole.quantization.update({first + step: x for step, x in trace.quantization.items()})
        whole.inexact.update({first + step: x for step, x in trace.inexact.items()})
        whole.compute_dtypes.update({first + step: x for step, x in trace.compute_dtypes.items()})
        whole.accumulators.update({first + step: x for step, x in trace.accumulators.items()})
        whole.idle_modules += [(first + step, scope) for step, scope in trace.idle_modules]
        whole.skipped += [entry for entry in trace.skipped if entry not in whole.skipped]
        return {name: moved[value] for name, value in trace.graph.outputs.items()}
