"""Tries the inputs, picks the one to diagnose, and adds what was tried to its report."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.errors import LayerglassError
from layerglass.base.printing import counted
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.pipeline import diagnose
from layerglass.diagnosis.sweep import variations
from layerglass.diagnosis.sweep.base_input import BaseInput, tensors_of
from layerglass.diagnosis.sweep.dimensions import BATCH, Dimension
from layerglass.diagnosis.sweep.distribution import distribution, figures_of, severity
from layerglass.diagnosis.sweep.failures import crash_report, fixed_size
from layerglass.diagnosis.sweep.sizes import try_sizes
from layerglass.diagnosis.sweep.trials import Trial, TrialRunner, TrialStatus
from layerglass.locating.verdict import FAULTLESS, PASSING
from layerglass.report.result import Report
from layerglass.runtimes.inputs.fitting import given_inputs
from layerglass.runtimes.model import Model

GIVEN = "given"
_FLOAT32_OUTPUT = 1e-5
_MARGIN = 2.0
"""An error counts once it is this many times one that a diagnosis has explained."""
_MOST_DIAGNOSES = 8


def search(models: Sequence[Model], sets: Mapping[str, Any], options: Options, vary: bool) -> tuple[Report, Any]:
    """The report on the smallest input that fails, or else on the worst of those given; and that input."""
    with np.errstate(all="ignore"):
        return _Search(models, options).run(sets, vary)


class _Search:
    def __init__(self, models: Sequence[Model], options: Options) -> None:
        self._models = models
        self._options = options
        self._runner = TrialRunner(models, options)
        self._trials: list[Trial] = []
        self._reports: dict[int, Report] = {}
        self._explained = _FLOAT32_OUTPUT / _MARGIN
        self._explained_along: dict[str, float] = {}
        self._fixed: list[dict[str, Any]] = []
        self._notes: list[str] = []

    def run(self, sets: Mapping[str, Any], vary: bool) -> tuple[Report, Any]:
        named = {label: given_inputs(self._models, inputs, self._notes) for label, inputs in sets.items()}
        given = [Trial(GIVEN, label, x, real=variations.real_positions(tensors_of(x))) for label, x in named.items()]
        first = self._baseline(given)
        for trial in given:
            self._try(trial)
        if misfit := next(
            (trial for trial in given if trial.status in (TrialStatus.REFUSED, TrialStatus.DECLINED)), None
        ):
            self._notes.append(f"{misfit.label} was left out: {misfit.reason}.")
        chosen = first if first.verdict in ("diverged", "inconclusive") else self._smallest_failure(first)
        if chosen is None and vary:
            self._vary(first)
            chosen = self._smallest_failure(first)
        elif vary:
            self._notes.append("The input was not varied, since the models do not agree on it as it is.")
        if chosen is None:
            chosen = self._worst_unfit(first) or max(
                given, key=lambda trial: (trial.error is not None, severity(trial))
            )
        return self._finished(chosen, first), chosen.inputs

    def _baseline(self, given: list[Trial]) -> Trial:
        """Diagnose the smallest given input that both models run on, which shows what rounding alone does."""
        failures = []
        for trial in sorted(given, key=lambda trial: trial.elements):
            try:
                report = self._diagnose(trial)
            except LayerglassError as error:
                failures.append(LayerglassError(f"{trial.label}: {error}") if given[1:] else error)
                continue
            self._runner.partners.update({output.golden: output.suspect for output in report.outputs})
            self._runner.measure(trial)
            if trial.shortfall and report.verdict in PASSING:  # An ignored fault makes them differ.
                self._runner.limits = dataclasses.replace(self._runner.limits, has_defaults=False)
            if report.verdict in FAULTLESS:
                self._explained = max(self._explained, _error_of(trial))
            return trial
        raise failures[0]

    def _try(self, trial: Trial) -> Trial:
        self._options.progress("Trying other inputs", 0, 0)
        if trial.error is None:
            self._runner.measure(trial)
        self._trials.append(trial)
        self._judge(trial)
        return trial

    def _judge(self, trial: Trial) -> None:
        if trial.error is None:
            return
        explained = max(self._explained, self._explained_along.get(trial.varied, 0.0))
        wrong = trial.verdict == "diverged" or (trial.verdict is None and not trial.error <= _MARGIN * explained)
        if wrong or trial.verdict == "inconclusive":
            trial.status = TrialStatus.DIFFERS
        elif trial.verdict == "degraded" or (trial.verdict is None and trial.shortfall):
            trial.status = TrialStatus.DEGRADED
        else:
            trial.status = TrialStatus.AGREES

    def _worst_unfit(self, first: Trial) -> Trial | None:
        """The user's own inputs come first. No build is made for values far out of range, so those do not count."""
        for trial in sorted(self._trials, key=lambda trial: (trial.varied == GIVEN, severity(trial)), reverse=True):
            if trial.status is TrialStatus.DEGRADED and trial.varied != variations.MAGNITUDE:
                verdict = self._examine(trial, first).verdict
                self._judge(trial)
                if verdict not in PASSING:
                    return trial
        if any(trial.status is TrialStatus.DEGRADED for trial in self._trials):
            self._notes.append("The outputs are not fit for some scaled values, which do not decide the verdict.")
        return None

    def _vary(self, first: Trial) -> None:
        base = BaseInput(self._models, first.inputs, self._options.mapping)
        changes = (*variations.paddings(base.tensors), *variations.other_tokens(base.tensors, base.limits))
        contents = [(base.tensors, variation) for variation in changes]
        for dimension in base.dimensions:
            self._resize(base, dimension, first)
            if dimension.name == BATCH and dimension.size == 1:  # One row's mask may be used for all.
                pair = dimension.at(base.tensors, 2)
                contents += [(pair, variation) for variation in variations.paddings(pair, ", in batch 2")]
        contents += [(base.tensors, variation) for variation in variations.magnitudes(base.tensors)]
        for before, variation in contents:
            if name := base.one_sided_change(before, variation.tensors, variation.real):
                self._notes.append(f"Only one of the models takes {name}, so no input that changes it was tried.")
            else:
                self._try(Trial(variation.varied, variation.label, base.inputs(variation.tensors), real=variation.real))
        if not any(trial.varied != GIVEN and trial.error is not None for trial in self._trials):
            self._notes.append("The sweep found no other input that both models run on.")

    def _resize(self, base: BaseInput, dimension: Dimension, first: Trial) -> None:
        @functools.cache
        def attempt(size: int) -> Trial:
            tensors = dimension.at(base.tensors, size)
            label, real = f"{dimension.name} {size}", variations.real_positions(tensors)
            return self._try(Trial(dimension.name, label, base.inputs(tensors), size, real))

        affordable = try_sizes(dimension, first, attempt)
        trials = [trial for trial in self._trials if trial.varied == dimension.name]
        exported = any(spec.shape is not None for spec in self._models[1].input_specs())
        fixed = fixed_size(dimension, trials, exported)
        if fixed:
            self._fixed.append(fixed)
        elif not affordable and (ran := [trial.size or 0 for trial in trials if trial.error is not None]):
            self._notes.append(f"No {dimension.name} beyond {max(*ran, dimension.size)} was tried, to save memory.")
        if not fixed and not exported:
            self._accept_size_limit(dimension, trials)

    def _accept_size_limit(self, dimension: Dimension, trials: list[Trial]) -> None:
        """PyTorch code has no way to declare its sizes but to raise an error beyond them."""
        longest = max([dimension.size, *(trial.size or 0 for trial in trials if trial.error is not None)])
        beyond = [trial for trial in trials if trial.status is TrialStatus.FAILS and (trial.size or 0) > longest]
        for trial in beyond:
            trial.status = TrialStatus.DECLINED
        if beyond:
            self._notes.append(f"The suspect takes no {dimension.name} beyond {longest}, though the golden does.")

    def _smallest_failure(self, first: Trial) -> Trial | None:
        for count in range(_MOST_DIAGNOSES):
            suspects = [trial for trial in self._trials if trial.is_wrong and trial.verdict is None]
            # In low precision a fault can hide within the margin, so the worst input is looked at in any case.
            worst = max((trial for trial in self._trials if trial.error is not None), key=_error_of, default=first)
            if not suspects and worst.verdict is None and _error_of(worst) > _FLOAT32_OUTPUT:
                suspects = [worst]
            if not suspects:
                break
            trial = min(suspects, key=_size_order) if count < _MOST_DIAGNOSES // 2 else max(suspects, key=_error_of)
            if self._examine(trial, first).verdict == "diverged":
                self._judge(trial)
                return trial
            if trial.verdict != "inconclusive" and math.isfinite(_error_of(trial)):
                self._explained_along[trial.varied] = max(self._explained_along.get(trial.varied, 0), _error_of(trial))
            for other in self._trials:
                self._judge(other)
        # Amplified rounding is to be expected of values far out of range, and says nothing of the suspect.
        unsettled = [trial for trial in self._trials if trial.is_wrong and trial.varied != variations.MAGNITUDE]
        return min(unsettled, key=_size_order, default=None)

    def _examine(self, trial: Trial, first: Trial) -> Report:
        if id(trial) in self._reports:
            return self._reports[id(trial)]
        report, failure = None, None
        try:
            report = self._diagnose(trial)
        except LayerglassError as error:
            if trial.status is not TrialStatus.FAILS:
                raise
            failure = error
        if report is None or (trial.status is TrialStatus.FAILS and report.verdict != "diverged"):
            crash = crash_report(report or self._reports[id(first)], trial, self._models[1], failure)
            self._reports[id(trial)], trial.verdict = crash, crash.verdict
        return self._reports[id(trial)]

    def _diagnose(self, trial: Trial) -> Report:
        self._reports[id(trial)] = report = diagnose(self._models[0], self._models[1], trial.inputs, self._options)
        trial.verdict = report.verdict
        return report

    def _finished(self, chosen: Trial, first: Trial) -> Report:
        report = self._examine(chosen, first)
        self._judge(chosen)
        culprits, headline = report.culprits, report.headline
        compared = sum(trial.error is not None or trial.is_wrong for trial in self._trials)
        if chosen.is_wrong and self._trials[1:]:
            headline = f"With {chosen.label}: {headline[0].lower()}{headline[1:]}"
        elif report.verdict == "degraded" and compared > 1:
            unfit = sum(trial.status is TrialStatus.DEGRADED for trial in self._trials)
            headline = f"With {chosen.label}: {headline[0].lower()}{headline[1:]}"
            headline += f" The outputs are not fit on {unfit} of {compared} inputs."
        elif report.verdict in PASSING and compared > 1:
            headline += f" No fault shows on {counted(compared - 1, 'other input')}."
        fixed = next((entry for entry in self._fixed if entry["dimension"] == chosen.varied), None)
        if fixed and culprits:
            explanation = f"{fixed['explanation']} {culprits[0].explanation}"
            culprits = [dataclasses.replace(culprits[0], explanation=explanation), *culprits[1:]]
        sweep = {
            "diagnosed": chosen.label,
            "shapes": {name: list(tensor.shape) for name, tensor in tensors_of(chosen.inputs).items()},
            "fixed_sizes": self._fixed,
            "trials": [_entry(trial) for trial in self._trials],
            "distribution": distribution([trial for trial in self._trials if trial.varied == GIVEN]),
        }
        notes = list(dict.fromkeys(self._notes + report.notes))
        return dataclasses.replace(report, headline=headline, culprits=culprits, notes=notes, sweep=sweep)


def _error_of(trial: Trial) -> float:
    return math.inf if trial.status is TrialStatus.FAILS else trial.error or 0.0


def _size_order(trial: Trial) -> tuple[bool, int]:
    """Scaled values come last, as the least like real inputs."""
    return trial.varied == variations.MAGNITUDE, trial.elements


def _entry(trial: Trial) -> dict[str, Any]:
    return {
        "varied": trial.varied,
        "input": trial.label,
        "size": trial.size,
        "outcome": trial.status.value,
        "error": trial.error,
        **figures_of(trial),
        "verdict": trial.verdict,
        "reason": trial.reason,
    }
