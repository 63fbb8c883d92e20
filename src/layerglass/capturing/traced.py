"""Captures a model that takes no hooks, from a trace of each call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from layerglass.base.arrays import is_numeric
from layerglass.base.files import strict
from layerglass.formats.calls import MODULE, OPERATOR, Approximation
from layerglass.formats.capture.lines import BUFFER, WEIGHT, Returned
from layerglass.formats.capture.writer import StepWriter
from layerglass.graph import ABSENT
from layerglass.runtimes.abilities import Watchable
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.model import Model
from layerglass.runtimes.trace import QuantizedWeight, RealForms


class TraceRecorder:
    """`open_model` is called for each run, since training replaces the weights."""

    def __init__(self, open_model: Callable[[], Model]) -> None:
        self._open_model = open_model

    def run_eagerly(self) -> None:
        """A trace always does."""

    def start(self, writer: StepWriter) -> None:
        self._writer, self._calls, self._watching = writer, 0, contextlib.ExitStack()
        if isinstance(model := self._open_model(), Watchable):
            self._watching.enter_context(model.watching(self.run))

    def run(self, inputs: Any) -> None:
        model = self._open_model()
        (feeds,), _ = fit_inputs([model], inputs)
        self._writer.micro_step = self._calls
        write_trace(Dataflow(model, feeds.arguments, keep_all=True), self._writer)
        self._calls += 1

    def stop(self) -> bool:
        self._watching.close()
        return self._calls > 0


def write_trace(flow: Dataflow, writer: StepWriter) -> None:
    trace, graph = flow.trace, flow.trace.graph
    ids: dict[int, int] = {}
    forms = flow.real_forms() if writer.tensors else RealForms()

    def written(values: Mapping[Any, int]) -> dict[str, int]:
        for value in values.values():
            if value != ABSENT and value not in ids and is_numeric(tensor := flow.tensor(value)):
                facts, grid = graph.values[value], trace.grids.get(value)
                role = None if not facts.constant else BUFFER if facts.auxiliary else WEIGHT
                parts = (
                    (writer.array(np.asarray(grid.scale)), writer.array(np.asarray(grid.zero_point))) if grid else None
                )
                weight = forms.weights[value]() if value in forms.weights else None
                levels = None
                if isinstance(weight, QuantizedWeight):
                    levels = writer.levels(weight.levels, weight.grid.scale, weight.grid.zero_point)
                correction = None
                if (corrected := forms.corrected.get(value)) and corrected[0] in ids:
                    correction = ids[corrected[0]], writer.array(corrected[1])
                error = trace.inexact.get(flow.producer[value])
                effect = Approximation(error, error) if error else None
                ids[value] = writer.array(
                    tensor, effect, name=facts.name, role=role, grid=parts, levels=levels, correction=correction
                )
        return {str(key): ids[value] for key, value in values.items() if value in ids}

    model = writer.call(MODULE, graph.name or "model", module="", inputs=written(graph.inputs))
    for step, node in enumerate(graph.nodes):
        rounding = trace.quantization.get(step)
        fields = ("label", "weights", "input_step", "result")
        writer.call(
            OPERATOR,
            node.op,
            parent=model,
            name=node.name or None,
            module=".".join(node.scope),
            inputs=written(dict(enumerate(node.inputs))),
            outputs=written(dict(enumerate(node.outputs))),
            settings=strict({k: v for k, v in node.attributes.items() if type(v) in (int, float, str, bool)}) or None,
            stack=writer.stack((node.source,)) if node.source else None,
            domain=flow.model.operator_domain,
            effect=trace.kinds[step].name.lower(),
            canonical=trace.canonical[step].value,
            precision=trace.compute_dtypes.get(step),
            accumulator=trace.accumulators.get(step),
            quantization={name: getattr(rounding, name) for name in fields} if rounding else None,
        )
    writer.add(Returned(model, written(graph.outputs)))
