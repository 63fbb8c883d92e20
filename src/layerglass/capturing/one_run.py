"""Runs a model on given inputs and captures it, for `layerglass capture`."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import is_numeric
from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.files import strict
from layerglass.capturing.session import Capture, capture, claim, rank_folder
from layerglass.formats.calls import MODULE, OPERATOR
from layerglass.formats.capture.lines import BUFFER, WEIGHT, Returned
from layerglass.formats.capture.writer import StepWriter
from layerglass.graph import ABSENT
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.inputs.nesting import leaves, rebuilt
from layerglass.runtimes.model import Model
from layerglass.runtimes.torch import is_module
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
) -> list[str]:
    """Returns notes. `check` sees an ONNX model's run before it is written, and may add to it and to the notes."""
    (feeds,), notes = fit_inputs([model], inputs)
    if is_module(getattr(model, "module", None)):
        recording = capture(model.module, folder, level, tensors, modules=modules, first_step=0)  # type: ignore[attr-defined]
        _run_module(model, feeds.arguments, recording, backward)
    elif backward or modules or level != "op":
        raise LayerglassError(f"{model.label}: --backward, --module and --level are for PyTorch models; leave them out")
    else:
        home = rank_folder(folder, 0)
        step = claim(home, {"rank": 0, "level": level, "tensors": tensors}, 0)
        trace = _seeded_run(model, feeds.arguments)
        notes = notes + check(model, feeds.arguments, trace)
        writer = StepWriter(home, step, tensors)
        _write(Dataflow(model, feeds.arguments, True, trace), writer)
        writer.close()
        if writer.failed:
            raise LayerglassError(f"{folder}: the capture is cut off; choose a folder with more room")
    return notes + model.notes


def _seeded_run(model: Model, feeds: Mapping[str, Any]) -> Trace:
    """So that two captures draw the same numbers. ONNX Runtime cannot tell its seed, so it gets a fresh one after."""
    import onnxruntime

    onnxruntime.set_seed(0)
    try:
        return model.trace(feeds, keep_all=True)
    finally:
        onnxruntime.set_seed(secrets.randbits(31))


def _run_module(model: Any, feeds: Mapping[str, Any], recording: Capture, backward: bool) -> None:
    import torch

    from layerglass.formats.pytorch.tensors import to_tensor
    from layerglass.runtimes.torch.state import preserved

    arguments = {name: rebuilt(name, feed, lambda _, array: model.as_tensor(array)) for name, feed in feeds.items()}
    with preserved(model.module), torch.set_grad_enabled(backward), recording:
        try:
            result = model.forward(arguments)
            if backward:
                ends = [end for _, end in leaves("", result) if getattr(end, "requires_grad", False)]
                generator = np.random.default_rng(0)
                seeds = [
                    to_tensor(np.asarray(generator.standard_normal(end.shape, np.float32))).to(end) for end in ends
                ]
                wanted = [parameter for parameter in model.module.parameters() if parameter.requires_grad]
                torch.autograd.grad(ends, wanted, seeds, allow_unused=True)
        except Exception as error:
            recording._abandoned = True  # Half a step would block the next try.
            if isinstance(error, LayerglassError):
                raise
            raise LayerglassError(
                f"{model.label}: it does not run on these inputs ({type(error).__name__}: {one_line(error)}); "
                "check them"
            ) from error


def _write(flow: Dataflow, writer: StepWriter) -> None:
    trace, graph = flow.trace, flow.trace.graph
    ids: dict[int, int] = {}

    def written(values: Mapping[Any, int]) -> dict[str, int]:
        for value in values.values():
            if value != ABSENT and value not in ids and is_numeric(tensor := flow.tensor(value)):
                facts, grid = graph.values[value], trace.grids.get(value)
                role = None if not facts.constant else BUFFER if facts.auxiliary else WEIGHT
                parts = (
                    (writer.array(np.asarray(grid.scale)), writer.array(np.asarray(grid.zero_point))) if grid else None
                )
                ids[value] = writer.array(tensor, name=facts.name, role=role, grid=parts)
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
            domain="onnx",
            effect=trace.kinds[step].name.lower(),
            precision=trace.compute_dtypes.get(step),
            quantization={name: getattr(rounding, name) for name in fields} if rounding else None,
        )
    writer.add(Returned(model, written(graph.outputs)))
