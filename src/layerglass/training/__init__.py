"""Following training: run logs, listeners, checkpoints and diagnoses."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layerglass.training.checkpoints import Checkpoint, list_checkpoints
    from layerglass.training.diagnoses.finding import Finding
    from layerglass.training.listeners.base import Listener
    from layerglass.training.listeners.checkpoint import CheckpointListener
    from layerglass.training.listeners.profile import ProfileListener
    from layerglass.training.listeners.score import ScoreListener
    from layerglass.training.listeners.ui import UIListener
    from layerglass.training.log import RunLog, read_runs
    from layerglass.training.loop import Training

__all__ = [
    "Checkpoint",
    "CheckpointListener",
    "Finding",
    "Listener",
    "ProfileListener",
    "RunLog",
    "ScoreListener",
    "Training",
    "UIListener",
    "list_checkpoints",
    "read_runs",
]

# Each is imported at its first use, so that a `Run` does not pay for the readers.
_HOMES = {
    "Checkpoint": "checkpoints",
    "CheckpointListener": "listeners.checkpoint",
    "Finding": "diagnoses.finding",
    "Listener": "listeners.base",
    "ProfileListener": "listeners.profile",
    "RunLog": "log",
    "ScoreListener": "listeners.score",
    "Training": "loop",
    "UIListener": "listeners.ui",
    "list_checkpoints": "checkpoints",
    "read_runs": "log",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
