"""`ProfileListener`: where the time of a few real training steps goes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from layerglass.base.errors import LayerglassError
from layerglass.training.listeners.base import Listener, check_counts

if TYPE_CHECKING:
    from layerglass.profiling.result import Profile
    from layerglass.training.loop import Training
    from layerglass.training.pytorch.profile_window import ProfileWindow


class ProfileListener(Listener):
    """Profiles `steps` steps of one rank once `after` have warmed it up, and again `every` so many steps.

    Each profile goes to the run's folder, with a trace for Perfetto. The latest is also `self.profile`.
    """

    def __init__(self, *, after: int = 5, steps: int = 5, every: int | None = None, rank: int = 0) -> None:
        check_counts(self, 1, after=after, steps=steps)
        check_counts(self, steps + 1, every=every)
        check_counts(self, 0, rank=rank)
        self.profile: Profile | None = None
        self._after, self._steps, self._every, self._rank = after, steps, every, rank
        self._window: ProfileWindow | None = None

    def on_start(self, training: Training) -> None:
        if not hasattr(training.model, "named_modules"):
            raise LayerglassError("ProfileListener: it profiles PyTorch modules only; leave it out")
        self._next: int | None = training.steps + self._after if training.run.rank == self._rank else None

    def on_step(self, training: Training) -> None:
        if self._window is not None:
            self._window.end_step(training.timing[1])
            if self._window.steps < self._steps:
                self._window.begin_step()
            else:
                self._finish(training)
        elif training.steps == self._next:
            from layerglass.training.pytorch.profile_window import ProfileWindow

            self._next = self._every and training.steps + self._every
            with training.untimed():
                self._window = ProfileWindow(training)
            self._window.begin_step()

    def on_epoch(self, training: Training) -> None:
        if self._window is not None:  # What a loop does between epochs, such as evaluating, is no part of a step.
            self._window.begin_step()

    def on_end(self, training: Training) -> None:
        self._finish(training)

    def _finish(self, training: Training) -> None:
        from layerglass.training import profiles

        window, self._window = self._window, None
        with training.untimed():
            if window is not None and (profile := window.close()) is not None:
                self.profile = profile
                profiles.save(training.run, profile, training.steps)
