"""Where a run's steps lie on the axis of a chart: by step, by epoch or by time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from layerglass.base.arrays import Array
from layerglass.training import tags
from layerglass.training.log import RunLog

AxisMap = Callable[[Array, Array], Array]
"""Takes the steps and times of some points, and gives their places. Only places in time never go back."""

_EPOCH_WORDS = {"epoch", "epochs", "train", "trainer", "training", "current"}


def axis_map(run: RunLog, axis: str) -> AxisMap | None:
    """None if the log does not tell."""
    if axis == "step":
        return lambda steps, times: steps
    return _clock(run) if axis == "time" else _by_epoch(run)


def counts_epochs(tag: str) -> bool:
    return "epoch" in tags.words(tag) and tags.words(tag) <= _EPOCH_WORDS


def _by_epoch(run: RunLog) -> AxisMap | None:
    if named := [tag for tag in run.tags() if counts_epochs(tag)]:
        tag = min(named, key=len)
        steps, epochs = run.scalar(tag)
        if (steps[1:] < steps[:-1]).any():  # As where each epoch counts its steps anew. Only the time tells then.
            clock = _clock(run)
            by_time = _through(clock(steps, run.times(tag)), epochs)
            return by_time and (lambda steps, times: by_time(clock(steps, times)))
    elif run.tool == "mindspore" and isinstance(count := run.config.get("epochs"), int):
        steps, epochs = np.array([run.last_step() or 0]), np.array([count])  # It is written when training ends.
    else:
        return None
    by_step = _through(steps, epochs)
    return by_step and (lambda steps, times: by_step(steps))


def _through(places: Array, epochs: Array) -> Callable[[Array], Array] | None:
    """From the places, which do not fall, at which that many epochs were complete. It keeps its pace past the last."""
    places, epochs = tags.finite((places[places > 0], epochs[places > 0]))
    rises = epochs > np.maximum.accumulate(np.append(0, epochs))[:-1]
    if not rises.any():
        return None
    ends, counts = np.append(0.0, places[rises]), np.append(0.0, epochs[rises])
    is_last_there = np.diff(ends, append=np.inf) > 0
    ends, counts = ends[is_last_there], counts[is_last_there]
    pace = (counts[-1] - counts[-2]) / (ends[-1] - ends[-2])
    return lambda at: np.interp(at, ends, counts) + np.maximum(at - ends[-1], 0) * pace


def _clock(run: RunLog) -> AxisMap:
    """A clock may be set back, and a resumed run may be on another machine."""
    start = np.fmin.reduce([run.times(tag)[0] for tag in run.tags()], initial=np.inf)
    return lambda steps, times: np.maximum.accumulate(np.nan_to_num(times - start, posinf=0, neginf=0))
