"""Finds a fault in one token, channel or border of a capture, which later steps average down to rounding.

A model that can run again is compared without its rounding, and there such a fault never fades. Two right ways to
split the same work differ nearly everywhere in between, not in a few places.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR, Array, widened
from layerglass.base.distance import comparable, relative_error, sketch
from layerglass.base.layouts import SAME_ORDER
from layerglass.locating.anchors import Replay
from layerglass.locating.noise.judge import Judge
from layerglass.locating.replay.resync import Pair
from layerglass.runtimes.trace import StepError

_UNEVEN = 4
"""Rounding gives a whole tensor about the relative error of its median element."""
_MOST_TYPICAL = 0.05
_MOST_FOLLOWED = 4


def find_local_fault(replay: Replay, judge: Judge, value: int, counterpart: int) -> Pair | None:
    """Among the unmatched values before a match: a pair that differs in few places, and explains the next such pair."""
    golden, suspect = replay.golden, replay.suspect
    steps = golden.cone([value], replay.anchors)
    working = [step for step in suspect.cone([counterpart], replay.taken)[:-1] if suspect.works[step]]
    if len(working) < 2:
        return None
    with contextlib.suppress(StepError):
        pairs = list(_nearly_equal(replay, steps[:-1], working))
        for index, (pair, error, typical) in enumerate(pairs[:-1]):
            if error <= max(FLOAT32_FLOOR, _UNEVEN * typical):
                continue
            replaced = {pair.value: replay.as_golden(*pair)}
            for later, before, _ in pairs[index + 1 :][:_MOST_FOLLOWED]:
                fixed, wanted = replay.tensor_if(later.value, replaced, steps), replay.as_golden(*later)
                if fixed.shape == wanted.shape and relative_error(fixed, wanted) < before / 2:
                    if not judge.accuse(replay, *pair).passed:
                        return pair
                    break
    return None


def _nearly_equal(replay: Replay, steps: list[int], working: list[int]) -> Iterator[tuple[Pair, float, float]]:
    """Each golden result with the suspect's that most elements agree with, the error, and the typical element's."""
    golden, suspect = replay.golden, replay.suspect
    left = [made for step in working for made in suspect.outputs_of(step)[:1] if suspect.real[made]]
    for value in (golden.outputs_of(step)[0] for step in steps if golden.works[step]):
        rivals = [made for made in left if suspect.sizes[made] == golden.sizes[value] > 0]
        if not rivals or not golden.real[value] or (own := replay.tensor(value)).shape != golden.shapes[value]:
            continue
        sample = sketch(own).sample
        _, counterpart = min((_typical_error(sample, suspect.sketch(made).sample), made) for made in rivals)
        theirs = suspect.numbers(counterpart).reshape(own.shape)
        if (typical := _typical_error(own, theirs)) < _MOST_TYPICAL:
            left.remove(counterpart)
            yield Pair(value, counterpart, SAME_ORDER), relative_error(own, theirs), typical


def _typical_error(own: Array, theirs: Array) -> float:
    if own.dtype.kind == "c" or theirs.dtype.kind == "c" or own.size != theirs.size:
        return 1.0
    own, theirs = comparable(widened(own), widened(theirs))
    used = (own != 0) & np.isfinite(theirs)
    return float(np.median(np.abs(theirs[used] / own[used] - 1))) if used.any() else 1.0
