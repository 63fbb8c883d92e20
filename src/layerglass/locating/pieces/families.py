"""Finds the *families* of a trace: steps that each do one piece of what the other model does in one step.

They are found from the weights and the data flow, not from activations, so that a fault does not hide them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from layerglass.locating.pieces.shards import is_whole_weight, shard_families, weight_of
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import Kind

Family = tuple[int, ...]


@dataclass(slots=True)
class Families:
    unit: str
    seeds: set[Family]
    """Those that their weights show to be pieces."""
    others: list[Family]
    """Those that follow from them. Their steps may as well be copies of each other, or work on terms of a sum."""
    piece_of: dict[int, int]
    labels: list[int] = field(default_factory=list)


def of_ranks(flow: Dataflow, other: Dataflow) -> Families | None:
    """For a trace of several ranks, which name their steps alike."""
    ranks = flow.trace.ranks
    if not ranks:
        return None
    labels = sorted(set(ranks.values()))
    found: dict[Hashable, list[int]] = defaultdict(list)
    seen: Counter[Hashable] = Counter()
    for step, rank in sorted(ranks.items()):
        seen[key := (flow.steps[step].name, rank)] += 1
        found[key[0], seen[key]].append(step)
    families = [tuple(sorted(steps, key=ranks.__getitem__)) for steps in found.values() if len(steps) > 1]
    seeds = {family for family in families if _reads_shards(flow, other, family)}
    piece_of = {step: labels.index(rank) for step, rank in ranks.items()}
    return Families("rank", seeds, [family for family in families if family not in seeds], piece_of, labels)


def _reads_shards(flow: Dataflow, other: Dataflow, family: Family) -> bool:
    """Ranks that hold different weights may also hold whole experts, or copies that have drifted apart."""
    weights = [weight_of(flow, step) for step in family]
    if None in weights or len(set(weights)) < len(family):
        return False
    return all(weight is not None and flow.is_matrix(weight) for weight in weights) and not any(
        weight is not None and is_whole_weight(flow, weight, other) for weight in weights[:2]
    )


def of_calls(flow: Dataflow, other: Dataflow) -> Families | None:
    """For a model that uses each weight several times where the other uses it once: on a few tokens or samples."""
    if flow.trace.calls and other.trace.calls:
        return None
    own = _uses(flow)
    if all(len(steps) == 1 for steps in own.values()):
        return None
    counts: dict[int, set[int]] = defaultdict(set)
    sizes: set[tuple[int, int]] = set()
    usual: Counter[int] = Counter()
    for (weight, _, _), steps in _uses(other).items():
        counts[other.sizes[weight]].add(len(steps))
        usual[len(steps)] += other.is_matrix(weight)
        sizes.update((other.sizes[weight], _result_size(other, step)) for step in steps)
    seeds = []
    for (weight, _, is_backward), steps in own.items():
        theirs = counts.get(flow.sizes[weight]) or {count for count, _ in usual.most_common(1)}
        turns = max((count for count in theirs if not len(steps) % count), default=len(steps))
        if turns < len(steps) and not all((flow.sizes[weight], _result_size(flow, step)) in sizes for step in steps):
            ordered = steps[::-1] if is_backward else steps
            seeds += [tuple(ordered[turn::turns]) for turn in range(turns)]  # Layers may share their weights, too.
    inputs = {_input_size(other, step) for step in range(len(other.steps)) if other.is_layer(step)}
    layers = (family for family in seeds if flow.is_layer(family[0]))
    if not any(sum(_input_size(flow, step) for step in family) in inputs for family in layers):
        return None
    return _following("call", flow, seeds)


def of_shards(flow: Dataflow, other: Dataflow) -> Families | None:
    """For a model that holds a weight in slices, each with a step of its own."""
    seeds = shard_families(flow, other)
    return _following("shard", flow, seeds) if seeds else None


def _uses(flow: Dataflow) -> dict[tuple[int, str, bool], list[int]]:
    """The steps that apply each weight with each operator, and whether they are of the backward pass."""
    uses, backward_from = defaultdict(list), flow.trace.backward_from or len(flow.steps)
    first: dict[Hashable, int] = {}
    for step in range(len(flow.steps)):
        if (weight := weight_of(flow, step)) is not None:
            stored, scope = flow.values[weight], flow.steps[step].scope
            if stored.constant and stored.auxiliary and scope:  # A packed weight is a new constant at each use.
                weight = first.setdefault((stored.name, stored.shape, scope), weight)
            uses[weight, flow.steps[step].op, step >= backward_from].append(step)
    return uses


def _result_size(flow: Dataflow, step: int) -> int:
    return flow.sizes[flow.outputs_of(step)[0]]


def _input_size(flow: Dataflow, step: int) -> int:
    return max((flow.sizes[read] for read in flow.reads[step] if flow.signal[read]), default=0)


def _following(unit: str, flow: Dataflow, seeds: Sequence[Family]) -> Families:
    """Steps are twins if they are the same operator's nth use after the same latest seed, each in its own piece.

    So a piece that does something of its own, as the first call of a decoder may, spoils only that operator.
    """
    seeded: Mapping[int, tuple[Family, int]] = {
        step: (family, piece) for family in seeds for piece, step in enumerate(family)
    }
    after: dict[int, tuple[Family, int]] = {}
    found: dict[tuple[Family, str, int], dict[int, int]] = defaultdict(dict)
    seen: Counter[Hashable] = Counter()
    piece_of = {}
    for step in range(min(seeded), len(flow.steps)):
        if (place := seeded.get(step)) is None:
            places = (after[read] for read in flow.reads[step] if read in after)
            place = max(places, key=lambda found: found[0][found[1]], default=None)
            if place is None or flow.is_layer(step) or flow.trace.kinds[step] in (Kind.SHAPE, Kind.RANDOM):
                continue
            op = flow.steps[step].op
            seen[place, op] += 1
            found[place[0], op, seen[place, op]][place[1]] = step
        piece_of[step] = place[1]
        after.update(dict.fromkeys(flow.outputs_of(step), place))
    others = [
        tuple(step for _, step in sorted(steps.items())) for key, steps in found.items() if len(steps) == len(key[0])
    ]
    return Families(unit, set(seeds), others, piece_of)
