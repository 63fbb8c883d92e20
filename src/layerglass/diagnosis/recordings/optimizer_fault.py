"""Keeps a fault of ONNX Runtime's optimizer in a capture, which otherwise holds the graph as it is written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from layerglass.base.arrays import is_numeric
from layerglass.graph import Node
from layerglass.locating.noise.judge import FLOAT32_FLOOR
from layerglass.runtimes.trace import Kind, StepError, Trace

_OPERATOR = "OptimizedSession"


def add_optimizer_fault(model: Any, feeds: Mapping[str, Any], trace: Trace) -> list[str]:
    """If an ordinary session goes wrong, one more step turns the outputs into that session's. Returns notes."""
    from layerglass.diagnosis.optimized import drift
    from layerglass.diagnosis.pipeline import Options, diagnose

    if Kind.RANDOM in trace.kinds:
        return ["It draws random numbers, so ONNX Runtime's optimizations were not checked."]
    try:
        as_run = model.run_optimized(feeds)
    except StepError as error:
        return [f"Its nodes run one by one, but ONNX Runtime cannot run the whole model: {error}"]
    written = trace.outputs()
    # In low precision the two runs round differently, and only a diagnosis can tell that from a fault.
    if drift(written, as_run) <= FLOAT32_FLOOR or diagnose(model, model, feeds, Options()).optimizer is None:
        return []
    graph = trace.graph
    for name in written:
        if is_numeric(as_run[name]) and drift({name: written[name]}, {name: as_run[name]}) > FLOAT32_FLOOR:
            result = trace.add_tensor(name, as_run[name])
            trace.store.put(result, as_run[name])
            node = Node(f"{name}, once ONNX Runtime optimizes", _OPERATOR, (graph.outputs[name],), (result,))
            trace.add_step(node, Kind.ARITHMETIC, _cannot_rerun)
            graph.outputs[name] = result
    return [
        "ONNX Runtime's optimizer changes the outputs, and the capture holds the changed ones. "
        f"`layerglass diff {model.label} {model.label}` names the pass."
    ]


def _cannot_rerun(inputs: Any, exact: bool = False) -> Any:
    raise StepError("a whole session cannot run as one step")
