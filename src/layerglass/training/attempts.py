"""Groups launches into attempts. An attempt is one training from the start, with its resumes.

Attempts are not stored: they are worked out from the logs. `watch`, `Run.restart` and TensorBoard's `purge_step` say
where a writer starts. Otherwise its first step under the most often logged tag tells, so a setting that is logged once
at step 0 does not make a resume look like a rerun. A checkpoint belongs to the attempt that was writing at its time.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from layerglass.formats.logs.index import Key, merge_facts
from layerglass.training.launches import Launch, Part
from layerglass.training.series import Segment, Series, resolve
from layerglass.training.tags import is_held_out, is_loss

_PROCESS_FACTS = ("command", "host", "git", "packages", "seeds")


@dataclasses.dataclass(eq=False)
class Attempt:
    own: list[Segment]
    parent: Attempt | None = None
    inherited: list[Segment] = dataclasses.field(default_factory=list)
    """The parent's segments, as they were when this attempt branched off."""
    _ranks: dict[Key, list[int]] = dataclasses.field(default_factory=dict)
    _tags: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    joined_series: dict[tuple[Key, int], Series] = dataclasses.field(default_factory=dict)

    @property
    def id(self) -> str:
        return self.own[0].launch.leader.id

    @property
    def segments(self) -> list[Segment]:
        return self.inherited + self.own

    @property
    def parts(self) -> list[Part]:
        return [part for segment in self.segments for part in segment.launch.parts]

    @property
    def last(self) -> Launch:
        """The last launch that trained."""
        return next(segment.launch for segment in reversed(self.own) if not segment.is_evaluation)

    def add(self, segment: Segment) -> Attempt:
        self.own.append(segment)
        self._ranks, self._tags, self.joined_series = {}, {}, {}
        return self

    def tags(self, kind: str) -> list[str]:
        if kind not in self._tags:
            tags = {tag for part in self.parts for found, tag in part.counts if found == kind}
            self._tags[kind] = [tag for tag in sorted(tags) if self.ranks((kind, tag))]
        return self._tags[kind]

    def ranks(self, key: Key) -> list[int]:
        if key not in self._ranks:
            ranks = sorted({part.file.rank for part in self.parts if key in part.counts})
            self._ranks[key] = [rank for rank in ranks if not self.parent or len(self.series(key, rank).points.steps)]
        return self._ranks[key]

    def series(self, key: Key, rank: int) -> Series:
        if (key, rank) not in self.joined_series:
            self.joined_series[key, rank] = resolve(self.segments, key, rank)
        return self.joined_series[key, rank]

    def holds(self, launch: Launch, step: int) -> bool:
        """Whether what that launch saved at a step belongs here."""
        for segment in reversed(self.segments):
            if segment.launch is launch:
                return True
            if segment.cut is not None and step >= segment.cut:
                break
        return False

    def steps(self, key: Key | None = None) -> range:
        """The range of the steps under that tag, or under any."""
        found = range(0)
        for segment in self.segments:
            found = found if segment.cut is None else range(found.start, min(found.stop, segment.cut))
            if own := segment.launch.steps if key is None else segment.launch.tag_steps(key)[0]:
                found = range(min(found.start, own.start), max(found.stop, own.stop)) if found else own
        return found

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        for segment in self.own:
            added, before = segment.launch.facts, facts.get("config", {})
            if segment.is_evaluation:  # The run was not made by the command that evaluated it.
                added = {name: fact for name, fact in added.items() if name not in _PROCESS_FACTS or name not in facts}
            merge_facts(facts, added)
            if was := {key: fact for key, fact in before.items() if facts["config"][key] != fact}:
                facts["earlier_config"] = {**facts.get("earlier_config", {}), f"before step {segment.resumed_at}": was}
        if not facts.get("config"):
            configs = (each.launch.facts.get("config") for each in reversed(self.inherited) if not each.is_evaluation)
            facts["config"] = next(filter(None, configs), {})
        return facts


def attempts_of(launches: Sequence[Launch]) -> list[Attempt]:
    """The attempt that trained last comes last."""
    attempts: list[Attempt] = []
    for launch in launches:
        attempt = _place(launch, attempts) if attempts else Attempt([Segment(launch)])
        if attempt.last is launch:
            attempts = [*(other for other in attempts if other is not attempt), attempt]
    return attempts


def attempt_of(launch: Launch, attempts: Sequence[Attempt]) -> Attempt:
    return next(attempt for attempt in attempts if any(segment.launch is launch for segment in attempt.own))


def launch_that_saved(time: float, launches: Sequence[Launch]) -> Launch:
    """The launch that most likely saved a checkpoint at that time."""

    def likelihood(launch: Launch) -> tuple[bool, ...]:
        return launch.started <= time, "checkpoint_folders" in launch.facts, launch.was_writing_at(time)

    found = max(reversed(launches), key=likelihood)
    return found if found.started <= time else launches[0]


def changes_config(launch: Launch, attempt: Attempt) -> bool:
    """Whether it looks like the same script with other settings. If all keys are new, it is another script."""
    new, old = launch.facts.get("config", {}), attempt.facts()["config"]
    return bool(new.keys() & old.keys()) and any(key not in old or old[key] != fact for key, fact in new.items())


def is_rerun(launch: Launch, attempt: Attempt) -> bool:
    """Whether the command that made the attempt is run again, after it ended by itself or by Ctrl-C.

    A job that a scheduler stopped has recorded no ending, or has called `sys.exit` from its signal handler.
    """
    trained = (each.launch for each in reversed(attempt.segments) if each.launch.counts and not each.is_evaluation)
    last = next(trained, attempt.last)
    before, now = last.leader.state, launch.leader.state
    if last.status == "running" or str(before.get("error")).startswith("SystemExit"):
        return False
    repeats_settings = bool(launch.facts.get("config", {}).keys() & last.facts.get("config", {}).keys())
    is_new_process = any(before.get(key) != now.get(key) for key in ("pid", "born"))
    return launch.facts.get("command") == last.facts.get("command") and (repeats_settings or is_new_process)


def _place(launch: Launch, attempts: Sequence[Attempt]) -> Attempt:
    latest = attempts[-1]
    if launch.is_blank:
        return latest.add(Segment(launch, is_evaluation=True))
    if all(segment.launch.is_blank for segment in latest.segments):
        return latest.add(Segment(launch))
    if launch.leader.restart is not None:
        found = _after_restart(launch, launch.leader.restart, attempts)
    else:
        found = _by_steps(launch, attempts) if launch.counts else _without_points(launch, latest)
    return found or Attempt([Segment(launch)])


def _after_restart(launch: Launch, step: int, attempts: Sequence[Attempt]) -> Attempt | None:
    parent = _parent_of_restart(launch, step, attempts) if step > 0 else None
    if parent is None:
        return None
    # The steps of its checkpoints count too, since a run may log few points or none.
    saved = [got for each in parent.own if isinstance(got := each.launch.leader.state.get("checkpoint_step"), int)]
    steps = parent.steps()
    if steps and step <= steps.start and not (saved and "resumed_from" in launch.facts):
        return None
    if step > max([steps.stop - 1, *saved]):
        return parent.add(Segment(launch, step))
    return Attempt([Segment(launch, step, cut=step)], parent, parent.segments)


def _parent_of_restart(launch: Launch, step: int, attempts: Sequence[Attempt]) -> Attempt | None:
    if launch.previous is not None:
        return attempt_of(launch.previous, attempts)
    match launch.facts.get("resumed_from"):
        case {"time": float(time) | int(time), "run": folder}:
            launches = sorted((own.launch for each in attempts for own in each.own), key=lambda other: other.started)
            saver = launch_that_saved(time, launches)
            is_from_here = saver.was_writing_at(time) and saver.leader.state.get("folder", folder) == folder
            return attempt_of(saver, attempts) if is_from_here else None
    parents = _possible_parents(launch, attempts)
    return next((parent for parent in parents if _is_near(parent.steps(), step)), next(iter(parents), None))


def _by_steps(launch: Launch, attempts: Sequence[Attempt]) -> Attempt | None:
    """Places a launch that does not say where it starts, by its first step under the most often logged tag."""
    parents = _possible_parents(launch, attempts)
    if not parents:
        return None
    starts = list(_starts(launch, parents))
    if not starts:
        return _as_evaluation(launch, parents[0])
    parent, steps, step = next((start for start in starts if _is_near(start[1], start[2])), starts[0])
    if step <= steps.start:
        return None
    if step >= steps.stop and not _overlaps(launch, parent):
        return parent.add(Segment(launch, step))
    return Attempt([Segment(launch, step, cut=step, parent_end=steps.stop)], parent, parent.segments)


def _starts(launch: Launch, parents: Sequence[Attempt]) -> Iterator[tuple[Attempt, range, int]]:
    """For each parent that shares a main tag with the launch: the parent's steps, and the launch's first step."""
    for parent in parents:
        counts = _counts(parent)
        main = [key for key in counts if key[0] == "scalar"] or list(counts)
        main = [key for key in main if not is_held_out(key[1])] or main
        most = max(counts[key] for key in main)
        shared = [key for key in main if 2 * counts[key] >= most and key in launch.counts]
        shared.sort(key=lambda key: (not is_loss(key[1]), -counts[key], launch.first_step(key)))
        if shared:
            # A tag that is logged with no step, or by the batch within its epoch, starts at 0 after a resume too.
            key = next((key for key in shared if _rises(parent, key)), shared[0])
            found, step = parent.steps(key), launch.first_step(key) or 0
            if not found:
                continue
            yield parent, found, step
            if _is_near(found, step):
                return


def _rises(attempt: Attempt, key: Key) -> bool:
    return bool(attempt.steps(key)[1:]) and not any(segment.launch.tag_steps(key)[1] for segment in attempt.segments)


def _as_evaluation(launch: Launch, parent: Attempt) -> Attempt | None:
    """An evaluation after training, or a second writer of one TensorBoard run, abandons nothing."""
    if changes_config(launch, parent) or _overlaps(launch, parent):
        return None
    has_scalars, known = any(kind == "scalar" for kind, _ in launch.counts), _counts(parent)
    repeats = [key for key in launch.counts if key in known and (key[0] == "scalar" or not has_scalars)]
    start = parent.steps().start
    if repeats and max(launch.first_step(key) or 0 for key in repeats) <= start:
        return None
    is_a_script = launch.reader == "native" and (launch.facts.get("config") or launch.steps[1:])
    if is_a_script and not repeats and launch.steps.start <= start:
        return None
    return parent.add(Segment(launch, launch.steps.start, is_evaluation=True))


def _without_points(launch: Launch, latest: Attempt) -> Attempt | None:
    if not latest.steps() or changes_config(launch, latest):
        return None
    if launch.status in (None, "finished"):
        return latest.add(Segment(launch, latest.steps().stop, is_evaluation=True))
    # A job that was stopped from outside, and that has not come to its first step again.
    if {launch.status, latest.last.status} <= {"running", "killed"} and not _overlaps(launch, latest):
        return latest.add(Segment(launch, latest.steps().stop))
    return None


def _possible_parents(launch: Launch, attempts: Sequence[Attempt]) -> list[Attempt]:
    found = [attempt for attempt in reversed(attempts) if any(segment.launch.counts for segment in attempt.segments)]
    return sorted(found, key=lambda other: (other.last.reader != launch.reader, changes_config(launch, other)))


def _is_near(steps: range, step: int) -> bool:
    """A kill loses the last points, but a resume at step 1000 is not from a trial that ended at step 3."""
    return step <= 2 * steps.stop - steps.start


def _overlaps(launch: Launch, attempt: Attempt) -> bool:
    return launch.reader == attempt.last.reader == "native" and attempt.last.ended > launch.started


def _counts(attempt: Attempt) -> collections.Counter[Key]:
    counts = collections.Counter[Key]()
    for segment in attempt.segments:
        counts.update(segment.launch.counts)
    return counts
