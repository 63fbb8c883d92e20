"""Finds the calls that were not compared and whose effect no later comparison covers. A fault there would not show.

A call with no partner does no harm in these cases:
- It changes nothing or repeats a call, its result goes into a compared call, or the module around it was compared.
- Its result agrees with that of an unmatched call on the other side, as with a fused operator.
- It is a module under `vmap`, and its operators were recorded and are checked.
- It works out a single number in the forward pass, as for a log, and the other side has no such call.

If one side has no operators or no gradients of weights at all, the other side's are left out. So are the golden's other
modules, if the suspect is a capture of chosen modules. If one side's backward pass is only its weights' gradients,
these cover the other side's loss and backward steps.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from layerglass.formats.calls import GRADIENTS, MODULE, OPERATOR, Call, CallTree, Slot, fingerprint
from layerglass.graph.operators import Op
from layerglass.locating.recorded.call_properties import changes_nothing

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
    ends = {"suspect": _uncovered(suspect, golden, agree), "golden": _uncovered(golden, suspect, agree)}
    # A number that one side alone works out along the way is for a log. If both do, they may be one loss that differs.
    excused = not all(ends.values())
    for role, calls in ends.items():
        for call, is_logged_number in calls:
            if not (is_logged_number and excused):
                return role, call
    return None


def outside_of(suspect: CallTree, golden: Call, partners: Mapping[Call, Call]) -> list[Call]:
    """The golden's calls that the suspect leaves out because it is a capture of chosen modules."""
    if suspect.format != "capture" or any(call.outputs for call in suspect.root.children if call.module == ""):
        return []
    modules = (call for call in suspect.root.walk() if call.kind == MODULE and call.outputs)
    chosen = tuple({f"{partners.get(call, call).module}." for call in modules})
    return [call for call in golden.walk() if not f"{call.module}.".startswith(chosen)] if chosen else []


def behind_gradients(root: Call, other: Call, compared: Collection[Call]) -> list[Call]:
    """The loss and the backward steps, where the other side has only its weights' gradients and those were compared."""
    backward = [call for call in other.walk() if call.backward and call.outputs]
    if not backward or any(call.kind != GRADIENTS or call not in compared for call in backward):
        return []
    has_loss = any(call.module != "" for call in other.children)
    loss = [] if has_loss else [call for call in root.children if call.module != "" and not call.backward]
    steps = [call for call in root.walk() if call.backward and call.kind != GRADIENTS]
    return [*steps, *(inner for call in loss for inner in (call, *call.walk()) if inner.kind == OPERATOR)]


def _find_open(side: Side, other: Side, agree: Agree, is_golden: bool) -> None:
    recorded = {(call.kind, call.backward) for call in other.root.walk()}
    has_backward = any(backward for _, backward in recorded)
    gradients = {fingerprint(slot) for call in side.root.walk() if call.kind == GRADIENTS for slot in call.outputs}

    def counts(call: Call) -> bool:
        """What the other side does not record at all, such as operators, is no part of the comparison."""
        if call.backward and call.canonical is Op.ADD and not gradients.isdisjoint(map(fingerprint, call.inputs)):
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
            if is_open and not call.only_allocates and not _passes_on(call, agree):
                side.open[call] = home

    visit(side.root, side.root, False)


def _passes_on(call: Call, agree: Agree) -> bool:
    """Whether it returns its input or, as a wrapper does, the result of a call inside it."""
    if not call.children:
        return changes_nothing(call)
    # A capture cannot read a module's batched results under vmap, but it has every operator that made them.
    if call.detail and all(fingerprint(slot) is None for slot in call.outputs):
        return any(inner.kind == OPERATOR for inner in call.walk())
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


def _uncovered(side: Side, other: Side, agree: Agree) -> list[tuple[Call, bool]]:
    """The open calls that lead to no comparison, each with whether it only works out a number along the way."""
    if not side.open:
        return []
    flow, ends = _Flow(side, other, agree), []
    for call in reversed(list(side.root.walk())):
        if call in side.compared:
            flow.add_compared(call)
        elif call in side.open:
            if not flow.covers(call):
                ends.append((call, flow.is_logged_number(call)))
            flow.add_inputs(call)  # What leads to a dead end is not listed again.
    return ends[::-1]


class _Flow:
    """Which of a side's tensors reach a comparison. It is told of the calls from the last to the first."""

    def __init__(self, side: Side, other: Side, agree: Agree) -> None:
        self._agree = agree
        new = (call for call in side.root.walk() if call.children or _is_new(call))
        self._made = {fingerprint(slot) for call in new for slot in call.outputs}
        self._measured = {(call.op, fingerprint(slot)) for call in side.compared for slot in call.outputs[:1]}
        self._their_results = _Tensors([slot for call in other.open for slot in call.outputs])
        inputs: dict[int, list[Slot]] = {}
        for call in other.open:
            inputs.setdefault(call.outputs[0].size, []).extend(call.inputs[:1])
        self._their_inputs = {size: _Tensors(slots) for size, slots in inputs.items()}
        """By the size of the result."""
        self._checked: set[str] = set()
        self._sizes_of_sums: set[int] = set()
        self._next_forward: Call | None = None

    def add_inputs(self, call: Call) -> None:
        self._checked.update(filter(None, map(fingerprint, call.inputs)))

    def add_compared(self, call: Call) -> None:
        self.add_inputs(call)
        if call.children or call.backward:  # It may give the very tensor that an earlier call made.
            self._checked.update(filter(None, map(fingerprint, call.outputs)))
        if call.backward:
            self._sizes_of_sums.update(slot.size for slot in call.inputs if fingerprint(slot) not in self._made)
        else:
            self._next_forward = call

    def covers(self, call: Call) -> bool:
        if call.backward:  # The framework adds up a tensor's gradients, and that sum is not recorded.
            sums = () if call.kind == GRADIENTS or self._has_alternative(call) else self._sizes_of_sums
            return all(slot.size in sums or self._is_checked(slot) for slot in call.outputs)
        first = fingerprint(call.outputs[0])
        if first is not None and (call.op, first) in self._measured:  # Activation checkpointing computes it again.
            return True
        return any(map(self._is_checked, call.outputs)) or (self._may_be_read(call) and not self._has_alternative(call))

    def is_logged_number(self, call: Call) -> bool:
        is_number = call.kind == OPERATOR and all(slot.size == 1 for slot in call.outputs)
        return is_number and not call.backward and self._next_forward is not None and not self._has_alternative(call)

    def _is_checked(self, slot: Slot) -> bool:
        return fingerprint(slot) in self._checked or self._their_results.hold(slot, self._agree)

    def _has_alternative(self, call: Call) -> bool:
        """The other side makes a result of this size from the same input, so the two should agree."""
        inputs = self._their_inputs.get(call.outputs[0].size)
        return bool(inputs and call.inputs and inputs.hold(call.inputs[0], self._agree))

    def _may_be_read(self, call: Call) -> bool:
        """Whether the next call may read its result, through an operator that was not recorded."""
        if self._next_forward is None:
            return False
        if all(fingerprint(slot) is None for slot in call.outputs):
            return True
        return any("float" in s.dtype and fingerprint(s) not in self._made for s in self._next_forward.inputs[:1])


def _is_new(call: Call) -> bool:
    return not call.inputs or not call.outputs or fingerprint(call.inputs[0]) != fingerprint(call.outputs[0])


class _Tensors:
    """Tensors by their size and maximum, so that a long list need not be searched."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._slots = sorted((slot for slot in slots if slot.max is not None and not slot.broken), key=self._key)

    @staticmethod
    def _key(slot: Slot) -> tuple[int, float]:
        return slot.size, slot.max or 0.0

    def hold(self, slot: Slot, agree: Agree) -> bool:
        at = bisect.bisect_left(self._slots, self._key(slot), key=self._key)
        nearest = self._slots[max(at - _NEAREST, 0) : at + _NEAREST]
        return any(other.size == slot.size and agree(other, slot) for other in nearest)
