"""Recognizes, by its values, a step that writes new entries into a cache."""

from __future__ import annotations

import contextlib

import numpy as np

from layerglass.base.arrays import widened
from layerglass.graph.operators import Op
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import StepError


def only_stores(flow: Dataflow, step: int) -> bool:
    """Its result is one input with some elements replaced by another's, at given indices, as a scatter's is."""
    made, reads = flow.outputs_of(step), flow.reads[step]
    real = sorted((read for read in reads if flow.real[read]), key=lambda read: -flow.sizes[read])
    least = 2 if flow.trace.calls else 3  # A decoder may copy its whole cache into a buffer, with no indices.
    if flow.canonical[step] is not Op.OTHER or len(made) != 1 or len(real) != 2 or len(reads) < least:
        return False
    if flow.shapes[real[0]] != flow.shapes[made[0]] or not flow.sizes[made[0]] >= flow.sizes[real[1]] > 1:
        return False
    with contextlib.suppress(StepError):
        before, entries, after = (widened(flow.tensor(value)) for value in (*real, made[0]))
        changed = after[after != before]
        return bool(changed.size and np.isin(changed, entries).all())
    return False
