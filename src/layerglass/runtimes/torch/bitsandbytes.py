"""The linear layers of bitsandbytes. Each is one step, since its kernels and packings differ from chip to chip."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch

from layerglass.formats.pytorch.tensors import copied_array
from layerglass.runtimes.torch.opaque import OpaqueKernel
from layerglass.runtimes.trace import UNIFORM_ERROR, Grid, Quantization, QuantizedWeight


def is_quantized_layer(module: Any) -> bool:
    layers = sys.modules.get("bitsandbytes.nn")
    if layers is None or not isinstance(module, layers.Linear4bit | layers.Linear8bitLt):
        return False
    return not module.weight.is_floating_point() or getattr(module.weight, "quant_state", None) is not None


class LayerKernel(OpaqueKernel):
    def __init__(self, layer: Any, args: Any, kwargs: Any) -> None:
        super().__init__(layer, args, kwargs, layer)
        self._layer, self._is_4_bit = layer, hasattr(layer.weight, "quant_state")

    def compute_dtype(self) -> str | None:
        """The narrowest float inside its kernel."""
        if not self._is_4_bit:
            return "float16"
        dtype = (
            "bfloat16"
            if _is_repacked(self._layer.weight.quant_state)
            else str(self._layer.compute_dtype).removeprefix("torch.")
        )
        return dtype if dtype.endswith("16") else None

    def quantization(self, x: torch.Tensor) -> Quantization:
        size, bits = self._layer.in_features * self._layer.out_features, 4 if self._is_4_bit else 8
        step = 0.0 if self._is_4_bit or not x.numel() else float(x.abs().max()) / 127
        return Quantization("4-bit" if self._is_4_bit else "int8", {size: UNIFORM_ERROR / (0.19 * 2**bits)}, step)

    def weight(self) -> QuantizedWeight:
        weight = self._layer.weight
        if not self._is_4_bit:
            scales = self._layer.state.SCB if weight.SCB is None else weight.SCB
            return QuantizedWeight(copied_array(weight.data), Grid(copied_array(scales)[:, None] / 127, np.zeros(())))
        state = weight.quant_state
        library = sys.modules["bitsandbytes"]
        if _is_repacked(state):  # `dequantize_4bit` cannot read this packing, but a product with the identity can.
            with torch.no_grad():
                real = copied_array(library.matmul_4bit(torch.eye(self._layer.in_features), weight, state).T.float())
        else:
            real = copied_array(library.functional.dequantize_4bit(weight.data, state).float())
        # Each block's largest value has the code for 1 or -1, which gives its scale.
        starts, flat = np.arange(0, real.size, state.blocksize), real.reshape(-1)
        scales = np.repeat(np.maximum.reduceat(np.abs(flat), starts), state.blocksize)[: flat.size]
        codebook = np.unique(copied_array(state.code))
        codes = np.searchsorted((codebook[1:] + codebook[:-1]) / 2, flat / np.maximum(scales, 1e-30))
        shape = self._layer.out_features, self._layer.in_features
        return QuantizedWeight.from_codes(codes.reshape(shape), scales.reshape(shape), codebook)


def _is_repacked(state: Any) -> bool:
    """On a CPU with bfloat16 arithmetic, a layer packs its weight anew at its first call."""
    return bool(getattr(state, "packing_format_for_cpu", False))
