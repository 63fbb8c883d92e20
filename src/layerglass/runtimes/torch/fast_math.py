"""PyTorch's settings that let float32 be multiplied in fewer bits: TF32, HF32, bfloat16 on a CPU, and autocast."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from layerglass.runtimes.torch.devices import autocast_dtype
from layerglass.runtimes.torch.private import Convolution, own_parameters

_DTYPES = {"tf32": "tfloat32", "bf16": "bfloat16"}
_SIDE = 64  # Smaller products do not go to oneDNN.
_PROBES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "matmul": lambda x: x @ x,
    "conv": lambda x: torch.conv2d(x.view(4, _SIDE, 4, 4), x.view(16, _SIDE, 2, 2)),
    "rnn": lambda x: torch.lstm(x[None], [x[None]] * 2, [x.repeat(4, 1)] * 2, False, 1, 0.0, False, False, False)[0],
}


def narrower_dtype(op: str, result: torch.Tensor) -> str | None:
    """What the operator that made `result` may have multiplied in."""
    family = _family(op)
    return allowed_dtype(family, result.device.type) if family and result.dtype == torch.float32 else None


def inner_dtype(module: nn.Module, inputs: Iterable[torch.Tensor]) -> str | None:
    """What a module may compute in although all that it takes and gives is float32."""
    for device in {tensor.device.type for tensor in inputs}:
        if narrow := autocast_dtype(device):
            return str(narrow).removeprefix("torch.")
        for family in _module_families(module):
            if dtype := allowed_dtype(family, device):
                return dtype
    return None


def allowed_dtype(family: str, device: str) -> str | None:
    backends = torch.backends
    if device == "npu":  # HF32 keeps at least as many bits as TF32. Convolutions use it by default.
        allows = getattr(torch.npu, "conv" if family == "conv" else "matmul").allow_hf32  # type: ignore[attr-defined]
        return "tfloat32" if allows else None
    if device not in ("cpu", "cuda"):
        return None
    # `fp32_precision` came with PyTorch 2.9. Once a program has set it, reading `allow_tf32` can raise.
    is_recent = hasattr(backends.cudnn, "conv")
    if device == "cpu":
        dtype = _DTYPES.get(getattr(backends.mkldnn, family).fp32_precision) if is_recent else None
        return dtype if dtype and backends.mkldnn.enabled and _processor_rounds(family, dtype) else None
    settings: Any = backends.cuda.matmul if family == "matmul" else getattr(backends.cudnn, family, backends.cudnn)
    return _DTYPES.get(settings.fp32_precision) if is_recent else "tfloat32" if settings.allow_tf32 else None


@functools.cache
def _family(op: str) -> str | None:
    if op.rstrip("_").endswith("mm") or "attention" in op:
        return "matmul"
    return "conv" if "conv" in op and "convert" not in op else "rnn" if "rnn" in op else None


def _module_families(module: nn.Module) -> tuple[str, ...]:
    """A module's own code may convolve too, and then it has a weight of three axes or more."""
    has_kernel = any(weight is not None and weight.ndim > 2 for weight in own_parameters(module).values())
    if has_kernel or isinstance(module, Convolution):
        return "conv", "matmul"
    return ("rnn", "matmul") if isinstance(module, nn.RNNBase) else ("matmul",)


@functools.cache
def _processor_rounds(family: str, dtype: str) -> bool:
    """Most processors ignore the setting. To expect rounding there would hide small faults."""
    x = torch.arange(_SIDE**2, dtype=torch.float32, device="cpu").sin().view(_SIDE, _SIDE) / 8
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        rounded, exact = _PROBES[family](x), _PROBES[family](x.double())
    return bool((rounded - exact).norm() > 2e-5 * exact.norm())
