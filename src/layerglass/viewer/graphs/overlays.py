"""Overlays as the page takes them: numbers, with words as ranks that rise as the news gets worse."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

from layerglass.report import status

STATUSES = {status.VERIFIED: 0, status.IGNORED: 1, status.NOT_COMPARED: 2, status.CULPRIT: 3}
NOT_COMPARED, CULPRIT = STATUSES[status.NOT_COMPARED], STATUSES[status.CULPRIT]
OVERFLOWS = {"medium": 1, "high": 2, "critical": 3}
_SUPPORT = {"supported": 0, "unknown": 1, "unsupported": 2}

Numbers = dict[str, dict[int, float]]


def as_numbers(overlays: Mapping[str, Mapping[int, Any]]) -> Numbers:
    """Those that are neither numbers nor known words are left out."""
    numbers: Numbers = {}
    for name, overlay in overlays.items():
        if name == "status":
            numbers[name] = {node: STATUSES.get(str(word), NOT_COMPARED) for node, word in overlay.items()}
        elif name.partition(":")[0] == "support":
            numbers[name] = {node: _SUPPORT.get(str(word), _SUPPORT["unknown"]) for node, word in overlay.items()}
        else:
            numbers[name] = {node: float(v) for node, v in overlay.items() if isinstance(v, int | float | Real)}
    return {name: overlay for name, overlay in numbers.items() if overlay}


def needs_showing(numbers: Numbers) -> set[int]:
    """The nodes with bad news, which folding must not hide."""
    unsure = {node for node, rank in numbers.get("status", {}).items() if rank >= NOT_COMPARED}
    return unsure | {node for node, rank in numbers.get("support", {}).items() if rank}
