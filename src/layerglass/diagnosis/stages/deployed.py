"""Runs a model with nothing watching, and says why that differs from its trace. Tracing changes what runs."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from layerglass.base.arrays import Array
from layerglass.base.printing import percent
from layerglass.graph.scopes import common_scope
from layerglass.locating.noise.deployed import deviation, drift
from layerglass.locating.pieces.outputs import chosen_copies
from layerglass.report.result import Culprit
from layerglass.runtimes.abilities import Compiled, Optimizing
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import GRADIENT, StepError


@dataclass(slots=True)
class Deployed:
    role: str
    outputs: dict[str, Any] | None = None
    """None if they are the trace's, or if the trace's have to stand in for them."""
    failure: str | None = None
    notes: list[str] = field(default_factory=list)


class Account(NamedTuple):
    doubt: str
    culprit: Culprit | None = None
    """Set if it is shown that compiling or fusing makes the difference."""


def compiled_modules(flow: Dataflow) -> list[str]:
    return flow.model.compiled_modules if isinstance(flow.model, Compiled) else []


def run_deployed(flow: Dataflow, role: str) -> Deployed:
    found = Deployed(role)
    if role == "golden" and isinstance(flow.model, Optimizing):
        return found  # The graph as written is the reference, so a file can be checked against itself.
    if compiled_modules(flow):
        found.notes.append(f"The {role}'s steps were compared uncompiled, and then with its compiled code.")
    try:
        outputs = flow.model.run(flow.feeds)
    except StepError as error:
        found.failure = str(error)
        return found
    outputs = {**outputs, **chosen_copies(flow, outputs)}
    if flow.random_draws and deviation(flow, outputs, None):
        if compiled_modules(flow):
            found.failure = "it draws other random numbers then; call eval() on it"
        else:
            found.notes.append(f"The {role} draws random numbers, so its trace was not checked against a normal run.")
    elif drift(flow.trace, outputs):  # Else no second copy is kept: the gradients of a large model are large too.
        found.outputs = outputs
    return found


def account_for(flow: Dataflow, deployed: Deployed, padding: Array | None, tolerance: float | None) -> Account | None:
    """None if the run as deployed gives the trace's outputs, to within rounding."""
    compiled, role = compiled_modules(flow), deployed.role
    if deployed.failure:
        return Account(f"The {role} cannot be checked as {'compiled' if compiled else 'deployed'}: {deployed.failure}.")
    if deployed.outputs is None or not (found := deviation(flow, deployed.outputs, padding, tolerance)):
        return None
    what = f"the {found.output}" if found.output.startswith(GRADIENT) else f"the output {found.output}"
    with contextlib.suppress(StepError):
        if isinstance(flow.model, Compiled) and not deviation(
            flow, flow.model.run_uncompiled(flow.feeds), padding, tolerance
        ):
            change = f"{what} differs by {percent(found.error)} from its own uncompiled run"
            culprit = Culprit(
                node="compiled code" if compiled else "fused kernels",
                module=".".join(common_scope(tuple(path.split(".")) for path in compiled)),
                operator="all steps together",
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
            return Account(f"The {role}'s compiled or fused code is wrong: {change}.", culprit)
    return Account(
        f"In a normal run of the {role}, {what} differs by {percent(found.error)} from the traced one. "
        "It changes from run to run, or tracing changes what runs."
    )
