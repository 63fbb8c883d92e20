"""Reads a rotary embedding from the values before and after it, so that it does not matter how it is spelled.

Tensors are [batch, heads, positions, channels].
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, is_complex, widened
from layerglass.base.distance import norm, relative_error
from layerglass.causes.segment import Operation, Segment

_SAME_SIZE = 0.02


class Rotation(NamedTuple):
    factors: Array
    """For each position and pair of channels, a complex number of size one. Later channels stay as they are."""
    interleaved: bool

    def apply(self, x: Array) -> Array:
        first, second = _pairs(self.factors.shape[-1], self.interleaved)
        turned, result = (x[..., first] + 1j * x[..., second]) * self.factors, x.copy()
        result[..., first], result[..., second] = turned.real, turned.imag
        return result

    def resized(self, other: Rotation) -> Iterator[Rotation]:
        """This rotation for heads of the other's size. Only the frequencies that these lack are taken from it."""
        own, theirs = self.factors.shape[-1], other.factors.shape[-1]
        shared, first = math.gcd(own, theirs), np.s_[: min(own, theirs)]
        # A frequency goes by the pair's relative place in the head, or by its index if a fixed number of pairs turn.
        for here, there in ((np.s_[:: own // shared], np.s_[:: theirs // shared]), (first, first)):
            factors = other.factors.copy()
            factors[..., there] = self.factors[..., here]
            yield self._replace(factors=factors)


def rotation_between(before: Array, after: Array, close: float) -> Rotation | None:
    """The rotation that makes `after` from `before`, if it is the same for all heads."""
    for count in range(before.shape[-1] // 2, 0, -1):
        for interleaved in (False, True):
            first, second = _pairs(count, interleaved)
            start, end = (x[..., first] + 1j * x[..., second] for x in (before, after))
            rotation = Rotation(np.exp(1j * np.angle((start.conj() * end).sum(1, keepdims=True))), interleaved)
            if relative_error(after, rotation.apply(before)) <= close:
                return rotation
        if norm((after - before)[..., 2 * count - 2 :]) > close * norm(after):
            break  # These channels move, so fewer pairs cannot explain it.
    return None


def probed_turns(operation: Operation) -> Array | None:
    """For a step that works its angles out from the positions: the factor of each row and pair of channels.

    They are what it makes of pairs that hold (1, 0). Raises StepError.
    """
    indices = operation.positions(lambda flow, value: not flow.real[value] and not flow.signal[value])
    if not operation.works or not indices or operation.signals != [0] or is_complex(x := operation.inputs[0]):
        return None
    if x.shape != operation.result.shape or x.ndim < 2:
        return None

    def turned(ones: slice) -> Array:
        probe = np.zeros_like(x)
        probe[..., ones] = 1
        return widened(operation.run([probe, *operation.inputs[1:]])[0]).reshape(-1, x.shape[-1])

    count = (np.flatnonzero((turned(np.s_[:]) != 1).any(0)).max(initial=-1) + 1) // 2
    for interleaved in (False, True) if count else ():
        first, second = _pairs(count, interleaved)
        result = turned(first).astype(np.float64)
        sizes = np.abs(turns := result[:, first] + 1j * result[:, second])
        if np.ptp(sizes) < _SAME_SIZE * sizes.min():
            return turns
    return None


def before_rotation(segment: Segment, turned: Array, close: float) -> Array | None:
    """The segment's earliest tensor whose heads are as long as these, but for one factor."""
    flow = segment.flow
    batch, heads, positions, size = turned.shape
    lengths = np.linalg.norm(turned, axis=-1)
    for value in sorted({read for operation in segment.operations for read in flow.reads[operation.step]}):
        if flow.signal[value] and flow.real[value] and flow.sizes[value] == turned.size:
            if is_complex(tensor := segment.tensor(value)):
                continue
            tensor = widened(tensor)
            for x in (tensor.reshape(turned.shape), tensor.reshape(batch, positions, heads, size).swapaxes(1, 2)):
                if relative_error(lengths, np.linalg.norm(as_large_as(x, turned), axis=-1)) <= close:
                    return x
    return None


def as_large_as(tensor: Array, model: Array) -> Array:
    return tensor * (norm(model) / (norm(tensor) or 1.0))


def _pairs(count: int, interleaved: bool) -> tuple[slice, slice]:
    return (
        (np.s_[: 2 * count : 2], np.s_[1 : 2 * count : 2]) if interleaved else (np.s_[:count], np.s_[count : 2 * count])
    )
