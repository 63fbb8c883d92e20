"""Lines up two lists of sibling calls."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable, Sequence

from layerglass.formats.calls import GRADIENTS, MODULE, OPERATOR, Call, Slot
from layerglass.graph.operators import plain_name
from layerglass.locating.recorded.measure import paired, statistics_error

Pair = tuple[Call, Call]
"""The golden's call, and the suspect's."""

_BAND = 24
_CLOSE = 0.02
_SAME_INPUT = _CLOSE / 8
"""The error at which `_closeness` falls to 0.9."""


def lined_up(golden: Sequence[Call], suspect: Sequence[Call], same_name: Callable[[Call, Call], bool]) -> list[Pair]:
    """The pairs with the highest total likeness, in the order of both lists or else in that of the nodes' names."""
    if not golden or not suspect:
        return []
    orders = filter(None, (golden, _sorted_like(golden, suspect)))
    return max((_best_pairs(order, suspect, same_name) for order in orders), key=lambda found: found[0])[1]


def out_of_order(golden: Sequence[Call], suspect: Sequence[Call], by_name: bool) -> list[Pair]:
    """Independent operators can run in any order. Of those left over, the same one on the same inputs is a pair.

    With `by_name`, so is one of the same name and sizes.
    """

    def form(call: Call) -> tuple[object, ...]:
        sizes = sorted(slot.size for slot in call.inputs)
        return plain_name(call.op), *sizes, "->", *(slot.size for slot in call.outputs[:1])

    def distance(own: Call, theirs: Call) -> float:
        errors = (statistics_error(*pair) for pair in paired(own.inputs, theirs.inputs))
        return max((math.inf if error is None else error for error in errors), default=0.0)

    free: dict[tuple[object, ...], list[Call]] = {}
    for call in golden:
        if call.kind == OPERATOR:
            free.setdefault(form(call), []).append(call)
    pairs = []
    for call in suspect:
        # With no input to go by, only the settings tell two operators apart.
        fitting = free.get(form(call), []) if call.kind == OPERATOR else []
        scored = [(distance(own, call), own) for own in fitting[:_BAND] if call.inputs or own.settings == call.settings]
        error, own = min(scored, key=lambda entry: (entry[0], entry[1].settings != call.settings), default=(1, call))
        if error <= _SAME_INPUT:
            fitting.remove(own)
            pairs.append((own, call))
    if by_name:
        named = {(own.name, key): own for key, calls in free.items() for own in calls}
        done = {call for _, call in pairs}
        pairs += [
            (named[key], call) for call in suspect if call not in done and (key := (call.name, form(call))) in named
        ]
    return pairs


def _sorted_like(golden: Sequence[Call], suspect: Sequence[Call]) -> list[Call] | None:
    """Tools that convert a graph list its nodes in another order, but keep their names. None if nothing would move."""
    known = {(call.op, call.graph_node): position for position, call in enumerate(suspect) if call.graph_node}
    if not known:
        return None
    positions: list[int] = []
    for call in golden:  # One that the suspect lacks stays behind the one before it.
        positions.append(known.get((call.op, call.graph_node or ""), positions[-1] if positions else -1))
    order = sorted(range(len(golden)), key=positions.__getitem__)
    return None if positions == sorted(positions) else [golden[index] for index in order]


def _best_pairs(
    golden: Sequence[Call], suspect: Sequence[Call], same_name: Callable[[Call, Call], bool]
) -> tuple[float, list[Pair]]:
    """With their total. Long lists are searched only near their diagonal."""
    rows, columns = len(golden), len(suspect)
    reach = _BAND + min(abs(rows - columns), 8 * _BAND) + columns // rows
    # Each cell holds its total, and the pairs that give it as a linked list.
    above: list[tuple[float, tuple[object, ...] | None]] = [(0.0, None)] * (columns + 1)
    for row, own in enumerate(golden):
        middle = row * columns // rows
        start, end = max(middle - reach, 0), min(middle + reach + 1, columns)
        diagonal = above[start]
        for column in range(start, end):
            best = max(above[column], above[column + 1], key=lambda cell: cell[0])
            score = _likeness(own, suspect[column], same_name)
            if score and diagonal[0] + score > best[0]:
                best = (diagonal[0] + score, (own, suspect[column], diagonal[1]))
            diagonal, above[column + 1] = above[column + 1], best
    pairs: list[Pair] = []
    total, chain = above[columns]
    while chain:
        pairs.append(chain[:2])  # type: ignore[arg-type]
        chain = chain[2]  # type: ignore[assignment]
    return total, pairs[::-1]


def in_order(positions: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """The longest run of the pairs of positions that rises on both sides."""
    ends: list[int] = []
    chains: list[tuple[object, ...]] = []
    for pair in sorted(positions):
        length = bisect.bisect_left(ends, pair[1])
        ends[length : length + 1] = [pair[1]]
        chains[length : length + 1] = [(pair, chains[length - 1] if length else None)]
    run: list[tuple[int, int]] = []
    chain = chains[-1] if chains else None
    while chain:
        run.append(chain[0])  # type: ignore[arg-type]
        chain = chain[1]  # type: ignore[assignment]
    return run[::-1]


def _likeness(own: Call, theirs: Call, same_name: Callable[[Call, Call], bool]) -> float:
    """0 for calls that cannot be partners."""
    if own.kind != theirs.kind or own.backward != theirs.backward:
        return 0.0
    same_op = plain_name(own.op) == plain_name(theirs.op)
    same_size = bool(own.outputs and theirs.outputs) and _first(own.outputs, theirs.outputs) is not None
    if own.kind == GRADIENTS:
        return 2.0 * same_name(own, theirs) + 1.0 * (same_size and same_op)
    if own.kind != MODULE and own.outputs and theirs.outputs and not same_size:
        return 0.0
    gives = _closeness(own.outputs, theirs.outputs) if same_size else 0.0
    takes = _closeness(own.inputs, theirs.inputs)
    if own.kind != MODULE:
        if same_op:
            return 1.0 + gives + takes / 2 + (own.settings == theirs.settings) / 4
        return 0.5 * (gives > 0.9 and takes > 0.9)  # Another kernel for the same thing.
    named = same_name(own, theirs)
    if not (((named or same_op) and (same_size or not own.outputs)) or (gives > 0.9 and takes > 0.9)):
        return 0.0
    return named + 1.5 * same_op + 2 * gives + takes + 2 * _closeness(own.parameters, theirs.parameters)


def _closeness(golden: Sequence[Slot], suspect: Sequence[Slot]) -> float:
    """From 0 to 1, for the first tensor of each."""
    if not golden or not suspect or (first := _first(golden, suspect)) is None:
        return 0.0
    error = statistics_error(golden[0], first)
    return 0.0 if error is None else 0.1 + 0.9 / (1 + error / _CLOSE)


def _first(golden: Sequence[Slot], suspect: Sequence[Slot]) -> Slot | None:
    """What stands for the golden's first tensor, if its size fits. Named tensors may be listed in another order."""
    first, key = suspect[0], golden[0].key
    if first.key != key:
        first = next((slot for slot in suspect if slot.key == key), first)
    return first if first.size == golden[0].size else None
