"""What differs between any number of runs, and where each parts from the first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from layerglass.training.listing import differing
from layerglass.training.parting import facts_of, parting_of
from layerglass.training.tags import Curve, is_internal
from layerglass.viewer.dashboard.summaries import exact

if TYPE_CHECKING:
    from layerglass.training.log import RunLog

_MOST_CURVES = 12


class Side(NamedTuple):
    """All that is compared of a run, so that only one run has to be held at a time."""

    facts: dict[str, Any]
    curves: dict[str, Curve]

    @classmethod
    def of(cls, run: RunLog) -> Side:
        return cls(exact(facts_of(run)), {tag: run.scalar(tag) for tag in run.tags() if not tag.startswith("time/")})


def compare(sides: Sequence[Side]) -> dict[str, Any]:
    facts = [side.facts for side in sides]
    differences = {key: [each.get(key) for each in facts] for key in differing(facts)}
    return {
        "differences": differences,
        "same": len({key for each in facts for key in each}) - len(differences),
        "partings": [_parting(sides[0], side) for side in sides[1:]],
    }


def _parting(first: Side, second: Side) -> dict[str, Any]:
    found = [
        {"tag": tag, **parting_of(curve, second.curves[tag])}
        for tag, curve in first.curves.items()
        if tag in second.curves
    ]
    shared = [curve for curve in found if curve["shared_steps"]]
    parted = [curve for curve in shared if curve["parts_at"] is not None]
    parted.sort(key=lambda curve: (curve["parts_at"], is_internal(curve["tag"])))
    earliest = parted[0]["parts_at"] if parted else None
    # Of the layers' many curves, only a few of those that part first say anything.
    layers = [curve["tag"] for curve in parted if is_internal(curve["tag"]) and curve["parts_at"] == earliest][:3]
    shown = [curve for curve in parted if curve["tag"] in layers or not is_internal(curve["tag"])]
    return {"shared": len(shared), "step": earliest, "curves": shown[:_MOST_CURVES]}
