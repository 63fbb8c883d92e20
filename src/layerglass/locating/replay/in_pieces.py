"""Narrows a fault in a model that computes in pieces: to one piece, a lost entry of a cache, or a missing sum."""

from __future__ import annotations

import contextlib

from layerglass.base.arrays import FLOAT32_FLOOR
from layerglass.base.distance import relative_error
from layerglass.base.pieces import Way, best_joining
from layerglass.base.printing import first_few
from layerglass.locating.anchors import Replay
from layerglass.locating.pieces.trace import JoinedTrace
from layerglass.locating.replay.caches import blame_lost_entry
from layerglass.locating.replay.faults import Fault
from layerglass.locating.replay.narrowing import Origin
from layerglass.locating.replay.resync import Pair
from layerglass.runtimes.trace import StepError

_STANDS_OUT = 10


def narrow_to_pieces(replay: Replay, origin: Origin, noticed: Pair, fault: Fault) -> None:
    trace = replay.suspect.trace
    is_open = not (origin.weight or fault.breaks or fault.omits)
    with contextlib.suppress(StepError):
        _name_golden_piece(replay, origin, fault)
        if isinstance(trace, JoinedTrace):
            fault.region = [step for step in fault.region if step not in trace.added] or fault.region
            if is_open and _blame_missing_sum(replay, trace, origin, fault):
                return
            if (pair := origin.weight or origin.pair).counterpart in trace.cuttings:
                piece = _name_pieces(replay, trace, pair, fault)
                if is_open and trace.unit == "call":
                    blame_lost_entry(replay, pair, fault, piece)
                if len(members := trace.members.get(fault.step, ())) == len(trace.cuttings[pair.counterpart].shapes):
                    fault.piece = members[piece]
                    fault.scope = fault.piece.scope if fault.scope == members[0].scope else fault.scope
            elif trace.unit == "rank" and fault.step in trace.piece_of:
                fault.extent = f"It shows on rank {trace.name_of(trace.piece_of[fault.step])}."
        elif fault.step in trace.ranks:
            fault.extent = f"It shows on rank {trace.ranks[fault.step]}."
        if is_open and trace.calls[1:] and not isinstance(trace, JoinedTrace):
            blame_lost_entry(replay, noticed, fault)


def _name_pieces(replay: Replay, trace: JoinedTrace, pair: Pair, fault: Fault) -> int:
    """Returns the first that differs."""
    differing, count = _differing(replay, trace, pair), len(trace.cuttings[pair.counterpart].shapes)
    if len(differing) < count:
        fault.extent = f"Of its {count} {trace.unit}s, only {_which(trace, differing)}."
    return differing[0]


def _name_golden_piece(replay: Replay, origin: Origin, fault: Fault) -> None:
    trace, pair = replay.golden.trace, origin.weight or origin.pair
    if isinstance(trace, JoinedTrace) and (cutting := trace.cuttings.get(pair.value)):
        errors = list(map(relative_error, *map(cutting.split, (replay.tensor(pair.value), replay.as_golden(*pair)))))
        for members in trace.members.values():
            if members[0].name == fault.golden_node and len(members) == len(errors):
                fault.golden_piece = members[errors.index(max(errors))]


def _which(trace: JoinedTrace, pieces: list[int]) -> str:
    names = [trace.name_of(piece) for piece in pieces]
    if not names[1:]:
        return f"{trace.unit} {names[0]} differs"
    is_range = pieces[-1] - pieces[0] == len(pieces) - 1 > 1
    return f"{trace.unit}s {f'{names[0]} to {names[-1]}' if is_range else first_few(names, 4)} differ"


def _differing(replay: Replay, trace: JoinedTrace, pair: Pair) -> list[int]:
    """The pieces whose error stands out from rounding, and is not far below the worst."""
    cutting = trace.cuttings[pair.counterpart]
    own = cutting.split(pair.layout.restore(replay.tensor(pair.value), cutting.shape))
    errors = list(map(relative_error, own, cutting.split(replay.suspect.numbers(pair.counterpart))))
    limit = max(min(errors), FLOAT32_FLOOR / _STANDS_OUT) * _STANDS_OUT
    is_quiet = min(errors) <= max(FLOAT32_FLOOR, replay.suspect.roundoff * _STANDS_OUT)
    return [piece for piece, error in enumerate(errors) if error > limit and is_quiet] or list(range(len(errors)))


def _blame_missing_sum(replay: Replay, trace: JoinedTrace, origin: Origin, fault: Fault) -> bool:
    """The golden's value is the sum of a joined step's results, and the suspect goes on with one of them."""
    suspect, pair = replay.suspect, origin.pair
    whole = suspect.source[pair.counterpart]
    if whole not in trace.cuttings or suspect.sizes[whole] == suspect.sizes[pair.counterpart]:
        return False
    terms = trace.cuttings[whole].split(suspect.numbers(whole))
    if terms[0].size != suspect.sizes[pair.counterpart]:
        return False
    own = pair.layout.restore(replay.tensor(pair.value), terms[0].shape)
    found = best_joining(own, terms)
    if found is None or found.joining.way is not Way.SUM or found.error > origin.judgement.error / _STANDS_OUT:
        return False
    fault.step = suspect.producer[whole]
    fault.region, fault.scope = [fault.step], suspect.steps[fault.step].scope
    fault.shown = "missing-sum"
    fault.explanation = (
        f"The golden's result is the sum of what the {len(terms)} {trace.unit}s' {suspect.steps[fault.step].op} give, "
        "but they are not added up: an all-reduce is missing."
    )
    return True
