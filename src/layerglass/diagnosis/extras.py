"""Compares two live models, with the optional extras: a sweep of inputs, advice on precision, and reproducers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.pipeline import diagnose
from layerglass.report.result import Report
from layerglass.runtimes.model import Model


@dataclass(frozen=True, slots=True)
class Extras:
    sweep: bool = False
    save_input: Path | None = None
    advise: bool = False
    target_error: float | None = None
    repro: Path | None = None

    def __post_init__(self) -> None:
        target = self.target_error
        if target is not None and not (isinstance(target, Real) and 0 < target < math.inf):
            raise LayerglassError(f"the target error is {target!r}; give a relative error such as 0.01")
        if self.save_input and self.save_input.suffix.lower() != ".npz":
            raise LayerglassError(f"{self.save_input}: inputs are saved as .npz; end the name with that")

    def refuse_for_recordings(self) -> None:
        if self != Extras():
            raise LayerglassError(
                "a recording cannot run again; leave out the options for sweeps, advice and reproducers"
            )


def compare_models(models: Sequence[Model], sets: Mapping[str, Any], options: Options, extras: Extras) -> Report:
    inputs, report = next(iter(sets.values())), None
    folder = None
    if extras.repro:
        from layerglass.diagnosis.repro.folder import ReproFolder

        folder = ReproFolder(extras.repro)
    if extras.sweep or len(sets) > 1:
        from layerglass.diagnosis.sweep.search import search

        report, inputs = search(models, sets, options, extras.sweep)
    if extras.advise or extras.target_error is not None:
        from layerglass.diagnosis.advice.adviser import advised

        report = advised(models, inputs, list(sets.values()), options, extras.target_error, report)
    if folder:
        report = folder.fill(lambda asked: diagnose(models[0], models[1], inputs, asked), options, report)
    report = report or diagnose(models[0], models[1], inputs, options)
    if extras.save_input:
        from layerglass.diagnosis.sweep.saving import save_inputs

        report = dataclasses.replace(report, notes=[*report.notes, save_inputs(models, inputs, extras.save_input)])
    return report
