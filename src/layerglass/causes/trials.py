"""Tries the hypotheses on each culprit, and keeps one only if it reproduces what the suspect did."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from layerglass.base.files import strict
from layerglass.causes import table
from layerglass.causes.patterns import describe
from layerglass.causes.scene import Guess, Hypothesis, Scene
from layerglass.causes.segment import Budget, OutOfWorkError
from layerglass.causes.staging import Stage
from layerglass.graph.operators import Op
from layerglass.locating.anchors import Replay
from layerglass.locating.replay.blame import Finding
from layerglass.report.result import Cause, Culprit
from layerglass.runtimes.trace import StepError

_LEAST_WORK = 600_000_000
_MOST_FAILURES = 6
_SIDE_BY_SIDE = 40
_CLEARLY_BETTER = 0.8


@dataclass(slots=True)
class _Fault:
    culprit: Culprit
    findings: list[Finding]
    steps: set[int]
    """The golden's steps on which its cause was shown."""


def find_causes(
    replay: Replay, groups: list[list[Finding]], culprits: list[Culprit], own: Sequence[Hypothesis] = ()
) -> tuple[list[Culprit], list[list[Finding]]]:
    """Culprits with one cause in one place become one, as do their findings. `own` hypotheses come first."""
    work = max(_LEAST_WORK, 2 * replay.golden.total_cost())
    faults: list[_Fault] = []
    failures = 0
    for group, culprit in zip(groups, culprits, strict=True):
        fault = _Fault(culprit, group, set())
        if group[0].origin and failures < _MOST_FAILURES:  # Failing is what costs.
            _explain(fault, Stage(replay, group, Budget(work)), own, replay)
            failures += fault.culprit.cause is None
        if same := next((earlier for earlier in faults if _is_same(earlier, fault)), None):
            repeats = dict.fromkeys((*same.culprit.repeats, culprit.node, *culprit.repeats))
            same.culprit = dataclasses.replace(same.culprit, repeats=[x for x in repeats if x != same.culprit.node])
            same.findings, same.steps = same.findings + group, same.steps | fault.steps
        else:
            faults.append(fault)
    return [fault.culprit for fault in faults], [fault.findings for fault in faults]


def _is_same(first: _Fault, second: _Fault) -> bool:
    cause = first.culprit.cause
    if cause is None or cause != second.culprit.cause:
        return False
    # Queries and keys are turned side by side.
    beside = cause.kind.startswith("rotary") and second.findings[0].step - first.findings[-1].step < _SIDE_BY_SIDE
    return bool(first.steps & second.steps) or (beside and first.culprit.module == second.culprit.module)


def _explain(fault: _Fault, stage: Stage, own: Sequence[Hypothesis], replay: Replay) -> None:
    with contextlib.suppress(OutOfWorkError):
        for hypothesis, scene in _trials(stage, own):
            if guess := _best(hypothesis, scene):
                cause = Cause(kind=guess.kind, text=guess.text, details=strict(dict(guess.details)))
                fault.culprit = dataclasses.replace(fault.culprit, cause=cause, explanation=guess.text)
                fault.findings[0].explained = scene.extent
                fault.findings[0].predicted = guess.result if guess.reference is None else None
                fault.steps = {operation.step for operation in scene.golden.operations}
                return
    if stage.narrow:
        fault.culprit = dataclasses.replace(fault.culprit, pattern=describe(stage.narrow, replay.padding))


def _trials(stage: Stage, own: Sequence[Hypothesis]) -> Iterator[tuple[Hypothesis, Scene]]:
    def each(hypotheses: Sequence[Hypothesis], scenes: Sequence[Scene]) -> Iterator[tuple[Hypothesis, Scene]]:
        return ((hypothesis, scene) for hypothesis in hypotheses for scene in scenes)

    if own:
        yield from each(own, stage.near + stage.wide)
    if stage.narrow and stage.narrow.weights:  # The weight alone is known to explain it.
        if stage.canonical is Op.MUL and stage.narrow.weights[0].golden.ndim > 1:
            yield from each(table.TABLES, stage.wide)
        yield from each(table.WEIGHTS, [stage.narrow])
        yield from each(table.installed(), [stage.narrow])
        return
    yield from each(table.FUNCTIONS, stage.wide + stage.near)
    yield from each(table.OPERATORS, stage.near)
    yield from each(table.installed(), stage.near + stage.wide)
    yield from each(table.WEIGHTS, stage.near[:2])
    yield from each(table.OPERATORS, stage.wide)


def _best(hypothesis: Hypothesis, scene: Scene) -> Guess | None:
    """Rounding can let a near miss through, so there a later guess of the same hypothesis may do better."""
    best, limit = None, scene.noise
    with contextlib.suppress(StepError):
        for guess in hypothesis(scene):
            if (remaining := scene.remaining(guess.result, guess.reference)) <= limit:
                best, limit = guess, _CLEARLY_BETTER * remaining
                if not scene.rounds or not remaining or scene.weights:
                    break
    return best
