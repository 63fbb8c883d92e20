"""Where a run's steps lie on the axis of a chart: by step, by epoch or by time."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from layerglass.arrays import Array
from layerglass.training import tags

if TYPE_CHECKING:
    from layerglass.training.log import RunLog

Ruler = Callable[[Array, Array], Array]
"""Takes the steps and times of some points, and gives their places, which never fall."""

_EPOCH_WORDS = {"epoch", "epochs", "train", "trainer", "training", "current"}


def ruler(run: RunLog, axis: str) -> Ruler | None:
    """None if the log does not tell."""
    if axis == "step":
        return lambda steps, times: steps.astype(np.float64)
    if axis == "time":  # A clock may be set back, and a resumed run may be on another machine.
        start = np.fmin.reduce([run.times(tag)[0] for tag in run.tags()], initial=np.inf)
        return lambda steps, times: np.maximum.accumulate(np.nan_to_num(times - start, posinf=0, neginf=0))
    if (knots := _epoch_ends(run)) is None:
        return None
    ends, epochs = knots
    pace = (epochs[-1] - epochs[-2]) / (ends[-1] - ends[-2])
    return lambda steps, times: np.interp(steps, ends, epochs) + np.maximum(steps - ends[-1], 0) * pace


def counts_epochs(tag: str) -> bool:
    return "epoch" in tags.words(tag) and tags.words(tag) <= _EPOCH_WORDS


def _epoch_ends(run: RunLog) -> tuple[Array, Array] | None:
    """Steps, and how many epochs were complete at each. Both rise from 0."""
    named = [tag for tag in run.tags() if counts_epochs(tag)]
    if named:
        steps, epochs = tags.finite(run.scalar(min(named, key=len)))
    elif run.tool == "mindspore" and isinstance(count := run.config.get("epochs"), int):
        steps, epochs = np.array([run.last_step() or 0]), np.array([count])  # It is written when training ends.
    else:
        return None
    steps, epochs = steps[steps > 0], epochs[steps > 0]
    rises = epochs > np.maximum.accumulate(np.append(0, epochs))[:-1]
    return (np.append(0.0, steps[rises]), np.append(0.0, epochs[rises])) if rises.any() else None
