"""Walks back from two values that differ to the place where the difference is made."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR
from layerglass.base.distance import relative_error, sketch
from layerglass.base.layouts import SAME_ORDER, likely_layouts
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.locating.anchors import Replay
from layerglass.locating.noise.judge import Judge, Judgement
from layerglass.locating.pieces.trace import JoinedTrace, carried_in
from layerglass.locating.replay.resync import Pair
from layerglass.locating.replay.search import WEAKEST_ANCHOR
from layerglass.locating.replay.smoothing import smoothing_before
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import Kind, StepError

_NEAREST_VALUES = 48
_FIRST_VALUES = 6
_MOST_SINGLE_TRIES = 60
_FAR_CLOSER = 0.03
_OPTIONS_PER_INPUT = {2: 16, 3: 4}


@dataclass(frozen=True, slots=True)
class Origin:
    """The two values differ, and nothing earlier accounts for it, unless it is `weight`."""

    pair: Pair
    judgement: Judgement
    weight: Pair | None = None


def narrow(replay: Replay, judge: Judge, pair: Pair, judgement: Judgement) -> list[Origin]:
    """An earlier pair accounts for a difference if the golden, given the suspect's value there, reproduces it."""
    origins, seen = [], {pair[:2]}
    pending = [(pair, judgement)]
    while pending:
        pair, judgement = pending.pop()
        causes = _Causes(replay, pair, judgement).find()
        if len(causes) == 2 and any(_is_smoothed(replay, cause) for cause in causes):
            causes = []
        if not causes:
            origins.append(Origin(pair, judgement))
        for cause in causes:
            if cause.counterpart in replay.taken:
                origins += _reordered_by_weights(replay, judge, cause) or [Origin(cause, judgement)]
            elif replay.suspect.values[replay.suspect.source[cause.counterpart]].constant and _is_stored(replay, cause):
                origins.append(Origin(pair, judgement, cause))
            elif cause[:2] not in seen:
                seen.add(cause[:2])
                inner = judge.accuse(replay, *cause)
                if not inner.passed:
                    pending.append((cause, inner))
                elif len(causes) == 1:  # An error that counts as noise there grows beyond noise here.
                    origins.append(Origin(pair, judgement))
    return origins or [Origin(pair, judgement)]


def _is_smoothed(replay: Replay, cause: Pair) -> bool:
    """The other cause is then the layer's weight, which has the same factors."""
    is_right = replay.golden.signal[cause.value] and not replay.unmatched_depth.get(cause.value)
    return is_right and smoothing_before(replay.suspect, cause.counterpart) is not None


def _reordered_by_weights(replay: Replay, judge: Judge, pair: Pair) -> list[Origin]:
    """Channels that are reordered within heads, and then read in the golden's order, may come from such a weight."""
    anchor = replay.anchors[replay.taken[pair.counterpart]]
    if not anchor.layout.within_heads:
        return []
    reordered = [value for value, other in replay.anchors.items() if other.layout.within_heads]
    alone = replay.without(reordered)
    origins = narrow(alone, judge, pair, judge.weigh(alone, *pair))
    return origins if all(origin.weight for origin in origins) else []


def first_of_several(replay: Replay, judge: Judge, pair: Pair) -> Pair | None:
    """An earlier pair that is a fault of its own. A second fault right behind one leaves no anchor between them."""
    golden, suspect = replay.golden, replay.suspect
    own = [step for step in golden.cone([pair.value], replay.anchors) if golden.works[step]]
    theirs = [step for step in suspect.cone([pair.counterpart], replay.taken) if suspect.works[step]]
    if min(len(own), len(theirs)) < 2:
        return None
    first = _paired(replay, golden.outputs_of(own[0])[0], suspect.outputs_of(theirs[0])[0])
    if first and not (judgement := judge.weigh(replay, *first)).passed:
        causes = _Causes(replay, first, judgement).find() if len(own) == len(theirs) else []
        if causes and all(suspect.is_weight(cause.counterpart) for cause in causes):
            return first
        # Two results of one operator are counterparts if they are far closer than the pair, or have the same weights.
        if golden.canonical[own[0]] is suspect.canonical[theirs[0]] is not Op.OTHER:
            limit = _FAR_CLOSER * relative_error(replay.tensor(pair.value), replay.as_golden(*pair))
            if judgement.error < (WEAKEST_ANCHOR if _same_weights(replay, own[0], theirs[0]) else limit):
                return first
    return _before_layer(replay, judge, own, theirs)


def _same_weights(replay: Replay, own: int, theirs: int) -> bool:
    """By their norms, which no change of layout alters. False if the steps have no weights."""
    sizes = [
        sorted(flow.sketch(read).norm for read in flow.reads[step] if flow.is_weight(read) and flow.real[read])
        for flow, step in ((replay.golden, own), (replay.suspect, theirs))
    ]
    return 0 < len(sizes[0]) == len(sizes[1]) and np.allclose(sizes[0], sizes[1], rtol=1e-6, atol=0)


def _before_layer(replay: Replay, judge: Judge, own: list[int], theirs: list[int]) -> Pair | None:
    """The inputs of the first layer on each side, if they differ and the layers agree when given the same one."""
    golden, suspect = replay.golden, replay.suspect
    layers = next(filter(golden.is_layer, own), own[0]), next(filter(suspect.is_layer, theirs), theirs[0])
    if layers[0] in (own[0], own[-1]) or layers[1] in (theirs[0], theirs[-1]):
        return None
    value, counterpart = (
        flow.whole(max(flow.reads[step], key=flow.signal.__getitem__))
        for flow, step in zip((golden, suspect), layers, strict=True)
    )
    is_open = replay.unmatched_depth.get(value) and counterpart not in replay.taken
    if not is_open or not (before := _paired(replay, value, counterpart)) or judge.weigh(replay, *before).passed:
        return None
    # One side may add the bias in a step of its own.
    results = [golden.outputs_of(step)[0] for step in own[own.index(layers[0]) :][:2]]
    others = [suspect.outputs_of(step)[0] for step in theirs[theirs.index(layers[1]) :][:2]]
    for result, other in itertools.product(results, others):
        if golden.sizes[result] == suspect.sizes[other]:
            steps = golden.cone([result], replay.anchors)
            given, seen = replay.tensor_if(result, {value: replay.as_golden(*before)}, steps), suspect.numbers(other)
            # Sorted, since a layer takes batch and positions as one axis, in either order.
            if relative_error(np.sort(given, None), np.sort(seen, None)) <= FLOAT32_FLOOR:
                return before
    return None


def _paired(replay: Replay, value: int, counterpart: int) -> Pair | None:
    golden, suspect = replay.golden, replay.suspect
    if not (golden.real[value] and suspect.real[counterpart] and 0 < golden.sizes[value] == suspect.sizes[counterpart]):
        return None
    if golden.shapes[value] == suspect.shapes[counterpart]:
        return Pair(value, counterpart, SAME_ORDER)
    found = likely_layouts(replay.tensor(value), suspect.numbers(counterpart))
    return Pair(value, counterpart, found[0][1]) if found else None


def filled_in(replay: Replay, pair: Pair) -> Pair | None:
    """An earlier pair, at which the suspect puts constants in the place of signal, such as zeros of the same shape.

    No search finds it, since constants are not matched, and each of its readers would be blamed in turn.
    """
    golden, suspect = replay.golden, replay.suspect
    counterparts = [pair.counterpart]
    if pair.counterpart in replay.taken:  # Adding a branch of zeros looks like leaving the sum out.
        counterparts += [
            suspect.outputs_of(step)[0] for step in suspect.consumers[pair.counterpart] if suspect.works[step]
        ]
    steps = golden.cone([pair.value], replay.anchors)
    for step in suspect.cone(counterparts, replay.taken, static=True):
        filled, model = suspect.outputs_of(step)[0], next(iter(suspect.steps[step].inputs), ABSENT)
        if suspect.trace.kinds[step] is Kind.SHAPE and (value := replay.taken.get(model)) is not None:
            early = Pair(value, filled, replay.anchors[value].layout)
            if suspect.shapes[filled] == suspect.shapes[model] and any(value in golden.reads[s] for s in steps):
                result = replay.tensor_if(pair.value, {value: replay.as_golden(*early)}, steps)
                if relative_error(result, replay.as_golden(*pair)) <= FLOAT32_FLOOR:
                    return early
    return None


def is_transposed(replay: Replay, counterpart: int) -> bool:
    """It was matched with its axes swapped, although it has the golden's shape: another layout, or a mistake."""
    value = replay.taken[counterpart]
    return (
        replay.anchors[value].layout is not SAME_ORDER
        and replay.golden.shapes[value] == replay.suspect.shapes[counterpart]
    )


def _is_stored(replay: Replay, cause: Pair) -> bool:
    """False if the stored tensors agree, and the suspect moves its own wrongly, as with a bad slice of a table."""
    golden, suspect = replay.golden, replay.suspect
    own, theirs = golden.source[cause.value], suspect.source[cause.counterpart]
    if theirs == cause.counterpart or not golden.values[own].constant or golden.shapes[own] != suspect.shapes[theirs]:
        return True
    return (
        relative_error(replay.tensor(own), suspect.tensor(theirs)) > 0.01
        or golden.sizes[own] == golden.sizes[cause.value]
    )


class _Causes:
    def __init__(self, replay: Replay, pair: Pair, judgement: Judgement) -> None:
        self._replay = replay
        self._pair = pair
        golden, suspect = replay.golden, replay.suspect
        self._steps = golden.cone([pair.value], replay.anchors, static=True)
        self._own = _ancestors(golden, pair.value, self._steps)
        ancestors = _ancestors(suspect, pair.counterpart, suspect.cone([pair.counterpart], replay.taken, static=True))
        anchors = (replay.anchors.get(read) for step in self._steps for read in golden.reads[step])
        self._heads = pair.layout.within_heads or any(anchor and anchor.layout.within_heads for anchor in anchors)
        self._theirs = [
            counterpart
            for counterpart in ancestors
            if counterpart not in replay.taken or is_transposed(replay, counterpart)
        ]
        self._target = pair.layout.arrange(suspect.numbers(pair.counterpart), golden.shapes[pair.value])
        self._good_enough = min(max(judgement.allowed, judgement.expected), judgement.error / 2)

    def find(self) -> Sequence[Pair]:
        options, taken = {value: self._options(value) for value in self._own}, self._replay.taken
        singles = sorted((rank + cost, pair) for rank, value in enumerate(self._own) for cost, pair in options[value])
        # An anchor that was matched with its heads reordered is a likely cause, however many steps lie in between.
        far = [pair for _, pair in singles[_MOST_SINGLE_TRIES:] if self._heads and pair.counterpart in taken]
        near = [pair for _, pair in singles[:_MOST_SINGLE_TRIES]]
        tries = itertools.chain(([pair] for pair in near + far), self._several(options))
        return next((pairs for pairs in tries if self._reproduces(pairs)), [])

    def _several(self, options: dict[int, list[tuple[float, Pair]]]) -> Iterator[list[Pair]]:
        """Two or three inputs of the last step at once, for faults side by side or one right after the other."""
        golden = self._replay.golden
        last = next((step for step in reversed(self._steps) if golden.works[step]), None)
        along = {}
        for read in golden.reads[last] if last is not None else ():
            # The suspect may fold a scale into this step, and so lack the input itself.
            along[read] = [pair for value in self._lineage(read) for pair in self._distinct(options.get(value, []))]
        inputs = [value for value, pairs in along.items() if pairs]
        for count in (2, 3):
            for values in itertools.combinations(inputs[:5], count):
                choices = [along[value][: _OPTIONS_PER_INPUT[count]] for value in values]
                for pairs in itertools.product(*choices):
                    if len({pair.counterpart for pair in pairs}) == count:
                        yield list(pairs)

    def _lineage(self, value: int) -> list[int]:
        """The value, and the one before its last arithmetic step if that step has no other signal to read."""
        golden = self._replay.golden
        step = golden.producer[golden.source[value]]
        reads = golden.reads[step] if step in self._steps and golden.signal[value] else ()
        signal = [read for read in reads if golden.signal[read]]
        return [value, *signal] if len(signal) == 1 and not any(map(golden.is_weight, reads)) else [value]

    def _distinct(self, options: list[tuple[float, Pair]]) -> list[Pair]:
        """One of each set of options that give the same tensor; first those that need no reshape."""
        golden, suspect = self._replay.golden, self._replay.suspect

        def reshapes(pair: Pair) -> bool:
            return sorted(golden.shapes[pair.value]) != sorted(suspect.shapes[pair.counterpart])

        distinct: dict[bytes, Pair] = {}
        for _, pair in sorted(options, key=lambda option: (reshapes(option[1]), option)):
            distinct.setdefault(sketch(self._replay.as_golden(*pair)).sample.tobytes(), pair)
        return list(distinct.values())

    def _options(self, value: int) -> list[tuple[float, Pair]]:
        replay = self._replay
        golden, suspect = replay.golden, replay.suspect
        options = []
        with contextlib.suppress(StepError):
            for rank, counterpart in enumerate(self._theirs):
                if (
                    suspect.sizes[counterpart] == golden.sizes[value] > 0
                    and (suspect.signal[counterpart] == golden.signal[value] or _is_filled(suspect, counterpart))
                    and suspect.real[counterpart] == golden.real[value]
                    and (suspect.values[counterpart].dtype == "bool") == (golden.values[value].dtype == "bool")
                    and not self._is_miswired(value, counterpart)
                ):
                    own, theirs = replay.tensor(value), suspect.numbers(counterpart)
                    found = likely_layouts(own, theirs, self._heads)
                    if own.shape == theirs.shape:  # A transposed square weight must not be put right again.
                        found = [entry for entry in found if entry[1] is SAME_ORDER or entry[1].within_heads] or found
                    for unlike, layout in found:
                        if unlike > 0.01 or relative_error(own, layout.arrange(theirs, own.shape)) > 0:
                            options.append((rank + 2 * unlike, Pair(value, counterpart, layout)))
        return options

    def _is_miswired(self, value: int, counterpart: int) -> bool:
        """Reading another right tensor than the golden does is the reader's fault, not that tensor's."""
        replay = self._replay
        golden, suspect = replay.golden, replay.suspect
        if counterpart in replay.taken:
            return replay.taken[counterpart] != value
        if not golden.signal[value] or replay.unmatched_depth.get(value) or _is_filled(suspect, counterpart):
            return suspect.source[counterpart] in replay.taken and not golden.signal[value]
        anchor = replay.anchors.get(value) or replay.anchors.get(golden.source[value])
        if anchor is None:
            return False
        steps = suspect.cone([counterpart], replay.taken)
        return not any(anchor.counterpart in suspect.reads[step] for step in steps)

    def _reproduces(self, pairs: Sequence[Pair]) -> bool:
        replay = self._replay
        try:
            replaced = {pair.value: replay.as_golden(*pair) for pair in pairs}
            fixed = replay.tensor_if(self._pair.value, replaced, self._steps)
        except StepError:
            return False
        return fixed.shape == self._target.shape and relative_error(fixed, self._target) <= self._good_enough


def _is_filled(flow: Dataflow, value: int) -> bool:
    """Filled with a constant in the shape of another tensor, so it may stand where signal should."""
    maker = flow.producer[flow.source[value]]
    return maker != ABSENT and flow.trace.kinds[maker] is Kind.SHAPE and flow.real[value]


def _left_in_pieces(flow: Dataflow, steps: list[int]) -> set[int]:
    """What a joined step reads piece by piece, such as each call's mask. None of it has a counterpart."""
    members = flow.trace.members if isinstance(flow.trace, JoinedTrace) else {}
    extra = (flow.steps[step].inputs[len(members[step][0].inputs) :] for step in steps if step in members)
    return {value for values in extra for value in values}


def _ancestors(flow: Dataflow, target: int, steps: list[int]) -> list[int]:
    """The values that `steps` read on the way to `target`, nearest first."""
    inside, carried, apart = set(steps), carried_in(flow.trace), _left_in_pieces(flow, steps)
    found, frontier = dict.fromkeys([target]), [target]
    while frontier and len(found) <= _NEAREST_VALUES:
        makers = [flow.producer[value] for value in frontier if flow.producer[value] in inside]
        reads = dict.fromkeys(carried.get(read, read) for step in makers for read in flow.reads[step])
        frontier = [value for value in reads if value not in found and value not in apart]
        found.update(dict.fromkeys(frontier))
    # A long segment, such as an unrolled recurrence, most likely went wrong where it begins.
    first = [made for step in steps for made in flow.outputs_of(step) if flow.signal[made]][:_FIRST_VALUES]
    nearest = list(found)[1:]
    return [*nearest[:_FIRST_VALUES], *(value for value in first if value not in found), *nearest[_FIRST_VALUES:]]
