"""What the callbacks for trainers share."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.training.listeners.base import Listener
from layerglass.training.listeners.ui import UIListener
from layerglass.training.loop import Training
from layerglass.training.masking import plain, plain_facts


class TrainerCallback:
    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        listeners: Sequence[Listener] | None = None,
        *,
        config: Any = None,
    ) -> None:
        self.training: Training | None = None
        self._folder, self._config = folder, config
        self._listeners = [UIListener()] if listeners is None else listeners  # The trainer does the printing.
        self._losses: list[Any] = []
        self._idle_since = 0.0

    def _config_with(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return plain(settings) | plain_facts({"config": {} if self._config is None else self._config})["config"]

    def _saved_when(self, folder: Path, checkpoint: str | os.PathLike[str]) -> dict[str, Any]:
        """The time of a trainer's checkpoint tells which attempt saved it, unless the file was copied since."""
        from layerglass.training.attempts import launch_that_saved
        from layerglass.training.folder import RunFolder

        with contextlib.suppress(OSError, LayerglassError):
            saved, launches = Path(checkpoint).stat().st_mtime, RunFolder(folder).launches
            if launches and (saver := launch_that_saved(saved, launches)).was_writing_at(saved):
                return {"run": saver.leader.state.get("folder", str(folder)), "time": saved}
        return {}

    def _begin_wait(self) -> None:
        """From here until the next step begins, the trainer does little but fetch data."""
        self._idle_since = time.perf_counter()

    def _end_wait(self) -> None:
        if self.training is not None:
            self.training.waited(time.perf_counter() - self._idle_since)
