"""Hypotheses that an operator runs with another setting: an axis, a mode or a switch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from layerglass.base.arrays import widened
from layerglass.causes.scene import Guess, Scene
from layerglass.causes.segment import Operation
from layerglass.graph.operators import Op, Setting

_KINDS = {
    Setting.AXIS: "axis",
    Setting.PADDING: "padding",
    Setting.PADDING_MODE: "padding",
    Setting.TRAINING: "training-mode",
    Setting.CAUSAL: "mask",
    Setting.INTERLEAVED: "rotary-pairing",
}
_OPERATOR_KINDS = {Op.RESIZE: "resize", Op.POOL: "pooling"}
_FOURIER_SCALES = ("is not scaled", "is divided by √n", "is divided by n")


def other_setting(scene: Scene) -> Iterator[Guess]:
    for operation in (operation for operation in scene.golden.operations if operation.takes_settings):
        own = {name: x for name, x in operation.defaults.items() if not isinstance(x, float)} | operation.settings
        for changed in _alternatives(scene, operation, own):
            first = next(iter(changed))
            meaning = operation.table.setting(first)
            result = scene.golden.result_if({operation: operation.with_settings(changed)})
            theirs, ours = (_listed({name: side.get(name) for name in changed}) for side in (changed, own))
            text = f"{operation.label} has {theirs} where the golden has {ours}."
            if operation.canonical is Op.FFT and meaning is Setting.FFT_NORM and len(changed) == 1:
                theirs, ours = (_FOURIER_SCALES[side[first]] for side in (changed, own))
                text = f"The Fourier transform {theirs} where the golden's {ours}: they differ in norm."
            details = {"golden": {name: own.get(name) for name in changed}, "suspect": changed}
            yield Guess(_KINDS.get(meaning, "setting"), text, result, details)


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
        meaning = operation.table.setting(name)
        if isinstance(setting, bool) and meaning not in (
            Setting.RESULT_FORM,
            Setting.TRANSPOSED,
            Setting.CHANNELS_LAST,
        ):
            yield {name: not setting}
        elif meaning is Setting.AXIS and isinstance(setting, int):
            yield from ({name: axis} for axis in range(rank) if axis != setting % rank)
        elif meaning is Setting.AXIS and isinstance(setting, list | tuple) and len(setting) == 1:
            yield from ({name: [axis]} for axis in range(rank) if axis != setting[0] % rank)
        elif meaning is Setting.DIAGONAL and isinstance(setting, int):
            yield from ({name: setting + step} for step in (1, -1))
        elif meaning is Setting.FFT_NORM and operation.canonical is Op.FFT:
            yield from ({name: other} for other in range(len(_FOURIER_SCALES)) if other != setting)
        elif meaning is Setting.CORRECTION:
            yield {name: 0 if setting in (None, 1) else 1}
        if not isinstance(setting, float):  # `other_number` tries those.
            yield from ({name: other} for other in operation.choices.get(name, ()) if other != setting)


def fixing_setting(scene: Scene) -> Iterator[Guess]:
    """For a setting that only the suspect's operator has."""
    for operation in scene.suspect.operations:
        held = operation.defaults | operation.settings
        for name, options in operation.choices.items():
            for other in (other for other in options if other != held[name] and not isinstance(other, float)):
                result = scene.suspect.result_if({operation: operation.with_settings({name: other})})
                text = f"{operation.label} has {name}={held[name]}; with {name}={other} it gives the golden's result."
                details = {"golden": {name: other}, "suspect": {name: held[name]}}
                kind = _OPERATOR_KINDS.get(operation.canonical, _KINDS.get(operation.table.setting(name), "setting"))
                yield Guess(kind, text, result, details, reference=scene.golden.result)


def other_statistics(scene: Scene) -> Iterator[Guess]:
    """One side normalizes with running statistics, and the other with those of its input."""
    for segment, other in ((scene.golden, scene.suspect), (scene.suspect, scene.golden)):
        trains = any(_has_running_statistics(op) and op.setting(Setting.TRAINING) for op in other.operations)
        for operation in filter(_has_running_statistics, segment.operations):
            if operation.setting(Setting.TRAINING):
                continue
            x, last = widened(operation.inputs[0]), len(operation.inputs) - 1
            within = tuple(range(2, x.ndim))
            # An InstanceNorm may run as a BatchNorm on a batch of one, so only a larger batch tells them apart.
            for axes in ((0, *within), within) if within and len(x) > 1 else ((0, *within),):
                mean, variance = (f(x, axes, np.float64, keepdims=True) for f in (np.mean, np.var))
                running = [widened(operation.inputs[i]).reshape(-1, *[1] * len(within)) for i in (last - 1, last)]
                epsilon = operation.setting(Setting.EPSILON, 1e-5)
                moved = (x - mean) * np.sqrt((running[1] + epsilon) / (variance + epsilon)) + running[0]
                result = segment.result_if({operation: operation.with_inputs({0: moved})})
                of_batch = 0 in axes and len(x) > 1
                source = "the batch's statistics" if of_batch else "each input's own statistics"
                if segment is scene.suspect:
                    text = f"The normalization uses running statistics where the golden uses {source}."
                    yield Guess("statistics", text, result, {"suspect": "running"}, reference=scene.golden.result)
                elif trains:
                    layer = "BatchNorm" if of_batch else "The normalization"
                    text = f"{layer} is in training mode: it uses {source}, not its running ones. Call eval()."
                    yield Guess("training-mode", text, result, {"layer": "BatchNorm" if of_batch else "normalization"})
                else:
                    text = f"The normalization uses {source} where the golden uses running ones."
                    yield Guess("statistics", text, result, {"golden": "running"})


def _has_running_statistics(operation: Operation) -> bool:
    """They are its last two inputs. Where it has only two besides the signal, those may be its gain and bias."""
    if operation.canonical is not Op.BATCH_NORM:
        return False
    count = sum(x is not None for x in operation.inputs)
    return count > 3 or (count == 3 and not operation.setting(Setting.TRAINING))


def training_mode(scene: Scene) -> Iterator[Guess]:
    drops = [op for op in scene.suspect.operations if op.is_random and op.canonical in (Op.DROPOUT, Op.BERNOULLI)]
    if drops and not any(operation.is_random for operation in scene.golden.operations):
        # A mask that holds the chance of keeping a value everywhere cancels against the rescaling.
        kept = {op: np.full_like(op.result, op.setting(Setting.PROBABILITY) or 0.5) for op in drops}
        off = {op.made: op.inputs[0] if op.canonical is Op.DROPOUT else kept[op] for op in drops}
        text = "Dropout is in training mode: it sets values to zero at random. Call eval()."
        # A mask of flags cannot hold that chance, so there the rescaling is left out.
        flagged = {op.node.scope for op in drops if op.result.dtype == bool}
        scalings = [op for op in scene.suspect.operations if op.canonical is Op.DIV and op.node.scope in flagged]
        result = scene.suspect.result_if({op: lambda inputs: inputs[0] for op in scalings}, off)
        yield Guess("training-mode", text, result, {"layer": "Dropout"}, reference=scene.golden.result)
