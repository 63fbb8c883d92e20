"""Decides whether the suspect's outputs are still fit for use.

One relative error cannot say. An int8 head changes two thirds of DistilGPT-2's tokens at an error of 2.5%, while a
sound int8 SmolLM2 is 3.7% off.

The default limits lie between the builds that benchmarks/fitness.py measures on seven pretrained models. The sound ones
are in 16 bits or have per-channel int8 weights. The broken ones have 3-bit weights, or are language models in dynamic
int8. The worst sound build and the best broken one give:
- KL divergence: 0.051 (ResNet-50) and 1.2 (SmolLM2).
- Same first choice, with near ties as changes: 85% (DistilGPT-2) and 47% (SmolLM2).
- Cosine: 0.996 (MiniLM) and 0.82 (e5-small-v2).
- Error of another output: 3.9% and 118% (DINOv2's feature map). Of its worst slice: 5.7% and 229%.

Builds with 4-bit weights fall on both sides: SmolLM2 has a KL divergence of 0.3, and e5-small-v2 a cosine of 0.981.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.distance import comparable, norm, without_padding
from layerglass.base.printing import percent
from layerglass.locating.limits import Limits
from layerglass.locating.output_kinds import CHOICES, Meaning, Origin, OutputKind, meaning_of
from layerglass.locating.output_measures import (
    NEGLIGIBLE,
    Choices,
    as_rows,
    clear_losses,
    compare_choices,
    worst_cosine,
    worst_part,
)
from layerglass.locating.outputs import OutputPair, Outputs, output_errors, pair_outputs
from layerglass.report.figures import figure_text
from layerglass.report.result import Output
from layerglass.runtimes.trace import GRADIENT

MAX_KL = 0.1
MIN_TOP1 = 0.9
MIN_COSINE = 0.98
MAX_ERROR = 0.15
MAX_PART_ERROR = 0.5
_CLOSE = 0.01
"""Outputs that are this close overall fail only for what is surely lost, and not for a guess or a possible near tie."""


@dataclass(slots=True)
class Fitness:
    outputs: list[Output] = field(default_factory=list)
    shortfall: str | None = None
    """A sentence on why the outputs are not fit for use."""
    doubt: str | None = None
    """Names a limit of the user's that could not be checked."""
    meanings: dict[str, Meaning] = field(default_factory=dict)
    """By the suspect's name for each output. diagnosis/harm/meter.py measures each step's harm by these."""


def assess(
    golden: Outputs,
    suspect: Outputs,
    pairs: Sequence[OutputPair],
    errors: tuple[float | None, Mapping[str, float | None]],
    limits: Limits,
    real: Array | None = None,
    origin: Callable[[str], Origin] = lambda name: Origin(),
) -> Fitness:
    """`errors` are the `output_errors`, and `origin` takes the golden's name for an output."""
    total, each = errors
    measured = [pair for pair in pairs if each.get(pair.suspect) is not None]
    meanings = {p.suspect: _meaning(p, golden, origin) for p in measured}
    _follow_limits(meanings, limits, suspect)
    is_close = (total or 0) <= _CLOSE
    has_scores = any(meaning.kind in CHOICES for meaning in meanings.values())
    fitness = Fitness(meanings=meanings)
    for pair in pairs:
        output = Output(golden=pair.golden, suspect=pair.suspect, error=each.get(pair.suspect))
        if meaning := meanings.get(pair.suspect):
            check = _Check(output, meaning, limits, real, is_close)
            if meaning.kind not in (OutputKind.CACHE, OutputKind.GRADIENT) and pair.layout:
                own = golden.tensor(pair.golden)
                theirs = pair.layout.arrange(suspect.tensor(pair.suspect), own.shape)
                if meaning.kind is OutputKind.IDS:
                    check.ids(own, theirs, origin(pair.golden), has_scores)
                else:
                    check.numbers(own, theirs)
            output = check.result()
        fitness.outputs.append(output)
    return _concluded(fitness, total, limits)


def assess_logits(figures: Mapping[str, tuple[float, Choices]], total: float, limits: Limits) -> Fitness:
    """For logits that were measured a few at a time. Each output has its relative error and its choices."""
    fitness = Fitness()
    for name, (error, choices) in figures.items():
        output = Output(golden=name, suspect=name, error=error)
        check = _Check(output, Meaning(OutputKind.LOGITS), limits, None, total <= _CLOSE)
        check.measured(choices)
        fitness.outputs.append(check.result())
    return _concluded(fitness, total, limits)


def _concluded(fitness: Fitness, total: float | None, limits: Limits) -> Fitness:
    if unfit := [output for output in fitness.outputs if output.shortfall]:
        more = f" {len(unfit) - 1} more of the outputs {'fail' if unfit[2:] else 'fails'} too." if unfit[1:] else ""
        fitness.shortfall = f"{_subject(unfit[0].suspect)} is not fit for use: {unfit[0].shortfall}.{more}"
    elif limits.max_error is not None and total is not None and not total <= limits.max_error:
        fitness.shortfall = f"The output error is not within {limits.max_error:g}."
    fitness.doubt = _unchecked(limits, total, fitness.outputs)
    return fitness


def assess_tensors(golden: Mapping[str, Any], suspect: Mapping[str, Any], limits: Limits) -> Fitness:
    """For outputs that are known by their names and values alone."""
    sides = Outputs.of(golden), Outputs.of(suspect)
    pairs = pair_outputs(*sides, {name: name for name in golden})
    with np.errstate(all="ignore"):
        return assess(*sides, pairs, output_errors(*sides, pairs, None), limits)


def _subject(name: str) -> str:
    return f"The {name}" if name.startswith(GRADIENT) or name == "output" else f"The output {name}"


def _meaning(pair: OutputPair, golden: Outputs, origin: Callable[[str], Origin]) -> Meaning:
    if pair.golden.startswith(GRADIENT):  # Spares loading it.
        return Meaning(OutputKind.GRADIENT)
    return meaning_of((pair.golden, pair.suspect), golden.tensor(pair.golden), origin(pair.golden))


def _follow_limits(meanings: dict[str, Meaning], limits: Limits, suspect: Outputs) -> None:
    """A limit on a kind of output that was not recognized shows what the unrecognized outputs are."""
    kinds = {meaning.kind for meaning in meanings.values()}
    if limits.min_cosine is not None and OutputKind.EMBEDDINGS not in kinds and limits.max_kl is None:
        wanted = OutputKind.EMBEDDINGS
    elif kinds.isdisjoint(CHOICES) and (
        limits.max_kl is not None or (limits.min_top1 is not None and OutputKind.IDS not in kinds)
    ):
        wanted = OutputKind.LOGITS
    else:
        return
    for name, meaning in meanings.items():
        shape = suspect.shapes[name]
        is_open = meaning.kind is OutputKind.OTHER or (meaning.is_guess and limits.min_top1 is None)
        if is_open and shape and shape[axis := 1 if shape[3:] else -1] > 1 and suspect.tensor(name).dtype.kind != "c":
            meanings[name] = Meaning(wanted, axis)


def _unchecked(limits: Limits, total: float | None, outputs: Sequence[Output]) -> str | None:
    figures = {
        "output error": (limits.max_error, [total]),
        "KL divergence": (limits.max_kl, [output.kl for output in outputs]),
        "first choices": (limits.min_top1, [x for output in outputs for x in (output.top1, output.agreement)]),
        "cosine": (limits.min_cosine, [output.cosine for output in outputs]),
    }
    for name, (limit, found) in figures.items():
        if limit is not None and all(figure is None for figure in found):
            return f"Your limit on the {name} cannot be checked, since no output gives that figure."
    return None


class _Check:
    """One output. If any of the user's limits applies to it, they take the place of the defaults."""

    def __init__(self, output: Output, meaning: Meaning, limits: Limits, real: Array | None, is_close: bool) -> None:
        self._output, self._meaning, self._limits, self._real, self._is_close = output, meaning, limits, real, is_close
        self._error = output.error or 0.0
        self._figures: dict[str, Any] = {}
        self._reasons: list[str] = []

    def result(self) -> Output:
        reasons = self._reasons if math.isfinite(self._error) else ["it holds NaN or Inf that the golden lacks"]
        shortfall = ", and ".join(reasons) or None
        return dataclasses.replace(self._output, kind=self._meaning.kind.value, shortfall=shortfall, **self._figures)

    def _by_default(self, *own_limits: float | None) -> bool:
        return self._limits.has_defaults and all(limit is None for limit in (self._limits.max_error, *own_limits))

    def numbers(self, own: Array, theirs: Array) -> None:
        kind, limits = self._meaning.kind, self._limits
        if kind in CHOICES:
            self._choices(own, theirs)
            by_default = self._by_default(limits.max_kl, limits.min_top1)
        elif kind is OutputKind.EMBEDDINGS:
            self._cosine(own, theirs)
            by_default = self._by_default(limits.min_cosine)
        else:
            self._parts(own, theirs)
            by_default = self._by_default()
        if not by_default or self._reasons:
            return
        if self._real is not None and (kept := without_padding(own, self._real)) is not None:
            own, theirs = kept, without_padding(theirs, self._real)  # type: ignore[assignment]
        # KL divergence is blind to logits that are all near 0, and a cosine to a vector's length.
        is_loose = self._is_close or (kind is not OutputKind.OTHER and not self._meaning.is_guess)
        limit = MAX_PART_ERROR if is_loose else MAX_ERROR
        if self._error > limit and (error := self._error_beyond_zero(own, theirs)) > limit:
            self._reasons.append(f"its error is {percent(error)} (limit {percent(limit)})")

    def _error_beyond_zero(self, own: Array, theirs: Array) -> float:
        """The relative error, unless the values are so few or so small that they may be near 0 by chance."""
        own, theirs = comparable(own, theirs)
        # One logit for each sample is a score, for which a step of 1 is the natural unit.
        unit = 1.0 if self._meaning.kind is OutputKind.OTHER and "logit" in self._output.golden.lower() else 0.0
        floor = max(unit * math.sqrt(own.size), NEGLIGIBLE if self._is_close else 0.0)
        size = max(norm(own), floor)
        return norm(own - theirs) / size if size else self._error

    def measured(self, found: Choices) -> None:
        self._judge_choices(found)
        by_default = self._by_default(self._limits.max_kl, self._limits.min_top1)
        if by_default and not self._reasons and self._error > MAX_PART_ERROR:
            self._reasons.append(f"its error is {percent(self._error)} (limit {percent(MAX_PART_ERROR)})")

    def _choices(self, own: Array, theirs: Array) -> None:
        meaning = self._meaning
        if not self._error or not own.size:
            self._figures = {"kl": 0.0, "top1": 1.0}
            return
        rows = (as_rows(side, meaning.axis, self._real) for side in (own, theirs))
        self._judge_choices(compare_choices(next(rows), next(rows), meaning.kind is OutputKind.PROBABILITIES))

    def _judge_choices(self, found: Choices) -> None:
        limits, meaning = self._limits, self._meaning
        self._figures = {"kl": found.kl, "top1": 1 - found.changed / (found.positions or 1)}
        by_default = self._by_default(limits.max_kl, limits.min_top1) and not (meaning.is_guess and self._is_close)
        self._agreement(found.positions, found.changed, found.lost if by_default else 0, "first choices")
        limit = MAX_KL if by_default else limits.max_kl
        if limit is not None and not found.kl <= limit:
            self._reasons.append(f"its KL divergence is {found.kl:.2g} nats (limit {limit:g})")

    def _agreement(self, positions: int, changed: int, lost: int, noun: str, fewest: int = 2) -> None:
        """By default only the `lost` count, and it takes `fewest` of them: one says little about a rate."""
        limit, kept = self._limits.min_top1, f"it keeps {positions - changed:,} of {positions:,} {noun}"
        if limit is not None and positions and (positions - changed) / positions < limit:
            self._reasons.append(f"{kept} (limit {100 * limit:g}%)")
        elif lost >= fewest and (positions - lost) / positions < MIN_TOP1:
            self._reasons.append(f"{kept} (limit {MIN_TOP1:.0%})")

    def ids(self, own: Array, theirs: Array, origin: Origin, has_scores: bool) -> None:
        places = np.arange(own.size).reshape(own.shape)
        kept = None if self._real is None else without_padding(places, self._real)
        places = (places if kept is None else kept).reshape(-1)
        changed = places[own.reshape(-1)[places] != theirs.reshape(-1)[places]]
        self._figures = {"agreement": 1 - changed.size / (places.size or 1)}
        lost, fewest = 0, 2
        if changed.size and self._by_default(self._limits.min_top1) and not has_scores:
            chosen = theirs.reshape(-1)[changed].astype(np.int64)
            if (scores := _scores_behind(own, origin)) is not None and 0 <= chosen.min() <= chosen.max() < scores.shape[
                1
            ]:
                lost, fewest = clear_losses(scores[changed], chosen), 1
            elif not self._is_close:
                lost = changed.size
        self._agreement(places.size, changed.size, lost, "values", fewest)

    def _cosine(self, own: Array, theirs: Array) -> None:
        cosine = worst_cosine(own, theirs, self._meaning.axis, self._real) if self._error else 1.0
        self._figures = {"cosine": cosine}
        limit = MIN_COSINE if self._by_default(self._limits.min_cosine) else self._limits.min_cosine
        if limit is not None and cosine < limit:
            shown = figure_text("cosine", cosine)
            self._reasons.append(f"its cosine to the golden's is {shown} (limit {limit:.12g})")

    def _parts(self, own: Array, theirs: Array) -> None:
        part = worst_part(own, theirs, self._real) if self._error else None
        self._figures = {"worst_part": part.error if part else self._error}
        limit = max(MAX_PART_ERROR, self._limits.max_error or 0)
        if not part or part.error <= limit or not self._limits.has_defaults:
            return
        if self._by_default() and self._error > MAX_PART_ERROR:
            return  # The whole is wrong, so no part of it is worth naming.
        if not self._is_close or np.nanmax(np.abs(widened(own))) >= NEGLIGIBLE:
            self._reasons.append(f"its part {part.place} is off by {percent(part.error)} (limit {percent(limit)})")


def _scores_behind(ids: Array, origin: Origin) -> Array | None:
    """One row of scores for each id, if the ids are their first choices."""
    scores = widened(origin.scores()) if origin.scores else np.empty(0)
    for axis in reversed(range(scores.ndim if scores.size else 0)):
        if scores.size == ids.size * scores.shape[axis]:
            rows = as_rows(scores, axis, None)
            if np.array_equal(rows.argmax(1), ids.reshape(-1)):
                is_softmax = rows.min() >= 0 and np.allclose(rows.sum(1), 1, atol=0.02)
                return np.log(rows) if is_softmax else rows
    return None
