"""Hypotheses that the suspect applies another activation function, one too many or one too few."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, dtype_name, roundoff, widened
from layerglass.base.distance import relative_error
from layerglass.base.printing import number
from layerglass.causes.scene import Guess, Scene
from layerglass.causes.segment import Operation, Segment
from layerglass.graph.operators import Op
from layerglass.locating.replay.descriptions import describe_breakage
from layerglass.locating.replay.nonfinite import first_broken

_SAMPLE = 512
_GELUS = ("the exact GELU", "the tanh approximation of GELU")  # 16 bits cannot tell them apart.


@functools.cache
def _normal_table() -> tuple[Array, Array]:
    points = np.linspace(-8, 8, 16_001)
    return points, np.array([0.5 * math.erfc(-point / math.sqrt(2)) for point in points.tolist()])


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _leaky(slope: float) -> Callable[[Array], Array]:
    return lambda x: np.where(x > 0, x, slope * x)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "ReLU": lambda x: np.maximum(x, 0),
    "ReLU6": lambda x: x.clip(0, 6),
    "the exact GELU": lambda x: x * np.interp(x, *_normal_table()),
    "the tanh approximation of GELU": lambda x: 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x))),
    "QuickGELU": lambda x: x * _sigmoid(1.702 * x),
    "SiLU": lambda x: x * _sigmoid(x),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Hardswish": lambda x: x * (x / 6 + 0.5).clip(0, 1),
    "Sigmoid": _sigmoid,
    "Hardsigmoid with the slope 1/6": lambda x: (x / 6 + 0.5).clip(0, 1),
    "Hardsigmoid with the slope 0.2": lambda x: (x / 5 + 0.5).clip(0, 1),
    "Tanh": np.tanh,
    "Hardtanh": lambda x: x.clip(-1, 1),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "SELU": lambda x: 1.0507009873 * np.where(x > 0, x, 1.6732632423 * np.expm1(x)),
    "squared ReLU": lambda x: np.square(np.maximum(x, 0)),
    "the absolute value": np.abs,
    **{f"LeakyReLU with the slope {slope}": _leaky(slope) for slope in (0.01, 0.1, 0.2, 0.3)},
}


class Applied(NamedTuple):
    name: str
    argument: Array
    last: Operation


def other_activation(scene: Scene) -> Iterator[Guess]:
    for own in applied(scene.golden):
        held = [one.name for one in applied(scene.suspect)]
        sample = _sample(own.argument)
        text = f"The suspect has no activation where the golden applies {own.name}."
        missing = Guess("activation", text, _with(scene, own, lambda x: x), {"golden": own.name, "suspect": None})
        # After a logarithm, say, several functions give the same broken values. The suspect shows which it applies.
        if not held and scene.judgement.error == math.inf:
            yield missing
        for name in _likeliest_first(scene):
            # A function that leaves all these values as they are is named only if the suspect is seen to apply it.
            is_idle = name not in held and relative_error(sample, ACTIVATIONS[name](sample)) <= scene.noise
            if name != own.name and not is_idle:
                shown = "GELU, exact or not," if scene.rounds and name in _GELUS and own.name not in _GELUS else name
                text = f"The activation is {shown} where the golden uses {own.name}."
                result = _with(scene, own, ACTIVATIONS[name])
                yield Guess("activation", text, result, {"golden": own.name, "suspect": shown.rstrip(",")})
        yield missing


def sigmoid_for_softmax(scene: Scene) -> Iterator[Guess]:
    """Routers score their experts with either."""
    for segment, reference in ((scene.golden, None), (scene.suspect, scene.golden.result)):
        for operation in segment.operations:
            if operation.canonical is Op.SOFTMAX and (operation.result >= 0).all() and not scene.backward:
                own, theirs = ("softmax", "sigmoid")[:: 1 if reference is None else -1]
                result = segment.result_if({operation: lambda inputs: _sigmoid(widened(inputs[0]))})
                text = f"The activation is {theirs} where the golden uses {own}."
                yield Guess("activation", text, result, {"golden": own, "suspect": theirs}, reference)


def extra_activation(scene: Scene) -> Iterator[Guess]:
    own, theirs = widened(scene.golden.result), widened(scene.suspect.result)
    what = "gradient" if scene.backward else "result"
    low, high = float(theirs.min()), float(theirs.max())
    cuts = own.min() < low and (theirs == low).sum() > 1, own.max() > high and (theirs == high).sum() > 1
    quantized = scene.suspect.target in scene.suspect.flow.trace.grids or "int" in scene.judgement.precision
    if not quantized and not scene.backward:
        held = [one.name for one in applied(scene.suspect)]
        for name in _likeliest_first(scene):
            if name == "Hardtanh" and name not in held and not all(cuts):
                continue  # Only one of its bounds was seen.
            if scene.remaining(ACTIVATIONS[name](_sample(own)), _sample(theirs)) <= 10 * scene.noise:
                text = f"The suspect applies {name} where the golden has no activation."
                yield Guess("activation", text, ACTIVATIONS[name](own), {"golden": None, "suspect": name})
    flow = scene.suspect.flow
    broken = first_broken(flow, (operation.step for operation in scene.suspect.operations))
    if broken is not None and -math.inf < low < high < math.inf:
        text = f"{describe_breakage(flow, broken)} A later step clips them, which hides that."
        yield Guess("overflow", text, own.clip(low, high), {"node": flow.steps[broken].name})
    if any(cuts) and low < high:
        bounds = [
            f"{side} {number(x)}" for side, x, cut in zip(("below", "above"), (low, high), cuts, strict=True) if cut
        ]
        reach = f"the golden's goes from {own.min():.4g} to {own.max():.4g}"
        text = f"{scene.operator} {'saturates' if quantized else 'clips'} the {what} {' and '.join(bounds)}; {reach}."
        details = {"range": [low, high], "seen": [float(own.min()), float(own.max())]}
        yield Guess("saturation" if quantized else "clip", text, own.clip(low, high), details)


def _with(scene: Scene, own: Applied, function: Callable[[Array], Array]) -> Array | None:
    if own.last.made == scene.golden.target:
        sampled = scene.remaining(function(_sample(own.argument)), _sample(scene.suspect.result))
        if sampled > 10 * scene.noise:
            return None
    return scene.golden.result_if({own.last: lambda _: function(own.argument)})


def _likeliest_first(scene: Scene) -> list[str]:
    """Two functions can agree on all the recorded values, as ReLU and ReLU6 often do."""
    return list(dict.fromkeys([*(one.name for one in applied(scene.suspect)), *ACTIVATIONS]))


def _sample(tensor: Array) -> Array:
    return widened(tensor.reshape(-1)[:: tensor.size // _SAMPLE | 1]).astype(np.float64)


def applied(segment: Segment) -> Iterator[Applied]:
    """Activations are told by their values, so that it does not matter how many operators spell one."""
    covered: set[int] = set()
    for value, last in segment.spans():
        if last.step in covered or not last.works:
            continue
        x, y = _sample(segment.tensor(value)), _sample(last.result)
        close = max(2e-6, 3 * roundoff(dtype_name(last.result.dtype)))
        names = [name for name, function in ACTIVATIONS.items() if relative_error(y, function(x)) <= close]
        if names[1:] or (names and np.array_equal(x, y)):
            probe = np.resize(np.linspace(-9, 9, 101, dtype=np.float32), last.result.shape)
            if (probed := segment.value_if(last.made, {}, {value: probe})) is not None:
                errors = {name: relative_error(_sample(probed), ACTIVATIONS[name](_sample(probe))) for name in names}
                names = sorted((name for name in names if errors[name] <= 2 * close), key=errors.__getitem__)
        if names:
            covered.update(segment.flow.cone([last.made], {value}))
            yield Applied(names[0], widened(segment.tensor(value)), last)
