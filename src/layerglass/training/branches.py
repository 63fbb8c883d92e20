"""Which checkpoints of a folder lead to the state that was trained last.

Checkpoints are numbered in the order of saving, and each follows the one before it. Wherever training went on from
anywhere else, `branches.json` records a fork. So the branch is known before it has saved a checkpoint of its own.

That file has `format`, `version` and `forks`. The first checkpoint numbered above a fork's `after` follows its
`parent`, or nothing if that is null. A fork also has its `time`, and a `source` if it resumed from another run's file.
For checkpoints without checksums in a folder without this file, the forks are read from the run's log.
"""

from __future__ import annotations

import dataclasses
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from layerglass.base.errors import LayerglassError, one_line, refuse_newer
from layerglass.base.files import write_atomically
from layerglass.training.checkpoints import Checkpoint, DamagedError, file_name, files_by_number
from layerglass.training.storage import Location, is_remote, locate

BRANCHES = "branches.json"
_FORMAT, _VERSION = "layerglass-branches", 1


class Fork(msgspec.Struct, frozen=True):
    after: int
    """The highest number that was in use. Later checkpoints belong to the new branch."""
    parent: int | None
    """The folder's last checkpoint that leads to the new branch, if one does."""
    time: float
    source: str | None = None
    """The file that was resumed from, if it is not one of the run's own."""


class _Version(msgspec.Struct):
    format: str
    version: int


class _Stored(_Version):
    forks: list[Fork]


Link = Checkpoint | DamagedError | Location
"""A checkpoint of a branch, what is wrong with it, or the path of one in another run."""


class Branches:
    """One folder of checkpoints, as it was when it was read."""

    def __init__(self, folder: Location, run_folder: Location | None = None) -> None:
        self.folder = folder
        self.files = files_by_number(folder)
        self.forks: list[Fork] = []
        if (folder / BRANCHES).is_file():
            self.forks = _read(folder / BRANCHES)
        elif any(not saved._has_checksums for saved in self.checkpoints()) or (run_folder and not self.files):
            from layerglass.training.watch_history import add_logged_forks

            add_logged_forks(self, folder.parent if run_folder is None else run_folder)

    @property
    def highest(self) -> int:
        return max([0, *self.files, *(fork.after for fork in self.forks)])

    def checkpoints(self) -> list[Checkpoint]:
        """The readable ones of every branch, oldest first."""
        return [saved for saved in self.files.values() if isinstance(saved, Checkpoint)]

    def current(self) -> list[Link]:
        """The branch that was trained last, newest first."""
        found: list[Link] = [
            self.files[link] if isinstance(link, int) else locate(link) if is_remote(link) else self.folder / link
            for link in self._trace(self.highest, len(self.forks))
        ]
        if not found and self.files and self.forks and (parent := self.forks[-1].parent) is not None:
            return [DamagedError(f"{self.folder / file_name(parent)}: missing")]
        return found

    def leading_to(self, number: int | None) -> list[Checkpoint]:
        """That checkpoint and its ancestors, oldest first."""
        forks = sum(fork.after < (number or 0) for fork in self.forks)
        links = [self.files[link] for link in self._trace(number, forks) if isinstance(link, int)]
        return [saved for saved in reversed(links) if isinstance(saved, Checkpoint)]

    def last_number(self, when: float, step: int, saved_by: float = math.inf) -> int | None:
        """Of the branch that was being trained at the time `when`, the last checkpoint up to that step."""
        forks = sum(fork.time <= when for fork in self.forks)
        top = self.forks[forks].after if forks < len(self.forks) else self.highest
        for link in self._trace(top, forks):
            saved = self.files[link] if isinstance(link, int) else None
            if isinstance(saved, Checkpoint) and saved.time <= saved_by and saved.step <= step:
                return saved.number
        return None

    def fork_from(self, parent: int | None, source: Location | None = None) -> Fork | None:
        """None where training simply goes on from the folder's newest checkpoint."""
        is_at_fork = bool(self.forks) and self.forks[-1].after == self.highest
        if source is None and not is_at_fork and parent == (self.highest or None):
            return None
        return Fork(self.highest, parent, time.time(), None if source is None else self._named(source))

    def record(self, fork: Fork) -> None:
        assert isinstance(self.folder, Path)
        self.folder.mkdir(parents=True, exist_ok=True)
        stored = _Stored(_FORMAT, _VERSION, [*self.forks, fork])
        write_atomically(self.folder / BRANCHES, msgspec.json.encode(stored))

    def _named(self, source: Location) -> str:
        """Relative if it lies in the same project, which may then be moved as a whole."""
        if isinstance(source, Path) and isinstance(self.folder, Path):
            source, folder = source.resolve(), self.folder.resolve()
            if any(source.is_relative_to(above) for above in folder.parents[:-1][:3]):
                return os.path.relpath(source, folder)
        return str(source)

    def _trace(self, top: int | None, forks: int) -> list[int | str]:
        """From the number `top` back through the first `forks` forks: the numbers that have a file, and sources."""
        links: list[int | str] = []
        newest_first = sorted(self.files, reverse=True)
        is_followed = True  # Whether the walk is in the stretch that the fork at hand began.
        for fork in reversed(self.forks[:forks]):
            if top is not None and (is_followed or fork.after < top):
                links += [number for number in newest_first if fork.after < number <= top]
                links += [fork.source] if fork.source else []
                top, is_followed = fork.parent, False
        return links + [number for number in newest_first if top is not None and number <= top]


@dataclasses.dataclass
class Start:
    """Where in a folder's branches a training begins."""

    branches: Branches
    ancestors: list[Checkpoint]
    fork: Fork | None
    """To be recorded once a step is trained. Loading an old checkpoint only to evaluate it abandons nothing."""
    to_delete: list[Checkpoint] = dataclasses.field(default_factory=list)
    """Earlier checkpoints that the user asked to have deleted."""


def starts_from(checkpoint: Checkpoint | None, step: int, when: float, folders: Sequence[Branches]) -> list[Start]:
    """With no checkpoint, `step` is 0, or that of a trainer's own checkpoint, which it saved at the time `when`."""
    saved = [each for branches in folders for each in branches.checkpoints()]
    is_own = checkpoint is None or any(_is_same(checkpoint, each) for each in saved)
    starts = []
    for branches in folders:
        if checkpoint is None:
            parent = branches.last_number(when, step) if step else None
        elif same := [each.number for each in branches.checkpoints() if _is_same(checkpoint, each)]:
            parent = same[-1]
        elif is_own or any(each.run == checkpoint.run for each in saved):
            parent = branches.last_number(checkpoint.time, checkpoint.step, checkpoint.time)
        else:
            parent = None
        fork = branches.fork_from(parent, None if checkpoint is None or is_own else checkpoint.path)
        starts.append(Start(branches, branches.leading_to(parent), fork))
    return starts


def _is_same(first: Checkpoint, second: Checkpoint) -> bool:
    """Whatever their paths: one may be a copy."""
    return (first.time, first.step, first.run) == (second.time, second.step, second.run)


def _read(path: Location) -> list[Fork]:
    try:
        with path.open("rb") as file:
            content = file.read()
        refuse_newer(f"{path}: the file", msgspec.json.decode(content, type=_Version).version, _VERSION)
        return msgspec.json.decode(content, type=_Stored).forks
    except (OSError, msgspec.DecodeError) as error:
        raise LayerglassError(
            f"{path}: cannot tell which checkpoints were trained last ({one_line(error, 80)}); "
            "delete it, and give `resume` the path of a checkpoint"
        ) from error
