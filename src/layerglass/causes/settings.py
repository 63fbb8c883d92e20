"""Hypotheses that an operator runs with another setting: an axis, a mode or a switch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from layerglass.base.arrays import widened
from layerglass.causes.scene import Guess, Scene, label
from layerglass.causes.segment import Operation

_AXES = ("axis", "dim", "axes", "dims")
# Settings that ONNX leaves out when they have their default, which comes first here.
_CHOICES: dict[str, dict[str, tuple[Any, ...]]] = {
    "Attention": {"is_causal": (0, 1)},
    "CumSum": {"exclusive": (0, 1), "reverse": (0, 1)},
    "DepthToSpace": {"mode": ("DCR", "CRD")},
    "GRU": {"linear_before_reset": (0, 1)},
    "GridSample": {"align_corners": (0, 1), "padding_mode": ("zeros", "border", "reflection")},
    "LogSoftmax": {"axis": (-1,)},
    "RotaryEmbedding": {"interleaved": (0, 1)},
    "Softmax": {"axis": (-1,)},
    "TopK": {"largest": (1, 0)},
    "Trilu": {"upper": (1, 0)},
}
_KINDS = {
    **dict.fromkeys(_AXES, "axis"),
    **dict.fromkeys(("pads", "padding", "auto_pad", "padding_mode"), "padding"),
    **dict.fromkeys(("training", "training_mode", "train"), "training-mode"),
    "is_causal": "mask",
    "interleaved": "rotary-pairing",
}
_FOURIER = ("fftr2c", "fftc2c", "fftc2r")
_FOURIER_SCALES = ("is not scaled", "is divided by √n", "is divided by n")
_DROPOUTS = ("dropout", "bernoulli")


def other_setting(scene: Scene) -> Iterator[Guess]:
    for operation in (operation for operation in scene.golden.operations if operation.takes_settings):
        own = {name: options[0] for name, options in _CHOICES.get(operation.op, {}).items()} | operation.settings
        for changed in _alternatives(scene, operation, own):
            if operation.family in _FOURIER and not _is_safe_transform(operation, changed):
                continue
            result = scene.golden.result_if({operation: operation.with_settings(changed)})
            theirs, ours = (_listed({name: side.get(name) for name in changed}) for side in (changed, own))
            text = f"{label(operation.op)} has {theirs} where the golden has {ours}."
            if operation.family in _FOURIER and changed.keys() == {"normalization"}:
                theirs, ours = (_FOURIER_SCALES[side["normalization"]] for side in (changed, own))
                text = f"The Fourier transform {theirs} where the golden's {ours}: they differ in norm."
            details = {"golden": {name: own.get(name) for name in changed}, "suspect": changed}
            yield Guess(_KINDS.get(next(iter(changed)), "setting"), text, result, details)


def _is_safe_transform(operation: Operation, changed: dict[str, Any]) -> bool:
    """PyTorch's inner transforms trust their axes and sizes, and wrong ones can kill the process."""
    shape, own = operation.inputs[0].shape, operation.settings["dim"]
    axes = changed.get("dim", own)
    if changed.keys() - {"dim", "normalization", "forward"} or not axes or not all(0 <= x < len(shape) for x in axes):
        return False
    return operation.family != "fftc2r" or shape[axes[-1]] == shape[own[-1]]


def _listed(settings: dict[str, Any]) -> str:
    shown = {name: list(x) if isinstance(x, tuple) else x for name, x in settings.items()}
    return " and ".join(f"the default {name}" if x is None else f"{name}={x}" for name, x in shown.items())


def _alternatives(scene: Scene, operation: Operation, own: dict[str, Any]) -> Iterator[dict[str, Any]]:
    # Steps that only move values differ in their settings between any two right models.
    for counterpart in (other for other in scene.suspect.operations if other.op == operation.op):
        names = sorted(operation.settings.keys() | counterpart.settings.keys())
        changed = {name: counterpart.settings.get(name) for name in names}
        changed = {name: x for name, x in changed.items() if x != operation.settings.get(name)}
        if len(changed) > 1:
            yield from ({name: setting} for name, setting in changed.items())
        if changed:
            yield changed
    rank = operation.inputs[0].ndim if operation.signals[:1] == [0] and operation.works else 0
    for name, setting in own.items():
        if isinstance(setting, bool) and name not in ("keepdim", "transposed", "half_to_float"):
            yield {name: not setting}
        elif name in _AXES and isinstance(setting, int):
            yield from ({name: axis} for axis in range(rank) if axis != setting % rank)
        elif name in _AXES and isinstance(setting, list | tuple) and len(setting) == 1:
            yield from ({name: [axis]} for axis in range(rank) if axis != setting[0] % rank)
        elif name == "diagonal" and isinstance(setting, int):
            yield from ({name: setting + step} for step in (1, -1))
        elif name == "normalization" and operation.family in _FOURIER:
            yield from ({name: other} for other in range(len(_FOURIER_SCALES)) if other != setting)
        elif name == "correction":
            yield {name: 0 if setting in (None, 1) else 1}
        yield from ({name: other} for other in _CHOICES.get(operation.op, {}).get(name, ()) if other != setting)


def training_mode(scene: Scene) -> Iterator[Guess]:
    for operation in scene.golden.operations:
        if operation.family == "batchnorm" and len(operation.inputs) >= 3 and not operation.settings.get("training"):
            x, last = widened(operation.inputs[0]), len(operation.inputs) - 1
            axes = (0, *range(2, x.ndim))
            batch = operation.with_inputs({last - 1: x.mean(axes, np.float64), last: x.var(axes, np.float64)})
            text = "BatchNorm is in training mode: it uses the batch's statistics, not its running ones. Call eval()."
            yield Guess("training-mode", text, scene.golden.result_if({operation: batch}), {"layer": "BatchNorm"})
    drops = [op for op in scene.suspect.operations if op.is_random and any(word in op.family for word in _DROPOUTS)]
    if drops and not any(operation.is_random for operation in scene.golden.operations):
        # A mask that holds the chance of keeping a value everywhere cancels against the rescaling.
        off = {
            op.made: op.inputs[0] if "dropout" in op.family else np.full_like(op.result, op.settings.get("p") or 0.5)
            for op in drops
        }
        text = "Dropout is in training mode: it sets values to zero at random. Call eval()."
        result = scene.suspect.result_if({}, off)
        yield Guess("training-mode", text, result, {"layer": "Dropout"}, reference=scene.golden.result)
