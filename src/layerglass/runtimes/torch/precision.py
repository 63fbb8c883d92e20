"""Rounding that PyTorch does inside an operator, and that the dtypes of its tensors do not show."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from layerglass.runtimes.torch.dispatch import tensors_in
from layerglass.runtimes.torch.fast_math import narrower_dtype
from layerglass.runtimes.torch.private import schema_of
from layerglass.runtimes.trace import UNIFORM_ERROR, Quantization, Trace

_ACTIVATION_LEVELS = 127  # Activations get 7 bits, so that x86 kernels do not saturate.


def packed_tensors(function: Any, args: Sequence[Any]) -> list[torch.Tensor]:
    """The weights and biases that a dynamically quantized operator takes inside opaque objects.

    Those in float16 come as float32.
    """
    if "quantized" not in schema_of(function).name or any(tensor.is_quantized for tensor in tensors_in(args)):
        return []
    return list(_unpacked(args, inside=False))


def note_precision(
    trace: Trace, packed: Sequence[torch.Tensor], args: Sequence[Any], made: Sequence[torch.Tensor]
) -> None:
    """Describe the latest step."""
    step = len(trace.kinds) - 1
    op, packed = trace.graph.nodes[step].op, [tensor for tensor in packed if tensor.ndim >= 2]
    if (
        made[0].dtype == torch.float16
        and made[0].device.type == "cuda"
        and op.endswith("mm")
        and getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)
    ):
        trace.accumulators[step] = "float16"
    if dtype := narrower_dtype(op, made[0]):
        trace.compute_dtypes[step] = dtype
    elif packed and not packed[0].is_quantized:
        trace.compute_dtypes[step] = "float16"
    elif packed:
        trace.quantization[step] = _quantization(op, packed, args, made)


def _quantization(
    op: str, packed: Sequence[torch.Tensor], args: Sequence[Any], made: Sequence[torch.Tensor]
) -> Quantization:
    errors = dict(sorted((weight.numel(), _weight_error(weight)) for weight in packed))
    if "embedding" in op:
        return Quantization("4-bit" if packed[0].dtype == torch.quint4x2 else "int8", errors)
    if not any(word in op for word in ("lstm", "gru", "rnn")):
        return Quantization("int8", errors, _spacing(args[0]))
    # The input and the state each have a grid of their own. In a product, their error acts as the weights' does.
    rounding = max(UNIFORM_ERROR * _spacing(x) / (_rms(x) or 1.0) for x in (args[0], made[0]))
    return Quantization("int8", {size: math.hypot(error, rounding) for size, error in errors.items()})


def _spacing(activation: torch.Tensor) -> float:
    if not activation.numel():
        return 0.0
    return float(activation.max().clamp(min=0) - activation.min().clamp(max=0)) / _ACTIVATION_LEVELS


def _rms(tensor: torch.Tensor) -> float:
    return float(tensor.square().mean().sqrt()) if tensor.numel() else 0.0


def _unpacked(thing: Any, inside: bool) -> Iterator[torch.Tensor]:
    if isinstance(thing, torch.ScriptObject):
        yield from _unpacked(thing.__getstate__(), inside=True)
    elif isinstance(thing, list | tuple):
        for part in thing:
            yield from _unpacked(part, inside)
    elif inside and isinstance(thing, torch.Tensor):
        yield thing


def _weight_error(weight: torch.Tensor) -> float:
    """It depends on the integers alone, so that a wrong scale cannot excuse itself."""
    per_tensor = weight.qscheme() == torch.per_tensor_affine
    scale = weight.q_scale() if per_tensor else _rms(weight.q_per_channel_scales())
    return UNIFORM_ERROR / max(_rms(weight.dequantize()) / scale, 1.0)
