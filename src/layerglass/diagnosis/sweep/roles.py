"""What each input is for, as far as its name and values tell, and how it takes another size."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence

import numpy as np

from layerglass.base.arrays import Array, dtype_name, is_float

_HIDDEN = -1e4


class Role(enum.Enum):
    DATA = enum.auto()
    MASK = enum.auto()
    POSITIONS = enum.auto()
    LENGTHS = enum.auto()
    CACHE = enum.auto()


def role_of(name: str, tensor: Array) -> Role:
    name, integers = name.lower(), tensor.dtype.kind in "iu"
    if ("mask" in name or tensor.dtype == bool) and len(np.unique(tensor)) <= 2:
        return Role.MASK
    if integers and re.search(r"position|(^|[\W_])pos($|[\W_])", name):
        return Role.POSITIONS
    if integers and tensor.ndim <= 1 and re.search(r"len(gth)?s?($|[\W_])", name):
        return Role.LENGTHS
    return Role.CACHE if tensor.ndim >= 3 and re.search("past|cache", name) else Role.DATA


def mask_values(name: str, mask: Array) -> tuple[float, float]:
    """What the mask holds at real positions, and at padded ones."""
    floating = is_float(dtype_name(mask.dtype))
    if floating and (mask.min(initial=0) < 0 or not mask.any()):  # It is added to the scores.
        return 0, float(mask.min(initial=0)) or _HIDDEN
    marks_padding = not mask.any() or ("pad" in name.lower() and not mask.all() and not mask.flat[0])
    return (0, 1) if marks_padding else (1, 0)


def resized(name: str, tensor: Array, role: Role, shape: Sequence[int], generator: np.random.Generator) -> Array:
    """New data is drawn from the tensor's own values, so it stays in their range and no row repeats another."""
    if role is Role.MASK:
        return _mask(name, tensor, shape)
    if role is Role.POSITIONS:
        start = max(int(tensor.max(initial=0)) - tensor.shape[-1] + 1, 0)
        return np.broadcast_to(start + np.arange(shape[-1]), shape).astype(tensor.dtype)
    if role is Role.LENGTHS:
        return np.resize(tensor, shape)
    if tensor.size:
        result = tensor.reshape(-1)[generator.integers(tensor.size, size=tuple(shape))]
    else:
        result = generator.standard_normal(shape).astype(tensor.dtype)
    kept = tuple(slice(min(old, new)) for old, new in zip(tensor.shape, shape, strict=True))
    result[kept] = tensor[kept]
    return result


def is_causal(name: str, mask: Array) -> bool:
    """A batch whose rows each hold one more token looks the same, so a plain `attention_mask` never counts."""
    if mask.ndim < 2 or not 1 < mask.shape[-2] <= mask.shape[-1] or not mask.size:
        return False
    if mask.ndim == 2 and (mask.shape[0] != mask.shape[1] or re.search("attention_mask|pad", name)):
        return False
    first = mask.reshape(-1, *mask.shape[-2:])[0]
    return np.array_equal(first == first[-1, 0], _causal(first.shape))


def _mask(name: str, mask: Array, shape: Sequence[int]) -> Array:
    """It has no padding, which is varied apart. A causal mask stays causal."""
    if is_causal(name, mask):
        first = mask.reshape(-1, *mask.shape[-2:])[0]
        return np.broadcast_to(np.where(_causal(shape), first[-1, 0], first[0, -1]), shape).astype(mask.dtype)
    return np.full(shape, mask_values(name, mask)[0], mask.dtype)


def _causal(shape: Sequence[int]) -> Array:
    return np.tri(shape[-2], shape[-1], shape[-1] - shape[-2], dtype=bool)
