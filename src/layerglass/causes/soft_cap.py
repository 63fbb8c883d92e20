"""Hypotheses about a soft cap, c * tanh(x / c), on attention scores or logits."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, dtype_name, roundoff, widened
from layerglass.base.distance import gain, relative_error
from layerglass.base.printing import number
from layerglass.causes.activations import applied
from layerglass.causes.number_fit import fit
from layerglass.causes.numbers import scales_scores
from layerglass.causes.scene import Guess, Scene
from layerglass.causes.segment import Operation, Segment
from layerglass.graph.operators import Setting


class _Cap(NamedTuple):
    size: float
    argument: Array
    tanh: Operation
    subject: str


def other_cap(scene: Scene) -> Iterator[Guess]:
    if scene.backward:
        return
    own, theirs = _cap(scene.golden), _cap(scene.suspect)
    if own:
        cap = number(own.size)
        text = f"The suspect has no soft cap on {own.subject}, where the golden has {cap} * tanh(x / {cap})."
        uncapped = scene.golden.result_if({}, {own.tanh.made: own.argument})
        yield Guess("soft-cap", text, uncapped, {"golden": own.size, "suspect": None})
        trial = functools.partial(_capped_at, scene.golden, own)
        shown = [theirs and theirs.size, *(op.setting(Setting.SOFT_CAP) for op in scene.suspect.operations)]
        if found := fit(scene, trial, own.size, next((x for x in shown if x and x != own.size), 0.9 * own.size)):
            text = f"The soft cap on {own.subject} is {found.text} where the golden's is {cap}."
            yield Guess("soft-cap", text, found.result, {"golden": own.size, "suspect": found.value})
    elif theirs:
        text = f"The suspect has a soft cap of {number(theirs.size)} on {theirs.subject}, where the golden has none."
        uncapped = scene.suspect.result_if({}, {theirs.tanh.made: theirs.argument})
        yield Guess("soft-cap", text, uncapped, {"golden": None, "suspect": theirs.size}, scene.golden.result)


def _capped_at(segment: Segment, cap: _Cap, size: float) -> Array | None:
    ratio = size / cap.size
    return segment.result_if({}, {cap.tanh.made: ratio * np.tanh(cap.argument / ratio)}) if size > 0 else None


def _cap(segment: Segment) -> _Cap | None:
    """A tanh whose result is next multiplied by one number above 1."""
    for _, argument, tanh in (one for one in applied(segment) if one.name == "Tanh"):
        for after in segment.operations:
            reads = [segment.flow.source[after.node.inputs[position]] for position in after.signals]
            if after.works and reads == [tanh.made] and after.result.shape == tanh.result.shape:
                size = gain(tanh.result, after.result)
                close = max(2e-6, 3 * roundoff(dtype_name(after.result.dtype)))
                if size > 1 + close and relative_error(after.result, widened(tanh.result) * size) <= close:
                    scores = scales_scores(segment.flow, after, after_product=True)
                    return _Cap(
                        float(f"{size:.4g}"), argument, tanh, "the attention scores" if scores else "this result"
                    )
    return None
