"""Takes two runs through their steps, stage by stage. What only follows from a fault is never one itself."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from layerglass.base.arrays import FLOAT32_OUTPUT, FLOAT32_ROUNDOFF, roundoff
from layerglass.base.printing import percent
from layerglass.locating.training import weights
from layerglass.locating.training.findings import STAGES, some
from layerglass.locating.training.gradients import final_error, gradient_fault
from layerglass.locating.training.loss import uneven_weights
from layerglass.locating.training.parameters import Pairing, Run, pair_parameters, pooled
from layerglass.locating.training.passes import PassesResult
from layerglass.locating.training.unknown_rules import changed_settings
from layerglass.locating.training.updates import judge_updates, state_fault
from layerglass.report.result import Cause, Culprit, Stage

AGREES, FAULT, FOLLOWS, NOT_COMPARED = "agrees", "fault", "follows", "not compared"
_WINDOW = 8
"""So many steps' samples are in memory at a time. The optimizer's recorded state carries on from there."""
_MOST_EARLIER_DRIFT = 1e-2
_MOST_DRIFT = 0.25
"""Beyond this error of the outputs, a fault could hide in the drift."""
_PASSES: tuple[Stage, ...] = ("forward", "loss", "backward")


@dataclass(slots=True)
class JudgedStep:
    step: int
    passes: Sequence[PassesResult]
    statuses: dict[Stage, str] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    faults: list[Culprit] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)

    def add(self, culprit: Culprit | None, rank: int | None = None) -> None:
        if culprit:
            rank = self.passes[0].ranks[0] if rank is None else rank
            self.faults.append(dataclasses.replace(culprit, step=self.step, rank=rank))


def judge_steps(
    passes: Mapping[int, Sequence[PassesResult]],
    read: Callable[[int], tuple[Run, Run]],
    excused: Callable[[Culprit], bool],
) -> list[JudgedStep]:
    """`excused` says whether the user has asked to leave a fault out."""
    judge = _Judge(passes, excused)
    steps = sorted(passes)
    windows: list[list[int]] = []
    for step in steps:
        if not windows or len(windows[-1]) == _WINDOW or windows[-1][-1] != step - 1:
            windows.append([])
        windows[-1].append(step)
    with np.errstate(all="ignore"):
        return [judged for window in windows for judged in judge.window({step: read(step) for step in window})]


class _Judge:
    def __init__(self, passes: Mapping[int, Sequence[PassesResult]], excused: Callable[[Culprit], bool]) -> None:
        self._passes, self._excused = passes, excused
        self._first_step = min(passes)
        self._apart: str | None = None
        """Once the runs differ by more than rounding: the status of the stages that need them to agree."""
        self._blamed: set[str] = set()
        self._has_noted = False
        self._previous: tuple[int, Pairing] | None = None

    def window(self, runs: Mapping[int, tuple[Run, Run]]) -> list[JudgedStep]:
        """An update's fault shows only once all the steps have been seen, and the steps after it are judged again."""
        pairings = {step: self._paired(step, *sides) for step, sides in runs.items()}
        before = self._apart, set(self._blamed), self._previous
        clean: dict[int, float] = {}
        judged = [self._step(step, pairing, clean) for step, pairing in pairings.items()]
        updates = judge_updates(pairings, clean)
        found = updates.fault if "optimizer" not in self._blamed or self._is_earlier(updates.fault, judged) else None
        if found:
            self._apart, self._blamed, self._previous = before
            judged = [self._step(step, pairing, {}, found) for step, pairing in pairings.items()]
        for entry in judged:
            unchecked = updates.unchecked.get(entry.step)
            if entry.step in updates.errors:
                entry.errors["optimizer"] = updates.errors[entry.step]
            if "optimizer" not in entry.statuses and (unchecked or entry.step not in updates.errors):
                entry.statuses["optimizer"] = FOLLOWS if FOLLOWS in entry.statuses.values() else NOT_COMPARED
                if unchecked and entry.step in clean:
                    entry.doubts.append(f"The update of {some(unchecked)} could not be compared; capture with tensors.")
            entry.statuses.setdefault("optimizer", AGREES)
        if "optimizer" not in self._blamed:
            judged[0].notes += _settings_note(next(iter(pairings.values()))) + updates.notes * (self._apart is None)
        return judged

    def _is_earlier(self, culprit: Culprit | None, judged: Sequence[JudgedStep]) -> bool:
        steps = [entry.step for entry in judged if any(fault.stage == "optimizer" for fault in entry.faults)]
        return bool(culprit and steps and (culprit.step or 0) < steps[0])

    def _paired(self, step: int, golden: Run, suspect: Run) -> Pairing:
        renamed: dict[str, str] = {}
        for side, run in enumerate((golden, suspect)):
            run.summed = golden.first.summed or suspect.first.summed
            losses: dict[object, int] = {}
            for rank, own in run.ranks.items():  # Ranks that are compared one by one show their twins only so.
                run.twins[rank] = losses.setdefault(tuple(own.losses), rank) if all(own.losses) else rank
            for result in self._passes[step]:
                run.twins |= result.twins[side]
                renamed |= {a.removeprefix("module."): b.removeprefix("module.") for a, b in result.renamed.items()}
        return pair_parameters(golden, suspect, renamed)

    def _blame(self, judged: JudgedStep, culprit: Culprit | None, rank: int | None = None) -> None:
        if culprit is None:
            return
        if self._excused(culprit):
            if culprit.stage not in self._blamed:
                judged.notes.append(f"Ignored, as asked: {culprit.explanation}")
        elif culprit.stage not in self._blamed or any(
            other.stage == culprit.stage == "forward" for other in judged.faults
        ):
            judged.add(culprit, rank)
        judged.statuses[culprit.stage] = FAULT
        judged.errors[culprit.stage] = culprit.error
        self._blamed.add(culprit.stage)
        self._apart = FOLLOWS

    def _part(self, judged: JudgedStep, reason: str) -> None:
        if self._apart is None:
            self._apart = NOT_COMPARED
            judged.doubts.append(reason)

    def _step(self, step: int, pairing: Pairing, clean: dict[int, float], update: Culprit | None = None) -> JudgedStep:
        judged = JudgedStep(step, self._passes[step])
        self._weights(judged, pairing)
        self._data(judged)
        factor = self._layers(judged, pairing)
        self._gradients(judged, pairing, factor)
        if self._apart is None:
            clean[step] = judged.errors.get("gradients", 0.0)
        skips = pairing.golden.first.skipped, pairing.suspect.first.skipped
        if skips[0] != skips[1]:
            role = "suspect" if skips[1] else "golden"
            self._part(judged, f"The {role}'s loss scaler skips this step's update. Start it at a smaller scale.")
        elif not any(skips):
            self._blame(judged, weights.membership_fault(pairing))
            self._blame(judged, state_fault(pairing) if step == 0 else None)
        else:
            judged.statuses["optimizer"] = AGREES
        if update and update.step == step:
            self._blame(judged, update)
        if "optimizer" in self._blamed:
            judged.statuses.setdefault("optimizer", FOLLOWS)
        self._previous = step, pairing
        return judged

    def _weights(self, judged: JudgedStep, pairing: Pairing) -> None:
        drift = judged.errors["weights"] = weights.drift_of(pairing)
        if judged.step == 0:
            self._blame(judged, weights.starting_fault(pairing))
        elif self._previous and self._previous[0] == judged.step - 1:
            self._blame(judged, weights.change_between(self._previous[1], pairing))
        elif drift > _MOST_EARLIER_DRIFT:
            reason = f"The weights are {percent(drift)} apart when step {judged.step} begins. Capture earlier steps."
            self._part(judged, reason)
        elif drift > FLOAT32_OUTPUT and self._apart is None:
            judged.notes.append(
                f"The weights are {percent(drift)} apart when step {judged.step} begins, and the steps before it were "
                "not recorded."
            )
        judged.statuses.setdefault("weights", self._apart or AGREES)
        for names, role in zip(pairing.alone, ("golden", "suspect"), strict=True):
            if names and judged.step == self._first_step:
                judged.doubts.append(f"The {role}'s {some(names)} has no partner, so its training was not compared.")

    def _data(self, judged: JudgedStep) -> None:
        result = next((result for result in judged.passes if result.data_differs), None)
        # The input of one model may be the output of another, which is no longer the same.
        if result and (self._apart is None or not result.has_computed_inputs):
            self._blame(judged, self._with_order(judged.step, result.faults[0]), result.ranks[0])
        is_seen = all("data" in result.errors for result in judged.passes)
        judged.statuses.setdefault("data", AGREES if is_seen else self._apart or NOT_COMPARED)

    def _with_order(self, step: int, culprit: Culprit) -> Culprit:
        def digests(at: int, side: int) -> set[int]:
            return set().union(*(result.digests[side] for result in self._passes[at]))

        found = digests(step, 1) - digests(step, 0)
        steps = [other for other in self._passes if other != step and found & digests(other, 0)]
        if not steps or culprit.cause is None or culprit.cause.kind != "other_data":
            return culprit
        where = f"step {steps[0]}" + (" and others" if steps[1:] else "")
        text = f"{culprit.explanation} The golden has such samples in {where}, so the data comes in another order."
        return dataclasses.replace(culprit, explanation=text, cause=Cause(kind="data_order", text=text, details={}))

    def _layers(self, judged: JudgedStep, pairing: Pairing) -> float | None:
        """Returns the suspect's loss over the golden's, if that is known."""
        results, was_apart = judged.passes, self._apart
        losses = [loss for result in results for loss in result.losses]
        faulty = [result for result in results if result.faults and not result.data_differs]
        if pairing.golden.first.skipped or pairing.suspect.first.skipped:  # A loss scaler is there to overflow.
            faulty = [result for result in faulty if result.faults[0].stage in ("weights", "forward")]
        first = min(faulty, key=lambda r: (STAGES.index(r.faults[0].stage), r.position), default=None)
        if was_apart == FOLLOWS:
            judged.statuses |= dict.fromkeys(_PASSES, FOLLOWS)
            self._blame(judged, weights.learning_fault(pairing) if judged.step == self._first_step else None)
            return None
        for stage in _PASSES:
            if errors := [result.errors[stage] for result in results if stage in result.errors]:
                judged.errors[stage] = max(errors)
        if first and first.faults[0].stage in ("weights", "forward") and was_apart is None:
            for culprit in first.faults:
                self._blame(judged, culprit, first.ranks[0])
        for reason in filter(None, (result.parted for result in results)):
            self._part(judged, reason)
        judged.statuses.setdefault("forward", self._apart or (AGREES if "forward" in judged.errors else NOT_COMPARED))
        if self._apart == FOLLOWS:
            judged.statuses |= {"loss": FOLLOWS, "backward": FOLLOWS}
            return None
        losses = [loss for loss in losses if self._apart is None or loss.on_own_inputs]
        # Unequal weights of the losses may be made up for as the gradients are summed.
        is_made_up = self._apart is None and bool(pairing.pairs) and final_error(pairing) <= FLOAT32_OUTPUT
        uneven = uneven_weights(losses)
        if first and first.faults[0].stage in ("loss", "data") and any(loss.fault for loss in losses or first.losses):
            self._blame(judged, first.faults[0] if losses else None, first.ranks[0])
        elif first and first.faults[0].stage in ("loss", "data") and self._apart is None:
            self._blame(judged, first.faults[0], first.ranks[0])
        elif not is_made_up:
            self._blame(judged, uneven)
        judged.statuses.setdefault("loss", AGREES if losses else self._apart or NOT_COMPARED)
        factors = [loss.factor for loss in losses if loss.factor]
        factor = float(np.median(factors)) if factors and not uneven and self._apart != FOLLOWS else None
        if pairing.golden.first.skipped or pairing.suspect.first.skipped:
            return None
        if self._apart != FOLLOWS:
            factor = self._backward(judged, pairing, first, factor, bool(uneven))
        judged.statuses.setdefault("backward", self._apart or AGREES)
        if self._apart is None:
            judged.doubts += filter(None, (result.doubt for result in results))
            notes = [note for result in results for note in result.notes][: not self._has_noted]
            judged.notes, self._has_noted = judged.notes + notes, self._has_noted or bool(notes)
            if (error := max((r.layers.output_error or 0.0 for r in results), default=0.0)) > _MOST_DRIFT:
                self._part(
                    judged, f"The outputs have drifted {percent(error)} apart, so that a fault could hide in it."
                )
        return factor

    def _backward(
        self, judged: JudgedStep, pairing: Pairing, first: PassesResult | None, factor: float | None, is_uneven: bool
    ) -> float | None:
        own = first.faults[0] if first and first.faults[0].stage == "backward" else None
        is_own_evidence = own and own.cause and own.cause.kind == "redrawn_dropout"
        learning = weights.learning_fault(pairing)
        if self._apart or learning or is_own_evidence:
            self._blame(judged, learning or (own if is_own_evidence else None), first.ranks[0] if first else None)
            return factor
        is_whole = pairing.golden.is_complete and pairing.suspect.is_complete
        is_comparable = not is_uneven and (is_whole or pairing.golden.ranks.keys() == pairing.suspect.ranks.keys())
        if factor is None and is_comparable:
            totals = ((own.total, theirs.total) for own, theirs in pairing.pairs)
            gains = [float(a @ b / (a @ a)) for a, b in totals if a is not None and b is not None and a.any()]
            factor = float(np.median(gains)) if gains and math.isfinite(sum(gains)) else None
        summed = None
        if factor and is_comparable:
            judged.errors["summed"] = pooled(
                (a.total, b.total / factor) for a, b in pairing.pairs if b.total is not None
            )
            summed = weights.summed_gradient_fault(pairing, factor, _noise(judged, pairing))
        if summed and not all(result.has_calls for result in judged.passes):
            self._part(judged, "The gradients differ, but compiled code hid the model's calls. Capture with --eager.")
        elif summed and summed.stage == "loss":
            self._blame(judged, summed)
        else:
            self._blame(judged, own or summed, first.ranks[0] if first and own else None)
        judged.errors.setdefault("backward", judged.errors.get("summed", 0.0))
        return factor

    def _gradients(self, judged: JudgedStep, pairing: Pairing, factor: float | None) -> None:
        golden, suspect = pairing.golden, pairing.suspect
        noise = judged.errors.pop("summed", 0.0) if self._apart is None else None
        judged.errors.pop("summed", None)
        if noise is not None:
            judged.errors["gradients"] = final_error(pairing)
        if "gradients" in self._blamed:
            judged.statuses["gradients"] = FOLLOWS
        elif self._blamed & set(_PASSES) and any(rank != twin for rank, twin in suspect.twins.items()):
            judged.statuses["gradients"] = FOLLOWS  # Twin ranks count on computing the same gradients.
        elif golden.first.skipped or suspect.first.skipped:
            judged.statuses["gradients"] = NOT_COMPARED
        elif not (golden.is_complete and suspect.is_complete):
            judged.not_compared.append("how the gradients are reduced, since not all ranks were recorded")
            if noise is not None and judged.errors["gradients"] > max(FLOAT32_OUTPUT, 12 * noise):
                self._part(judged, "The reduced gradients differ, and not all ranks were recorded. Record them all.")
            judged.statuses["gradients"] = self._apart or AGREES
        else:
            self._blame(judged, gradient_fault(pairing, factor, noise))
            is_finite = math.isfinite(judged.errors.get("gradients", 0.0))
            if not is_finite:
                self._part(judged, "The gradients hold NaN or Inf when the optimizer gets them.")
            judged.statuses.setdefault("gradients", AGREES if is_finite else NOT_COMPARED)


def _noise(judged: JudgedStep, pairing: Pairing) -> float:
    """The error of the gradients that rounding and drift explain. Compiled calls show little of it."""
    seen = max(judged.errors.get(stage, 0.0) for stage in ("weights", *_PASSES))
    units = [roundoff(result.precision) for result in judged.passes] + [unit.roundoff for _, unit in pairing.pairs]
    if not all(result.has_calls for result in judged.passes):
        return max(seen, FLOAT32_ROUNDOFF)
    return max(seen, *units) if seen or max(units) > FLOAT32_ROUNDOFF else 0.0


def _settings_note(pairing: Pairing) -> list[str]:
    for own, theirs in pairing.counterparts:
        if own.group and theirs.group and (changes := changed_settings(own.group, theirs.group)):
            listed = ", ".join(f"{key} ({found} for {expected})" for key, (expected, found) in changes.items())
            return [f"The optimizers' settings differ in {listed}, but no update here was shown to differ for it."]
    return []
