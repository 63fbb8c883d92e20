"""Groups a folder's log files into launches. A launch is one start of training, on all of its ranks."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

from layerglass.formats.logs.index import Key, Points, merge_facts
from layerglass.training.environment import HEARTBEAT
from layerglass.training.logfiles import LogFile, in_written_order

_NO_POINTS = ("graph", "profile")


@dataclasses.dataclass(eq=False)
class Part:
    """A file, or what it holds between two restarts."""

    file: LogFile
    started: float
    facts: dict[str, Any]
    state: dict[str, Any]
    restart: int | None = None
    """The step that its writer gave to `restart`."""
    start: int = 0
    end: int | None = None

    @property
    def id(self) -> str:
        return hashlib.sha256(os.fsencode(f"{self.file.path.name} {self.start}")).hexdigest()[:12]

    @functools.cached_property
    def counts(self) -> dict[Key, int]:
        if not self.start and self.end is None:
            return {key: sum(len(piece.steps) for piece in pieces) for key, pieces in self.file.index.series.items()}
        return {key: count for key in self.file.index.series if (count := len(self.points(key).steps))}

    def points(self, key: Key) -> Points:
        points = self.file.index.points(key)
        end = None if self.end is None else points.places.searchsorted(self.end)
        return points.take(slice(points.places.searchsorted(self.start), end))


@dataclasses.dataclass(eq=False)
class Launch:
    parts: list[Part]
    """The first, the `leader`, is that of the lowest rank that started anew."""
    previous: Launch | None = None
    """What the same processes wrote before they restarted."""
    _tag_steps: dict[Key, tuple[range, bool]] = dataclasses.field(default_factory=dict)

    @property
    def leader(self) -> Part:
        return self.parts[0]

    @property
    def started(self) -> float:
        return self.leader.started

    @property
    def ended(self) -> float:
        """The time of its last row. Only our own logs record it."""
        ours = (part for part in self.parts if part.file.reader == "native")
        return max((float(part.state.get("time", 0)) for part in ours), default=0.0)

    @property
    def reader(self) -> str:
        return self.leader.file.reader.removesuffix("_lineage")

    @property
    def status(self) -> str | None:
        """As its leader last wrote it, so a process that was killed outright is still "running"."""
        return self.leader.state.get("status") if self.reader == "native" else None

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        for part in sorted(self.parts, key=lambda part: -part.file.rank):  # The lowest rank has the last word.
            merge_facts(facts, part.facts)
        return facts

    @functools.cached_property
    def counts(self) -> collections.Counter[Key]:
        """The number of points for each tag, on the rank that has most."""
        counts = collections.Counter[Key]()
        for part in self.parts:
            counts |= collections.Counter({key: n for key, n in part.counts.items() if key[0] not in _NO_POINTS})
        return counts

    @functools.cached_property
    def steps(self) -> range:
        """The range of the steps, under any tag."""
        found = [part.points(key).steps for part in self.parts for key in part.counts if key[0] not in _NO_POINTS]
        lowest = min((int(steps.min()) for steps in found), default=0)
        return range(lowest, max((int(steps.max()) + 1 for steps in found), default=0))

    @property
    def is_blank(self) -> bool:
        """True for a file that was only just made, or that cannot be read."""
        return not (self.counts or self.facts or self.status)

    def first_step(self, key: Key) -> int | None:
        return next((int(part.points(key).steps[0]) for part in self.parts if key in part.counts), None)

    def tag_steps(self, key: Key) -> tuple[range, bool]:
        """The range of a tag's steps, and whether they ever go back."""
        if key not in self._tag_steps:
            steps = next((part.points(key).steps for part in self.parts if key in part.counts), None)
            if steps is None:
                return range(0), False
            self._tag_steps[key] = range(int(steps.min()), int(steps.max()) + 1), bool((steps[1:] < steps[:-1]).any())
        return self._tag_steps[key]

    def was_writing_at(self, time: float) -> bool:
        return self.started <= time <= self.ended + 4 * HEARTBEAT * (self.status == "running")


def launches_of(files: Sequence[LogFile], inner: Sequence[LogFile]) -> list[Launch]:
    """Oldest first. `inner` are TensorBoard's files of hyperparameters, from subfolders."""
    ours = [file for file in files if file.reader == "native"]
    launches = [launch for ranks in _group_ranks(ours) for launch in _split_at_restarts(ranks)]
    starts: dict[Launch | None, float] = {None: -math.inf}
    for launch in launches:  # A clock may go back, but a restart still follows what it restarts.
        starts[launch] = max(launch.started, starts[launch.previous])
    launches.sort(key=starts.__getitem__)
    for file in ours:
        if file.index.state.get("helper"):
            _join_forked(_whole(file), launches)
    own = list(launches)
    for launch in _of_other_tools([file for file in files if file.reader != "native"], inner):
        concurrent = _running_at_same_time(launch, own)
        if concurrent is not None and not launch.counts.keys() & concurrent.counts.keys():
            concurrent.parts += launch.parts
            del concurrent.counts
        else:  # Of two logs of the same training, ours knows more and so counts as the later.
            later = (other for other in own if other is concurrent or other.started > launch.started)
            launches.insert(next(map(launches.index, later), len(launches)), launch)
    return launches


def _group_ranks(files: Sequence[LogFile]) -> list[list[LogFile]]:
    """Groups files that were started at about the same time, since a rank does not know the others' files."""
    groups: list[list[LogFile]] = []
    trainers = sorted((file for file in files if not file.index.state.get("helper")), key=lambda file: file.rank)
    for _, of_rank in itertools.groupby(trainers, lambda file: file.rank):
        left = dict(enumerate(of_rank))
        if len(left) == len(groups):  # The clocks of their machines may then be any way apart.
            pairs = [(at, at) for at in left]
        else:
            pairs = list(itertools.product(left, range(len(groups))))
            pairs.sort(key=lambda pair: _distance(left[pair[0]], groups[pair[1]][0]))
        for at, group in pairs:
            if at in left and groups[group][-1].rank != left[at].rank:
                groups[group].append(left.pop(at))
        groups = sorted(groups + [[file] for file in left.values()], key=lambda group: group[0].started)
    return groups


def _distance(first: LogFile, second: LogFile) -> tuple[float, float]:
    """The time from the end of one to the start of the other, and then that between their starts."""
    ended = min(file.index.state.get("time", file.started) for file in (first, second))
    return max(first.started - ended, second.started - ended, 0), abs(first.started - second.started)


def _split_at_restarts(files: Sequence[LogFile]) -> list[Launch]:
    """A rank that restarted less often than the others goes on in each of their later launches."""
    ranks = [_parts_of(file) for file in files]
    launches: list[Launch] = []
    for at in range(max(map(len, ranks))):
        parts = sorted(ranks, key=lambda parts: len(parts) <= at)
        launches.append(Launch([each[min(at, len(each) - 1)] for each in parts], launches[-1] if at else None))
    return launches


def _whole(file: LogFile) -> Part:
    return Part(file, file.started, file.index.lineage, file.index.state)


def _parts_of(file: LogFile) -> list[Part]:
    parts = [_whole(file)]
    for place, step, time, facts in file.index.restarts:
        last = parts[-1]
        ended = dataclasses.replace(last, end=place, facts=facts, state={**last.state, "status": "finished"})
        if not any(kind not in _NO_POINTS for kind, _ in ended.counts):
            last.restart = step
            continue
        ended.state = {key: fact for key, fact in ended.state.items() if key != "error"} | {"time": time}
        # The settings still hold after a restart, but what was reached does not.
        stale = [name for name in ("metrics", "resumed_from") if last.facts.get(name) == facts.get(name)]
        fresh = {name: fact for name, fact in last.facts.items() if name not in stale}
        parts[-1:] = ended, Part(file, time, fresh, file.index.state, step, place)
    return parts


def _join_forked(part: Part, launches: list[Launch]) -> None:
    earlier = [launch for launch in launches if launch.started <= part.started] or launches[:1]
    if not earlier:
        launches.append(Launch([part]))
    else:
        max(reversed(earlier), key=lambda launch: launch.was_writing_at(part.started)).parts.append(part)


def _of_other_tools(files: Sequence[LogFile], inner: Sequence[LogFile]) -> list[Launch]:
    launches: list[Launch] = []
    settings: dict[Launch, list[LogFile]] = {}
    for file in sorted([*files, *inner], key=lambda file: in_written_order(file.path)):
        stem = file.path.name.removesuffix("_lineage")
        if file in inner:
            if launches:
                settings.setdefault(launches[-1], []).append(file)
        elif stem != file.path.name and launches and launches[-1].leader.file.path.name.startswith(stem):
            launches[-1].parts.append(_whole(file))
        else:
            launches += _split_at_restarts([file])
    for launch, found in settings.items():
        # With different settings in each, they are the trials of a sweep and stay runs of their own.
        if all(file.index.lineage == found[0].index.lineage for file in found):
            launch.parts += map(_whole, found)
    return launches


def _running_at_same_time(launch: Launch, ours: Sequence[Launch]) -> Launch | None:
    """Our own launch during which another tool logged its first point."""
    if not ours:
        return None
    first = min((float(part.points(key).times[0]) for part in launch.parts for key in part.counts), default=math.nan)
    return next((own for own in reversed(ours) if own.was_writing_at(first)), None)
