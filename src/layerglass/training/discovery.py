"""Finds runs by the names of their files, without reading any."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from layerglass.base.errors import LayerglassError
from layerglass.training.logfiles import files_in, format_of
from layerglass.training.storage import Location, is_file

Logs = list[tuple[Location, str]]
"""Files with their formats."""

_NAMED_BY_TIME = re.compile(r"\d{9,}\.\d+")
_NO_RUNS = ("node_modules", "__pycache__", "site-packages")


class RunFiles(NamedTuple):
    own: Logs
    inner: Logs
    """In subfolders named after the time, where PyTorch's add_hparams writes. They may be runs of their own."""

    def paths(self) -> list[Location]:
        return [path for path, _ in self.own + self.inner]


def files_of(run: Location) -> RunFiles:
    if is_file(run):
        return RunFiles([(run, reader)] if (reader := format_of(run, True)) else [], [])
    return _classified(*files_in(run))


def find_runs(
    root: Location, follows: Callable[[Path], bool] = lambda link: True, seconds: float = math.inf
) -> Iterator[tuple[Location, RunFiles]]:
    """A folder comes before those in it. `follows` is asked about each link to a folder."""
    if is_file(root):
        yield from [(root, files)] if (files := files_of(root)).own else []
        return
    pending, seen, deadline = [(root, root.resolve())], set(), time.monotonic() + seconds
    while pending and time.monotonic() < deadline:
        path, real = pending.pop()
        try:
            logs, below = files_in(path)
            files = _classified(logs, below)
        except OSError as error:
            if path == root:
                raise LayerglassError(f"{root}: {error.strerror}; check the path") from error
            continue
        yield from [(path, files)] if files.own else []
        yield from ((log[0], RunFiles([log], [])) for log in logs if log not in files.own)
        seen.add(real)  # A link may lead back up.
        for inner in reversed(below):
            if inner.name.startswith(".") or inner.name in _NO_RUNS:
                continue
            if not (isinstance(inner, Path) and inner.is_symlink()):
                pending.append((inner, real / inner.name))
            elif follows(inner) and inner.resolve() not in seen:
                pending.append((inner, inner.resolve()))


def name_below(root: Location, run: Location) -> str:
    return run.relative_to(str(root)).as_posix()


def _classified(logs: Logs, folders: list[Location]) -> RunFiles:
    """A SameDiff log is a whole run, so it is a folder's own only if it lies there alone."""
    inner = [log for folder in folders if _NAMED_BY_TIME.fullmatch(folder.name) for log in files_in(folder)[0]]
    return RunFiles([log for log in logs if log[1] != "samediff" or len(logs) == 1], inner)
