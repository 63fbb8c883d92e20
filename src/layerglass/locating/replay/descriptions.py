"""Says in one sentence what was seen at a faulty step. It is shown where no cause is found."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from layerglass.base.arrays import LARGEST_FLOAT16, widened
from layerglass.base.distance import gain, relative_error
from layerglass.base.printing import percent
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.locating.anchors import Replay
from layerglass.locating.replay.narrowing import Origin
from layerglass.locating.replay.nonfinite import count_broken
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import Kind, StepError


def describe_breakage(suspect: Dataflow, step: int) -> str:
    made = max(suspect.outputs_of(step), key=lambda value: count_broken(suspect, value))
    tensor, node = widened(suspect.numbers(made)), suspect.steps[step]
    what = "NaN" if np.isnan(tensor).any() else "Inf"
    share = f"{count_broken(suspect, made):,} of {tensor.size:,} values"
    if what == "Inf" and suspect.values[made].dtype == "float16":
        with contextlib.suppress(StepError):
            inputs: list[Any] = [suspect.tensor(value) if value != ABSENT else None for value in node.inputs]
            wide = suspect.take(step, inputs, exact=True)[node.outputs.index(made)]
            largest = float(np.abs(wide[np.isfinite(wide)]).max(initial=0))
            if largest > LARGEST_FLOAT16:
                return f"{node.op} overflows float16 in {share}: they reach {largest:.3g}, past {LARGEST_FLOAT16}."
    return f"{node.op} is the first to make {what}, in {share}, where the golden's are finite."


def describe_weight(replay: Replay, origin: Origin, step: int) -> str:
    assert origin.weight is not None
    suspect = replay.suspect
    own, theirs = replay.tensor(origin.weight.value), replay.as_golden(*origin.weight)
    name = suspect.values[suspect.source[origin.weight.counterpart]].name
    op = suspect.steps[step].op
    if own.size == 1:
        return f"{op} uses {float(theirs.item()):.6g} where the golden uses {float(own.item()):.6g}."
    differing = int(np.count_nonzero(np.abs(widened(own) - widened(theirs)) > 0.01 * np.abs(widened(own))))
    extent = f"in {differing:,} of {own.size:,} values" if 0 < differing < own.size / 2 else ""
    extent = extent or _factor(own, theirs) or f"by {percent(relative_error(own, theirs))}"
    partner = replay.golden.values[replay.golden.source[origin.weight.value]].name
    partner = "" if partner in (name, "constant") else f" {partner}"
    return f"The weight {name} differs from the golden's{partner} {extent}, and that alone explains the result of {op}."


def describe_result(replay: Replay, origin: Origin, step: int, working: list[int], has_counterpart: bool) -> str:
    suspect, judgement = replay.suspect, origin.judgement
    op = suspect.steps[step].op
    own, theirs = replay.tensor(origin.pair.value), replay.as_golden(*origin.pair)
    backward = suspect.trace.backward_from is not None and step >= suspect.trace.backward_from
    result = "gradient" if backward else "result"
    extent = _factor(own, theirs) or f"by {percent(judgement.error)}"
    if suspect.canonical[step] is Op.QUANTIZE:
        return f"{op} cuts off more than outliers, which changes the {result} {extent}; check its scale and zero point."
    if suspect.trace.kinds[step] is Kind.SHAPE:
        return f"{op} puts constants in the place of the golden's {result}."
    if not working:
        return f"{op} arranges or selects values differently from the golden, which changes the {result} {extent}."
    subject = op if len(working) == 1 else f"{op}, or one of the {len(working) - 1} operators next to it,"
    subject = subject.replace("one of the 1 operators", "the operator")
    if not has_counterpart:
        return f"{subject} has no counterpart in the golden, and changes the {result} {extent}."
    if not replay.golden.real[origin.pair.value]:
        return f"From the same inputs, {subject} differs from the golden in {np.count_nonzero(own != theirs):,} places."
    return f"From the same inputs, {subject} gives a {result} that differs from the golden's {extent}."


def _factor(own: Any, theirs: Any) -> str:
    factor, error = gain(own, theirs), relative_error(own, theirs)
    if math.isfinite(error) and own.size > 1 and relative_error(widened(own) * factor, theirs) < error / 5:
        return f"by a factor of {factor:.{max(3, 2 - math.floor(math.log10(abs(factor - 1) or 1)))}g}"
    return ""
