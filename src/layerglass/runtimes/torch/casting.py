"""Casts a module to another dtype, as its own loader would."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from layerglass.base.errors import LayerglassError
from layerglass.runtimes.torch.modules import stored_tensors

_NICKNAMES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp64": "float64"}


def cast(module: nn.Module, name: str) -> nn.Module:
    """Changes `module` in place. A Hugging Face model is cast as by `from_pretrained`, and any other as by `to`."""
    name = name.lower().removeprefix("torch.")
    dtype = getattr(torch, _NICKNAMES.get(name, name), None)
    if dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise LayerglassError(f"cannot cast to {name!r}; choose float16, bfloat16, float32 or float64")
    loaded: dict[int, torch.dtype] = {}
    for model in _pretrained_models(module):
        loaded |= _dtypes_as_loaded(model, dtype)
    # `to` would make complex tensors real, and `double` would leave them too narrow for the others.
    wide = torch.complex128 if dtype == torch.float64 else torch.complex64

    def converted(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point():
            return tensor.to(loaded.get(id(tensor), dtype))
        return tensor.to(wide) if tensor.is_complex() else tensor

    # Held until the end, since `_apply` frees each buffer that it replaces, and a new tensor could take its id.
    originals = list(module.buffers())
    module._apply(converted)
    del originals
    return module


def _pretrained_models(module: nn.Module) -> Iterator[Any]:
    if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
        yield module
    else:
        for child in module.children():
            yield from _pretrained_models(child)


def _dtypes_as_loaded(model: Any, dtype: torch.dtype) -> dict[int, torch.dtype]:
    """By each tensor's id. The loader keeps the dtypes that the constructor chooses, such as float32 for `inv_freq`."""
    built = {}
    # A subclass may take other arguments. On the meta device the constructor allocates nothing.
    with contextlib.suppress(Exception), torch.device("meta"), torch.random.fork_rng([]):
        empty = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
        built = {name: x.dtype for name, x in stored_tensors(empty).items() if x.is_floating_point()}
    kept = [
        *((model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()),
        *((getattr(model, "_keep_in_fp32_modules_strict", None) or ()) if dtype.itemsize == 2 else ()),
    ]
    saved = model.state_dict().keys()
    dtypes = {}
    for name, tensor in stored_tensors(model).items():
        if name in saved and any(re.search(pattern.replace("*", ".*"), name) for pattern in kept):
            dtypes[id(tensor)] = torch.float32
        elif name in built or name not in saved:
            dtypes[id(tensor)] = built.get(name, tensor.dtype)
    return dtypes
