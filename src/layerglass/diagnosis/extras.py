"""Compares two live models, with the optional extras: generation, a sweep, advice on precision, and reproducers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.pipeline import diagnose
from layerglass.locating.verdict import FAULTLESS, is_worse
from layerglass.report.result import Report
from layerglass.runtimes.abilities import Compiled, Decoding
from layerglass.runtimes.model import Model

MOST_TOKENS = 65_536
USUAL_TOKENS = 32
"""For a file of prompts, unless the user asks for another number."""


@dataclass(frozen=True, slots=True)
class Extras:
    sweep: bool = False
    save_input: Path | None = None
    advise: bool = False
    target_error: float | None = None
    repro: Path | None = None
    generate: int | None = None
    tokenizer: str | None = field(default=None, compare=False)
    """The hub name or folder of the one that spells the generated tokens, if it is not the models' own."""

    def __post_init__(self) -> None:
        count = self.generate
        if count is not None and (isinstance(count, bool) or not isinstance(count, Integral) or count < 1):
            raise LayerglassError(f"cannot generate {count!r} tokens; give a number such as 32")
        if count is not None and count > MOST_TOKENS:
            raise LayerglassError(f"cannot generate {count:,} tokens; the limit is {MOST_TOKENS:,}")
        target = self.target_error
        if target is not None and not (isinstance(target, Real) and 0 < target < math.inf):
            raise LayerglassError(f"the target error is {target!r}; give a relative error such as 0.01")
        if self.save_input and self.save_input.suffix.lower() != ".npz":
            raise LayerglassError(f"{self.save_input}: inputs are saved as .npz; end the name with that")

    def refuse_for_recordings(self) -> None:
        if self != Extras():
            raise LayerglassError(
                "a recording cannot run again; leave out the options for sweeps, advice, reproducers and generation"
            )


def compare_models(models: Sequence[Model], sets: Mapping[str, Any], options: Options, extras: Extras) -> Report:
    if extras.generate and options.backward:
        raise LayerglassError("decoding has no backward pass; leave out --generate or --backward")
    report, inputs = _Comparison(models, options, extras).run(sets)
    for name, other in models[1].others.items():
        if report.verdict in FAULTLESS:
            other.label = models[1].label
            plain = dataclasses.replace(extras, advise=False, target_error=None)
            found = _Comparison((models[0], other), dataclasses.replace(options, checks_names=False), plain).run(sets)
            if is_worse(found[0].verdict, report.verdict):
                note = f"This report is on {name}. The folder's other files give the verdict {report.verdict}."
                report, inputs = found
            else:
                note = f"{name} is a second build, which was compared too. Its verdict is {found[0].verdict}."
        else:
            note = f"{name} is a second build, which is compared once this one has no fault."
        report = dataclasses.replace(report, notes=[*report.notes, note])
    if extras.save_input:
        from layerglass.diagnosis.sweep.saving import save_inputs

        report = dataclasses.replace(report, notes=[*report.notes, save_inputs(models, inputs, extras.save_input)])
    return report


class _Comparison:
    """Each of its ways to compare gives a report, and the inputs that the report is about."""

    def __init__(self, models: Sequence[Model], options: Options, extras: Extras) -> None:
        self._models, self._options, self._extras = models, options, extras
        self._advises = extras.advise or extras.target_error is not None
        self._folder = None
        if extras.repro:
            from layerglass.diagnosis.repro.folder import ReproFolder

            self._folder = ReproFolder(extras.repro)

    def run(self, sets: Mapping[str, Any]) -> tuple[Report, Any]:
        if self._extras.generate:
            return self._generated(sets, self._extras.generate)
        report, inputs = self._one_pass(sets)
        return self._with_cache(report, inputs), inputs

    def _one_pass(self, sets: Mapping[str, Any]) -> tuple[Report, Any]:
        models, options, extras = self._models, self._options, self._extras
        inputs, report = next(iter(sets.values())), None
        if extras.sweep or len(sets) > 1:
            from layerglass.diagnosis.sweep.search import search

            report, inputs = search(models, sets, options, extras.sweep)
        if self._advises:
            from layerglass.diagnosis.advice.adviser import advised

            report = advised(models, inputs, list(sets.values()), options, extras.target_error, report)
        return self._reproduced(lambda asked: diagnose(models[0], models[1], inputs, asked), report), inputs

    def _with_cache(self, report: Report, inputs: Any) -> Report:
        models, suspect = self._models, self._models[1]
        if report.verdict not in FAULTLESS or self._options.backward or not isinstance(suspect, Decoding):
            return report
        if (decoder := suspect.decoder()) is None:
            return report
        from layerglass.diagnosis.generation.cache_check import with_cache_checked

        fills = self._extras.sweep
        return self._reproduced(lambda asked: with_cache_checked(report, models, decoder, inputs, asked, fills))

    def _generated(self, sets: Mapping[str, Any], count: int) -> tuple[Report, Any]:
        from layerglass.diagnosis.generation.generate import Generating, untraced

        generating, suspect = Generating(self._models, sets, count, self._extras.tokenizer), self._models[1]
        report = self._reproduced(generating.report)
        inputs, other = generating.inputs, report
        if report.verdict in FAULTLESS and (self._extras.sweep or self._advises):
            other, inputs = self._one_pass({"the prompt": inputs})
            other = self._with_cache(other, inputs)
            report = dataclasses.replace(report, sweep=other.sweep, advice=other.advice)
        elif report.verdict in FAULTLESS and count == 1:  # The first token is made without reading the cache.
            other = self._with_cache(report, inputs)
        elif isinstance(suspect, Compiled) and suspect.compiled_modules and _lacks_layer(report):
            other = diagnose(self._models[0], suspect, inputs, self._options)  # One pass looks inside compiled code.
        if is_worse(other.verdict, report.verdict) or (other.culprits and other is not report):
            report = dataclasses.replace(other, generation=untraced(report.generation))
        return report, inputs

    def _reproduced(self, compare: Callable[[Options], Report], earlier: Report | None = None) -> Report:
        if self._folder:
            return self._folder.fill(compare, self._options, earlier)
        return earlier or compare(self._options)


def _lacks_layer(report: Report) -> bool:
    return report.verdict == "inconclusive" or any(culprit.stage == "optimized" for culprit in report.culprits)
