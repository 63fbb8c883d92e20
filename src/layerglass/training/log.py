"""`RunLog`: a run as it is read back, whichever tool wrote it."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import starmap
from typing import TYPE_CHECKING, Any

import numpy as np

from layerglass.arrays import Array
from layerglass.buckets.service import BucketError
from layerglass.errors import LayerglassError
from layerglass.files import strict
from layerglass.formats.logs.index import Key, merge_facts
from layerglass.graph import Graph, Node, Value
from layerglass.training import profiles
from layerglass.training.discovery import files_of, find_runs, name_below
from layerglass.training.logfiles import LogFile
from layerglass.training.masking import plain
from layerglass.training.series import Series, resolve
from layerglass.training.status import outcome
from layerglass.training.storage import Location, Named, is_file, locate, one_listing, side_by_side
from layerglass.training.tags import is_internal

if TYPE_CHECKING:
    from layerglass.profiling.result import Profile
    from layerglass.training.diagnoses.finding import Finding

_TOOLS = {"native": "layerglass", "mindspore_lineage": "mindspore"}


def read_run(folder: Named) -> RunLog:
    """The run in a folder of ours, TensorBoard's, MindSpore's or SameDiff's, or in one log file."""
    run = RunLog(folder)
    if not run._files:
        below = read_runs(folder) if run.path.is_dir() else []
        remedy = f"name one of the runs below it, such as {below[0].path}" if below else "check the path"
        raise LayerglassError(f"{folder}: no training log of a known format; {remedy}")
    if not run.is_readable:
        raise LayerglassError(run.problems[0])
    return run


def read_runs(folder: Named) -> list[RunLog]:
    """Every run in or below a folder."""
    root = locate(folder)
    with one_listing(root):
        if is_file(root):
            return [read_run(root)]
        places = [path for path, _ in find_runs(root)]
        runs = side_by_side(root, lambda path: RunLog(path, name_below(root, path)), places)
    taken = {run.path / inner for run in runs for inner in subfolders_of(run)}
    return [run for run in runs if run.path not in taken]


def subfolders_of(run: RunLog) -> list[str]:
    """The names of those whose logs are a part of the run."""
    return [file.path.parent.name for file in run._files if file.path.parent.parent == run.path]


class RunLog:
    """Scalars are in memory. Larger entries are read from the files when they are asked for.

    Where several ranks logged a tag, the lowest of them answers unless `rank` is given.
    """

    def __init__(self, path: Named, name: str | None = None) -> None:
        self.path = locate(path)
        self.name = self.path.resolve().name if name is None else name
        self._known: dict[Location, LogFile] = {}
        self._files: list[LogFile] = []
        self._series: dict[tuple[Key, int], Series] = {}
        self._tags: dict[str, list[str]] = {}
        self._has_news = False
        self.refresh()

    def refresh(self) -> bool:
        """Take in what was written since. Returns whether there was anything."""
        with one_listing(self.path):
            return self._take_in()

    def _take_in(self) -> bool:
        try:
            logs, inner = files_of(self.path)
        except OSError as error:
            raise LayerglassError(f"{self.path}: {error.strerror}; check the path") from error
        self._known = {log[0]: self._known.get(log[0]) or LogFile(*log) for log in logs + inner}
        try:
            self._has_news |= any(side_by_side(self.path, LogFile.refresh, self._known.values()))
        except BucketError:  # Some files may have grown before it.
            self._has_news, self._series, self._tags = True, {}, {}
            raise
        files, extra = ([self._known[path] for path, _ in found] for found in (logs, inner))
        extra = [file for file in extra if file.reader == "tensorboard" and "config" in file.index.lineage]
        # With different settings in each, they are the trials of a sweep and stay runs of their own.
        if files and all(file.index.lineage == extra[0].index.lineage for file in extra):
            files += extra
        if not self._has_news and files == self._files:
            return False
        self._files, self._series, self._tags, self._has_news = files, {}, {}, False
        return True

    @property
    def tool(self) -> str:
        """One of layerglass, tensorboard, mindspore and samediff."""
        readers = [file.reader for file in self._files]
        reader = "native" if "native" in readers or not readers else readers[0]
        return _TOOLS.get(reader, reader)

    @property
    def status(self) -> str:
        """One of running, finished, failed and killed; unknown for another tool's run."""
        return outcome(self._files)[0]

    @property
    def updated(self) -> float:
        """When a file of the run last changed, in seconds since 1970."""
        return max((file.modified for file in self._files), default=math.nan)

    @property
    def ranks(self) -> list[int]:
        return sorted({file.rank for file in self._files})

    @property
    def restarts(self) -> list[int]:
        """The steps from which training was taken up again."""
        files = [file for file in self._files if file.rank == self.ranks[0] and file.index.series]
        steps, earlier = set(), set[Key]()
        for file in files:
            again = [int(pieces[0].steps[0]) for key, pieces in file.index.series.items() if key in earlier]
            steps.update([step for _, step in file.index.restarts] or sorted(again)[:1])
            earlier.update(key for key in file.index.series if key[0] == "scalar")
        return sorted(steps - {0})

    @property
    def is_readable(self) -> bool:
        """False if every file is beyond reading. One that has no whole record yet may just have been started."""
        return any(file.index.offset for file in self._files) or not self.problems

    @property
    def problems(self) -> list[str]:
        """What could not be read, a line for each file. A tail that is not whole yet is no problem."""
        lines = []
        for file in self._files:
            if file.problem:
                lines.append(f"{file.path}: {file.problem}")
            elif file.index.skipped:
                lines.append(f"{file.path}: {file.index.skipped:,} damaged bytes are skipped")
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
            facts["checkpoints"] = facts.get("checkpoints", []) + [found.to_dict() for found in saved]
            facts["error"] = outcome(self._files)[1]
        return {name: fact for name, fact in facts.items() if fact not in (None, "", {}, [])}

    def tags(self, kind: str = "scalar") -> list[str]:
        """Of the kind "scalar", "histogram", "image", "text" or "tensor"."""
        if kind not in self._tags:
            tags = {tag for file in self._files for found, tag in file.index.series if found == kind}
            self._tags[kind] = [tag for tag in sorted(tags) if len(self.steps(tag, kind))]
        return list(self._tags[kind])

    def ranks_of(self, tag: str, kind: str = "scalar") -> list[int]:
        return sorted({file.rank for file in self._files if (kind, tag) in file.index.series})

    def scalar(self, tag: str, rank: int | None = None) -> tuple[Array, Array]:
        """The steps and the values."""
        points = self._resolved("scalar", tag, rank).points
        return _read_only(points.steps), _read_only(points.values)

    def steps(self, tag: str, kind: str = "scalar", rank: int | None = None) -> Array:
        return _read_only(self._resolved(kind, tag, rank).points.steps)

    def times(self, tag: str, kind: str = "scalar", rank: int | None = None) -> Array:
        """When each step was logged, in seconds since 1970."""
        return _read_only(self._resolved(kind, tag, rank).points.times)

    def entry(self, tag: str, kind: str, step: int | None = None, rank: int | None = None) -> Any:
        """A histogram, an image, a text or a tensor: the one at `step`, or the last."""
        series = self._resolved(kind, tag, rank)
        steps = series.points.steps
        at = len(steps) - 1 if step is None else int(steps.searchsorted(step))
        if not 0 <= at < len(steps) or (step is not None and steps[at] != step):
            raise LayerglassError(f"{self.path}: the {kind} {tag!r} has no step {step}; see steps(tag, {kind!r})")
        if kind == "scalar":
            return float(series.points.values[at])
        return series.source(at).load(int(series.points.places[at]), int(series.points.values[at]), kind)

    def graph(self) -> Graph | None:
        """The model's graph, as last logged."""
        for file in reversed(self._files):
            if ("graph", "") in file.index.series:
                points = file.index.points(("graph", ""))
                return file.load(int(points.places[-1]), int(points.values[-1]), "graph")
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
        return list(profiles.profiled(self.path, rank))

    def profile(self, step: int | None = None, rank: int | None = None) -> Profile | None:
        from layerglass.profiling.result import parse_profile

        found = profiles.read_saved(self.path, profiles.PROFILE, step, rank)
        return found and parse_profile(*found)

    def profile_trace(self, step: int | None = None, rank: int | None = None) -> bytes | None:
        """Compressed with gzip, as Perfetto takes it."""
        found = profiles.read_saved(self.path, profiles.TRACE, step, rank)
        return found and found[0]

    def findings(self) -> list[Finding]:
        """What is wrong with the run, in the order of the steps."""
        from layerglass.training.diagnoses import diagnose

        return diagnose(self)

    def last_step(self, rank: int | None = None) -> int | None:
        files = [file for file in self._files if rank in (None, file.rank)]
        tags = {tag for file in files for kind, tag in file.index.series if kind == "scalar"}
        return max((int(step) for tag in tags for step in self.steps(tag, rank=rank)[-1:]), default=None)

    def to_arrow(self) -> Any:
        """Every standing scalar as a `pyarrow.Table`, for pandas or DuckDB: tag, rank, step, time and value."""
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
        lineage, problems = self.lineage, self.problems
        try:
            findings = self.findings()
        except LayerglassError as error:  # One damaged histogram must not cost the listing of every run.
            findings, problems = [], [*problems, f"{error}; the run is not diagnosed"]
        entry = {
            "name": self.name,
            "status": self.status,
            "config": lineage.pop("config", {}),
            "scalars": {tag: _statistics(self.scalar(tag)[1]) for tag in self.tags()},
            "tool": self.tool,
            "updated": self.updated,
            "step": self.last_step(),
            "lineage": lineage,
            "findings": [finding.to_dict() for finding in findings],
            "problems": problems,
        }
        return strict(entry)

    def __repr__(self) -> str:
        return f"<RunLog {self.name!r}: {self.tool}, {self.status}>"

    def _resolved(self, kind: str, tag: str, rank: int | None) -> Series:
        key = kind, tag
        ranks = self.ranks_of(tag, kind)
        if not ranks:
            known = sorted({tag for file in self._files for found, tag in file.index.series if found == kind})
            listed = ", ".join(map(repr, known[:8])) + ", ..." * (len(known) > 8)
            raise LayerglassError(f"{self.path}: no {kind} has the tag {tag!r}; it has {listed or 'none'}")
        if rank is not None and rank not in ranks:
            raise LayerglassError(f"{self.path}: rank {rank} did not log {tag!r}; these did: {ranks}")
        rank = ranks[0] if rank is None else rank
        if (key, rank) not in self._series:
            self._series[key, rank] = resolve([file for file in self._files if file.rank == rank], key)
        return self._series[key, rank]

    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        for file in sorted(self._files, key=lambda file: -file.rank):  # The lowest rank has the last word.
            merge_facts(facts, file.index.lineage)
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
