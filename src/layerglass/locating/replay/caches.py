"""Finds an entry that the suspect's cache has lost, however that cache is laid out: padded, as a ring or in pages.

Such a cache has no counterpart in the golden, but its rows do. Each is one token's key or value in one head.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR, Array, widened
from layerglass.base.distance import relative_error
from layerglass.graph import ABSENT
from layerglass.locating.anchors import Replay
from layerglass.locating.pieces.stores import only_stores
from layerglass.locating.pieces.trace import JoinedTrace
from layerglass.locating.replay.faults import Fault
from layerglass.locating.replay.resync import Pair
from layerglass.runtimes.dataflow import Dataflow

_NARROWEST_ROW = 4
_MOST_VIEWS = 6
_LATEST_VALUES = 48


def blame_lost_entry(replay: Replay, pair: Pair, fault: Fault, piece: int | None = None) -> None:
    """If the golden's result needs a row that the suspect no longer reads, blames the step that dropped it.

    In a joined trace, only the result of `piece` counts. Raises StepError.
    """
    golden, suspect, trace = replay.golden, replay.suspect, replay.suspect.trace
    own_steps, steps = golden.cone([pair.value], replay.anchors), suspect.cone([pair.counterpart], replay.taken)
    part: Callable[[Array], Array] = np.asarray
    if isinstance(trace, JoinedTrace) and piece is not None:
        steps, cutting = [step for step in steps if trace.piece_of.get(step) == piece], trace.cuttings[pair.counterpart]

        def part(result: Array) -> Array:
            return cutting.split(pair.layout.restore(result, cutting.shape))[piece]

    moved = [made for step in steps[-_LATEST_VALUES:] if _moves(suspect, step) for made in suspect.outputs_of(step)]
    for value in _cached(replay, own_steps):
        own = replay.tensor(value)
        rows = _rows(own)
        alike = (one for one in reversed(moved) if _width(suspect, one) == own.shape[-1])
        read = next((one for one in alike if not set(rows).isdisjoint(_rows(suspect.numbers(one)))), None)
        if read is None or not (lost := set(rows) - set(_rows(suspect.numbers(read)))):
            continue
        # Rows outside a window, and those of later tokens, change nothing.
        signs = np.array([-1 if row in lost else 1 for row in rows], own.dtype).reshape(*own.shape[:-1], 1)
        changed = replay.tensor_if(pair.value, {value: own * signs}, own_steps)
        if relative_error(part(replay.tensor(pair.value)), part(changed)) > FLOAT32_FLOOR:
            _blame_loss(replay, read, lost, fault)
            return


def _moves(flow: Dataflow, step: int) -> bool:
    return not flow.works[step] or only_stores(flow, step)


def _width(flow: Dataflow, value: int) -> int:
    return flow.shapes[value][-1] if flow.real[value] and flow.signal[value] and flow.shapes[value][1:] else 0


def _cached(replay: Replay, steps: list[int]) -> Iterator[int]:
    """What the golden's steps read that is only moved from anchors, and the views that it comes through."""
    golden = replay.golden
    reads = [read for step in steps if golden.works[step] for read in golden.reads[step]]
    for read in dict.fromkeys(reads):
        value, widths = read, set()
        for _ in range(0 if replay.unmatched_depth.get(read) else _MOST_VIEWS):
            if _width(golden, value) >= _NARROWEST_ROW and _width(golden, value) not in widths:
                widths.add(_width(golden, value))
                yield value
            maker = golden.producer[value]
            if value in replay.anchors or maker == ABSENT or len(golden.reads[maker]) != 1:
                break
            (value,) = golden.reads[maker]


def _rows(tensor: Array) -> list[bytes]:
    """Each is sorted, since the suspect may have a head's channels in another order."""
    return [row.tobytes() for row in np.sort(widened(tensor).reshape(-1, tensor.shape[-1]).astype(np.float32))]


def _blame_loss(replay: Replay, read: int, lost: set[bytes], fault: Fault) -> None:
    """The last step on the way to the read that takes a lost row in. It does not pass that row on."""
    suspect, trace = replay.suspect, replay.suspect.trace
    steps = suspect.cone([read], replay.taken)
    if fault.step in steps and not _moves(suspect, fault.step):  # It computes on the cache, which says more.
        return
    for step in reversed(steps):
        if isinstance(trace, JoinedTrace) and (step in trace.added or step in trace.members):
            continue
        taken_in = (one for one in suspect.reads[step] if _width(suspect, one) == _width(suspect, read))
        if any(not lost.isdisjoint(_rows(suspect.numbers(one))) for one in taken_in):
            if not _moves(suspect, step):  # A step that computes changes its rows, and does not drop them.
                return
            node = suspect.steps[step]
            fault.step, fault.region, fault.scope, fault.shown = step, [step], node.scope, "cache-entry-lost"
            fault.explanation = f"{node.op} drops an entry of the cache that the golden still reads."
            return
