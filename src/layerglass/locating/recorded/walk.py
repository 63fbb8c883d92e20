"""Follows the error through the suspect's calls, and notes where it jumps.

A call is blamed if its outputs differ much more than what it reads. Statistics can agree again after a fault, as
they do behind a norm layer, so each tensor also carries the error of those that it was made from.

A weight or a numeric argument that differs is blamed directly. An error that appears between two recorded calls is
blamed on the unmatched call that made it, else on the nearest operator or the module around it. An operator is cleared
if its module's result agrees all the same. Once a gradient cancels out, the rest of the backward pass is only rounding
and is not compared; a real gradient that differs after that point is inconclusive.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from layerglass.base.arrays import FLOAT32_FLOOR, PLAIN_FLOAT32, roundoff
from layerglass.formats.calls import GRADIENTS, MODULE, OPERATOR, Call, Slot
from layerglass.graph.operators import Op
from layerglass.locating.recorded import jumps as words
from layerglass.locating.recorded.call_properties import (
    approximation_error,
    changes_nothing,
    declared_error,
    first_reader,
    hidden_precision,
    is_backward_of,
    is_finite,
    is_kink,
    is_rearranged,
    scale_around,
)
from layerglass.locating.recorded.jumps import ErrorJump, JumpKind
from layerglass.locating.recorded.measure import JUMP, ErrorMeter, floor_of, paired, rounding_to, typical
from layerglass.locating.recorded.overflow import overflow_origin
from layerglass.locating.recorded.patterns import new_pattern

_SMALL = 1e-3
_CANCELLED = 0.1
_FEW_PAIRS = 0.25
_MEASURED_MARGIN = 1.5
_RESIDUE_GROWTH = 1e4
"""How much the rest of a backward pass may amplify the rounding that a cancelled gradient leaves."""
_RANDOM = (Op.DROPOUT, Op.BERNOULLI, Op.RANDOM)


class Walk:
    def __init__(
        self,
        partners: Mapping[Call, Call],
        taken: set[Call],
        meter: ErrorMeter,
        tolerance: float | None = None,
        drifts: bool = False,
    ) -> None:
        self._drifts = drifts
        self.findings: list[ErrorJump] = []
        self.errors: dict[Call, float] = {}
        """The error of each call whose outputs could be compared."""
        self.added: dict[Call, float] = {}
        """For the innermost calls, how much of that is new."""
        self.tainted: set[Call] = set()
        """The calls that read wrong values, so that their own error does not show."""
        self.extra: list[Call] = []
        """The calls that change something and have no partner, since the last tensor that was compared."""
        self.reshaped: list[Call] = []
        self.level = 0.0
        """The largest error so far."""
        self.precision = "float32"
        self.weights: dict[str | None, float] = {}
        """The error of each module's weights."""
        self.first_other_checksum: Call | None = None
        """The first call with a checksum that differs."""
        self.cancelled: set[Call] = set()
        """The backward calls from the first on whose gradient cancels out, so that nothing but rounding is left."""
        self.beyond_rounding: Call | None = None
        """The first of those whose gradient differs and is too large to be that rounding."""
        self._residue = 0.0
        self._operators_pair = any(call.kind == OPERATOR for call in taken)
        self._forward_level = 0.0
        self._gradient_errors: dict[Call, float] = {}
        """Those of the weights, since the first finding."""
        self._partners, self._taken, self._meter, self._tolerance = partners, taken, meter, tolerance
        self._chose_otherwise = False
        """Some indices or sizes differ, as when rounding sends a token to another expert."""
        self._carried: dict[tuple[Any, ...], float] = {}
        self._extra_makers: dict[tuple[Any, ...], Call] = {}
        self._rearranged: dict[str | None, Call] = {}
        self._before: Call | None = None
        self._wrong = math.inf
        """Once there is a finding, errors from this size on are put down to it."""

    @property
    def overflows(self) -> bool:
        return self.level == math.inf or self._meter.shared_overflows

    def run(self, root: Call) -> Walk:
        for call in root.children:
            self._visit(call, root)
        # Only the weights of a module further on show whether the gradient that a call passes on is right.
        if self.findings and any(call.module != self.findings[-1].call.module for call in self._gradient_errors):
            gradients = max(self._gradient_errors.values())
            operators = all(f.call.backward and (f.call.kind == OPERATOR or not f.call.outputs) for f in self.findings)
            if operators and self._is_harmless(gradients, self._forward_level):
                self._retract(0, gradients, self._forward_level)
        return self

    def _is_harmless(self, error: float, before: float) -> bool:
        return error <= max(FLOAT32_FLOOR, 2 * before) < math.inf

    def _retract(self, start: int, error: float, level: float) -> bool:
        """Drops findings that a later result clears. Two right ways to compute one thing can differ in between."""
        doubtful = self.findings[start:]
        if not doubtful or not all(f.kind is JumpKind.CALL and f.error > 20 * error for f in doubtful):
            return False
        del self.findings[start:]
        self.level = max(level, error)
        self._wrong = min((max(found.allowed, FLOAT32_FLOOR) for found in self.findings), default=math.inf)
        if not self.findings:
            self.tainted.clear()
        return True

    def _visit(self, call: Call, parent: Call) -> float:
        """Returns the error that the call's outputs carry."""
        own = self._partners.get(call)
        if own is None:
            return self._visit_unmatched(call, parent)
        if self.cancelled and call.backward and is_finite(call):
            self._mark_cancelled(*call.walk(), call)
            return 0.0
        # An output that the module also uses gets its gradient from the calls inside, so those come first.
        late = call.backward and call.children and len(call.inputs) > 1
        inherited = self._read(own, call, parent) if call.inputs and not late else self.level if call.outputs else 0.0
        if call.backward and self.level > inherited:  # It also reads what the forward pass saved.
            inherited = self.level
        if call.parameters:
            inherited = max(inherited, self._read_weights(own, call))
        if call.children:
            inherited = self._visit_children(own, call, inherited)
        if call.children and self.cancelled and call.backward and is_finite(call):
            self._mark_cancelled(call)
            return 0.0
        if late:
            inherited = max(inherited, self._read(own, call, parent))
        if call.outputs:
            inherited = self._judge(own, call, parent, inherited)
        if call.outputs or call.kind != OPERATOR or call.collective:
            self._before = call
        if not call.backward:
            self._forward_level = self.level
        elif call.kind == GRADIENTS and self.findings and call in self.errors:
            self._gradient_errors[call] = self.errors[call]
        return inherited

    def _mark_cancelled(self, *calls: Call) -> None:
        """Also watches for a real gradient, which another branch or micro step may still have."""
        self.cancelled.update(calls)
        for call in calls:
            own = self._partners.get(call)
            for golden, suspect in paired(own.outputs, call.outputs) if own and not self.beyond_rounding else ():
                is_real = max(typical(golden), typical(suspect)) > _RESIDUE_GROWTH * self._residue
                if is_real and not self.agree(golden, suspect):
                    self.beyond_rounding = call

    def agree(self, golden: Slot, suspect: Slot) -> bool:
        """Whether two tensors differ by no more than the errors so far explain."""
        error = self._meter.error(golden, suspect)
        return error is not None and error <= self._allowed(golden, suspect, self.level)

    def _visit_children(self, own: Call, call: Call, inherited: float) -> float:
        start, level = len(self.findings), self.level
        carried = max([self._visit(child, call) for child in call.children])
        inside = [found.call for found in self.findings[start:]]
        # Only an operator's own module counts: further out, a norm or a residual sum can hide a real fault.
        is_leaf = bool(inside) and all(child.kind == OPERATOR for child in call.children)
        are_own = all((c.kind == OPERATOR and c.module == call.module) or (c is call and is_leaf) for c in inside)
        if inside and not call.backward and are_own:
            pairs = paired(own.outputs, call.outputs)
            errors = [self._meter.error(*pair) for pair in pairs]
            error = max((math.inf if error is None else error for error in errors), default=math.inf)
            # Where one side has a fused kernel, as for an LSTM, the few operators that pair up do so by chance.
            most = max(len(own.children), len(call.children))
            is_fused = sum(child in self._partners for child in call.children) < _FEW_PAIRS * most
            is_rounding = is_fused and error <= max((floor_of(*pair) for pair in pairs), default=0.0)
            if (is_rounding or self._is_harmless(error, min(level, inherited))) and self._retract(start, error, level):
                return inherited
        return max(inherited, carried)

    def _visit_unmatched(self, call: Call, parent: Call) -> float:
        if call.children and (not call.outputs or any(inner in self._partners for inner in call.walk())):
            return max([self._visit(child, call) for child in call.children])
        if call.kind == OPERATOR and not self._operators_pair and not call.collective:
            return 0.0  # The golden was recorded without operators.
        if call.collective or (call.outputs and not call.only_allocates and not changes_nothing(call)):
            self.extra.append(call)
            self._extra_makers.update({(slot.max, slot.min, slot.norm): call for slot in call.outputs})
        return 0.0

    def _read(self, own: Call, call: Call, parent: Call) -> float:
        pairs = paired(own.inputs, call.inputs)
        inherited = self.level if len(pairs) < len(call.inputs) else 0.0
        if call.only_allocates:
            return inherited
        for golden, suspect in pairs:
            error = self._meter.error(golden, suspect)
            carried = self._carried.get((suspect.max, suspect.min, suspect.norm))
            if carried is None:  # No recorded call made it. Equal statistics say little of indices and masks.
                agrees = error == 0 and (self._meter.exact or "float" in suspect.dtype)
                carried = 0.0 if agrees else self.level
            elif error == 0 and self._meter.exact:
                carried = 0.0
            if error and error > carried:
                if error > JUMP * carried and not call.collective:
                    before = max(carried, self.level) if call.backward else carried
                    self._check_input(own, call, parent, golden, suspect, error, before)
                carried = self._carried[suspect.max, suspect.min, suspect.norm] = error
            if carried > inherited:
                inherited = carried
        if self.extra and pairs and (call.kind == MODULE or parent not in self._partners or not parent.outputs):
            self.extra = []
        return inherited

    def _check_input(
        self, own: Call, call: Call, parent: Call, golden: Slot, suspect: Slot, error: float, carried: float
    ) -> None:
        """Finds what to blame for an input whose error is larger than any recorded call has made it."""
        allowed = self._allowed(golden, suspect, carried)
        if error > allowed and not (call.backward and is_kink(golden, suspect, self._forward_level, allowed)):
            if error < math.inf:
                self.extra = self._extra_behind(suspect) or self.extra
            finding = self._blame_extra(call, parent, error, allowed)
            self._add_finding(finding or self._blame_gap(own, call, parent, suspect, error, allowed))
        self.level = max(self.level, error)

    def _extra_behind(self, slot: Slot) -> list[Call]:
        """The chain of calls with no partner that ends in this tensor."""
        chain: dict[Call, None] = {}
        slots: Sequence[Slot] = [slot]
        while maker := next(filter(None, (self._extra_makers.get((s.max, s.min, s.norm)) for s in slots)), None):
            if maker in chain:
                break
            chain[maker], slots = None, maker.inputs
        return list(chain)[::-1]

    def _blame_gap(self, own: Call, call: Call, parent: Call, slot: Slot, error: float, allowed: float) -> ErrorJump:
        before, amount = self._before, words.amount(error, self._meter.exact)
        if before is not None and before.collective:  # One that does not block has its result later.
            return ErrorJump(before, JumpKind.COLLECTIVE, error, allowed, f"What it receives {amount}.")
        missing = self._missing_before(own, parent)
        from_outside = not parent.module and not parent.inputs and not call.backward and not missing
        if before is None or (from_outside and ("float" not in slot.dtype or before.backward or call.module == "")):
            return ErrorJump(call, JumpKind.DATA, error, allowed, f"The input of {call.name} {amount}.")
        sibling = before if before in parent.children else None
        if error == math.inf and sibling and sibling.kind == OPERATOR:
            return words.unseen_overflow(sibling, call, parent, allowed)
        blamed = call if call.kind == OPERATOR and not (missing and parent.module) else parent
        kind = JumpKind.OVERFLOW if error == math.inf else JumpKind.CALL
        sentence = words.of_gap(blamed, call, sibling, missing, amount)
        return ErrorJump(blamed, kind, error, allowed, sentence, in_backward=call.backward)

    def _missing_before(self, own: Call, parent: Call) -> list[Call]:
        siblings = self._partners[parent].children if parent in self._partners else []
        missing: list[Call] = []
        for sibling in reversed(siblings[: siblings.index(own)] if own in siblings else []):
            if sibling in self._taken:
                break
            if sibling.outputs and not changes_nothing(sibling):
                missing.insert(0, sibling)
        return missing

    def _blame_extra(self, reader: Call, parent: Call, error: float, allowed: float) -> ErrorJump | None:
        extra, self.extra = self.extra, []
        if not extra:
            return None
        if error == math.inf:
            if found := next(filter(None, map(overflow_origin, extra)), None):
                kind = JumpKind.COLLECTIVE if found[0].collective else JumpKind.OVERFLOW
                return ErrorJump(found[0], kind, error, allowed, words.of_overflow(*found), extra)
            if extra[-1].kind == OPERATOR:
                return words.unseen_overflow(extra[-1], reader, parent, allowed)
        call = next((call for call in extra if call.collective), extra[0])
        sentence = f"The golden has no such call, and what {reader.name} has next {words.amount(error, False)}."
        return ErrorJump(
            call, JumpKind.COLLECTIVE if call.collective else JumpKind.CALL, error, allowed, sentence, extra
        )

    def _read_weights(self, own: Call, call: Call) -> float:
        pairs = paired(own.parameters, call.parameters)
        # A bias that starts at zero differs by all of its size after one noisy update.
        scale = max((typical(golden) for golden, _ in pairs), default=0.0)
        first_call, worst = call.module not in self.weights, 0.0
        for golden, suspect in pairs:
            error = self._meter.error(golden, suspect)
            if not error:
                continue
            self._carried[suspect.max, suspect.min, suspect.norm] = error
            amount, allowed = words.amount(error, self._meter.exact), self._allowed(golden, suspect, 0.0)
            if is_rearranged(golden, suspect, error):
                error, amount = 1.0, "has the golden's statistics but another checksum, as if its values were reordered"
                self._carried[suspect.max, suspect.min, suspect.norm] = error
            elif error < math.inf and scale and not (golden.norm == 0 and (suspect.norm or 0) > _SMALL * scale):
                error *= min(1.0, 100 * typical(golden) / scale)
            if error > allowed >= worst and first_call and not (self._drifts and error < math.inf):
                reader = first_reader(call, suspect)
                self._add_finding(
                    ErrorJump(reader, JumpKind.WEIGHTS, error, allowed, f"Its weight {suspect.key!r} {amount}.")
                )
            worst = max(worst, error)
        self.weights.setdefault(call.module, worst)
        self.level = max(self.level, worst)
        return worst

    def _judge(self, own: Call, call: Call, parent: Call, inherited: float) -> float:
        pairs = paired(own.outputs, call.outputs)
        if not pairs and own.outputs and call.kind == MODULE and not call.backward:
            self.reshaped.append(call)
        if call.only_allocates:
            return 0.0
        self._chose_otherwise |= not pairs and bool(own.outputs)
        worst: float | None = None
        carried = inherited
        for golden, suspect in pairs:
            error = self._meter.error(golden, suspect)
            if error is None:
                continue
            if error < 1 and not self._meter.exact and self._is_redrawn(own, call, parent, error > FLOAT32_FLOOR):
                error = 1.0  # Two draws have much the same statistics, and no value in common.
            self._chose_otherwise |= bool(error and inherited) and "float" not in golden.dtype
            if call.kind == GRADIENTS and error and (scale := scale_around(call, parent)) and error < math.inf:
                error = min(error, error * (typical(golden) or typical(suspect)) / scale or error)
            if suspect.dtype != "float32" or golden.dtype != "float32":
                self.precision = max(self.precision, suspect.dtype, golden.dtype, key=roundoff)
            # A true error may fade. One that is guessed from statistics only seems to.
            exact = self._meter.exact
            passed_on = max(error, inherited / 2 if error else 0.0) if exact else max(error, inherited)
            if not exact and (golden.approximation or suspect.approximation):
                passed_on = max(passed_on, _MEASURED_MARGIN / JUMP * approximation_error(golden, suspect, True))
            if error > inherited or (error and own.settings != call.settings):
                error = self._check_output(own, call, parent, golden, suspect, error, inherited)
                # A loss that cancels out is all rounding, and so is whatever only scales it.
                if not (golden.size == 1 and self.level < inherited and error <= 2 * inherited < math.inf):
                    self.level = max(self.level, error)
            if exact and (pattern := self._new_pattern(own, call, golden, suspect, error, inherited)):
                sentence = f"{words.of_output(own, call, error, inherited, True)} Rounding does not explain {pattern}."
                self._add_finding(ErrorJump(call, JumpKind.CALL, error, error / 2, sentence))
            if passed_on:
                self._carried[suspect.max, suspect.min, suspect.norm] = passed_on
                carried = max(carried, passed_on)
            if self._extra_makers:
                self._extra_makers.pop((suspect.max, suspect.min, suspect.norm), None)
            if worst is None or error > worst:
                worst = error
        if worst is not None:
            self.errors[call] = worst
            if worst > inherited and not call.children:
                self.added[call] = worst - inherited
            if inherited >= self._wrong:
                self.tainted.add(call)
            if self.extra and (call.kind == MODULE or worst <= FLOAT32_FLOOR):
                self.extra = []
        return carried

    def _is_redrawn(self, own: Call, call: Call, parent: Call, differs: bool) -> bool:
        """Two masks may even have equal statistics. Then only the states of the generators tell."""
        if call.canonical not in (Op.BERNOULLI, Op.RANDOM) or call.children or own.settings != call.settings:
            return False
        states = {above.random if above else None for above in (parent, self._partners.get(parent))}
        varies = any(slot.min != slot.max for slot in call.outputs)
        return varies and (differs or (len(states) == 2 and None not in states))

    def _new_pattern(self, own: Call, call: Call, golden: Slot, suspect: Slot, error: float, inherited: float) -> str:
        """Only until the first finding: after it the inputs are wrong, in any pattern."""
        if self.findings or self._tolerance is not None or call.backward or not PLAIN_FLOAT32 < error < math.inf:
            return ""
        if call.collective or call.canonical in _RANDOM or "float" not in golden.dtype or self._chose_otherwise:
            return ""
        if approximation_error(golden, suspect, True) > error / JUMP:  # They err in some places only.
            return ""
        dtypes = self.precision, hidden_precision(own, call, inherited > 0)
        unit = max(FLOAT32_FLOOR, *map(roundoff, dtypes), declared_error(call, suspect), declared_error(own, golden))
        return new_pattern(own, call, golden, suspect, unit, inherited)

    def _check_output(
        self, own: Call, call: Call, parent: Call, golden: Slot, suspect: Slot, error: float, inherited: float
    ) -> float:
        """Blames the call if it must. Returns the error without the part that cancellation explains."""
        exact = self._meter.exact
        if golden.checksum and suspect.checksum and golden.dtype == suspect.dtype:
            self.first_other_checksum = self.first_other_checksum or call
            if is_rearranged(golden, suspect, error):
                self._rearranged.setdefault(suspect.checksum, self._reordering(call) or call)
        if call.children:  # Its own code may read whatever was made before, such as a cache.
            inherited = max(inherited, self.level)
        measured, share = error, 1.0
        if error < math.inf and call.kind != GRADIENTS and (scale := scale_around(call, parent)):
            error *= (share := min(1.0, (typical(golden) or typical(suspect)) / scale or 1.0))
        allowed = self._allowed(golden, suspect, inherited, share)
        if self._tolerance is None and (hidden := hidden_precision(own, call, inherited > 0)):
            self.precision = max(self.precision, hidden, key=roundoff)
            allowed = max(allowed, rounding_to(hidden))
        if self._tolerance is None:
            allowed += declared_error(call, suspect) + declared_error(own, golden)
        if inherited and "float" not in golden.dtype:  # A near-tie can go either way.
            allowed = math.inf
        change = words.changed_setting(own, call) if call.kind == OPERATOR and not call.backward else None
        told = change and change[1] > max(_SMALL, 3 * self.level) and self._tolerance is None and error < math.inf
        if error > allowed and call.backward and is_kink(golden, suspect, self._forward_level, allowed):
            allowed = math.inf
        if error > allowed or told:
            self._add_finding(
                self._blame(own, call, parent, suspect, measured, inherited, min(allowed, error / 2), exact)
            )
        elif call.backward and measured > max(_CANCELLED, 20 * error, JUMP * self.level):
            self.cancelled.update([call] * (sum(size > 1 for size in golden.shape) > 1))
            self._residue = max(typical(golden), typical(suspect))
        return error

    def _blame(
        self,
        own: Call,
        call: Call,
        parent: Call,
        result: Slot,
        error: float,
        inherited: float,
        allowed: float,
        exact: bool,
    ) -> ErrorJump:
        if call.collective:
            return ErrorJump(call, JumpKind.COLLECTIVE, error, allowed, f"Its result {words.amount(error, exact)}.")
        unread = call.children or not paired(own.inputs, call.inputs)
        if unread and (finding := self._blame_extra(call, parent, error, allowed)):
            return finding
        if error == math.inf:
            return ErrorJump(call, JumpKind.OVERFLOW, error, allowed, words.of_overflow(call, result))
        if reordering := self._reordering(call):
            sentence = f"Its checksum differs but not its statistics, and {call.name} then differs: it reorders values."
            return ErrorJump(reordering, JumpKind.CALL, error, allowed, sentence, [call])
        draws = call.canonical in _RANDOM and not call.children and own.settings == call.settings
        if draws and not changes_nothing(own) and not changes_nothing(call):
            return ErrorJump(call, JumpKind.RANDOM, error, allowed, f"{call.name} draws other random numbers.")
        return ErrorJump(call, JumpKind.CALL, error, allowed, words.of_output(own, call, error, inherited, exact))

    def _reordering(self, call: Call) -> Call | None:
        return next((self._rearranged[s.checksum] for s in call.inputs if s.checksum in self._rearranged), None)

    def _allowed(self, golden: Slot, suspect: Slot, inherited: float, share: float = 1.0) -> float:
        """`share` is the part of the measured error that is held against it."""
        floor = floor_of(golden, suspect) if self._tolerance is None else self._tolerance
        if inherited:  # Statistics can hide most of the rounding that went before.
            inherited = max(inherited, roundoff(self.precision))
        if self._tolerance is None and (golden.approximation or suspect.approximation):
            floor += _MEASURED_MARGIN * share * approximation_error(golden, suspect, self._meter.exact)
        return max(floor, JUMP * inherited)

    def _add_finding(self, finding: ErrorJump) -> None:
        call = finding.call
        if (
            call.backward
            and finding.error < math.inf
            and any(is_backward_of(call, known.call) for known in self.findings)
        ):
            self.tainted.add(call)
            return
        self.findings.append(finding)
        self._wrong = min(self._wrong, max(finding.allowed, FLOAT32_FLOOR))
