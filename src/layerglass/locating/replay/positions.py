"""Finds positions that differ. They are no signal and one side often shares them over the batch, so none is matched."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.distance import relative_error
from layerglass.graph.operators import Op
from layerglass.locating.anchors import Replay
from layerglass.locating.replay.narrowing import Origin
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import StepError

_MOST_POSITIONS = 4
_INTEGERS = ("int64", "int32")
_READERS = (Op.GATHER, Op.CAST, Op.MUL, Op.DIV, Op.EINSUM)


class Positions(NamedTuple):
    value: int
    counterpart: int
    own: Array
    theirs: Array
    """Like `own`, with a row for each sequence."""

    def for_golden(self, golden: Dataflow) -> dict[int, Array] | None:
        """The suspect's positions in the place of the golden's. None if the golden has one row for all sequences."""
        return _in_place_of(golden, self.value, self.theirs)

    def for_suspect(self, suspect: Dataflow) -> dict[int, Array] | None:
        return _in_place_of(suspect, self.counterpart, self.own)


def differing_positions(
    golden: Dataflow, own_steps: list[int], suspect: Dataflow, steps: list[int]
) -> Iterator[Positions]:
    """The steps include the static ones."""
    for value, counterpart in itertools.product(_positions(golden, own_steps), _positions(suspect, steps)):
        own, theirs = (np.atleast_2d(np.squeeze(x)) for x in (golden.tensor(value), suspect.tensor(counterpart)))
        fits = own.ndim == theirs.ndim == 2 and own.shape[1] == theirs.shape[1]
        if fits and (len(own) == len(theirs) or 1 in (len(own), len(theirs))) and (own != theirs).any():
            yield Positions(value, counterpart, *np.broadcast_arrays(own, theirs))


def wrong_lookup(replay: Replay, origin: Origin) -> int | None:
    """The suspect's step that turns positions into real numbers, if other positions explain the whole difference."""
    golden, suspect, pair = replay.golden, replay.suspect, origin.pair
    own_steps = golden.cone([pair.value], replay.anchors, static=True)
    steps = suspect.cone([pair.counterpart], replay.taken, static=True)
    with contextlib.suppress(StepError):
        for found in differing_positions(golden, own_steps, suspect, steps):
            if changed := found.for_golden(golden):
                results = replay.tensor_if(pair.value, changed, own_steps), replay.as_golden(*pair)
            else:
                fixed = suspect.value_if(pair.counterpart, found.for_suspect(suspect) or {}, replay.taken)
                results = replay.tensor(pair.value), pair.layout.arrange(fixed, golden.shapes[pair.value])
            if relative_error(*results) <= min(origin.judgement.allowed, origin.judgement.error / 2):
                return next(step for step in steps if found.counterpart in suspect.reads[step])
    return None


def without_chance_weight(replay: Replay, origin: Origin) -> Origin:
    """A decoding step has one position, and any stored number may happen to equal it."""
    stored = origin.weight and origin.weight.counterpart
    if stored is None or replay.suspect.sizes[stored] != 1 or wrong_lookup(replay, origin) is None:
        return origin
    return Origin(origin.pair, origin.judgement)


def is_same_position(replay: Replay, value: int, counterpart: int) -> bool:
    """Both hold the one position of a decoding step."""
    if not (_is_one_integer(replay.golden, value) and _is_one_integer(replay.suspect, counterpart)):
        return False
    with contextlib.suppress(StepError):
        return bool(replay.tensor(value).item() == replay.suspect.tensor(counterpart).item() > 1)
    return False


def _is_one_integer(flow: Dataflow, value: int) -> bool:
    return flow.sizes[value] == 1 and flow.values[value].dtype in _INTEGERS and not flow.signal[value]


def first_lookup(flow: Dataflow, value: int) -> int | None:
    """The first step that makes real numbers from a value, if that holds positions, or from a view of it."""
    if flow.values[value].dtype not in _INTEGERS or flow.signal[value]:
        return None
    steps = [step for step in flow.consumers[value] if _gives_numbers(flow, step)]
    views = [made for step in flow.consumers[value] if not flow.works[step] for made in flow.outputs_of(step)]
    steps += [step for view in views if (step := first_lookup(flow, view)) is not None]
    return min(steps, default=None)


def _in_place_of(flow: Dataflow, value: int, positions: Array) -> dict[int, Array] | None:
    if positions.size != flow.sizes[value]:
        return None
    return {value: np.array(positions.reshape(flow.shapes[value]), flow.values[value].dtype)}


def _positions(flow: Dataflow, steps: list[int]) -> list[int]:
    """The lists of integers from which these steps make real numbers, as by a lookup or a product with frequencies."""
    reads = [read for step in steps if _gives_numbers(flow, step) for read in flow.reads[step]]
    integers = [read for read in reads if flow.values[read].dtype in _INTEGERS and not flow.real[read]]
    lists = [value for value in integers if not flow.signal[value] and flow.sizes[value]]
    return list(dict.fromkeys(lists))[-_MOST_POSITIONS:]


def _gives_numbers(flow: Dataflow, step: int) -> bool:
    return flow.canonical[step] in _READERS and any(flow.real[made] for made in flow.outputs_of(step))
