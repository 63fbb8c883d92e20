"""Compares two captures of training, whatever their layouts, and reports on each stage of each step."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from layerglass.base.arrays import FLOAT32_OUTPUT, roundoff
from layerglass.base.printing import counted, percent
from layerglass.diagnosis.recordings.compare import Request, check_names
from layerglass.diagnosis.recordings.pool import compare_steps
from layerglass.diagnosis.recordings.reporting import route_notes
from layerglass.formats.calls import Place, Recording
from layerglass.graph import Graph, Node
from layerglass.locating.overrides import Ignored
from layerglass.locating.recorded.mapping import read_overrides
from layerglass.locating.recorded.ranks import overflow_routes
from layerglass.locating.recorded.step_result import Task
from layerglass.locating.training.findings import STAGES
from layerglass.locating.training.judging import AGREES, FAULT, FOLLOWS, NOT_COMPARED, JudgedStep, judge_steps
from layerglass.locating.training.parameters import Run
from layerglass.locating.training.passes import PassesResult, PassesTask, compare_passes
from layerglass.report.result import Culprit, Report, Verdict
from layerglass.report.status import CULPRIT
from layerglass.report.status import NOT_COMPARED as UNVERIFIED


def are_training_runs(golden: Recording, suspect: Recording, request: Request) -> bool:
    shared = _updated_steps(golden) & _updated_steps(suspect)
    return bool(shared) and request.step in (None, *shared)


def _updated_steps(recording: Recording) -> set[int]:
    """Those in which every rank that was recorded got as far as its update."""
    unfinished = {place.step for place in recording.parts if place not in recording.training}
    return {place.step for place in recording.training} - unfinished


def compare_training(golden: Recording, suspect: Recording, request: Request) -> Report:
    return _Comparison(golden, suspect, request).report()


class _Comparison:
    def __init__(self, golden: Recording, suspect: Recording, request: Request) -> None:
        self._sides, self._request = (golden, suspect), request
        self._chosen = request.chosen(suspect)
        self._overrides = read_overrides(request.maps)
        shared = _updated_steps(golden) & _updated_steps(suspect)
        # Gradients come from all ranks, and weights from all earlier steps.
        self._steps = sorted(step for step in shared if request.step is None or step <= request.step)
        self._tasks: dict[Place, PassesTask] = {}
        self._ignored = Ignored(request.ignore)

    def _ranks(self, side: int, step: int) -> list[int]:
        return [place.rank for place in self._sides[side].parts if place.step == step]

    def _task(self, step: int, rank: int | None) -> PassesTask:
        """For one rank of each run, or else for all."""
        request = self._request
        own, theirs = (
            {r: side.parts[Place(step, r)] for r in self._ranks(index, step) if rank in (None, r)}
            for index, side in enumerate(self._sides)
        )
        place, limits = Place(step, min(theirs)), dataclasses.replace(request.limits, has_defaults=False)
        asked = self._overrides, request.ignore, request.tolerance
        task = Task(place, theirs[place.rank], None, *asked, limits=limits, drifts=step > 0)
        return self._tasks.setdefault(place, PassesTask(task, own, theirs))

    def _compared(self, tasks: Sequence[PassesTask]) -> list[PassesResult]:
        request = self._request
        return compare_steps(
            compare_passes, tasks, request.scheduler, request.jobs, lambda *at: request.progress("Comparing", *at)
        )

    def _passes(self) -> dict[int, list[PassesResult]]:
        """Equal ranks are compared one by one, unless they turn out to have divided the batch in another way."""
        tasks = []
        for step in self._steps:
            ranks = self._ranks(1, step)
            tasks += [self._task(step, rank) for rank in (ranks if ranks == self._ranks(0, step) else [None])]
        passes: dict[int, list[PassesResult]] = {step: [] for step in self._steps}
        for result in self._compared(tasks):
            passes[result.layers.place.step].append(result)
        again = [step for step, results in passes.items() if results[1:] and any(r.data_differs for r in results)]
        self._tasks = {place: task for place, task in self._tasks.items() if place.step not in again}
        if again:
            results = self._compared([self._task(step, None) for step in again])
            passes |= {step: [result] for step, result in zip(again, results, strict=True)}
        return passes

    def _read(self, step: int) -> tuple[Run, Run]:
        own, theirs = (
            Run({rank: side.training[Place(step, rank)]() for rank in self._ranks(index, step)})
            for index, side in enumerate(self._sides)
        )
        return own, theirs

    def _is_excused(self, culprit: Culprit) -> bool:
        node = Node(culprit.node, culprit.stage, (), (), tuple((culprit.module or "").split(".")))
        tolerance = self._request.tolerance
        return self._ignored.covers(node) or (tolerance is not None and culprit.error <= tolerance)

    def report(self) -> Report:
        passes = self._passes()
        results = [result for step in passes.values() for result in step]
        for result in results:
            result.layers.unused_patterns -= set(STAGES)
        check_names([result.layers for result in results])
        steps = judge_steps(passes, self._read, self._is_excused)
        chosen = [judged for judged in steps if self._request.step in (None, judged.step)]
        culprits = [culprit for judged in chosen for culprit in judged.faults if self._is_chosen(culprit)]
        culprits.sort(key=lambda culprit: (culprit.step, STAGES.index(culprit.stage)))
        verdict, headline = self._verdict(steps, chosen, culprits)
        shown = next((j for j in chosen if j.faults), None) or next((j for j in chosen if j.doubts), chosen[-1])
        wanted = culprits[0].rank if culprits else self._request.rank
        result = next((result for result in shown.passes if wanted in result.ranks), shown.passes[0])
        task = self._tasks[result.layers.place]
        layers = compare_passes(dataclasses.replace(task, task=dataclasses.replace(task.task, in_full=True))).layers
        routes = list(overflow_routes([result.layers for result in results]))
        routes = [route for route in routes if Place(route["step"], route["rank"]) in self._chosen]
        is_layer = bool(culprits) and culprits[0].operator not in STAGES
        return Report(
            verdict=verdict,
            headline=headline,
            output_error=layers.output_error,
            coverage=layers.coverage if result.has_calls else 0.0,
            culprits=culprits,
            contributors=layers.contributors if not culprits else [],
            not_compared=[*layers.not_compared * (is_layer or not culprits), *self._not_compared(steps)],
            notes=[
                *route_notes(routes),
                *self._notes(steps, bool(culprits)),
                *layers.notes * (is_layer or not culprits),
            ],
            outputs=layers.outputs,
            golden=self._sides[0].label,
            suspect=self._sides[1].label,
            graph=_with_culprits(layers.graph or Graph(), culprits),
            recorded={
                **layers.place._asdict(),
                **layers.details,
                "overflow_routes": routes,
                "places": [
                    row for judged in chosen for row in _rows(judged) if Place(row["step"], row["rank"]) in self._chosen
                ],
                "stages": [_stage_row(judged) for judged in steps],
                "parts_at": _parting(steps),
            },
            tasks=[
                task.of_paired_trees()
                for place, task in sorted(self._tasks.items())
                if self._request.step in (None, place.step)
            ],
        )

    def _is_chosen(self, culprit: Culprit) -> bool:
        """The gradients and the update are those of all ranks."""
        return self._request.rank in (None, culprit.rank) or culprit.operator in STAGES

    def _verdict(
        self, steps: Sequence[JudgedStep], chosen: Sequence[JudgedStep], culprits: Sequence[Culprit]
    ) -> tuple[Verdict, str]:
        if culprits:
            first = culprits[0]
            rank = f", rank {first.rank}" * (first.operator not in STAGES and len(self._ranks(1, first.step or 0)) > 1)
            where = f"The first is in step {first.step}{rank}." if culprits[1:] or rank else ""
            return "diverged", f"{counted(len(culprits), 'fault')}. " + (
                where or f"The runs first differ in step {first.step}, at the stage {first.stage}."
            )
        if other := next((culprit for judged in steps for culprit in judged.faults), None):
            return (
                "inconclusive",
                f"It follows from a fault in step {other.step}, rank {other.rank}: {other.explanation}",
            )
        if doubted := next((judged for judged in steps if judged.doubts), None):
            return "inconclusive", f"In step {doubted.step}: {doubted.doubts[0]} What could be compared shows no fault."
        if skipped := sorted({place.step for place in self._chosen} - set(self._steps)):
            lack = "the golden has no" if skipped[0] in _updated_steps(self._sides[1]) else "there is no update in"
            if skipped[0] in _updated_steps(self._sides[1]) or skipped[0] in _updated_steps(self._sides[0]):
                return (
                    "inconclusive",
                    f"What was compared shows no fault, but {lack} step {skipped[0]}. Choose with --step.",
                )
        results = [result for judged in chosen for result in judged.passes]
        if unfit := next((result.layers for result in results if result.layers.verdict == "degraded"), None):
            return "degraded", f"In {unfit.place}: {unfit.reason}"
        if any(FAULT in judged.statuses.values() for judged in steps):
            return "noise", "No fault, apart from what you ignore. What follows from that was not compared."
        if all(judged.statuses.get("gradients") == NOT_COMPARED for judged in chosen):
            return "inconclusive", "The loss scalers skip every update that was recorded. Capture more steps."
        errors = [judged.errors.get(stage, 0.0) for judged in chosen for stage in ("weights", "gradients")]
        errors += [result.layers.output_error or 0.0 for result in results]
        error = max(filter(math.isfinite, errors), default=0.0)
        is_whole = all(judged.statuses.get(stage) == AGREES for judged in chosen for stage in STAGES)
        every = f"every stage {'of' if is_whole else 'that could be compared in'} {counted(len(chosen), 'step')}"
        precision = max(("float32", *(result.precision for result in results)), key=roundoff)
        if error <= FLOAT32_OUTPUT:
            return "match", f"The runs agree to float32 rounding, in {every}."
        drift = chosen[-1].errors.get("weights", 0.0)
        grows = f"By step {chosen[-1].step} it has moved the weights {percent(drift)} apart." if drift else ""
        return (
            "noise",
            f"Rounding to {precision} explains {every}. {grows}".strip(),
        )

    def _not_compared(self, steps: Sequence[JudgedStep]) -> list[str]:
        found = [line for judged in steps for line in judged.not_compared]
        for role, recording in zip(("golden", "suspect"), self._sides, strict=True):
            alone = {place.step for place in recording.parts if self._request.step in (None, place.step)}
            if alone := alone - set(self._steps):
                found.append(f"the {role}'s step {min(alone)}" + f" and {len(alone) - 1} more" * (len(alone) > 1))
        results = [result for judged in steps for result in judged.passes]
        if not all(result.has_calls for result in results):
            found.append("the data and the calls of a model that compiled code calls")
        elif any(result.is_compiled for result in results):
            found.append("the layers inside compiled modules")
        return list(dict.fromkeys(found))

    def _notes(self, steps: Sequence[JudgedStep], has_culprits: bool) -> list[str]:
        notes = [note for judged in steps for note in judged.notes]
        is_inside = any(fault.stage in ("forward", "backward") for judged in steps for fault in judged.faults)
        if is_inside and any(result.is_compiled for result in steps[0].passes):
            notes.append("A compiled module is compared as a whole. Capture with --eager to see its layers.")
        notes += [f"In step {judged.step}: {judged.doubts[0]}" for judged in steps if judged.doubts][
            : int(has_culprits)
        ]
        if not all(result.is_same_layout for judged in steps for result in judged.passes):
            first = self._read(steps[0].step)
            own, theirs = (
                f"{counted(len(run.ranks), 'rank')} with {count} micro-batch{'es' * (count != 1)}"
                for run in first
                for count in [len(run.first.losses)]
            )
            notes += [f"The golden has {own}, and the suspect {theirs}."] * (own != theirs)
        return list(dict.fromkeys(notes))


def _with_culprits(graph: Graph, culprits: Sequence[Culprit]) -> Graph:
    """A call that differs only because of an earlier stage is not marked as at fault."""
    names = {name for culprit in culprits for name in (culprit.node, *culprit.repeats)}
    status = graph.overlays.get("status", {})
    for index, node in enumerate(graph.nodes):
        if status.get(index) == CULPRIT and node.name not in names:
            status[index] = UNVERIFIED
    return graph


def _rows(judged: JudgedStep) -> list[dict[str, Any]]:
    rows = []
    for result in judged.passes:
        error = max(result.errors.values(), default=0.0)
        for rank in result.ranks:
            culprits = [fault.node for fault in judged.faults if fault.rank == rank or fault.operator in STAGES]
            is_open = judged.doubts or {FAULT, FOLLOWS} & set(judged.statuses.values())
            verdict = (
                "diverged"
                if culprits
                else "inconclusive"
                if is_open
                else "match"
                if error <= FLOAT32_OUTPUT
                else "noise"
            )
            reason = (
                None
                if culprits
                else judged.doubts[0]
                if judged.doubts
                else "It follows from a fault."
                if is_open
                else ""
            )
            row = {"verdict": verdict, "largest_error": error, "culprits": culprits, "reason": reason}
            rows.append({"step": judged.step, "rank": rank, **row})
    return rows


def _stage_row(judged: JudgedStep) -> dict[str, Any]:
    def cell(stage: Any) -> dict[str, Any]:
        status = judged.statuses.get(stage, NOT_COMPARED)
        is_behind = FAULT in map(judged.statuses.get, STAGES[: STAGES.index(stage)])  # Its error is inherited.
        is_told = status == FAULT or (status == AGREES and not is_behind) or stage == "weights"
        return {"status": status, "error": judged.errors.get(stage) if is_told else None}

    return {"step": judged.step, **{stage: cell(stage) for stage in STAGES}}


def _parting(steps: Sequence[JudgedStep]) -> dict[str, Any] | None:
    for judged in steps:
        for stage in STAGES:
            if judged.statuses.get(stage) == FAULT or (judged.doubts and judged.statuses.get(stage) == NOT_COMPARED):
                return {"step": judged.step, "stage": stage}
    return None
