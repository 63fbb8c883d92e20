"""Runs both models on one input, and compares their outputs alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, is_numeric, widened
from layerglass.base.backports import StrEnum
from layerglass.base.distance import without_padding
from layerglass.base.errors import LayerglassError, one_line
from layerglass.diagnosis.options import Options
from layerglass.locating.fitness import assess
from layerglass.locating.output_kinds import Origin, origin_of
from layerglass.locating.outputs import Outputs, output_errors, pair_outputs
from layerglass.locating.overrides import Ignored
from layerglass.report.result import Output
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.inputs.nesting import leaves
from layerglass.runtimes.model import Model
from layerglass.runtimes.trace import StepError, Trace


class TrialStatus(StrEnum):
    AGREES = "agrees"
    DIFFERS = "differs"
    """By more than the given input's error accounts for, or in shape."""
    DEGRADED = "degraded"
    """No step is at fault, but the outputs are not fit for use."""
    FAILS = "fails"
    """The golden runs and the suspect does not."""
    DECLINED = "declined"
    """The suspect declares a shape that the input lacks."""
    REFUSED = "refused"
    """The golden does not run, or gives NaN."""


@dataclass(slots=True)
class Trial:
    varied: str
    label: str
    inputs: Any
    size: int | None = None
    real: Array | None = None
    status: TrialStatus = TrialStatus.AGREES
    error: float | None = None
    """That of the worst output; infinite if one has the wrong size."""
    reason: str | None = None
    failure: BaseException | None = None
    verdict: str | None = None
    """Once it has been diagnosed."""
    activations: tuple[int, int] = (0, 0)
    """The elements that the busier model computes, in all and in its largest tensor."""
    outputs: list[Output] = field(default_factory=list)
    shortfall: str | None = None
    """Why the outputs are not fit for use."""

    @property
    def elements(self) -> int:
        return sum(math.prod(tensor.shape) for _, tensor in leaves("", self.inputs))

    @property
    def is_wrong(self) -> bool:
        return self.status in (TrialStatus.DIFFERS, TrialStatus.FAILS)

    @property
    def golden_ran(self) -> bool:
        return self.status is not TrialStatus.REFUSED


class TrialRunner:
    """Runs trials on the two models, and remembers what earlier trials showed about them."""

    def __init__(self, models: Sequence[Model], options: Options) -> None:
        self._models = models
        self._mapping = options.mapping
        self._ignored = Ignored(options.ignore)
        self.limits = options.limits
        self.partners = dict(options.mapping)
        """Outputs that are known to pair."""
        self._deploys: bool | None = None  # False if the suspect cannot run as deployed, whatever the input.

    def measure(self, trial: Trial) -> None:
        """Leaves the status at AGREES if the trial has an error, which only the caller can judge."""
        golden, suspect = self._models
        step = TrialStatus.REFUSED
        try:
            alone = self._fits(golden, trial.inputs)
            try:
                feeds = [own.arguments for own in fit_inputs(self._models, trial.inputs, self._mapping)[0]]
            except LayerglassError as misfit:
                if alone is not None:
                    golden.trace(alone, False)
                    step = TrialStatus.DECLINED
                raise misfit
            runs = [golden.trace(feeds[0], False)]
            expected = runs[0].outputs()
            if any(_has_nan(tensor, trial.real) for tensor in expected.values()):
                raise LayerglassError(f"{golden.label}: it gives NaN")
            step = TrialStatus.FAILS
            runs.append(suspect.trace(feeds[1], False))
            # Each shows faults that the other hides: overflows in float16, and wrong fusions.
            forms = [runs[1].outputs(), *self._deployed(feeds[1])]
        except (LayerglassError, StepError) as error:
            trial.status, trial.reason, trial.failure = step, one_line(error, 400), error
            return
        trial.activations = max(map(_activations, runs))
        flow = functools.cache(lambda: Dataflow(golden, feeds[0], False, runs[0]))
        errors = [self._error(expected, outputs, trial) for outputs in forms[:-1]]
        trial.error = max([*errors, self._error(expected, forms[-1], trial, lambda name: origin_of(flow(), name))])

    def _deployed(self, feeds: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The first input has had a diagnosis, which reports a suspect that does not run as deployed."""
        try:
            found = [] if self._deploys is False else [self._models[1].run(feeds)]
        except StepError:
            if self._deploys:
                raise
            found = []
        self._deploys = bool(found)
        return found

    def _fits(self, model: Model, inputs: Any) -> dict[str, Any] | None:
        try:
            return fit_inputs([model], inputs, self._mapping)[0][0].arguments
        except LayerglassError:
            return None

    def _error(
        self,
        expected: Mapping[str, Any],
        outputs: Mapping[str, Any],
        trial: Trial,
        origin: Callable[[str], Origin] | None = None,
    ) -> float:
        """With `origin`, the outputs are those that users get, and the trial takes their figures."""
        sides = Outputs.of(expected), Outputs.of({k: x for k, x in outputs.items() if not self._ignored.names(k)})
        pairs = [pair for pair in pair_outputs(*sides, self.partners) if self.partners.get(pair.golden) == pair.suspect]
        total, each = output_errors(*sides, pairs, trial.real)
        if origin:
            fitness = assess(*sides, pairs, (total, each), self.limits, trial.real, origin)
            trial.outputs, trial.shortfall = fitness.outputs, fitness.shortfall
        errors = [0.0]
        for pair in pairs:
            shapes = sides[0].shapes[pair.golden], sides[1].shapes[pair.suspect]
            if math.prod(shapes[0]) != math.prod(shapes[1]):
                trial.reason = f"the output {pair.suspect} has the shape {list(shapes[1])}, not {list(shapes[0])}"
                return math.inf
            errors.append(each[pair.suspect] or 0.0)
        return max(errors)


def _has_nan(tensor: Any, real: Array | None) -> bool:
    if not is_numeric(tensor):
        return False
    kept = None if real is None else without_padding(tensor, real)
    return bool(np.isnan(widened(tensor if kept is None else kept)).any())


def _activations(run: Trace) -> tuple[int, int]:
    shapes: list[Any] = [value.shape for value in run.graph.values if value.shape and not value.constant]
    sizes = [math.prod(shape) for shape in shapes]
    return sum(sizes), max(sizes, default=0)
