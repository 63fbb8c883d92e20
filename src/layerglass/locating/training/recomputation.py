"""Activation checkpointing calls modules again in the backward pass. They must give what they gave the first time."""

from __future__ import annotations

import math
from collections.abc import Sequence

from layerglass.base.arrays import FLOAT32_FLOOR, roundoff
from layerglass.formats.calls import MODULE, Call, Slot
from layerglass.locating.recorded.jumps import ErrorJump, JumpKind
from layerglass.locating.recorded.measure import statistics_error
from layerglass.locating.training.batches import Batch


def remove_recomputation(batch: Batch) -> tuple[bool, ErrorJump | None]:
    """Takes the repeated calls out of a batch. Returns whether there were any, and the first that differs."""
    originals: dict[str | None, list[Call]] = {}
    for top in (call for call in batch.calls if not call.backward):
        for call in (*top.walk(), top):
            if call.kind == MODULE:
                originals.setdefault(call.module, []).append(call)
    repeated: list[Call] = []
    for top in (call for call in batch.calls if call.backward):
        for call in (top, *top.walk()):
            if call.backward:
                repeated += [inner for inner in call.children if not inner.backward]
                call.children = [inner for inner in call.children if inner.backward]
    calls = [call for top in repeated for call in (*top.walk(), top) if call.kind == MODULE]
    firsts = {call: _original(call, originals.get(call.module, ())) for call in calls}
    for top in (call for call in batch.calls if call.backward):
        for call in (top, *top.walk()):
            call.forward = firsts.get(call.forward) or call.forward  # type: ignore[arg-type]
    return bool(repeated), next(filter(None, (_difference(call, firsts[call], originals) for call in calls)), None)


def _original(call: Call, candidates: Sequence[Call]) -> Call | None:
    return min(candidates, key=lambda other: _apart(other.inputs, call.inputs), default=None)


def _apart(first: Sequence[Slot], second: Sequence[Slot]) -> float:
    pairs = [pair for pair in zip(first, second, strict=False) if pair[0].shape == pair[1].shape and pair[0].finite]
    errors = (statistics_error(*pair) or 0.0 for pair in pairs)
    allowed = (max(FLOAT32_FLOOR, roundoff(pair[0].dtype)) for pair in pairs)
    return max((error for error, most in zip(errors, allowed, strict=True) if error > most), default=0.0)


def _difference(call: Call, first: Call | None, originals: dict[str | None, list[Call]]) -> ErrorJump | None:
    if first is None:
        return None
    error = max(_apart(first.inputs, call.inputs), _apart(first.outputs, call.outputs))
    is_redrawn = None not in (first.random, call.random) and first.random != call.random
    # Checkpointing stops once it has what it needs, so the last calls have no results.
    if not (is_redrawn and not call.outputs) and not 0 < error < math.inf:
        return None
    above = [
        other for path, others in originals.items() for other in others if f"{call.module}.".startswith(f"{path}.")
    ]
    if any(other.random is not None for other in above):
        text = (
            f"Dropout is drawn anew when checkpointing runs {call.module} again, so the backward pass has another "
            "random mask than the forward pass had. Preserve the generator's state."
        )
        return ErrorJump(first, JumpKind.RANDOM, error, 0.0, text)
    text = f"When checkpointing runs {call.module} again, its tensors differ from those of the forward pass."
    return ErrorJump(first, JumpKind.CALL, error, 0.0, text)
