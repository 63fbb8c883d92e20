"""Hypotheses about the conventions of padding, pooling and resizing."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from layerglass.base.arrays import Array, as_numbers, dtype_name, roundoff, widened
from layerglass.base.distance import gain, relative_error
from layerglass.causes.resizing import RESIZES
from layerglass.causes.scene import Guess, Scene
from layerglass.causes.segment import Operation
from layerglass.causes.settings import fixing_setting
from layerglass.graph.operators import Op, Setting

Widths = list[tuple[int, int]]

_FILLINGS = {"constant": "zeros", "reflect": "a reflection", "edge": "the edge values", "wrap": "the opposite edge"}
_REDUCTIONS: dict[str, Any] = {"average": np.mean, "sum": np.sum, "maximum": np.max, "minimum": np.min}
_POOLS = (Op.MAX_POOL, Op.POOL)
_MOST_PADDINGS = 27


def other_padding(scene: Scene) -> Iterator[Guess]:
    for operation in scene.golden.operations:
        is_max = operation.canonical is Op.MAX_POOL
        is_window = is_max or (operation.canonical is Op.CONV and not operation.setting(Setting.TRANSPOSED))
        if is_window and (key := operation.name_of(Setting.PADDING)) and (own := _widths(operation)):
            unpadded = {key: [0] * len(operation.setting(Setting.PADDING))}
            for padded, text, details in _paddings(_channels_first(operation, operation.inputs[0]), own, is_max):
                changed = operation.with_inputs({0: _as_laid_out(operation, padded)}, unpadded)
                result = scene.golden.result_if({operation: changed})
                yield Guess("padding", f"{operation.label} {text}.", result, details)
        elif operation.canonical is Op.PAD and operation.signals[:1] == [0]:
            yield from _other_pad(scene, operation)


def _channels_first(operation: Operation, tensor: Array) -> Array:
    return np.moveaxis(widened(tensor), -1, 1) if operation.setting(Setting.CHANNELS_LAST) else widened(tensor)


def _as_laid_out(operation: Operation, tensor: Array) -> Array:
    return np.moveaxis(tensor, 1, -1) if operation.setting(Setting.CHANNELS_LAST) else tensor


def _widths(operation: Operation) -> Widths:
    rank = operation.inputs[0].ndim - 2
    pads = operation.setting(Setting.PADDING) or [0]
    pads = pads if len(pads) == 2 * rank else _per_axis(pads, rank) * 2
    return list(zip(pads[:rank], pads[rank:], strict=True)) if any(pads) and len(pads) == 2 * rank else []


def _per_axis(setting: Sequence[int], rank: int) -> list[int]:
    return list(setting) * (rank // len(setting))


def _paddings(
    x: Array, own: Widths, for_max: bool = False, filling: str = "constant"
) -> Iterator[tuple[Array, str, dict[str, Any]]]:
    def padded(widths: Widths, mode: Any, lowest: bool) -> Array:
        whole = [(0, 0)] * (x.ndim - len(widths)) + widths
        return np.pad(x, whole, constant_values=-np.inf) if lowest else np.pad(x, whole, mode)

    totals = [sum(width) for width in own]
    starts = sorted(itertools.product(*(range(total + 1) for total in totals)), key=lambda start: len(set(start)))
    for start in starts[:_MOST_PADDINGS]:
        widths = [(before, total - before) for before, total in zip(start, totals, strict=True)]
        if widths != own:
            before = [width[0] for width in own]
            same = all(0 <= ours - theirs <= 1 for ours, theirs in zip(before, start, strict=True))
            text = f"pads {list(start)} before the first row and column where the golden pads {before}"
            text = text.replace("the first row and column", "the start") if len(own) != 2 else text
            text += ", as TensorFlow's SAME padding does" if same and len(set(start)) == 1 else ""
            details = {"golden": before, "suspect": list(start), "uniform": len(set(itertools.chain(*own))) == 1}
            yield padded(widths, filling, for_max), text, details
    for mode, words in _FILLINGS.items():
        if for_max or mode != filling:
            ours = "-Inf" if for_max else _FILLINGS[filling]
            text = f"pads with {words} where the golden pads with {ours}"
            yield padded(own, mode, False), text, {"golden": ours, "suspect": words}


def _other_pad(scene: Scene, operation: Operation) -> Iterator[Guess]:
    x, y = as_numbers(operation.inputs[0]), as_numbers(operation.result)
    totals = [after - before for before, after in zip(x.shape, y.shape, strict=True)]
    if min(totals) < 0 or not any(totals):
        return
    totals = totals[next(axis for axis, total in enumerate(totals) if total) :]
    for start in itertools.islice(itertools.product(*(range(total + 1) for total in totals)), 200):
        own = [(before, total - before) for before, total in zip(start, totals, strict=True)]
        for mode in _FILLINGS:
            if np.array_equal(np.pad(x, [(0, 0)] * (x.ndim - len(own)) + own, mode), y):  # type: ignore[call-overload]
                for padded, text, details in _paddings(x, own, filling=mode):
                    result = scene.golden.result_if({}, {operation.made: padded})
                    yield Guess("padding", f"{scene.operator} {text}.", result, details)
                return


def other_pooling(scene: Scene) -> Iterator[Guess]:
    for operation in scene.golden.operations:
        if operation.signals[:1] != [0] or scene.backward:
            continue
        if operation.canonical in _POOLS and operation.setting(Setting.KERNEL_SIZE):
            yield from _other_of(scene, operation, "pooling", "Pooling takes", _poolings(operation))
        elif operation.canonical in (*_POOLS, Op.REDUCE_MEAN, Op.REDUCE_SUM, Op.REDUCE_MAX):
            yield from _other_of(scene, operation, "pooling", "The reduction takes", _reductions(operation))


def other_divisor(scene: Scene) -> Iterator[Guess]:
    """An average divides each window's sum by one number, where the golden divides by the window's size."""
    for operation in scene.golden.operations:
        if operation.canonical is Op.POOL and operation.setting(Setting.KERNEL_SIZE) and not scene.backward:
            sums = _poolings(operation).get("the sum", lambda: np.zeros(0))()
            if operation.made == scene.golden.target and sums.shape == operation.result.shape:
                factor = gain(sums, scene.suspect.result)
                if factor > 0 and (divisor := round(1 / factor)) > 1:
                    text = f"Pooling divides the sum of every window by {divisor}, unlike the golden."
                    yield Guess("pooling", text, sums / divisor, {"divisor": divisor})


def other_resize(scene: Scene) -> Iterator[Guess]:
    for operation in scene.golden.operations:
        if operation.canonical is Op.RESIZE and not scene.backward:
            x, shape = widened(operation.inputs[0]), operation.result.shape
            variants = {name: functools.partial(resize, x, shape) for name, resize in RESIZES.items()}
            guesses = list(_other_of(scene, operation, "resize", "Resizing is", variants))
            if any(" or " in guess.text and scene.remaining(guess.result) <= scene.noise for guess in guesses):
                yield from fixing_setting(scene)  # The suspect's own settings say more than these values do.
            yield from guesses


def other_size(scene: Scene) -> Iterator[Guess]:
    """The sizes meet again after a later step, such as a global pooling."""
    resizes = ([op for op in side.operations if op.canonical is Op.RESIZE] for side in (scene.golden, scene.suspect))
    for own, theirs in zip(*resizes, strict=False):
        before, sizes = own.inputs[0].shape, [list(op.result.shape[2:]) for op in (own, theirs)]
        if before == theirs.inputs[0].shape and sizes[0] != sizes[1] and not scene.backward:
            result = scene.golden.result_if({}, {own.made: theirs.result})
            factors = [
                " and ".join(dict.fromkeys(f"{new / old:.4g}" for new, old in zip(size, before[2:], strict=True)))
                for size in sizes
            ]
            text = (
                f"Resizing scales {list(before[2:])} by {factors[1]} to {sizes[1]}, "
                f"where the golden scales it by {factors[0]} to {sizes[0]}."
            )
            yield Guess("resize", text, result, {"golden": sizes[0], "suspect": sizes[1]})


def _other_of(
    scene: Scene, operation: Operation, kind: str, verb: str, variants: Mapping[str, Callable[[], Array]]
) -> Iterator[Guess]:
    results = {name: tensor for name, make in variants.items() if (tensor := make()).size == operation.result.size}
    close = max(1e-5, 3 * roundoff(dtype_name(operation.result.dtype)))
    left = dict(results)

    def take_equal(tensor: Array, close: float) -> list[str]:
        names = [name for name, other in left.items() if relative_error(tensor, other) <= close]
        for name in names:
            del left[name]
        return names

    own = take_equal(operation.result, close)
    while own and left:
        tensor = next(iter(left.values()))
        names = take_equal(tensor, 1e-6) or [left.popitem()[0]]
        result = scene.golden.result_if({}, {operation.made: tensor.reshape(operation.result.shape)})
        ours, theirs = _either(own), _either(names)
        yield Guess(
            kind, f"{verb} {theirs}, where the golden's is {ours}.", result, {"golden": ours, "suspect": theirs}
        )


def _either(names: list[str]) -> str:
    """Rules can agree at the sizes at hand, as nearest and linear do for one pixel. Names one of each family."""
    families: dict[str, str] = {}
    for name in names:
        families.setdefault(name.removeprefix("the ").split()[0].rstrip(","), name)
    return " or ".join(families.values())


def _poolings(operation: Operation) -> dict[str, Callable[[], Array]]:
    x, made = (_channels_first(operation, tensor) for tensor in (operation.inputs[0], operation.result))
    rank = x.ndim - 2
    kernel = _per_axis(operation.setting(Setting.KERNEL_SIZE), rank)
    strides = _per_axis(operation.setting(Setting.STRIDE, [1]) or kernel, rank)
    if len(kernel) != rank:
        return {}
    widths = [(0, 0), (0, 0), *(_widths(operation) or [(0, 0)] * rank)]
    axes = tuple(range(-rank, 0))
    # Where the number of windows is rounded up, the last one hangs over the padding.
    reaches = [(count - 1) * s + k for count, s, k in zip(made.shape[2:], strides, kernel, strict=True)]
    overhang = [(0, 0), (0, 0)]
    overhang += [(0, max(r - n - sum(w), 0)) for r, n, w in zip(reaches, x.shape[2:], widths[2:], strict=True)]

    def windows(tensor: Array, filling: float, beyond: float) -> Array:
        tensor = np.pad(np.pad(tensor, widths, constant_values=filling), overhang, constant_values=beyond)
        views = sliding_window_view(tensor, kernel, tuple(range(2, x.ndim)))
        return views[(slice(None), slice(None), *(slice(None, None, stride) for stride in strides))]

    def average(padding: bool, beyond: bool) -> Array:
        return windows(x, 0, 0).sum(axes) / windows(np.ones_like(x[:1, :1]), padding, beyond).sum(axes)

    padded, overhangs = any(map(any, widths)), any(map(any, overhang))
    variants: dict[str, Callable[[], Array]] = {
        "the maximum": lambda: windows(x, -np.inf, -np.inf).max(axes),
        "the sum": lambda: windows(x, 0, 0).sum(axes),
    }
    if overhangs:
        variants["the average, dividing the last windows by the whole kernel though they overhang"] = lambda: average(
            True, True
        )
    counted = ", counting the padding" + " but not the overhang" * overhangs if padded else ""
    variants["the average" + (counted or ", not counting the overhang" * overhangs)] = lambda: average(True, False)
    if padded:
        variants["the average, not counting the padding"] = lambda: average(False, False)
    return {name: lambda make=make: _as_laid_out(operation, make()) for name, make in variants.items()}  # type: ignore[misc]


def _reductions(operation: Operation) -> dict[str, Callable[[], Array]]:
    x, size = as_numbers(operation.inputs[0]), operation.result.size
    subsets = (axes for count in range(1, 4) for axes in itertools.combinations(range(x.ndim), count))
    variants: dict[str, Callable[[], Array]] = {}
    for axes in subsets:
        if all(x.shape[axis] > 1 for axis in axes) and np.prod([x.shape[axis] for axis in axes]) * size == x.size:
            for name, function in _REDUCTIONS.items():
                variants[f"the {name} over the axes {list(axes)}"] = functools.partial(function, x, axes)
    return variants
