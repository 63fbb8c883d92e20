"""The stage `gradients`: summing, reducing, unscaling and clipping."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from layerglass.base.arrays import FLOAT32_OUTPUT
from layerglass.base.distance import norm
from layerglass.base.printing import percent
from layerglass.formats.capture.training import BY_NORM
from layerglass.locating.recorded.measure import JUMP
from layerglass.locating.training.findings import fault, figure, only, some
from layerglass.locating.training.parameters import Pairing, Run, Unit, fitted, pooled
from layerglass.locating.training.reduction import GRADIENT, Reduction, describe_factor, is_loss_scale, reduction_of
from layerglass.report.result import Culprit

_SMALLEST_FACTOR = 1e-3


def final_error(pairing: Pairing) -> float:
    """Of the gradients as the optimizer gets them, on the worst rank."""
    pairs = [(own.whole(GRADIENT), list(theirs.copies(GRADIENT).values())) for own, theirs in pairing.pairs]
    count = max((len(copies) for _, copies in pairs), default=0)
    errors = (pooled((own, copies[at % len(copies)]) for own, copies in pairs if copies) for at in range(count))
    return max(errors, default=0.0)


class _Side:
    def __init__(self, run: Run, units: Sequence[Unit]) -> None:
        self.run, self.units = run, [unit for unit in units if unit.first.gradient]
        self.reduction = reduction_of(run, self.units)
        self.limits = sorted({clip.limit for clip in run.first.clips if clip.by == BY_NORM})
        self.clip_factor = min((unit.first.clip_factor for unit in self.units), default=1.0)
        self.after_clip = self._factor_after_clip()
        parts = (
            {p.gradient.part: p.gradient_norm or 0.0 for p in unit.ranks.values() if p.gradient} for unit in self.units
        )
        clipped = (min(clip.norm, clip.limit) * self.after_clip for clip in run.first.clips if clip.norm is not None)
        self.norm = math.hypot(*(size for part in parts for size in part.values()), *clipped)

    def _factor_after_clip(self) -> float:
        pairs = [(unit.whole(attrgetter("clipped")), unit.whole(GRADIENT)) for unit in self.units]
        if not (pairs := [pair for pair in pairs if pair[0] is not None]):
            return 1.0
        clipped, final = map(np.concatenate, zip(*pairs, strict=True))
        (factor,), left = fitted(final, [clipped])
        return factor if factor and left <= 1e-2 * norm(final) else 1.0

    def limit_in_force(self) -> float | None:
        """The norm that the gradients were cut to. A script may do that itself, and then it is a round number."""
        if self.limits:
            return self.limits[0] if self.clip_factor < 1 else None
        size = self.norm
        limit = float(f"{size:.2g}")
        return limit if 0 < size < math.inf and abs(size - limit) <= 2e-5 * size + 1e-6 else None


def gradient_fault(pairing: Pairing, loss_factor: float | None, noise: float | None) -> Culprit | None:
    """`loss_factor` is the suspect's loss over the golden's, if that is known.

    `noise` is the error of the backward passes' gradients. It is None if they differ by more than rounding, and then
    only what each run shows by itself is compared.
    """
    golden, suspect = _Side(pairing.golden, pairing.units[0]), _Side(pairing.suspect, pairing.units[1])
    error = final_error(pairing) if noise is not None else math.nan
    agrees = noise is not None and error <= max(FLOAT32_OUTPUT, 3 * noise)
    own, theirs = golden.reduction, suspect.reduction
    if own.kind or theirs.kind:
        found = None if agrees and error <= FLOAT32_OUTPUT else _other_form(own, theirs)
    else:
        tolerance = max(_SMALLEST_FACTOR, 3 * (noise if noise is not None else 0.01))
        found = _other_scale(golden, suspect, loss_factor, tolerance) if loss_factor else None
        found = found or _other_clipping(golden, suspect, tolerance if noise is not None else None)
    if found or noise is None or not max(FLOAT32_OUTPUT, JUMP * noise, 0.02 * (own.kind is None)) < error < math.inf:
        return found
    text = f"The gradients differ by {percent(error)} when the optimizer gets them, but not after the backward passes."
    if own.kind == theirs.kind and own.words != theirs.words and own.kind not in (None, "other"):
        text = f"The gradients {theirs.words}. The golden's {own.words}."
    return fault("gradients", text, error)


def _other_form(own: Reduction, theirs: Reduction) -> Culprit | None:
    if own.kind == theirs.kind and (own.kind != "not_reduced" or set(theirs.names) <= set(own.names)):
        return None
    shown = theirs if theirs.kind and (theirs.kind != "other" or not own.kind) else own
    names = [name for name in shown.names if own.kind != theirs.kind or name not in own.names]
    text = f"Only in the {'golden' if shown is own else 'suspect'}, the gradients of {some(names)} {shown.words}."
    return fault("gradients", text, shown.error, None if shown.kind == "other" else shown.kind, only(names))


def _other_scale(golden: _Side, suspect: _Side, loss_factor: float, tolerance: float) -> Culprit | None:
    own, theirs = golden.reduction.scale, suspect.reduction.scale
    if not own or not math.isfinite(own + theirs):
        return None
    factor = loss_factor * theirs / own
    if abs(factor - 1) <= tolerance:
        at_clip = factor * golden.after_clip / suspect.after_clip
        if abs(at_clip - 1) <= tolerance or min(golden.clip_factor, suspect.clip_factor) == 1 or not suspect.limits:
            return None
        return _clipped_too_early(at_clip, suspect.clip_factor / golden.clip_factor) if golden.limits else None
    limits = golden.limit_in_force(), suspect.limit_in_force()
    if limits[0] and not suspect.limits and 0 < suspect.norm < limits[0] / 32:
        scale = 2.0 ** round(math.log2(limits[0] / suspect.norm))
        if math.isclose(scale * suspect.norm, limits[0], rel_tol=_SMALLEST_FACTOR):
            return _clipped_too_early(scale, 1 / scale)
    if any(limit and not side.limits for limit, side in zip(limits, (golden, suspect), strict=True)):
        shrinks = suspect.norm / golden.norm if golden.norm else math.nan
        return None if limits[0] == limits[1] else _other_limits(*limits, shrinks)
    where = "as they are clipped" if golden.limits and suspect.limits else "as the optimizer gets them"
    words = describe_factor(factor, suspect.run, golden.run)
    same_layout = len(golden.run.ranks) == len(suspect.run.ranks)
    if same_layout and abs(theirs / own - 1) <= tolerance and not is_loss_scale(factor):
        text = f"The loss is scaled so that the gradients are {figure(factor)} times the golden's{words}."
        return fault("loss", text, abs(factor - 1), "loss_factor", factor=factor)
    text = f"The gradients are {figure(factor)} times the golden's {where}{words}."
    return fault("gradients", text, abs(factor - 1), "gradient_factor", factor=factor)


def _clipped_too_early(scale: float, factor: float) -> Culprit:
    if scale > 1:
        text = f"The gradients are clipped before they are unscaled, while still {figure(scale)} times too large"
    else:
        text = f"The gradients are clipped while they are {figure(scale)} times the golden's, and scaled afterwards"
    size = f"{figure(1 / factor)} times too small" if 0 < factor < 1 else f"{figure(factor)} times too large"
    return fault("gradients", f"{text}, so they end up {size}.", abs(factor - 1), "clipping_order", scale=scale)


def _other_clipping(golden: _Side, suspect: _Side, tolerance: float | None) -> Culprit | None:
    """With no tolerance the two norms cannot be compared, and only the limits are."""
    if not golden.limits and not suspect.limits:
        return None
    if golden.limits != suspect.limits:
        if not all(side.limits or side.limit_in_force() is None for side in (golden, suspect)):
            return None  # One of them clips by its own code, which shows in its scale.
        before = suspect.norm / (suspect.clip_factor or 1.0) / suspect.after_clip * golden.after_clip
        due = min(1.0, golden.limits[0] / before) if golden.limits and before else 1.0
        factor = suspect.clip_factor / (golden.clip_factor if tolerance and golden.clip_factor else due)
        limit, other = (next(iter(side.limits), None) for side in (golden, suspect))
        return _other_limits(limit, other, factor) if abs(factor - 1) > _SMALLEST_FACTOR else None
    factors = {unit.name: unit.first.clip_factor for unit in golden.units}
    ratios = {
        unit.name: ratio
        for unit in suspect.units
        for parameter in unit.ranks.values()
        if tolerance
        and factors.get(unit.name)
        and abs((ratio := parameter.clip_factor / factors[unit.name]) - 1) > tolerance
    }
    if not ratios:
        return None
    factor = max(ratios.values(), key=lambda ratio: abs(ratio - 1))
    own, theirs = (side.run.first.clips for side in (golden, suspect))
    if len(own) != len(theirs):
        reason = f"in {len(theirs)} parts, each by its own norm, and the golden's in {len(own)}"
    elif unclipped := [unit.name for unit in suspect.units if unit.name in ratios and not unit.first.clipped]:
        reason = f"without those of {some(unclipped)}"
    else:
        norms = (figure(clips[-1].norm or math.nan) for clips in (theirs, own))
        reason = "by a norm of {} where the golden measures {} on the same gradients".format(*norms)
        if len({step.clips[-1].norm for step in suspect.run.ranks.values() if step.clips}) > 1:
            reason += ": each rank takes the norm of its own shards only"
    return fault("gradients", f"The gradients are clipped {reason}.", abs(factor - 1), "clipping", factor=factor)


def _other_limits(own: float | None, theirs: float | None, factor: float) -> Culprit:
    words = [f"clipped to a norm of {figure(limit)}" if limit else "not clipped" for limit in (theirs, own)]
    text = f"The gradients are {words[0]} where the golden's are {words[1]}, which scales them by {figure(factor)}."
    return fault("gradients", text, abs(factor - 1), "clipping", golden=own, suspect=theirs)
