"""Hypotheses that a normalization follows another formula."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, dtype_name, roundoff, widened
from layerglass.base.distance import relative_error
from layerglass.causes.numbers import scalars
from layerglass.causes.scene import Guess, Scene
from layerglass.causes.segment import Operation
from layerglass.graph.operators import Op


class Formula(NamedTuple):
    centred: bool
    unbiased: bool
    outside: bool
    """Epsilon is added to the root, not under it."""

    def apply(self, x: Array, epsilon: float) -> Array:
        x = x - x.mean(-1, keepdims=True) if self.centred else x
        variance = np.square(x).sum(-1, keepdims=True) / (x.shape[-1] - self.unbiased)
        return x / (np.sqrt(variance) + epsilon if self.outside else np.sqrt(variance + epsilon))


_FORMULAS = [Formula(*choices) for choices in itertools.product((True, False), (False, True), (False, True))]
_MOST_PARTS = 64
_WORDS = (
    ("does not subtract the mean (RMSNorm)", "subtracts the mean (LayerNorm)"),
    ("divides the variance by n", "divides the variance by n - 1"),
    ("adds epsilon under the root", "adds epsilon after the root"),
)


def other_formula(scene: Scene) -> Iterator[Guess]:
    epsilon = next((scalar.value for scalar in scalars(scene.golden) if scalar.role == "epsilon"), None)
    if epsilon is None:
        return
    for value, last in scene.golden.spans():
        x = widened(scene.golden.tensor(value))
        whole = last.canonical in (Op.LAYER_NORM, Op.RMS_NORM) and value == last.node.inputs[0]
        if x.ndim < 1 or x.shape[-1] < 2 or not (whole or last.canonical in (Op.MUL, Op.DIV)):
            continue
        close = max(2e-6, 3 * roundoff(dtype_name(last.result.dtype)))
        row = (0,) * (x.ndim - 1)
        errors = {
            f: relative_error(last.result[row], _affine(f.apply(x[row], epsilon), last, whole)) for f in _FORMULAS
        }
        own = next((formula for formula in _FORMULAS if errors[formula] <= close), None)
        if own is None:
            continue
        for other in sorted(_FORMULAS, key=lambda f: sum(a != b for a, b in zip(f, own, strict=True)))[1:]:
            changed = [index for index in range(3) if other[index] != own[index]]
            theirs, ours = (" and ".join(_WORDS[i][formula[i]] for i in changed) for formula in (other, own))
            tensor = _affine(other.apply(x, epsilon), last, whole)
            result = scene.golden.result_if({}, {last.made: tensor})
            text = f"The normalization {theirs}, where the golden {ours}."
            yield Guess("normalization", text, result, {"golden": own._asdict(), "suspect": other._asdict()})
        width = x.shape[-1]
        for parts in (parts for parts in range(2, min(width // 2, _MOST_PARTS) + 1) if width % parts == 0):
            tensor = _affine(own.apply(x.reshape(-1, width // parts), epsilon).reshape(x.shape), last, whole)
            text = (
                f"The normalization takes its statistics from each of {parts} parts of {width // parts} channels, "
                f"where the golden takes them from all {width}, as when they are not reduced over ranks or heads."
            )
            yield Guess("normalization", text, scene.golden.result_if({}, {last.made: tensor}), {"parts": parts})
        return


def _affine(normalized: Array, last: Operation, whole: bool) -> Array:
    parameters = [widened(x) for x in last.inputs[1:] if whole and x is not None and x.shape == normalized.shape[-1:]]
    scaled = normalized * parameters[0] if parameters else normalized
    return scaled + parameters[1] if parameters[1:] else scaled
