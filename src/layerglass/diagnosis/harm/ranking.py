"""Finds the places that do most harm in few runs, by measuring groups of them and splitting the worst group."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence

from layerglass.diagnosis.harm.places import Place

Group = Sequence[Place]


def most_harmful(
    places: Group, harm_of: Callable[[Group], float], count: int, has_budget: Callable[[], bool]
) -> dict[Place, float]:
    """The harm of each place that was measured on its own. While the budget lasts, the worst `count` are among them."""
    found: dict[Place, float] = {}
    groups: list[tuple[float, Group]] = []

    def measured(group: Group) -> tuple[float, Group]:
        harm = harm_of(group)
        if len(group) == 1:
            found[group[0]] = harm
        return harm, group

    def split(group: Group) -> list[tuple[float, Group]]:
        """Its two halves, the worse one last."""
        return sorted(map(measured, _halves(group)), key=lambda entry: entry[0])

    group = places
    if len(group) == 1:
        measured(group)
    while has_budget():
        # Go down to one place first. Always taking the worst group would spend the budget on large ones.
        if len(group) > 1:
            milder, (_, group) = split(group)
            groups += [milder] * (len(milder[1]) > 1)
            continue
        least = sorted(found.values())[-count] if len(found) >= count else 0.0
        groups.sort(key=lambda entry: entry[0])
        if not groups or groups[-1][0] <= least:
            break
        _, group = groups.pop()
    return found


def _halves(group: Group) -> tuple[Group, Group]:
    """Neighbours stay together, so a late group runs few steps. A place with a large error is soon on its own."""
    sums = list(itertools.accumulate(min(place.error, 1.0) for place in group))
    middle = min(max(bisect.bisect(sums, sums[-1] / 2), 1), len(group) - 1)
    return group[:middle], group[middle:]
