"""Finds a fault inside a segment that passed, because a large residual or a noisy layer came after it."""

from __future__ import annotations

import contextlib
import math

from layerglass.base.arrays import PLAIN_FLOAT32, Array, finite, widened
from layerglass.base.distance import dot, norm, relative_error
from layerglass.locating.anchors import Replay
from layerglass.locating.noise.corrections import corrected_in
from layerglass.locating.noise.judge import Judge
from layerglass.locating.replay.local_faults import find_local_fault
from layerglass.locating.replay.resync import Pair, ranked_pairs
from layerglass.locating.replay.search import Match
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import StepError

_MOST_PAIRS = 16
_MOST_VALUES = 24
_CLEAR_EXCESS = 3
_ALIKE = 0.3
_SUREST = 6  # Standard errors; many, since a weight's rounding error repeats in every row.


def find_diluted(replay: Replay, judge: Judge, value: int, match: Match) -> Pair | None:
    """Inner values that differ beyond noise are a fault if their difference shows in the segment's result.

    If it does not, the two sides only split the same work in different ways.
    """
    if replay.unmatched_depth[value] <= 1 or match.judgement.error <= PLAIN_FLOAT32:
        return None
    is_rounded_capture = not (replay.suspect.can_rerun or replay.suspect.is_float32)
    if is_rounded_capture and (local := find_local_fault(replay, judge, value, match.counterpart)):
        return local
    if match.judgement.precision != "float32" and match.judgement.error < match.judgement.expected / 4:
        return None  # Whatever differs inside, such as an overflow before a tanh, does less than rounding would.
    golden, suspect = replay.golden, replay.suspect
    steps = golden.cone([value], replay.anchors)
    theirs = suspect.cone([match.counterpart], replay.taken)
    unmatched = [made for step in steps[:-1] for made in golden.outputs_of(step) if replay.unmatched_depth.get(made)]
    working = [step for step in theirs if suspect.works[step]][:-1]
    window = [(rank + 1, made) for rank, step in enumerate(working[:_MOST_VALUES]) for made in suspect.outputs_of(step)]
    if not unmatched or not window:
        return None
    own = replay.tensor(value)
    target = match.layout.arrange(suspect.numbers(match.counterpart), golden.shapes[value])
    layer_inputs = _layer_inputs(golden, steps), _layer_inputs(suspect, theirs)
    for pair in ranked_pairs(replay, unmatched[:_MOST_VALUES], window)[:_MOST_PAIRS]:
        with contextlib.suppress(StepError):
            replacement = replay.as_golden(*pair)
            if (apart := relative_error(replay.tensor(pair.value), replacement)) <= PLAIN_FLOAT32:
                continue
            fixed = replay.tensor_if(value, {pair.value: replacement}, steps)
            if not fixed.shape == own.shape == target.shape:  # It chose other rows, as a router may.
                continue
            shows = relative_error(fixed, target) < match.judgement.error / 2
            if not shows and relative_error(own, fixed) > apart / 10:
                share, doubt = _share_seen(own, fixed, target)
                # What a layer reads is the same on both sides, unless something was folded into its weights.
                same_place = (
                    golden.source[pair.value] in layer_inputs[0] and suspect.source[pair.counterpart] in layer_inputs[1]
                )
                shows = abs(share - 1) < max(0.4, _SUREST * doubt) and (same_place or doubt < 0.4 / _SUREST)
            # Later corrections of biases can drown the difference. But a right layer's sum would have found a match.
            is_layer_result = corrected_in(suspect, suspect.producer[pair.counterpart]) and apart < _ALIKE
            if shows or (is_layer_result and pair.counterpart not in replay.taken):
                inner = judge.accuse(replay, *pair)
                rounds = inner.precision != "float32" or bool(suspect.corrected)
                if inner.error > (1 if rounds else _CLEAR_EXCESS) * inner.allowed:
                    return pair
    return None


def _share_seen(own: Array, fixed: Array, target: Array) -> tuple[float, float]:
    """How much of the change from `own` to `fixed` is in `target`, and the standard error of that."""
    change, residue = (finite(widened(other) - widened(own)).reshape(-1) for other in (fixed, target))
    size = norm(change)
    if not size:
        return 0.0, 0.0
    return dot(residue, change) / size**2, norm(residue) / size / math.sqrt(change.size)


def _layer_inputs(flow: Dataflow, steps: list[int]) -> set[int]:
    """The signal that goes into the segment's layers, before any quantizer."""
    found = set()
    for read in (read for step in steps if flow.is_layer(step) for read in flow.reads[step] if flow.signal[read]):
        maker = flow.producer[flow.source[read]]
        is_quantizer = maker in flow.trace.quantization and not flow.is_layer(maker)
        found.add(flow.source[flow.reads[maker][0] if is_quantizer else read])
    return found
