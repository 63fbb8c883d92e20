"""Hypotheses that an attention mask is missing, in whole or in part, or is read otherwise."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from layerglass.base.arrays import Array, dtype_name, widened
from layerglass.base.distance import MASKED_BELOW
from layerglass.causes.heads import find_attention
from layerglass.causes.scene import Guess, Scene
from layerglass.causes.segment import Operation
from layerglass.graph.operators import Op, Setting
from layerglass.runtimes.dataflow import Dataflow

_READERS = (Op.ADD, Op.WHERE, Op.MASKED_FILL, Op.ADD_MATMUL, Op.ATTENTION)
_TOP_LEFT = "The causal mask is aligned to the first key (top left), so it hides the cache from the new tokens."


def other_mask(scene: Scene) -> Iterator[Guess]:
    yield from _causal_flag(scene)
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
                    width = {"golden": _window(seen)} if "window" in how else {}
                    yield Guess("mask", text, result, {"mask": how, **width})
            if mask.dtype != bool:
                result = scene.golden.result_if({operation: operation.with_inputs({position: seen})})
                text = "The mask's ones and zeros are added to the scores as they are, so that it hides nothing."
                yield Guess("mask", text, result, {"mask": "added as ones and zeros"})


def _causal_flag(scene: Scene) -> Iterator[Guess]:
    """With more keys than queries, a kernel's own causal mask may start at the first key."""
    for operation in scene.suspect.operations:
        if operation.canonical is Op.ATTENTION and operation.setting(Setting.CAUSAL) and operation.inputs[0].ndim == 4:
            rows, columns = (x.shape[2] for x in operation.inputs[:2])
            if rows < columns and (own := find_attention(scene.golden)) and own.keys.shape[2] == columns:
                top_left = own._replace(bias=np.where(np.tri(rows, columns, dtype=bool), 0, -np.inf).astype(np.float32))
                result = scene.golden.result_if({}, {own.last.made: top_left.result().reshape(own.last.result.shape)})
                text = f"{_TOP_LEFT} Pass a mask in place of {operation.name_of(Setting.CAUSAL)}."
                yield Guess("mask", text, result, {"mask": "top left"})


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
        yield from _other_reach(seen, keys & causal)
        if rows < columns:
            yield "top left", _TOP_LEFT, keys & np.tri(rows, columns, dtype=bool)
        yield "no padding", "The mask is causal but does not hide the padding; the golden's hides it.", causal
        yield "not causal", "The mask hides the padding but is not causal; the golden's is.", keys
        ahead = np.tri(rows, columns, columns - rows + 1, bool)
        yield "off by one", "The causal mask is off by one: each position sees the next.", keys & ahead
    else:
        yield "causal", "The mask is causal where the golden's is not.", seen & causal
    yield "transposed", "The mask is transposed: it hides queries where the golden's hides keys.", seen.swapaxes(-1, -2)


def _window(seen: Array) -> int | None:
    """How many positions a causal mask shows at most. None if it shows them all."""
    width = int(seen.sum(-1).max())
    return width if width < seen.shape[-1] else None


def _other_reach(seen: Array, earlier: Array) -> Iterator[tuple[str, str, Array]]:
    """For a causal mask: how far back it shows. `earlier` is all that comes before each query and is no padding."""
    rows, columns = seen.shape[-2:]
    back = np.arange(columns - rows, columns)[:, None] - np.arange(columns)
    window = int(np.where(seen, back, 0).max()) + 1
    if np.array_equal(seen, earlier):
        for size in (2**power for power in range(1, (window - 1).bit_length())):
            yield "window", f"The mask has a sliding window of {size}; the golden's has none.", earlier & (back < size)
    elif np.array_equal(seen, earlier & (back < window)):
        if window + 1 == columns:
            text = (
                f"The mask shows {columns} positions where the golden's sliding window is {window}. "
                "That is the whole input, so the window is one too wide or missing."
            )
            yield "wider window", text, earlier
        yield "no window", f"The mask shows all earlier positions; the golden's has a window of {window}.", earlier
        for size in (window + 1, window - 1, 2 * window, 2 * window + 1, window // 2):
            yield (
                "window",
                f"The sliding window is {size} wide where the golden's is {window}.",
                earlier & (back < size),
            )
    else:
        # In packed sequences, each query sees from the start of its own sequence on.
        starts = seen.argmax(-1)
        is_packed = ((starts[..., 1:] == starts[..., :-1]) | (starts[..., 1:] == back[1:, 0])).all()
        if is_packed and np.array_equal(seen, earlier & (np.arange(columns) >= starts[..., None])):
            text = "The mask lacks the golden's boundaries between packed sequences or chunks."
            yield "no boundaries", text, earlier
        yield "wider", "The mask shows all earlier positions; the golden's shows only some.", earlier


def empty_rows(scene: Scene) -> Iterator[Guess]:
    """True if nothing else in the suspect's result is NaN once those rows give zeros."""
    suspect = scene.suspect
    for operation in (op for op in suspect.operations if op.canonical is Op.SOFTMAX):
        scores, shares = widened(operation.inputs[0]), widened(operation.result)
        empty = (scores == -np.inf).all(-1)
        if not empty.any() or not np.array_equal(empty, np.isnan(shares).any(-1)):
            continue
        text = f"Softmax gives NaN in {int(empty.sum()):,} rows that are masked entirely, and so are all -Inf"
        if overflow := next((op for op in suspect.operations if op.step < operation.step and _overflows(op)), None):
            dtype = dtype_name(overflow.result.dtype)
            text += f": the mask plus a negative score overflows {dtype} in {overflow.name}. Fill the mask in instead"
        result = suspect.result_if({}, {operation.made: np.nan_to_num(shares)})
        details = {"node": operation.name, "overflows": overflow is not None}
        yield Guess("masked-row", f"{text}.", result, details, reference=np.nan_to_num(widened(suspect.result)))


def _overflows(operation: Operation) -> bool:
    if operation.canonical not in (Op.ADD, Op.SUB) or not np.isneginf(widened(operation.result)).any():
        return False
    return all(np.isfinite(widened(x)).all() for x in operation.inputs)
