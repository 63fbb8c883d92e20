"""Runs the golden step by step, and feeds it the suspect's tensors wherever the two match."""

from __future__ import annotations

import contextlib
import heapq
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from layerglass.base.arrays import Array, is_numeric
from layerglass.base.distance import is_mostly_finite, relative_error
from layerglass.base.layouts import SAME_ORDER, likely_layouts
from layerglass.locating.anchors import Anchor, Replay
from layerglass.locating.noise.judge import Judge
from layerglass.locating.noise.stored import note_quantization_by_hand
from layerglass.locating.replay.branches import Decisions
from layerglass.locating.replay.breakage import blame_breakage
from layerglass.locating.replay.dilution import find_diluted
from layerglass.locating.replay.final_check import check_outputs
from layerglass.locating.replay.log import ReplayLog
from layerglass.locating.replay.narrowing import filled_in, first_of_several
from layerglass.locating.replay.resync import Pair, find_pair
from layerglass.locating.replay.search import Misses, Search
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import StepError

_PATIENCE = 24
"""The longest chain of arithmetic that is taken for the inside of a fused operator, before a fault is sought."""
_MATRICES_TO_GIVE_UP = 6


@dataclass(slots=True)
class Setup:
    inputs: Mapping[int, int]
    """Each golden input, and the suspect input that holds the same."""
    outputs: Mapping[str, str] = field(default_factory=dict)
    """Outputs known to be partners."""
    mapped: Mapping[int, int] = field(default_factory=dict)
    """Values that the user declared to be counterparts."""
    tolerance: float | None = None
    padding: Array | None = None
    may_be_unrelated: bool = True
    progress: Callable[[int, int], None] = lambda done, total: None


def replay_in_step(golden: Dataflow, suspect: Dataflow, setup: Setup) -> ReplayLog:
    """A tolerance is about the real results, so with one the rounding stays in."""
    compared = golden, suspect
    note_quantization_by_hand(golden, suspect)
    if setup.tolerance is None and not (golden.is_float32 and suspect.is_float32):
        from layerglass.locating.noise.unrounded import without_rounding

        compared = without_rounding(golden, suspect)
        if not suspect.can_rerun:
            from layerglass.locating.noise.recorded_weights import with_suspect_weights

            compared = with_suspect_weights(golden, suspect), suspect
    log = _LockStep(*compared, setup).run()
    if compared[0] is not golden or compared[1] is not suspect:
        from layerglass.locating.replay.remeasure import remeasure
        from layerglass.locating.replay.wrong_sums import blame_wrong_sums

        remeasure(log)
        blame_wrong_sums(log)
    blame_breakage(log)
    return log


class _LockStep:
    def __init__(self, golden: Dataflow, suspect: Dataflow, setup: Setup) -> None:
        self._replay = Replay(golden, suspect)
        self._replay.padding = setup.padding
        self._setup = setup
        self._log = ReplayLog(self._replay, Judge(setup.tolerance))
        self._log.may_be_unrelated = setup.may_be_unrelated
        self._search = Search(golden, suspect, self._log.judge)
        self._decisions = Decisions()
        self._inputs = {name: setup.inputs.get(value) for name, value in golden.trace.graph.inputs.items()}
        self._cursor = 0
        self._redo: list[int] = []
        self._patience = _PATIENCE
        self._doubt: dict[int, float] = {}  # How far an unmatched value, or an ancestor, was from its nearest miss.
        self._missed: dict[int, Misses] = {}
        self._weighted: set[int] = set()  # Unmatched values that depend on a weight.
        self._shared: set[int] = set()  # Inputs and random draws, whose anchors no change upstream undoes.

    def run(self) -> ReplayLog:
        for value, counterpart in self._setup.inputs.items():
            self._share(value, counterpart)
        self._share_random_draws()
        self._catch_up()
        if not self._log.gave_up:
            agreeing = check_outputs(self._log, self._setup.outputs, self._fix)
            self._log.weights_agree |= not self._weighted.isdisjoint(agreeing)
            self._log.reconsider()
        return self._log

    def _share(self, value: int, counterpart: int) -> None:
        replay = self._replay
        own, theirs = replay.golden.tensor(value), replay.suspect.tensor(counterpart)
        if is_numeric(own) and is_numeric(theirs) and own.size == theirs.size:
            found = likely_layouts(own, theirs) if own.shape != theirs.shape and own.size else [(0.0, SAME_ORDER)]
            replay.anchor(value, Anchor(counterpart, found[0][1]))
            self._shared.add(value)

    def _share_random_draws(self) -> None:
        golden, suspect = self._replay.golden, self._replay.suspect
        theirs = [counterpart for counterpart in suspect.random_draws if counterpart not in self._replay.taken]
        for value in (value for value in golden.random_draws if value not in self._shared):
            counterpart = next(
                (counterpart for counterpart in theirs if suspect.sizes[counterpart] == golden.sizes[value]), None
            )
            if counterpart is not None:
                theirs.remove(counterpart)
                self._log.random_differs |= relative_error(golden.tensor(value), suspect.tensor(counterpart)) > 0.01
                self._share(value, counterpart)

    def _catch_up(self) -> None:
        while not self._log.gave_up and (self._redo or self._cursor < len(self._replay.golden.steps)):
            if self._redo:
                step = heapq.heappop(self._redo)
            else:
                step, self._cursor = self._cursor, self._cursor + 1
                self._setup.progress(self._cursor, len(self._replay.golden.steps))
            self._take(step)

    def _take(self, step: int) -> None:
        replay, golden, log = self._replay, self._replay.golden, self._log
        made = golden.outputs_of(step)
        if self._shared.intersection(made):
            return
        replay.advance(step)
        if not made or not golden.signal[made[0]]:
            return
        doubt = min((self._doubt[read] for read in golden.reads[step] if read in self._doubt), default=math.inf)
        weighted = not log.weights_agree and self._depends_on_weights(step)
        missed = {key: error for read in golden.reads[step] for key, error in self._missed.get(read, {}).items()}
        for value in made:
            self._doubt[value], self._missed[value] = doubt, missed
            (self._weighted.add if weighted else self._weighted.discard)(value)
            with contextlib.suppress(StepError):
                if replay.unmatched_depth[value] and golden.sizes[value] and self._look_up(value):
                    return
                if value in golden.trace.guards and (retraced := self._decisions.retraced(replay, value)):
                    self._go_on_with(retraced, step)
                    return
        stuck = max(made, key=lambda value: replay.unmatched_depth.get(value, 0))
        if (unmatched_depth := replay.unmatched_depth.get(stuck, 0)) > self._patience:
            self._patience = _PATIENCE if self._repair(stuck) else 2 * unmatched_depth
            tried_enough = len(log.matrices) >= _MATRICES_TO_GIVE_UP and self._patience > 2 * _PATIENCE
            tried_enough |= len(log.faults) >= 2 * _MATRICES_TO_GIVE_UP
            log.gave_up = self._setup.may_be_unrelated and not log.weights_agree and tried_enough

    def _depends_on_weights(self, step: int) -> bool:
        """Gains of one and biases of zero do not count, since any two fresh models share them."""
        golden = self._replay.golden
        weights = [read for read in golden.reads[step] if golden.is_weight(read) and golden.sizes[read]]
        self._log.matrices.update(golden.source[read] for read in weights if golden.is_matrix(read))
        inherited = not self._weighted.isdisjoint(golden.reads[step])
        return inherited or any(np.ptp(golden.sketch(read).sample) for read in weights)

    def _look_up(self, value: int) -> bool:
        """True if a pair sent the replay back to an earlier step."""
        replay, golden, log = self._replay, self._replay.golden, self._log
        if (counterpart := self._setup.mapped.get(value)) is not None:
            self._pair(
                Pair(
                    value, counterpart, likely_layouts(replay.tensor(value), replay.suspect.numbers(counterpart))[0][1]
                )
            )
            return False
        if not golden.real[value] or value in golden.trace.grids:
            if (counterpart := self._search.other_choice(replay, value)) is not None:
                replay.anchor(value, Anchor(counterpart, verifies=False))
                log.flipped.append(counterpart)
            return False
        match = self._search.nearby(replay, value, self._doubt[value] / 4, self._missed[value])
        if match and not match.judgement.passed:
            if match.judgement.expected > 0:  # It was simulated.
                miss = {replay.suspect.source[match.counterpart]: match.judgement.error}
                self._missed[value] = {**self._missed[value], **miss}
            self._doubt[value], match = min(self._doubt[value], match.judgement.error), None
        match = match or self._search.anywhere(replay, value)
        if match is None:
            if log.breaks and not is_mostly_finite(replay.tensor(value)):
                replay.unmatched_depth[value] = 0  # Nothing is left to compare.
            return False
        if pair := find_diluted(replay, log.judge, value, match):
            self._pair(find_pair(replay, self._search, value, inside=True) or pair)
            return True
        informative = not replay.suspect.sketch(match.counterpart).extreme or is_mostly_finite(replay.tensor(value))
        log.excused_padding |= match.judgement.only_padding_differs
        self._anchor(value, match.judgement.anchor(match.counterpart, match.layout, informative))
        return False

    def _anchor(self, value: int, anchor: Anchor) -> None:
        if self._replay.unmatched_depth.get(value, 0) > _PATIENCE:  # A long fused operator ends here.
            self._patience = _PATIENCE
        golden = self._replay.golden
        is_result = golden.steps[golden.producer[value]].outputs[0] == value  # A norm's statistics ignore its weights.
        self._log.weights_agree |= anchor.verifies and is_result and value in self._weighted
        self._replay.anchor(value, anchor)
        self._doubt.pop(value, None)
        self._missed.pop(value, None)
        self._weighted.discard(value)

    def _go_on_with(self, retraced: Dataflow, step: int) -> None:
        """The new trace is the old one up to `step`."""
        replay = self._replay
        last = max(retraced.outputs_of(step))
        for later in [known for known in replay.unmatched_depth if known > last]:
            self._release(later)
        self._cursor, self._redo = step + 1, []
        self._shared = {shared for shared in self._shared if shared <= last}
        replay.golden = retraced
        replay.forget_tensors()
        for name, value in retraced.trace.graph.inputs.items():
            if value > last and (counterpart := self._inputs.get(name)) is not None:  # A seed of the backward pass.
                self._share(value, counterpart)
        self._share_random_draws()

    def _fix(self, stuck: int) -> bool:
        repaired = self._repair(stuck)
        self._catch_up()
        return repaired

    def _repair(self, stuck: int) -> bool:
        with contextlib.suppress(StepError):
            if pair := find_pair(self._replay, self._search, stuck):
                pair = first_of_several(self._replay, self._log.judge, pair) or pair
                self._pair(filled_in(self._replay, pair) or pair)
                return True
        return False

    def _pair(self, pair: Pair) -> None:
        """Give the golden the suspect's value, and take the steps that follow from it again."""
        golden = self._replay.golden
        self._anchor(pair.value, self._log.examine(pair).anchor(pair.counterpart, pair.layout))
        self._replay.forget_tensors()
        queued = set(self._redo)
        stack = [pair.value]
        while stack:
            for step in golden.consumers[stack.pop()]:
                if step < self._cursor and step not in queued:
                    queued.add(step)
                    heapq.heappush(self._redo, step)
                    stack += golden.outputs_of(step)
                    for value in golden.outputs_of(step):
                        self._release(value)

    def _release(self, value: int) -> None:
        self._replay.release(value)
        self._log.withdraw(value)
