"""Compares the forward and backward passes of one step: the stages `data`, `forward`, `loss` and `backward`."""

from __future__ import annotations

import dataclasses
import functools
import math
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR, is_float, roundoff
from layerglass.base.printing import counted, percent
from layerglass.formats.calls import GRADIENTS, MODULE, Call, CallTree, Part, Sides
from layerglass.formats.registry import no_garbage_collection
from layerglass.locating.recorded.comparison import StepComparison
from layerglass.locating.recorded.jumps import ErrorJump, JumpKind
from layerglass.locating.recorded.measure import ErrorMeter, paired
from layerglass.locating.recorded.step_result import StepResult, Task
from layerglass.locating.training import batches
from layerglass.locating.training.batches import Batch, Matching, Overlap
from layerglass.locating.training.findings import fault
from layerglass.locating.training.layer_causes import draws_otherwise, other_buffers, with_cause
from layerglass.locating.training.layouts import PairedBatch, pooled_batch
from layerglass.locating.training.loss import LossResult, judge_loss
from layerglass.locating.training.recomputation import remove_recomputation
from layerglass.report.result import Cause, Culprit
from layerglass.report.status import CULPRIT, VERIFIED


@dataclass(frozen=True, slots=True)
class PassesTask:
    task: Task
    """It has the place and the user's options. Its own parts are not read."""
    golden: dict[int, Part]
    suspect: dict[int, Part]

    def of_paired_trees(self) -> Task:
        """For whatever shows the calls side by side."""
        return dataclasses.replace(self.task, suspect=functools.partial(_paired_sides, self), golden=None)


@dataclass(slots=True)
class PassesResult:
    layers: StepResult
    ranks: list[int]
    faults: list[Culprit] = field(default_factory=list)
    """Those of the first stage that has any."""
    position: int = 0
    """Of the first fault, among the step's calls."""
    data_differs: bool = False
    has_computed_inputs: bool = False
    """They may be the output of a model: they get a gradient, or several models take turns."""
    losses: list[LossResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubt: str | None = None
    parted: str | None = None
    """Why the two runs' tensors differ from here on by more than rounding, although that is no fault."""
    has_calls: bool = True
    is_same_layout: bool = True
    is_compiled: bool = False
    errors: dict[str, float] = field(default_factory=dict)
    """The largest in each stage."""
    precision: str = "float32"
    twins: tuple[dict[int, int], dict[int, int]] = field(default_factory=lambda: ({}, {}))
    digests: tuple[set[int], set[int]] = field(default_factory=lambda: (set(), set()))
    """Of each run's samples."""
    renamed: dict[str, str] = field(default_factory=dict)


def compare_passes(task: PassesTask) -> PassesResult:
    with no_garbage_collection(), np.errstate(all="ignore"):
        return _Passes(task).judged()


def _paired_sides(task: PassesTask) -> Sides:
    with np.errstate(all="ignore"):
        return _Passes(task).sides


class _Passes:
    def __init__(self, task: PassesTask) -> None:
        self._task = task.task
        self._result = result = PassesResult(StepResult(task.task.place), list(task.suspect))
        trees = [{rank: part().suspect for rank, part in side.items()} for side in (task.golden, task.suspect)]
        every = [[b for rank, tree in side.items() for b in batches.batches_of(tree, rank)] for side in trees]
        repeats = [[remove_recomputation(batch) for batch in side] for side in every]
        self._redrawn = None if any(jump for _, jump in repeats[0]) else next((j for _, j in repeats[1] if j), None)
        calls = (call for side in every for batch in side for top in batch.calls for call in (top, *top.walk()))
        result.is_compiled = any(call.detail and call.detail.compiled for call in calls)
        result.has_calls = all(every)
        self._batches = [batches.without_twins(side) for side in every]
        for twins, digests, side in zip(result.twins, result.digests, self._batches, strict=True):
            twins.update({twin.rank: batch.rank for batch in side for twin in batch.twins})
            rows = (row for batch in side if batches.has_values([batch]) for row in batches.rows_of(batch))
            digests.update(zlib.crc32(row.tobytes()) for row in rows)
        tops = [call for batch in every[1] for call in batch.calls if call.kind == MODULE]
        is_floats = any(batch.samples and is_float(batch.samples.dtype) for batch in every[1])
        firsts = {batch.calls[0].module for batch in every[1]}
        takes_gradient = any(call.backward and call.outputs and call.module in firsts for call in tops)
        result.has_computed_inputs = is_floats and (takes_gradient or len(firsts) > 1)
        self._data_fault: Culprit | None = None
        overlaps = self._overlaps() if result.has_calls else []
        # A weight's gradient is that of a whole pass, and checkpointing and compiling move it about in the tree.
        same_passes = all(_count_gradients(o.golden) == _count_gradients(o.suspect) for o in overlaps)
        self._recomputes = any(is_repeated for side in repeats for is_repeated, _ in side)
        with_gradients = same_passes and not result.is_compiled and not self._recomputes
        ids: dict[Any, int] = {}
        self._paired = [PairedBatch(overlap, self._task.overrides, with_gradients, ids) for overlap in overlaps]
        result.is_same_layout &= all(batch.is_plain for batch in self._paired)
        for batch in self._paired:
            self._data_fault = self._data_fault or _other_inputs(batch)
            result.renamed |= batch.alignment.renamed()
            if loss := judge_loss(batch):
                result.losses.append(loss)
                if loss.fault:
                    batch.drop_backward()
                elif loss.factor and abs(loss.factor - 1) > min(loss.spread, max(FLOAT32_FLOOR, 2 * loss.error)):
                    batch.scale_backward(loss.factor)
        golden, suspect = (self._tree(side, trees[side]) for side in (0, 1))
        self.sides = Sides(suspect, golden)

    def _overlaps(self) -> list[Overlap]:
        golden, suspect = self._batches
        matching = batches.match_batches(golden, suspect)
        trained = [[batch for batch in side if batch.has_backward] for side in self._batches]
        if not matching.is_whole and all(trained):  # One run may validate with gradients on.
            golden, suspect = trained
            matching = matching if trained == self._batches else batches.match_batches(golden, suspect)
        if not matching.overlaps and not batches.has_values([*golden, *suspect]):
            self._result.is_same_layout = False
            pooled = pooled_batch(golden, suspect), pooled_batch(suspect, golden)
            counts = [sum(b.samples.shape[0] for b in side if b.samples) for side in (golden, suspect)]
            if len({batch.samples.size if batch.samples else 0 for batch in pooled}) == 1:
                return [Overlap(*pooled)]
            if counts[0] == counts[1]:
                self._result.parted = "The batches are padded differently, which only a capture with tensors can undo."
                return []
            matching = Matching([], 0, (counts[0], counts[1]))
        if not matching.is_whole:
            self._data_fault = _other_samples(matching, suspect)
            return [] if matching.overlaps or len(golden) != len(suspect) else list(map(Overlap, golden, suspect))
        return matching.overlaps

    def _tree(self, side: int, trees: dict[int, CallTree]) -> CallTree:
        first = next(iter(trees.values()))
        tops = [call for batch in self._paired for call in batch.roots[side].children]
        root = Call("step", MODULE, "step", "", children=tops) if self._paired else first.root
        names: Counter[str] = Counter()
        for call in root.walk():  # One batch may be in several overlaps, and each rank has the same names.
            names[call.name] += 1
            call.name += f" ({names[call.name]})" * (names[call.name] > 1)
        return CallTree(root, first.format, all(tree.finished for tree in trees.values()))

    def judged(self) -> PassesResult:
        result = self._result
        found = StepComparison(dataclasses.replace(self._task, suspect=lambda: self.sides, golden=None))
        result.layers = found.result()
        result.layers.findings = []
        if not self._paired and not self._data_fault:
            result.layers.coverage = 0.0
            return result
        result.precision, result.doubt = found.walk.precision, found.facts.doubt
        # A backward call that passes nothing on, as an embedding's, shows in the gradients of its weights.
        ends = [found.status[call] for call in found.calls if not call.children and (call.outputs or not call.backward)]
        result.layers.coverage = sum(status in (VERIFIED, CULPRIT) for status in ends) / (len(ends) or 1)
        for call, error in found.walk.errors.items():
            if call.kind == GRADIENTS:
                continue
            stage = "backward" if call.backward else "forward"
            result.errors[stage] = max(result.errors.get(stage, 0.0), error)
            result.precision = (
                max(result.precision, call.precision or "float32", key=roundoff) if error else result.precision
            )
        if result.losses:
            result.errors["loss"] = max(loss.error for loss in result.losses)
        if self._data_fault:
            result.faults, result.data_differs = [self._data_fault], True
        else:
            result.errors["data"] = 0.0
            result.faults = self._faults(found)
        return result

    def _faults(self, found: StepComparison) -> list[Culprit]:
        result = self._result
        jumps = [jump for jump in found.findings if jump.kind is not JumpKind.COLLECTIVE]
        forward = [jump for jump in jumps if not jump.call.backward and not jump.in_backward]
        loss = next((loss for loss in result.losses if loss.fault), None)
        result.position = found.calls.index(jumps[0].call) if jumps and jumps[0].call in found.calls else 0
        if forward and (reason := self._no_fault(forward[0], found)):
            result.parted, forward, jumps = reason, [], []
            loss = loss if loss and loss.on_own_inputs else None
        # A model that computes its own loss has those operators among its calls.
        is_in_loss = loss and loss.output_error is not None and loss.output_error <= FLOAT32_FLOOR
        if forward and not (is_in_loss and all(jump.kind is JumpKind.CALL for jump in forward)):
            kept = (
                forward[:1] if forward[0].kind is not JumpKind.CALL else [j for j in forward if j.kind is JumpKind.CALL]
            )
            firsts = {jump.call.module or jump.call.name: jump for jump in reversed(kept)}  # Each batch has the call.
            return [self._culprit(jump, found) for jump in kept if jump in firsts.values()]
        if loss and loss.fault:
            return [loss.fault]
        if self._redrawn:
            culprit = dataclasses.replace(self._redrawn.culprit(self._redrawn.call), stage="backward")
            is_shown = self._redrawn.kind is JumpKind.RANDOM
            cause = Cause(kind="redrawn_dropout", text=culprit.explanation, details={}) if is_shown else None
            return [dataclasses.replace(culprit, cause=cause)]
        return [self._culprit(jump, found) for jump in jumps[:1]] or self._buffer_faults(found)

    def _buffer_faults(self, found: StepComparison) -> list[Culprit]:
        """Running statistics change no training step, but they do change the trained model."""
        result = self._result
        jump = other_buffers(found.partners, result.errors.get("forward", 0.0)) if not result.parted else None
        if jump is None:
            return []
        # Checkpointing updates them twice, and DDP overwrites those of the other ranks.
        if self._recomputes or not result.is_same_layout or result.ranks != [0]:
            result.notes.append(f"{jump.call.module}: {jump.explanation}")
            return []
        cause = Cause(kind="running_statistics", text=jump.explanation, details={})
        return [dataclasses.replace(jump.culprit(found.partners[jump.call]), cause=cause)]

    def _no_fault(self, jump: ErrorJump, found: StepComparison) -> str | None:
        if jump.kind is JumpKind.WEIGHTS and self._task.drifts:
            return "Its weights hold NaN or Inf."
        own = found.partners.get(jump.call)
        if draws_otherwise(jump, own, self._result.is_same_layout):
            name = jump.call.module or jump.call.name
            advice = "Seed both runs alike, or capture" if self._result.is_same_layout else "Capture"
            return (
                f"{name} draws other random numbers, so the passes cannot be compared. {advice} both with --no-dropout."
            )
        return None

    def _culprit(self, jump: ErrorJump, found: StepComparison) -> Culprit:
        own = found.partners.get(jump.call)
        culprit = jump.culprit(own)
        if jump.kind is JumpKind.WEIGHTS:
            return dataclasses.replace(
                culprit, stage="weights", explanation=f"{jump.call.module}: {culprit.explanation}"
            )
        if jump.kind is JumpKind.DATA:
            return dataclasses.replace(culprit, stage="data")
        if jump.call is found.suspect.root:
            return fault("loss" if jump.in_backward else "forward", jump.explanation, jump.error)
        return with_cause(culprit, jump, own, self._result.is_same_layout)


def _count_gradients(batch: Batch) -> int:
    return sum(call.kind == GRADIENTS for top in batch.calls for call in (top, *top.walk()))


def _other_samples(matching: Matching, suspect: Sequence[Batch]) -> Culprit:
    own, theirs = matching.counts
    if theirs < own and (twins := next((batch.twins for batch in suspect if batch.twins), None)):
        text = (
            f"{len(twins) + 1} ranks get the same batch, so the step has {counted(theirs, 'sample')} where the "
            f"golden's has {own:,}. The data is not split among the ranks."
        )
        return fault("data", text, 1 - matching.shared / own, "same_batch")
    if own != theirs:
        text = f"The batch has {counted(theirs, 'sample')} over all ranks and micro-batches, and the golden's {own:,}."
        return fault("data", text, abs(theirs - own) / (own or 1), "batch_size", golden=own, suspect=theirs)
    text = (
        f"The batch holds other data: {theirs - matching.shared:,} of its {theirs:,} samples are not in the golden's."
    )
    return fault("data", text, 1 - matching.shared / (own or 1), "other_data")


def _other_inputs(batch: PairedBatch) -> Culprit | None:
    own, theirs = (next((call for call in root.children if not call.backward), None) for root in batch.roots)
    for golden, suspect in paired(own.inputs, theirs.inputs) if own and theirs else ():
        error = ErrorMeter().error(golden, suspect)
        unit = max(roundoff(golden.dtype), roundoff(suspect.dtype))
        is_exact = not is_float(golden.dtype) and golden.load and suspect.load
        if error and error > (0.0 if is_exact else max(FLOAT32_FLOOR, 2 * unit)):
            amount = f"differs by {percent(error)}" if error < math.inf else "holds NaN or Inf"
            return fault("data", f"The batch holds other data: the model's input {suspect.key!r} {amount}.", error)
    return None
