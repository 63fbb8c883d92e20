"""A capture with tensors, as a model that has already run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from layerglass.formats.recordings import is_recording
from layerglass.runtimes.model import Model, Placement, Runtime


def _recognizes(thing: Any) -> bool:
    return isinstance(thing, Path) and is_recording(thing)


def _open(path: Path, placement: Placement) -> Model:
    from layerglass.runtimes.capture.model import first_call

    return first_call(path)


RUNTIME = Runtime("a capture", _recognizes, _open, takes="A folder that `capture` wrote with tensors")
