"""`RunLog`: a run as it is read back, whichever tool wrote it."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Callable, Collection
from itertools import starmap
from typing import TYPE_CHECKING, Any

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.buckets.service import BucketError
from layerglass.base.errors import LayerglassError
from layerglass.base.files import strict
from layerglass.graph import Graph, Node, Value
from layerglass.training import profiles
from layerglass.training.attempts import Attempt, changes_config, is_rerun, launch_that_saved
from layerglass.training.discovery import find_runs, name_below
from layerglass.training.environment import is_running_here
from layerglass.training.folder import RunFolder
from layerglass.training.logfiles import LogFile
from layerglass.training.masking import plain
from layerglass.training.series import Series
from layerglass.training.status import outcome
from layerglass.training.storage import Named, is_file, locate, one_listing, parallel_map
from layerglass.training.tags import is_internal

if TYPE_CHECKING:
    from layerglass.profiling.result import Profile
    from layerglass.training.diagnoses.finding import Finding
    from layerglass.training.run import Run

_EARLIER = re.compile(r"(.+)@([0-9]{1,9})")


def read_run(folder: Named, attempt: int | None = None) -> RunLog:
    """The run in a folder of ours, TensorBoard's, MindSpore's or SameDiff's, or in one log file.

    It is the latest attempt, unless `attempt` or a name such as "runs/first@1" gives the number of another.
    """
    path = locate(folder)
    with one_listing(path):
        if attempt is None and (named := _EARLIER.fullmatch(str(path))) and not (is_file(path) or path.is_dir()):
            return read_run(named[1], int(named[2]))
        run = RunLog(path)
    if not run._folder.files:
        below = read_runs(folder) if run.path.is_dir() else []
        remedy = f"name one of the runs below it, such as {below[0].path}" if below else "check the path"
        raise LayerglassError(f"{folder}: no training log of a known format; {remedy}")
    if not run.is_readable:
        raise LayerglassError(run.problems[0])
    if attempt is None:
        return run
    if attempt not in range(1, run.attempt_count + 1):
        raise LayerglassError(f"{folder}: it has no attempt {attempt!r}; give a number from 1 to {run.attempt_count}")
    return run.attempts()[attempt - 1]


def read_runs(folder: Named) -> list[RunLog]:
    """Every run in or below a folder. Each is followed by its earlier attempts, named NAME@1, NAME@2 and so on."""
    root = locate(folder)
    with one_listing(root):
        if is_file(root):
            runs = [read_run(root)]
        else:
            places = [path for path, _ in find_runs(root)]
            runs = parallel_map(root, lambda path: RunLog(path, name_below(root, path)), places)
    taken = {run.path / inner for run in runs for inner in subfolders_of(run)}
    return [each for run in runs if run.path not in taken for each in (run, *run.attempts()[:-1])]


def subfolders_of(run: RunLog) -> list[str]:
    """The names of the subfolders whose logs belong to an attempt in the run's folder."""
    return [file.path.parent.name for file in run._folder.files if file.path.parent.parent == run.path]


def findings_and_problems(run: RunLog) -> tuple[list[Finding], list[str]]:
    """For a list of runs, which one damaged histogram must not break. An outage concerns all, and is raised."""
    try:
        return run.findings(), run.problems
    except BucketError:
        raise
    except LayerglassError as error:
        return [], [*run.problems, f"{error}; the run is not diagnosed"]


def own_attempt(run: Run) -> RunLog:
    """The attempt that an open `Run` writes to. Beside a second writer it need not be the latest."""
    run.flush()
    log = RunLog(run.folder)
    ids = [part.id for launch in log._folder.launches for part in launch.parts if part.file.path == run._file]
    log._pinned = ids[-1] if ids else None
    return log


def step_to_follow(run: Run, tags: Collection[Any]) -> int | None:
    """The last step of what an open `Run` continues, or None if it starts from scratch. It is about to log `tags`."""
    log = own_attempt(run)
    if log._pinned is None:  # Its own file could not be written.
        return log.last_step(run.rank)
    own = next(launch for launch in log._folder.launches if any(part.id == log._pinned for part in launch.parts))
    if own.counts:
        return log.last_step(run.rank)
    earlier = next((each for each in reversed(log.attempts()) if each._attempt.steps()), None)
    if earlier is None or changes_config(own, earlier._attempt):
        return None
    if any(each.launch is not own and is_running_here(each.launch.leader.state) for each in earlier._attempt.own):
        return None
    adds_results = tags and not any(f"{known}/".startswith(f"{tag}/") for tag in tags for known in earlier.tags())
    return None if is_rerun(own, earlier._attempt) and not adds_results else earlier.last_step(run.rank)


class RunLog:
    """One attempt at a run: the latest, also after `refresh`, unless it is one of `attempts()`.

    Scalars are in memory. Larger entries are read from the files when they are asked for.
    Where several ranks logged a tag, the lowest of them answers unless `rank` is given.
    """

    def __init__(self, path: Named, name: str | None = None) -> None:
        self.path = locate(path)
        self.folder_name = self.path.resolve().name if name is None else name
        self._folder = RunFolder(self.path)
        self._seen = self._folder.version
        self._pinned: str | None = None

    def refresh(self) -> bool:
        """Take in what was written to the folder since. Returns whether there was anything."""
        self._folder.refresh()
        seen, self._seen = self._seen, self._folder.version
        return seen != self._seen

    def attempts(self) -> list[RunLog]:
        """All in the folder, the latest last. They share what was read, so refreshing one refreshes all."""
        return [self._pinned_to(attempt) for attempt in self._folder.attempts]

    def free_memory(self) -> None:
        """Drop the curves that were joined from several files. They are joined again when they are asked for."""
        self._attempt.joined_series.clear()

    @property
    def name(self) -> str:
        return self.folder_name if self.is_latest else f"{self.folder_name}@{self.attempt}"

    @property
    def attempt(self) -> int:
        """Its number, from 1."""
        return self._folder.attempts.index(self._attempt) + 1 if self._folder.attempts else 1

    @property
    def attempt_count(self) -> int:
        return len(self._folder.attempts) or 1

    @property
    def attempt_id(self) -> str:
        """Unlike the name, it stays the same when another attempt starts."""
        return self._attempt.id if self._folder.attempts else ""

    @property
    def is_latest(self) -> bool:
        return self.attempt == self.attempt_count

    @property
    def parent(self) -> RunLog | None:
        """The attempt with whose points before `branched_at` this one begins."""
        parent = self._attempt.parent
        return None if parent is None else self._pinned_to(parent)

    @property
    def branched_at(self) -> int | None:
        return next((segment.cut for segment in self._attempt.own), None)

    @property
    def signature(self) -> str:
        """It changes whenever what the attempt reads of the logs does."""
        parts = self._attempt.parts
        return " ".join(f"{part.id}:{part.end or (part.file.size, part.file.modified)}" for part in parts)

    @property
    def tool(self) -> str:
        """One of layerglass, tensorboard, mindspore and samediff."""
        readers = [segment.launch.reader for segment in self._attempt.own]
        return "layerglass" if "native" in readers or not readers else readers[0]

    @property
    def status(self) -> str:
        """One of running, finished, failed and killed; unknown for another tool's run, or a bucket's stale copy."""
        return outcome(self._attempt)[0]

    @property
    def updated(self) -> float:
        """When the attempt's logs last changed, in seconds since 1970."""
        parts = (part for segment in self._attempt.own for part in segment.launch.parts)
        return max((part.state["time"] if part.end else part.file.modified for part in parts), default=math.nan)

    @property
    def ranks(self) -> list[int]:
        return sorted({file.rank for file in self._files})

    @property
    def restarts(self) -> list[int]:
        """The steps from which training was taken up again."""
        steps: set[int] = set()
        for segment in self._attempt.segments:
            if segment.resumed_at is not None and not segment.is_evaluation:
                steps = {step for step in steps if segment.cut is None or step < segment.cut} | {segment.resumed_at}
        return sorted(steps)

    @property
    def is_readable(self) -> bool:
        """False if every file is beyond reading. One that has no whole record yet may just have been started."""
        return any(file.index.offset for file in self._folder.files) or not self.problems

    @property
    def problems(self) -> list[str]:
        """What could not be read, a line for each file. A tail that is not whole yet is no problem."""
        lines = []
        for file in self._files:
            if file.problem:
                lines.append(f"{file.path}: {file.problem}")
            elif file.index.skipped:
                lines.append(f"{file.path}: {file.index.skipped:,} damaged bytes are skipped")
            elif file.reader == "samediff" and file.index.state.get("damaged_at") == file.index.offset:
                lines.append(f"{file.path}: it is damaged at byte {file.index.offset:,}; the rest cannot be read")
            elif not file.index.offset and file.size > 2**12 and file.reader != "native":
                lines.append(f"{file.path}: no whole record; it is damaged, or not a log")
        return lines

    @property
    def config(self) -> dict[str, Any]:
        return plain(self._facts().get("config", {}))

    @property
    def lineage(self) -> dict[str, Any]:
        """What the run was made from and what it made. A fact that is not known has no key."""
        from layerglass.training.checkpoints import CHECKPOINTS, checkpoints_in

        facts = plain(self._facts())
        if self.tool == "layerglass":
            seeds = {key: seed for key, seed in facts.get("config", {}).items() if key.lower().endswith("seed")}
            last = {tag: self.scalar(tag)[1][-1:].tolist() for tag in self.tags() if not is_internal(tag)}
            facts["seeds"] = facts.get("seeds", {}) | seeds
            facts["metrics"] = {tag: values[0] for tag, values in last.items()} | facts.get("metrics", {})
            folders = facts.pop("checkpoint_folders", [CHECKPOINTS])
            saved = [found for folder in folders for found in checkpoints_in(self.path / folder, refusing_newer=False)]
            if len(self._folder.attempts) > 1:
                launches = self._folder.launches
                saved = [one for one in saved if self._attempt.holds(launch_that_saved(one.time, launches), one.step)]
            facts["checkpoints"] = facts.get("checkpoints", []) + [found.to_dict() for found in saved]
            facts["error"] = outcome(self._attempt)[1]
        return {name: fact for name, fact in facts.items() if fact not in (None, "", {}, [])}

    def tags(self, kind: str = "scalar") -> list[str]:
        """Of the kind "scalar", "histogram", "image", "text" or "tensor"."""
        return list(self._attempt.tags(kind))

    def ranks_of(self, tag: str, kind: str = "scalar") -> list[int]:
        return list(self._attempt.ranks((kind, tag)))

    def scalar(self, tag: str, rank: int | None = None) -> tuple[Array, Array]:
        """The steps and the values, in the order in which they were logged. Steps may repeat and go back."""
        points = self._resolved("scalar", tag, rank).points
        return _read_only(points.steps), _read_only(points.values)

    def steps(self, tag: str, kind: str = "scalar", rank: int | None = None) -> Array:
        return _read_only(self._resolved(kind, tag, rank).points.steps)

    def times(self, tag: str, kind: str = "scalar", rank: int | None = None) -> Array:
        """When each step was logged, in seconds since 1970."""
        return _read_only(self._resolved(kind, tag, rank).points.times)

    def entry(
        self, tag: str, kind: str, step: int | None = None, rank: int | None = None, *, position: int | None = None
    ) -> Any:
        """A histogram, an image, a text or a tensor: the last, the last at `step`, or that at a position in `steps`."""
        series = self._resolved(kind, tag, rank)
        steps = series.points.steps
        at = len(steps) - 1 if step is None else int(np.flatnonzero(steps == step).max(initial=-1))
        if not 0 <= (at := at if position is None else position) < len(steps):
            asked = f"step {step}" if position is None else f"position {position}"
            raise LayerglassError(f"{self.path}: the {kind} {tag!r} has no {asked}; see steps(tag, {kind!r})")
        if kind == "scalar":
            return float(series.points.values[at])
        return series.source(at).load(int(series.points.places[at]), int(series.points.values[at]), kind)

    def graph(self) -> Graph | None:
        """The model's graph, as last logged."""
        for part in reversed(self._attempt.parts):
            if ("graph", "") in part.counts:
                points = part.points(("graph", ""))
                return part.file.load(int(points.places[-1]), int(points.values[-1]), "graph")
        return None

    def pipeline(self) -> Graph | None:
        """The data pipeline: a node for each stage, with its parameters as attributes."""
        stages = plain(self._facts().get("pipeline"))
        if not stages:
            return None
        graph = Graph("data", format=self.tool)
        for at, stage in enumerate(stages):
            name, made = f"{stage['role']} {at}", graph.add_value(Value(f"{stage['role']} {at}"))
            graph.nodes.append(Node(name, stage["name"], tuple(stage["inputs"]), (made,), (), "", stage["parameters"]))
        graph.outputs = {"batches": len(stages) - 1}
        return graph

    def profile_steps(self, rank: int | None = None) -> list[int]:
        """The last step of each profile that a `ProfileListener` made."""
        return list(self._profiles(rank))

    def profile(self, step: int | None = None, rank: int | None = None) -> Profile | None:
        from layerglass.profiling.result import parse_profile

        found = profiles.read_saved(self.path, self._profiles(rank), profiles.PROFILE, step)
        return found and parse_profile(*found)

    def profile_trace(self, step: int | None = None, rank: int | None = None) -> bytes | None:
        """Compressed with gzip, as Perfetto takes it."""
        found = profiles.read_saved(self.path, self._profiles(rank), profiles.TRACE, step)
        return found and found[0]

    def findings(self) -> list[Finding]:
        """What is wrong with the run, in the order of the steps."""
        from layerglass.training.diagnoses import diagnose

        return diagnose(self)

    def last_step(self, rank: int | None = None) -> int | None:
        """The highest step of any scalar."""
        tags = [tag for tag in self.tags() if rank is None or rank in self.ranks_of(tag)]
        return max((int(self.steps(tag, rank=rank).max()) for tag in tags), default=None)

    def to_arrow(self) -> Any:
        """Every scalar as a `pyarrow.Table`, for pandas or DuckDB: tag, rank, step, time and value."""
        import pyarrow as pa

        schema = pa.schema({"tag": "string", "rank": "int64", "step": "int64", "time": "double", "value": "double"})
        batches = []
        for tag in self.tags():
            for rank in self.ranks_of(tag):
                steps, times, values, _ = self._resolved("scalar", tag, rank).points
                columns = [pa.repeat(tag, len(steps)), pa.repeat(rank, len(steps)), steps, times, values]
                batches.append(pa.record_batch(columns, schema))
        return pa.Table.from_batches(batches, schema)

    def to_dict(self) -> dict[str, Any]:
        """An entry of `layerglass runs --json`."""
        lineage = self.lineage
        findings, problems = findings_and_problems(self)
        entry = {
            "name": self.name,
            "status": self.status,
            "config": lineage.pop("config", {}),
            "scalars": {tag: _statistics(self.scalar(tag)[1]) for tag in self.tags()},
            "tool": self.tool,
            "updated": self.updated,
            "step": self.last_step(),
            "attempt": {
                "id": self.attempt_id,
                "number": self.attempt,
                "count": self.attempt_count,
                "folder": self.folder_name,
                "parent": self.parent and self.parent.name,
                "branched_at": self.branched_at,
            },
            "lineage": lineage,
            "findings": [finding.to_dict() for finding in findings],
            "problems": problems,
        }
        return strict(entry)

    def __repr__(self) -> str:
        return f"<RunLog {self.name!r}: {self.tool}, {self.status}>"

    @property
    def _attempt(self) -> Attempt:
        return self._folder.attempt(self._pinned)

    @property
    def _files(self) -> list[LogFile]:
        return list(dict.fromkeys(part.file for part in self._attempt.parts))

    def _pinned_to(self, attempt: Attempt) -> RunLog:
        log = copy.copy(self)
        log._pinned = attempt.id
        return log

    def _profiles(self, rank: int | None) -> dict[int, str]:
        return profiles.profiled(self._folder, self._attempt, rank)

    def _resolved(self, kind: str, tag: str, rank: int | None) -> Series:
        ranks = self.ranks_of(tag, kind)
        if not ranks:
            known = self.tags(kind)
            listed = ", ".join(map(repr, known[:8])) + ", ..." * (len(known) > 8)
            raise LayerglassError(f"{self.path}: no {kind} has the tag {tag!r}; it has {listed or 'none'}")
        if rank is not None and rank not in ranks:
            raise LayerglassError(f"{self.path}: rank {rank} did not log {tag!r}; these did: {ranks}")
        return self._attempt.series((kind, tag), ranks[0] if rank is None else rank)

    def _facts(self) -> dict[str, Any]:
        facts = self._attempt.facts()
        for name, has_form in _FORMS.items():
            if name in facts and not (isinstance(facts[name], list) and all(starmap(has_form, enumerate(facts[name])))):
                facts[f"{name}_note"] = facts.pop(name)  # A user's own fact that happens to have this name.
        return facts


def _is_stage(position: int, stage: Any) -> bool:
    match stage:
        case {"name": str(), "role": str(), "parameters": dict(), "inputs": list(inputs)}:
            return all(isinstance(earlier, int) and 0 <= earlier < position for earlier in inputs)
    return False


_FORMS: dict[str, Callable[[int, Any], bool]] = {
    "pipeline": _is_stage,
    "checkpoints": lambda _, saved: isinstance(saved, dict) and isinstance(saved.get("path"), str),
    "checkpoint_folders": lambda _, folder: isinstance(folder, str) and "\0" not in folder,
}
"""The lists among the facts that we read, each with a test of an item at its position."""


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _statistics(values: Array) -> dict[str, Any]:
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (None, None)
    return {"count": len(values), "last": float(values[-1]), "min": low, "max": high}
