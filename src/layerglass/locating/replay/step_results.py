"""The status and the error of each of the suspect's steps after a replay, and the culprits among them."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from typing import Any

from layerglass.base.arrays import FLOAT32_FLOOR
from layerglass.base.printing import counted, percent
from layerglass.graph import ABSENT, Graph, Node, Value
from layerglass.graph.scopes import common_scope
from layerglass.locating.anchors import Anchor
from layerglass.locating.overrides import Ignored
from layerglass.locating.replay.faults import Fault
from layerglass.locating.replay.log import ReplayLog
from layerglass.locating.replay.merging import merge
from layerglass.locating.replay.nonfinite import count_broken
from layerglass.report.result import Culprit, Step
from layerglass.report.status import CULPRIT, IGNORED, NOT_COMPARED, VERIFIED

CONTRIBUTORS = 5


class StepResults:
    def __init__(self, log: ReplayLog, ignored: Ignored) -> None:
        self._log = log
        self._suspect = suspect = log.replay.suspect
        self._status = [NOT_COMPARED] * len(suspect.steps)
        self._measured: dict[int, Anchor] = {}
        for anchor in sorted((*log.replay.anchors.values(), *log.closing), key=lambda anchor: anchor.counterpart):
            if anchor.verifies or anchor.blames:
                self._verify(anchor)
        # A check on a mask or a shape only picks the steps that follow, and those were compared.
        for step in suspect.cone([guard for guard in suspect.trace.guards if not suspect.signal[guard]], (), True):
            self._status[step] = VERIFIED
        for step in suspect.cone(suspect.trace.guards, log.replay.taken):
            if not any(suspect.real[made] for made in suspect.outputs_of(step)):
                self._status[step] = VERIFIED
        self.waived = [found for found in log.faults if ignored.covers(suspect.steps[found.step], found.scope)]
        self.faults = [found for found in log.faults if not any(found is other for other in self.waived)]
        self.groups = merge(suspect, self.faults)
        """One for each culprit."""
        for step, node in enumerate(suspect.steps):
            if ignored.covers(node):
                self._status[step] = IGNORED
        for faults, status in ((self.waived, IGNORED), (self.faults, CULPRIT)):
            for step in (step for fault in faults for step in (fault.step, *fault.region)):
                self._status[step] = status

    def _verify(self, anchor: Anchor) -> None:
        suspect, taken = self._suspect, self._log.replay.taken
        steps, stack = [], [anchor.counterpart]
        while stack:
            value = stack.pop()
            step = suspect.producer[value]
            if (
                step != ABSENT
                and self._status[step] == NOT_COMPARED
                and (value == anchor.counterpart or value not in taken)
            ):
                self._status[step] = VERIFIED
                steps.append(step)
                stack.extend(suspect.reads[step])
        working = sorted(step for step in steps if suspect.works[step] and suspect.signal[suspect.outputs_of(step)[0]])
        weighted = [step for step in working if any(map(suspect.is_matrix, suspect.reads[step]))]
        if steps and anchor.verifies:
            self._measured[(weighted or working or steps[:1])[-1]] = anchor

    @property
    def rounds(self) -> bool:
        """Some step differs by more than float32 would."""
        return any(anchor.error > FLOAT32_FLOOR and anchor.precision != "float32" for anchor in self._measured.values())

    @property
    def precisions(self) -> list[str]:
        counts = Counter(anchor.precision for anchor in self._measured.values() if anchor.error > FLOAT32_FLOOR)
        return [name for name, _ in counts.most_common() if name != "float32"]

    def summed_rounding(self) -> float:
        """The output error to expect if the steps' rounding errors neither grow nor fade on their way."""
        exact = self._suspect.is_float32 and self._log.replay.golden.is_float32  # A tolerance lets more through.
        return math.hypot(*(min(a.error, FLOAT32_FLOOR) if exact else a.error for a in self._measured.values()))

    def coverage(self) -> float:
        unseen = sum(count for _, count in self._suspect.trace.skipped)
        known = sum(status in (VERIFIED, CULPRIT) for status in self._status)
        return known / (len(self._status) + unseen) if self._status else 1.0

    def culprits(self) -> list[Culprit]:
        return [self._culprit(group) for group in self.groups]

    def contributors(self) -> list[Step]:
        """The steps without a fault that have the largest errors of their own."""
        ranked = sorted(self._measured.items(), key=lambda entry: -entry[1].error)
        worst: dict[str, tuple[int, Anchor]] = {}
        for step, anchor in ranked:  # Each call of a decoder repeats the names.
            if anchor.error and self.is_verified(step):
                worst.setdefault(self._suspect.steps[step].name, (step, anchor))
        steps = list(worst.values())[:CONTRIBUTORS]
        return [
            dataclasses.replace(self.step(step, anchor.error, anchor.precision), expected=anchor.expected)
            for step, anchor in steps
        ]

    def is_verified(self, step: int) -> bool:
        return self._status[step] == VERIFIED

    def step(self, step: int, error: float, precision: str) -> Step:
        """A step whose error is all rounding."""
        replay, node = self._log.replay, self._suspect.steps[step]
        anchor = self._measured.get(step)
        made = [anchor.counterpart] if anchor else self._suspect.outputs_of(step)
        partner = next((replay.golden.node_of(replay.taken[value]) for value in made if value in replay.taken), None)
        golden_scope = partner.scope if partner else ()
        # A quantizer writes nodes without their module, which the golden still knows.
        where = self._where(step, node.scope if node.scope or self._suspect.trace.scopes_are_calls else golden_scope)
        golden_module = ".".join(golden_scope) or None
        return Step(**where, error=error, expected=error, precision=precision, golden_module=golden_module)

    def not_compared(self) -> list[str]:
        suspect = self._suspect
        steps = [step for step, status in enumerate(self._status) if status == NOT_COMPARED]
        missing = [suspect.steps[step] for step in steps if step in suspect.used_steps]
        parts = []
        if missing:
            scope = ".".join(common_scope([node.scope for node in missing]))
            place = f" in {scope}" if scope else ""
            start = f"from {missing[0].name} on" if missing[1:] else missing[0].name
            parts.append(f"{counted(len(missing), 'operator')}{place}, {start}")
        if unused := [suspect.steps[step] for step in steps if step not in suspect.used_steps]:
            example = f"such as {unused[0].name}" if unused[1:] else unused[0].name
            parts.append(f"{counted(len(unused), 'operator')} whose values reach no output, {example}")
        return parts + [part for part, _ in suspect.trace.skipped]

    def notes(self) -> list[str]:
        log, suspect = self._log, self._suspect
        notes = []
        for group in merge(suspect, self.waived)[:3]:
            notes.append(
                f"Ignored, as asked: {suspect.steps[group[0].step].name} introduces {percent(group[0].error)}."
            )
        if flipped := [node.name for counterpart in log.flipped if (node := suspect.node_of(counterpart))]:
            notes.append(
                f"Rounding changed a nearly tied choice at {flipped[0]}; the golden followed the suspect's choice."
            )
        if log.excused_padding:
            notes.append("The models differ at padded positions, which are left out of the errors.")
        if not log.breaks and (step := self._harmless_breakage()) is not None:
            node = suspect.steps[step]
            notes.append(f"{node.name} ({node.op}) makes NaN or Inf that the golden lacks; here it does no harm.")
        return notes

    def graph(self, blank: bool) -> Graph:
        """Holds on to no tensor and no file. If `blank`, it claims nothing of any step."""
        source = self._suspect.trace.graph
        nodes = [Node(n.name, n.op, n.inputs, n.outputs, n.scope, n.domain, source=n.source) for n in source.nodes]
        values = [Value(v.name, v.dtype, v.shape, v.constant, auxiliary=v.auxiliary) for v in source.values]
        measured: dict[int, Anchor | Fault] = {**self._measured, **{f.step: f for f in self._log.faults[::-1]}}
        overlays: dict[str, dict[int, Any]] = {
            "status": dict(enumerate(self._status)),
            "error": {step: entry.error for step, entry in measured.items()},
            "expected": {step: entry.expected for step, entry in measured.items()},
        }
        if blank:
            overlays = {"status": dict.fromkeys(range(len(nodes)), NOT_COMPARED), "error": {}, "expected": {}}
        return dataclasses.replace(source, nodes=nodes, values=values, overlays=overlays)

    def _harmless_breakage(self) -> int | None:
        suspect, taken = self._suspect, self._log.replay.taken
        for step, status in enumerate(self._status):
            made = [value for value in suspect.outputs_of(step) if suspect.signal[value] and value not in taken]
            if status == VERIFIED and suspect.works[step] and any(count_broken(suspect, value) for value in made):
                reads = [read for read in suspect.reads[step] if suspect.real[read] and suspect.sizes[read]]
                if not any(suspect.sketch(read).norm == float("inf") or count_broken(suspect, read) for read in reads):
                    return step
        return None

    def _where(self, step: int, scope: tuple[str, ...] | None = None, piece: Node | None = None) -> dict[str, Any]:
        node = piece or self._suspect.steps[step]
        module = ".".join(node.scope if scope is None else scope)
        known = module or self._suspect.trace.scopes_are_calls  # The root module's path is empty.
        return {"node": node.name, "module": module if known else None, "operator": node.op, "source": node.source}

    def _golden_module(self, fault: Fault) -> str | None:
        golden = self._log.replay.golden
        node = fault.golden_piece or next((node for node in golden.steps if node.name == fault.golden_node), None)
        return ".".join(node.scope) if node and (node.scope or golden.trace.scopes_are_calls) else None

    def _culprit(self, group: list[Fault]) -> Culprit:
        first, steps = group[0], self._suspect.steps
        start = self._suspect.trace.backward_from
        return Culprit(
            **self._where(first.step, first.scope, first.piece),
            error=first.error,
            expected=first.expected,
            precision=first.precision,
            explanation=first.explanation,
            stage="backward" if start is not None and first.step >= start else "forward",
            golden_node=first.golden_piece.name if first.golden_piece else first.golden_node,
            golden_module=self._golden_module(first),
            region=[steps[step].name for step in sorted({first.step, *first.region})],
            repeats=list(
                dict.fromkeys(steps[f.step].name for f in group if steps[f.step].name != steps[first.step].name)
            ),
        )
