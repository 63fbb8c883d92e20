"""Models of which each rank holds a part. Nothing here talks to another rank, which may not be measuring."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from layerglass.training.environment import current_rank


def is_sharded(model: nn.Module) -> bool:
    is_wrapped = any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules())
    return is_wrapped or any(hasattr(p, "to_local") or hasattr(p, "ds_id") for p in model.parameters())


def is_part(tensor: torch.Tensor | None) -> bool:
    """Whether other ranks hold the rest of a DTensor, or of a parameter that DeepSpeed has split."""
    if hasattr(tensor, "placements") and hasattr(tensor, "device_mesh"):
        sizes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)  # type: ignore[union-attr]
        return any(size > 1 and not placement.is_replicate() for placement, size in sizes)
    return hasattr(tensor, "ds_id")


def labelled(name: str) -> str:
    return f"{name} (shard of rank {current_rank()})"


def labelled_parameters(model: nn.Module) -> dict[str, tuple[nn.Parameter, bool]]:
    """Each parameter and whether it is a shard, by a name that says so."""
    flats = [handle.flat_param for handle in _handles(model) if handle.uses_sharded_strategy]
    split = {id(p) for flat in flats for p in (flat, *(flat._params or ()))}
    found = {}
    for name, p in model.named_parameters():
        is_shard = id(p) in split or is_part(p) or is_part(p.grad)
        name = name.replace("_fsdp_wrapped_module.", "")
        found[labelled(name) if is_shard else name] = p, is_shard
    return found


def whole_size(model: nn.Module) -> int:
    """How many weights all ranks hold together. A DTensor tells its whole size by itself."""
    flats = [handle.flat_param for handle in _handles(model)]
    split = {id(p) for flat in flats for p in (flat, *(flat._params or ()))}
    others = (p for p in model.parameters() if id(p) not in split and not nn.parameter.is_lazy(p))
    return sum(math.prod(shape) for flat in flats for shape in flat._shapes) + sum(
        getattr(p, "ds_numel", p.numel()) for p in others
    )


def _handles(model: nn.Module) -> list[Any]:
    """The older FSDP wrapper joins the weights that it wraps into one flat parameter, which a handle describes."""
    handles = (vars(module).get("_handle") for module in model.modules())
    return [handle for handle in handles if hasattr(handle, "flat_param")]
