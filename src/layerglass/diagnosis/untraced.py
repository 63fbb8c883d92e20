"""What a model's own run, with nothing watching, adds to a comparison of its trace."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from layerglass.base.arrays import Array
from layerglass.locating.noise.deployed import deviation
from layerglass.locating.replay.random_draws import random_draws
from layerglass.report.result import Culprit
from layerglass.report.wording import percent
from layerglass.runtimes.dataflow import Dataflow, common_scope
from layerglass.runtimes.model import Model
from layerglass.runtimes.trace import GRADIENT, StepError


@dataclass(frozen=True, slots=True)
class Untraced:
    outputs: dict[str, Any] | None = None
    """None if the trace's have to stand in for them."""
    doubt: str | None = None
    """Why the trace does not show what the model really does."""
    culprit: Culprit | None = None
    """Set if it is shown that compiling or fusing makes the difference."""


def run_untraced(model: Model, flow: Dataflow, role: str, padding: Array | None, tolerance: float | None) -> Untraced:
    run, compiled = flow.trace.deployed, getattr(model, "compiled", [])
    if run is None:
        return Untraced()
    how = "as compiled" if compiled else "when it is not traced"
    try:
        outputs = run(False)
        found = deviation(flow, outputs, padding, tolerance)
        if found is None:
            return Untraced(outputs)
        if random_draws(flow):
            doubt = f"The {role} draws other random numbers {how}, so that code was not checked. Call eval() on it."
            return Untraced(doubt=doubt if compiled else None)
        is_shown = deviation(flow, run(True), padding, tolerance) is None
    except StepError as error:
        return Untraced(doubt=f"The {role} does not run {how} ({error}).")
    what = f"the {found.output}" if found.output.startswith(GRADIENT) else f"the output {found.output}"
    if not is_shown:
        return Untraced(outputs, f"In the {role}, {what} changes by {percent(found.error)} from run to run.")
    change = f"{what} differs by {percent(found.error)} from its own uncompiled run"
    culprit = Culprit(
        node="torch.compile" if compiled else "fused kernels",
        module=".".join(common_scope(tuple(path.split(".")) for path in compiled)),
        operator="compiled code",
        source=None,
        error=found.error,
        expected=found.expected,
        precision="rounding",
        explanation=f"The compiled or fused code is wrong: {change}. The layer inside that code is not known.",
        stage="optimized",
        golden_node=None,
        region=[],
        repeats=[],
    )
    return Untraced(outputs, f"The {role}'s compiled or fused code is wrong: {change}.", culprit)
