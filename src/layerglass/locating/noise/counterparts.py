"""Finds the golden's weight that a stored weight was rounded from, by its values alone."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array, is_float, widened
from layerglass.base.distance import norm, sketch_positions
from layerglass.base.layouts import layouts
from layerglass.locating.noise.blocks import StoredInBlocks
from layerglass.locating.noise.weights import Fit, Restored, Stored, is_rounding, joined, restore
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.trace import StepError

_ALIKE = 0.65
"""The cosine of two samples of 64. That of unrelated weights has a standard deviation of 0.125."""
_MOST_TRIED = 4
_MOST_PARTS = 12
_FEWEST_TO_FIT = 16
_CHANNELS, _SHORTEST_CHANNEL = 16, 8


class Counterpart(NamedTuple):
    value: int
    arranged: Callable[[Array], Array]
    """Puts a tensor of the golden's shape into the stored weight's layout."""
    restored: Restored


class GoldenWeights:
    def __init__(self, golden: Dataflow, rounded: Mapping[int, Callable[[], Stored]]) -> None:
        """`rounded` are those of the golden's own weights that it stores in low precision."""
        self._golden, self._rounded = golden, rounded
        self._by_size: dict[int, list[int]] = defaultdict(list)
        self._samples: dict[tuple[tuple[int, ...], bool], list[tuple[int, Array]]] = {}
        self.has_rounded = bool(rounded)
        self.found: set[int] = set()
        """Those that a weight was restored from."""
        for value, size in enumerate(golden.sizes):
            if golden.real[value] and not golden.signal[value] and not golden.is_complex(value) and size > 1:
                step = golden.producer[value]
                # What one model computes, such as a rotary table, the other may have stored.
                if golden.values[value].constant or (step >= 0 and golden.works[step] and self._is_final(value)):
                    self._by_size[size].append(value)
        self._matrices = {
            value: shape
            for values in self._by_size.values()
            for value in values
            if len(shape := golden.shapes[value]) == 2 and min(shape) > 1 and golden.values[value].constant
        }

    def _is_final(self, value: int) -> bool:
        golden = self._golden
        return any(
            golden.signal[golden.steps[step].outputs[0]] or not golden.works[step] for step in golden.consumers[value]
        )

    def restored(self, stored: Stored) -> Restored:
        if found := self.counterpart(stored):
            return found.restored
        shape = stored.real.shape
        # A matrix that is unpacked by hand has an axis for its groups.
        for rows in dict.fromkeys((shape[0], stored.real.size // shape[-1]) if len(shape) > 1 else ()):
            matrix = stored.reshaped((rows, stored.real.size // rows))
            found = self.counterpart(matrix) if len(shape) > 2 else None
            if part := found.restored if found else self._in_parts(matrix):
                errors = None if part.factor_error is None else np.broadcast_to(part.factor_error, matrix.real.shape)
                return Restored(
                    part.fit,
                    part.tensor.reshape(shape),
                    errors if errors is None else errors.reshape(shape),
                    part.damage,
                )
        return Restored(Fit.UNRELATED, stored.real)

    def _in_parts(self, stored: Stored) -> Restored | None:
        """For several of the golden's matrices side by side, such as those of the queries, keys and values."""
        for axis, length in enumerate(stored.real.shape):
            other = stored.real.shape[1 - axis]
            widths = sorted({sum(shape) - other for shape in self._matrices.values() if other in shape}, reverse=True)
            parts: list[Restored] = []
            start = 0
            while start < length:
                pieces = (stored.part(axis, start, start + width) for width in widths if width <= length - (start or 1))
                part = next((one.restored for one in map(self.counterpart, pieces) if one), None)
                if part is None:
                    break
                parts.append(part)
                start += part.tensor.shape[axis]
            else:
                return joined(parts, axis)
        return None

    def counterpart(self, stored: Stored) -> Counterpart | None:
        # Other orders within heads come second, since they read many more pages of a mapped file.
        ranked = self._candidates(stored.numbers, heads=False) or self._candidates(stored.numbers, heads=True)
        ranked = ranked[:_MOST_TRIED] or self._slices(stored.numbers) or self._by_channels(stored.numbers)
        for value, arranged in ranked:
            golden, combined = self._beside(stored, value, arranged)
            if isinstance(combined, StoredInBlocks):
                found = combined.restored(golden)
            else:
                found = Restored(Fit.ROUNDED, golden) if is_rounding(combined, golden) else None
            if found:
                self.found.add(value)
                load = functools.partial(self._arranged, value, arranged) if found.tensor is golden else None
                return Counterpart(value, arranged, dataclasses.replace(found, load=load))
        if ranked and stored.real.size >= _FEWEST_TO_FIT:
            golden, combined = self._beside(stored, *ranked[0])
            if (found := restore(combined, golden)).fit is not Fit.UNRELATED:
                self.found.add(ranked[0][0])
                return Counterpart(*ranked[0], found)
        return None

    def _arranged(self, value: int, arranged: Callable[[Array], Array]) -> Array:
        return arranged(np.asarray(widened(self._golden.tensor(value)), np.float32))

    def _beside(self, stored: Stored, value: int, arranged: Callable[[Array], Array]) -> tuple[Array, Stored]:
        """The golden's weight in the stored one's layout. If it is rounded too, the two steps add up."""
        golden = self._arranged(value, arranged)
        if value not in self._rounded:
            return golden, stored
        if isinstance(stored, StoredInBlocks) and self._is_float(value):
            return golden, stored  # A block's allowance is far above the rounding of 16 bits.
        own = self._rounded[value]()
        if isinstance(stored, StoredInBlocks) and isinstance(own, StoredInBlocks):
            return golden, stored.beside(own)
        step = stored.step + arranged(np.broadcast_to(own.step, own.real.shape)) * (
            factors := _sizes(stored.real, golden)
        )
        if own.at_limit is None:
            return golden, Stored(stored.real, step, stored.at_limit)
        at_limit = arranged(own.at_limit)
        # Where the golden cut a value off, the other side rightly holds a larger one.
        scaled = golden * factors
        step = np.where(at_limit & (np.abs(stored.real) > np.abs(scaled)), 2 * np.abs(stored.real - scaled), step)
        return golden, Stored(
            stored.real, step, np.zeros_like(at_limit) if stored.at_limit is None else stored.at_limit
        )

    def _is_float(self, value: int) -> bool:
        """In the model as it is stored."""
        stored = getattr(self._golden, "rounded", self._golden).values
        return value < len(stored) and is_float(stored[value].dtype)

    def _candidates(self, real: Array, heads: bool) -> list[tuple[int, Callable[[Array], Array]]]:
        """The most alike first."""
        sample = real.reshape(-1)[sketch_positions(real.size)].astype(np.float64)
        size, ranked = norm(sample), []
        if (real.shape, heads) not in self._samples:
            self._samples[real.shape, heads] = list(self._sampled(real.shape, heads))
        for value, samples in self._samples[real.shape, heads] if 0 < size < math.inf else ():
            cosines = samples @ sample / (np.sqrt(np.square(samples).sum(1)) * size + 1e-300)
            distances = np.sqrt(np.square(samples - sample).sum(1)) / size
            # Factors for each channel, or a scale that is applied later, leave only the cosine to go by.
            scores = np.minimum(distances, 0.3 + np.sqrt(np.maximum(1 - cosines, 0)))
            if cosines[best := int(scores.argmin())] > _ALIKE:
                layout = layouts(real.shape, self._golden.shapes[value], heads).options[best]
                ranked.append((float(scores[best]), value, functools.partial(layout.arrange, golden_shape=real.shape)))
        return [(value, arranged) for _, value, arranged in sorted(ranked, key=lambda entry: entry[:2])]

    def _by_channels(self, real: Array) -> list[tuple[int, Callable[[Array], Array]]]:
        """For a convolution with a norm folded in, whose gains have both signs. Then only single channels are alike."""
        best, found = _ALIKE, []
        for axis in (0, real.ndim - 1) if real.ndim > 2 else ():
            order = np.moveaxis(np.arange(real.size, dtype=np.int64).reshape(real.shape), axis, 0)
            rows = order[:: -(-len(order) // _CHANNELS)]
            if rows[0].size < _SHORTEST_CHANNEL or len(rows) < _CHANNELS // 2:
                continue
            places = rows.reshape(len(rows), -1)[:, :64]
            own = widened(real.reshape(-1)[places]).astype(np.float64)
            for value in (value for value in self._by_size.get(real.size, ()) if self._golden.values[value].constant):
                options, tensor = layouts(real.shape, self._golden.shapes[value]), self._golden.tensor(value)
                for layout in (options.options[index] for index in options.natural):
                    view = tensor.reshape(layout.shape).transpose(layout.axes)
                    other = widened(view[np.unravel_index(places, view.shape)]).astype(np.float64)
                    sizes = np.linalg.norm(own, axis=1) * np.linalg.norm(other, axis=1) + 1e-300
                    if (cosine := float(np.median(np.abs((own * other).sum(1)) / sizes))) > best:
                        best, found = cosine, [(value, functools.partial(layout.arrange, golden_shape=real.shape))]
        return found  # type: ignore[return-value]

    def _slices(self, real: Array) -> list[tuple[int, Callable[[Array], Array]]]:
        """For one part of a matrix that the golden has fused. It is at the start, at the end, or between equals."""
        if real.ndim != 2 or not 0 < (size := norm(sample := _sample(real))) < math.inf:
            return []
        best, found = _ALIKE, []
        for (value, shape), turned, axis in itertools.product(self._matrices.items(), (False, True), (0, 1)):
            whole, width = shape[::-1] if turned else shape, real.shape[axis]
            if whole[1 - axis] != real.shape[1 - axis] or not width < whole[axis] <= _MOST_PARTS * width:
                continue
            for start in sorted({*range(0, whole[axis] - width + 1, width), *range(whole[axis] - width, 0, -width)}):
                arranged = functools.partial(_slice, turned, axis, start, start + width)
                other = _sample(arranged(self._golden.tensor(value)))
                if (cosine := float(other @ sample) / (size * norm(other) + 1e-300)) > best:
                    best, found = cosine, [(value, arranged)]
        return found  # type: ignore[return-value]

    def _sampled(self, shape: tuple[int, ...], heads: bool) -> Iterator[tuple[int, Array]]:
        for value in self._by_size.get(math.prod(shape), ()):
            with contextlib.suppress(StepError):
                positions = layouts(shape, self._golden.shapes[value], heads).positions
                samples = widened(self._golden.sample(value, positions)).astype(np.float64)
                if np.isfinite(samples).all():
                    yield value, samples


def _sizes(real: Array, golden: Array) -> Any:
    """How many times larger than the golden's each channel is, if it is clearly another size."""
    best, factors = norm(real - golden) / 2, 1.0
    for axis in range(min(real.ndim, 2) if real.ndim > 1 else 0):
        others = tuple(other for other in range(real.ndim) if other != axis)
        slopes = (real * golden).sum(others, keepdims=True) / (np.square(golden).sum(others, keepdims=True) + 1e-30)
        if (left := norm(real - golden * slopes)) < best:
            best, factors = left, np.abs(slopes)
    return factors


def _sample(matrix: Array) -> Array:
    return widened(matrix[np.unravel_index(sketch_positions(matrix.size), matrix.shape)]).astype(np.float64)


def _slice(turned: bool, axis: int, start: int, stop: int, matrix: Array) -> Array:
    return (matrix.T if turned else matrix)[(slice(None),) * axis + (slice(start, stop),)]
