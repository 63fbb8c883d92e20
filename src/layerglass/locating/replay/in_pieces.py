"""Narrows a fault in a model that computes in pieces: to one piece, a lost entry of a cache, or a missing sum."""

from __future__ import annotations

import contextlib

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR, Array, widened
from layerglass.base.distance import relative_error
from layerglass.base.pieces import Way, best_joining
from layerglass.base.printing import first_few
from layerglass.locating.anchors import Replay
from layerglass.locating.pieces.trace import JoinedTrace
from layerglass.locating.replay.faults import Fault
from layerglass.locating.replay.narrowing import Origin
from layerglass.locating.replay.resync import Pair
from layerglass.runtimes.trace import StepError

_STANDS_OUT = 10


def narrow_to_pieces(replay: Replay, origin: Origin, fault: Fault) -> None:
    trace = replay.suspect.trace
    if not isinstance(trace, JoinedTrace):
        if fault.step in trace.ranks:
            fault.extent = f"It shows on rank {trace.ranks[fault.step]}."
        return
    fault.region = [step for step in fault.region if step not in trace.added] or fault.region
    with contextlib.suppress(StepError):
        if not origin.weight and _blame_missing_sum(replay, trace, origin, fault):
            return
        pair = origin.weight or origin.pair
        if pair.counterpart in trace.cuttings and (differing := _differing(replay, trace, pair)):
            count = len(trace.cuttings[pair.counterpart].shapes)
            if len(differing) < count:
                fault.extent = f"Of its {count} {trace.unit}s, only {_which(trace, differing)}."
            if not origin.weight and not fault.breaks:
                _blame_lost_entry(replay, trace, pair, differing[0], fault)
            if len(members := trace.members.get(fault.step, ())) == count:
                fault.piece = members[differing[0]]
                fault.scope = fault.piece.scope if fault.scope == members[0].scope else fault.scope
        elif trace.unit == "rank" and fault.step in trace.piece_of:
            fault.extent = f"It shows on rank {trace.name_of(trace.piece_of[fault.step])}."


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


def _blame_lost_entry(replay: Replay, trace: JoinedTrace, pair: Pair, piece: int, fault: Fault) -> None:
    """If the golden's result for this piece needs a row that the cache held and no longer gives, blame that loss."""
    golden, suspect = replay.golden, replay.suspect
    own_steps = golden.cone([pair.value], replay.anchors)
    steps = suspect.cone([pair.counterpart], replay.taken)
    made = [value for step in steps if trace.piece_of.get(step) == piece for value in suspect.outputs_of(step)]
    roots = {read for step in own_steps for read in golden.reads[step] if read in replay.anchors}
    for root in sorted(roots):
        anchor = replay.anchors[root]
        held = [value for value in made if value in trace.carried and suspect.source[value] == anchor.counterpart]
        held = [value for value in held if suspect.shapes[value][-1:] == suspect.shapes[trace.carried[value]][-1:]]
        if not held:
            continue
        whole, read = trace.carried[held[-1]], held[-1]
        cutting = trace.cuttings[whole]
        written = set().union(*(_rows(one) for one in cutting.split(suspect.numbers(whole))[: piece + 1]))
        lost = written - _rows(suspect.numbers(read))
        if lost and _needs(replay, trace, pair, piece, root, own_steps, lost, cutting.shape[-1]):
            _blame_loss(replay, trace, read, lost, fault)
            return


def _rows(tensor: Array) -> set[bytes]:
    return {row.tobytes() for row in widened(tensor).reshape(-1, tensor.shape[-1])}


def _needs(
    replay: Replay,
    trace: JoinedTrace,
    pair: Pair,
    piece: int,
    root: int,
    steps: list[int],
    lost: set[bytes],
    width: int,
) -> bool:
    """Changing those rows in the golden changes its result for this piece. Rows outside a window do not."""
    anchor = replay.anchors[root]
    theirs = np.array(widened(replay.suspect.numbers(anchor.counterpart)), order="C")
    if theirs.size % width:
        return False
    for row in theirs.reshape(-1, width):
        if row.tobytes() in lost:
            row *= -1
    own = replay.tensor(root)
    changed = np.asarray(anchor.layout.arrange(theirs, own.shape), own.dtype)
    cutting = trace.cuttings[pair.counterpart]
    before, after = (
        cutting.split(pair.layout.restore(result, cutting.shape))[piece]
        for result in (replay.tensor(pair.value), replay.tensor_if(pair.value, {root: changed}, steps))
    )
    return relative_error(before, after) > FLOAT32_FLOOR


def _blame_loss(replay: Replay, trace: JoinedTrace, read: int, lost: set[bytes], fault: Fault) -> None:
    """The last step on the way to the read that takes a lost row in and does not pass it on."""
    suspect, width = replay.suspect, replay.suspect.shapes[read][-1]
    for step in reversed(suspect.cone([read], replay.taken)):
        taken_in = (one for one in suspect.reads[step] if suspect.signal[one] and suspect.shapes[one][-1:] == (width,))
        if step in trace.piece_of and any(not lost.isdisjoint(_rows(suspect.numbers(one))) for one in taken_in):
            node = suspect.steps[step]
            fault.step, fault.region, fault.scope = step, [step], node.scope
            fault.shown = "cache-entry-lost"
            fault.explanation = (
                f"In {trace.unit} {trace.name_of(trace.piece_of[step])}, {node.op} drops an entry of the cache "
                "that the golden still reads."
            )
            return
