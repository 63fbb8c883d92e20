"""Hypotheses that a rotary embedding turns at other frequencies. They are read from its cosines and sines."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, as_numbers, is_complex, widened
from layerglass.base.printing import number
from layerglass.causes.rotations import probed_turns
from layerglass.causes.scene import Guess, Scene, Weight
from layerglass.causes.schedules import Schedule, difference, schedule_of
from layerglass.causes.segment import Segment
from layerglass.causes.weights import Change, weight_hypothesis

_CLOSE = (2e-4, 1e-2)
"""How well tables give their frequencies: those in float32, and those in 16 bits."""
_MOST_VALUES = 24


class _Table(NamedTuple):
    values: tuple[int, ...]
    """The cosines and the sines, or one complex tensor."""
    turns: Array
    """Complex, with a row for each position and a column for each frequency, the fastest first."""
    columns: Array
    """For each channel of the stored tensors, its column."""
    signs: Array
    positions: Array
    frequencies: Array
    magnitude: float
    close: float

    @property
    def schedule(self) -> Schedule | None:
        return schedule_of(self.frequencies, self.magnitude, self.close)

    def holding(self, turns: Array, shape: tuple[int, ...]) -> dict[int, Array]:
        cosines, sines = turns.real[:, self.columns], turns.imag[:, self.columns] * self.signs
        tensors = (cosines, sines) if self.values[1:] else (cosines + 1j * sines,)
        return {value: tensor.reshape(shape) for value, tensor in zip(self.values, tensors, strict=True)}


def other_frequencies(scene: Scene) -> Iterator[Guess]:
    """The golden is given the suspect's cosines and sines for the same positions, in its own layout."""
    if scene.backward or not (own := _find_table(scene.golden)):
        return
    if not (theirs := _find_table(scene.suspect) or _probed_table(scene.suspect)):
        return
    rows = {position: row for row, position in enumerate(theirs.positions.tolist())}
    if len(own.frequencies) != len(theirs.frequencies):
        return
    # One side may read a whole stored table where the other has only the rows in use.
    turns = np.stack(
        [theirs.turns[rows[p]] if p in rows else own.turns[i] for i, p in enumerate(own.positions.tolist())]
    )
    result = scene.golden.result_if({}, own.holding(turns, scene.golden.flow.shapes[own.values[0]]))
    if found := difference(own.schedule, theirs.schedule):
        yield Guess(found[0], f"The rotary embedding has {found[1]}.", result, found[2])
    elif np.allclose(own.frequencies, theirs.frequencies, rtol=max(own.close, theirs.close), atol=0):
        sizes = [float(f"{table.magnitude:.4g}") for table in (own, theirs)]
        if not math.isclose(*sizes, rel_tol=max(own.close, theirs.close)):
            text = (
                f"The rotary embedding's cosines and sines are scaled by {number(sizes[1])} where the golden's are "
                f"scaled by {number(sizes[0])}, as by YaRN's attention factor."
            )
            yield Guess("rotary-scaling", text, result, {"golden": sizes[0], "suspect": sizes[1]})


@weight_hypothesis
def stored_frequencies(scene: Scene, weight: Weight) -> Iterator[Change]:
    own, theirs = weight.golden, weight.suspect
    if theirs is not None and not is_complex(own) and own.size == max(own.shape, default=0):
        close = _CLOSE[weight.roundoff > _CLOSE[0]]
        schedules = [schedule_of(widened(x).ravel().astype(np.float64), None, close) for x in (own, theirs)]
        if found := difference(*schedules):
            yield Change(found[0], f"holds rotary frequencies with {found[1]}", theirs, found[2])


def _find_table(segment: Segment) -> _Table | None:
    """Of the tensors that do not depend on the signal, the last that hold turns."""
    flow = segment.flow
    reads = {read for step in segment.steps for read in flow.reads[step]}
    values = [v for v in reads if flow.real[v] and not flow.signal[v] and sum(n > 1 for n in flow.shapes[v]) > 1]
    values = sorted((v for v in values if flow.sizes[v]), reverse=True)[:_MOST_VALUES]
    groups: list[tuple[int, ...]] = [(value,) for value in values if flow.is_complex(value)]
    real = [value for value in values if not flow.is_complex(value)]
    groups += [pair for pair in itertools.permutations(real, 2) if flow.shapes[pair[0]] == flow.shapes[pair[1]]]
    for group in groups:
        tensors = [np.squeeze(as_numbers(segment.tensor(value))) for value in group]
        tensors = [x.reshape(-1, x.shape[-1]) for x in tensors]
        sizes = np.sqrt(sum(np.abs(x[:2]) ** 2 for x in tensors))
        if sizes.min() > 0 and np.ptp(sizes) <= 2 * _CLOSE[1] * sizes.min() < math.inf:
            turns = tensors[0].astype(np.complex128) + 1j * sum(tensors[1:])
            if table := _as_table(group, turns):
                return table
    return None


def _probed_table(segment: Segment) -> _Table | None:
    """For a rotary embedding that is one step, and reads no table."""
    probed = (turns for turns in map(probed_turns, segment.operations) if turns is not None)
    return next(filter(None, (_as_table((), turns) for turns in probed)), None)


def _as_table(values: tuple[int, ...], turns: Array) -> _Table | None:
    sizes = np.abs(turns)
    magnitude = float(sizes.mean())
    close = _CLOSE[bool(np.ptp(sizes) > 1e-5 * magnitude)]
    steps = np.angle(turns[1:] * turns[:-1].conj())
    steps = steps[np.abs(steps).max(1) > 0]  # A row may be repeated for each head.
    if not len(steps):
        return None
    # Most rows follow the one before. Those that start a sequence do not.
    steps = steps[np.abs(steps - np.median(steps, 0)).max(1) < 0.05]
    if not len(steps):
        return None
    signed = steps.mean(0)
    frequencies, first, columns = np.unique(-np.abs(signed), return_index=True, return_inverse=True)
    frequencies, signs = -frequencies, np.sign(signed)
    if not frequencies.all():
        return None
    turns = (turns.real + 1j * signs * turns.imag)[:, first]
    # The slowest pair gives a row's position roughly, and each faster one refines it.
    positions = (np.angle(turns[:, -1]) + 0.01) % (2 * math.pi) / frequencies[-1] - 0.01 / frequencies[-1]
    for column, frequency in reversed(list(enumerate(frequencies))):
        positions += np.angle(turns[:, column] * np.exp(-1j * positions * frequency)) / frequency
    positions = np.rint(positions).astype(np.int64)
    if np.abs(turns / magnitude - np.exp(1j * np.outer(positions, frequencies))).max() > 0.05:
        return None
    return _Table(values, turns, columns, signs, positions, frequencies, magnitude, close)
