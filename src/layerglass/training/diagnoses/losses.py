"""What the loss curves show: spikes, divergence, a plateau and overfitting.

A batch's loss is noisy, so each rule works on medians of blocks, and asks for a change that is large against both
the noise and the whole fall of the curve. Points are taken in the order of logging, since steps may go back.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from layerglass.base.arrays import Array
from layerglass.base.printing import first_few
from layerglass.training import tags
from layerglass.training.diagnoses.finding import Finding

if TYPE_CHECKING:
    from layerglass.training.log import RunLog

_BLOCKS = 20
_ENOUGH = 80  # Points, to know how widely a loss scatters.
_STREAK = 10  # Of hard examples in a row.
_SPIKE_BLOCK = 10
_SPIKE_MEMORY = 20  # In blocks.


def diagnose(run: RunLog) -> Iterator[Finding]:
    if (tag := tags.falling_loss(run)) is None:
        return
    steps, values = tags.finite(run.scalar(tag))
    if len(values) < 3:
        return
    diverged, before = _divergence(tag, steps, values) or (None, len(steps))
    spike, at = _spike(tag, steps[:before], values[:before]) or (None, 0)
    # A rise that never comes back is the start of the divergence.
    if diverged and spike and values[at:].min() > np.median(values[max(at - _SPIKE_BLOCK, 0) : at]):
        diverged, spike = dataclasses.replace(diverged, step=spike.step), None
    found = [diverged, spike]
    if diverged is None:
        found += [_plateau(run, tag, steps, values), _overfitting(run, tag, values)]
    yield from filter(None, found)


def start_of(values: Array) -> float:
    return float(np.median(values[: int(np.clip(len(values) // 40, 1, 5))]))


def has_learnt(values: Array) -> bool:
    if len(values) < 2:
        return False
    start = min(start_of(values), float(values[0]))  # Too large a first update sends the next losses up.
    return bool(np.median(values[-max(len(values) // 10, 1) :]) < start - 0.1 * abs(start))


def is_improving(run: RunLog) -> bool:
    """A fine-tune may gain too little to show in its batches, but the held-out data are the same each time."""
    if (tag := tags.held_out_loss(run)) is None:
        return False
    values = tags.finite(run.scalar(tag))[1]
    if len(values) < 2:
        return False
    return bool(values[0] - values[-1] > max(0.002 * abs(values[0]), 3 * np.diff(values).std()))


def is_warming_up(run: RunLog) -> bool:
    """Whether the learning rate has done nothing but rise, in a run that may go on."""
    if (tag := tags.learning_rate(run)) is None or run.status == "finished":
        return False
    rises = np.diff(tags.finite(run.scalar(tag))[1])
    return bool(len(rises) and (rises >= 0).all() and rises[-1] > 0)


def _noise(values: Array) -> float:
    """The standard deviation from point to point, whatever the trend and the outliers."""
    return float(np.median(np.abs(np.diff(values)))) * 1.05 if len(values) > 1 else 0.0


def _chance_margin(values: Array) -> float:
    """How far chance may take the next points. Only zigzags show chance, and few points show little of it."""
    moves = np.diff(values[-_ENOUGH:])
    zigzags = np.minimum(abs(moves[:-1]), abs(moves[1:])) * (moves[:-1] * moves[1:] < 0)
    return float(np.quantile(zigzags, 0.9)) * _ENOUGH / (len(moves) + 1) if len(zigzags) else 0.0


def _divergence(tag: str, steps: Array, values: Array) -> tuple[Finding, int] | None:
    size = max(len(values) // _BLOCKS, min(5, len(values) // 4), 1)
    skipped = len(values) % size
    levels = np.median(values[skipped:].reshape(-1, size), axis=1)
    start, end = start_of(values), float(levels[-1])
    best = min(float(levels.min()), start)
    rise = end - best
    tail = values[-3:]
    # An explosion reaches infinity within a few steps, too few to move a median.
    explodes = tail[-1] > 100 * max(abs(start), abs(float(np.median(values[:-2])))) > 0 and (np.diff(tail) > 0).all()
    calm = _noise(values[: max(len(values) // 2, 2)])
    stays_up = len(values) >= 8 and rise > max(0.6 * (start - best), 0.3 * abs(best), 8 * calm / np.sqrt(size))
    if best == start and end < 2 * abs(start):  # One lucky first batch is no level to have risen from.
        stays_up &= bool(end - levels.min() > 0.3 * abs(levels.min()))
    if not (explodes or stays_up):
        return None
    end = float(tail[-1]) if explodes else end
    # It began where the curve last was near its best.
    near = np.flatnonzero(values <= best + min(0.25 * (end - best), max(abs(best), abs(start), 4 * calm)))
    at = min(int(near[-1]) + 1 if len(near) else 0, len(steps) - 1)
    # Small batches have long tails, and a few hard ones in a row are no rise. But chance does not last.
    until_best = values[: max(skipped + (int(levels.argmin()) + 1) * size, min(len(values) // 2, 20), 2)]
    chance = 2 * max(float(np.quantile(np.diff(until_best), 0.9)), _chance_margin(until_best))
    if end < 2 * abs(start):  # A classifier's loss scatters more as it learns, as far as back to its start.
        chance = max(chance, 3 * _chance_margin(values[:at]))
    if not explodes and rise < chance / np.sqrt(max((len(values) - at) / _STREAK, 1)):
        return None
    evidence = f"{tag} rose from {best:.4g} to {end:.4g} and has not come back."
    return Finding("divergence", int(steps[at]), evidence, tag), at


def _spike(tag: str, steps: Array, values: Array) -> tuple[Finding, int] | None:
    """Measured against the highest recent batch, as small batches have long tails even in a healthy run."""
    size = min(_SPIKE_BLOCK, len(values) // 3)
    if size < 4:
        return None
    blocks = np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
    levels, peaks = np.median(blocks, axis=1), blocks.max(axis=1)
    reaches = np.pad((peaks - levels)[:-1], (_SPIKE_MEMORY - 1, 0))
    reach = sliding_window_view(reaches, _SPIKE_MEMORY).max(axis=1)
    level, fall = levels[:-1], np.maximum(start_of(values) - np.minimum.accumulate(levels)[:-1], 0)
    # The first blocks' reach is mostly the fall itself, which would hide a spike for long.
    spans = np.pad(np.abs(np.diff(blocks, axis=1)).max(axis=1)[:-1], (_SPIKE_MEMORY - 1, 0))
    reach = np.minimum(reach, sliding_window_view(spans, _SPIKE_MEMORY).max(axis=1))
    limits = level + np.maximum.reduce([4 * reach, 0.3 * np.abs(level), 0.3 * fall])
    for early in range(min(_ENOUGH // size, len(limits))):
        limits[early] = max(limits[early], level[early] + 4 * _chance_margin(values[: (early + 1) * size]))
    hits = np.flatnonzero(peaks[1:] > limits)
    if not len(hits):
        return None
    block = int(hits[0])
    at = (block + 1) * size + int(np.argmax(blocks[block + 1] > limits[block]))
    evidence = f"{tag} jumped from about {level[block]:.4g} to {peaks[block + 1]:.4g}."
    if others := [int(steps[(hit + 1) * size + int(blocks[hit + 1].argmax())]) for hit in hits[1:][np.diff(hits) > 1]]:
        evidence += f" It spikes again at step {first_few(list(map(str, others)), 3)}."
    return Finding("loss_spike", int(steps[at]), evidence, tag), at


def _plateau(run: RunLog, tag: str, steps: Array, values: Array) -> Finding | None:
    """A curve that fell and then flattened may have converged, so it counts only if the learning rate is gone."""
    moves = np.diff(steps)
    span = int(np.where(moves < 0, 1, moves).sum()) + 1 if moves.any() else len(steps)
    if len(values) < 20 or span < 100:
        return None
    first, second, _, last = np.array_split(values, 4)
    level, error = float(np.mean(last)), _noise(values) * np.sqrt(2 / len(last))
    if level <= 0 or np.mean(second) - level > max(0.01 * level, 2 * error):
        return None
    start = max(start_of(values), float(values[0]))
    if level > 0.85 * start:
        # A model that cannot learn gains all it will in its first few steps, by no longer favouring any answer.
        early = float(np.mean(first[len(first) // 3 :]))
        has_fallen = early - level > max(0.01 * level, 3 * error)
        # With small batches, the noise could hide a fall for thousands of steps.
        may_have = max(early - level, 0) + 3 * np.diff(last).std() / np.sqrt(len(last)) > 0.03 * level
        starts_late = steps[0] > 2 * np.median(moves)  # Its fall may be in the log that it goes on from.
        if has_fallen or may_have or starts_late or is_improving(run) or is_warming_up(run):
            return None
        evidence = (
            f"{tag} was about {early:.3g} early on, and is about {level:.3g} after {span:,} steps."
            " Unless the model was already trained, it is not learning."
        )
        return Finding("plateau", int(steps[0]), evidence, tag)
    if (rate_tag := tags.learning_rate(run)) is not None:
        rate_steps, rates = tags.finite(run.scalar(rate_tag))
        alive = np.flatnonzero(rates > 1e-3 * rates.max(initial=0))
        gone = int(alive[-1]) + 1 if len(alive) else len(rates)
        if gone < len(rates) and _position_in(run, tag, rate_tag, gone) <= len(steps) // 2:
            evidence = f"{tag} has stayed at {level:.4g} since {rate_tag} fell below a thousandth of its peak."
            return Finding("plateau", int(rate_steps[gone]), evidence, tag)
    return None


def _position_in(run: RunLog, tag: str, other: str, position: int) -> int:
    """How many finite points `tag` had when `other` had that many. Steps tell only if both count the same way."""
    kept, other_kept = (np.isfinite(run.scalar(name)[1]) for name in (tag, other))
    clock, other_clock = run.steps(tag)[kept], run.steps(other)[other_kept]
    are_rising = all((np.diff(steps) >= 0).all() and steps[-1] > steps[0] for steps in (clock, other_clock))
    if not are_rising or not clock[-1] / 4 <= other_clock[-1] <= 4 * float(clock[-1]):
        clock, other_clock = run.times(tag)[kept], run.times(other)[other_kept]
    return int(np.count_nonzero(clock < other_clock[position]))


def _overfitting(run: RunLog, train_tag: str, train: Array) -> Finding | None:
    if (tag := tags.held_out_loss(run)) is None:
        return None
    steps, values = tags.finite(run.scalar(tag))
    if len(values) < 4:
        return None
    width = max(len(values) // 30 * 2 + 1, 3 if len(values) > 8 else 1)
    smooth = np.median(sliding_window_view(np.pad(values, width // 2, "edge"), width), axis=1)
    best, end = int(smooth.argmin()), float(np.median(values[-max(width, 3) :]))
    low = float(smooth[best])
    if best > len(values) - 4 or end - low < max(0.15 * abs(low), 0.1 * (values[0] - low), 1.5 * _noise(values)):
        return None
    at, span = _position_in(run, train_tag, tag, best), max(len(train) // 20, 1)
    then, now = float(np.mean(train[max(at - span, 0) : at + span + 1])), float(np.mean(train[-span:]))
    if now > then - 0.15 * abs(then):
        return None
    evidence = f"{tag} rose from {low:.4g} to {end:.4g} while the training loss fell from {then:.4g} to {now:.4g}."
    return Finding("overfitting", int(steps[best]), evidence, tag)
