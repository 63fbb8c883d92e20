"""`--advise`: rank the layers, choose what to keep in float, and try that out.

Layers are taken by their share of the error for each weight, until the error is a margin below the target. The margin
grows if the error varies much between the rows of the batch. Where activations are stored in low precision, a layer
brings the nodes that read its result with it.

Each build corrects the next choice, and the cheapest one that is good enough wins. One more build, with nothing kept,
checks that the settings are the suspect's. Static quantization is built with the suspect's own ranges. A float16 model
runs both as the provider runs it and with every node rounded, and the larger error counts. Under other settings the
shares give only an order, so the size of the choice is found by bisection.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from layerglass.base.errors import LayerglassError
from layerglass.base.printing import percent
from layerglass.diagnosis.advice.choice import cheapest, growing_choices, remaining, weight_of
from layerglass.diagnosis.advice.measuring import ErrorMeter, Sample
from layerglass.diagnosis.advice.shares import Layer, measure_layers
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.pipeline import diagnose
from layerglass.locating.replay.log import ReplayLog
from layerglass.report.result import Report
from layerglass.runtimes.abilities import Requantizing
from layerglass.runtimes.low_precision import LowPrecision, Recipe, list_source
from layerglass.runtimes.model import Model
from layerglass.runtimes.trace import StepError

MARGIN = 0.9
"""The search aims this far below the target, since other inputs give a somewhat different error."""
_WIDEST_MARGIN = 0.7
_MOST_BUILDS = 6
_SAME_MODEL = 0.1
_WORTH_A_CHANGE = 0.5
"""Other settings are advised if they need no more than this share of the weights in float."""
_REFUSALS = {
    "match": "the models agree to float32 rounding",
    "diverged": "a fault does not come from low precision. Fix it first, or set it aside with --ignore",
    "inconclusive": "the comparison is inconclusive",
}


class _NoAdviceError(Exception):
    pass


class _Build(NamedTuple):
    recipe: Recipe
    keep: list[str]
    error: float


def advised(
    models: Sequence[Model],
    inputs: Any,
    sets: Sequence[Any],
    options: Options,
    target: float | None,
    report: Report | None,
) -> Report:
    """The report on `inputs`, with advice that rests on all of `sets`. `report` is that report, if there is one yet."""
    adviser = _Adviser(models, options)
    report = report or adviser.add_sample(inputs)
    try:
        if report.verdict not in ("noise", "degraded"):
            raise _NoAdviceError(_REFUSALS[report.verdict])
        if report.sweep:
            trials = [trial for trial in report.sweep["trials"] if trial["varied"] == "given"]
            for own, trial in zip(sets, trials, strict=True):
                if trial["error"] is not None:
                    adviser.add_sample(own)
        advice = adviser.advice(target)
    except _NoAdviceError as reason:
        return dataclasses.replace(report, notes=[*report.notes, f"No advice on precision: {reason}."])
    return dataclasses.replace(report, advice=advice, notes=[*report.notes, *adviser.notes])


class _Adviser:
    def __init__(self, models: Sequence[Model], options: Options) -> None:
        self._golden, self._suspect = models
        self._options = options
        self._samples: list[Sample] = []
        self._errors: list[float] = []
        self._layers: dict[frozenset[str], Layer] = {}
        self._weights: dict[str, int] = {}
        self._recipe: Recipe | None = None
        self._recalibrate = False
        self._why_no_advice = "no layer that rounds changes the floating outputs"
        self.notes: list[str] = []

    def add_sample(self, inputs: Any) -> Report:
        options = dataclasses.replace(self._options, adviser=functools.partial(self._measure, inputs))
        return diagnose(self._golden, self._suspect, inputs, options)

    def _measure(self, inputs: Any, log: ReplayLog, report: Report) -> Report:
        golden = log.replay.golden.trace
        if report.verdict not in ("noise", "degraded") or not report.output_error:
            return report
        if golden.quantization:
            self._why_no_advice = "the golden is quantized. Make the float model the golden"
            return report
        suspect, flow = self._suspect, log.replay.suspect
        low = suspect.low_precision(flow) if isinstance(suspect, Requantizing) else LowPrecision(flow)
        try:
            layers = measure_layers(log, low, functools.partial(self._options.progress, "Ranking layers"))
        except StepError as error:
            self._why_no_advice = f"the suspect's steps do not run again ({error})"
            return report
        if not (total := sum(layer.energy for layer in layers)):
            return report
        for layer in layers:
            known = self._layers.setdefault(layer.needs, Layer(layer.part, layer.needs))
            known.energy += layer.energy / total * report.output_error**2
            known.error = max(known.error, layer.error)
        causes = [step.cause for step in report.contributors if step.cause and step.cause.kind == "calibration"]
        self._recalibrate |= bool(causes)
        self._scheme, self._keyword = str(low.scheme), low.keyword
        self._weights |= low.weights
        if isinstance(suspect, Requantizing):
            self._recipe = self._recipe or suspect.recipe(low, self._golden)
        padding = log.replay.padding if log.excused_padding else None
        self._samples.append(Sample(inputs, golden.outputs(), log.pairs, padding))
        self._errors.append(report.output_error)
        return report

    def advice(self, target: float | None) -> dict[str, Any]:
        if not self._samples:
            raise _NoAdviceError(self._why_no_advice)
        total = sum(layer.energy for layer in self._layers.values())
        self._shares = {needs: layer.energy / total for needs, layer in self._layers.items()}
        before = math.sqrt(total / len(self._errors))
        outcome = self._built(target) or self._estimated(before, target or before / 2)
        ranked = sorted(self._layers.values(), key=lambda layer: -layer.energy)
        return {
            "scheme": self._scheme,
            "recalibrate": self._recalibrate,
            "changed": {},
            "unchanged": None,
            **outcome,
            "reached": outcome["error_after"] <= outcome["target"],
            "weights_kept": weight_of(outcome["keep"], self._weights),
            "weights": sum(self._weights.values()),
            "layers": [self._entry(layer) for layer in ranked],
        }

    def _entry(self, layer: Layer) -> dict[str, Any]:
        figures = {"share": self._shares[layer.needs], "error": layer.error}
        return {**layer.part._asdict(), **figures, "needs": self._in_order(layer.needs)}

    def _in_order(self, kept: frozenset[str]) -> list[str]:
        return [name for name in self._weights if name in kept]

    def _estimated(self, before: float, target: float) -> dict[str, Any]:
        most = (MARGIN * target / before) ** 2 if before > target else math.inf
        kept = cheapest(self._shares, self._weights, most)
        after, keep = before * math.sqrt(remaining(self._shares, kept)), self._in_order(kept)
        errors = {"target": target, "error_before": before, "error_after": after}
        return {**errors, "verified": False, "keep": keep, "code": list_source(self._keyword, keep) if keep else None}

    def _built(self, target: float | None) -> dict[str, Any] | None:
        golden, suspect, recipe = self._golden, self._suspect, self._recipe
        if not isinstance(suspect, Requantizing):
            return None
        if recipe is None:
            self.notes.append(
                "To have the advice built and run, compare the file that the quantizer or converter read, "
                "in which every node needs a name, with the file that it wrote."
            )
            return None
        meter = ErrorMeter((golden, suspect), recipe, self._samples, self._options.mapping)
        try:
            before = meter.error_of(suspect)
            # Half of an error is only as certain as that error.
            margin = MARGIN if target else min(MARGIN, max(1 - 2 * meter.uncertainty(), _WIDEST_MARGIN))
            target = target or before / 2
            plain = _Build(recipe, [], before)
            if before > target:
                plain = self._search(meter, recipe, before, margin * target)
        except (StepError, LayerglassError) as error:
            self.notes.append(f"{recipe.runtime} could not build or run the advised model: {error}")
            return None

        def described(build: _Build) -> dict[str, Any]:
            code = build.recipe.code(build.keep) if build.keep or build.recipe is not recipe else None
            weights = weight_of(build.keep, self._weights)
            return {"keep": build.keep, "weights_kept": weights, "error_after": build.error, "code": code}

        outcome = {"target": target, "error_before": before, "verified": True}
        if before <= target or not (best := self._with_other_settings(meter, plain, target, margin * target)):
            return outcome | described(plain)
        changed = {key: text == "True" for key, text in best.recipe.settings.items() if text != recipe.settings[key]}
        return outcome | described(best) | {"changed": changed, "unchanged": described(plain)}

    def _with_other_settings(self, meter: ErrorMeter, plain: _Build, target: float, aim: float) -> _Build | None:
        best = plain
        for recipe in plain.recipe.finer():
            weights = weight_of(best.keep, self._weights)
            if best.error <= target and not weights:
                break
            most = _WORTH_A_CHANGE * weights if best.error <= target else math.inf
            with contextlib.suppress(StepError, LayerglassError):  # An old opset has no scales per channel.
                best = (
                    self._cheapest_build(meter, recipe, growing_choices(self._shares, self._weights, most), aim) or best
                )
        return None if best is plain else best

    def _cheapest_build(
        self, meter: ErrorMeter, recipe: Recipe, choices: Sequence[frozenset[str]], aim: float
    ) -> _Build | None:
        """The shares are those of the suspect's settings. Under others they give an order, but no forecast."""

        @functools.cache
        def built(kept: frozenset[str]) -> _Build:
            return _Build(recipe, self._in_order(kept), meter.error_keeping(self._in_order(kept), recipe))

        def is_enough(kept: frozenset[str]) -> bool:
            return built(kept).error <= aim

        if not is_enough(choices[-1]):
            return None
        return built(choices[bisect.bisect_left(choices, True, hi=len(choices) - 1, key=is_enough)])

    def _search(self, meter: ErrorMeter, recipe: Recipe, before: float, aim: float) -> _Build:
        """Errors are taken to add up in squares. They do so only roughly, so each build corrects the next guess."""
        self._options.progress("Building the advised model", 0, 0)
        tried: dict[frozenset[str], float] = {frozenset(): meter.error_keeping([], recipe)}
        if not abs(tried[frozenset()] - before) <= _SAME_MODEL * before:
            self.notes.append(
                f"With nothing more kept in float, the advice's settings give {percent(tried[frozenset()])} where "
                f"the suspect has {percent(before)}: it was made in another way."
            )
        most = min((aim / (tried[frozenset()] or aim)) ** 2, 0.99)
        for _ in range(_MOST_BUILDS):
            if (kept := cheapest(self._shares, self._weights, most)) in tried:
                break
            tried[kept] = error = meter.error_keeping(self._in_order(kept), recipe)
            if not error:
                break
            left = remaining(self._shares, kept)
            most = min(left * (aim / error) ** 2 * (1 if error < aim else MARGIN), 0.99)
        del tried[frozenset()]

        def merit(kept: frozenset[str]) -> tuple[float, int, int]:
            return max(tried[kept], aim), weight_of(kept, self._weights), len(kept)

        best = min(tried, key=merit)
        return _Build(recipe, self._in_order(best), tried[best]) if tried[best] < before else _Build(recipe, [], before)
