"""Tries the hypotheses on each culprit, and keeps one only if it reproduces what the suspect did."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from layerglass.base.errors import described
from layerglass.base.files import strict
from layerglass.causes import table
from layerglass.causes.patterns import describe
from layerglass.causes.scene import Guess, Hypothesis, Scene
from layerglass.causes.scene_builder import SceneBuilder
from layerglass.causes.segment import Budget, OutOfWorkError
from layerglass.graph.operators import Op
from layerglass.locating.anchors import Replay
from layerglass.locating.replay.faults import Fault
from layerglass.report.result import Cause, Culprit
from layerglass.runtimes.trace import StepError

_LEAST_WORK = 600_000_000
_MOST_FAILURES = 6
_SIDE_BY_SIDE = 40
_CLEARLY_BETTER = 0.8


@dataclass(slots=True)
class _Diagnosed:
    culprit: Culprit
    faults: list[Fault]
    steps: set[int]
    """The golden's steps on which its cause was shown."""


def find_causes(
    replay: Replay, groups: list[list[Fault]], culprits: list[Culprit], own: Sequence[Hypothesis] = ()
) -> tuple[list[Culprit], list[list[Fault]]]:
    """Culprits with one cause in one place become one, as do their faults. `own` hypotheses come first."""
    work = max(_LEAST_WORK, 2 * replay.golden.total_cost())
    entries: list[_Diagnosed] = []
    failures = 0
    for group, culprit in zip(groups, culprits, strict=True):
        entry = _Diagnosed(culprit, group, set())
        if kind := group[0].shown:
            entry.culprit = dataclasses.replace(culprit, cause=Cause(kind=kind, text=culprit.explanation, details={}))
        elif group[0].origin and failures < _MOST_FAILURES:  # A search that finds nothing costs the most.
            _explain(entry, SceneBuilder(group[0].replay or replay, group, Budget(work)), own, replay)
            failures += entry.culprit.cause is None
        if same := next((earlier for earlier in entries if _is_same(earlier, entry)), None):
            repeats = dict.fromkeys((*same.culprit.repeats, culprit.node, *culprit.repeats))
            same.culprit = dataclasses.replace(same.culprit, repeats=[x for x in repeats if x != same.culprit.node])
            same.faults, same.steps = same.faults + group, same.steps | entry.steps
        else:
            entries.append(entry)
    return [entry.culprit for entry in entries], [entry.faults for entry in entries]


def _is_same(first: _Diagnosed, second: _Diagnosed) -> bool:
    cause = first.culprit.cause
    if cause is None or cause != second.culprit.cause:
        return False
    # Queries and keys are turned side by side.
    beside = cause.kind.startswith("rotary") and second.faults[0].step - first.faults[-1].step < _SIDE_BY_SIDE
    return bool(first.steps & second.steps) or (beside and first.culprit.module == second.culprit.module)


def _explain(entry: _Diagnosed, builder: SceneBuilder, own: Sequence[Hypothesis], replay: Replay) -> None:
    with contextlib.suppress(OutOfWorkError):
        for hypothesis, scene in _trials(builder, own):
            try:
                guess = _best(hypothesis, scene)
            except (ArithmeticError, LookupError, ValueError) as error:
                if hypothesis in own:
                    raise
                # Hypotheses meet tensors of every shape. One that breaks must not cost the culprit.
                warnings.warn(f"a possible cause could not be tested: {described(error)}", RuntimeWarning, stacklevel=1)
                continue
            if guess:
                cause = Cause(kind=guess.kind, text=guess.text, details=strict(dict(guess.details)))
                entry.culprit = dataclasses.replace(entry.culprit, cause=cause, explanation=guess.text)
                if guess.is_seen and (rounding := scene.remaining(guess.result, guess.reference)) < entry.culprit.error:
                    # With the fault gone, the rounding is measured and need not be simulated.
                    entry.culprit = dataclasses.replace(entry.culprit, expected=max(entry.culprit.expected, rounding))
                entry.faults[0].explained = scene.extent
                entry.faults[0].predicted = guess.result if guess.reference is None else None
                entry.steps = {operation.step for operation in scene.golden.operations}
                return
    if damaged := _damaged_weight(entry.faults[0]):
        name, damage = damaged
        cause = Cause(
            kind=damage.kind, text=f"The weight {name} {damage.text}.", details={"weight": name, **damage.details}
        )
        entry.culprit = dataclasses.replace(entry.culprit, cause=cause, explanation=cause.text)
    elif builder.narrow:
        entry.culprit = dataclasses.replace(entry.culprit, pattern=describe(builder.narrow, replay.padding))


def _damaged_weight(fault: Fault) -> tuple[str, Any] | None:
    """A weight that is fused on one side only has no counterpart in the replay, but its step reads it."""
    if fault.replay is None or not (flow := fault.replay.suspect).damage:
        return None
    static = [read for read in flow.reads[fault.step] if not flow.signal[read]]
    reads = [*static, *(read for step in flow.cone(static, (), static=True) for read in flow.reads[step])]
    weight = next((value for value in (fault.constant, *reads) if value in flow.damage), None)
    return None if weight is None else (flow.values[weight].name, flow.damage[weight])


def _trials(builder: SceneBuilder, own: Sequence[Hypothesis]) -> Iterator[tuple[Hypothesis, Scene]]:
    def each(hypotheses: Sequence[Hypothesis], scenes: Sequence[Scene]) -> Iterator[tuple[Hypothesis, Scene]]:
        return ((hypothesis, scene) for hypothesis in hypotheses for scene in scenes)

    if builder.has_wrong_sums:
        yield from each([*own, *table.INTEGER_SUMS], [builder.narrow] if builder.narrow else [])
        return
    if own:
        yield from each(own, builder.near + builder.wide)
    if builder.narrow and builder.narrow.weights:  # The weight alone is known to explain it.
        if builder.canonical is Op.MUL and builder.narrow.weights[0].golden.ndim > 1:
            yield from each(table.TABLES, builder.wide)
        yield from each(table.WEIGHTS, [builder.narrow])
        yield from each(table.installed(), [builder.narrow])
        return
    yield from each(table.FUNCTIONS, builder.wide + builder.near)
    yield from each(table.OPERATORS, builder.near)
    yield from each(table.installed(), builder.near + builder.wide)
    yield from each(table.WEIGHTS, builder.near[:2])
    yield from each(table.OPERATORS, builder.wide)


def _best(hypothesis: Hypothesis, scene: Scene) -> Guess | None:
    """Rounding can let a near miss through, so there a later guess of the same hypothesis may do better."""
    best, limit = None, scene.noise
    with contextlib.suppress(StepError):
        for guess in hypothesis(scene):
            if guess.reference is None and scene.spreads_nan:
                continue  # Any change to the golden that passes more of it on would seem to fit.
            remaining = scene.remaining(guess.result, guess.reference)
            if remaining <= limit or (guess.is_seen and best is None and scene.leaves_only_rounding(remaining)):
                best, limit = guess, _CLEARLY_BETTER * remaining
                if not scene.rounds or not remaining or scene.weights:
                    break
    return best
