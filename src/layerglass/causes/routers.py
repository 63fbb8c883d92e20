"""Hypotheses about the weights that a mixture of experts gives to the experts that it has chosen."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from layerglass.base.arrays import widened
from layerglass.causes.scene import Guess, Scene
from layerglass.causes.segment import Segment
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.runtimes.dataflow import Dataflow


def other_expert_weights(scene: Scene) -> Iterator[Guess]:
    if scene.backward:
        return
    sides = (
        (scene.suspect, scene.golden.result, "does not scale", "does"),
        (scene.golden, None, "scales", "does not"),
    )
    for segment, reference, theirs, own in sides:
        for value in _chosen_weights(segment):
            weights = widened(segment.tensor(value))
            if weights.size and weights.min() >= 0:
                text = (
                    f"The suspect {theirs} the top {weights.shape[-1]} weights of each row to a sum of one, where the "
                    f"golden {own}, as when only one router renormalizes its chosen experts."
                )
                result = segment.result_if({}, {value: weights / weights.sum(-1, keepdims=True)})
                yield Guess("router", text, result, {"renormalizes": reference is None}, reference)


def _chosen_weights(segment: Segment) -> list[int]:
    flow = segment.flow
    values = [segment.target, *(read for operation in segment.operations for read in flow.reads[operation.step])]
    return [value for value in dict.fromkeys(values) if flow.real[value] and _is_chosen(flow, value)]


def _is_chosen(flow: Dataflow, value: int) -> bool:
    """A few values of each row, picked by indices that were computed from the signal, as the top k are."""
    step = flow.producer[value]
    if step == ABSENT or not flow.signal[value] or len(flow.shapes[value]) < 2 or flow.canonical[step] is Op.MAX_POOL:
        return False
    beside = [*flow.outputs_of(step), *flow.reads[step]]
    by_index = any(
        flow.signal[other] and "int" in (flow.values[other].dtype or "") and flow.shapes[other] == flow.shapes[value]
        for other in beside
        if not flow.real[other]
    )
    rows = [flow.shapes[read] for read in flow.reads[step] if flow.real[read]]
    return by_index and any(np.prod(shape) > flow.sizes[value] for shape in rows)
