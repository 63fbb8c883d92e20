"""Tensor subclasses that have no memory of their own, and compute with plain tensors inside them."""

from __future__ import annotations

from typing import Any

import torch

from layerglass.base.errors import LayerglassError

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def is_wrapper(thing: Any) -> bool:
    if not isinstance(thing, torch.Tensor) or type(thing).__torch_dispatch__ is _PLAIN_DISPATCH:
        return False
    return bool(inner_tensors(thing))


def inner_tensors(wrapper: Any) -> dict[str, torch.Tensor]:
    if hasattr(wrapper, "__tensor_flatten__"):
        names = wrapper.__tensor_flatten__()[0]
    else:
        names = [*getattr(wrapper, "__dict__", ()), *getattr(wrapper, "__slots__", ())]
    held = {name: getattr(wrapper, name, None) for name in names if isinstance(name, str)}
    return {name: tensor for name, tensor in held.items() if isinstance(tensor, torch.Tensor)}


def like_itself(wrapper: torch.Tensor) -> torch.Tensor | None:
    """The first tensor inside that has its shape and dtype. For a jagged tensor, the rows without their borders."""
    inside = inner_tensors(wrapper)
    if wrapper.is_nested:
        return inside.get("_values")
    return next((x for x in inside.values() if (x.shape, x.dtype) == (wrapper.shape, wrapper.dtype)), None)


def real_values(wrapper: Any) -> torch.Tensor | None:
    """What a quantized or sparse wrapper stands for, if it has a method that tells."""
    for name in ("get_original_weight", "dequantize", "to_original_precision", "to_dense"):
        if getattr(type(wrapper), name, None) is not getattr(torch.Tensor, name, None):
            return getattr(wrapper, name)()
    return None


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with the same values, for a subclass that handles its own operators."""
    if type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH:
        return tensor
    if not is_wrapper(tensor):
        plain = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return plain.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    if (found := real_values(tensor)) is None and (found := like_itself(tensor)) is None:
        try:  # Most wrappers can at least be copied into a plain tensor.
            with torch.no_grad():
                found = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
        except Exception as error:
            raise LayerglassError(
                f"the values of a {type(tensor).__name__} cannot be read; give it a method dequantize(), or let the "
                "model return a plain tensor"
            ) from error
    return as_plain(found)
