"""One comparison from start to end: run both models, replay, check the optimizer, and write the report."""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, is_numeric
from layerglass.base.errors import LayerglassError
from layerglass.diagnosis.exhibiting import with_exhibit
from layerglass.diagnosis.explaining import Explainer
from layerglass.diagnosis.untraced import Untraced, run_untraced
from layerglass.diagnosis.verdict import FLOAT32_OUTPUT, decide, look_unrelated
from layerglass.locating.noise.judge import FLOAT32_FLOOR
from layerglass.locating.outputs import OutputPair, Outputs, output_errors, pair_outputs, pairing_notes
from layerglass.locating.overrides import Ignored, mapped_values
from layerglass.locating.replay.evidence import Evidence
from layerglass.locating.replay.ignored_inputs import ignored_by_golden
from layerglass.locating.replay.ledger import Ledger
from layerglass.locating.replay.lockstep import Setup, replay_in_step
from layerglass.locating.replay.random_draws import outputs_on_shared_draws, random_draws
from layerglass.report.result import Culprit, Output, Report
from layerglass.report.wording import percent, some
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.inputs.fitting import Feeds, fit_inputs
from layerglass.runtimes.model import Model
from layerglass.runtimes.trace import StepError, Trace

Progress = Callable[[str, int, int], None]
"""Takes what is being done, and how many of how many steps are."""

_CORRELATED = 0.5
_OBJECTS_PER_COLLECTION = 50_000  # A trace is many small objects, which the collector would visit again and again.


@dataclass(frozen=True, slots=True)
class Options:
    backward: bool = False
    mapping: Mapping[str, str] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    tolerance: float | None = None
    progress: Progress = lambda task, done, total: None
    explainer: Explainer = field(default_factory=Explainer)
    adviser: Callable[[Ledger, Report], Report] | None = None
    """Adds to a report what takes the finished replay to work out."""
    accumulates: bool = False
    """Measure the accumulated error at every step, for the viewer."""

    def __post_init__(self) -> None:
        if self.tolerance is not None and not (isinstance(self.tolerance, Real) and 0 <= self.tolerance < np.inf):
            raise LayerglassError(f"the tolerance is {self.tolerance!r}; give a relative error such as 1e-3")


def diagnose(golden: Model, suspect: Model, inputs: Any, options: Options) -> Report:
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], _OBJECTS_PER_COLLECTION), *thresholds[1:])
    try:
        with np.errstate(all="ignore"):  # NaN and Inf are what is being looked for.
            return _Diagnosis(golden, suspect, inputs, options).report()
    finally:
        gc.set_threshold(*thresholds)


class _Diagnosis:
    def __init__(self, golden: Model, suspect: Model, inputs: Any, options: Options) -> None:
        self._models = (golden, suspect)
        self._options = options
        self._ignored = Ignored(options.ignore)
        self._optimizer_fails = False
        self._feeds, self._notes = fit_inputs(self._models, inputs, options.mapping)
        self._golden, self._suspect, known = self._run()
        if unused := self._ignored.unused(self._suspect.graph.nodes, self._suspect.graph.outputs):
            raise LayerglassError(f"--ignore {unused[0]}: no node, module or output of the suspect has such a name")
        self._suspect.graph.outputs = {
            name: value for name, value in self._suspect.graph.outputs.items() if not self._ignored.names(name)
        }
        self._flows = Dataflow(self._golden), Dataflow(self._suspect)
        self._outputs = Outputs.of_run(self._golden), Outputs.of_run(self._suspect)
        first_error, _ = output_errors(*self._outputs, pair_outputs(*self._outputs, known), None)
        self._setup = Setup(
            inputs=_shared_inputs(self._golden, self._suspect, self._feeds),
            outputs=known,
            mapped=mapped_values(*self._flows, options.mapping),
            tolerance=options.tolerance,
            padding=_padding(self._feeds[1]),
            may_be_unrelated=first_error is None or first_error > _CORRELATED,
            progress=lambda done, total: options.progress("Comparing", done, total),
        )

    def _run(self) -> tuple[Trace, Trace, Mapping[str, str]]:
        golden, suspect = self._models
        options = self._options
        options.progress("Running both models", 0, 0)
        if not options.backward:
            runs = golden.run(self._feeds[0].arguments, False), suspect.run(self._feeds[1].arguments, True)
            return *runs, options.mapping
        if not (golden.differentiates and suspect.differentiates):
            raise LayerglassError("--backward needs two PyTorch models; leave it out to compare the forward pass")
        from layerglass.diagnosis.gradients import run_both_ways

        return run_both_ways(self._models, self._feeds, options.mapping)  # type: ignore[arg-type]

    def report(self) -> Report:
        ledger = replay_in_step(*self._flows, self._setup)
        padding = self._setup.padding if ledger.excused_padding else None
        error, each = output_errors(*self._outputs, ledger.pairs, padding)
        evidence = Evidence(ledger, self._ignored)
        if padding is not None and not ledger.findings and not evidence.rounds and (error or 0) > 100 * FLOAT32_FLOOR:
            # What differs at the padded positions reaches the real ones, so it is not harmless.
            ledger, padding = replay_in_step(*self._flows, dataclasses.replace(self._setup, padding=None)), None
            error, each = output_errors(*self._outputs, ledger.pairs, None)
            evidence = Evidence(ledger, self._ignored)
        unshared = ignored_by_golden(*self._flows, self._feeds) if ledger.findings or ledger.gave_up else []
        unrelated = bool(unshared) or look_unrelated(ledger)
        self._options.progress("Looking for causes", 0, 0)
        culprits = [] if unrelated else self._options.explainer.culprits(ledger.replay, evidence)
        expected: Outputs | None = self._outputs[0]
        if ledger.random_differs:
            expected = outputs_on_shared_draws(ledger.replay)
            error, each = (
                output_errors(expected, self._outputs[1], ledger.pairs, padding)
                if expected
                else (None, dict.fromkeys(each))
            )
            self._notes.append("The models draw different random numbers; the golden was given the suspect's.")
        written_error = error
        if not unrelated and not ledger.random_differs and (as_run := self._as_run()):
            error, each = output_errors(self._outputs[0], Outputs.of(as_run), ledger.pairs, padding)
            culprits += self._optimizer_culprits(ledger, as_run, written_error or 0.0, error or 0.0)
        doubt = None
        if unshared:
            doubt = (
                f"The golden ignores the suspect's input {some(unshared)}, so the two compute different things. "
                "Name the part of the golden that the suspect was made from, or pair the inputs with --map."
            )
        untraced = [] if unrelated else self._untraced()
        if untraced and not ledger.random_differs and any(side.outputs for side in untraced):
            sides = [
                Outputs.of(s.outputs) if s.outputs else own for s, own in zip(untraced, self._outputs, strict=True)
            ]
            error, each = output_errors(sides[0], sides[1], ledger.pairs, padding)
        # Two models that depart from their traces in the same way still agree.
        agree = len(untraced) == 2 and all(side.outputs for side in untraced)
        if not (agree and all(off is not None and off <= FLOAT32_FLOOR for off in each.values())):
            culprits += [side.culprit for side in untraced[1:] if side.culprit]
            doubts = [side.doubt for side in untraced if side.doubt and side.culprit not in culprits]
            doubt = doubt or (None if culprits else " ".join(doubts))
            self._notes += doubts if culprits else []
        proof = None
        if culprits and expected and error is not None:
            from layerglass.diagnosis.proof.prover import Prover

            self._options.progress("Running the suspect with its faults mended", 0, 0)
            prover = Prover(ledger, evidence, expected, padding)
            culprits, proof = prover.prove(culprits, error, written_error or 0.0)
        self._notes += [] if unrelated else pairing_notes(expected or self._outputs[0], self._outputs[1], ledger.pairs)
        is_compiled = any(getattr(model, "compiled", None) for model in self._models)
        verdict, headline = decide(ledger, evidence, culprits, error, each, proof)
        if doubt:
            verdict, headline = "inconclusive", doubt
        elif (
            is_compiled
            and not culprits
            and not ledger.unverified
            and (written_error or 0) <= FLOAT32_OUTPUT < (error or 0) < np.inf
        ):
            verdict = "noise"
            headline = f"The outputs differ by {percent(error or 0)}, because compiled code rounds in other places."
        report = Report(
            verdict=verdict,
            headline=headline,
            output_error=error,
            coverage=0.0 if unrelated else evidence.coverage(),
            culprits=culprits,
            contributors=[] if unrelated else evidence.contributors(),
            not_compared=[] if unrelated else self._unpaired(ledger.pairs) + evidence.not_compared(),
            notes=self._notes + self._models[0].notes + self._models[1].notes + ([] if unrelated else evidence.notes()),
            outputs=[
                Output(golden=pair.golden, suspect=pair.suspect, error=each[pair.suspect]) for pair in ledger.pairs
            ],
            golden=self._models[0].label,
            suspect=self._models[1].label,
            graph=evidence.graph(blank=unrelated),
            proof=proof,
            optimizer=self._cure(written_error or 0.0) if self._optimizer_fails else None,
        )
        if not unrelated:
            report = with_exhibit(report, ledger, evidence, self._options.accumulates)
        return self._options.adviser(ledger, report) if self._options.adviser else report

    def _untraced(self) -> list[Untraced]:
        sides = zip(self._models, self._flows, ("golden", "suspect"), strict=True)
        found = []
        for model, flow, role in sides:
            if getattr(model, "compiled", None):
                self._options.progress(f"Running the compiled {role}", 0, 0)
                self._notes.append(f"The {role}'s steps were compared uncompiled, and its outputs as compiled.")
            found.append(run_untraced(model, flow, role, self._setup.padding, self._options.tolerance))
        return found

    def _cure(self, written_error: float) -> dict[str, Any] | None:
        from layerglass.runtimes.onnx.passes import find_cure

        self._options.progress("Switching optimizer passes off", 0, 0)
        model: Any = self._models[1]
        rounding = None if self._flows[1].is_float32 else written_error
        return find_cure(model, self._feeds[1].arguments, self._suspect.outputs(), rounding)

    def _as_run(self) -> dict[str, Any] | None:
        run_optimized = getattr(self._models[1], "run_optimized", None)
        if run_optimized is None:
            return None
        if random_draws(self._flows[1]):
            self._notes.append("The suspect draws random numbers, so ONNX Runtime's optimizations were not checked.")
            return None
        self._options.progress("Running the optimized graph", 0, 0)
        try:
            return run_optimized(self._feeds[1].arguments)
        except StepError as error:
            self._optimizer_fails = True
            self._notes.append(f"Its nodes run one by one, but ONNX Runtime cannot run the whole suspect: {error}")
            return None

    def _optimizer_culprits(
        self, ledger: Ledger, as_run: dict[str, Any], written_error: float, error: float
    ) -> list[Culprit]:
        from layerglass.diagnosis.optimized import drift, optimizer_culprits

        if ledger.breaks:
            if np.isfinite(error) and error < written_error / 2:
                self._notes.append(
                    "On this provider ONNX Runtime computes that step in float32, which hides the fault."
                )
            return []
        moved = drift(self._suspect.outputs(), as_run)
        # In low precision the two runs round differently, by about as much as either differs from the golden.
        rounds_only = not self._flows[1].is_float32 and error <= 1.5 * written_error
        if moved <= FLOAT32_FLOOR or rounds_only:
            return []
        try:
            model: Any = self._models[1]
            culprits = optimizer_culprits(
                model, self._feeds[1].arguments, as_run, self._setup, self._ignored, self._options.explainer
            )
            self._optimizer_fails = bool(culprits)
            return culprits
        except (StepError, LayerglassError) as failure:
            self._optimizer_fails = True
            ledger.unverified += list(as_run) if error > max(1.5 * written_error, 100 * FLOAT32_FLOOR) else []
            self._notes.append(f"Optimizing changes the outputs, and the optimized graph cannot be traced: {failure}")
            return []

    def _unpaired(self, pairs: list[OutputPair]) -> list[str]:
        parts = []
        for side, role in enumerate(("golden", "suspect")):
            paired = {pair[side] for pair in pairs}
            if alone := [name for name in (self._golden, self._suspect)[side].graph.outputs if name not in paired]:
                parts.append(f"the {role}'s output {some(alone)}, with no partner")
        return parts


def _shared_inputs(golden: Trace, suspect: Trace, feeds: list[Feeds]) -> dict[int, int]:
    theirs = {feeds[1].origins.get(name): value for name, value in suspect.graph.inputs.items()}
    origins = {value: feeds[0].origins.get(name) for name, value in golden.graph.inputs.items()}
    return {value: theirs[origin] for value, origin in origins.items() if origin and origin in theirs}


def _padding(feeds: Feeds) -> Array | None:
    """The real positions, if an input is a mask of ones with some zeros after or before them."""
    for name, mask in feeds.arguments.items():
        if "attention_mask" in f"{name} {feeds.origins.get(name)}".lower() and is_numeric(mask) and mask.ndim == 2:
            real = mask == 1
            if (real | (mask == 0)).all() and real.any() and not real.all():
                return real
    return None
