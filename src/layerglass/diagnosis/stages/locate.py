"""Stage 2: replays the golden on the suspect's tensors, to find the steps that rounding does not explain."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

from layerglass.base.arrays import FLOAT32_FLOOR, Array
from layerglass.base.printing import first_few
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.stages.run import Runs
from layerglass.locating.fitness import Fitness, assess
from layerglass.locating.output_kinds import origin_of
from layerglass.locating.outputs import Outputs, output_errors, pair_outputs
from layerglass.locating.overrides import Ignored, mapped_values
from layerglass.locating.replay.ignored_inputs import ignored_by_golden
from layerglass.locating.replay.lockstep import Setup, replay_in_step
from layerglass.locating.replay.log import ReplayLog
from layerglass.locating.replay.random_draws import outputs_on_shared_draws
from layerglass.locating.replay.step_results import StepResults
from layerglass.runtimes.dataflow import Dataflow

_CORRELATED = 0.5
"""Outputs that differ by less come from related models: independent ones differ by about 1.4."""

_FEWEST_MATRICES = 3


@dataclass(slots=True)
class Located:
    setup: Setup
    log: ReplayLog
    results: StepResults
    padding: Array | None
    """The real positions, if the errors leave out the others."""
    mismatch: str | None = None
    """Why the two models cannot be compared at all."""
    expected: Outputs | None = None
    """The golden's traced outputs, on the suspect's random draws. None if it cannot take those."""
    traced_error: float | None = None
    error: float | None = None
    """Between the runs as deployed."""
    each: dict[str, float | None] = dataclasses.field(default_factory=dict)
    """The same for each of the suspect's outputs."""
    fitness: Fitness = dataclasses.field(default_factory=Fitness)


def locate(runs: Runs, options: Options) -> Located:
    own, theirs = Outputs.of_run(runs.golden.trace), Outputs.of_run(runs.suspect.trace)
    first_error, _ = output_errors(own, theirs, pair_outputs(own, theirs, runs.partners), None)
    setup = Setup(
        inputs=runs.shared_inputs,
        outputs=runs.partners,
        mapped=mapped_values(runs.golden, runs.suspect, options.mapping),
        tolerance=options.tolerance,
        padding=runs.padding,
        # A suspect that shows only its outputs has no layers that could agree.
        may_be_unrelated=(first_error is None or first_error > _CORRELATED) and not _is_closed(runs.suspect),
        progress=lambda done, total: options.progress("Comparing", done, total),
    )
    found = _replayed(runs, setup, options)
    if found.padding is not None and not found.log.faults and not found.results.rounds:
        error, _ = output_errors(own, theirs, found.log.pairs, found.padding)
        if (error or 0) > 100 * FLOAT32_FLOOR:  # What differs at the padded positions reaches the real ones.
            found = _replayed(runs, dataclasses.replace(setup, padding=None), options)
    found.mismatch = _mismatch(runs, found.log)
    _measure_outputs(runs, found, own, theirs, options)
    return found


def _is_closed(flow: Dataflow) -> bool:
    return flow.trace.kernels == [None]


def _replayed(runs: Runs, setup: Setup, options: Options) -> Located:
    log = replay_in_step(runs.golden, runs.suspect, setup)
    padding = setup.padding if log.excused_padding else None
    return Located(setup, log, StepResults(log, Ignored(options.ignore)), padding)


def _mismatch(runs: Runs, log: ReplayLog) -> str | None:
    origins = [feeds.origins for feeds in runs.feeds]
    if (log.faults or log.gave_up) and (names := ignored_by_golden(runs.golden, runs.suspect, origins)):
        return (
            f"The golden ignores the suspect's input {first_few(names)}, so the two compute different things. "
            "Name the part of the golden that the suspect was made from, or pair the inputs with --map."
        )
    if _look_unrelated(log):
        return (
            "No layer with weights gives the same result in both models. "
            "Check that they are versions of one model, and that both have their weights loaded."
        )
    return None


def _look_unrelated(log: ReplayLog) -> bool:
    if log.gave_up:
        return True
    if log.weights_agree or not log.may_be_unrelated or not log.faults or log.breaks:
        return False
    same_build = any(fault.constant is not None for fault in log.faults)
    return len(log.matrices) >= (_FEWEST_MATRICES if same_build else _FEWEST_MATRICES - 1)


def _measure_outputs(runs: Runs, found: Located, own: Outputs, theirs: Outputs, options: Options) -> None:
    log = found.log
    found.expected = outputs_on_shared_draws(log.replay) if log.random_differs else own
    if log.random_differs:
        runs.notes.append("The models draw different random numbers; the golden was given the suspect's.")
    if found.expected is None:
        found.each = {pair.suspect: None for pair in log.pairs}
    else:
        own = found.expected
        found.error, found.each = output_errors(own, theirs, log.pairs, found.padding)
        found.traced_error = found.error
    if not log.random_differs and any(side.outputs for side in runs.deployed):
        own, theirs = (
            Outputs.of(s.outputs) if s.outputs else x for s, x in zip(runs.deployed, (own, theirs), strict=True)
        )
        found.error, found.each = output_errors(own, theirs, log.pairs, found.padding)
    # Where float32 rounding alone tips a choice, the suspect's outputs are as right as the golden's.
    is_tie = bool(log.flipped) and runs.suspect.is_float32 and not found.results.rounds and options.tolerance is None
    limits = dataclasses.replace(options.limits, has_defaults=not (found.results.waived or is_tie))
    origin = functools.partial(origin_of, runs.golden)
    found.fitness = assess(own, theirs, log.pairs, (found.error, found.each), limits, runs.padding, origin)
    if options.judge_outputs:
        found.fitness = dataclasses.replace(options.judge_outputs(limits), meanings=found.fitness.meanings)
