"""An attempt's status, from what each of its processes last wrote."""

from __future__ import annotations

import itertools
import time
from pathlib import Path

from layerglass.training.attempts import Attempt
from layerglass.training.environment import HEARTBEAT, is_alive
from layerglass.training.launches import Part

_ENDINGS = ("failed", "killed", "unknown", "finished")  # Where ranks differ, the first of these wins.


def outcome(attempt: Attempt) -> tuple[str, str | None]:
    """The status, and the error that ended the attempt."""
    parts = [part for segment in attempt.own for part in segment.launch.parts if _reports_status(part)]
    if any(part.state.get("status") == "running" and _is_running(part) for part in parts):
        return "running", None
    since = itertools.dropwhile(lambda segment: segment.launch is not attempt.last, attempt.own)
    parts = [part for segment in since for part in segment.launch.parts if _reports_status(part)]
    # A file that was only just made has nothing to tell, unless there is no other.
    parts = [part for part in parts if "status" in part.state] or parts
    error = next((part.state["error"] for part in parts if "error" in part.state), None)
    return min(map(_ending, parts), key=_ENDINGS.index, default="unknown"), error


def _reports_status(part: Part) -> bool:
    return part.file.reader == "native" and not (part.file.problem or part.state.get("helper"))


def _is_running(part: Part) -> bool:
    if isinstance(part.file.path, Path):
        return is_alive(part.state)
    return time.time() - float(part.state.get("time", 0)) < 4 * HEARTBEAT or is_alive(part.state)


def _ending(part: Part) -> str:
    if part.state.get("status") in _ENDINGS:
        return str(part.state["status"])
    # A bucket holds a copy, whose silence may only mean that the next has not arrived.
    return "killed" if isinstance(part.file.path, Path) else "unknown"
