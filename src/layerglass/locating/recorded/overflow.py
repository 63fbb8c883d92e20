"""Finds NaN and Inf in one recording. This needs no golden."""

from __future__ import annotations

from collections.abc import Sequence

from layerglass.formats.calls import Call, Collective, Slot
from layerglass.graph.operators import Op

CRITICAL, HIGH, MEDIUM = LEVELS = "critical", "high", "medium"
_GROWTH = 100


def overflow_level(call: Call) -> str | None:
    """msprobe's three levels. A mask of -Inf counts here, as it does there, unless it is being filled in."""
    if call.only_allocates or not call.outputs:
        return None
    inputs = [*sent(call), *call.parameters]
    takes, gives = (not all(slot.finite for slot in slots) for slots in (inputs, call.outputs))
    if gives and call.canonical is Op.MASKED_FILL and not any_broken(call.outputs):
        return None
    if takes or gives:
        return HIGH if takes and gives else CRITICAL if gives else MEDIUM
    norms = [[slot.norm for slot in slots if slot.norm is not None] for slots in (inputs, call.outputs)]
    return HIGH if all(norms) and max(norms[1]) > _GROWTH * (max(norms[0]) or 1.0) else None


def any_broken(slots: Sequence[Slot]) -> bool:
    return any(slot.broken for slot in slots)


def sent(call: Call) -> Sequence[Slot]:
    """The inputs, without the buffers that a collective receives into."""
    if call.collective is Collective.INTO_BUFFERS:
        return [slot for slot in call.inputs if slot.key.partition(".")[0] != "0"]
    return [] if call.collective is Collective.RECEIVE else call.inputs


def overflow_origin(call: Call) -> tuple[Call, Slot] | None:
    """The innermost call, at or below this one, that makes NaN or Inf from finite inputs; and that result."""
    for inner in (*call.walk(), call):
        result = next((s for s in inner.outputs if s.broken or (not s.finite and s.dtype == "float16")), None)
        if result and all(slot.finite for slot in sent(inner)) and not inner.only_allocates:
            return inner, result
    return None
