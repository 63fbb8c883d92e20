"""Runs a model on given inputs and captures it, for `layerglass capture`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import is_numeric
from layerglass.base.errors import LayerglassError, described
from layerglass.base.files import strict
from layerglass.capturing.session import capture, claim_folder, rank_folder
from layerglass.formats.calls import MODULE, OPERATOR
from layerglass.formats.capture.lines import BUFFER, WEIGHT, Returned
from layerglass.formats.capture.writer import StepWriter
from layerglass.graph import ABSENT
from layerglass.runtimes.abilities import Hookable, Quantized, Seedable
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.model import Model
from layerglass.runtimes.trace import Trace


def capture_run(
    model: Model,
    inputs: Any,
    folder: str | os.PathLike[str],
    level: Any = "op",
    tensors: bool = True,
    backward: bool = False,
    modules: Sequence[str] = (),
    check: Callable[[Model, Mapping[str, Any], Trace], list[str]] = lambda model, feeds, trace: [],
    eager: bool = False,
) -> list[str]:
    """Returns notes. A model that takes no hooks is traced, and `check` may add to its trace and to the notes."""

    @contextlib.contextmanager
    def capturing(thing: Any) -> Iterator[None]:
        with capture(thing, folder, level, tensors, modules=modules, first_step=0, eager=eager) as recording:
            try:
                yield
            except Exception as error:
                recording._abandoned = True  # Half a step would block the next try.
                if isinstance(error, LayerglassError):
                    raise
                raise LayerglassError(
                    f"{model.label}: it does not run on these inputs ({described(error)}); check them"
                ) from error

    (feeds,), notes = fit_inputs([model], inputs)
    if isinstance(model, Hookable):
        model.run_captured(feeds.arguments, backward, capturing)
    elif backward or modules or level != "op":
        raise LayerglassError(f"{model.label}: --backward, --module and --level are for PyTorch models; leave them out")
    else:
        home = rank_folder(folder, 0)
        step = claim_folder(home, {"rank": 0, "level": level, "tensors": tensors}, 0)
        with model.seeded() if isinstance(model, Seedable) else contextlib.nullcontext():
            trace = model.trace(feeds.arguments, keep_all=True)
        notes = notes + check(model, feeds.arguments, trace)
        writer = StepWriter(home, step, tensors)
        _write(Dataflow(model, feeds.arguments, True, trace), writer)
        writer.close()
        if writer.failed:
            raise LayerglassError(f"{folder}: the capture is cut off; choose a folder with more room")
    return notes + model.notes


def _write(flow: Dataflow, writer: StepWriter) -> None:
    trace, graph = flow.trace, flow.trace.graph
    ids: dict[int, int] = {}
    quantized = flow.model.real_forms(flow).weights if isinstance(flow.model, Quantized) and writer.tensors else {}

    def written(values: Mapping[Any, int]) -> dict[str, int]:
        for value in values.values():
            if value != ABSENT and value not in ids and is_numeric(tensor := flow.tensor(value)):
                facts, grid = graph.values[value], trace.grids.get(value)
                role = None if not facts.constant else BUFFER if facts.auxiliary else WEIGHT
                parts = (
                    (writer.array(np.asarray(grid.scale)), writer.array(np.asarray(grid.zero_point))) if grid else None
                )
                weight = quantized[value]() if value in quantized else None
                levels = weight and writer.levels(weight.levels, weight.grid.scale, weight.grid.zero_point)
                ids[value] = writer.array(tensor, name=facts.name, role=role, grid=parts, levels=levels)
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
            settings=strict({k: v for k, v in node.attributes.items() if type(v) in (int, float, str)}) or None,
            stack=writer.stack((node.source,)) if node.source else None,
            domain=flow.model.operator_domain,
            effect=trace.kinds[step].name.lower(),
            canonical=trace.canonical[step].value,
            precision=trace.compute_dtypes.get(step),
            accumulator=trace.accumulators.get(step),
            quantization={name: getattr(rounding, name) for name in fields} if rounding else None,
        )
    writer.add(Returned(model, written(graph.outputs)))
