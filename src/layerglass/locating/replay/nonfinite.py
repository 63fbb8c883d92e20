"""Traces NaN and Inf to the step that first makes them."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.distance import MASKED_BELOW
from layerglass.graph import ABSENT
from layerglass.runtimes.dataflow import Dataflow


def count_broken(flow: Dataflow, value: int) -> int:
    """How many elements are NaN or Inf, aside from the -Inf that a mask leaves."""
    if not flow.real[value] or not flow.sizes[value] or math.isfinite(flow.sketch(value).norm):
        return 0
    tensor = widened(flow.numbers(value))
    broken = count_unusable(tensor)
    step = flow.producer[value]
    if flow.signal[value] and step != ABSENT and not _reads_mask(flow, step):
        broken += int(np.count_nonzero(tensor == -math.inf))
    return broken


def count_unusable(tensor: Array) -> int:
    """NaN and +Inf, which no mask holds."""
    return int(tensor.size - np.count_nonzero(widened(tensor) < math.inf))


def first_broken(flow: Dataflow, steps: Iterable[int]) -> int | None:
    """The step, among these or before them, whose output is broken although its inputs are not."""
    value = next((made for step in steps for made in flow.outputs_of(step) if count_broken(flow, made)), None)
    while value is not None:
        step = flow.producer[value]
        makers = (read for read in flow.reads[step] if flow.producer[read] != ABSENT)
        value = next((read for read in makers if count_broken(flow, read)), None)
        if value is None:
            return step
    return None


def _reads_mask(flow: Dataflow, step: int) -> bool:
    node = flow.steps[step]
    if any(isinstance(setting, float) and setting < MASKED_BELOW for setting in node.attributes.values()):
        return True
    reads = [read for read in flow.reads[step] if flow.real[read] and flow.sizes[read]]
    return any(flow.sketch(read).extreme and _is_like_mask(widened(flow.numbers(read))) for read in reads)


def _is_like_mask(tensor: Array) -> bool:
    """A mask's values lie far below all others, where large activations thin out gradually."""
    masked = tensor < MASKED_BELOW
    return bool(masked.any() and tensor[masked].max() < -4 * np.abs(tensor[~masked]).max(initial=0))
