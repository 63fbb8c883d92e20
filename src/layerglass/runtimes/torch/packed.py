"""Linear layers whose weight is a tensor subclass with several values in each byte, as in torchao's 4-bit schemes.

Each is one step, since its packing differs from kernel to kernel. Its grid is fitted to the values that it stands for.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import nn

from layerglass.base.arrays import Array
from layerglass.formats.pytorch.subclasses import inner_tensors, is_wrapper, real_values
from layerglass.formats.pytorch.tensors import copied_array
from layerglass.runtimes.torch.opaque import OpaqueKernel
from layerglass.runtimes.torch.private import own_parameters
from layerglass.runtimes.trace import UNIFORM_ERROR, Grid, Quantization, QuantizedWeight

_STEPS = 15
_E2M1 = np.array([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_OFF_GRID = 0.1
"""The share of a step by which rounding to bfloat16 can move a level."""
_ROWS_AT_ONCE = 1024


def is_packed_layer(module: Any) -> bool:
    weight: Any = own_parameters(module).get("weight") if isinstance(module, nn.Linear) else None
    if not is_wrapper(weight):
        return False
    sizes = [inner.numel() for inner in inner_tensors(weight).values()]
    return hasattr(weight, "block_size") and weight.numel() not in sizes and weight.numel() % _block_size(weight) == 0


class PackedKernel(OpaqueKernel):
    def __init__(self, layer: Any, args: Any, kwargs: Any) -> None:
        super().__init__(layer, args, kwargs, layer)
        self._weight = layer.weight
        self._is_float4 = "fp4" in type(self._weight).__name__.lower() or "float4" in str(
            getattr(self._weight, "elem_dtype", "")
        )

    def compute_dtype(self) -> str | None:
        return None

    def quantization(self, x: torch.Tensor) -> Quantization:
        step = 0.0
        if getattr(self._weight, "act_quant_kwargs", None) is not None and x.numel():
            step = float(x.abs().max()) / (3 if self._is_float4 else 14)  # The widest gap of float4, or of float8.
        return Quantization("4-bit", {self._weight.numel(): UNIFORM_ERROR / (0.19 * 2**4)}, step)

    def weight(self) -> QuantizedWeight:
        weight = self._weight
        with torch.no_grad():
            told = real_values(weight)
            real = copied_array((_by_product(weight) if told is None else told).float())
        blocks = real.reshape(-1, _block_size(weight))
        if hasattr(weight, "nf4"):
            found = _on_codebook(blocks, copied_array(weight.nf4.float()), [1.0])
        else:
            found = _on_codebook(blocks, _E2M1, [6.0, 4.0, 3.0]) if self._is_float4 else _on_even_grid(blocks)
        levels, scale, zero = (
            np.broadcast_to(x, blocks.shape).reshape(real.shape)
            for x in (found.levels, found.grid.scale, found.grid.zero_point)
        )
        return QuantizedWeight(levels, Grid(scale, zero))


def _block_size(weight: Any) -> int:
    return int(np.prod(weight.block_size))


def _by_product(weight: torch.Tensor) -> torch.Tensor:
    """A product with the identity reads any packing."""
    columns = []
    for rows in torch.arange(weight.shape[1], device=weight.device).split(_ROWS_AT_ONCE):
        columns.append(nn.functional.linear(nn.functional.one_hot(rows, weight.shape[1]).to(weight.dtype), weight))
    return torch.cat(columns).T


def _on_even_grid(blocks: Array) -> QuantizedWeight:
    """Each block gets the finest grid that holds its values. It need not use its lowest or its highest level."""
    above = blocks - blocks.min(1, keepdims=True)
    spans = np.maximum(above.max(1, keepdims=True), 1e-30)
    scales, unfitted = spans / _STEPS, np.arange(len(blocks))
    for steps in range(_STEPS, 0, -1):
        levels = above[unfitted] / spans[unfitted] * steps
        fits = np.abs(levels - levels.round()).max(1) < _OFF_GRID
        scales[unfitted[fits]] = spans[unfitted[fits]] / steps
        unfitted = unfitted[~fits]
    levels = (above / scales).round()
    return QuantizedWeight(levels, Grid(scales, levels - blocks / scales))


def _on_codebook(blocks: Array, codebook: Array, tops: list[float]) -> QuantizedWeight:
    """`tops` are the codes that the largest value of a block may have."""
    largest, middles = np.maximum(np.abs(blocks).max(1, keepdims=True), 1e-30), (codebook[1:] + codebook[:-1]) / 2
    scales = largest / tops[0]
    for top in reversed(tops):
        scaled = blocks / largest * top
        fits = np.abs(codebook[np.searchsorted(middles, scaled)] - scaled).max(1, keepdims=True) < _OFF_GRID / 2
        scales = np.where(fits, largest / top, scales)
    return QuantizedWeight.from_codes(np.searchsorted(middles, blocks / scales), scales, codebook)
