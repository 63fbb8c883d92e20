"""Weights that stay where they are stored, and get their dtype only while an operator reads them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.base.pages import release
from layerglass.formats.pytorch.tensors import name_of, to_array, to_tensor
from layerglass.runtimes.torch.dispatch import describe
from layerglass.runtimes.torch.private import no_function_override, tree_flatten, tree_unflatten, wrapper_of

aten = torch.ops.aten

SMALLEST = 1 << 16
"""A weight with fewer elements is simply held."""
_BLOCK = 1 << 20
_VIEWS = ("t", "transpose", "permute", "detach", "alias", "slice", "select", "unsqueeze", "squeeze", "expand")


class WeightWrittenError(RuntimeError):
    """The model changes a weight while it runs, which then has to be in memory."""


class Deferred(torch.Tensor):
    source: Array
    """A view of a mapped file, or of another model's weight. It is never written to."""

    __torch_function__ = no_function_override  # type: ignore[assignment]

    def __new__(cls, source: Array, dtype: torch.dtype) -> Deferred:
        strides = [step // source.itemsize for step in source.strides]
        tensor: Deferred = wrapper_of(cls, source.shape, strides=strides, dtype=dtype, device="cpu")
        tensor.source = source
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({tuple(self.shape)}, {self.dtype})"

    def as_array(self) -> Array:
        """The source itself if it has the dtype, and else a new array."""
        dtype = numpy_dtype(name_of(self.dtype))
        if self.source.dtype == dtype:
            return self.source
        array = np.empty_like(self.source, dtype)  # NumPy asks for huge pages, which are filled much sooner.
        for rows, block in self._blocks(int(np.argmax(self.source.strides))):
            to_tensor(array[rows]).copy_(block)
        return array

    def _blocks(self, axis: int) -> Iterator[tuple[tuple[slice, ...], torch.Tensor]]:
        """Each part along an axis, in the stored dtype. Its pages are released when the next is asked for."""
        length = self.shape[axis]
        step = max(_BLOCK * length // max(self.numel(), 1), 1)
        for start in range(0, length, step):
            rows = (*[slice(None)] * axis, slice(start, start + step))
            yield rows, to_tensor(self.source[rows])
            release(self.source[rows])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operator, kwargs = describe(func), kwargs or {}
        if any(isinstance(args[at] if at < len(args) else kwargs.get(name), cls) for at, name in operator.written):
            raise WeightWrittenError(operator.name)
        first, last = args[0], args[-1]
        if isinstance(first, cls) and first.source.ndim:
            if operator.name in _VIEWS:
                return cls(_view(first.source, func, args[1:], kwargs), first.dtype)
            if func is aten._to_copy.default and first._only_changes_dtype(kwargs):
                return cls(first.source, kwargs["dtype"])
            if func is aten.embedding.default:
                rows = func(to_tensor(first.source), *args[1:], **kwargs).to(first.dtype)
                release(first.source)
                return rows
        is_linear = func in (aten.mm.default, aten.addmm.default) and isinstance(last, cls) and last.stride(0) == 1
        if is_linear and not any(isinstance(other, cls) for other in args[:-1]):
            return last._product(func, args[:-1], kwargs)
        leaves, layout = tree_flatten((args, kwargs))
        args, kwargs = tree_unflatten([x._plain(operator.is_view) if isinstance(x, cls) else x for x in leaves], layout)
        try:
            return func(*args, **kwargs)
        finally:
            for leaf in leaves:
                if isinstance(leaf, cls):
                    release(leaf.source)

    def _plain(self, may_be_written: bool) -> torch.Tensor:
        array = self.as_array()
        return to_tensor(array.copy("K") if may_be_written and array is self.source else array)

    def _only_changes_dtype(self, settings: dict[str, Any]) -> bool:
        """A second cast would undo the rounding of the first."""
        stays = (settings.get("device") or self.device) == self.device and settings.get("memory_format") is None
        is_exact = self.dtype.itemsize > self.source.itemsize or name_of(self.dtype) == self.source.dtype.name
        return stays and is_exact and getattr(settings.get("dtype"), "is_floating_point", False)

    def _product(self, func: Any, before: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        """A few output channels at a time, so that the weight is never converted whole."""
        *bias, rows = before
        bias = [x.expand(len(rows), self.shape[1]) for x in bias]
        result = rows.new_empty(len(rows), self.shape[1])
        for columns, block in self._blocks(1):
            result[columns] = func(*(x[columns] for x in bias), rows, block.to(self.dtype), **kwargs)
        return result


def _view(source: Array, func: Any, args: Any, kwargs: dict[str, Any]) -> Array:
    """Made by NumPy, so that `release` can still tell which file it is of."""
    strides = [step // source.itemsize for step in source.strides]
    like = func(torch.empty_strided(source.shape, strides, device="meta"), *args, **kwargs)
    owner = source
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if not owner.flags.c_contiguous or not like.numel():
        return to_array(func(to_tensor(source), *args, **kwargs))
    start = source.ctypes.data - owner.ctypes.data + like.storage_offset() * source.itemsize
    steps = [step * source.itemsize for step in like.stride()]
    return np.ndarray(like.shape, source.dtype, owner.reshape(-1).view(np.uint8), start, steps)


def deferred(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """Only large matrices of floats are deferred. Anything else is copied."""
    tensor = to_tensor(array)
    if tensor.is_floating_point() and array.ndim > 1 and array.size >= SMALLEST:
        return Deferred(array, dtype)
    return tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)


def borrowed_weights(module: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`, with which a copy reads the module's large weights and holds none of its own."""
    return {
        id(weight): nn.Parameter(deferred(to_array(weight), weight.dtype), weight.requires_grad)
        for weight in module.parameters()
        if type(weight) is nn.Parameter and weight.is_cpu and weight.layout == torch.strided
    }


def needs_memory(error: BaseException | None) -> bool:
    """Whether a run failed because it wrote to a deferred weight, or asked for its address."""
    return isinstance(error, WeightWrittenError) or bool(re.search("subclass|data pointer|tensor type", str(error)))


def hold_weights(module: nn.Module) -> bool:
    """Reads every deferred tensor into memory. False if there was none."""
    held: dict[int, tuple[Deferred, torch.Tensor]] = {}
    for part in module.modules():
        own = (*part.named_parameters(recurse=False, remove_duplicate=False), *part.named_buffers(recurse=False))
        for name, tensor in own:
            if isinstance(tensor, Deferred):
                if id(tensor) not in held:
                    plain = tensor._plain(may_be_written=True)
                    is_parameter = isinstance(tensor, nn.Parameter)
                    held[id(tensor)] = tensor, nn.Parameter(plain, tensor.requires_grad) if is_parameter else plain
                    release(tensor.source)
                setattr(part, name, held[id(tensor)][1])
    return bool(held)
