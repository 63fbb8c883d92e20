"""Finds the calls that were not compared and whose effect no later comparison covers. A fault there would not show."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from layerglass.formats.calls import GRADIENTS, OPERATOR, Call, Slot, fingerprint
from layerglass.postmortem.overflow import is_uninitialized
from layerglass.postmortem.traits import changes_nothing

Agree = Callable[[Slot, Slot], bool]
_NEAREST = 8


@dataclass(slots=True)
class Side:
    """One recording, and what the comparison did with its calls."""

    root: Call
    paired: Collection[Call]
    compared: set[Call]
    """Those whose results were measured, or that the user ignores."""
    needs_backward: bool = False
    """Its backward pass has to be compared even if the other side has none."""
    open: dict[Call, Call] = field(default_factory=dict)
    """The others that change something and are in no module that was compared, each with the paired call around it."""


def first_unchecked(
    golden: Side, suspect: Side, partners: Mapping[Call, Call], agree: Agree
) -> tuple[str, Call] | None:
    """The side and the call. `agree` takes a tensor of each side."""
    if all(call in side.compared for side in (golden, suspect) for call in side.root.walk() if call.outputs):
        return None
    _find_open(suspect, golden, agree, is_golden=False)
    _find_open(golden, suspect, agree, is_golden=True)
    _close_fused_gradients(golden, suspect, partners, agree)
    ends = {"suspect": _dead_ends(suspect, golden, agree), "golden": _dead_ends(golden, suspect, agree)}
    # A number that one side alone works out along the way is for a log. If both do, they may be one loss that differs.
    excused = not all(ends.values())
    for role, calls in ends.items():
        for call, is_probe in calls:
            if not (is_probe and excused):
                return role, call
    return None


def _find_open(side: Side, other: Side, agree: Agree, is_golden: bool) -> None:
    recorded = {(call.kind, call.backward) for call in other.root.walk()}
    has_backward = any(backward for _, backward in recorded)
    gradients = {fingerprint(slot) for call in side.root.walk() if call.kind == GRADIENTS for slot in call.outputs}

    def counts(call: Call) -> bool:
        """What the other side does not record at all, such as operators, is no part of the comparison."""
        if call.backward and call.op == "add_" and not gradients.isdisjoint(map(fingerprint, call.inputs)):
            return False  # It adds a weight's gradient, which is compared by itself, to that of earlier passes.
        if call.backward and not has_backward:
            return side.needs_backward
        return (call.kind, call.backward) in recorded or call.kind not in (OPERATOR, GRADIENTS)

    def visit(parent: Call, home: Call, covered: bool) -> None:
        for call in parent.children:
            is_paired, is_compared = call in side.paired, call in side.compared
            # The suspect may be a recording of some of the modules only.
            if is_golden and not is_paired and any(inner in side.paired for inner in call.walk()):
                for inner in call.walk():
                    if inner in side.paired and inner.kind != OPERATOR:
                        visit(inner, inner, inner in side.compared or covered)
                continue
            if call.children:
                visit(call, call if is_paired else home, covered or is_compared)
            # A module's result says nothing of the gradients of its weights.
            is_open = call.outputs and not is_compared and (call.kind == GRADIENTS or not covered) and counts(call)
            if is_open and not is_uninitialized(call) and not _passes_on(call, agree):
                side.open[call] = home

    visit(side.root, side.root, False)


def _passes_on(call: Call, agree: Agree) -> bool:
    """It gives what it takes or, as a wrapper does, what a call inside it gives."""
    if not call.children:
        return changes_nothing(call)
    inside = [slot for child in call.children for slot in child.outputs]
    return all(any(s.size == slot.size and agree(s, slot) for s in reversed(inside)) for slot in call.outputs)


def _close_fused_gradients(golden: Side, suspect: Side, partners: Mapping[Call, Call], agree: Agree) -> None:
    """One side may hold in one weight what the other holds in several, as with queries, keys and values."""

    def by_home(side: Side) -> dict[Call, list[Call]]:
        found: dict[Call, list[Call]] = {}
        for call, home in side.open.items():
            if call.kind == GRADIENTS:
                found.setdefault(home, []).append(call)
        return found

    own = by_home(golden)
    for home, calls in by_home(suspect).items():
        others = own.get(partners[home], [])
        first, second = _pooled(others), _pooled(calls)
        if first and first.keys() == second.keys() and all(agree(first[key], second[key]) for key in first):
            for side, closed in ((golden, others), (suspect, calls)):
                for call in closed:
                    del side.open[call]
                    side.compared.add(call)


def _pooled(calls: Sequence[Call]) -> dict[tuple[bool, int], Slot]:
    """The statistics of all the matrices as one tensor, and those of all the vectors."""
    slots = [slot for call in calls for slot in call.outputs]
    pooled = {}
    for is_matrix in (False, True):
        parts = [slot for slot in slots if (len(slot.shape) > 1) == is_matrix]
        if any(None in (slot.max, slot.min, slot.norm) for slot in parts):
            return {}
        if parts:
            size, norm = sum(slot.size for slot in parts), math.hypot(*(slot.norm or 0 for slot in parts))
            high, low = max(slot.max or 0 for slot in parts), min(slot.min or 0 for slot in parts)
            pooled[is_matrix, size] = Slot("", parts[0].dtype, (size,), high, low, None, norm)
    return pooled


def _dead_ends(side: Side, other: Side, agree: Agree) -> list[tuple[Call, bool]]:
    """The open calls that lead to no comparison, each with whether it only works out a number along the way."""
    if not side.open:
        return []
    calls = list(side.root.walk())
    made = {fingerprint(slot) for call in calls if call.children or _is_new(call) for slot in call.outputs}
    candidates = _Results([slot for call in other.open for slot in call.outputs])
    checked: set[Hashable] = set()
    summed: set[int] = set()
    following: dict[bool, Call] = {}
    ends = []

    def is_checked(slot: Slot) -> bool:
        return fingerprint(slot) in checked or any(agree(theirs, slot) for theirs in candidates.near(slot))

    for call in reversed(calls):
        if call in side.open:
            after = following.get(call.backward)
            if call.kind == GRADIENTS:
                covered = all(map(is_checked, call.outputs))
            elif call.backward:  # Autograd adds up a tensor's gradients, and that sum is not recorded.
                covered = all(slot.size in summed or is_checked(slot) for slot in call.outputs)
            else:  # An operator that was not recorded may lie between it and the next call.
                covered = any(map(is_checked, call.outputs)) or (after is not None and _may_read(after, call, made))
            if not covered:
                is_scalar = call.kind == OPERATOR and all(slot.size == 1 for slot in call.outputs)
                ends.append((call, is_scalar and not call.backward and after is not None))
        elif call in side.compared:
            checked.update(filter(None, map(fingerprint, call.outputs if call.children or call.backward else ())))
            following[call.backward] = call
            if call.backward:
                summed.update(slot.size for slot in call.inputs if fingerprint(slot) not in made)
        else:
            continue
        # What leads to a dead end is not listed again.
        checked.update(filter(None, map(fingerprint, call.inputs)))
    return ends[::-1]


def _is_new(call: Call) -> bool:
    return not call.inputs or not call.outputs or fingerprint(call.inputs[0]) != fingerprint(call.outputs[0])


def _may_read(reader: Call, call: Call, made: Collection[Hashable]) -> bool:
    if all(fingerprint(slot) is None for slot in call.outputs):
        return True
    first = next(iter(reader.inputs), None)
    return first is not None and "float" in first.dtype and fingerprint(first) not in made


class _Results:
    """Tensors by their size and maximum, so that a long list need not be searched."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._slots = sorted((slot for slot in slots if slot.max is not None and not slot.broken), key=self._key)

    @staticmethod
    def _key(slot: Slot) -> tuple[int, float]:
        return slot.size, slot.max or 0.0

    def near(self, slot: Slot) -> Iterator[Slot]:
        at = bisect.bisect_left(self._slots, self._key(slot), key=self._key)
        return (other for other in self._slots[max(at - _NEAREST, 0) : at + _NEAREST] if other.size == slot.size)
