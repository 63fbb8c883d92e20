"""The verdict on a recording, and what it means for each call of one step and rank.

This file is also the script of the process that judges a large recording, so that the server stays free meanwhile.
"""

from __future__ import annotations

import dataclasses
import gc
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from layerglass.base.errors import LayerglassError
from layerglass.base.processes import last_error_line, run_python
from layerglass.formats.calls import Part, Place, Recording
from layerglass.graph import Graph
from layerglass.viewer.graphs.document import Choice
from layerglass.viewer.graphs.overlays import CULPRIT, NOT_COMPARED, STATUSES, as_numbers

if TYPE_CHECKING:
    from layerglass.locating.recorded.comparison import StepComparison
    from layerglass.locating.recorded.step_result import Task
    from layerglass.report.result import Report


class Judgement(NamedTuple):
    report: Report
    """On all steps and ranks."""
    place: Place
    local: Report | None
    """On this place alone, if there are others."""
    overlays: dict[str, dict[str, float]]
    """By the name of the suspect's call."""
    partners: dict[str, str]


def chosen_place(places: Sequence[Place], choice: Choice, report: Report | None) -> Place:
    fitting = [place for place in places if choice.step in (None, place.step) and choice.rank in (None, place.rank)]
    if not fitting:
        raise LayerglassError("there is no such step and rank in this recording; choose another")
    facts = (report.recorded if report else None) or {}
    shown = Place(facts.get("step", -1), facts.get("rank", -1))
    return shown if shown in fitting else fitting[0]


@dataclass(frozen=True)
class JudgingJob:
    """All that is needed to reach a verdict. It can be pickled, so that a child process can do the work."""

    label: str
    tasks: Callable[[], Sequence[Task]]
    """Made when they are needed, since that imports NumPy."""
    choice: Choice
    report: Report | None = None
    """If there is one already."""
    others: dict[Place, Part] = field(default_factory=dict)
    """Steps and ranks in other files, which an error may have come from."""
    compared: dict[Place, StepComparison] = field(default_factory=dict, init=False)
    """The verdict and the colours both need the comparison of the place on screen."""

    def judge(self) -> Judgement | LayerglassError:
        import numpy as np

        from layerglass.formats.registry import no_garbage_collection

        tasks = {task.place: task for task in self.tasks()}
        try:
            with no_garbage_collection(), np.errstate(all="ignore"):
                report = self.report or self._report(tasks)
                place = chosen_place(list(tasks), self.choice, report)
                found = self.compared.get(place) or self._compare(dataclasses.replace(tasks[place], in_full=True))
                light = dataclasses.replace(report, graph=Graph(), tasks=(), side_by_side=None)
                local = _report_at(light, place, found) if len(tasks) > 1 else None
        except LayerglassError as error:
            return error
        partners = {call.name: own.name for call, own in found.partners.items()}
        return Judgement(light, place, local, _overlays(found, report, place), partners)

    def judge_in_child(self) -> Judgement | LayerglassError:
        child = run_python(f"import {__name__} as module; module._serve()", pickle.dumps(self))
        if child.returncode:
            last = last_error_line(child)
            return LayerglassError(f"the comparison stopped ({last or 'perhaps for lack of memory'})")
        return pickle.loads(child.stdout)

    def _compare(self, task: Task) -> StepComparison:
        from layerglass.locating.recorded.comparison import StepComparison

        found = StepComparison(dataclasses.replace(task, with_graph=False))
        if task.in_full:
            self.compared[task.place] = found
        return found

    def _report(self, tasks: dict[Place, Task]) -> Report:
        from layerglass.diagnosis.recordings.compare import Request, compare_recordings

        first = next(iter(tasks))
        parts = {**self.others, **{place: task.suspect for place, task in tasks.items()}}
        request = Request(first.step, first.rank, jobs=1) if self.others else Request()
        recording = Recording(self.label, dict(sorted(parts.items())))
        return compare_recordings(None, recording, request, in_full=lambda task: self._compare(task).result())


def tasks_of(parts: Mapping[Place, Part]) -> list[Task]:
    """For a recording that holds its own golden, or has none."""
    from layerglass.locating.recorded.mapping import Overrides
    from layerglass.locating.recorded.step_result import Task

    return [Task(place, part, None, Overrides()) for place, part in parts.items()]


def _serve() -> None:
    gc.disable()
    if hasattr(os, "nice"):  # The first picture is being made meanwhile.
        os.nice(5)
    job = pickle.load(sys.stdin.buffer)
    sys.stdout.buffer.write(pickle.dumps(job.judge()))
    sys.stdout.flush()
    os._exit(0)  # Freeing millions of objects would only keep the page waiting.


def _report_at(report: Report, place: Place, found: StepComparison) -> Report | None:
    """A report names each fault once, with the figures of the place where it first shows. These are the place's own."""
    from layerglass.locating.verdict import Facts, decide
    from layerglass.report.redaction import without_values

    facts = report.recorded or {}
    row = next((row for row in facts.get("places", ()) if (row["step"], row["rank"]) == place), None)
    if row is None or facts.get("stages"):  # The stages of training runs are shown for all steps together.
        return None
    first_here = {culprit.node: culprit for culprit in report.culprits if (culprit.step, culprit.rank) == place}
    if (facts["step"], facts["rank"]) == place:
        culprits = list(first_here.values())
    else:
        result = found.result()
        seen = {culprit.node: dataclasses.replace(culprit, **place._asdict()) for _, culprit in result.findings}
        known = {culprit.node: culprit for culprit in report.culprits} | seen | first_here
        culprits = [known[name] for name in dict.fromkeys([*row["culprits"], *first_here]) if name in known]
        names = ("output_error", "coverage", "contributors", "not_compared", "notes", "outputs")
        report = dataclasses.replace(report, proof=None, **{name: getattr(result, name) for name in names})
    if culprits or row["culprits"]:
        verdict, headline = decide(Facts(faults=len(culprits or row["culprits"])))
    else:
        verdict, headline = row["verdict"], row["reason"]
    local = dataclasses.replace(report, verdict=verdict, headline=headline, culprits=culprits, recorded=None)
    return local if report.holds_values else without_values(dataclasses.replace(local, holds_values=True))


def _overlays(found: StepComparison, report: Report, place: Place) -> dict[str, dict[str, float]]:
    from layerglass.locating.recorded.measure import floor_of
    from layerglass.report.places import culprits_at

    walk = found.walk
    if not walk.errors and found.golden:  # A file that `diff -o` wrote from two models holds only its own report.
        names = [node.name for node in report.graph.nodes]
        return {k: {names[n]: v for n, v in marks.items()} for k, marks in as_numbers(report.graph.overlays).items()}
    confirmed = culprits_at(report, place)
    blamed = [finding for finding in walk.findings if finding.call.name in confirmed]
    status = {call.name: min(STATUSES[word], NOT_COMPARED) for call, word in found.status.items()}
    # A file that `diff -o` wrote may lack the statistics by which its own report found a culprit.
    named = {f.call.name for f in blamed} | {call.name for call in found.redacted_culprits}
    marks: dict[str, dict[str, float]] = {"status": {**status, **dict.fromkeys(named, CULPRIT)}}
    if found.golden:
        clear = [call for call in walk.errors if not call.children and status[call.name] < NOT_COMPARED]
        marks["error"] = {c.name: walk.added.get(c, 0.0) for c in clear} | {f.call.name: f.error for f in blamed}
        marks["accumulated"] = {call.name: error for call, error in walk.errors.items()}
        marks["expected"] = {call.name: floor_of(call.outputs[0], call.outputs[0]) for call in clear if call.outputs}
        marks["expected"] |= {finding.call.name: finding.expected for finding in blamed}
    return marks
