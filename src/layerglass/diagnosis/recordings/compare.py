"""Compares two recordings, or checks a single one, over all chosen steps and ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from layerglass.base.errors import LayerglassError
from layerglass.diagnosis.recordings.pool import compare_steps
from layerglass.diagnosis.recordings.reporting import first_worst, listed, report_of, unless_skipped
from layerglass.formats.calls import Place, Recording
from layerglass.formats.mappings import MappingSpec
from layerglass.locating.limits import Limits
from layerglass.locating.recorded.comparison import compare_step
from layerglass.locating.recorded.jumps import JumpKind
from layerglass.locating.recorded.mapping import read_overrides
from layerglass.locating.recorded.ranks import judge_steps, overflow_routes
from layerglass.locating.recorded.step_result import StepResult, Task
from layerglass.report.result import Report, parse_report


@dataclass(frozen=True, slots=True)
class Request:
    step: int | None = None
    rank: int | None = None
    tensors: Sequence[Path] = ()
    scheduler: str | None = None
    jobs: int | None = None
    maps: Sequence[MappingSpec] = ()
    ignore: Sequence[str] = ()
    tolerance: float | None = None
    progress: Callable[[str, int, int], None] = lambda task, done, total: None
    limits: Limits = dataclasses.field(default_factory=Limits)

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance < float("inf"):
            raise LayerglassError(f"the tolerance is {self.tolerance}; give a relative error such as 1e-3")
        if self.jobs is not None and self.jobs < 1:
            raise LayerglassError(f"jobs is {self.jobs}; give 1 or more")
        if len(self.tensors) > 2:
            raise LayerglassError("--tensors is given more than twice; give the golden's folder, then the suspect's")

    def selects(self, place: Place) -> bool:
        return self.step in (None, place.step) and self.rank in (None, place.rank)

    def chosen(self, recording: Recording) -> list[Place]:
        places = list(filter(self.selects, recording.parts))
        if not places:
            asked = ", ".join(f"{k} {n}" for k, n in (("step", self.step), ("rank", self.rank)) if n is not None)
            raise LayerglassError(f"{recording.label}: it has no {asked}; it holds {_extent(recording)}")
        return places


def compare_recordings(
    golden: Recording | None,
    suspect: Recording,
    request: Request,
    forward_only: bool = False,
    in_full: Callable[[Task], StepResult] = compare_step,
) -> Report:
    """`in_full` compares the one step and rank that the report shows, for a caller who wants to keep more of it."""
    overrides = read_overrides(request.maps)
    golden_places = _golden_places(golden, suspect, request)

    def task_at(place: Place, is_shown: bool = False) -> Task:
        own = golden.parts[golden_places[place]] if golden else None
        asked = request.ignore, request.tolerance, is_shown, forward_only, request.limits
        return Task(place, suspect.parts[place], own, overrides, *asked)

    def compared(places: Sequence[Place]) -> list[StepResult]:
        tasks = [task_at(place, len(chosen) == 1 and place in chosen) for place in places]
        return compare_steps(
            in_full if tasks[0].in_full else compare_step,
            tasks,
            request.scheduler,
            request.jobs,
            lambda *at: request.progress("Comparing", *at),
        )

    chosen = [place for place in request.chosen(suspect) if place in golden_places]
    results = compared(chosen)
    written = [result.written_report or "" for result in results]
    if all(written) and request == Request(progress=request.progress):
        return parse_report(written[0], suspect.label)
    check_names(results)
    # Where an error comes from another rank or an earlier step, those are asked although they were not chosen.
    wanted = set(chosen)
    if related := [place for place in _related(results, golden_places) if place not in wanted]:
        results = sorted([*results, *compared(related)], key=lambda result: result.place)
    verdicts = [judged for judged in judge_steps(results) if judged.result.place in wanted]
    routes = [route for route in overflow_routes(results) if Place(route["step"], route["rank"]) in wanted]
    shown = first_worst(verdicts).result
    if shown.graph is None:
        shown = in_full(task_at(shown.place, is_shown=True))
    labels = golden.label if golden else "" if shown.one_sided else suspect.label, suspect.label
    unpaired = _unpaired("suspect", suspect, golden_places, request)
    unpaired += _unpaired("golden", golden, golden_places.values(), request)
    report = report_of(verdicts, shown, routes, labels, unpaired)
    report = unless_skipped(report, [place for place in request.chosen(suspect) if place not in golden_places])
    return dataclasses.replace(report, tasks=[task_at(place) for place in chosen])


def _golden_places(golden: Recording | None, suspect: Recording, request: Request) -> dict[Place, Place]:
    """Each of the suspect's places that the golden has too, and the golden's name for it."""
    if golden is None:
        return {place: place for place in suspect.parts}
    if len(golden.parts) == len(suspect.parts) == 1:  # The user has named the two folders that belong together.
        return dict(zip(suspect.parts, golden.parts, strict=True))
    golden_places = {place: place for place in suspect.parts if place in golden.parts}
    if golden_places.keys().isdisjoint(request.chosen(suspect)):
        raise LayerglassError(
            f"{golden.label}: it holds {_extent(golden)}, but none of those that are chosen of {suspect.label}; "
            "name the folder of one step and rank on each side"
        )
    return golden_places


def _related(results: Sequence[StepResult], places: Iterable[Place]) -> list[Place]:
    def steps_with(wanted: JumpKind) -> set[int]:
        return {result.place.step for result in results for kind, _ in result.findings if kind is wanted}

    receiving = steps_with(JumpKind.COLLECTIVE) | {result.place.step for result in results if result.arrival}
    updated = max(steps_with(JumpKind.WEIGHTS), default=0)
    return [place for place in places if place.step in receiving or place.step < updated]


def check_names(results: Sequence[StepResult]) -> None:
    if names := set.intersection(*(result.unused_names for result in results)):
        raise LayerglassError(f"--map: the suspect has no {min(names)!r}, or the golden no such partner; check both")
    if patterns := set.intersection(*(result.unused_patterns for result in results)):
        raise LayerglassError(f"--ignore {min(patterns)}: no call or module has such a name")


def _unpaired(role: str, recording: Recording | None, paired: Iterable[Place], request: Request) -> list[str]:
    alone = sorted(filter(request.selects, recording.parts.keys() - paired)) if recording else []
    return [f"{listed(alone)}, which only the {role} has"] if alone else []


def _extent(recording: Recording) -> str:
    spans = []
    for noun, numbers in zip(("step", "rank"), zip(*recording.parts, strict=True), strict=True):
        low, high = min(numbers), max(numbers)
        spans.append(f"{noun} {low}" if low == high else f"{noun}s {low} to {high}")
    return " and ".join(spans)
