"""Keeps a fault of a runtime's optimizer in a capture, which otherwise holds the graph as it is written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from layerglass.base.arrays import FLOAT32_FLOOR
from layerglass.locating.noise.deployed import drift, errors_against
from layerglass.locating.verdict import FAULTLESS
from layerglass.runtimes.abilities import Optimizing
from layerglass.runtimes.model import Model
from layerglass.runtimes.trace import Kind, StepError, Trace


def add_optimizer_fault(model: Model, feeds: Mapping[str, Any], trace: Trace) -> list[str]:
    """If the run as deployed goes wrong, one more step turns the outputs into that run's. Returns notes."""
    from layerglass.diagnosis.options import Options
    from layerglass.diagnosis.pipeline import diagnose

    runtime = model.optimizer if isinstance(model, Optimizing) else "its runtime"
    if Kind.RANDOM in trace.kinds:
        return [f"It draws random numbers, so {runtime}'s optimizations were not checked."]
    try:
        deployed = model.run(feeds)
    except StepError as error:
        return [f"Its nodes run one by one, but {runtime} cannot run the whole model: {error}"]
    # In low precision the two runs round differently, and only a diagnosis can tell that from a fault.
    if drift(trace, deployed) <= FLOAT32_FLOOR or diagnose(model, model, feeds, Options()).verdict in FAULTLESS:
        return []
    outputs = trace.graph.outputs
    for name, moved in errors_against(trace, deployed).items():
        if moved > FLOAT32_FLOOR:
            step = f"{name}, once {runtime} optimizes"
            (outputs[name],) = trace.record(step, "OptimizedSession", [outputs[name]], [deployed[name]])
    return [
        f"{runtime}'s optimizer changes the outputs, and the capture holds the changed ones. "
        f"`layerglass diff {model.label} {model.label}` names the pass."
    ]
