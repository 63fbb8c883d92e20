"""How one run makes the gradients that its optimizer gets from those that its backward passes gave.

It should add them all up, times one factor. Whatever else it does is found on its own tensors, so no drift hides it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR, Array
from layerglass.base.distance import norm
from layerglass.base.printing import percent
from layerglass.formats.capture.training import BY_VALUE
from layerglass.locating.training.findings import figure
from layerglass.locating.training.parameters import Run, Unit, fitted

GRADIENT = attrgetter("gradient")
_COMPRESSED = 1e-2
"""Gradients may travel between ranks in 16 bits."""
_MOST_TERMS = 64
_MOST_RANKS = 4


@dataclass(slots=True)
class Reduction:
    scale: float = math.nan
    """Without the factor of clipping by norm."""
    kind: str | None = None
    """What it does besides adding up and scaling."""
    words: str = ""
    """That, as the rest of a sentence on the gradients."""
    names: list[str] = field(default_factory=list)
    error: float = 0.0


class _Copy(NamedTuple):
    """A parameter's gradient as one rank's optimizer gets it."""

    unit: Unit
    rank: int
    found: Array
    total: Array

    def left(self, scale: float) -> float:
        size = max(abs(scale) * self.unit.size_of_terms, norm(self.found))
        return norm(self.found - scale * self.total) / size if size else 0.0

    @property
    def allowed(self) -> float:
        return max(FLOAT32_FLOOR, 4 * self.unit.roundoff) * (4 if self.unit.run.summed else 1)

    def sum_of(self, wanted: Callable[[int, int], bool]) -> Array:
        return sum((term for key, term in self.unit.terms.items() if wanted(*key)), np.zeros_like(self.total))


def reduction_of(run: Run, units: Sequence[Unit]) -> Reduction:
    copies = [
        _Copy(unit, rank, found, unit.total)
        for unit in units
        if unit.total is not None and np.isfinite(unit.total).all()
        for rank, found in unit.copies(GRADIENT, unclipped=True).items()
        if np.isfinite(found).all()
    ]
    gains = [float(c.found @ c.total) / size for c in copies if (size := float(c.total @ c.total))]
    if not gains:
        return Reduction()
    scale = sorted(gains)[len(gains) // 2]
    off = [copy for copy in copies if copy.left(scale) > copy.allowed]
    if not off:
        return Reduction(scale)
    ranks = sorted({copy.rank for copy in off})[:_MOST_RANKS]
    shown = [copy for copy in off if copy.rank in ranks]
    error = max(copy.left(scale) for copy in off)
    names = list(dict.fromkeys(copy.unit.name for copy in off))
    for kind, words in _forms(run, shown, scale, len(off) < len(copies)):
        return Reduction(scale, kind, words, names, error)
    if error < _COMPRESSED * (4 if run.summed else 1):
        return Reduction(scale)
    words = f"differ by {percent(error)} from the sum of what the backward passes gave"
    return Reduction(scale, "other", words, names, error)


def _forms(run: Run, off: Sequence[_Copy], scale: float, is_part: bool) -> Iterator[tuple[str, str]]:
    """The explanations that reproduce these gradients, the plainest first."""
    last = len(run.first.losses) - 1

    def fit(*parts: Callable[[_Copy], Array]) -> list[float] | None:
        """The first rank's factors. Each rank has its own, since a script may clip by its own norm."""
        found = []
        for rank in dict.fromkeys(copy.rank for copy in off):
            own = [copy for copy in off if copy.rank == rank]
            target = np.concatenate([copy.found for copy in own])
            factors, left = fitted(target, [np.concatenate([part(copy) for copy in own]) for part in parts])
            wrong = norm(target - scale * np.concatenate([copy.total for copy in own]))
            if target.size <= len(parts) or left > min(4 * own[0].allowed * norm(target), wrong / 4):
                return None
            found.append(factors)
        return found[0]

    def total(copy: _Copy) -> Array:
        return copy.total

    def own(copy: _Copy) -> Array:
        return copy.sum_of(lambda rank, _: rank == copy.rank)

    def leftover(copy: _Copy) -> Array:
        return copy.unit.copies(attrgetter("leftover")).get(copy.rank, np.zeros_like(copy.total))

    def of_pass(number: int) -> Callable[[_Copy], Array]:
        return lambda copy: copy.sum_of(lambda _, other: other == number)

    def of_rank(number: int) -> Callable[[_Copy], Array]:
        return lambda copy: copy.sum_of(lambda other, _: other == number)

    several = len(run.ranks) > 1
    if not any(copy.found.any() for copy in off):
        yield "cleared", "are zero when the optimizer gets them: they are cleared before its step"
    if several and fit(own):
        yield (
            "not_reduced",
            "are not reduced over the ranks: each rank updates with its own, so the replicas drift apart",
        )
    if fit(total, leftover) and any(leftover(copy).any() for copy in off):
        yield "not_cleared", "still hold those of the previous step: they are not cleared with zero_grad"
    if is_part and scale and (factors := fit(total)):
        words = describe_factor(factors[0] / scale, run)
        yield "gradient_factor", f"are scaled by {figure(factors[0] / scale)} against the others{words}"
    if last > 0 and fit(of_pass(last)):
        yield "not_accumulated", "hold only the last micro-batch: they are cleared between the backward passes"
    if 0 < last < _MOST_TERMS and (factors := fit(*map(of_pass, range(last + 1)))):
        if any(clip.after_passes <= last for clip in run.first.clips):
            yield "clipping", "are clipped after each micro-batch, and not once after the last"
        yield "micro_batch_weights", f"weigh the micro-batches unequally, by factors of {_listed(factors)}"
    if several and last > 0 and fit(total, own, of_pass(last), lambda c: c.sum_of(lambda *at: at == (c.rank, last))):
        yield (
            "not_reduced",
            "are reduced over the ranks for only some of the micro-batches, so the replicas drift apart",
        )
    if several and len(run.ranks) <= _MOST_TERMS and (factors := fit(*map(of_rank, run.ranks))):
        if len({tuple(clip.norm for clip in step.clips) for step in run.ranks.values()}) > 1:
            yield "clipping", "are clipped on each rank before they are reduced"
        yield "rank_weights", f"weigh the ranks unequally, by factors of {_listed(factors)}"
    limits = [clip.limit for clip in run.first.clips if clip.by == BY_VALUE]
    if limits or (not run.summed and _is_clamped(off)):
        limit = limits[0] if limits else max(np.abs(copy.found).max() for copy in off)
        yield "clipping", f"are clipped by value, element by element, to {figure(limit)}"
    gains = [fitted(copy.found, [copy.total])[0][0] for copy in off]
    if all(copy.left(gain) <= copy.allowed for copy, gain in zip(off, gains, strict=True)):
        span = f"from {figure(min(gains))} to {figure(max(gains))}"
        yield "gradient_factor", f"are each scaled by a factor of their own, {span}, as when each is clipped alone"


def _is_clamped(off: Sequence[_Copy]) -> bool:
    found = np.abs(np.concatenate([copy.found for copy in off]))
    return int(np.count_nonzero(found == found.max())) > max(2, len({copy.rank for copy in off}))


def _listed(factors: Sequence[float]) -> str:
    largest = max(map(abs, factors)) or 1.0
    return ", ".join(f"{round(factor / largest, 3) + 0.0:g}" for factor in factors[:8]) + ", ..." * (len(factors) > 8)


def is_loss_scale(factor: float) -> bool:
    """Loss scalers use large powers of two."""
    power = abs(math.log2(factor)) if 0 < factor < math.inf else 0.0
    return power > 5.9 and abs(power - round(power)) < 0.03


def describe_factor(factor: float, *runs: Run) -> str:
    """What a factor is made of, as the end of a sentence. Empty if nothing fits."""
    if not 0 < factor < math.inf:
        return ""
    size, small = max(factor, 1 / factor), factor < 1
    reasons = []
    # A number in which the two runs differ is the likelier cause.
    same_ranks = len({run.first.world_size for run in runs}) == 1
    same_passes = len({len(run.first.losses) for run in runs}) == 1
    for run in runs:
        ranks, passes = run.first.world_size, len(run.first.losses)
        if ranks > 1 and (same_passes or not same_ranks) and math.isclose(size, ranks, rel_tol=0.02):
            how = "divided by it twice" if small else "summed over the ranks, not averaged"
            reasons.append(f"the world size, as if they were {how}")
        if passes > 1 and (same_ranks or not same_passes) and math.isclose(size, passes, rel_tol=0.02):
            how = "divided by it twice" if small else "not divided by it"
            reasons.append(f"the number of micro-batches, as if the loss were {how}")
        if min(ranks, passes) > 1 and math.isclose(size, ranks * passes, rel_tol=0.02):
            reasons.append("the world size times the number of micro-batches")
    if reasons:
        return f". That factor of {round(size)} is {', or '.join(dict.fromkeys(reasons))}"
    if is_loss_scale(factor):
        return f". That is a loss scale which is {'undone twice' if small else 'not undone'}"
    return ""
