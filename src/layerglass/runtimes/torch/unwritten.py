"""Zeros the parts of a result that its kernel never writes.

They hold whatever the allocator left there, which differs from call to call and may read as NaN. Padding that is
filled with Inf on purpose is zeroed too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from layerglass.runtimes.torch import attention
from layerglass.runtimes.torch.dispatch import Operator


def clear_unwritten(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], made: Sequence[torch.Tensor]
) -> None:
    if clear := _CLEARERS.get(operator.name):
        clear(dict(zip(operator.parameters, args, strict=False)) | dict(kwargs), [tensor.data for tensor in made])


def _after_last_group(named: Mapping[str, Any], made: Sequence[torch.Tensor]) -> None:
    """Rows or columns that belong to no group, such as the tokens of an expert on another device."""
    offsets, (result,) = named.get("offs"), made
    if offsets is not None and offsets.numel() and result.ndim == 2:
        by_rows = named["self"].ndim == 2
        (result if by_rows else result.T)[max(int(offsets[-1]), 0) :] = 0


def _after_each_sequence(named: Mapping[str, Any], made: Sequence[torch.Tensor]) -> None:
    """The CTC loss sizes its table of paths for the longest input and target."""
    for paths, frames, labels in zip(made[1], named["input_lengths"], named["target_lengths"], strict=True):
        paths[frames:] = 0
        paths[:, 2 * labels + 1 :] = 0


def _unused_seeds(named: Mapping[str, Any], made: Sequence[torch.Tensor]) -> None:
    """Fused attention returns its random state and a mask for debugging, and writes them only if there is dropout."""
    for tensor in () if named.get("dropout_p") else made:
        if not tensor.ndim or str(tensor.dtype) == "torch.uint64":
            tensor.zero_()


def _after_last_query(name: str, named: Mapping[str, Any], made: Sequence[torch.Tensor]) -> None:
    made[1][..., attention.query_count(name, named) :] = 0
    _unused_seeds(named, made)


_CLEARERS: dict[str, Callable[[Mapping[str, Any], Sequence[torch.Tensor]], None]] = {
    "_grouped_mm": _after_last_group,
    "_scaled_grouped_mm": _after_last_group,
    "_ctc_loss": _after_each_sequence,
    "_scaled_dot_product_flash_attention": _unused_seeds,
    "_scaled_dot_product_cudnn_attention": _unused_seeds,
    **{name: functools.partial(_after_last_query, name) for name in attention.FORWARD},
}
