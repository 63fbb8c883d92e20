"""`diff`, where a side is a recording."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from layerglass.base.errors import LayerglassError
from layerglass.base.printing import counted
from layerglass.diagnosis.recordings.pool import examine_all
from layerglass.diagnosis.recordings.reporting import leading, report_of, unless_skipped
from layerglass.formats.calls import Place, Recording
from layerglass.formats.mappings import MappingSpec
from layerglass.locating.recorded.examination import examine
from layerglass.locating.recorded.findings import Cause
from layerglass.locating.recorded.mapping import read_overrides
from layerglass.locating.recorded.outcome import Outcome, Task
from layerglass.locating.recorded.ranks import overflow_routes, rule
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

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance < float("inf"):
            raise LayerglassError(f"the tolerance is {self.tolerance}; give a relative error such as 1e-3")
        if self.jobs is not None and self.jobs < 1:
            raise LayerglassError(f"jobs is {self.jobs}; give 1 or more")
        if len(self.tensors) > 2:
            raise LayerglassError("--tensors is given more than twice; give the golden's folder, then the suspect's")

    def chosen(self, recording: Recording) -> list[Place]:
        places = [p for p in recording.parts if self.step in (None, p.step) and self.rank in (None, p.rank)]
        if not places:
            asked = ", ".join(f"{k} {n}" for k, n in (("step", self.step), ("rank", self.rank)) if n is not None)
            raise LayerglassError(f"{recording.label}: it has no {asked}; it holds {_extent(recording)}")
        return places


def compare_recordings(
    golden: Recording | None, suspect: Recording, request: Request, forward_only: bool = False
) -> Report:
    overrides = read_overrides(request.maps)
    twins = _twins(golden, suspect, request)

    def task_at(place: Place, in_full: bool = False) -> Task:
        own = golden.parts[twins[place]] if golden else None
        return Task(
            place, suspect.parts[place], own, overrides, request.ignore, request.tolerance, in_full, forward_only
        )

    def examined(places: Sequence[Place]) -> list[Outcome]:
        tasks = [task_at(place, len(chosen) == 1 and place in chosen) for place in places]
        return examine_all(tasks, request.scheduler, request.jobs, lambda *at: request.progress("Comparing", *at))

    chosen = [place for place in request.chosen(suspect) if place in twins]
    outcomes = examined(chosen)
    written = [outcome.written_report or "" for outcome in outcomes]
    if all(written) and request == Request(progress=request.progress):
        return parse_report(written[0], suspect.label)
    _check_names(outcomes)
    # Where an error comes from another rank or an earlier step, those are asked although they were not chosen.
    wanted = set(chosen)
    if related := [place for place in _related(outcomes, twins) if place not in wanted]:
        outcomes = sorted([*outcomes, *examined(related)], key=lambda outcome: outcome.place)
    rulings = [ruling for ruling in rule(outcomes) if ruling.outcome.place in wanted]
    routes = [route for route in overflow_routes(outcomes) if Place(route["step"], route["rank"]) in wanted]
    shown = leading(rulings).outcome
    if shown.graph is None:
        shown = examine(task_at(shown.place, in_full=True))
    labels = golden.label if golden else "" if shown.one_sided else suspect.label, suspect.label
    report = report_of(rulings, shown, routes, labels, _lacking(golden, suspect, twins, request))
    report = unless_skipped(report, [place for place in request.chosen(suspect) if place not in twins])
    return dataclasses.replace(report, tasks=[task_at(place) for place in chosen])


def _twins(golden: Recording | None, suspect: Recording, request: Request) -> dict[Place, Place]:
    """Each of the suspect's places that the golden has too, and the golden's name for it."""
    if golden is None:
        return {place: place for place in suspect.parts}
    if len(golden.parts) == len(suspect.parts) == 1:  # The user has named the two folders that belong together.
        return dict(zip(suspect.parts, golden.parts, strict=True))
    twins = {place: place for place in suspect.parts if place in golden.parts}
    if twins.keys().isdisjoint(request.chosen(suspect)):
        raise LayerglassError(
            f"{golden.label}: it holds {_extent(golden)}, but none of those that are chosen of {suspect.label}; "
            "name the folder of one step and rank on each side"
        )
    return twins


def _related(outcomes: Sequence[Outcome], places: Iterable[Place]) -> list[Place]:
    def steps_with(wanted: Cause) -> set[int]:
        return {outcome.place.step for outcome in outcomes for cause, _ in outcome.findings if cause is wanted}

    receiving = steps_with(Cause.COLLECTIVE) | {outcome.place.step for outcome in outcomes if outcome.arrival}
    updated = max(steps_with(Cause.WEIGHTS), default=0)
    return [place for place in places if place.step in receiving or place.step < updated]


def _check_names(outcomes: Sequence[Outcome]) -> None:
    if names := set.intersection(*(outcome.unused_names for outcome in outcomes)):
        raise LayerglassError(f"--map: the suspect has no {min(names)!r}, or the golden no such partner; check both")
    if patterns := set.intersection(*(outcome.unused_patterns for outcome in outcomes)):
        raise LayerglassError(f"--ignore {min(patterns)}: no call or module has such a name")


def _lacking(golden: Recording | None, suspect: Recording, twins: dict[Place, Place], request: Request) -> list[str]:
    parts = []
    sides = (("suspect", suspect, set(twins)), ("golden", golden, set(twins.values())))
    for role, recording, shared in sides:
        places = [place for place in (recording.parts if recording else ()) if place not in shared]
        if alone := [p for p in places if request.step in (None, p.step) and request.rank in (None, p.rank)]:
            more = f" and {counted(len(alone) - 1, 'other')}" if alone[1:] else ""
            parts.append(f"{alone[0]}{more}, which only the {role} has")
    return parts


def _extent(recording: Recording) -> str:
    spans = []
    for noun, numbers in zip(("step", "rank"), zip(*recording.parts, strict=True), strict=True):
        low, high = min(numbers), max(numbers)
        spans.append(f"{noun} {low}" if low == high else f"{noun}s {low} to {high}")
    return " and ".join(spans)
