"""Compares the two runs' updates directly: for an optimizer whose rule is not known, or with statistics only.

That works only while the gradients agree, and it must allow for how much an optimizer amplifies their rounding.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import FLOAT32_OUTPUT, Array
from layerglass.base.distance import norm
from layerglass.base.printing import percent
from layerglass.formats.capture.training import Group
from layerglass.locating.recorded.measure import JUMP
from layerglass.locating.training.findings import fault, figure, only, some
from layerglass.locating.training.fitting import Track
from layerglass.locating.training.parameters import apart, fitted
from layerglass.report.result import Culprit

_HOW_IT_RUNS = ("foreach", "fused", "capturable", "differentiable", "initial_lr", "step")
_STEADY = 0.25
_AMPLIFIED = 0.05
"""An optimizer that works in bfloat16 inside, as Muon does, makes this much of the least difference."""


class _Update(NamedTuple):
    name: str
    expected: Array
    found: Array
    weight: Array
    previous: Array
    """The golden's update in the step before."""
    rounding: float
    noise: float
    """The largest error of its gradients and weights so far."""
    groups: tuple[Group, Group]
    is_matrix: bool

    def exceeds(self, allowed: float) -> bool:
        return norm(self.found - self.expected) > allowed * norm(self.expected) + 2 * self.rounding


def compare_updates(
    pairs: Sequence[tuple[Track, Track]], clean: Mapping[int, float]
) -> tuple[dict[int, float], Culprit | None]:
    errors = {}
    noises = [0.0] * len(pairs)
    noise = 0.0
    kept: list[Any] = [True] * len(pairs)
    for step in sorted({step for own, _ in pairs for step in own.steps} & clean.keys()):
        noise, updates = max(noise, clean[step]), []
        for index, (own, theirs) in enumerate(pairs):
            if step in own.steps:
                at = own.steps.index(step)
                noises[index] = max(noises[index], noise, apart(own.gradients[at], theirs.gradients[at]))
                rounding = own.rounding(at) + theirs.rounding(at)
                kept[index] &= _is_steady(own.gradients[at], theirs.gradients[at])
                previous = own.updates[at - 1] if at else np.zeros_like(own.updates[at])
                tensors = [x[kept[index]] for x in (own.updates[at], theirs.updates[at], theirs.weights[at], previous)]
                groups = own.groups[at], theirs.groups[at]
                updates.append(_Update(theirs.name, *tensors, rounding, noises[index], groups, own.is_matrix))  # type: ignore[call-arg]
        errors[step] = apart(*_joined(updates)[:2])
        if found := _fault(updates, noise):
            return errors, dataclasses.replace(found, step=step)
    return errors, None


def _is_steady(golden: Array, suspect: Array) -> Array:
    """False where a gradient is mostly rounding, as for a key's bias. An optimizer may scale that to a full update."""
    return np.abs(suspect - golden) <= _STEADY * np.abs(golden)


def _joined(updates: Sequence[_Update]) -> list[Array]:
    return [np.concatenate([update[column] for update in updates]) for column in (1, 2, 3, 4)]


def _amplified(noise: float) -> float:
    """An update that is the gradient's sign flips for a share of the elements as large as the gradient's error."""
    return max(_AMPLIFIED, 4 * math.sqrt(noise)) if noise else 0.0


def _fault(updates: Sequence[_Update], noise: float) -> Culprit | None:
    off = [update for update in updates if update.exceeds(max(FLOAT32_OUTPUT, JUMP * update.noise))]
    told = [update for update in off if changed_settings(*update.groups)]
    if not off:
        return None
    off = told or off
    expected, found, weights, previous = _joined(off)
    error, names = apart(expected, found), [update.name for update in off]
    is_few = 2 * len(off) <= len(updates)
    subject = f"The update of {some(names)}" if is_few else "The update"
    changes = changed_settings(*off[0].groups)
    said = "; ".join(f"{key} is {theirs} where the golden's is {own}" for key, (own, theirs) in changes.items())
    said = f" By the optimizer's settings, {said}." if said else ""
    place, floor = only(names) if is_few else None, math.hypot(*(update.rounding for update in off))
    for kind, basis in (("learning_rate", expected), ("weight_decay", weights), ("momentum", previous)):
        (amount,), left = fitted(found - expected, [basis])
        if found.size < 8 or left > max(
            (0.5 if told and noise > FLOAT32_OUTPUT else 0.1) * norm(found - expected), floor
        ):
            continue
        if kind == "learning_rate":
            text = f"{subject} is {figure(1 + amount)} times the golden's, as with another learning rate.{said}"
        elif kind == "momentum":
            text = f"{subject} differs by {figure(amount)} times the previous update, as with another momentum.{said}"
        else:
            text = f"{subject} differs by {figure(amount)} times the weights, as with another weight decay.{said}"
        return fault("optimizer", text, error, kind, place, factor=amount)
    matrices = [update for update in updates if update.is_matrix]  # Sums hide the elements that are all rounding.
    if told or apart(*_joined(matrices or updates)[:2]) > _amplified(noise) or not noise:
        text = f"{subject} differs by {percent(error)} although the weights and gradients agree.{said}"
        return fault("optimizer", text, error, None, place)
    return None


def _shown(setting: object) -> object:
    return float(f"{setting:.7g}") if isinstance(setting, float) else setting


def changed_settings(golden: Group, suspect: Group) -> dict[str, tuple[object, object]]:
    own, theirs = golden.settings, suspect.settings
    idle = () if own.get("weight_decay") or theirs.get("weight_decay") else ("decoupled_weight_decay",)
    keys = [key for key in own if key in theirs and key not in (*_HOW_IT_RUNS, *idle)]
    changes: dict[str, tuple[object, object]] = {
        key: (_shown(own[key]), _shown(theirs[key]))
        for key in keys
        if np.shape(own[key]) != np.shape(theirs[key]) or not np.allclose(own[key], theirs[key], 1e-6, 0)
    }
    if {golden.optimizer, suspect.optimizer} == {"Adam", "AdamW"} and not idle and not changes:
        changes["the class"] = golden.optimizer, suspect.optimizer
    return changes
