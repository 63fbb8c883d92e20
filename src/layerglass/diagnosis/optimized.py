"""Checks an ONNX suspect as users run it: after ONNX Runtime has optimized the graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from layerglass.diagnosis.explaining import Explainer
from layerglass.locating.noise.judge import FLOAT32_FLOOR
from layerglass.locating.outputs import Outputs, output_errors, pair_outputs
from layerglass.locating.overrides import Ignored
from layerglass.locating.replay.evidence import Evidence
from layerglass.locating.replay.lockstep import Setup, replay_in_step
from layerglass.report.result import Culprit
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.onnx.model import OnnxModel


def drift(written: Mapping[str, Any], optimized: Mapping[str, Any]) -> float:
    """The largest error of any output of one model, between two ways to run it."""
    first, second = Outputs.of(written), Outputs.of(optimized)
    _, each = output_errors(first, second, pair_outputs(first, second, {name: name for name in written}), None)
    empty = {name for name, shape in first.shapes.items() if 0 in shape}
    return max((1.0 if error is None else error for name, error in each.items() if name not in empty), default=0.0)


def optimizer_culprits(
    model: OnnxModel,
    feeds: Mapping[str, Any],
    as_run: Mapping[str, Any],
    setup: Setup,
    ignored: Ignored,
    explainer: Explainer,
) -> list[Culprit]:
    """The graph as written is the golden here. Raises StepError if the optimized graph cannot be had."""
    written = model.run(feeds, record=False)
    for form in model.optimized_forms():
        recorded = form.run(feeds, record=True)
        inputs = {value: recorded.graph.inputs[name] for name, value in written.graph.inputs.items()}
        outputs = {name: name for name in written.graph.outputs}
        own = dataclasses.replace(setup, inputs=inputs, outputs=outputs, mapped={}, may_be_unrelated=False)
        ledger = replay_in_step(Dataflow(written), Dataflow(recorded), own)
        culprits = explainer.culprits(ledger.replay, Evidence(ledger, ignored), _reworded)
        if culprits or drift(as_run, recorded.outputs()) <= FLOAT32_FLOOR:
            return culprits
    return []


def _reworded(culprit: Culprit) -> Culprit:
    seen = culprit.explanation.replace("the golden", "the written graph")
    seen = seen[0].lower() + seen[1:] if seen.startswith(("From ", "The ")) else seen
    explanation = f"The graph is right as written and wrong once ONNX Runtime optimizes it: {seen}"
    cause = culprit.cause and dataclasses.replace(culprit.cause, text=explanation)
    return dataclasses.replace(culprit, stage="optimized", explanation=explanation, cause=cause)
