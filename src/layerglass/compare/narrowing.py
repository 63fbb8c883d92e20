"""Walks back from two values that differ to the place where the difference is made."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from layerglass.compare.distance import relative_error, sketch
from layerglass.compare.judge import FLOAT32_FLOOR, Judge, Judgement
from layerglass.compare.layouts import SAME_ORDER, likely_layouts
from layerglass.compare.repair import Join
from layerglass.compare.replay import Replay
from layerglass.compare.trace import Trace
from layerglass.graph import ABSENT
from layerglass.runners.execution import Kind, StepError

_NEAREST_VALUES = 48
_FIRST_VALUES = 6
_MOST_SINGLE_TRIES = 60
_OPTIONS_PER_INPUT = {2: 16, 3: 4}


@dataclass(frozen=True, slots=True)
class Origin:
    """The two values differ, and nothing earlier accounts for it, unless it is `weight`."""

    join: Join
    judgement: Judgement
    weight: Join | None = None


def narrow(replay: Replay, judge: Judge, join: Join, judgement: Judgement) -> list[Origin]:
    """An earlier pair accounts for a difference if the golden, given the suspect's value there, reproduces it."""
    origins, seen = [], {join[:2]}
    pending = [(join, judgement)]
    while pending:
        join, judgement = pending.pop()
        causes = _Causes(replay, join, judgement).find()
        if not causes:
            origins.append(Origin(join, judgement))
        for cause in causes:
            if cause.twin in replay.taken:
                origins.append(Origin(cause, judgement))
            elif replay.suspect.values[replay.suspect.source[cause.twin]].constant and _is_stored(replay, cause):
                origins.append(Origin(join, judgement, cause))
            elif cause[:2] not in seen:
                seen.add(cause[:2])
                inner = judge.accuse(replay, *cause)
                if not inner.passed:
                    pending.append((cause, inner))
                elif len(causes) == 1:  # An error that counts as noise there grows beyond noise here.
                    origins.append(Origin(join, judgement))
    return origins or [Origin(join, judgement)]


def first_of_several(replay: Replay, judge: Judge, join: Join) -> Join | None:
    """Where both sides take as many steps to the join: the first pair, if other weights explain its difference.

    A second fault right behind it leaves no anchor between the two.
    """
    golden, suspect = replay.golden, replay.suspect
    own = [step for step in golden.cone([join.value], replay.anchors) if golden.works[step]]
    theirs = [step for step in suspect.cone([join.twin], replay.taken) if suspect.works[step]]
    if len(own) != len(theirs) or len(own) < 2:
        return None
    first = Join(golden.outputs_of(own[0])[0], suspect.outputs_of(theirs[0])[0], SAME_ORDER)
    if golden.shapes[first.value] != suspect.shapes[first.twin] or not golden.real[first.value]:
        return None
    judgement = judge.weigh(replay, *first)
    causes = [] if judgement.passed else _Causes(replay, first, judgement).find()
    return first if causes and all(suspect.is_weight(cause.twin) for cause in causes) else None


def filled_in(replay: Replay, join: Join) -> Join | None:
    """A pair before the join at which the suspect puts constants in the place of signal, as `zeros_like` does.

    No search finds it, since constants are not matched, and each of its readers would be blamed in turn.
    """
    golden, suspect = replay.golden, replay.suspect
    twins = [join.twin]
    if join.twin in replay.taken:  # Adding a branch of zeros looks like leaving the sum out.
        twins += [suspect.outputs_of(step)[0] for step in suspect.consumers[join.twin] if suspect.works[step]]
    steps = golden.cone([join.value], replay.anchors)
    for step in suspect.cone(twins, replay.taken, static=True):
        filled, model = suspect.outputs_of(step)[0], next(iter(suspect.steps[step].inputs), ABSENT)
        if suspect.execution.kinds[step] is Kind.SHAPE and (value := replay.taken.get(model)) is not None:
            early = Join(value, filled, replay.anchors[value].layout)
            if suspect.shapes[filled] == suspect.shapes[model] and any(value in golden.reads[s] for s in steps):
                result = replay.tensor_if(join.value, {value: replay.as_golden(*early)}, steps)
                if relative_error(result, replay.as_golden(*join)) <= FLOAT32_FLOOR:
                    return early
    return None


def is_transposed(replay: Replay, twin: int) -> bool:
    """It was matched with its axes swapped, although it has the golden's shape: another layout, or a mistake."""
    value = replay.taken[twin]
    return replay.anchors[value].layout is not SAME_ORDER and replay.golden.shapes[value] == replay.suspect.shapes[twin]


def _is_stored(replay: Replay, cause: Join) -> bool:
    """False if the stored tensors agree, and the suspect moves its own wrongly, as with a bad slice of a table."""
    golden, suspect = replay.golden, replay.suspect
    own, theirs = golden.source[cause.value], suspect.source[cause.twin]
    if theirs == cause.twin or not golden.values[own].constant or golden.shapes[own] != suspect.shapes[theirs]:
        return True
    return (
        relative_error(replay.tensor(own), suspect.tensor(theirs)) > 0.01
        or golden.sizes[own] == golden.sizes[cause.value]
    )


class _Causes:
    def __init__(self, replay: Replay, join: Join, judgement: Judgement) -> None:
        self._replay = replay
        self._join = join
        golden, suspect = replay.golden, replay.suspect
        self._steps = golden.cone([join.value], replay.anchors, static=True)
        self._own = _ancestors(golden, join.value, self._steps)
        ancestors = _ancestors(suspect, join.twin, suspect.cone([join.twin], replay.taken, static=True))
        self._theirs = [twin for twin in ancestors if twin not in replay.taken or is_transposed(replay, twin)]
        self._target = join.layout.arrange(suspect.numbers(join.twin), golden.shapes[join.value])
        self._good_enough = min(max(judgement.allowed, judgement.expected), judgement.error / 2)

    def find(self) -> Sequence[Join]:
        options = {value: self._options(value) for value in self._own}
        singles = sorted((rank + cost, join) for rank, value in enumerate(self._own) for cost, join in options[value])
        tries = itertools.chain(([join] for _, join in singles[:_MOST_SINGLE_TRIES]), self._several(options))
        return next((joins for joins in tries if self._reproduces(joins)), [])

    def _several(self, options: dict[int, list[tuple[float, Join]]]) -> Iterator[list[Join]]:
        """Two or three inputs of the last step at once, for faults side by side or one right after the other."""
        golden = self._replay.golden
        last = next((step for step in reversed(self._steps) if golden.works[step]), None)
        along = {}
        for read in golden.reads[last] if last is not None else ():
            # The suspect may fold a scale into this step, and so lack the input itself.
            along[read] = [join for value in self._lineage(read) for join in self._distinct(options.get(value, []))]
        inputs = [value for value, joins in along.items() if joins]
        for count in (2, 3):
            for values in itertools.combinations(inputs[:5], count):
                choices = [along[value][: _OPTIONS_PER_INPUT[count]] for value in values]
                for joins in itertools.product(*choices):
                    if len({join.twin for join in joins}) == count:
                        yield list(joins)

    def _lineage(self, value: int) -> list[int]:
        """The value, and the one before its last arithmetic step if that step has no other signal to read."""
        golden = self._replay.golden
        step = golden.producer[golden.source[value]]
        reads = golden.reads[step] if step in self._steps and golden.signal[value] else ()
        signal = [read for read in reads if golden.signal[read]]
        return [value, *signal] if len(signal) == 1 and not any(map(golden.is_weight, reads)) else [value]

    def _distinct(self, options: list[tuple[float, Join]]) -> list[Join]:
        """One of each set of options that give the same tensor; first those that need no reshape."""
        golden, suspect = self._replay.golden, self._replay.suspect

        def reshapes(join: Join) -> bool:
            return sorted(golden.shapes[join.value]) != sorted(suspect.shapes[join.twin])

        distinct: dict[bytes, Join] = {}
        for _, join in sorted(options, key=lambda option: (reshapes(option[1]), option)):
            distinct.setdefault(sketch(self._replay.as_golden(*join)).sample.tobytes(), join)
        return list(distinct.values())

    def _options(self, value: int) -> list[tuple[float, Join]]:
        replay = self._replay
        golden, suspect = replay.golden, replay.suspect
        options = []
        with contextlib.suppress(StepError):
            for rank, twin in enumerate(self._theirs):
                if (
                    suspect.sizes[twin] == golden.sizes[value] > 0
                    and (suspect.signal[twin] == golden.signal[value] or _is_filled(suspect, twin))
                    and suspect.real[twin] == golden.real[value]
                    and (suspect.values[twin].dtype == "bool") == (golden.values[value].dtype == "bool")
                    and not self._is_miswired(value, twin)
                ):
                    own, theirs = replay.tensor(value), suspect.numbers(twin)
                    found = likely_layouts(own, theirs)
                    if own.shape == theirs.shape:  # A transposed square weight must not be put right again.
                        found = [(unlike, layout) for unlike, layout in found if layout is SAME_ORDER] or found
                    for unlike, layout in found:
                        if unlike > 0.01 or relative_error(own, layout.arrange(theirs, own.shape)) > 0:
                            options.append((rank + 2 * unlike, Join(value, twin, layout)))
        return options

    def _is_miswired(self, value: int, twin: int) -> bool:
        """Reading another right tensor than the golden does is the reader's fault, not that tensor's."""
        replay = self._replay
        golden, suspect = replay.golden, replay.suspect
        if twin in replay.taken:
            return replay.taken[twin] != value
        if not golden.signal[value] or replay.looseness.get(value) or _is_filled(suspect, twin):
            return suspect.source[twin] in replay.taken and not golden.signal[value]
        anchor = replay.anchors.get(value) or replay.anchors.get(golden.source[value])
        if anchor is None:
            return False
        steps = suspect.cone([twin], replay.taken)
        return not any(anchor.twin in suspect.reads[step] for step in steps)

    def _reproduces(self, joins: Sequence[Join]) -> bool:
        replay = self._replay
        try:
            replaced = {join.value: replay.as_golden(*join) for join in joins}
            mended = replay.tensor_if(self._join.value, replaced, self._steps)
        except StepError:
            return False
        return mended.shape == self._target.shape and relative_error(mended, self._target) <= self._good_enough


def _is_filled(trace: Trace, value: int) -> bool:
    """Made by the likes of `zeros_like`, which may stand where signal should."""
    maker = trace.producer[trace.source[value]]
    return maker != ABSENT and trace.execution.kinds[maker] is Kind.SHAPE and trace.real[value]


def _ancestors(trace: Trace, target: int, steps: list[int]) -> list[int]:
    """The values that `steps` read on the way to `target`, nearest first."""
    inside = set(steps)
    found, frontier = dict.fromkeys([target]), [target]
    while frontier and len(found) <= _NEAREST_VALUES:
        makers = [trace.producer[value] for value in frontier if trace.producer[value] in inside]
        frontier = [
            value for value in dict.fromkeys(v for step in makers for v in trace.reads[step]) if value not in found
        ]
        found.update(dict.fromkeys(frontier))
    # A long segment, such as an unrolled recurrence, most likely went wrong where it begins.
    first = [made for step in steps for made in trace.outputs_of(step) if trace.signal[made]][:_FIRST_VALUES]
    nearest = list(found)[1:]
    return [*nearest[:_FIRST_VALUES], *(value for value in first if value not in found), *nearest[_FIRST_VALUES:]]
