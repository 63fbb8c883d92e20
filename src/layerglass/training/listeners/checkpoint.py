"""`CheckpointListener`: when to save, and what to keep."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from layerglass.errors import LayerglassError
from layerglass.training.checkpoints import (
    CHECKPOINTS,
    Checkpoint,
    list_checkpoints,
    rank_file,
    remove_partial,
    write_state,
)
from layerglass.training.failures import Warner
from layerglass.training.listeners.base import Listener, check_counts

if TYPE_CHECKING:
    from layerglass.training.loop import Training

_RANK_FILE = re.compile(r"checkpoint-step-(\d+)\.rank\d+\.safetensors")


class CheckpointListener(Listener):
    """Saves whenever any `every_...` is due; with none given, after each epoch.

    With no `keep_...`, all checkpoints stay. Otherwise those stay that any of them names, and always the last.
    With `keep_best`, a step at which `metric` is the best so far is saved too.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        every_epochs: int | None = None,
        every_steps: int | None = None,
        every_minutes: float | None = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] = "min",
        delete_existing: bool = False,
    ) -> None:
        check_counts(self, 1, every_epochs=every_epochs, every_steps=every_steps)
        check_counts(self, 1, keep_last=keep_last, keep_every=keep_every, keep_best=keep_best)
        if every_minutes is not None and not every_minutes > 0:
            raise LayerglassError(f"CheckpointListener: every_minutes is {every_minutes!r}; give a number above 0")
        if keep_best and not metric:
            raise LayerglassError("CheckpointListener: keep_best needs a metric, as in metric='val/loss'")
        if mode not in ("min", "max"):
            raise LayerglassError(f"CheckpointListener: mode is {mode!r}; give 'min' or 'max'")
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        self._given_folder = self.folder
        self._every_epochs = every_epochs or (None if every_steps or every_minutes else 1)
        self._every_steps, self._every_minutes = every_steps, every_minutes
        self._keep_last, self._keep_every, self._keep_best = keep_last, keep_every, keep_best
        self._metric, self._sign = metric, 1 if mode == "min" else -1
        self._delete_existing = delete_existing
        self._saved: list[Checkpoint] = []
        self._best = math.inf
        self._due = False
        self._clock = 0.0
        self._warner = Warner()

    def checkpoints(self) -> list[Checkpoint]:
        """Those on disk, oldest first."""
        return [] if self.folder is None else list_checkpoints(self.folder)

    def last(self) -> Checkpoint | None:
        return next(reversed(self.checkpoints()), None)

    def best(self) -> Checkpoint | None:
        """By the listener's metric."""
        if not self._metric:
            raise LayerglassError("CheckpointListener: no metric says which is best; give one, as in metric='val/loss'")
        return next(iter(self._ranked(self.checkpoints())), None)

    def load(self, which: int | Literal["last", "best"], model: Any, **others: Any) -> Checkpoint:
        """Load a checkpoint, named by its number or as the last or best, as `Checkpoint.load` does."""
        numbered = {checkpoint.number: checkpoint for checkpoint in self.checkpoints()}
        found = self.last() if which == "last" else self.best() if which == "best" else numbered.get(which)
        if found is None:
            raise LayerglassError(f"{self.folder}: no checkpoint is {which!r}; it has the numbers {list(numbered)}")
        found.load(model, **others)
        return found

    def settle_folder(self, run_folder: Path) -> Path:
        """It is inside the run's unless one was given."""
        self.folder = self._given_folder or run_folder / CHECKPOINTS
        return self.folder

    def refuse_earlier(self, resumed: bool) -> None:
        """`keep_last` would delete the checkpoints of an earlier run that were mixed with ours."""
        if not resumed and not self._delete_existing and self.checkpoints():
            raise LayerglassError(
                f"{self.folder}: it holds checkpoints of an earlier run; "
                "pass resume=True to go on from them, or delete_existing=True"
            )

    def on_start(self, training: Training) -> None:
        folder = self.settle_folder(training.run.folder)
        self._saved, self._clock, self._due = list_checkpoints(folder), time.monotonic(), False
        if self._delete_existing and not training.resumed:
            if training.run.rank == 0:
                self._delete(self._saved, math.inf)
            self._saved = []
        self._best = min((self._score(saved.metrics) for saved in self._ranked(self._saved)), default=math.inf)
        if training.run.rank == 0:
            remove_partial(folder)

    def on_step(self, training: Training) -> None:
        self._due |= bool(self._every_steps and training.steps % self._every_steps == 0)
        if self._every_minutes and time.monotonic() - self._clock >= 60 * self._every_minutes:
            self._due, self._clock = True, time.monotonic()

    def on_metrics(self, training: Training, metrics: Mapping[str, float]) -> None:
        if self._keep_best and (score := self._score(metrics)) < self._best:
            self._due, self._best = True, score

    def on_epoch(self, training: Training) -> None:
        self._due |= bool(self._every_epochs and training.epoch % self._every_epochs == 0)

    def on_pause(self, training: Training) -> None:
        if not self._due:
            return
        self._due = False
        if not training.is_finite:
            # Saving would in time push out the last checkpoint that is of any use.
            self._warner.warn("nonfinite", "no checkpoint is saved while the loss or a gradient is not finite")
            return
        with Warner().shielding(f"save a checkpoint at step {training.steps}"):  # Each lost one is worth a line.
            self._save(training, self.settle_folder(training.run.folder))

    def on_end(self, training: Training) -> None:
        if self._keep_best and self._saved and not self._ranked(self._saved):
            self._warner.warn("metric", f"no checkpoint has the metric {self._metric!r}, so all are kept")

    def _save(self, training: Training, folder: Path) -> None:
        if training.run.rank:
            write_state(rank_file(folder, training.steps, training.run.rank), training.position(), {})
            return
        training.run.flush()  # The curves must reach as far as any checkpoint does.
        number = max((checkpoint.number for checkpoint in self._saved), default=0) + 1
        while (path := folder / f"checkpoint-{number:06d}.safetensors").exists():  # Not ours, or not readable.
            number += 1
        run, metrics = str(training.run.folder), dict(training.metrics)
        saved = Checkpoint(path, number, training.steps, training.epoch, time.time(), metrics, run)
        write_state(path, training.state(), {key: fact for key, fact in saved.to_dict().items() if key != "path"})
        self._saved.append(saved)
        kept = self._kept()
        self._delete([checkpoint for checkpoint in self._saved if checkpoint not in kept], training.steps)

    def _kept(self) -> list[Checkpoint]:
        ranked = self._ranked(self._saved)
        if not (self._keep_last or self._keep_every or self._keep_best) or (self._keep_best and not ranked):
            return self._saved
        periodic = [saved for saved in self._saved if self._keep_every and saved.number % self._keep_every == 0]
        return self._saved[-(self._keep_last or 1) :] + periodic + ranked[: self._keep_best or 0]

    def _delete(self, doomed: list[Checkpoint], before_step: float) -> None:
        self._saved = [checkpoint for checkpoint in self._saved if checkpoint not in doomed]
        steps = {checkpoint.step for checkpoint in self._saved}
        for checkpoint in doomed:
            Path(str(checkpoint.path)).unlink(missing_ok=True)
        for path in self.folder.glob("checkpoint-step-*") if self.folder else ():
            if (
                (named := _RANK_FILE.fullmatch(path.name))
                and int(named[1]) < before_step
                and int(named[1]) not in steps
            ):
                path.unlink(missing_ok=True)

    def _ranked(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        """Best first. Of two that were saved at one step, the later stands for both."""
        scored = {saved.step: saved for saved in checkpoints if math.isfinite(self._score(saved.metrics))}
        return sorted(scored.values(), key=lambda saved: self._score(saved.metrics))

    def _score(self, metrics: Mapping[str, float]) -> float:
        return self._sign * metrics.get(self._metric or "", math.nan)
