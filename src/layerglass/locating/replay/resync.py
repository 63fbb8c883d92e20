"""When tensors stop matching: tries suspect tensors in the golden, to find one after which they match again."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from layerglass.base.arrays import widened
from layerglass.base.distance import is_mostly_finite, norm
from layerglass.base.layouts import SAME_ORDER, Layout, likely_layouts, moved_channels
from layerglass.locating.anchors import Anchor, Replay
from layerglass.locating.replay.search import Search, downstream
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import StepError

_MOST_TRIALS = 120
_LATE_TRIALS = 30
_RIVALS = 10
_TRIAL_STEPS = 14
_STEPS_TO_RESUME = 9
_MOST_COUNTERPARTS = 60
_MOST_UNMATCHED_VALUES = 80
_COSTLY_SIZE = 1 << 20
_MISSES_BEFORE_COSTLY = 2


class Pair(NamedTuple):
    value: int
    counterpart: int
    layout: Layout


def find_pair(replay: Replay, search: Search, stuck: int, inside: bool = False) -> Pair | None:
    """The pair after which most tensors match again, among the unmatched ancestors of `stuck`.

    With `inside`, only matches among those ancestors count.
    """
    golden = replay.golden
    steps = golden.cone([stuck], replay.anchors)
    unmatched = [value for step in steps for value in golden.outputs_of(step) if replay.unmatched_depth.get(value)]
    unmatched = sorted(unmatched, key=replay.unmatched_depth.__getitem__)[:_MOST_UNMATCHED_VALUES]
    roots = {
        replay.anchors[value].counterpart for step in steps for value in golden.reads[step] if value in replay.anchors
    }
    # Not from every root: a mask feeds all the layers, and its readers would fill the window.
    starts = {start for value in unmatched for start in search.starts(replay, value)}
    window = [(0, counterpart) for counterpart in roots | starts] + list(
        downstream(replay, starts, 16 + replay.unmatched_depth[stuck])
    )
    pairs = _with_late_values(golden, ranked_pairs(replay, unmatched, window))
    end = golden.producer[stuck] if inside else len(golden.steps)
    # Most pairs are wrong, and each would compute the attention scores of a long input. So those wait at first.
    best, most, is_complete = _best_of(replay, search, pairs, end, thrifty=True)
    return best if is_complete or most > 1 else _best_of(replay, search, pairs, end, thrifty=False)[0]


def _best_of(
    replay: Replay, search: Search, pairs: list[Pair], end: int, thrifty: bool
) -> tuple[Pair | None, int, bool]:
    """The best pair, the anchors that it wins, and whether every trial ran to its end."""
    is_complete = True
    # A wrong pair can win an anchor or two, say behind a norm that cancels its error. The right one wins most.
    best: Pair | None = None
    most, last = 0, _MOST_TRIALS + _LATE_TRIALS
    for index, pair in enumerate(pairs):
        if index >= last:
            break
        if (score := _anchors_after(replay, search, pair, end, thrifty)) is None:
            is_complete = False
            continue
        found, tried = score
        # Near the outputs few anchors are left to win, so a pair that wins them all needs no clear lead.
        lead = 0 if best is None or found == tried else 1
        if found > most + lead:
            best, most = pair, found
            # One anchor can be chance: a tanh follows many values. The right pair may then be far down the list.
            last = min(last, index + _RIVALS) if found > 1 else last
            if found >= tried - 1 and (found > 2 or found == tried):
                break
    return best, most, is_complete


def _with_late_values(golden: Dataflow, pairs: list[Pair]) -> list[Pair]:
    """The likeliest pairs, and then the best for each value that those leave out.

    With a fault on each of two paths, as with queries and keys, only a pair after the paths meet wins anchors.
    """
    tried = {golden.whole(pair.value) for pair in pairs[:_MOST_TRIALS]}
    late: dict[int, Pair] = {}
    for pair in pairs[_MOST_TRIALS:]:
        if golden.whole(pair.value) not in tried:
            late.setdefault(golden.whole(pair.value), pair)
    return [*pairs[:_MOST_TRIALS], *late.values()]


def ranked_pairs(replay: Replay, unmatched: list[int], window: list[tuple[int, int]]) -> list[Pair]:
    """Likely counterparts first: near the anchors, made from the same anchors, and alike in value."""
    golden, suspect = replay.golden, replay.suspect
    by_size: dict[int, list[tuple[int, int]]] = {}
    for level, counterpart in window:
        if suspect.real[counterpart] and suspect.signal[counterpart]:
            by_size.setdefault(suspect.sizes[counterpart], []).append((level, counterpart))
    boundary = _boundary(replay, unmatched)
    own_roots = _roots(golden, unmatched, {value: anchor.counterpart for value, anchor in boundary.items()})
    counterparts = [counterpart for entries in by_size.values() for _, counterpart in entries]
    their_roots = _roots(suspect, counterparts, replay.taken, own_names=True)
    # Other orders within heads cost time on each of many pairs, so they wait until an anchor has shown one.
    heads = any(anchor.layout.within_heads for anchor in boundary.values())
    ranked = []
    for value in unmatched:
        if not golden.real[value] or not golden.sizes[value]:
            continue
        depth = replay.unmatched_depth[value]
        with contextlib.suppress(StepError):
            own = replay.tensor(value)
            if own.shape != golden.shapes[value]:
                continue
            own_norm = norm(widened(own))
            alike = [entry for entry in by_size.get(own.size, ()) if replay.in_same_call(value, entry[1])]
            for level, counterpart in alike[:_MOST_COUNTERPARTS]:
                strangers = min(len(own_roots[value] ^ their_roots[counterpart]), 2)
                sizes = own_norm, suspect.sketch(counterpart).norm
                scale = min(abs(math.log10(sizes[0] / sizes[1])), 3) if 0 < sizes[0] * sizes[1] < math.inf else 0
                base = depth + level + 4 * strangers + scale + (own.shape != suspect.shapes[counterpart]) / 2
                options = likely_layouts(own, suspect.numbers(counterpart), heads)
                if own.shape == suspect.shapes[counterpart]:
                    options += [(options[-1][0], layout) for layout in moved_channels(own.shape)]
                for unlike, layout in options:
                    swaps = layout is not SAME_ORDER and own.shape == suspect.shapes[counterpart]
                    # Rounded, so that a value ties with its views on any processor, and comes before them.
                    ranked.append((round(base + 4 * (unlike + swaps), 4), value, counterpart, layout))
    # Values that were only moved repeat the pairs of their sources.
    distinct: dict[tuple[int, int, Layout | None], Pair] = {}
    for _, value, counterpart, layout in sorted(ranked):
        swaps = layout is not SAME_ORDER and golden.shapes[value] == suspect.shapes[counterpart]
        sources = golden.source[value], suspect.source[counterpart]
        is_part = golden.whole(value) != sources[0] and golden.real[sources[0]] and suspect.real[sources[1]]
        if (
            is_part
            and replay.unmatched_depth.get(sources[0])
            and golden.shapes[sources[0]] == suspect.shapes[sources[1]]
        ):
            # The whole of a fused projection before its parts.
            distinct.setdefault((*sources, None), Pair(*sources, SAME_ORDER))
        key = golden.whole(value), suspect.whole(counterpart), layout if swaps else None
        distinct.setdefault(key, Pair(value, counterpart, layout))
    return list(distinct.values())


def _boundary(replay: Replay, unmatched: list[int]) -> dict[int, Anchor]:
    golden = replay.golden
    reads = {read for step in golden.cone(unmatched, replay.anchors) for read in golden.reads[step]}
    return {read: replay.anchors[read] for read in reads if read in replay.anchors}


def _roots(
    flow: Dataflow, values: list[int], anchored: Mapping[int, int], own_names: bool = False
) -> dict[int, set[int]]:
    """For each value, the counterparts that it is computed from."""
    roots: dict[int, set[int]] = {}

    def of(value: int) -> set[int]:
        if value in anchored and flow.signal[value]:
            return {value if own_names else anchored[value]}
        return roots.get(value, set())

    for step in flow.cone(values, anchored):
        roots.update(dict.fromkeys(flow.outputs_of(step), set().union(*map(of, flow.reads[step]))))
    return {value: of(value) for value in values}


def _anchors_after(replay: Replay, search: Search, pair: Pair, end: int, thrifty: bool) -> tuple[int, int] | None:
    """How many of the golden's next results find a new anchor with this pair anchored, and how many were tried.

    If `thrifty`, None for a pair that has only missed when it comes to a far larger tensor.
    """
    trial = replay.trial()
    trial.anchor(pair.value, Anchor(pair.counterpart, pair.layout))
    golden = replay.golden
    broken = replay.suspect.sketch(pair.counterpart).extreme
    found = tried = 0
    costly = max(_COSTLY_SIZE, 2 * golden.sizes[pair.value]) if thrifty else math.inf
    with contextlib.suppress(StepError):
        for step in itertools.takewhile(lambda step: step < end, _following(trial, pair.value)):
            for value in golden.outputs_of(step):
                if not golden.real[value] or not trial.unmatched_depth[value] or not golden.sizes[value]:
                    continue
                if value in trial.anchors or (golden.works[step] and value != golden.steps[step].outputs[0]):
                    continue  # A norm's statistics can agree where its inputs do not.
                if golden.sizes[value] > costly and not found and tried >= _MISSES_BEFORE_COSTLY:
                    return None
                tried += golden.works[step]
                match = search.nearby(trial, value, doubt=0.0)
                if (
                    match
                    and match.judgement.passed
                    and match.counterpart > pair.counterpart
                    and match.counterpart not in replay.taken
                ):
                    # A capture of modules cannot tell a transpose from a layer. Moving the pair proves nothing.
                    sizes = (replay.suspect.sketch(one).norm for one in (pair.counterpart, match.counterpart))
                    is_moved = (
                        not golden.works[step] and not replay.suspect.can_rerun and math.isclose(*sizes, rel_tol=1e-6)
                    )
                    found += not is_moved and (broken or is_mostly_finite(trial.tensor(value)))
                    trial.anchor(value, Anchor(match.counterpart, match.layout))
            if not found and tried >= _STEPS_TO_RESUME:
                break
    return found, tried


def _following(trial: Replay, start: int) -> Iterator[int]:
    """Advance the golden's next steps that depend on `start`, up to any that is anchored already."""
    golden = trial.golden
    heap, queued, budget = sorted(golden.consumers[start]), set(), _TRIAL_STEPS
    while heap and budget:
        step = heapq.heappop(heap)
        made = golden.outputs_of(step)
        if step in queued or all(value in trial.anchors for value in made[:1]):
            continue
        queued.add(step)
        budget -= golden.works[step]
        trial.advance(step)
        yield step
        for value in made:
            for consumer in golden.consumers[value]:
                heapq.heappush(heap, consumer)
