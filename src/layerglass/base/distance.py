"""How far apart two tensors are, leaving out masked positions and the infinities that they share."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from layerglass.base.arrays import Array, widened

MASKED_BELOW = -9000.0
"""The mildest mask in common use is -10000."""
SAMPLE_SIZE = 64
_PIECE = 1 << 16
"""Work on this many elements at a time stays in the processor's cache, and needs no fresh memory."""
_ROW = 1 << 13
"""OpenBLAS starts its threads for a float64 product of more than 10,000 elements."""


@dataclass(frozen=True, slots=True)
class Sketch:
    norm: float
    sample: Array
    extreme: bool
    """It holds NaN, Inf or mask values, so that neither its norm nor its sample tells much."""


def sketch(tensor: Array) -> Sketch:
    flat = widened(tensor).reshape(-1)
    size = norm(flat)
    extreme = not math.isfinite(size) or (size > -MASKED_BELOW and flat.min() < MASKED_BELOW)
    return Sketch(size, flat[sketch_positions(flat.size)], bool(extreme))


@functools.lru_cache(maxsize=1024)
def sample_positions(count: int, most: int = SAMPLE_SIZE) -> Array:
    if count <= most:
        return np.arange(count)
    # Multiples of the golden ratio spread evenly. Captures store samples from these places, so they must not change.
    return (np.arange(1, most + 1) * 0.6180339887498949 % 1 * count).astype(np.int64)


@functools.lru_cache(maxsize=1024)
def sketch_positions(count: int) -> Array:
    """One in each of 64 equal parts. `sample_positions` would see few channels of 89, 144 or 233 rows."""
    if count <= SAMPLE_SIZE:
        return np.arange(count)
    parts = np.arange(SAMPLE_SIZE)
    return ((parts + (parts + 1) ** 2 * 0.6180339887498949 % 1) * (count / SAMPLE_SIZE)).astype(np.int64)


def estimated_error(golden: Sketch, samples: Array, count: int) -> Array:
    """The relative error that each row of `samples` suggests, for tensors of `count` elements."""
    squares = np.square(samples - golden.sample, dtype=np.float64).sum(axis=-1)
    return np.sqrt(squares * (count / golden.sample.size)) / (golden.norm or 1e-300)


def dot(left: Array, right: Array) -> float:
    """Of two flat arrays, on one thread: idle BLAS threads spin, and make a runtime's next kernel many times slower."""
    if left.size <= _ROW or left.dtype == right.dtype == np.float32:
        return float(left.dot(right))
    whole = left.size - left.size % _ROW
    rows = left[:whole].reshape(-1, 1, _ROW) @ right[:whole].reshape(-1, _ROW, 1)
    return float(rows.sum() + left[whole:].dot(right[whole:]))


def norm(tensor: Array) -> float:
    flat = tensor.reshape(-1)
    squares = dot(flat, flat)
    if not 1e-25 < squares < 1e30 and flat.dtype != np.float64 and (squares or flat.any()):
        return math.hypot(*(norm(piece.astype(np.float64)) for piece in _pieces(flat)))
    return math.sqrt(squares)


def _pieces(flat: Array) -> Iterator[Array]:
    return (flat[start : start + _PIECE] for start in range(0, flat.size, _PIECE))


def comparable(golden: Array, suspect: Array) -> tuple[Array, Array]:
    """Both as flat floats, without the positions that are masked in both or hold the same NaN or Inf."""
    if "c" in (golden.dtype.kind, suspect.dtype.kind) and golden.size == suspect.size:
        # A real number is a complex one too.
        golden, suspect = (x if x.dtype.kind == "c" else widened(x) + 0j for x in (golden, suspect))
    golden, suspect = widened(golden).reshape(-1), widened(suspect).reshape(-1)
    kept = compared_positions(golden, suspect)
    return (golden, suspect) if kept is None else (golden[kept], suspect[kept])


def compared_positions(golden: Array, suspect: Array) -> Array | None:
    """Where two float tensors of one shape are compared. None if that is everywhere."""
    if not golden.size or (golden.min() > MASKED_BELOW and golden.max() < math.inf):
        return None
    dropped = (np.isinf(golden) & (golden == suspect)) | (np.isnan(golden) & ~np.isfinite(suspect))
    masked = (golden < MASKED_BELOW) & (suspect < MASKED_BELOW) & ~dropped
    if masked.any():
        # Real activations can be that low too, but then others lie in between.
        others = np.abs(golden[~(masked | dropped)]).max(initial=0)
        far_below = masked & (golden < -8 * float(others))
        dropped |= far_below if others or golden[masked].max() < -1e30 or np.ptp(golden[masked]) < 100 else False
    return ~dropped


def relative_error(golden: Array, suspect: Array) -> float:
    """The L2 norm of the difference over that of the golden. An unshared NaN or Inf makes it infinite."""
    if golden.size == suspect.size > _PIECE and (error := _error_in_pieces(golden, suspect)) is not None:
        return error
    golden, suspect = comparable(golden, suspect)
    return ratio(norm(golden - suspect), norm(golden))


def _error_in_pieces(golden: Array, suspect: Array) -> float | None:
    """A faster way for the usual large tensors: real, finite, and with the same mask if any. None for others."""
    if "c" in (golden.dtype.kind, suspect.dtype.kind):
        return None
    difference = size = largest = 0.0
    has_mask = False
    for parts in zip(_pieces(golden.reshape(-1)), _pieces(suspect.reshape(-1)), strict=True):
        own, theirs = map(widened, parts)
        if not (length := _plain_length(own)) < -MASKED_BELOW / 8:
            if not (kept := own >= MASKED_BELOW).all():
                if (kept != (theirs >= MASKED_BELOW)).any():
                    return None
                own, theirs, has_mask = *(np.maximum(x, MASKED_BELOW) * kept for x in (own, theirs)), True
            largest = max(largest, float(own.max()), -float(own.min()))
            length = norm(own)
        difference, size = math.hypot(difference, norm(own - theirs)), math.hypot(size, length)
        if not math.isfinite(difference + size):
            return None
    return difference / size if size and not (has_mask and largest >= -MASKED_BELOW / 8) else None


def _plain_length(flat: Array) -> float:
    """The norm, or Inf if it is too large for the dtype, as that of a mask is."""
    return math.sqrt(squares) if not (squares := dot(flat, flat)) <= 1e-25 else norm(flat)


def ratio(difference: float, size: float) -> float:
    if not math.isfinite(difference):
        return math.inf
    return difference / size if size else float(difference > 0)


def gain(golden: Array, suspect: Array) -> float:
    """The factor that takes the golden closest to the suspect."""
    golden, suspect = (part.astype(np.float64) for part in comparable(golden, suspect))
    size = dot(golden, golden)
    return dot(golden, suspect) / size if size else 1.0


def is_mostly_finite(tensor: Array) -> bool:
    """-Inf counts as finite here, since masks are made of it."""
    return bool(2 * np.count_nonzero(widened(tensor) < math.inf) >= tensor.size)


def without_padding(tensor: Array, real: Array) -> Array | None:
    """The tensor at the real positions of a padded batch, or None if it has no such axes."""
    batch, length = real.shape
    shape = tensor.shape
    if shape and shape[0] == batch and length in shape[1:]:
        return np.moveaxis(tensor, shape.index(length, 1), 1)[real]
    if shape[:2] == (length, batch):
        return tensor[real.T]
    if shape and shape[0] == batch * length:
        return tensor[real.reshape(-1)]
    return None
