"""The profiles in a run's folder."""

from __future__ import annotations

import contextlib
import itertools
import re
from pathlib import Path
from typing import TYPE_CHECKING

from layerglass.base.errors import LayerglassError
from layerglass.training.storage import Location

if TYPE_CHECKING:
    from layerglass.profiling.result import Profile
    from layerglass.training.attempts import Attempt
    from layerglass.training.folder import RunFolder
    from layerglass.training.launches import Launch
    from layerglass.training.run import Run

PROFILE, TRACE = "profile.json", "trace.json.gz"
_FOLDER = "profiles"
_NAME = re.compile(r"(step-(\d+)\.rank(\d+)(?:\.\d+)?)\.profile\.json", re.ASCII)


def save(run: Run, profile: Profile, step: int) -> None:
    """Saves it under a name that no other attempt has taken. The log records which attempt made it."""
    folder = run.folder / _FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        stem = f"step-{step}.rank{run.rank}" + f".{number}" * (number > 1)
        if not (folder / f"{stem}.{PROFILE}").exists():
            with contextlib.suppress(FileExistsError):
                (folder / f"{stem}.{TRACE}").touch(exist_ok=False)
                break
    profile.save_trace(folder / f"{stem}.{TRACE}")
    profile.save(folder / f"{stem}.{PROFILE}")
    run._log("profile", stem, step, dict)
    run.flush()


def profiled(folder: RunFolder, attempt: Attempt, rank: int | None) -> dict[int, str]:
    """Each step that ends one of the attempt's profiles, and the name of the lowest rank's there."""
    found = []
    for path in (folder.path / _FOLDER).glob("step-*"):
        if (name := _NAME.fullmatch(path.name)) and rank in (None, int(name[3])):
            stem, step = name[1], int(name[2])
            if len(folder.attempts) < 2 or attempt.holds(_launch_that_made(folder.launches, path, stem, step), step):
                found.append((step, -int(name[3]), len(stem), stem))
    return {step: stem for step, _, _, stem in sorted(found)}


def read_saved(run: Location, stems: dict[int, str], kind: str, step: int | None) -> tuple[bytes, Location] | None:
    if not stems:
        return None
    if (step := max(stems) if step is None else step) not in stems:
        raise LayerglassError(f"{run}: no profile ends at step {step}; these do: {list(stems)}")
    path = run / _FOLDER / f"{stems[step]}.{kind}"
    if not path.is_file():
        return None
    if isinstance(path, Path) and not path.resolve().is_relative_to(str(run.resolve())):
        raise LayerglassError(f"{path}: a link that leads outside the run; put the file itself there")
    try:
        return path.read_bytes(), path
    except OSError as error:
        raise LayerglassError(f"{path}: {error.strerror}; read the run again") from error


def _launch_that_made(launches: list[Launch], path: Location, stem: str, step: int) -> Launch:
    for launch in reversed(launches):
        if any(("profile", stem) in part.counts for part in launch.parts):
            return launch
    saved = float("nan")
    with contextlib.suppress(OSError):
        saved = path.stat().st_mtime

    def likelihood(launch: Launch) -> tuple[bool, ...]:
        """A log that does not name its folder names no profile either. A copied file may have lost its time."""
        is_silent = launch.reader == "native" and "folder" not in launch.leader.state
        return is_silent, step in launch.steps, launch.was_writing_at(saved)

    return max(reversed(launches), key=likelihood)
