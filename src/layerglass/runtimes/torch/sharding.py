"""Models that are spread over ranks: FSDP2's gathered weights, and DTensor's local ones."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn

from layerglass.base.errors import LayerglassError


def sharded_modules(model: nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in model.modules() if isinstance(module, kind)]


def reshard(model: nn.Module) -> None:
    """FSDP2 leaves its root gathered after a call, and gathers again whenever it has to."""
    for module in sharded_modules(model):
        module.reshard()


def gather(model: nn.Module, label: str, backward: bool) -> None:
    """Gathers all weights now, so that no collective becomes a step that one rank might run again alone."""
    sharded = sharded_modules(model)
    if sharded and backward:
        raise LayerglassError(f"{label}: FSDP reduces its gradients into the model; capture its backward pass instead")
    for module in sharded:
        module.unshard()
    for name, weight in model.named_parameters():
        if unwrapped(weight).shape != weight.shape:
            raise LayerglassError(
                f"{label}: each rank computes with only a part of {name}; capture it, and compare with a capture of "
                "the same layout"
            )


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank holds of a DTensor, or the result of a collective."""
    if hasattr(tensor, "trigger_wait"):
        return unwrapped(tensor.trigger_wait())
    return unwrapped(tensor._local_tensor) if hasattr(tensor, "_local_tensor") else tensor


def is_distributed(kind: type) -> bool:
    return kind.__module__.startswith("torch.distributed")
