"""Compares the outputs at the end of the replay. A fault just before them has no later anchors to show it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.distance import is_mostly_finite, relative_error, sketch
from layerglass.base.layouts import SAME_ORDER
from layerglass.graph import ABSENT
from layerglass.locating.anchors import Replay
from layerglass.locating.outputs import OutputPair, Outputs, pair_outputs
from layerglass.locating.replay.dilution import find_diluted
from layerglass.locating.replay.faults import Fault
from layerglass.locating.replay.log import ReplayLog
from layerglass.locating.replay.resync import Pair
from layerglass.locating.replay.search import WEAKEST_ANCHOR, Match
from layerglass.runtimes.trace import GRADIENT, StepError

_SHORT_SEGMENT = 8


def check_outputs(log: ReplayLog, known: Mapping[str, str], fix: Callable[[int], bool]) -> list[int]:
    """`fix` looks for a fault before a golden value and replays past it. Returns the golden outputs that agree."""
    replay = log.replay
    log.pairs = _paired(replay, known)
    fixed = False
    misplaced = _misplaced(log)
    for pair in (pair for pair in log.pairs if pair.suspect not in misplaced):
        while (value := replay.golden.trace.graph.outputs.get(pair.golden)) is not None:
            if _never_reached(replay, pair) or not replay.unmatched_depth.get(value):
                break
            if _agrees(log, pair, value) or not fix(value):
                break
            fixed = True
    if fixed:
        log.pairs = _paired(replay, known)
        misplaced = _misplaced(log)
    own, theirs = replay.golden.trace.graph.outputs, replay.suspect.trace.graph.outputs
    agreeing, cut_off = [], []
    for pair in sorted(log.pairs, key=lambda pair: theirs[pair.suspect]):
        try:
            if _never_reached(replay, pair) and replay.tensor(own[pair.golden]).any():
                cut_off.append(pair.suspect.removeprefix(GRADIENT))
            elif _compare_output(
                log, pair, value := own[misplaced.get(pair.suspect, pair.golden)], theirs[pair.suspect]
            ):
                agreeing.append(value)
        except StepError:
            log.unverified.append(pair.suspect)
    if cut_off:
        _blame_cut(log, cut_off)
    if misplaced:
        _blame_places(log, misplaced)
    return agreeing


def _misplaced(log: ReplayLog) -> dict[str, str]:
    """The suspect's outputs that are right but stand in another's place, each with the golden's name for it."""
    replay, suspect = log.replay, log.replay.suspect
    own, theirs = replay.golden.trace.graph.outputs, suspect.trace.graph.outputs
    pairs = [pair for pair in log.pairs if pair.layout is SAME_ORDER and not pair.golden.startswith(GRADIENT)]
    pairs = [pair for pair in pairs if suspect.real[theirs[pair.suspect]] and suspect.sizes[theirs[pair.suspect]]]
    found: dict[str, str] = {}
    if len(pairs) < 2:
        return found
    with contextlib.suppress(StepError):
        samples = {pair.golden: sketch(replay.tensor(own[pair.golden])).sample for pair in pairs}
        for pair in pairs:
            counterpart = theirs[pair.suspect]
            sample = suspect.sketch(counterpart).sample
            errors = {name: relative_error(x, sample) for name, x in samples.items() if x.shape == sample.shape}
            name = min(errors, key=errors.__getitem__, default=pair.golden)
            is_other = name != pair.golden and np.ptp(sample) and _fits(log, own[name], counterpart)
            if is_other and not _fits(log, own[pair.golden], counterpart):
                found[pair.suspect] = name
    return found


def _fits(log: ReplayLog, value: int, counterpart: int) -> bool:
    own, theirs = log.replay.tensor(value), log.replay.suspect.numbers(counterpart)
    close = own.shape == theirs.shape and relative_error(own, theirs) < WEAKEST_ANCHOR / 2
    return close and log.judge.weigh(log.replay, value, counterpart, SAME_ORDER).passed


def _blame_places(log: ReplayLog, misplaced: Mapping[str, str]) -> None:
    """No step computes anything wrong, so the blame goes to the model as a whole, at the first of these outputs."""
    replay, suspect = log.replay, log.replay.suspect
    pair = next(pair for pair in log.pairs if pair.suspect in misplaced)
    counterpart = suspect.trace.graph.outputs[pair.suspect]
    error = relative_error(replay.tensor(replay.golden.trace.graph.outputs[pair.golden]), suspect.numbers(counterpart))
    more = f", and {len(misplaced) - 1} more changed places" if len(misplaced) > 1 else ""
    explanation = (
        f"Right values are returned in the wrong place: the output {pair.suspect} "
        f"holds the golden's {misplaced[pair.suspect]}{more}."
    )
    step = max(suspect.producer[counterpart], 0)
    log.add(ABSENT, [Fault(step, (), [step], error, 0.0, explanation)])


def _never_reached(replay: Replay, pair: OutputPair) -> bool:
    counterpart = replay.suspect.trace.graph.outputs[pair.suspect]
    return pair.suspect.startswith(GRADIENT) and replay.suspect.values[counterpart].constant


def _blame_cut(log: ReplayLog, names: list[str]) -> None:
    """The backward steps that the suspect lacks all go back to one cut, after the last of these tensors is used."""
    suspect = log.replay.suspect
    forward = suspect.trace.backward_from or 0
    wanted = set(names)
    uses = [
        (step, suspect.values[suspect.source[read]].name)
        for step in range(forward)
        for read in suspect.reads[step]
        if suspect.values[suspect.source[read]].name in wanted
    ]
    step, name = max(uses, default=(0, names[0]))
    more = f" and {len(names) - 1} more" if names[1:] else ""
    explanation = f"No gradient reaches {name}{more}, unlike in the golden: something after this step detaches it."
    log.drop(lambda fault: fault.omits and fault.step >= forward)
    log.add(ABSENT, [Fault(step, suspect.steps[step].scope, [step], 1.0, 0.0, explanation)])


def _agrees(log: ReplayLog, pair: OutputPair, value: int) -> bool:
    replay = log.replay
    counterpart = replay.suspect.trace.graph.outputs[pair.suspect]
    try:
        if pair.layout is None or replay.tensor(value).size != replay.suspect.sizes[counterpart]:
            return False
        judgement = log.judge.weigh(replay, value, counterpart, pair.layout)
        # A long segment can pass on the strength of its own noise, so a pair is looked for first.
        is_doubtful = judgement.error >= WEAKEST_ANCHOR / 10 and replay.unmatched_depth[value] > _SHORT_SEGMENT
        if not judgement.passed or is_doubtful:
            return False
        return not find_diluted(replay, log.judge, value, Match(counterpart, pair.layout, judgement))
    except StepError:
        return False


def _compare_output(log: ReplayLog, pair: OutputPair, value: int, counterpart: int) -> bool:
    replay, suspect = log.replay, log.replay.suspect
    own = replay.tensor(value)
    if pair.layout is None or own.size != suspect.sizes[counterpart]:
        region = [step for step in suspect.cone([counterpart], replay.taken) if suspect.works[step]]
        region = region or [max(suspect.producer[counterpart], 0)]
        shapes = f"{list(suspect.shapes[counterpart])} where the golden's is {list(own.shape)}"
        explanation = f"The output {pair.suspect} has the shape {shapes}; the models agree up to this operator."
        log.add(value, [Fault(region[0], suspect.steps[region[0]].scope, region, math.nan, 0.0, explanation)])
        return False
    if own.size and replay.golden.real[value] and not is_mostly_finite(own):
        log.unverified.append(pair.suspect)
    anchor = replay.anchors.get(value)
    if (
        anchor
        and anchor.counterpart == counterpart
        and (anchor.layout is SAME_ORDER or own.shape != suspect.shapes[counterpart])
    ):
        return False
    judgement = log.examine(Pair(value, counterpart, pair.layout))
    log.closing.append(judgement.anchor(counterpart, pair.layout, not own.size or is_mostly_finite(own)))
    return judgement.passed


def _paired(replay: Replay, known: Mapping[str, str]) -> list[OutputPair]:
    golden = replay.golden.trace

    def replayed(name: str) -> Array:
        try:
            return replay.tensor(golden.graph.outputs[name])
        except StepError:
            return golden.store.get(golden.graph.outputs[name])

    own = Outputs(Outputs.of_run(golden).shapes, replayed)
    return pair_outputs(own, Outputs.of_run(replay.suspect.trace), known)
