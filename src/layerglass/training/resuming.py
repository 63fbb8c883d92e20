"""Finds a sound checkpoint to resume from, and takes a loader back to the place where it was saved."""

from __future__ import annotations

import heapq
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from layerglass.base.buckets.path import BucketPath
from layerglass.base.errors import LayerglassError
from layerglass.base.warn_once import Warner
from layerglass.training.branches import Branches, Link
from layerglass.training.checkpoints import CHECKPOINTS, Checkpoint, DamagedError, open_checkpoint, read_state
from layerglass.training.randomness import random_state, set_loader_state, set_random_state
from layerglass.training.storage import locate, one_listing


class Loaded(NamedTuple):
    checkpoint: Checkpoint
    state: dict[str, Any]
    of_ranks: dict[str, dict[str, Any]]
    """What the other ranks saved, by the name of the file."""


class TrainerStart(NamedTuple):
    step: int
    epoch: int
    origin: dict[str, Any] | None = None
    """What the lineage says of the trainer's own checkpoint, if it has resumed from one."""


def load_for(resume: Any, own: Sequence[Branches], warner: Warner) -> Loaded | None:
    """`True` means the last sound checkpoint of the branch that was trained last, if that branch has saved any."""
    if isinstance(resume, Checkpoint):
        return _load(resume)
    if resume is True:
        loaded = load_last(own, warner)
        if loaded is None and (others := [branches.folder for branches in own if branches.files]):
            warner.warn(
                "unsaved",
                f"the attempt that was trained last saved no checkpoint, so it starts again; those in {others[0]} "
                "are of an earlier attempt, and `resume` takes the path of one",
            )
        return loaded
    if not resume:
        return None
    if not isinstance(resume, str | os.PathLike | BucketPath):
        raise LayerglassError(f"resume is {resume!r}; give True, a checkpoint, or the path of one or of a run")
    path = locate(resume)
    with one_listing(path):
        if not path.is_dir():
            return _load(open_checkpoint(path))
        folders = [Branches(path), Branches(path / CHECKPOINTS)]
        if (loaded := load_last(folders, warner)) is not None:
            return loaded
    if any(branches.files for branches in folders):
        raise LayerglassError(f"{path}: the attempt that was trained last saved no checkpoint; give the path of one")
    raise LayerglassError(f"{path}: no checkpoint to resume from; check the path")


def load_last(folders: Sequence[Branches], warner: Warner) -> Loaded | None:
    problems: list[str] = []

    def readable(branch: list[Link]) -> Iterator[Checkpoint]:
        step = math.inf
        for link in branch:
            try:
                link = link if isinstance(link, Checkpoint | DamagedError) else open_checkpoint(link)
            except DamagedError as error:
                link = error
            if isinstance(link, DamagedError):
                problems.append(link.problem)
            elif link.step <= step:  # A later step is no ancestor, even where no fork is on record.
                step = link.step
                yield link

    branches = (readable(folder.current()) for folder in folders)
    for checkpoint in heapq.merge(*branches, key=lambda checkpoint: -checkpoint.time):
        try:
            loaded = _load(checkpoint)
        except DamagedError as error:
            problems.append(error.problem)
            continue
        for problem in problems:
            warner.warn(problem, f"{problem}; {checkpoint.path.name} of step {checkpoint.step} is used instead")
        return loaded
    if problems:
        raise LayerglassError(
            f"{problems[0]}, and no earlier checkpoint of this branch is sound; "
            "restore it, give the path of another, or move it away to start again"
        )
    return None


def _load(checkpoint: Checkpoint) -> Loaded:
    """Every rank checks the files of all, so that they fall back to the same checkpoint without a word between them."""
    paths = checkpoint.path.parent.glob("checkpoint-step-*.safetensors")
    of_ranks = {path.name: read_state(path) for path in paths if path.name.startswith(f"{checkpoint._ranks}.rank")}
    return Loaded(checkpoint, checkpoint.state(), of_ranks)


class DataPosition:
    """How far the pass over the data has come. A shuffled order is found again by replaying its random state."""

    def __init__(self) -> None:
        self.loader: Any = None
        self.taken = 0
        self._at_start: dict[str, Any] | None = None
        self._saved: dict[str, Any] | None = None

    def state(self) -> dict[str, Any]:
        return {"random": random_state(self.loader), "data": {"taken": self.taken, "random": self._at_start}}

    def restore(self, state: dict[str, Any]) -> None:
        set_random_state(state["random"])
        self._saved, self.taken, self._at_start = state["random"], state["data"]["taken"], state["data"]["random"]

    def end_epoch(self) -> None:
        self.taken, self._at_start = 0, None

    def start(self, loader: Iterable[Any]) -> Iterator[Any]:
        self.loader, saved, self._saved = loader, self._saved, None
        if saved is not None and self._at_start is not None:
            set_random_state(self._at_start, loader)
            batches = iter(loader)
            # They are really loaded, since workers draw random numbers of their own for each.
            for _ in itertools.islice(batches, self.taken):
                pass
            set_random_state(saved, loader)
            return batches
        if saved is not None:
            set_loader_state(saved, loader)
        self.taken, self._at_start = 0, random_state(loader)
        return iter(loader)
