"""What a capture keeps of PyTorch's quantized layers, whose weights are packed into opaque objects."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn


def packed_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Those of a quantized linear layer, convolution or embedding."""
    if not _is_quantized(module) or not callable(getattr(module, "weight", None)):
        return {}
    found: dict[str, Any] = {name: getattr(module, name, None) for name in ("weight", "bias")}
    tensors = {name: unpack() for name, unpack in found.items() if callable(unpack)}
    return {name: x for name, x in tensors.items() if x is not None and x.dtype != torch.quint4x2}


def module_precision(module: nn.Module) -> str | None:
    if not _is_quantized(module):
        return None
    dtype = getattr(getattr(module, "_packed_params", module), "dtype", None)
    return "float16" if dtype == torch.float16 else "int4" if dtype == torch.quint4x2 else "int8"


def operator_precision(domain: str, name: str) -> str | None:
    if domain != "quantized" and not name.startswith(("quantized_", "quantize_per_")):
        return None
    return "float16" if "fp16" in name else "int4" if "4bit" in name else "int8"


def _is_quantized(module: nn.Module) -> bool:
    return type(module).__module__.startswith(("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized"))
