"""`ScoreListener`: the loss and the pace, in the terminal."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, TextIO

from layerglass.training.listeners.base import Listener, check_counts

if TYPE_CHECKING:
    from layerglass.training.loop import Training


class ScoreListener(Listener):
    """Prints the loss every `every` steps, the pace after each epoch, and any findings at the end. Rank 0 only."""

    def __init__(self, every: int = 10, *, epochs: bool = True, file: TextIO | None = None) -> None:
        check_counts(self, 1, every=every)
        self._every, self._epochs, self._file = every, epochs, file
        self._metrics: dict[str, float] = {}

    def on_start(self, training: Training) -> None:
        if training.resumed:
            self._print(training, f"resumed after iteration {training.steps}")

    def on_step(self, training: Training) -> None:
        if training.steps % self._every == 0:
            loss = "unknown" if training.loss is None else f"{training.loss:.5g}"
            self._print(training, f"epoch {training.epoch + 1}  iteration {training.steps}  loss {loss}")

    def on_metrics(self, training: Training, metrics: Mapping[str, float]) -> None:
        self._metrics.update(metrics)

    def on_epoch(self, training: Training) -> None:
        pace, metrics, self._metrics = training.pace, self._metrics, {}
        if not self._epochs or not pace.steps or not pace.seconds:
            return
        parts = [f"{pace.steps:,} steps in {pace.seconds:.3g} s", f"{pace.steps / pace.seconds:,.1f} steps/s"]
        if pace.examples:
            parts.append(f"{pace.examples / pace.seconds:,.1f} examples/s")
        if pace.waited is not None:
            parts.append(f"{pace.waited:.3g} s ({pace.waited / pace.seconds:.0%}) waiting for data")
        parts += [f"{tag} {value:.5g}" for tag, value in metrics.items()]
        self._print(training, f"epoch {training.epoch} done: {', '.join(parts)}")

    def on_end(self, training: Training) -> None:
        from layerglass.training.log import own_attempt

        training.run.flush()
        if training.run.rank == 0 and training.run.folder.is_dir():
            for finding in own_attempt(training.run).findings():
                self._print(training, str(finding))

    def _print(self, training: Training, line: str) -> None:
        if training.run.rank == 0:
            print(line, file=self._file or sys.stdout, flush=True)
