"""Where a recording holds NaN or Inf, whatever the golden has."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from layerglass.formats.calls import Call, Slot

CRITICAL, HIGH, MEDIUM = LEVELS = "critical", "high", "medium"
_GROWTH = 100
_UNINITIALIZED = re.compile(r"(\w+\.)?(new_)?empty(_\w+)?")
_RECEIVING = re.compile(r"recv|gather|scatter|all_?to_?all|broadcast")


def is_uninitialized(call: Call) -> bool:
    return _allocates(call.op)


@functools.lru_cache(maxsize=4096)
def _allocates(op: str) -> bool:
    return _UNINITIALIZED.fullmatch(op) is not None


def overflow_level(call: Call) -> str | None:
    """msprobe's three levels. A mask of -Inf counts here, as it does there, unless it is being filled in."""
    if is_uninitialized(call) or not call.outputs:
        return None
    inputs = [*sent(call), *call.parameters]
    takes, gives = (not all(slot.finite for slot in slots) for slots in (inputs, call.outputs))
    if gives and "masked_fill" in call.op and not any(slot.broken for slot in call.outputs):
        return None
    if takes or gives:
        return HIGH if takes and gives else CRITICAL if gives else MEDIUM
    norms = [[slot.norm for slot in slots if slot.norm is not None] for slots in (inputs, call.outputs)]
    return HIGH if all(norms) and max(norms[1]) > _GROWTH * (max(norms[0]) or 1.0) else None


def sent(call: Call) -> Sequence[Slot]:
    """The inputs, without a collective's receive buffers, which come first and hold leftovers."""
    if not call.collective or not _RECEIVING.search(call.op) or "broadcast" in call.op:
        return call.inputs
    return [] if "recv" in call.op else [slot for slot in call.inputs if slot.key.partition(".")[0] != "0"]


def overflow_origin(call: Call) -> tuple[Call, Slot] | None:
    """The innermost call, at or below this one, that makes NaN or Inf from finite inputs; and that result."""
    for inner in (*call.walk(), call):
        result = next((s for s in inner.outputs if s.broken or (not s.finite and s.dtype == "float16")), None)
        if result and all(slot.finite for slot in sent(inner)) and not is_uninitialized(inner):
            return inner, result
    return None
