"""Public bug reports with a known cause, each rebuilt as a tiny pair of models. The code and the words are ours.

A case counts if the first culprit is at the true place, and none lies elsewhere. Its cause is printed beside the true
one, and is not judged: read them.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import layerglass
from faults.reported import exports, language_models, ports, precision, training
from faults.reported.case import Case
from faults.reported.parts import distance, first_output
from faults.trial import Outcome, Trial, false_alarm, states_cause


def trials() -> Iterator[Trial]:
    return trials_in(exports, language_models, ports, precision, training)


def trials_in(*modules: ModuleType) -> Iterator[Trial]:
    """Each public function of these modules makes one case."""
    for module in modules:
        for name, function in list(vars(module).items()):
            if inspect.isfunction(function) and function.__module__ == module.__name__ and not name.startswith("_"):
                yield Trial(name, functools.partial(_run, function))


def _run(make: Callable[[Path], Case], folder: Path) -> Outcome:
    torch.manual_seed(0)
    case = make(folder)
    report, control = (
        layerglass.diff(case.golden, one, case.inputs, **case.options) for one in (case.suspect, case.control)
    )
    wrong = _misplaced(case, report.to_dict())
    effect = functools.partial(_effect, case)
    return Outcome(wrong, false_alarm(control.to_dict()), [report, control], case.truth, states_cause(report), effect)


def _effect(case: Case) -> str:
    effect = case.effect or (
        lambda one: distance(first_output(case.golden, case.inputs), first_output(one, case.inputs))
    )
    return f"real effect: {effect(case.suspect):.2g}, control {effect(case.control):.2g}"


def _misplaced(case: Case, report: Mapping[str, Any]) -> str:
    is_coarse = case.too_coarse and report["verdict"] == "degraded"
    steps = report["contributors"][:1] if is_coarse else report["culprits"]
    places = [" ".join(step.get(key) or "" for key in ("module", "golden_module", "node", "stage")) for step in steps]
    if not places:
        return f"{report['verdict']}, with no culprit"
    any_layer = [re.sub(r"\d+", r"\\d+", re.escape(true)) for true in case.where + case.also]
    first = any(true in places[0] for true in case.where)
    others = all(any(true in one for one in places) for true in case.also)
    innocent = [one for one in places if not any(re.search(true, one) for true in any_layer)]
    return "" if first and others and not innocent else f"blamed {places[:4]}, planted in {case.where + case.also}"
