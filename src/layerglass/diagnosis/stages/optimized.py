"""Compares a graph as written with what its runtime's optimizer makes of it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from layerglass.base.arrays import FLOAT32_FLOOR
from layerglass.base.errors import LayerglassError
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.stages.culprits import culprits_of
from layerglass.locating.noise.deployed import drift
from layerglass.locating.overrides import Ignored
from layerglass.locating.pieces.joining import as_recorded
from layerglass.locating.replay.lockstep import Setup, replay_in_step
from layerglass.locating.replay.step_results import StepResults
from layerglass.report.result import Culprit
from layerglass.runtimes.abilities import Optimizing
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import StepError


def optimizer_culprits(
    model: Optimizing, written: Dataflow, deployed: Mapping[str, Any], setup: Setup, options: Options
) -> list[Culprit] | None:
    """The graph as written is the golden here. None if no form of the optimized graph gives the `deployed` outputs."""
    lead = f"The graph is right as written and wrong once {model.optimizer} optimizes it"
    with contextlib.suppress(StepError, LayerglassError):
        for form in model.optimized_forms():
            optimized = Dataflow(form, written.feeds, keep_all=True)
            culprits = rewritten_culprits(written, optimized, setup, options, lambda: lead, "the written graph")
            if culprits or drift(optimized.trace, deployed) <= FLOAT32_FLOOR:
                return culprits
    return None


def rewritten_culprits(
    written: Dataflow, rewritten: Dataflow, setup: Setup, options: Options, lead: Callable[[], str], name: str
) -> list[Culprit]:
    """Each explanation starts with `lead`, and calls the written model by `name`."""

    def reworded(culprit: Culprit) -> Culprit:
        seen = culprit.explanation.replace("the golden", name)
        seen = seen[0].lower() + seen[1:] if seen.startswith(("From ", "The ")) else seen
        explanation = f"{lead()}: {seen}"
        cause = culprit.cause and dataclasses.replace(culprit.cause, text=explanation)
        return dataclasses.replace(culprit, stage="optimized", explanation=explanation, cause=cause)

    written = as_recorded(written)
    graph = written.trace.graph
    inputs = {value: rewritten.trace.graph.inputs[name] for name, value in graph.inputs.items()}
    outputs = {name: name for name in graph.outputs}
    own = dataclasses.replace(setup, inputs=inputs, outputs=outputs, mapped={}, may_be_unrelated=False)
    log = replay_in_step(written, rewritten, own)
    return culprits_of(log, StepResults(log, Ignored(options.ignore)), options, reworded)
