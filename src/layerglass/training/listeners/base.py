"""The events of a training loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from layerglass.base.errors import LayerglassError

if TYPE_CHECKING:
    from layerglass.training.loop import Training


class Listener:
    """Override any of these. An exception in `on_start` reaches the caller; any later one becomes a warning."""

    def on_start(self, training: Training) -> None:
        """Before the first step, and after a checkpoint was loaded."""

    def on_step(self, training: Training) -> None:
        """After each step. `training.steps` counts it already."""

    def on_metrics(self, training: Training, metrics: Mapping[str, float]) -> None:
        """After `training.log`."""

    def on_pause(self, training: Training) -> None:
        """Once the loop's body is through with a step or an epoch: a state from which training can resume."""

    def on_epoch(self, training: Training) -> None:
        """After each epoch. `training.epoch` counts it already."""

    def on_end(self, training: Training) -> None:
        """However training ended."""


def check_counts(listener: Listener, least: int, **counts: Any) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < least):
            raise LayerglassError(
                f"{type(listener).__name__}: {name} is {count!r}; give a whole number from {least} up"
            )
