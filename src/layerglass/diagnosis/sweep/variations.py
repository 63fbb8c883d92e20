"""Inputs of the given size with other contents: padded, scaled, or with other tokens.

New values are drawn from the input's own, with a fixed seed. Masks, positions and lengths follow a new size. Once a
size fails, halving finds where the failures start. Sizes stop growing before a run would compute 2**31 elements, or
2**27 in one tensor.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import Array, dtype_name, is_float, widened
from layerglass.diagnosis.sweep.dimensions import Tensors
from layerglass.diagnosis.sweep.roles import Role, is_causal, mask_values, role_of

PADDING, MAGNITUDE, TOKENS = "padding", "magnitude", "tokens"
_FACTORS = (10, 0.1, 100, 0.01, 1000, 0.001)
_USUAL_PAD_TOKENS = (0, 1)


class Variation(NamedTuple):
    varied: str
    label: str
    tensors: Tensors
    real: Array | None = None
    """The positions that are not padding, if some are."""


def paddings(tensors: Tensors, suffix: str = "") -> Iterator[Variation]:
    """Only the last row is padded, as the shortest of a batch would be."""
    roles = {name: role_of(name, tensor) for name, tensor in tensors.items()}
    main = next((x for name, x in tensors.items() if roles[name] is Role.DATA and x.ndim >= 2), None)
    if main is None:
        return
    masks = [name for name, x in tensors.items() if roles[name] is Role.MASK and _is_over_keys(name, x)]
    lengths = [name for name in tensors if roles[name] is Role.LENGTHS and tensors[name].ndim == 1]
    for side, share in (("right", 0.0), ("right", 0.5), ("left", 0.5), ("right", 1.0)):
        changed, real, padded = dict(tensors), None, 0
        for name in masks[:1] if side == "left" else masks:
            mask, (shown, hidden) = tensors[name].copy(), mask_values(name, tensors[name])
            kept = _real_positions(mask.shape[0], mask.shape[-1], side, share)
            mask[...] = np.where(kept, shown, hidden).reshape(mask.shape)
            changed[name] = mask
            if real is None:
                real, padded = kept[:, -main.shape[1] :], int((~kept).sum())
        for name in lengths if side == "right" else ():
            kept = _real_positions(len(tensors[name]), int(tensors[name].max()), side, share)
            changed[name] = kept.sum(axis=1).astype(tensors[name].dtype)
            if real is None:
                real, padded = kept, int((~kept).sum())
        if padded:
            yield Variation(PADDING, f"{padded} padded on the {side}{suffix}", changed, real)
    if not masks and not lengths and main.dtype.kind in "iu" and main.ndim == 2 and main.shape[1] > 1:
        # Such a model may make its mask from the tokens.
        real = _real_positions(len(main), main.shape[1], "right", 0.5)
        for token in _USUAL_PAD_TOKENS:
            ids = np.where(real, main, token).astype(main.dtype)
            changed = {name: ids if tensor is main else tensor for name, tensor in tensors.items()}
            yield Variation(PADDING, f"padded with token {token}{suffix}", changed, real)


def magnitudes(tensors: Tensors) -> Iterator[Variation]:
    scaled = [name for name, x in tensors.items() if is_float(dtype_name(x.dtype)) and role_of(name, x) is Role.DATA]
    for factor in _FACTORS if scaled else ():
        changed = {name: (widened(tensors[name]) * factor).astype(tensors[name].dtype) for name in scaled}
        if all(np.isfinite(widened(tensor)).all() for tensor in changed.values()):
            yield Variation(MAGNITUDE, f"values × {factor:g}", {**tensors, **changed})


def other_tokens(tensors: Tensors, limits: Mapping[str, int]) -> Iterator[Variation]:
    """`limits` has the rows of the table that each input indexes. The first and last rows hold the special tokens."""
    indices = [name for name in limits if name in tensors and role_of(name, tensors[name]) is Role.DATA]
    for name in indices:
        tensor, limit = tensors[name], limits[name]
        if tensor.dtype.kind in "iu" and tensor.size and limit - 1 <= np.iinfo(tensor.dtype).max:
            spread = np.linspace(limit - 1, 0, tensor.size).round().astype(tensor.dtype)
            ids = np.random.default_rng(0).permutation(spread).reshape(tensor.shape)
            yield Variation(TOKENS, f"{name} from 0 to {limit - 1}", {**tensors, name: ids})


def real_positions(tensors: Tensors) -> Array | None:
    """The positions that a given mask leaves in, if it leaves some out."""
    for name, mask in tensors.items():
        if mask.ndim == 2 and role_of(name, mask) is Role.MASK and _is_over_keys(name, mask):
            real = mask == mask_values(name, mask)[0]
            return None if real.all() else real
    return None


def _is_over_keys(name: str, mask: Array) -> bool:
    return mask.ndim >= 2 and mask.size == mask.shape[0] * mask.shape[-1] > 0 and not is_causal(name, mask)


def _real_positions(rows: int, length: int, side: str, share: float) -> Array:
    """At least one position is padded and at least one is not, if the length allows."""
    padded = min(max(round(share * length), 1), length - 1)
    real = np.ones((rows, length), bool)
    real[-1, length - padded :] = False
    return real if side == "right" else real[:, ::-1]
