"""What the comparison page shows: the facts that differ, and where each run's curves leave those of the first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from layerglass.training.comparison import Side, commands_to_capture, compare_curves, differing_facts
from layerglass.training.tags import is_internal
from layerglass.viewer.dashboard.summaries import exact

_MOST_CURVES = 12


def compare(sides: Sequence[Side]) -> dict[str, Any]:
    differences = differing_facts(sides)
    return {
        "differences": exact(differences),
        "same": len({key for side in sides for key in side.facts}) - len(differences),
        "splits": [_first_differences(sides[0], side) for side in sides[1:]],
    }


def _first_differences(first: Side, second: Side) -> dict[str, Any]:
    curves = compare_curves(first, second)
    found = [{"tag": tag, **curve} for tag, curve in curves.items()]
    shared = [curve for curve in found if curve["shared_steps"]]
    parted = [curve for curve in shared if curve["parts_at"] is not None]
    parted.sort(key=lambda curve: (curve["parts_at"], is_internal(curve["tag"])))
    earliest = parted[0]["parts_at"] if parted else None
    # Of the layers' many curves, only a few of those that part first say anything.
    layers = [curve["tag"] for curve in parted if is_internal(curve["tag"]) and curve["parts_at"] == earliest][:3]
    shown = [curve for curve in parted if curve["tag"] in layers or not is_internal(curve["tag"])]
    commands = commands_to_capture(first, second, curves)
    return {"shared": len(shared), "step": earliest, "curves": shown[:_MOST_CURVES], "commands": commands}
