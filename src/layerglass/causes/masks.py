"""Hypotheses that an attention mask is missing, in whole or in part, or is read otherwise."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.distance import MASKED_BELOW
from layerglass.causes.scene import Guess, Scene
from layerglass.graph.operators import Op
from layerglass.runtimes.dataflow import Dataflow

_READERS = (Op.ADD, Op.WHERE, Op.MASKED_FILL, Op.ADD_MATMUL, Op.ATTENTION)


def other_mask(scene: Scene) -> Iterator[Guess]:
    for operation in scene.golden.operations:
        if (op := operation.canonical) not in _READERS:
            continue
        for position in operation.positions(_may_be_mask):
            mask = operation.inputs[position]
            if mask.dtype == bool:
                hides = op is Op.MASKED_FILL or (op is Op.WHERE and 1 not in operation.signals)
                seen = mask != hides
            else:
                seen = widened(mask) > MASKED_BELOW
            if seen.all():
                continue
            for how, text, other in _misreadings(seen):
                if other.shape == seen.shape and not np.array_equal(other, seen):
                    tensor = other != hides if mask.dtype == bool else np.where(other, 0, mask.min())
                    result = scene.golden.result_if({operation: operation.with_inputs({position: tensor})})
                    yield Guess("mask", text, result, {"mask": how})
            if mask.dtype != bool:
                result = scene.golden.result_if({operation: operation.with_inputs({position: seen})})
                text = "The mask's ones and zeros are added to the scores as they are, so that it hides nothing."
                yield Guess("mask", text, result, {"mask": "added as ones and zeros"})


def _may_be_mask(flow: Dataflow, value: int) -> bool:
    kind_fits = (flow.real[value] and not flow.is_complex(value)) or flow.values[value].dtype == "bool"
    return kind_fits and not flow.signal[value] and flow.sizes[value] > 1


def _misreadings(seen: Array) -> Iterator[tuple[str, str, Array]]:
    yield "missing", "The suspect applies no mask where the golden does.", np.ones_like(seen)
    yield "inverted", "The mask is inverted: it hides what the golden's shows.", ~seen
    if seen.ndim < 2 or seen.shape[-2] < 2:
        return
    rows, columns = seen.shape[-2:]
    keys = np.broadcast_to(seen.any(-2, keepdims=True), seen.shape)
    causal = np.broadcast_to(np.tri(rows, columns, columns - rows, bool), seen.shape)
    if not (seen & ~causal).any():
        if (keys & causal != seen).any():  # The golden's is narrower still, as a sliding window is.
            yield "no window", "The mask shows all earlier positions; the golden's shows only some.", keys & causal
        yield "no padding", "The mask is causal but does not hide the padding; the golden's hides it.", causal
        yield "not causal", "The mask hides the padding but is not causal; the golden's is.", keys
        ahead = np.tri(rows, columns, columns - rows + 1, bool)
        yield "off by one", "The causal mask is off by one: each position sees the next.", keys & ahead
    else:
        yield "causal", "The mask is causal where the golden's is not.", seen & causal
    yield "transposed", "The mask is transposed: it hides queries where the golden's hides keys.", seen.swapaxes(-1, -2)
