"""The steps without a fault that do the outputs most harm, and the causes of that harm.

A weight's rounding, and a dynamic quantizer's, counts for the step that computes with it. A quantizer with a stored
scale counts for the step whose result it rounds. A table of positions counts where it is made. The calls of one line of
code in one module are one step. With several outputs, the first that is not fit for use counts.

For a degraded model of under a billion weights, or with `--advise`, the search may cost 30 runs of the suspect.
Otherwise it gets about a tenth of a second.
A cause is given only if its simulated repair takes two thirds of the harm away.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools

from layerglass.base.arrays import Array
from layerglass.diagnosis.harm.floats import narrow_float
from layerglass.diagnosis.harm.injection import Changes, Injector
from layerglass.diagnosis.harm.meter import Meter
from layerglass.diagnosis.harm.places import Place, places_of, precision_of
from layerglass.diagnosis.harm.ranking import Group, most_harmful
from layerglass.diagnosis.harm.scales import calibration, shared_scale
from layerglass.diagnosis.stages.locate import Located
from layerglass.locating.noise.unrounded import Unrounded
from layerglass.locating.replay.step_results import CONTRIBUTORS
from layerglass.report.contributors import HARM_MEASURES, harm_text
from layerglass.report.result import Cause, Step
from layerglass.runtimes.trace import StepError

_GLANCE = 100_000_000
"""The work to spend on outputs that are fit for use, in the units of `Dataflow.cost`: about a tenth of a second."""
_FEWEST_RUNS = 6
"""A search that cannot afford this many whole runs would not get down to one step."""
_MOST_RUNS = 30
"""For outputs that are not fit for use. A small model gets `_THOROUGH` if that is more."""
_THOROUGH = 10 * _GLANCE
_EXPLAINED = 3
"""How many of the first contributors get trials."""
_MATTERS = 0.1
"""No cause is looked for at a step that does less than this share of the worst step's harm."""
_LEFT = 1 / 3
"""A repair shows a cause if it leaves no more than this share of the harm."""


def contributors(located: Located, real: Array | None, explains: bool) -> list[Step]:
    """Worst first. Where the harm cannot be measured, or only at too high a cost, by their own errors."""
    unmeasured, exact = located.results.contributors(), located.log.exact
    if exact is None or not isinstance(exact.suspect, Unrounded):
        return unmeasured
    if not explains and _FEWEST_RUNS * exact.suspect.total_cost() > _GLANCE:
        return unmeasured
    if not (meter := Meter(located, real)).outputs:
        return unmeasured
    try:
        found = _Search(Injector(exact.suspect, meter.outputs), meter, explains).ranked(located)
    except StepError:
        return unmeasured
    # A step that keeps its rounding in the exact trace has no error to put back.
    kept = {exact.suspect.steps[step].name for step in exact.suspect.kept} - {step.node for step in found}
    rest = [step for step in unmeasured if step.node in kept]
    is_worse = found and rest and meter.distance(meter.golden) > (found[0].harm or 0)
    return (rest + found if is_worse else found + rest)[:CONTRIBUTORS] or unmeasured


class _Search:
    def __init__(self, injector: Injector, meter: Meter, explains: bool) -> None:
        self._injector, self._meter, self._explains = injector, meter, explains
        self._budget = max(_THOROUGH, _MOST_RUNS * injector.cost_of_a_run) if explains else _GLANCE

    def ranked(self, located: Located) -> list[Step]:
        injector = self._injector
        places = [place for place in places_of(injector) if located.results.is_verified(place.step)]
        harms = most_harmful(places, self._harm_of, CONTRIBUTORS, lambda: injector.spent < self._budget)
        order = sorted(places, key=lambda place: (-harms.get(place, -1), -place.error))[:CONTRIBUTORS]
        steps = []
        for rank, place in enumerate(order):
            step = located.results.step(place.step, place.error, precision_of(injector.rounded, place))
            if (harm := harms.get(place)) is not None:
                is_tried = self._explains and rank < _EXPLAINED and harm >= _MATTERS * harms[order[0]] > 0
                cause = self._cause(place, harm) if is_tried else None
                step = dataclasses.replace(step, harm=harm, measure=self._meter.measure, cause=cause)
            steps.append(step)
        return steps

    def _harm_of(self, group: Group) -> float:
        return self._harm(self._injector.rounding(step for place in group for step in place.steps))

    def _harm(self, changes: Changes) -> float:
        return self._meter.harm(self._injector.run(changes))

    @functools.cached_property
    def _total(self) -> float:
        return self._harm(self._injector.rounding(self._injector.sizes))

    def _cause(self, place: Place, harm: float) -> Cause | None:
        measure = self._meter.measure
        trials = (find(self._injector, place) for find in (calibration, shared_scale, narrow_float))
        with contextlib.suppress(StepError):
            for trial in itertools.chain.from_iterable(trials):
                before = self._total if trial.unrepaired is None else self._harm(trial.unrepaired)
                if before >= _LEFT * harm and (after := self._harm(trial.repaired)) < _LEFT * before:
                    what = f"the outputs' {HARM_MEASURES[measure]}" if trial.unrepaired is None else "its harm"
                    outcome = f"{what} goes from {harm_text(before, measure)} to {harm_text(after, measure)}"
                    details = {**trial.details, "before": before, "after": after}
                    return Cause(kind=trial.kind, text=f"{trial.text} {trial.repair}, {outcome}.", details=details)
        return None
