"""A quantizer may move a layer's bias to cancel its mean error. That is one offset for each channel, and no noise."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from layerglass.base.arrays import Array, finite, widened
from layerglass.base.layouts import Layout
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.locating.anchors import Replay
from layerglass.locating.noise.stored import MOST_DEVIATIONS
from layerglass.runtimes.dataflow import Dataflow

_TYPICAL_DEVIATIONS = 1.2
_SIMULATED_DEVIATIONS = 2
"""One draw decides a whole channel, so none may be small by chance."""


def fitted_correction(replay: Replay, counterpart: int, layout: Layout, difference: Array) -> tuple[int, Array] | None:
    """If the value is a sum with such a bias: the bias, and the part of `difference` that a correction explains."""
    suspect = replay.suspect
    for bias in _added_to(replay, counterpart):
        shape, most = suspect.shapes[counterpart], MOST_DEVIATIONS * suspect.corrected[bias]
        if most.ndim <= len(shape):
            most = most.reshape(*[1] * (len(shape) - most.ndim), *most.shape)
            shared = tuple(axis for axis, length in enumerate(most.shape) if length == 1)
            offsets = layout.restore(finite(difference), shape).mean(shared, keepdims=True).clip(-most, most)
            # One channel may be far out, but not all of them.
            typical = math.sqrt(np.square(MOST_DEVIATIONS * offsets / (most + 1e-30)).mean())
            offsets = offsets * min(1.0, (_TYPICAL_DEVIATIONS + 3 / math.sqrt(offsets.size)) / (typical or 1.0))
            return bias, layout.arrange(np.broadcast_to(offsets, shape), difference.shape)
    return None


def _added_to(replay: Replay, counterpart: int) -> set[int]:
    """Also through a residual sum: a bias that is missing on one side is in no anchor before that."""
    suspect = replay.suspect
    step = suspect.producer[counterpart]
    if (own := corrected_in(suspect, step)) or step == ABSENT or suspect.canonical[step] is not Op.ADD:
        return own
    terms = (read for read in suspect.reads[step] if suspect.shapes[read] == suspect.shapes[counterpart])
    return {
        bias for term in terms if term not in replay.taken for bias in corrected_in(suspect, suspect.producer[term])
    }


def drawn_corrections(
    suspect: Dataflow, steps: Sequence[int], counterpart: int, fitted: int, chance: np.random.Generator
) -> Array:
    """For a suspect that cannot run again: how far the corrections inside these steps may move their result."""
    moved = np.zeros(suspect.shapes[counterpart], np.float32)
    for step in steps:
        shape = suspect.shapes[suspect.outputs_of(step)[0]]
        for bias in corrected_in(suspect, step) - {fitted} if math.prod(shape) == moved.size else ():
            deviation = widened(suspect.corrected[bias])
            offsets = _SIMULATED_DEVIATIONS * deviation * chance.choice(np.array([-1, 1], np.float32), deviation.shape)
            moved += np.broadcast_to(offsets, shape).reshape(moved.shape)
    return moved


def corrected_in(suspect: Dataflow, step: int) -> set[int]:
    reads = suspect.reads[step] if step != ABSENT and suspect.works[step] else ()
    return {suspect.source[read] for read in reads} & suspect.corrected.keys()
