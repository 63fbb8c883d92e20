"""Picks the parts to keep in float: those that take most error away for the fewest weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

Shares = Mapping[frozenset[str], float]
"""For each layer: the parts to keep to be rid of its error, and its share of the squared output error."""

_PER_NODE = 0.05
"""What all nodes together cost, against all weights. It keeps a node with no weights from being free."""
_CHOICES = 20


def remaining(shares: Shares, kept: frozenset[str]) -> float:
    return sum(share for needs, share in shares.items() if not needs <= kept)


def cheapest(shares: Shares, weights: Mapping[str, int], most: float) -> frozenset[str]:
    """Parts that leave a share of `most` at most.

    Layers are taken by share per cost. That order can end on a large layer where a small one would do, so each
    start of it is also tried with the cheapest layer that finishes the job.
    """
    overhead = _PER_NODE * max(sum(weights.values()), 1) / len(weights)

    def cost(parts: frozenset[str]) -> float:
        return sum(weights[name] + overhead for name in parts)

    kept: frozenset[str] = frozenset()
    taken: list[frozenset[str]] = []
    finished = []
    while (excess := remaining(shares, kept) - most) > 0:
        open_layers = {needs: cost(needs - kept) for needs in shares if not needs <= kept}
        if enough := [needs for needs in open_layers if shares[needs] >= excess]:
            finished.append([*taken, min(enough, key=open_layers.__getitem__)])
        taken.append(max(open_layers, key=lambda needs: shares[needs] / open_layers[needs]))
        kept |= taken[-1]
    best = min([taken, *finished], key=lambda layers: cost(_union(layers)))
    for needs in sorted(best, key=cost, reverse=True):
        others = [other for other in best if other != needs]
        best = others if remaining(shares, _union(others)) <= most else best
    return _union(best)


def growing_choices(shares: Shares, weights: Mapping[str, int], most_weights: float) -> list[frozenset[str]]:
    """Choices of `most_weights` at most that take ever more error away, from keeping nothing."""
    choices = [frozenset[str]()]
    for step in range(1, _CHOICES):
        kept = cheapest(shares, weights, 1 - step / _CHOICES)
        if weight_of(kept, weights) > most_weights:
            break
        # A choice that is no more costly and removes more error makes the one before it pointless.
        while choices[1:] and weight_of(choices[-1], weights) >= weight_of(kept, weights):
            choices.pop()
        choices.append(kept)
    return choices


def weight_of(kept: Iterable[str], weights: Mapping[str, int]) -> int:
    return sum(weights[name] for name in kept)


def _union(layers: list[frozenset[str]]) -> frozenset[str]:
    return frozenset().union(*layers)
