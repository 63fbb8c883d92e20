"""The layers whose definition is one call of NumPy.

Compiling a layer takes OpenVINO longer than most take to run, and a product's weights would be slow to send to it.
Each function gets the layer's settings and inputs. It returns None for a case that it leaves to OpenVINO.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from layerglass.base.arrays import Array

Settings = Mapping[str, Any]


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda settings, *x: function(*x) if str(settings.get("auto_broadcast")).lower() != "pdpd" else None


def _reduced(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda settings, x, axes: (
        function(x, _axes(axes), keepdims=settings.get("keep_dims", False)) if x.size and axes.size else None
    )


def _axes(axes: Array) -> tuple[int, ...]:
    return tuple(axes.reshape(-1).tolist())


def _matmul(settings: Settings, left: Array, right: Array) -> Array:
    left, right = (
        x.swapaxes(-1, -2) if settings.get(f"transpose_{side}") and x.ndim > 1 else x
        for x, side in ((left, "a"), (right, "b"))
    )
    if left.ndim > 2 == right.ndim and left.size:  # One large product is faster than many small ones.
        return (left.reshape(-1, left.shape[-1]) @ right).reshape(*left.shape[:-1], right.shape[1])
    return left @ right


def _reshape(settings: Settings, x: Array, shape: Array) -> Array | None:
    keeps = settings.get("special_zero")
    sizes = [x.shape[axis] if keeps and not size else size for axis, size in enumerate(_axes(shape))]
    return x.reshape(sizes) if x.size else None


def _squeeze(_: Settings, x: Array, axes: Array | None = None) -> Array:
    return x.squeeze(tuple(at for at in _axes(axes) if x.shape[at] == 1) if axes is not None and axes.size else None)


def _gather(settings: Settings, x: Array, indices: Array, axis: Array) -> Array | None:
    length = x.shape[axis.item()]
    fits = not indices.size or (indices.min() >= -length and indices.max() < length)
    return x.take(indices, axis.item()) if fits and not settings.get("batch_dims") else None


def _broadcast(settings: Settings, x: Array, shape: Array, *_: Array) -> Array | None:
    mode, sizes = str(settings.get("mode", "numpy")).lower(), _axes(shape)
    if mode not in ("numpy", "bidirectional"):
        return None
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, sizes) if mode == "bidirectional" else sizes)


def _slice(_: Settings, x: Array, start: Array, stop: Array, step: Array, axes: Array | None = None) -> Array:
    cuts = [slice(None)] * x.ndim
    for axis, *cut in zip(
        range(start.size) if axes is None else _axes(axes), *map(_axes, (start, stop, step)), strict=True
    ):
        cuts[axis] = slice(*cut)
    return x[tuple(cuts)]


def _range(_: Settings, *ends: Array) -> Array | None:
    return np.arange(*(end.item() for end in ends)) if all(end.dtype.kind == "i" for end in ends) and ends[2] else None


PLAIN_KERNELS: dict[str, Callable[..., Any]] = {
    "Add": _each(np.add),
    "Subtract": _each(np.subtract),
    "Multiply": _each(np.multiply),
    "Divide": _each(lambda x, y: x / y if x.dtype.kind == "f" else None),
    "Sqrt": _each(lambda x: np.sqrt(x) if x.dtype.kind == "f" else None),
    "ReLU": _each(lambda x: np.maximum(x, 0)),
    "Equal": _each(np.equal),
    "NotEqual": _each(np.not_equal),
    "Less": _each(np.less),
    "LessEqual": _each(np.less_equal),
    "Greater": _each(np.greater),
    "GreaterEqual": _each(np.greater_equal),
    "LogicalAnd": _each(np.logical_and),
    "BitwiseAnd": _each(np.bitwise_and),
    "Select": _each(np.where),
    "ReduceMean": _reduced(np.mean),
    "MatMul": _matmul,
    "Convert": lambda _, x: x,  # Every result is cast to the type of its port.
    "ShapeOf": lambda _, x: np.array(x.shape, np.int64),
    "Reshape": _reshape,
    "Transpose": lambda _, x, order: x.transpose(_axes(order) or None),
    "Squeeze": _squeeze,
    "Unsqueeze": lambda _, x, axes: np.expand_dims(x, _axes(axes)),
    "Concat": lambda settings, *parts: np.concatenate(parts, settings["axis"]),
    "Gather": _gather,
    "Broadcast": _broadcast,
    "Slice": _slice,
    "Range": _range,
}
