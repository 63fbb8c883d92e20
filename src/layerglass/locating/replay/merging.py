"""Groups the faults that are one mistake, met more than once. Each group becomes one culprit."""

from __future__ import annotations

from collections.abc import Hashable

from layerglass.locating.replay.faults import Fault
from layerglass.runtimes.dataflow import Dataflow

_SIDE_BY_SIDE = 60


def merge(suspect: Dataflow, faults: list[Fault]) -> list[list[Fault]]:
    """Groups in execution order, each led by its first fault."""
    groups: list[list[Fault]] = []
    by_key: dict[Hashable, list[Fault]] = {}
    for fault in sorted(faults, key=lambda found: found.step):
        keys = _keys(suspect, fault)
        group = next((by_key[key] for key in keys if key in by_key), None)
        if group is None and (_is_backward(suspect, fault) or _is_repeated_call(suspect, fault)):
            group = by_key.get(("module", fault.scope))
        if group is None and groups and _is_companion(suspect, groups[-1][-1], fault):
            group = groups[-1]
        if group is None:
            groups.append(group := [])
        if all(fault.step != other.step for other in group):
            group.append(fault)
        for key in (*keys, ("module", fault.scope)):
            by_key.setdefault(key, group)
    return groups


def _keys(suspect: Dataflow, fault: Fault) -> list[Hashable]:
    node = suspect.steps[fault.step]
    keys: list[Hashable] = [("node", node.name)]  # Each turn of a loop runs the same node.
    # A weight that steps unpack is a constant only in the trace without rounding, whose own values come last.
    if fault.constant is not None and (fault.constant >= len(suspect.sizes) or suspect.sizes[fault.constant] > 1):
        keys.append(("constant", fault.constant))
    elif node.source or fault.scope:
        keys.append(("place", fault.scope, node.source or node.op))
    return keys


def _is_backward(suspect: Dataflow, fault: Fault) -> bool:
    start = suspect.trace.backward_from
    return start is not None and fault.step >= start


def _is_repeated_call(suspect: Dataflow, fault: Fault) -> bool:
    """As a cache fills, one mistake in a module shows at other steps of it. A wrong weight is a fault of its own."""
    calls = suspect.trace.calls
    return len(calls) > 1 and fault.step >= calls[1] and bool(fault.scope) and fault.constant is None


def _is_companion(suspect: Dataflow, first: Fault, second: Fault) -> bool:
    """The next step of the same module, or the same steps on a parallel path, as with queries and keys."""
    if first.scope != second.scope or second.step - first.step > _SIDE_BY_SIDE:
        return False
    earlier = {made for step in first.region for made in suspect.outputs_of(step)}
    if any(suspect.source[read] in earlier for step in second.region for read in suspect.reads[step]):
        return bool(first.scope)
    if first.scope or first.constant is not None or second.constant is not None:
        return False
    for step in range(first.step, second.step + 1):
        if earlier.intersection(suspect.reads[step]):
            earlier.update(suspect.outputs_of(step))
    parallel = not earlier.intersection(suspect.outputs_of(second.step))
    operators = [[suspect.steps[step].op for step in fault.region] for fault in (first, second)]
    return parallel and operators[0] == operators[1]
