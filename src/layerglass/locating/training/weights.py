"""The stage `weights`, and what else can be said of single parameters: which learn, and which the optimizer holds."""

from __future__ import annotations

import math
from operator import attrgetter

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR, Array, roundoff
from layerglass.base.distance import norm
from layerglass.base.printing import percent
from layerglass.formats.capture.training import SAMPLED
from layerglass.locating.recorded.measure import JUMP
from layerglass.locating.training.findings import fault, figure, only, some
from layerglass.locating.training.parameters import Pairing, Unit, apart, fitted, pooled
from layerglass.report.result import Culprit

START, AFTER = attrgetter("start"), attrgetter("after")
_CANCELLED = 1e-2
"""A gradient this much smaller than the largest of its module may be all rounding, as is that of a key's bias."""
_FEW = 4
_KINKS = 1e-2
"""What a few values that rounding puts across the kink of a ReLU may do to a gradient."""


def drift_of(pairing: Pairing) -> float:
    return pooled((own.whole(START), theirs.whole(START)) for own, theirs in pairing.pairs)


def starting_fault(pairing: Pairing) -> Culprit | None:
    off: dict[str, tuple[float, int, Array, Array]] = {}
    unequal = []
    for own, theirs in pairing.pairs:
        if (expected := own.whole(START)) is None:
            continue
        unit = max(roundoff(side.first.start.dtype) for side in (own, theirs) if side.first.start)
        allowed = max(FLOAT32_FLOOR, 2 * unit * (JUMP if own.run.summed else 1))
        copies = theirs.copies(START)
        wrong = [(error, rank, expected, x) for rank, x in copies.items() if (error := apart(expected, x)) > allowed]
        if wrong:
            off[theirs.name] = wrong[0]
        if any(apart(next(iter(copies.values())), other) > allowed for other in copies.values()):
            unequal.append(theirs.name)
    if not off:
        return _untied(pairing)
    name, (error, rank, expected, found) = next(iter(off.items()))
    if unequal:
        text = f"The replicas start apart: the ranks hold different values of {some(unequal)}. Broadcast them first."
        return fault("weights", text, error, "replicas", only(unequal), rank=rank)
    (factor,), left = fitted(found, [expected])
    if found.size > 2 and factor and left < 1e-2 * norm(found - expected):
        text = f"{name} starts at {figure(factor)} times the golden's values"
        text += f"; {some(list(off)[1:])} differ too." if len(off) > 1 else "."
        return fault("weights", text, error, "initial_weights", only(off), factor=factor)
    drawn = sum(bool(np.ptp(np.abs(x))) for own, _ in pairing.pairs if (x := own.whole(START, True)) is not None)
    if len(off) > max(2, drawn / 2):
        text = f"Most weights start apart ({some(off)}). Check the seed, and the checkpoint that is loaded."
        return fault("weights", text, drift_of(pairing))
    return fault("weights", f"The starting values of {some(off)} differ by {percent(error)}.", error, None, only(off))


def _untied(pairing: Pairing) -> Culprit | None:
    """A parameter that one run alone has, and that starts as a copy of another."""
    for index, (run, role, other) in enumerate(
        ((pairing.golden, "golden", "suspect"), (pairing.suspect, "suspect", "golden"))
    ):
        firsts = {name: next(iter(ranks.values())) for name, ranks in run.parameters.items()}
        for name in pairing.alone[index]:
            start = firsts[name].start
            twin = next((u.name for u in pairing.units[index] if u.first.start == start), None)
            if start and twin and len(firsts[name].shape) > 1 and np.ptp(start.values()):
                text = f"{name} and {twin} are tied in the {other}, but the {role} trains two copies."
                return fault("weights", text, math.nan, "tied_weights", name)
    return None


def learning_fault(pairing: Pairing) -> Culprit | None:
    """A parameter that gets a gradient in one run only."""
    for learner, other, roles in ((0, 1, ("golden", "suspect")), (1, 0, ("suspect", "golden"))):
        lacking = [
            pair
            for pair in pairing.counterparts
            if _has_gradient(pair[learner]) and not pair[other].terms and not _has_gradient(pair[other])
        ]
        frozen = [pair[1].name for pair in lacking if not pair[other].first.learns]
        if frozen:
            text = f"{some(frozen)}: frozen in the {roles[1]} (requires_grad is False), but trained in the {roles[0]}."
            return fault("backward", text, 1.0, "frozen", only(frozen), parameters=len(frozen))
        # Whether an expert is used at all depends on its tokens, so rounding can decide it.
        if (names := [pair[1].name for pair in lacking]) and not any("expert" in name for name in names):
            text = f"No gradient reaches {some(names)} in the {roles[1]}, as if a tensor were detached."
            return fault("backward", text, 1.0, "no_gradient", only(names), parameters=len(names))
    return None


def _has_gradient(unit: Unit) -> bool:
    gradient = unit.total if unit.terms else unit.whole(attrgetter("gradient"))
    return gradient is not None and bool(gradient.any()) and unit.first.learns


def membership_fault(pairing: Pairing) -> Culprit | None:
    for holder, other, roles in ((0, 1, ("golden", "suspect")), (1, 0, ("suspect", "golden"))):
        names = [
            pair[1].name
            for pair in pairing.counterparts
            if pair[holder].first.gradient and pair[other].group is None and _has_gradient(pair[other])
        ]
        if names:
            text = f"{some(names)}: left out of the {roles[1]}'s optimizer, so it is updated only in the {roles[0]}."
            return fault("optimizer", text, 1.0, "left_out", only(names), parameters=len(names))
    return None


def change_between(earlier: Pairing, later: Pairing) -> Culprit | None:
    """Weights that change after the optimizer's step, as by a clamp or a decay of the script's own."""
    moved: tuple[dict[str, float], dict[str, float]] = {}, {}
    for side in (0, 1):
        ends = {unit.key: unit.whole(AFTER) for unit in earlier.units[side]}
        for pair in later.counterparts:
            end, start = ends.get(pair[side].key), pair[side].whole(START)
            if end is not None and start is not None and end.size == start.size:
                dtype = pair[side].first.start.dtype  # type: ignore[union-attr]
                if roundoff(dtype) * (JUMP if later.golden.summed else 1) < (error := apart(end, start)) < math.inf:
                    moved[side][pair[1].name] = error
    if bool(moved[0]) == bool(moved[1]):
        return None
    names, role = (moved[1], "suspect") if moved[1] else (moved[0], "golden")
    text = f"Only the {role} changes {some(names)} again between the optimizer's step and the next forward pass."
    return fault("optimizer", text, max(names.values()), "changed_after_update", only(names))


def gradient_errors(pairing: Pairing, factor: float) -> dict[str, float]:
    """Of the sum of all backward passes. The suspect's loss is `factor` times the golden's."""
    pairs = [(own, theirs) for own, theirs in pairing.pairs if own.terms and theirs.terms]
    largest: dict[str, float] = {}
    for own, _ in pairs:
        module = own.name.rpartition(".")[0]
        largest[module] = max(largest.get(module, 0.0), _typical(own))
    floor = _CANCELLED * float(np.median(list(largest.values()) or 0))
    errors = {}
    for own, theirs in pairs:
        least = max(floor, largest[own.name.rpartition(".")[0]] * (1 if len(own.first.shape) < 2 else _CANCELLED))
        if math.prod(own.first.shape) <= _FEW:  # Its gradient is a long sum, which may come out near zero by chance.
            least = max(largest.values())
        size = max(own.size_of_terms, norm(own.total), least * _root_of_count(own))  # type: ignore[arg-type]
        errors[theirs.name] = norm(theirs.total / factor - own.total) / size if size else 0.0  # type: ignore[operator, arg-type]
    return errors


def _root_of_count(unit: Unit) -> float:
    return math.sqrt(min(math.prod(unit.first.shape), SAMPLED)) or 1.0


def _typical(unit: Unit) -> float:
    return unit.size_of_terms / _root_of_count(unit)


def summed_gradient_fault(pairing: Pairing, factor: float, noise: float) -> Culprit | None:
    """`noise` is the largest error that the calls showed. They may show none of the gradients of weights."""
    errors = gradient_errors(pairing, factor)
    allowed = max(10 * FLOAT32_FLOOR, JUMP * noise)
    off = [pair for pair in pairing.pairs if allowed < errors.get(pair[1].name, 0.0) < math.inf]
    if not off:
        return None
    names, error = [theirs.name for _, theirs in off][::-1], max(errors[theirs.name] for _, theirs in off)
    columns = zip(*((own.total, theirs.total / factor, theirs.whole(START)) for own, theirs in off), strict=True)  # type: ignore[operator]
    expected, found, weights = map(np.concatenate, columns)
    for kind, basis in (("penalty", weights), ("factor", expected)):
        (amount,), left = fitted(found - expected, [basis])
        if left < 0.05 * norm(found - expected) and found.size > 2:
            if kind == "factor":
                text = f"The gradient of {some(names)} is {figure(1 + amount)} times the golden's."
                return fault("backward", text, error, "gradient_factor", only(names), factor=1 + amount)
            role = "suspect" if amount > 0 else "golden"
            text = (
                f"The {role}'s loss holds an L2 penalty, a weight decay: it adds {figure(abs(amount))} times the "
                f"weights to the gradients of {some(names)}."
            )
            return fault("loss", text, error, "penalty", None, factor=amount)
    # A share of the values as large as the noise crosses a kink, and the calls' statistics do not show that.
    if noise and error < max(_KINKS, 3 * math.sqrt(noise) * pairing.golden.summed):
        return None
    text = f"The gradient of {some(names)} differs by {percent(error)}, although the gradient of the loss agrees."
    return fault("backward", text, error, None, names[0])
