"""Models that are spread over ranks: FSDP2's gathered weights, and DTensor's local ones."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from layerglass.runtimes.torch.private import fsdp_at_rest


def sharded_modules(model: nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in model.modules() if isinstance(module, kind)]


def reshard(model: nn.Module) -> None:
    """FSDP2 leaves its root gathered after a call, and gathers again whenever it has to."""
    for module in sharded_modules(model):
        module.reshard()


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """FSDP2's weights are whole and stay so. Its runs then make no collective, and its gradients stay as they are."""
    modules = sharded_modules(model)
    try:
        with fsdp_at_rest(modules):
            for module in modules:
                module.unshard()
            yield
    finally:
        for module in modules:
            module.reshard()


def has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank holds of a DTensor, or the result of a collective."""
    if hasattr(tensor, "trigger_wait"):
        return unwrapped(tensor.trigger_wait())
    return unwrapped(tensor._local_tensor) if hasattr(tensor, "_local_tensor") else tensor


def is_distributed(kind: type) -> bool:
    return kind.__module__.startswith("torch.distributed")
