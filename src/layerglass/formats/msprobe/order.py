"""Restores the order in which a dump's calls ran, after a tool such as `jq -S` has sorted its keys.

The order is rebuilt from what sorting leaves intact: the counters in the names, the numbered lists of stack.json, and
the statistics, which show whose result a call reads.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from layerglass.formats.calls import OPERATOR, Call, Slot, fingerprint

Sites = Mapping[str, tuple[int, int]]
"""For a call's name: how many calls had its stack before it, and the stack's number. Both rise with time."""


def is_shuffled(calls: Sequence[Call]) -> bool:
    """Whether the names are sorted, or else in an order in which the calls cannot have run."""
    names = [call.name for call in calls]
    if len(names) > 1 and any(
        all(key(name) < key(after) for name, after in itertools.pairwise(names)) for key in (str, str.lower)
    ):
        return True
    position = {name: index for index, name in enumerate(names)}
    early = (call for call in calls if call.forward and position.get(call.forward.name, -1) > position[call.name])
    if any(early):
        return True
    # Threads can swap a few neighbours, so one counter that falls proves nothing.
    latest: dict[str, int] = {}
    falls = steps = 0
    for call in calls:
        if call.kind == OPERATOR and not call.backward:
            count = _count(call)
            steps += call.op in latest
            falls += count < latest.get(call.op, 0)
            latest[call.op] = count
    return 4 * falls > steps


def restore_order(root: Call, sites: Sites, listed: Mapping[str, int]) -> None:
    """`listed` gives the positions in construct.json, if that file is still in order."""
    parents = [root, *(call for call in root.walk() if call.children)]
    totals = Counter(map(_series, (call for call in root.walk() if not call.backward)))
    unknown = []
    for parent in parents:
        if all(call.name in listed for call in parent.children):
            parent.children.sort(key=lambda call: listed[call.name])
        else:
            forward = [call for call in parent.children if not call.backward]
            backward = [call for call in parent.children if call.backward]
            parent.children = [*_forward_order(parent, forward, sites, totals), *backward]
            unknown.append(parent)
    times = _times(root, sites)
    for parent in unknown:
        parent.children = _with_backward(parent, times)


def _forward_order(parent: Call, calls: list[Call], sites: Sites, totals: Counter[Hashable]) -> list[Call]:
    known = _fingerprints(parent.inputs).union(*map(_made, calls))

    def priority(call: Call) -> tuple[Any, ...]:
        # What reads no recorded result may follow an operator that was not recorded, so it waits as long as it can.
        # What only hands a tensor on goes before that tensor's other readers.
        waits = known.isdisjoint(_read(call))
        share = (_count(call) + 0.5) / totals[_series(call)] if call.kind == OPERATOR else _count(call)
        if not _count(call) and any("int" in slot.dtype for slot in call.inputs[:1]):  # It looks up the tokens.
            share = 0
        site = sites.get(call.name, (math.inf if call.collective else share, 0))
        return waits, waits or bool(_made(call)), site, _numbers_padded(call.name)

    placed = sorted((call for call in calls if call.name in sites), key=lambda call: sites[call.name])
    chains = [
        *_grouped(sorted(calls, key=_count), _series),
        *_grouped(placed, lambda call: sites[call.name][1]),
        [call for call in placed if sites[call.name][0] == 0],
    ]
    return _scheduled(parent, calls, priority, chains)


def _times(root: Call, sites: Sites) -> dict[Call, tuple[int, int]]:
    """The micro step and the position of each forward call. A micro step starts with the call that starts the first."""

    def signature(call: Call) -> tuple[Any, ...]:
        site = sites[call.name][1] if call.name in sites else [slot.shape for slot in call.inputs]
        return call.op, call.module, site

    forward = [call for call in root.children if not call.backward]
    made = set[Hashable]().union(*map(_made, forward))
    times: dict[Call, tuple[int, int]] = {}
    micro_step = 0
    for call in forward:
        micro_step += signature(call) == signature(forward[0]) and made.isdisjoint(_read(call))
        for inner in (*call.walk(), call):
            times[inner] = micro_step, len(times)
    return times


def _with_backward(parent: Call, times: Mapping[Call, tuple[int, int]]) -> list[Call]:
    """Autograd takes a micro step's calls in reverse. What follows the last, such as an update, stays last."""
    calls = parent.children
    forward = [call for call in calls if not call.backward]
    if len(forward) == len(calls):
        return calls
    turns: dict[int, int] = {}
    for micro_step, at in (times[call.forward] for call in calls if call.forward and call.forward in times):
        turns[micro_step] = max(at, turns.get(micro_step, at))
    last = max(turns, default=len(times))

    def priority(call: Call) -> tuple[int, int, int]:
        if not call.backward:
            micro_step, at = times.get(call, (0, 0))
            return micro_step, 2 * (at > turns.get(micro_step, at)), at
        micro_step, at = times.get(call.forward or call, (last, _count(call)))
        return micro_step, 1, -at

    return _scheduled(parent, calls, priority, [forward])


def _scheduled(
    parent: Call, calls: Sequence[Call], priority: Callable[[Call], Any], chains: Iterable[Sequence[Call]]
) -> list[Call]:
    """By priority, but each call after the one before it in a chain, and after one maker of each tensor it reads."""
    ranked = sorted(calls, key=priority)
    made = {call: _made(call) for call in calls}
    given = _fingerprints(parent.inputs)
    # A gradient can equal an activation by chance, as a tensor of ones does.
    makers = {(call.backward, tensor) for call in calls for tensor in made[call] - given}
    needs: dict[Call, set[Hashable]] = {
        call: {(call.backward, tensor) for tensor in _read(call)} & makers  # type: ignore[misc]
        for call in calls
    }
    for before, after in itertools.chain.from_iterable(map(itertools.pairwise, chains)):
        needs[after].add(before)
    waiting: dict[Hashable, list[int]] = {}
    for rank, call in enumerate(ranked):
        for need in needs[call]:
            waiting.setdefault(need, []).append(rank)
    ready = [rank for rank, call in enumerate(ranked) if not needs[call]]
    order: dict[Call, None] = {}
    left = (call for call in ranked if call not in order)  # Equal statistics can make a circle.
    while len(order) < len(ranked):
        call = ranked[heapq.heappop(ready)] if ready else next(left)
        order[call] = None
        for met in (call, *((call.backward, tensor) for tensor in made[call])):
            for rank in waiting.pop(met, ()):
                needs[ranked[rank]].remove(met)
                if not needs[ranked[rank]] and ranked[rank] not in order:
                    heapq.heappush(ready, rank)
    return list(order)


def _fingerprints(slots: Iterable[Slot]) -> set[Hashable]:
    return set(filter(None, map(fingerprint, slots)))


def _read(call: Call) -> set[Hashable]:
    if call.inputs or call.outputs:
        return _fingerprints(call.inputs)
    return set[Hashable]().union(*map(_read, call.children)) - _made(call)


def _made(call: Call) -> set[Hashable]:
    """A module that has no record of its own makes what its calls make."""
    if call.inputs or call.outputs:
        return _fingerprints(call.outputs) - _fingerprints(call.inputs)
    return set[Hashable]().union(*map(_made, call.children))


def _series(call: Call) -> Hashable:
    """The calls that share a counter."""
    return call.op if call.kind == OPERATOR else (call.op, call.module)


def _count(call: Call) -> int:
    """The counter in the call's name."""
    parts = call.name.split(".")
    digits = parts[-2] if call.kind == OPERATOR and len(parts) > 1 else parts[-1]
    return int(digits) if digits.isdecimal() else 0


def _numbers_padded(name: str) -> list[str]:
    return [part.zfill(12) if part.isdecimal() else part for part in name.split(".")]


def _grouped(calls: Iterable[Call], key: Callable[[Call], Hashable]) -> Iterable[list[Call]]:
    groups: dict[Hashable, list[Call]] = {}
    for call in calls:
        groups.setdefault(key(call), []).append(call)
    return groups.values()
