"""Stage 3: finds each culprit's cause, accounts for the runs as deployed, and proves that nothing else is wrong."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import Any

from layerglass.base.arrays import FLOAT32_FLOOR
from layerglass.base.printing import percent
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.stages.culprits import culprits_of
from layerglass.diagnosis.stages.deployed import account_for, compiled_modules
from layerglass.diagnosis.stages.locate import Located
from layerglass.diagnosis.stages.optimized import optimizer_culprits
from layerglass.diagnosis.stages.run import Runs
from layerglass.locating.noise.deployed import deviation, drift
from layerglass.report.result import Culprit, Proof
from layerglass.runtimes.abilities import Optimizing, Recompiling, RoundsAsDeployed
from layerglass.runtimes.corrections import Correctable
from layerglass.runtimes.trace import StepError

_OTHER_ROUNDING = 1.5
"""In low precision two runs round differently, so one may be this many times as far from the golden as the other."""


@dataclass(slots=True)
class Explained:
    culprits: list[Culprit] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Why a trace does not show what its model really does. With any of these, the suspect does not pass."""
    proof: Proof | None = None
    cure: dict[str, Any] | None = None


def explain(runs: Runs, located: Located, options: Options) -> Explained:
    if located.mismatch:
        return Explained()
    options.progress("Looking for causes", 0, 0)
    found = Explained(culprits_of(located.log, located.results, options))
    # Two models that depart from their traces in the same way still agree.
    agree = all(side.outputs for side in runs.deployed) and all(
        e is not None and e <= FLOAT32_FLOOR for e in located.each.values()
    )
    for flow, deployed in zip((runs.golden, runs.suspect), runs.deployed, strict=True):
        runs.notes += deployed.notes
        if isinstance(flow.model, Optimizing) and flow is runs.suspect:
            _explain_optimizer(flow.model, runs, located, options, found)
        elif agree or (flow is runs.suspect and _explain_compiler(runs, located, options, found)):
            continue
        elif account := account_for(flow, deployed, runs.padding, options.tolerance):
            if account.culprit and flow is runs.suspect:
                found.culprits.append(account.culprit)
            else:
                found.doubts.append(account.doubt)
    if found.culprits and isinstance(runs.suspect.model, Correctable):
        from layerglass.diagnosis.stages.metadata import with_keys

        found.culprits = with_keys(runs.suspect.model, located, found.culprits, runs.notes)
    if found.culprits and located.expected and located.error is not None:
        from layerglass.diagnosis.proof.prover import prove

        options.progress("Proving the causes", 0, 0)
        found.culprits, found.proof = prove(located, found.culprits)
    return found


def _explain_compiler(runs: Runs, located: Located, options: Options, found: Explained) -> bool:
    """True if the inside of the compiled code was seen. In 16 bits, the outputs alone would hide a small fault."""
    flow, outputs = runs.suspect, runs.deployed[1].outputs
    if outputs is None or flow.random_draws or not isinstance(flow.model, Recompiling):
        return False
    moved = functools.cache(lambda: deviation(flow, outputs, runs.padding, options.tolerance))
    if flow.is_float32 and not moved():
        return True
    from layerglass.diagnosis.stages.compiled import compiler_culprits

    try:
        culprits = compiler_culprits(flow.model, flow, outputs, located.setup, options)
    except StepError as error:
        if compiled_modules(flow):
            runs.notes.append(f"Only the outputs of the compiled code were compared: {error}.")
        return False
    found.culprits += culprits
    if not culprits and not options.ignore and (change := moved()):
        found.doubts.append(
            f"Compiling changes the output {change.output} by {percent(change.error)}, which is more than rounding "
            "should, but no graph and no kernel was found to be wrong."
        )
    return True


def _explain_optimizer(model: Optimizing, runs: Runs, located: Located, options: Options, found: Explained) -> None:
    """The optimized graph can be traced too, so the fault is narrowed down to a node and to passes."""
    flow, deployed = runs.suspect, runs.deployed[1]
    traced_error, error = located.traced_error or 0.0, located.error or 0.0

    def cure() -> dict[str, Any] | None:
        options.progress("Switching optimizer passes off", 0, 0)
        rounding = None if flow.is_float32 else traced_error
        return model.find_fix(flow.feeds, lambda outputs: drift(flow.trace, outputs), rounding)

    if deployed.failure:
        # If it fails with the optimizer off too, this provider lacks a kernel, which is no fault of the model.
        found.cure = cure()
        sentence = f"The suspect's nodes run one by one, but {model.optimizer} cannot run it whole: {deployed.failure}"
        (found.doubts if found.cure else runs.notes).append(sentence)
    elif deployed.outputs is None or located.log.random_differs:
        return
    elif located.log.breaks:
        if math.isfinite(error) and error < traced_error / 2:
            runs.notes.append(
                f"On this provider {model.optimizer} computes that step in float32, which hides the fault."
            )
    elif drift(flow.trace, deployed.outputs) > FLOAT32_FLOOR and (
        flow.is_float32 or not error <= _OTHER_ROUNDING * traced_error
    ):
        rounds = isinstance(model, RoundsAsDeployed)
        does_harm = rounds and located.fitness.shortfall and error > _OTHER_ROUNDING * traced_error
        if rounds and not deviation(flow, deployed.outputs, runs.padding, options.tolerance):
            found.cure = cure() if does_harm and not found.culprits else None
            return
        culprits = optimizer_culprits(model, flow, deployed.outputs, located.setup, options)
        # Steps that each stay within their margin may still add up, as integer kernels that saturate a little do.
        is_unexplained = culprits is None or not (culprits or options.ignore)
        if is_unexplained and (moved := deviation(flow, deployed.outputs, runs.padding, options.tolerance)):
            found.doubts.append(
                f"Optimizing changes the output {moved.output} by {percent(moved.error)}, "
                "and no trace of the optimized graph shows where."
            )
        found.culprits += culprits or []
        found.cure = cure() if culprits or found.doubts or (does_harm and not found.culprits) else None
