"""One entry per fault: findings that are the same mistake, met more than once, become one."""

from __future__ import annotations

from collections.abc import Hashable

from layerglass.locating.replay.blame import Finding
from layerglass.runtimes.dataflow import Dataflow

_SIDE_BY_SIDE = 60


def merge(suspect: Dataflow, findings: list[Finding]) -> list[list[Finding]]:
    """Groups in execution order, each led by its first finding."""
    groups: list[list[Finding]] = []
    by_key: dict[Hashable, list[Finding]] = {}
    for finding in sorted(findings, key=lambda found: found.step):
        keys = _keys(suspect, finding)
        group = next((by_key[key] for key in keys if key in by_key), None)
        if group is None and _is_backward(suspect, finding):
            group = by_key.get(("module", finding.scope))
        if group is None and groups and _is_companion(suspect, groups[-1][-1], finding):
            group = groups[-1]
        if group is None:
            groups.append(group := [])
        if all(finding.step != other.step for other in group):
            group.append(finding)
        for key in (*keys, ("module", finding.scope)):
            by_key.setdefault(key, group)
    return groups


def _keys(suspect: Dataflow, finding: Finding) -> list[Hashable]:
    node = suspect.steps[finding.step]
    keys: list[Hashable] = [("node", node.name)]  # Each turn of a loop runs the same node.
    if finding.constant is not None and suspect.sizes[finding.constant] > 1:
        keys.append(("constant", finding.constant))
    elif node.source or finding.scope:
        keys.append(("place", finding.scope, node.source or node.op))
    return keys


def _is_backward(suspect: Dataflow, finding: Finding) -> bool:
    start = suspect.trace.backward_from
    return start is not None and finding.step >= start


def _is_companion(suspect: Dataflow, first: Finding, second: Finding) -> bool:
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
    operators = [[suspect.steps[step].op for step in finding.region] for finding in (first, second)]
    return parallel and operators[0] == operators[1]
