"""What a run's log tells of the earlier calls of `watch`: where each saved checkpoints, and where it started."""

from __future__ import annotations

import os
from pathlib import Path, PurePath
from typing import Any

from layerglass.training.branches import Branches, Fork
from layerglass.training.checkpoints import list_checkpoints
from layerglass.training.logfiles import LogFile, files_in
from layerglass.training.storage import Location


def earlier_folders(run_folder: Path) -> list[Path]:
    """The checkpoint folders in which this run was the last to save. Another run may have taken one over."""
    named = {name for file in _starts(run_folder) for name in _folders_of(file)}
    folders = sorted({Path(os.path.normpath(run_folder / name)) for name in named})
    return [folder for folder in folders if any(last.run == str(run_folder) for last in list_checkpoints(folder)[-1:])]


def add_logged_forks(branches: Branches, run_folder: Location) -> None:
    """Reads the forks from the log, for checkpoints that were saved without a `branches.json`."""
    starts = _starts(run_folder)
    if not any(PurePath(name).name == branches.folder.name for file in starts for name in _folders_of(file)):
        return
    logs_steps = any(_has_steps(file) for file in starts)
    saved = branches.checkpoints()
    for file, following in zip(starts, [*starts[1:], None], strict=False):
        own = [
            each for each in saved if file.started <= each.time and not (following and following.started < each.time)
        ]
        if logs_steps and not own and not _has_steps(file):  # It crashed at once, or only evaluated.
            continue
        after = max((each.number for each in saved if each.time < file.started), default=0)
        after = max([after, *(each.number - 1 for each in own[:1])])
        parent, source = _origin(branches, run_folder, file.index.lineage.get("resumed_from"), file.started)
        if branches.forks or source or parent != (after or None):
            branches.forks.append(Fork(after, parent, file.started, source))


def _starts(run_folder: Location) -> list[LogFile]:
    """Rank 0's file of each call of `watch`."""
    logs = files_in(run_folder)[0] if run_folder.is_dir() else []
    files = [file for file in (LogFile(*log) for log in logs) if file.reader == "native" and file.rank == 0]
    for file in files:
        file.refresh()
    return [file for file in files if "checkpoint_folders" in file.index.lineage]


def _folders_of(file: LogFile) -> list[str]:
    folders = file.index.lineage["checkpoint_folders"]
    return [name for name in folders if isinstance(name, str)] if isinstance(folders, list) else []


def _has_steps(file: LogFile) -> bool:
    return any(("scalar", tag) in file.index.series for tag in ("loss", "learning_rate", "time/step"))


def _origin(branches: Branches, run_folder: Location, resumed: Any, started: float) -> tuple[int | None, str | None]:
    if not isinstance(resumed, dict) or not isinstance(step := resumed.get("step"), int):
        return None, None
    if "run" not in resumed or "checkpoint" not in resumed:  # A trainer resumed from a checkpoint of its own.
        return branches.last_number(started, step, started), None
    path, saved = str(resumed["checkpoint"]), branches.checkpoints()
    of_run = [each for each in saved if each.run == resumed["run"] and each.time < started]
    same = [each.number for each in of_run if (each.path.name, each.step) == (PurePath(path).name, step)]
    if same:
        return same[0], None
    if resumed["run"] in (str(run_folder), *(each.run for each in saved)):  # It is deleted, or in another folder.
        return branches.last_number(started, step, started), None
    return None, path
