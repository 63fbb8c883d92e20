"""What a capture keeps of PyTorch's quantized layers, whose weights are packed into opaque objects."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from layerglass.formats.pytorch.subclasses import inner_tensors, is_wrapper
from layerglass.formats.pytorch.tensors import name_of
from layerglass.runtimes.torch.private import own_parameters


def packed_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Those of a quantized linear layer, convolution or embedding."""
    if not _is_quantized(module) or not callable(getattr(module, "weight", None)):
        return {}
    found: dict[str, Any] = {name: getattr(module, name, None) for name in ("weight", "bias")}
    tensors = {name: unpack() for name, unpack in found.items() if callable(unpack)}
    return {name: x for name, x in tensors.items() if x is not None and x.dtype != torch.quint4x2}


def module_precision(module: nn.Module) -> str | None:
    if not _is_quantized(module):
        return subclass_precision(own_parameters(module).get("weight"))
    dtype = getattr(getattr(module, "_packed_params", module), "dtype", None)
    return "float16" if dtype == torch.float16 else "int4" if dtype == torch.quint4x2 else "int8"


def operator_precision(domain: str, name: str) -> str | None:
    if domain != "quantized" and not name.startswith(("quantized_", "quantize_per_")):
        return None
    return "float16" if "fp16" in name else "int4" if "4bit" in name else "int8"


def subclass_precision(weight: Any) -> str | None:
    """That of a tensor subclass which holds its values in fewer bits, as torchao's do."""
    if not is_wrapper(weight):
        return None
    stored = max(inner_tensors(weight).values(), key=torch.Tensor.numel)
    if stored.is_floating_point():
        return name_of(stored.dtype) if "float8" in str(stored.dtype) else None
    return "int4" if stored.nbytes < weight.numel() else "int8"


def _is_quantized(module: nn.Module) -> bool:
    return type(module).__module__.startswith(("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized"))
