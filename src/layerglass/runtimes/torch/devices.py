"""What each kind of device has of its own: a queue of kernels, a random generator and a state of autocast."""

from __future__ import annotations

from typing import Any

import torch


def synchronize(device: torch.device) -> None:
    if device.type == "mps":  # It has one device, and its functions take none.
        torch.mps.synchronize()
    elif device.type != "cpu" and hasattr(functions := _functions(device.type), "synchronize"):
        functions.synchronize(device)


def autocast_dtype(kind: str) -> torch.dtype | None:
    """None unless autocast is on for this kind of device."""
    if hasattr(torch.amp, "is_autocast_available"):
        is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if is_on else None
    if kind == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    if kind == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    functions = _functions(kind)
    is_on = hasattr(functions, "is_autocast_enabled") and functions.is_autocast_enabled()
    return functions.get_autocast_dtype() if is_on else None


def _functions(kind: str) -> Any:
    """`torch.cuda`, `torch.npu` or the like, if there is one."""
    return getattr(torch, kind, None)
