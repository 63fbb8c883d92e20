"""A recording of some steps and ranks, alone or beside a golden one."""

from __future__ import annotations

import dataclasses
import functools
import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from layerglass.base.errors import LayerglassError
from layerglass.formats.calls import Place, Recording
from layerglass.graph import Graph
from layerglass.viewer.graphs.calls import RecordedTree, SequenceTree
from layerglass.viewer.graphs.document import Choice, Document, Sheet, report_shown
from layerglass.viewer.graphs.judging import Judgement, JudgingJob, chosen_place, tasks_of

if TYPE_CHECKING:
    from layerglass.locating.recorded.step_result import Task
    from layerglass.report.result import Report

_QUICKLY_JUDGED = 20_000
"""Calls, in all steps and ranks."""
_SHEETS_KEPT = 4


@dataclasses.dataclass
class Verdicts:
    """What is known so far. After an edit the document takes a new one, so that a late answer does no harm."""

    report: Report | None = None
    found: dict[Place, Judgement | LayerglassError] = dataclasses.field(default_factory=dict)
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def note(self, asked: Place, answer: Judgement | LayerglassError) -> None:
        if isinstance(answer, Judgement):
            self.found[answer.place], self.report = answer, self.report or answer.report
        else:
            self.found[asked] = answer


class StepsDocument(Document):
    """A source with steps and ranks. If it is large, it is drawn first and judged afterwards."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = list(places)
        self.verdicts = Verdicts()
        self.sheets: dict[Place, Sheet] = {}

    @abstractmethod
    def read(self, place: Place) -> Sheet: ...

    @abstractmethod
    def job(self, choice: Choice) -> JudgingJob: ...

    def note_partners(self, sheet: Sheet, partners: Mapping[str, str]) -> None:
        """Takes the pairs that the comparison found, by name."""

    def place_of(self, choice: Choice) -> Place:
        return chosen_place(self.places, choice, self.verdicts.report)

    def sheet(self, choice: Choice) -> Sheet:
        place = self.place_of(choice)
        if place not in self.sheets:
            for stale in list(self.sheets)[: 1 - _SHEETS_KEPT]:
                del self.sheets[stale]
            sheet = self.sheets[place] = self.read(place)
            places = [other._asdict() for other in self.places]
            sheet.about = {"place": place._asdict(), "places": places, "pending": True, **sheet.about}
        return self.sheets[place]

    def opening(self, choice: Choice) -> Sheet:
        place, sheet = self.place_of(choice), self.sheet(choice)
        work = sum(len(tree.names) for tree in sheet.trees) * (1 if self.verdicts.report else len(self.places))
        if place not in self.verdicts.found and work < _QUICKLY_JUDGED:
            self.verdicts.note(place, self.job(choice).judge())
        place, sheet = self.place_of(choice), self.sheet(choice)
        if sheet.about["pending"] and place in self.verdicts.found:
            self._show_verdict(sheet, self.verdicts.found[place])
        return sheet

    def pending_work(self, choice: Choice) -> Callable[[], None] | None:
        return self.work_on(self.job(choice)) if self.opening(choice).about["pending"] else None

    def work_on(self, job: JudgingJob) -> Callable[[], None]:
        verdicts, place = self.verdicts, self.place_of(job.choice)

        def work() -> None:
            with verdicts.lock:  # Another window may be waiting for the same.
                if chosen_place(self.places, job.choice, verdicts.report) not in verdicts.found:
                    verdicts.note(place, job.judge_in_child())

        return work

    def _show_verdict(self, sheet: Sheet, judgement: Judgement | LayerglassError) -> None:
        sheet.about["pending"] = False
        if isinstance(judgement, LayerglassError):  # The graph is worth showing without a verdict.
            sheet.about["trouble"] = str(judgement)
            return
        if len(sheet.trees) == 1 and not judgement.report.culprits:  # With no golden, only NaN and Inf can be found.
            return
        sheet.about |= report_shown(judgement.report)
        if judgement.local:
            sheet.about |= {"overall": sheet.about["report"], "report": judgement.local.to_dict(with_values=True)}
        tree = sheet.trees[0]
        entries = {name: entry for entry, name in enumerate(tree.names)}
        for name, overlay in judgement.overlays.items():
            tree.overlays[name] = {entries[call]: value for call, value in overlay.items() if call in entries}
        if len(sheet.trees) == 2:
            self.note_partners(sheet, judgement.partners)


def pair_runs(trees: Sequence[SequenceTree]) -> None:
    """A run or a part is no call, and goes with whatever holds its members' partners."""
    for tree, other in (trees, trees[::-1]):
        for entry in reversed([entry for entry, kind in enumerate(tree.kinds) if kind in ("run", "part")]):
            partner = next((tree.partners[member] for member in tree.members(entry) if member in tree.partners), None)
            if partner is not None:
                tree.partners[entry] = other.parents[partner] or partner


class RecordingDocument(StepsDocument):
    """A capture or a dump; or two of them, as `diff` compared them."""

    def __init__(self, tasks: Sequence[Task], labels: tuple[str, str], report: Report | None = None) -> None:
        super().__init__([task.place for task in tasks])
        self._tasks = {task.place: task for task in tasks}
        self._labels = labels
        self.verdicts.report = report and dataclasses.replace(report, graph=Graph(), tasks=())

    @classmethod
    def of_recording(cls, recording: Recording) -> RecordingDocument:
        return cls(tasks_of(recording.parts), (recording.label, ""))

    def job(self, choice: Choice) -> JudgingJob:
        return JudgingJob(
            self._labels[0], functools.partial(list, [*self._tasks.values()]), choice, self.verdicts.report
        )

    def read(self, place: Place) -> Sheet:
        from layerglass.locating.recorded.comparison import StepComparison

        found = StepComparison(self._tasks[place])
        suspect = RecordedTree(found.suspect, self._labels[0])
        about: dict[str, Any] = {"facts": [("format", found.suspect.format)], "operators": len(suspect.entries)}
        if not found.golden:
            return Sheet([suspect], about)
        golden = RecordedTree(found.golden, self._labels[1])
        pairs = [(call, own) for call, own in found.partners.items() if call in suspect.entries]
        suspect.partners = {suspect.entries[call]: golden.entries[own] for call, own in pairs if own in golden.entries}
        golden.partners = {own: entry for entry, own in suspect.partners.items()}
        pair_runs([suspect, golden])
        return Sheet([suspect, golden], {**about, "matched": True})
