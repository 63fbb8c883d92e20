"""Compares one step of one rank: aligns the calls, follows the error, and sums up what that shows."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter

import numpy as np

from layerglass.base.arrays import APPROXIMATE_KERNELS, FLOAT32_FLOOR, FLOAT32_OUTPUT, FLOAT32_ROUNDOFF, roundoff
from layerglass.base.printing import counted, first_few, percent
from layerglass.formats.call_graph import graph_of
from layerglass.formats.calls import GRADIENTS, MODULE, OPERATOR, Call, Collective, source_of
from layerglass.formats.precisions import infer_precisions, integer_bits, note_of
from layerglass.formats.registry import no_garbage_collection
from layerglass.graph import Graph, Node
from layerglass.locating.fitness import Fitness
from layerglass.locating.overrides import Ignored
from layerglass.locating.recorded.alignment import Alignment
from layerglass.locating.recorded.call_properties import hides_kernels
from layerglass.locating.recorded.jumps import ErrorJump, JumpKind, of_overflow
from layerglass.locating.recorded.measure import ErrorMeter, OverflowMeter
from layerglass.locating.recorded.outputs import recorded_fitness
from layerglass.locating.recorded.overflow import LEVELS, any_broken, overflow_level, overflow_origin, sent
from layerglass.locating.recorded.step_result import MOST_LISTED, Exchange, StepResult, Task, merge_repeats
from layerglass.locating.recorded.unchecked import Side, behind_gradients, first_unchecked, outside_of
from layerglass.locating.recorded.walk import Walk
from layerglass.locating.verdict import Facts, decide, hidden_kernels
from layerglass.report.places import culprits_at
from layerglass.report.result import Step, parse_report
from layerglass.report.status import CULPRIT, IGNORED, NOT_COMPARED, VERIFIED

_MOST_LOW_PRECISION_ERROR = 0.25
"""Between recordings no call is checked by itself, so beyond this error rounding cannot be told from a fault."""
_ENOUGH = 0.5
"""The share of the calls that must be compared for the suspect to pass."""
_RELATED = 0.25
"""With a smaller share of their calls paired, two recordings are of different models."""
_parsed = functools.lru_cache(1)(parse_report)  # All steps and ranks of a file share one.


def compare_step(task: Task) -> StepResult:
    with no_garbage_collection(), np.errstate(all="ignore"):
        return StepComparison(task).result()


class StepComparison:
    def __init__(self, task: Task) -> None:
        self._task = task
        sides = task.suspect()
        self._written = sides.report
        self.suspect = suspect = sides.suspect
        self.golden = golden = task.golden().suspect if task.golden else sides.golden
        self.calls = list(suspect.root.walk())
        trees = (("golden", golden), ("suspect", suspect)) if golden else ()
        self._inferred = [note for role, tree in trees for note in note_of(role, infer_precisions(tree))]
        if golden:
            self._alignment: Alignment | None = Alignment(golden, suspect, task.overrides)
            self.partners, self._taken = self._alignment.partners, self._alignment.taken
            self._meter = ErrorMeter(max(golden.resolution, suspect.resolution))
        else:
            self._alignment, self._meter = None, OverflowMeter()
            self.partners = {call: call for call in (suspect.root, *self.calls)}
            self._taken = set(self.partners)
        self.walk = Walk(self.partners, self._taken, self._meter, task.tolerance, task.drifts).run(suspect.root)
        self._ignored = Ignored(task.ignore)
        self._unrelated = golden is not None and self._look_unrelated(list(golden.root.walk()))
        if self._unrelated:  # The few pairs are chance, and so is whatever differs between them.
            self.walk.findings.clear()
        self._one_is_quantized = golden is not None and _is_quantized(golden.root) != _is_quantized(suspect.root)
        if self._one_is_quantized and task.tolerance is None:  # Its rounding looks like a fault in float32 tensors.
            self.walk.findings[:] = [found for found in self.walk.findings if found.kind is JumpKind.OVERFLOW]
        self._undecided = [found for found in self.walk.findings if self._may_be_approximation(found)]
        self.walk.findings[:] = [found for found in self.walk.findings if found not in self._undecided]
        self._ignored_findings = [found for found in self.walk.findings if _is_covered(found.call, self._ignored)]
        self.findings = [found for found in self.walk.findings if not _is_covered(found.call, self._ignored)]
        self.status = self._statuses()
        self.redacted_culprits = self._redacted_culprits()

    def result(self) -> StepResult:
        walk, task = self.walk, self._task
        written = None if self.suspect.links else self._written  # Matches made by hand outdate it.
        result = StepResult(task.place, one_sided=self.golden is None, written_report=written)
        result.findings = merge_repeats((f.kind, f.culprit(self._golden_of(f.call))) for f in self.findings)
        innermost = [self.status[call] for call in self.calls if not call.children]
        result.coverage = (innermost.count(VERIFIED) + innermost.count(CULPRIT)) / (len(innermost) or 1)
        result.largest_error = walk.level if self.golden else None
        off = sum(error > FLOAT32_FLOOR for error in walk.weights.values())
        result.weights_agree = not any(walk.weights.values())
        result.most_weights_differ = off >= 3 and 2 * off > len(walk.weights)
        self.facts = self._facts(result.coverage, innermost)
        result.verdict, result.reason = decide(self.facts)
        result.unused_names = self._alignment.unused if self._alignment else set()
        named = [*self.calls, *self.golden.root.walk()] if task.ignore and self.golden else self.calls
        result.unused_patterns = {p for p in task.ignore if not any(_is_covered(c, Ignored([p])) for c in named)}
        if walk.overflows or walk.extra or len(self.partners) <= len(self.calls):
            self._follow_overflow(result)
        if task.in_full:
            self._fill_in(result)
        return result

    def _look_unrelated(self, own: list[Call]) -> bool:
        """Two frameworks may have the same layers, and hardly an operator in common."""
        if len(self.partners) > len(self.calls):
            return False
        shared = sum(not call.children for call in self.partners)
        fewest = min(sum(not call.children for call in calls) for calls in (self.calls, own))
        layers = [[call for call in calls if call.kind == MODULE and call.module] for calls in (self.calls, own)]
        same_layers = sum(call in self.walk.errors for call in layers[0]) > (1 - _RELATED) * max(map(len, layers))
        return shared < _RELATED * fewest and not same_layers

    @functools.cached_property
    def _fitness(self) -> Fitness:
        limits = dataclasses.replace(self._task.limits, has_defaults=not self._ignored_findings)
        return recorded_fitness(self.suspect.root, self.partners, limits) if self.golden else Fitness()

    @functools.cached_property
    def _behind_gradients(self) -> list[Call]:
        assert self.golden is not None
        return behind_gradients(self.suspect.root, self.golden.root, {self.partners[c] for c in self.walk.errors})

    def _may_be_approximation(self, found: ErrorJump) -> bool:
        is_small = found.kind is JumpKind.CALL and found.error < APPROXIMATE_KERNELS and self._task.tolerance is None
        return is_small and (hides_kernels(found.call) or hides_kernels(self.partners.get(found.call)))

    def _redacted_culprits(self) -> list[Call]:
        """The culprits of the file's own report whose statistics were left out of it."""
        if not self._written or (report := _parsed(self._written, "the report in the graph")).holds_values:
            return []
        blamed = culprits_at(report, self._task.place)
        return [
            call
            for call in self.calls
            if call.name in blamed and not _is_covered(call, self._ignored)
            if any(slot.max is None for slot in (*call.inputs, *call.parameters, *call.outputs))
        ]

    def _golden_of(self, call: Call) -> Call | None:
        return self.partners.get(call) if self.golden else None

    def _statuses(self) -> dict[Call, str]:
        errors, tainted = self.walk.errors, self.walk.tainted
        status: dict[Call, str] = {}
        blamed = {found.call for found in self.findings if found.kind not in (JumpKind.DATA, JumpKind.RANDOM)}
        unclear = {found.call for found in self.findings} - blamed

        def mark(parent: Call, parent_passed: bool) -> None:
            for call in parent.children:
                clear = call not in tainted and call not in unclear and call not in blamed
                # A module's result verifies its operators, but not a module that the golden lacks.
                passed = clear if call in errors else parent_passed and (call.kind != MODULE or call in self.partners)
                passed = passed and call not in self.walk.cancelled
                status[call] = CULPRIT if call in blamed else VERIFIED if passed and self.golden else NOT_COMPARED
                if call.children:
                    mark(call, passed)

        mark(self.suspect.root, False)
        if self.golden and len(self.partners) <= len(self.calls):  # An extra cast is verified by its reader.
            read = {(s.max, s.min, s.norm) for call in errors if status[call] == VERIFIED for s in call.inputs}
            for call in self.calls:
                if call.kind == OPERATOR and call not in self.partners and status[call] == NOT_COMPARED:
                    status[call] = (
                        VERIFIED if any((s.max, s.min, s.norm) in read for s in call.outputs) else NOT_COMPARED
                    )
        if self._ignored.patterns:
            status.update({call: IGNORED for call in self.calls if _is_covered(call, self._ignored)})
        return status

    def _facts(self, coverage: float, innermost: list[str]) -> Facts:
        """They leave the findings out, since only all steps and ranks together show which of those are faults."""
        walk = self.walk
        is_narrow = roundoff(walk.precision) > FLOAT32_ROUNDOFF
        return Facts(
            error=walk.level,
            difference=f"The largest difference is {percent(walk.level)}." if walk.level else "",
            unit="call",
            doubt=self._doubt(coverage, innermost, is_narrow) or self._fitness.doubt,
            has_ignored_faults=bool(self._ignored_findings),
            has_tolerance=self._task.tolerance is not None,
            low_precisions=[walk.precision] if is_narrow and walk.level > FLOAT32_OUTPUT else [],
            shortfall=self._fitness.shortfall,
            outputs_are_fit=any(output.kind for output in self._fitness.outputs),
            most_rounding=_MOST_LOW_PRECISION_ERROR,
        )

    def _doubt(self, coverage: float, innermost: list[str], is_narrow: bool) -> str | None:
        walk = self.walk
        if self.redacted_culprits:
            return (
                f"{self.redacted_culprits[0].name} was at fault, and this file leaves out its statistics. "
                "Compare the recordings, or write the file with --with-values."
            )
        if self.golden is None:
            return "No call makes NaN or Inf. With no golden, nothing else can be checked."
        if not self.suspect.finished or not self.golden.finished:
            return "The recording stops in the middle of the step. What it holds shows no fault."
        if self._one_is_quantized and self._task.tolerance is None:
            return (
                "Only one side is quantized, and two recordings cannot tell that rounding from a fault. "
                "Give the golden model in place of its recording."
            )
        if self._undecided:
            return hidden_kernels(self._undecided[0].call.name)
        unchecked = self._unchecked()
        if self._ignored_findings and not unchecked:
            return None
        excused = innermost.count(IGNORED) + sum(
            not call.children for call in {*walk.cancelled, *self._behind_gradients}
        )
        if self._unrelated or not walk.errors or coverage < _ENOUGH * (1 - excused / (len(innermost) or 1)):
            return "Too few calls could be compared. Check that both are runs of one model."
        if walk.reshaped:
            return f"The result of {walk.reshaped[0].name} has another size than the golden's."
        if walk.level and walk.first_other_checksum and not is_narrow and not unchecked:
            return (
                f"The checksums differ from {walk.first_other_checksum.name} on, but the statistics show no fault. "
                "That can be rounding or reordered values: record tensors to tell."
            )
        return unchecked

    def _unchecked(self) -> str | None:
        """Says where a fault could hide, if it could."""
        assert self.golden is not None
        walk = self.walk
        if walk.beyond_rounding:
            return (
                f"{walk.beyond_rounding.name} differs, but a gradient before it cancels out, so the reason cannot be "
                "told. Record a loss whose gradient does not cancel."
            )
        theirs = {*walk.errors, *walk.cancelled}
        own = {self.partners[call] for call in theirs if call in self.partners}
        own.update(outside_of(self.suspect, self.golden.root, self.partners))
        own.update(behind_gradients(self.golden.root, self.suspect.root, walk.errors))
        theirs.update(self._behind_gradients)
        for call, partner in self.partners.items():  # A compiled module is compared as a whole.
            if any(side.kind == MODULE and side.detail and side.detail.compiled for side in (call, partner)):
                theirs.update(inner for inner in call.walk() if inner.kind != GRADIENTS)
                own.update(inner for inner in partner.walk() if inner.kind != GRADIENTS)
        if self._ignored.patterns:
            theirs.update(call for call in self.calls if _is_covered(call, self._ignored))
            own.update(self.partners[call] for call in theirs if call in self.partners)
            own.update(call for call in self.golden.root.walk() if _is_covered(call, self._ignored))
        suspect = Side(self.suspect.root, self.partners, theirs, needs_backward=not self._task.forward_only)
        found = first_unchecked(Side(self.golden.root, self._taken, own), suspect, self.partners, walk.agree)
        if found is None:
            return None
        role, call = found
        lack = "could not be compared" if call in self.partners or call in self._taken else "has no partner"
        return (
            f"The {role}'s {call.name} {lack}, and no later comparison covers its result. "
            "Pair it with --map, or leave it out with --ignore."
        )

    def _follow_overflow(self, result: StepResult) -> None:
        exchanges = [
            Exchange(call.name, call.op, call.collective, any_broken(sent(call)), any_broken(call.outputs))
            for call in self.calls
            if call.collective
        ]
        # A receive that does not block has its NaN only after it returns.
        while exchanges and not ((last := exchanges[-1]).sends or last.receives or last.kind is Collective.RECEIVE):
            exchanges.pop()
        result.exchanges = exchanges
        first = next((found for found in self.walk.findings if found.error == math.inf), None)
        if first and first.kind in (JumpKind.COLLECTIVE, JumpKind.WEIGHTS):
            result.arrival = first.call.name
        elif first and first.kind is not JumpKind.DATA:
            result.origin = first.culprit(None)
        elif not first and (made := overflow_origin(self.suspect.root)):
            if made[0].collective:
                result.arrival = made[0].name
            else:
                result.origin = ErrorJump(made[0], JumpKind.OVERFLOW, math.inf, 0.0, of_overflow(*made)).culprit(None)

    def _graph(self) -> Graph:
        walk, status = self.walk, self.status
        graph, calls = graph_of(self.suspect, {found.call for found in self.walk.findings})
        errors = {**walk.errors, **{found.call: found.error for found in walk.findings}} if self.golden else {}
        expected = {found.call: found.expected for found in walk.findings}
        graph.overlays = {
            "status": dict(enumerate(map(status.__getitem__, calls))),
            "error": {index: errors[call] for index, call in enumerate(calls) if call in errors},
            "expected": {index: expected[call] for index, call in enumerate(calls) if call in expected},
        }
        return graph

    def _fill_in(self, result: StepResult) -> None:
        walk = self.walk
        result.graph = self._graph() if self._task.with_graph else Graph()
        overflows = {}
        if walk.overflows or not self.golden:
            overflows = {call.name: level for call in self.calls if (level := overflow_level(call))}
        result.details["overflows"] = {level: [n for n, at in overflows.items() if at == level] for level in LEVELS}
        if overflows:
            counts = Counter(overflows.values())
            result.notes.append(f"Overflow levels: {', '.join(f'{counts[level]} {level}' for level in LEVELS)}.")
        for found in self._ignored_findings[:3]:
            result.notes.append(f"Ignored, as asked: {found.call.name} introduces {percent(found.error)}.")
        if self._alignment and self.golden:
            self._describe_alignment(result, self._alignment, self.golden.root)
            self._describe_evidence(result)
        for role, tree in (("golden", self.golden), ("suspect", self.suspect)):
            if tree and tree.reordered:
                result.notes.append(f"The {role}'s records are not in the order of the calls, so that was inferred.")
        result.notes += self._inferred
        if not self.suspect.finished:
            result.not_compared.append("the rest of the step, which was not recorded")

    def _describe_alignment(self, result: StepResult, alignment: Alignment, golden: Call) -> None:
        unmatched = {
            "suspect": _outermost(self.suspect.root, self.partners),
            "golden": _outermost(golden, self._taken),
        }
        result.details["unmatched"] = {side: [call.name for call in calls] for side, calls in unmatched.items()}
        result.details["renamed"] = renamed = alignment.renamed()
        for side, calls in unmatched.items():
            forward = {call.module for call in calls if call.kind == MODULE and not call.backward}
            modules = [(c.module or c.op) if c.module in forward else c.name for c in calls if c.kind == MODULE]
            others = [call.name for call in calls if call.kind != MODULE]
            parts = list(dict.fromkeys(modules))[:MOST_LISTED]
            parts += others if len(others) < 2 else [f"{others[0]} and {counted(len(others) - 1, 'other call')}"]
            result.not_compared += [f"the {side}'s {part}, unmatched" for part in parts]
        if inheriting := sum(not call.children and self.status[call] == NOT_COMPARED for call in self.walk.tainted):
            result.not_compared.append(f"{counted(inheriting, 'call')} whose inputs were already wrong")
            result.notes.append(
                "With no golden to run, a second fault shows only if it is much larger than the error before it."
            )
        if self.walk.cancelled and not self.findings:
            result.not_compared.append(
                "the backward pass, from where its gradient cancels out and only rounding is left"
            )
        paths = ((call.module for call in calls) for calls in (golden.walk(), self.calls))
        if unknown_names := self._task.overrides.unknown_names(*paths):
            result.notes.append(f"The layer mapping names what was not recorded: {first_few(unknown_names, 3)}.")
        if pairs := [f"{theirs} with {own}" for theirs, own in renamed.items()]:
            result.notes.append(f"Matched under other names: {first_few(pairs, 3)}.")

    def _describe_evidence(self, result: StepResult) -> None:
        meter, errors = self._meter, self.walk.errors
        if meter.missing_files:
            result.notes.append(
                f"{counted(meter.missing_files, 'tensor')} could not be found, so statistics were used."
            )
        if meter.by_checksum:
            result.notes.append("A checksum gives no size of error, so the sizes here come from statistics.")
        elif meter.by_statistics > meter.by_tensor:
            result.notes.append("Statistics understate errors, and miss a permutation of a tensor's values.")
        result.outputs = self._fitness.outputs
        if result.outputs and all(output.error is not None for output in result.outputs):
            result.output_error = max(output.error or 0.0 for output in result.outputs)
        if not self.walk.findings:
            added = ((error, call) for call, error in self.walk.added.items() if call.kind != GRADIENTS)
            for error, call in sorted(added, key=lambda entry: -entry[0])[:5]:
                where = {"node": call.name, "module": call.module, "operator": call.op, "source": source_of(call)}
                where["golden_module"] = partner.module if (partner := self.partners.get(call)) else None
                step = Step(**where, error=error, expected=errors.get(call, 0.0), precision=self.walk.precision)  # type: ignore[arg-type]
                result.contributors.append(step)


def _is_quantized(root: Call) -> bool:
    return any(
        integer_bits(call.precision)
        or (call.detail and (call.detail.quantization or any(slot.detail.levels for slot in call.parameters)))
        for call in root.walk()
    )


def _outermost(parent: Call, matched: dict[Call, Call] | set[Call]) -> list[Call]:
    """The calls with no partner, leaving out those inside one of them."""
    found = []
    for call in parent.children:
        if call not in matched:
            found.append(call)
        if call.children and (call in matched or any(inner in matched for inner in call.walk())):
            found += _outermost(call, matched)
    return found


def _is_covered(call: Call, ignored: Ignored) -> bool:
    return bool(ignored.patterns) and ignored.covers(
        Node(call.name, call.op, (), (), tuple((call.module or "").split(".")))
    )
