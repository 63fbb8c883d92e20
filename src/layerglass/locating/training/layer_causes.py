"""Causes of a fault in one layer that two recordings of a training step can show."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from layerglass.base.arrays import Array, is_float, widened
from layerglass.base.distance import norm, ratio
from layerglass.base.printing import percent
from layerglass.formats.calls import Call
from layerglass.graph.operators import Op
from layerglass.locating.recorded.jumps import ErrorJump, JumpKind
from layerglass.locating.recorded.measure import JUMP, ErrorMeter, paired, side_by_side
from layerglass.locating.training.findings import figure
from layerglass.locating.training.parameters import fitted
from layerglass.report.result import Cause, Culprit

_SMALLEST_CHANGE = 1e-3


def draws_otherwise(jump: ErrorJump, own: Call | None, is_same_layout: bool) -> bool:
    """Whether a call differs only because the two runs draw other random numbers."""
    theirs = jump.call
    if own is None or jump.kind not in (JumpKind.CALL, JumpKind.RANDOM):
        return False
    rates = _dropout_rate(own), _dropout_rate(theirs)
    if rates[0] is not None and rates[1] is not None and abs(rates[0] - rates[1]) > 0.01:
        return False
    if own.random is None or theirs.random is None:
        return jump.kind is JumpKind.RANDOM
    return own.random != theirs.random or not is_same_layout


def _dropout_rate(call: Call) -> float | None:
    """Dropout scales the elements that it keeps."""
    if call.canonical is not Op.DROPOUT or not (call.inputs and call.outputs):
        return None
    tensors = side_by_side(call.inputs[0], call.outputs[0])
    if tensors is None or not (kept := tensors[1] != 0).any():
        return None
    return 1 - float(np.median(widened(tensors[0])[kept] / widened(tensors[1])[kept]))


def with_cause(culprit: Culprit, jump: ErrorJump, own: Call | None, is_same_layout: bool) -> Culprit:
    found = _cause(own, jump.call, is_same_layout) if own and jump.error < math.inf else None
    if found is None:
        return culprit
    return dataclasses.replace(culprit, explanation=found[1], cause=Cause(kind=found[0], text=found[1], details={}))


def _cause(own: Call, theirs: Call, is_same_layout: bool) -> tuple[str, str] | None:
    rates = _dropout_rate(own), _dropout_rate(theirs)
    if not theirs.backward and rates[0] is not None and rates[1] is not None and abs(rates[0] - rates[1]) > 0.01:
        golden, suspect = (round(rate or 0.0, 2) + 0.0 for rate in rates)
        mode = " Check train() and eval()." * (not golden or not suspect)
        return "dropout", f"Its dropout rate is {suspect:g}, where the golden's is {golden:g}.{mode}"
    pairs = [pair for pair in paired(own.outputs, theirs.outputs) if is_float(pair[0].dtype)]
    tensors = side_by_side(*pairs[0]) if pairs else None
    if tensors is None or tensors[0].size < 4:
        return None
    expected, found = (widened(tensor) for tensor in tensors)
    bias = next((widened(slot.load()) for slot in own.parameters if slot.key == "bias" and slot.load), None)
    if bias is not None and not theirs.backward and bias.shape == expected.shape[-1:]:
        times = _multiple(found - expected, np.broadcast_to(bias, expected.shape))
        if times is not None and times > 0.5 and not is_same_layout:
            return (
                "bias",
                f"Its bias is added {figure(1 + times)} times: on each rank, before their results are summed.",
            )
        if times is not None:
            return "bias", f"Its bias is added {figure(round(1 + times, 3) + 0.0)} times, and the golden's once."
    if (times := _multiple(found - expected, expected)) is not None:
        return "scale", f"Its {'gradient' if theirs.backward else 'result'} is {figure(1 + times)} times the golden's."
    if theirs.canonical is Op.BATCH_NORM and not theirs.backward and _is_in_eval(own) != _is_in_eval(theirs):
        modes = ["its running statistics", "the batch's statistics"][:: 1 if _is_in_eval(theirs) else -1]
        return "training_mode", "It normalizes by {}, and the golden's by {}. Check train() and eval().".format(*modes)
    if theirs.canonical is Op.BATCH_NORM and not theirs.backward and not is_same_layout:
        return (
            "batch_statistics",
            "It normalizes each micro-batch or rank by itself, so another split changes its result.",
        )
    return None


def _is_in_eval(batch_norm: Call) -> bool:
    """Whether its running statistics give the means of its result's channels."""
    held = {slot.key: widened(slot.load()) for slot in batch_norm.parameters if slot.load}
    tensors = side_by_side(batch_norm.inputs[0], batch_norm.outputs[0]) if batch_norm.inputs else None
    if tensors is None or "running_var" not in held or tensors[0].shape[1:2] != held["running_var"].shape:
        return False
    given, found = (np.moveaxis(widened(x), 1, -1).reshape(-1, x.shape[1]) for x in tensors)
    expected = (given - held["running_mean"]) / np.sqrt(held["running_var"] + 1e-5)
    return norm(expected * held.get("weight", 1) + held.get("bias", 0) - found) < 0.02 * norm(found)


def other_buffers(partners: Mapping[Call, Call], noise: float) -> ErrorJump | None:
    """The first module whose buffers differ by more than `noise`, the error of the forward pass, explains."""
    allowed = max(_SMALLEST_CHANGE, JUMP * noise)
    for theirs, own in partners.items():
        pairs = [pair for pair in paired(own.parameters, theirs.parameters) if pair[1].key.startswith("running_")]
        gaps = [(ErrorMeter().error(*pair) or 0.0) * (pair[0].norm or 0.0) for pair in pairs]
        error = ratio(math.hypot(*gaps), math.hypot(*(pair[0].norm or 0.0 for pair in pairs))) if any(gaps) else 0.0
        if allowed < error < math.inf:
            text = (
                f"Its running statistics differ by {percent(error)} although its results agree, so the two models "
                "will differ in evaluation. Check its momentum, and how often it runs."
            )
            return ErrorJump(theirs, JumpKind.CALL, error, allowed, text)
    return None


def _multiple(difference: Array, part: Array) -> float | None:
    difference, part = (x.reshape(-1)[:: x.size // 65536 | 1].astype(np.float64) for x in (difference, part))
    (factor,), left = fitted(difference, [part])
    return factor if left < 0.1 * norm(difference) else None
