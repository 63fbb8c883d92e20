"""Looks for the suspect value that holds what a golden value holds."""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR, PLAIN_FLOAT32, Array, roundoff, widened
from layerglass.base.distance import Sketch, estimated_error, relative_error, sample_positions, sketch
from layerglass.base.layouts import SAME_ORDER, Layout, layouts
from layerglass.graph import ABSENT
from layerglass.locating.anchors import Replay
from layerglass.locating.noise.judge import Judge, Judgement, rounding_of
from layerglass.locating.noise.rounding import Shadow, magnification
from layerglass.locating.pieces.trace import JoinedTrace, carried_in
from layerglass.runtimes.dataflow import Dataflow

_MOST_VISITED = 600
_DEEPEST_FUSION = 16
_LOOK_AHEAD = 2
_MOST_UNUSED = 24
_NEAREST_NORMS = 12
_MISSES_TO_INHERIT = 3
_MASKED_SAMPLE = 4096
_BETTER = 0.999  # Of two equally good matches the earlier one is kept.
_FINELY_FITTED = 2e-3
_COARSE = 0.01  # More rounding than any 16-bit float does.
WEAKEST_ANCHOR = 0.6
"""An error this large says nothing of two tensors being the same, even if noise explains it."""


Misses = Mapping[int, float]
"""The suspect values that came close to a golden value's ancestors but beyond their noise, each with its error."""
_NO_MISSES: Misses = {}


class Match(NamedTuple):
    counterpart: int
    layout: Layout
    judgement: Judgement


class Candidate(NamedTuple):
    error: float
    counterpart: int
    layout: Layout


def downstream(replay: Replay, starts: Iterable[int], deepest: int) -> Iterator[tuple[int, int]]:
    """The suspect's values after `starts`, each with its level: the longest chain of arithmetic from the anchors."""
    suspect, taken = replay.suspect, replay.taken
    starts = set(starts)
    oldest = min(starts, default=0)
    levels: dict[int, int] = {}
    carried = carried_in(suspect.trace)
    most_visited = _MOST_VISITED * (suspect.trace.most_pieces if isinstance(suspect.trace, JoinedTrace) else 1)

    def level_of(step: int, patience: int) -> int:
        if step not in levels:
            if not patience:
                return deepest + 1
            level = 0
            for read in suspect.reads[step]:
                value = read if read in taken else carried.get(read, read)
                if value > oldest and suspect.signal[value] and value not in taken and level <= deepest:
                    maker = suspect.producer[value]
                    level = max(level, level_of(maker, patience - 1) if maker != ABSENT else 0)
            levels[step] = level + (suspect.works[step] and suspect.signal[suspect.steps[step].outputs[0]])
        return levels[step]

    heap: list[tuple[int, int]] = []
    queued: set[int] = set()

    def expand(value: int) -> None:
        for step in suspect.consumers[value]:
            if step not in queued and len(queued) < most_visited:
                queued.add(step)
                heapq.heappush(heap, (level_of(step, 200), step))

    for start in starts:
        expand(start)
        maker = suspect.producer[start]
        if maker != ABSENT and suspect.works[maker] and len(suspect.steps[maker].outputs) > 1 and maker not in queued:
            queued.add(maker)  # A fused operator can give a sum and its norm side by side.
            heapq.heappush(heap, (1, maker))
    while heap and heap[0][0] <= deepest:
        level, step = heapq.heappop(heap)
        for value in suspect.outputs_of(step):
            if value not in starts:
                yield level, value
                if value not in taken:
                    expand(value)


class Search:
    def __init__(self, golden: Dataflow, suspect: Dataflow, judge: Judge) -> None:
        self._suspect = suspect
        self._judge = judge
        float32 = golden.is_float32 and suspect.is_float32 and judge.tolerance is None
        coarsest = max(golden.roundoff, suspect.roundoff)
        quantized = any(flow.trace.quantization or flow.by_hand for flow in (golden, suspect)) or coarsest > _COARSE
        self.reach = max(judge.tolerance or 0, 0.01 if float32 else WEAKEST_ANCHOR if quantized else 0.3)
        """The largest error at which two values are still worth judging."""
        self._usual = math.inf if quantized or judge.tolerance is not None else max(FLOAT32_FLOOR, 8 * coarsest)
        errors = (weight.error for weight in suspect.uncertain.values())
        self._fitted = 2 * max((error for error in errors if error < _FINELY_FITTED), default=0.0)
        """A layer with a norm's gain folded in starts from before the latest anchor, and is this close at best."""
        self._by_size: dict[int, list[int]] = defaultdict(list)
        for value, size in enumerate(suspect.sizes):
            if suspect.signal[value] and suspect.real[value]:
                self._by_size[size].append(value)
        self._by_norm: dict[int, list[tuple[float, int]]] = {}

    def nearby(self, replay: Replay, value: int, doubt: float = math.inf, missed: Misses = _NO_MISSES) -> Match | None:
        """The best match just after the value's own anchors, passed or not. Raises StepError.

        An unusual error above `doubt` is taken to be inherited, and not worth a simulation.
        After several of the value's ancestors have `missed`, so is a usual one.
        """
        own = replay.tensor(value)
        if own.size not in self._by_size or own.shape != replay.golden.shapes[value]:
            return None
        drawn = sketch(own)
        suspect = self._suspect
        best: Match | None = None
        best_error, last_level = math.inf, math.inf
        unmatched_depth = replay.unmatched_depth[value]
        # A simulation runs the whole chain.
        is_short = unmatched_depth <= _DEEPEST_FUSION and len(missed) < _MISSES_TO_INHERIT
        usual = self._usual if is_short else PLAIN_FLOAT32
        window = downstream(replay, self.starts(replay, value), _DEEPEST_FUSION + min(unmatched_depth, _DEEPEST_FUSION))
        for level, group in itertools.groupby(window, key=lambda found: found[0]):
            if level > last_level:
                break
            # What is only moved from an anchor would match any step that changes little.
            counterparts = [
                counterpart
                for _, counterpart in group
                if level and suspect.sizes[counterpart] == own.size and suspect.real[counterpart]
                if replay.in_same_call(value, counterpart)
            ]
            candidate = self._closest(own, drawn, counterparts)
            if candidate is None:
                continue
            if (
                best
                and best.judgement.passed
                and not _is_better(replay, value, candidate, best.counterpart, best_error)
            ):
                continue
            # A view repeats the comparison that its source has failed.
            repeats = math.isclose(missed.get(suspect.source[candidate.counterpart], -1), candidate.error, rel_tol=1e-5)
            if repeats or candidate.error > max(doubt, usual):
                judgement = Judgement(candidate.error, 0.0, 0.0, False)
            else:
                judgement = self._judge.weigh(replay, value, candidate.counterpart, candidate.layout)
                doubt = doubt if judgement.passed else min(doubt, candidate.error)
            if judgement.passed and level > _LOOK_AHEAD and _skips_layers(replay, value, candidate.counterpart):
                continue
            if judgement.passed or (candidate.error < best_error and not (best and best.judgement.passed)):
                best, best_error = Match(candidate.counterpart, candidate.layout, judgement), candidate.error
            if judgement.passed:
                if candidate.error <= PLAIN_FLOAT32 / 2:
                    break
                last_level = level + _LOOK_AHEAD  # A small bias may still be to come.
        return best

    def anywhere(self, replay: Replay, value: int) -> Match | None:
        """A very close match in any part of the suspect, found by its norm. Raises StepError."""
        own, suspect = replay.tensor(value), self._suspect
        drawn = sketch(own)
        if own.size < 8 or own.shape != replay.golden.shapes[value] or drawn.extreme or not np.ptp(drawn.sample):
            return None
        if own.size not in self._by_norm:
            drawings = [(suspect.sketch(counterpart), counterpart) for counterpart in self._by_size.get(own.size, ())]
            self._by_norm[own.size] = sorted(
                (one.norm, counterpart) for one, counterpart in drawings if not one.extreme
            )
        norms = self._by_norm[own.size]
        middle = bisect.bisect(norms, (drawn.norm, 0))
        near = norms[max(middle - _NEAREST_NORMS, 0) : middle + _NEAREST_NORMS]
        counterparts = [
            counterpart
            for size, counterpart in near
            if abs(size - drawn.norm) <= self._very_close(counterpart) * size
            and counterpart not in replay.taken
            and suspect.source[counterpart] not in replay.taken
            and replay.in_same_call(value, counterpart)
        ]
        candidate = self._closest(own, drawn, sorted(counterparts))
        if candidate is None or candidate.error > self._very_close(candidate.counterpart):
            return None
        if _skips_layers(replay, value, candidate.counterpart):
            return None
        judgement = self._judge.weigh(replay, value, candidate.counterpart, candidate.layout)
        return Match(candidate.counterpart, candidate.layout, judgement) if judgement.passed else None

    def _very_close(self, counterpart: int) -> float:
        return max(FLOAT32_FLOOR, 2 * roundoff(self._suspect.values[counterpart].dtype), self._fitted)

    def other_choice(self, replay: Replay, value: int) -> int | None:
        """For indices or flags: the suspect's, if they differ only where rounding could tip the choice."""
        golden, step = replay.golden, replay.golden.producer[value]
        chooses = golden.works[step] and any(golden.real[read] for read in golden.reads[step])
        if not chooses or golden.values[value].dtype not in ("int64", "bool"):
            return None
        own, suspect = replay.tensor(value), self._suspect
        is_flag = own.dtype == bool
        rivals = [
            (int(np.count_nonzero(suspect.tensor(counterpart).reshape(-1) != own.reshape(-1))), counterpart)
            for _, counterpart in downstream(replay, self.starts(replay, value), 2 + 2 * replay.unmatched_depth[value])
            if suspect.sizes[counterpart] == own.size
            and suspect.values[counterpart].dtype in (("bool",) if is_flag else ("int64", "int32"))
        ]
        differences, counterpart = min(rivals, default=(0, ABSENT))
        if not differences or own.shape != replay.golden.shapes[value]:
            return None
        if counterpart in suspect.tipped and np.array_equal(suspect.tipped[counterpart].reshape(own.shape), own):
            return counterpart
        doubted = suspect.tensor(counterpart).reshape(own.shape) != own
        rounding, steps = rounding_of(replay, value, counterpart)
        scale = max(magnification(rounding), 3)
        for seed in range(1, 9):
            for signed in (seed, -seed):
                doubted &= Shadow(replay, rounding, signed, scale).run(value, steps, not golden.is_float32) == own
            if not doubted.any():
                return counterpart
        return None

    def starts(self, replay: Replay, value: int) -> list[int]:
        latest = replay.latest.get(value, ABSENT)
        if latest == ABSENT or self._suspect.producer[latest] == ABSENT:
            inputs = self._suspect.trace.graph.inputs.values()
            backward = self._suspect.trace.backward_from is not None and latest != ABSENT
            return [latest] if backward and self._suspect.signal[latest] else list(inputs)
        return [latest, *self._left_for_unused(latest)]

    def _left_for_unused(self, counterpart: int) -> set[int]:
        """The suspect may compute the right value and drop it. It then goes on from one of that value's ancestors."""
        suspect = self._suspect
        found, seen, stack = set(), {counterpart}, [counterpart]
        while stack and len(seen) < _MOST_UNUSED:
            step = suspect.producer[value := stack.pop()]
            if step == ABSENT or step in suspect.used_steps:
                found.add(value)
            else:
                earlier = {read for read in suspect.reads[step] if suspect.signal[read]} - seen
                seen |= earlier
                stack += earlier
        return found - {counterpart}

    def _closest(self, own: Array, drawn: Sketch, counterparts: list[int]) -> Candidate | None:
        best = None
        for counterpart in counterparts:
            limit = self.reach if best is None else best.error
            candidate = self._compare(own, drawn, counterpart, limit)
            if candidate and (candidate.error <= limit if best is None else candidate.error < _BETTER * limit):
                best = candidate
            if best and not best.error:
                break
        return best

    def _compare(self, own: Array, drawn: Sketch, counterpart: int, limit: float) -> Candidate | None:
        theirs = self._suspect.sketch(counterpart)
        extreme = drawn.extreme or theirs.extreme
        if not extreme and abs(drawn.norm - theirs.norm) > (limit + FLOAT32_FLOOR) * drawn.norm:
            return None
        tensor = self._suspect.numbers(counterpart)
        if tensor.dtype.kind == "c" or own.dtype.kind == "c":
            return (
                Candidate(relative_error(own, tensor), counterpart, SAME_ORDER)
                if own.dtype.kind == tensor.dtype.kind
                else None
            )
        options = layouts(own.shape, tensor.shape, heads=True)
        if extreme:
            chosen = options.natural[0]
            if not chosen and own.size > 8 * _MASKED_SAMPLE:  # Attention scores, the largest tensors of all.
                places = sample_positions(own.size, _MASKED_SAMPLE)
                if relative_error(own.flat[places], tensor.flat[places]) > 3 * limit + FLOAT32_FLOOR:
                    return None
        elif (straight := float(estimated_error(drawn, theirs.sample, own.size))) < 1e-3 and np.ptp(drawn.sample):
            chosen = 0
        else:
            estimates = estimated_error(drawn, widened(tensor.reshape(-1)[options.positions]), own.size)
            chosen = int(estimates.argmin()) if estimates.min() < straight / 2 else 0
            if not np.ptp(drawn.sample):
                chosen = options.natural[0]
            if estimates[chosen] > 3 * limit + FLOAT32_FLOOR:
                return None
        layout = options.options[chosen]
        return Candidate(relative_error(own, layout.arrange(tensor, own.shape)), counterpart, layout)


def _is_better(replay: Replay, value: int, later: Candidate, counterpart: int, error: float) -> bool:
    """A bias far below the noise barely changes the error. What decides then is whether the golden has added it."""
    golden, suspect = replay.golden, replay.suspect
    if 0.9 * error < later.error < 1.1 * error:
        between = suspect.cone([later.counterpart], ChainMap({counterpart: counterpart}, replay.taken))
        if added := _vector_norms(suspect, between):
            own = _vector_norms(golden, golden.cone([value], replay.anchors))
            return all(any(math.isclose(size, other, rel_tol=0.02) for other in own) for size in added)
    return later.error < _BETTER * error


def _vector_norms(flow: Dataflow, steps: list[int]) -> list[float]:
    reads = [read for step in steps for read in flow.reads[step] if flow.real[read]]
    return [flow.sketch(read).norm for read in reads if flow.is_weight(read) and not flow.is_matrix(read)]


def _skips_layers(replay: Replay, value: int, counterpart: int) -> bool:
    """Behind a branch that wrongly gives zeros, the next layer sees the same residual and makes the same values."""
    theirs = sum(map(replay.suspect.is_layer, replay.suspect.cone([counterpart], replay.taken)))
    return bool(theirs) and not any(map(replay.golden.is_layer, replay.golden.cone([value], replay.anchors)))
