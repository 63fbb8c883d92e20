"""`CheckpointListener`: when to save, and what to keep."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from layerglass.base.errors import LayerglassError
from layerglass.base.warn_once import Warner
from layerglass.training.branches import BRANCHES, Branches
from layerglass.training.checkpoints import (
    CHECKPOINTS,
    Checkpoint,
    file_name,
    list_checkpoints,
    rank_file,
    remove_partial,
    write_state,
)
from layerglass.training.listeners.base import Listener, check_counts
from layerglass.training.resuming import load_last
from layerglass.training.state import restore

if TYPE_CHECKING:
    from layerglass.training.loop import Training

_RANK_FILE = re.compile(
    r"(?P<stem>checkpoint-step-(?P<step>\d+)(-epoch-\d+-after-(?P<after>\d+))?)\.rank\d+\.safetensors"
)


class CheckpointListener(Listener):
    """Saves whenever any `every_...` is due; with none given, after each epoch.

    With no `keep_...`, all checkpoints stay. Otherwise those stay that any of them names, and always the last.
    With `keep_best`, a step at which `metric` is the best so far is saved too.
    Only the branch that is being trained counts: the checkpoints of one that was abandoned are never deleted.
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
        """Those of the branch that is being trained."""
        self._after = 0
        """The highest number that was in use at the start. Every rank sees the same."""
        self._run_folder: Path | None = None
        self._best = math.inf
        self._due = False
        self._clock = 0.0
        self._warner = Warner()

    def checkpoints(self) -> list[Checkpoint]:
        """Those on disk, of every branch, oldest first."""
        return [] if self.folder is None else list_checkpoints(self.folder)

    def last(self) -> Checkpoint | None:
        """Of the branch that was trained last."""
        return next(reversed(self._current()), None)

    def best(self) -> Checkpoint | None:
        """By the listener's metric, of the branch that was trained last."""
        if not self._metric:
            raise LayerglassError("CheckpointListener: no metric says which is best; give one, as in metric='val/loss'")
        return next(iter(self._ranked(self._current())), None)

    def load(self, which: int | Literal["last", "best"], model: Any, **others: Any) -> Checkpoint:
        """Load a checkpoint, named by its number or as the last or best, as `Checkpoint.load` does."""
        if which == "last" and self.folder is not None:
            loaded = load_last([Branches(self.folder, self._run_folder)], self._warner)
            if loaded is not None:
                restore({"model": model, **others}, loaded.state, loaded.checkpoint.path)
                return loaded.checkpoint
        numbered = {checkpoint.number: checkpoint for checkpoint in self.checkpoints()}
        found = None if which == "last" else self.best() if which == "best" else numbered.get(which)
        if found is None:
            raise LayerglassError(f"{self.folder}: no checkpoint is {which!r}; it has the numbers {list(numbered)}")
        found.load(model, **others)
        return found

    def resolve_folder(self, run_folder: Path) -> Path:
        """The folder to save in. It is inside the run's unless one was given."""
        self.folder, self._run_folder = self._given_folder or run_folder / CHECKPOINTS, run_folder
        return self.folder

    def start_over(self, branches: Branches, run_folder: Path) -> list[Checkpoint]:
        """For a run that does not resume: the earlier checkpoints to delete. Those that stay are another branch."""
        earlier = branches.checkpoints()
        if self._delete_existing:
            branches.files = {number: saved for number, saved in branches.files.items() if saved not in earlier}
            branches.forks = []
            return earlier
        # A folder has one current branch, so two runs that shared it would resume from each other's weights.
        is_inside = Path(str(branches.folder)).resolve().is_relative_to(run_folder.resolve())
        if earlier and not is_inside and Path(earlier[-1].run).resolve() != run_folder.resolve():
            raise LayerglassError(
                f"{self.folder}: it holds checkpoints of another run, {earlier[-1].run}; give this run a folder of "
                "its own, or pass resume=True to go on from them, or delete_existing=True"
            )
        return []

    def on_start(self, training: Training) -> None:
        folder = self.resolve_folder(training.run.folder)
        start = training._starts[folder]
        self._saved, self._after = list(start.ancestors), start.branches.highest
        self._clock, self._due = time.monotonic(), False
        self._best = min((self._score(saved.metrics) for saved in self._ranked(self._saved)), default=math.inf)
        if training.run.rank == 0:
            if start.to_delete:
                self._delete(start.to_delete, 0)
                (folder / BRANCHES).unlink(missing_ok=True)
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
            self._save(training, self.resolve_folder(training.run.folder))

    def on_end(self, training: Training) -> None:
        if self._keep_best and self._saved and not self._ranked(self._saved):
            self._warner.warn("metric", f"no checkpoint has the metric {self._metric!r}, so all are kept")

    def _current(self) -> list[Checkpoint]:
        branch = [] if self.folder is None else Branches(self.folder, self._run_folder).current()
        return [saved for saved in reversed(branch) if isinstance(saved, Checkpoint)]

    def _save(self, training: Training, folder: Path) -> None:
        # Another branch may reach the same step, and one step may be saved before and after its epoch ends.
        ranks = f"checkpoint-step-{training.steps}-epoch-{training.epoch}-after-{self._after}"
        if training.run.rank:
            write_state(rank_file(folder, ranks, training.run.rank), training.position(), {})
            return
        training.run._log("process", "", 0, lambda: {"checkpoint_step": training.steps})
        training.run.flush()  # The curves must reach as far as any checkpoint does.
        training._record_forks()
        number = max([self._after, *(checkpoint.number for checkpoint in self._saved)]) + 1
        while (path := folder / file_name(number)).exists():  # Not ours, or another listener's.
            number += 1
        run, metrics = str(training.run.folder), dict(training.metrics)
        saved = Checkpoint(path, number, training.steps, training.epoch, time.time(), metrics, run, ranks)
        facts = {key: fact for key, fact in saved.to_dict().items() if key != "path"}
        write_state(path, training.state(), {**facts, "ranks": ranks})
        self._saved.append(saved)
        kept = self._kept()
        self._delete([checkpoint for checkpoint in self._saved if checkpoint not in kept], training.steps)

    def _kept(self) -> list[Checkpoint]:
        ranked = self._ranked(self._saved)
        if not (self._keep_last or self._keep_every or self._keep_best) or (self._keep_best and not ranked):
            return self._saved
        periodic = [saved for saved in self._saved if self._keep_every and saved.number % self._keep_every == 0]
        return self._saved[-(self._keep_last or 1) :] + periodic + ranked[: self._keep_best or 0]

    def _delete(self, to_delete: list[Checkpoint], before_step: int) -> None:
        """Also deletes their ranks' files, and those that a rank saved at a step at which rank 0 did not."""
        self._saved = [checkpoint for checkpoint in self._saved if checkpoint not in to_delete]
        for checkpoint in to_delete:
            Path(str(checkpoint.path)).unlink(missing_ok=True)
        stems = {checkpoint._ranks for checkpoint in to_delete}
        unused = {
            path: named["stem"]
            for path in (self.folder.glob("checkpoint-step-*") if self.folder else ())
            if (named := _RANK_FILE.fullmatch(path.name))
            and (named["stem"] in stems or (named["after"] == str(self._after) and int(named["step"]) < before_step))
        }
        for stem in set(unused.values()) - {checkpoint._ranks for checkpoint in self._saved}:
            if all(checkpoint._ranks != stem for checkpoint in self.checkpoints()):
                for path in (path for path in unused if unused[path] == stem):
                    path.unlink(missing_ok=True)

    def _ranked(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        """Best first. Of two that were saved at one step, the later stands for both."""
        scored = {saved.step: saved for saved in checkpoints if math.isfinite(self._score(saved.metrics))}
        return sorted(scored.values(), key=lambda saved: self._score(saved.metrics))

    def _score(self, metrics: Mapping[str, float]) -> float:
        return self._sign * metrics.get(self._metric or "", math.nan)
