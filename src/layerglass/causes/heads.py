"""Hypotheses that attention splits its channels into other heads, or shares keys among other queries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.distance import MASKED_BELOW, gain, relative_error
from layerglass.base.printing import counted
from layerglass.causes.rotations import as_large_as, before_rotation, rotation_between
from layerglass.causes.scene import Guess, Scene
from layerglass.causes.segment import Operation, Segment
from layerglass.graph.operators import Op, Setting

_MOST_SCORES = 1 << 26


class Attention(NamedTuple):
    """Tensors are [batch, heads, positions, channels]. Keys and values may have fewer heads than queries."""

    queries: Array
    keys: Array
    values: Array
    scale: float
    bias: Array | float
    last: Operation

    def result(self) -> Array:
        keys, values = (x.repeat(self.queries.shape[1] // x.shape[1], 1) for x in (self.keys, self.values))
        scores = self.queries @ keys.swapaxes(-1, -2) * np.float32(self.scale) + self.bias
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        return np.nan_to_num(shares / shares.sum(-1, keepdims=True)) @ values


def other_heads(scene: Scene) -> Iterator[Guess]:
    own = find_attention(scene.golden)
    if own is None or scene.backward or not _is_plain(own, max(scene.noise, 1e-4)):
        return

    def outcome(tensor: Array) -> Array | None:
        return scene.golden.result_if({}, {own.last.made: tensor.reshape(own.last.result.shape)})

    heads, size = own.queries.shape[1], own.queries.shape[3]
    keys, values = _unrepeated(own.keys), _unrepeated(own.values)
    group = heads // keys.shape[1]
    if keys.shape != values.shape or heads % keys.shape[1]:
        return
    if 1 < group < heads:
        tiled = own._replace(keys=np.tile(keys, (1, group, 1, 1)), values=np.tile(values, (1, group, 1, 1)))
        text = "The shared key and value heads are tiled (1, 2, 1, 2) where the golden repeats each (1, 1, 2, 2)."
        yield Guess("heads", text, outcome(tiled.result()), {"shared": "tiled"})
    theirs = find_attention(scene.suspect)
    if theirs is None or (count := theirs.queries.shape[1]) == heads or np.shape(own.bias)[-3:-2] not in ((), (1,)):
        return
    if heads * size % count or count % group:
        return
    text = f"Attention has {counted(count, 'head')} of {heads * size // count} where the golden has {heads} of {size}."
    for queries, other_keys in _split_anew(scene, (own.queries, keys), theirs, count // group):
        other = own._replace(queries=queries, keys=other_keys, values=_regrouped(values, count // group))
        for scale in (own.scale * (count / heads) ** 0.5, own.scale):
            result = _regrouped(other._replace(scale=scale).result(), heads)
            yield Guess("heads", text, outcome(result), {"golden": heads, "suspect": count})


def _split_anew(scene: Scene, own: Sequence[Array], theirs: Attention, key_heads: int) -> Iterator[list[Array]]:
    """The golden's queries and keys in the suspect's heads. A rotary embedding comes after the split, so it changes."""
    counts = theirs.queries.shape[1], key_heads
    yield list(map(_regrouped, own, counts))
    close = max(scene.noise, 1e-4)
    sources = [source for x in own if (source := before_rotation(scene.golden, x, close)) is not None]
    if len(sources) < 2 or sources[0].shape[2] != sources[1].shape[2]:
        return
    split = list(map(_regrouped, sources, counts))
    seen = theirs.queries, theirs.keys[:, :: max(theirs.keys.shape[1] // key_heads, 1)]
    if [x.shape for x in seen] != [x.shape for x in split]:
        return
    turns, other = (
        rotation_between(np.concatenate(before, 1), np.concatenate(list(map(as_large_as, after, before)), 1), close)
        for before, after in ((sources, own), (split, seen))
    )
    for resized in turns.resized(other) if turns and other else ():
        yield [as_large_as(resized.apply(x), model) for x, model in zip(split, own, strict=True)]


def _is_plain(attention: Attention, close: float) -> bool:
    """It follows the usual formula, with nothing such as a bias for positions or a cap on the scores."""
    try:
        return relative_error(attention.last.result, attention.result()) <= close
    except ValueError:  # Its operands are not laid out as assumed.
        return False


def _regrouped(tensor: Array, heads: int) -> Array:
    batch, _, length, _ = tensor.shape
    return tensor.swapaxes(1, 2).reshape(batch, length, heads, -1).swapaxes(1, 2)


def _unrepeated(tensor: Array) -> Array:
    heads = tensor.shape[1]
    copies = next((n for n in range(1, heads) if not np.array_equal(tensor[:, 0], tensor[:, n])), heads)
    return tensor[:, ::copies]


def find_attention(segment: Segment) -> Attention | None:
    """The segment's last one, as one operator or as two products around a softmax."""
    operations = segment.operations
    for index, operation in reversed(list(enumerate(operations))):
        if operation.canonical is Op.ATTENTION and operation.signals[:3] == [0, 1, 2]:
            return _fused(operation)
        if operation.canonical is Op.SOFTMAX and operation.result.ndim == 4:
            before = [other for other in operations[:index] if other.canonical is Op.MATMUL]
            after = [other for other in operations[index:] if other.canonical is Op.MATMUL]
            return _spelled_out(before[-1], operation, after[0]) if before and after else None
    return None


def _fused(operation: Operation) -> Attention | None:
    queries, keys, values = map(widened, operation.inputs[:3])
    if queries.ndim != 4 or queries[..., 0].size * keys.shape[2] > _MOST_SCORES:
        return None
    mask: Array = next((x for x in operation.inputs[3:4] if x is not None), np.zeros((), np.float32))
    if mask.ndim > 1 and (mask.shape[-2] not in (1, queries.shape[2]) or mask.shape[-1] not in (1, keys.shape[2])):
        return None  # Several calls were joined into this step, each with keys of its own.
    bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else widened(mask)
    if operation.setting(Setting.CAUSAL):
        bias = np.where(np.tri(queries.shape[2], keys.shape[2], dtype=bool), bias, -np.inf)
    scale = operation.setting(Setting.SCALE) or queries.shape[3] ** -0.5
    return Attention(queries, keys, values, scale, bias.astype(np.float32), operation)


def _spelled_out(first: Operation, softmax: Operation, last: Operation) -> Attention | None:
    scores = widened(softmax.inputs[0])
    if first.result.size != scores.size or scores.size > _MOST_SCORES:
        return None
    tensors = [widened(x) for x in (*first.inputs[:2], last.inputs[1])]
    if any(x.ndim < 3 or np.prod(x.shape[:-2]) != np.prod(scores.shape[:2]) for x in tensors):
        return None
    queries, keys, values = (x.reshape(*scores.shape[:2], *x.shape[-2:]) for x in tensors)
    seen = scores > MASKED_BELOW
    scale = gain(first.result.reshape(scores.shape)[seen], scores[seen])
    bias = np.where(seen[:, :1], 0, -np.inf).astype(np.float32)
    return Attention(queries, keys.swapaxes(-1, -2), values, scale, bias, last)
