"""Between PyTorch's tensors and NumPy's arrays."""

from __future__ import annotations

import functools
import warnings

import numpy as np
import torch
from torch.utils import dlpack

from layerglass.base.arrays import Array, dtype_name, numpy_dtype
from layerglass.formats.pytorch.subclasses import as_plain

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}


@functools.cache
def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_array(tensor: torch.Tensor) -> Array:
    """Shares the tensor's memory where it can, and PyTorch then never lets that memory be resized."""
    if hasattr(tensor, "as_array"):  # Its values lie in an array already.
        return tensor.as_array()
    tensor = as_plain(tensor).detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_floating_point() and tensor.dtype.itemsize <= 2 and tensor.dtype != torch.float16:
        return tensor.cpu().view(_SAME_WIDTH[tensor.dtype.itemsize]).numpy().view(numpy_dtype(name_of(tensor.dtype)))
    return tensor.numpy(force=True)


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, for `to_array`, while the user's tensor stays resizable. Use it at once, and keep nothing."""
    if hasattr(tensor, "as_array"):
        return tensor
    tensor = as_plain(tensor)
    if not tensor.is_cpu or tensor.is_quantized or tensor.layout is not torch.strided or not tensor.numel():
        return tensor.clone() if tensor.is_cpu else tensor
    if tensor.is_conj() or tensor.is_neg():
        return tensor.resolve_conj().resolve_neg()
    if tensor.dtype.itemsize == 1 and tensor.dtype != torch.uint8:  # Older releases lend neither bool nor float8.
        return borrowed(tensor.view(torch.uint8)).view(tensor.dtype)
    return dlpack.from_dlpack(dlpack.to_dlpack(tensor))  # type: ignore[attr-defined]


def copied_array(tensor: torch.Tensor) -> Array:
    return to_array(borrowed(tensor)).copy()


def to_tensor(array: Array) -> torch.Tensor:
    """Shares the array's memory where it can, so the result must not be written to."""
    if any(stride < 0 for stride in array.strides):
        array = array.copy()
    if not array.flags.writeable:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _shared(array)
    return _shared(array)


def _shared(array: Array) -> torch.Tensor:
    name = dtype_name(array.dtype)
    if name.startswith(("bfloat", "float8")):
        return torch.from_numpy(array.view(np.int16 if array.itemsize == 2 else np.uint8)).view(getattr(torch, name))
    return torch.from_numpy(array)
