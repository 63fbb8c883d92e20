"""Recognizes the operators that `watch`, `Run` and `profile` run for themselves, which a capture leaves out."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from types import FrameType

from layerglass.runtimes.torch.scopes import PACKAGE

_PACKAGES = ("training", "integrations", "profiling")
_OBSERVERS = tuple(f"{PACKAGE / name}{os.sep}" for name in _PACKAGES)
_OBSERVER_MODULES = tuple(f"layerglass.{name}" for name in _PACKAGES)
_PASS_THROUGH = {
    (str(PACKAGE / "training" / file), function)
    for file, function in (
        ("loop.py", "batches"),
        ("resuming.py", "start"),
        ("pytorch/activations.py", "__torch_function__"),
    )
}
"""These only call the user's loader or operator, which would run without them too."""


class OwnCode:
    """It reads the call stack, so that logging pays nothing when no capture is open."""

    def __init__(self) -> None:
        self._around = list(_observer_frames())  # A listener may open a capture of its own.

    def is_running(self) -> bool:
        is_loaded = not sys.modules.keys().isdisjoint(_OBSERVER_MODULES)
        return is_loaded and any(frame not in self._around for frame in _observer_frames())


def _observer_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _is_observer(file := frame.f_code.co_filename) and (file, frame.f_code.co_name) not in _PASS_THROUGH:
            yield frame
        frame = frame.f_back


@functools.cache
def _is_observer(file: str) -> bool:
    return file.startswith(_OBSERVERS)
