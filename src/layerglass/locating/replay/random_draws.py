"""Models that draw random numbers are compared on the suspect's draws."""

from __future__ import annotations

from layerglass.locating.anchors import Replay
from layerglass.locating.outputs import Outputs


def outputs_on_shared_draws(replay: Replay) -> Outputs | None:
    """The golden's, from a run of its own. None if it has a draw that the suspect lacks, or that does not fit."""
    draws = replay.golden.random_draws
    if not all(value in replay.anchors for value in draws):
        return None
    retraced = replay.golden.retraced({value: replay.tensor(value) for value in draws})
    return Outputs.of_run(retraced.trace) if retraced else None
