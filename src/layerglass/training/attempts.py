"""Sorts launches into attempts. docs/runs.md gives the rules."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from layerglass.formats.logs.index import Key, merge_facts
from layerglass.training.launches import Launch, Part
from layerglass.training.series import Leg, Series, resolve
from layerglass.training.tags import is_held_out, is_loss

_SURROUNDINGS = ("command", "host", "git", "packages", "seeds")


@dataclasses.dataclass(eq=False)
class Attempt:
    own: list[Leg]
    parent: Attempt | None = None
    inherited: list[Leg] = dataclasses.field(default_factory=list)
    """The parent's, as they were when this one branched off."""
    _ranks: dict[Key, list[int]] = dataclasses.field(default_factory=dict)
    _tags: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    joined_series: dict[tuple[Key, int], Series] = dataclasses.field(default_factory=dict)

    @property
    def id(self) -> str:
        return self.own[0].launch.leader.id

    @property
    def legs(self) -> list[Leg]:
        return self.inherited + self.own

    @property
    def parts(self) -> list[Part]:
        return [part for leg in self.legs for part in leg.launch.parts]

    @property
    def last(self) -> Launch:
        """The last launch that trained."""
        return next(leg.launch for leg in reversed(self.own) if not leg.is_addition)

    def add(self, leg: Leg) -> Attempt:
        self.own.append(leg)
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
            self.joined_series[key, rank] = resolve(self.legs, key, rank)
        return self.joined_series[key, rank]

    def holds(self, launch: Launch, step: int) -> bool:
        """Whether what that launch saved at a step belongs here."""
        for leg in reversed(self.legs):
            if leg.launch is launch:
                return True
            if leg.cut is not None and step >= leg.cut:
                break
        return False

    def steps(self, key: Key | None = None) -> range:
        """From the lowest to the highest, under that tag or any."""
        found = range(0)
        for leg in self.legs:
            found = found if leg.cut is None else range(found.start, min(found.stop, leg.cut))
            if own := leg.launch.steps if key is None else leg.launch.course(key)[0]:
                found = range(min(found.start, own.start), max(found.stop, own.stop)) if found else own
        return found

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        for leg in self.own:
            told, before = leg.launch.facts, facts.get("config", {})
            if leg.is_addition:  # The run was not made by the command that evaluated it.
                told = {name: fact for name, fact in told.items() if name not in _SURROUNDINGS or name not in facts}
            merge_facts(facts, told)
            if was := {key: fact for key, fact in before.items() if facts["config"][key] != fact}:
                facts["earlier_config"] = {**facts.get("earlier_config", {}), f"before step {leg.resumed_at}": was}
        if not facts.get("config"):
            configs = (leg.launch.facts.get("config") for leg in reversed(self.inherited) if not leg.is_addition)
            facts["config"] = next(filter(None, configs), {})
        return facts


def attempts_of(launches: Sequence[Launch]) -> list[Attempt]:
    """The one that trained last comes last."""
    attempts: list[Attempt] = []
    for launch in launches:
        attempt = _place(launch, attempts) if attempts else Attempt([Leg(launch)])
        if attempt.last is launch:
            attempts = [*(other for other in attempts if other is not attempt), attempt]
    return attempts


def attempt_of(launch: Launch, attempts: Sequence[Attempt]) -> Attempt:
    return next(attempt for attempt in attempts if any(leg.launch is launch for leg in attempt.own))


def saver_at(time: float, launches: Sequence[Launch]) -> Launch:
    """Which of them saved a checkpoint at that time."""

    def likelihood(launch: Launch) -> tuple[bool, ...]:
        return launch.started <= time, "checkpoint_folders" in launch.facts, launch.was_writing_at(time)

    found = max(reversed(launches), key=likelihood)
    return found if found.started <= time else launches[0]


def changes_config(launch: Launch, attempt: Attempt) -> bool:
    """Whether it looks like the same script with other settings. Keys that are all new are another script's."""
    new, old = launch.facts.get("config", {}), attempt.facts()["config"]
    return bool(new.keys() & old.keys()) and any(key not in old or old[key] != fact for key, fact in new.items())


def is_rerun(launch: Launch, attempt: Attempt) -> bool:
    """Whether the command that made the attempt is run again, after it ended by itself or by Ctrl-C.

    A job that a scheduler stopped has recorded no ending, or has called `sys.exit` from its signal handler.
    """
    trained = (leg.launch for leg in reversed(attempt.legs) if leg.launch.counts and not leg.is_addition)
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
        return latest.add(Leg(launch, is_addition=True))
    if all(leg.launch.is_blank for leg in latest.legs):
        return latest.add(Leg(launch))
    if launch.leader.restart is not None:
        found = _after_restart(launch, launch.leader.restart, attempts)
    else:
        found = _by_steps(launch, attempts) if launch.counts else _without_points(launch, latest)
    return found or Attempt([Leg(launch)])


def _after_restart(launch: Launch, step: int, attempts: Sequence[Attempt]) -> Attempt | None:
    parent = _restarted(launch, step, attempts) if step > 0 else None
    if parent is None:
        return None
    # The steps of its checkpoints count too, since a run may log few points or none.
    saved = [got for leg in parent.own if isinstance(got := leg.launch.leader.state.get("checkpoint_step"), int)]
    steps = parent.steps()
    if steps and step <= steps.start and not (saved and "resumed_from" in launch.facts):
        return None
    if step > max([steps.stop - 1, *saved]):
        return parent.add(Leg(launch, step))
    return Attempt([Leg(launch, step, cut=step)], parent, parent.legs)


def _restarted(launch: Launch, step: int, attempts: Sequence[Attempt]) -> Attempt | None:
    if launch.previous is not None:
        return attempt_of(launch.previous, attempts)
    match launch.facts.get("resumed_from"):
        case {"time": float(time) | int(time), "run": folder}:
            launches = sorted((leg.launch for each in attempts for leg in each.own), key=lambda other: other.started)
            saver = saver_at(time, launches)
            is_from_here = saver.was_writing_at(time) and saver.leader.state.get("folder", folder) == folder
            return attempt_of(saver, attempts) if is_from_here else None
    parents = _likeliest_first(launch, attempts)
    return next((parent for parent in parents if _comes_near(parent.steps(), step)), next(iter(parents), None))


def _by_steps(launch: Launch, attempts: Sequence[Attempt]) -> Attempt | None:
    """For a writer that does not say where it starts. The tag that was logged most often tells."""
    parents = _likeliest_first(launch, attempts)
    if not parents:
        return None
    starts = list(_starts(launch, parents))
    if not starts:
        return _as_addition(launch, parents[0])
    parent, steps, step = next((start for start in starts if _comes_near(start[1], start[2])), starts[0])
    if step <= steps.start:
        return None
    if step >= steps.stop and not _overlaps(launch, parent):
        return parent.add(Leg(launch, step))
    return Attempt([Leg(launch, step, cut=step, reach=steps.stop)], parent, parent.legs)


def _starts(launch: Launch, parents: Sequence[Attempt]) -> Iterator[tuple[Attempt, range, int]]:
    """For each whose training the launch logs as well: its steps, and the launch's first."""
    for parent in parents:
        counts = _counts(parent)
        pace = [key for key in counts if key[0] == "scalar"] or list(counts)
        pace = [key for key in pace if not is_held_out(key[1])] or pace
        most = max(counts[key] for key in pace)
        shared = [key for key in pace if 2 * counts[key] >= most and key in launch.counts]
        shared.sort(key=lambda key: (not is_loss(key[1]), -counts[key], launch.first_step(key)))
        if shared:
            # A tag that is logged with no step, or by the batch within its epoch, starts at 0 after a resume too.
            key = next((key for key in shared if _rises(parent, key)), shared[0])
            found, step = parent.steps(key), launch.first_step(key) or 0
            if not found:
                continue
            yield parent, found, step
            if _comes_near(found, step):
                return


def _rises(attempt: Attempt, key: Key) -> bool:
    return bool(attempt.steps(key)[1:]) and not any(leg.launch.course(key)[1] for leg in attempt.legs)


def _as_addition(launch: Launch, parent: Attempt) -> Attempt | None:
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
    return parent.add(Leg(launch, launch.steps.start, is_addition=True))


def _without_points(launch: Launch, latest: Attempt) -> Attempt | None:
    if not latest.steps() or changes_config(launch, latest):
        return None
    if launch.status in (None, "finished"):
        return latest.add(Leg(launch, latest.steps().stop, is_addition=True))
    # A job that was stopped from outside, and that has not come to its first step again.
    if {launch.status, latest.last.status} <= {"running", "killed"} and not _overlaps(launch, latest):
        return latest.add(Leg(launch, latest.steps().stop))
    return None


def _likeliest_first(launch: Launch, attempts: Sequence[Attempt]) -> list[Attempt]:
    found = [attempt for attempt in reversed(attempts) if any(leg.launch.counts for leg in attempt.legs)]
    return sorted(found, key=lambda other: (other.last.reader != launch.reader, changes_config(launch, other)))


def _comes_near(steps: range, step: int) -> bool:
    """A kill loses the last points, but a resume at step 1000 is not from a trial that ended at step 3."""
    return step <= 2 * steps.stop - steps.start


def _overlaps(launch: Launch, attempt: Attempt) -> bool:
    return launch.reader == attempt.last.reader == "native" and attempt.last.ended > launch.started


def _counts(attempt: Attempt) -> collections.Counter[Key]:
    counts = collections.Counter[Key]()
    for leg in attempt.legs:
        counts.update(leg.launch.counts)
    return counts
