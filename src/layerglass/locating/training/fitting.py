"""Finds the rule that an optimizer really follows, from its weights and gradients before and after each update."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerglass.base.arrays import FLOAT32_OUTPUT, FLOAT32_ROUNDOFF, Array
from layerglass.base.distance import norm
from layerglass.formats.capture.training import Group
from layerglass.locating.training.rules import Rule, State, declared_rule, directions, fields_of, named_kind

Rules = dict[int, Rule]
"""By step, since a schedule changes the settings."""

_OUTLIERS = 256
"""One element in so many may be off: a sign can flip where two terms cancel."""
_RANGES = {"eps": (-16.0, 0.0), "weight_decay": (-7.0, 4.0)}
"""As powers of ten. The other numbers lie below 1, and are searched by their distance from it."""
_CHOICES: dict[str, tuple[Any, ...]] = {"eps_place": (0, 1, 2), "steps_ahead": (0, 1)}
_GOLDEN_RATIO = 0.6180339887498949


@dataclass(slots=True)
class Track:
    """One parameter through consecutive updates."""

    name: str
    start: State
    roundoff: float
    state_roundoff: float
    is_matrix: bool
    steps: list[int] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    weights: list[Array] = field(default_factory=list)
    gradients: list[Array] = field(default_factory=list)
    updates: list[Array] = field(default_factory=list)

    def declared(self, kind: str | None = None) -> Rules:
        return {step: declared_rule(group, kind) for step, group in zip(self.steps, self.groups, strict=True)}

    def directions(self, rules: Rules) -> Iterator[Array]:
        return directions([rules[step] for step in self.steps], self.weights, self.gradients, self.start)

    def rounding(self, at: int) -> float:
        """Storing the new weight rounds it about twice, and a kernel has its own errors on the update."""
        relative = max(FLOAT32_OUTPUT, 4 * self.state_roundoff)
        return 1.5 * self.roundoff * norm(self.weights[at]) + relative * norm(self.updates[at]) + 1e-30

    def misfits(self, rules: Rules) -> list[float]:
        """For each step, what the rules leave unexplained, over what rounding explains."""
        found = []
        for at, direction in enumerate(self.directions(rules)):
            left = np.square(self.updates[at] - rules[self.steps[at]].lr * direction)
            if outliers := left.size // _OUTLIERS:
                left = np.partition(left, -outliers)[:-outliers]
            misfit = math.sqrt(left.sum()) / self.rounding(at)
            found.append(misfit if misfit < math.inf else 1e150)
        return found

    def error(self, rules: Rules, at: int) -> float:
        expected = rules[self.steps[at]].lr * list(self.directions(rules))[at]
        return norm(self.updates[at] - expected) / (norm(expected) or norm(self.updates[at]) or 1.0)


def misfit(tracks: Sequence[Track], rules: Rules) -> float:
    return max(max(track.misfits(rules)) for track in tracks)


def _score(tracks: Sequence[Track], rules: Rules) -> float:
    return math.hypot(*(each for track in tracks for each in track.misfits(rules)))


def with_field(rules: Rules, name: str, value: Any) -> Rules:
    return {step: rule._replace(**{name: value}) for step, rule in rules.items()}


def followed_rules(tracks: Sequence[Track], guesses: Sequence[Rules]) -> Rules | None:
    """Rules that reproduce the updates: one of the guesses, or one with a single change. The tracks share steps."""
    if found := next((guess for guess in guesses if misfit(tracks, guess) <= 1), None):
        return found
    first = tracks[0]
    named = named_kind(first.groups[0])
    others = [] if named else [first.declared(kind) for kind in ("Adam", "Lion", "RMSprop", "SGD", "Adagrad")]
    if named in (None, "SGD") and len({rule.lr for rule in first.declared().values()}) > 1:
        others.append(with_field(first.declared("SGD"), "lr_in_momentum", True))
    others += [with_field(rules, "decoupled", True) for rules in others if next(iter(rules.values())).weight_decay]
    tried: list[Rules] = []
    for guess in (*guesses, *others):
        if guess in tried:
            continue
        tried.append(guess)
        best: tuple[float, Rules] | None = None
        for rules in (guess, *_changes(tracks, guess)):
            if misfit(tracks, rules) <= 1 and (best is None or 2 * _score(tracks, rules) < best[0]):
                best = _score(tracks, rules), rules
        if best:
            return best[1]
    return None


def _changes(tracks: Sequence[Track], rules: Rules) -> Iterator[Rules]:
    """Switches come first, since they have no number to bend."""
    rule = next(iter(rules.values()))
    names = fields_of(rule.kind)
    for name in names:
        if isinstance(value := getattr(rule, name), bool) or name in _CHOICES:
            yield from (with_field(rules, name, other) for other in _CHOICES.get(name, (not value,)) if other != value)
    for name in names:
        if type(getattr(rule, name)) is float and name != "lr":
            yield _with_best(tracks, rules, name)
    if not rule.weight_decay:
        yield _with_best(tracks, with_field(rules, "decoupled", not rule.decoupled), "weight_decay")
    yield _with_best_rates(tracks, rules)


def _with_best(tracks: Sequence[Track], rules: Rules, name: str) -> Rules:
    def value(power: float) -> float:
        return 10**power if name in _RANGES else 1 - 10**power

    def score(number: float) -> float:
        return _score(tracks, with_field(rules, name, number))

    grid = np.linspace(*_RANGES.get(name, (-6.0, 0.0)), 25).tolist()
    at = int(np.argmin([score(value(power)) for power in grid]))
    low, high = grid[max(at - 1, 0)], grid[min(at + 1, len(grid) - 1)]
    inner = [high - _GOLDEN_RATIO * (high - low), low + _GOLDEN_RATIO * (high - low)]
    scores = [score(value(power)) for power in inner]
    for _ in range(30):
        if scores[0] < scores[1]:
            high = inner[1]
            inner = [high - _GOLDEN_RATIO * (high - low), inner[0]]
            scores = [score(value(inner[0])), scores[0]]
        else:
            low = inner[0]
            inner = [inner[1], low + _GOLDEN_RATIO * (high - low)]
            scores = [scores[1], score(value(inner[1]))]
    best = value(inner[0])
    # People write round numbers, so the roundest that fits as well is the likeliest.
    rounded = (0.0, *(float(f"{best:.{digits}g}") for digits in range(1, 7)))
    enough = 1.2 * scores[0] + 0.05
    return with_field(rules, name, next((number for number in rounded if score(number) <= enough), best))


def _with_best_rates(tracks: Sequence[Track], rules: Rules) -> Rules:
    """An update is proportional to its learning rate, so each step's can be read off."""
    found = dict(rules)
    each = [list(track.directions(rules)) for track in tracks]
    for at, step in enumerate(tracks[0].steps):
        direction = np.concatenate([steps[at] / track.rounding(at) for steps, track in zip(each, tracks, strict=True)])
        update = np.concatenate([track.updates[at] / track.rounding(at) for track in tracks])
        if (size := float(direction @ direction)) and abs(
            (rate := float(direction @ update) / size) - rules[step].lr
        ) > (0.5 / math.sqrt(size) + FLOAT32_ROUNDOFF * abs(rate)):
            found[step] = rules[step]._replace(lr=float(f"{rate:.6g}"))
    return found


def fewest_changes(tracks: Sequence[Track], expected: Rules, followed: Rules) -> Rules:
    """`followed`, without those of its differences from `expected` that the updates do not show."""
    enough = 1.5 * _score(tracks, followed) + 0.05
    for name in Rule._fields[1:]:
        reverted = {step: rule._replace(**{name: getattr(expected[step], name)}) for step, rule in followed.items()}
        if reverted != followed and _score(tracks, reverted) <= enough:
            followed = reverted
    return followed
