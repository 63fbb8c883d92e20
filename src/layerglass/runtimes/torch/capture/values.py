"""Records a tensor once for each value that it holds."""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any

import numpy as np
import torch

from layerglass.formats.capture.lines import WEIGHT, Tensor
from layerglass.formats.capture.writer import StepWriter
from layerglass.formats.pytorch.tensors import borrowed, name_of, to_array
from layerglass.runtimes.torch.private import is_transformed, version_of
from layerglass.runtimes.torch.real_forms import levels_of
from layerglass.runtimes.torch.sharding import unwrapped

_WIDE = (torch.float32, torch.float64)
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_SMALL = 1 << 16
_PIECE = 1 << 19
_FEW_THREADS = 2


class Values:
    """Knows that a tensor has changed by its version counter, since level "module" sees no operators."""

    def __init__(self, writer: StepWriter, names: dict[int, tuple[str, str]]) -> None:
        self.writer = writer
        self.packed: dict[str, int] = {}
        """The weights of the quantized layer that is running. Its operator does not show them."""
        self.precision: str | None = None
        """That of the running layer, if its operators do not show it since its weight is packed."""
        self._names = names
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], int, int]] = {}
        self._pending: list[tuple[list[Any], torch.Tensor]] = []
        writer.before_flush = self._fetch

    def of(self, tensor: torch.Tensor) -> int:
        if tensor.is_inference():  # It has no counter.
            return self.record(tensor).id
        known = self._seen.get(id(tensor))
        if known is None or known[0]() is not tensor or known[1] != version_of(tensor):
            known = self._seen[id(tensor)] = (weakref.ref(tensor), version_of(tensor), self.record(tensor).id)
        return known[2]

    def of_packed(self, name: str, weight: torch.Tensor) -> int:
        """A quantized layer unpacks a new tensor each time, so it has neither a name nor a counter."""
        self._names[id(weight)] = name, WEIGHT
        try:
            return self.record(weight).id
        finally:
            del self._names[id(weight)]

    def forget(self) -> None:
        """Tensors may have changed unseen."""
        self._seen.clear()

    def record(self, tensor: torch.Tensor, at: int | None = None) -> Tensor:
        """`at` is given for a view of what is already written."""
        plain = plain_tensor(tensor)
        if plain is None:
            name, role = self._names.get(id(tensor), (None, None))
            return self.writer.tensor(name_of(tensor.dtype), (), name=name, role=role)
        return self._write(tensor, plain, self._statistics(plain), at)

    def _write(self, tensor: torch.Tensor, plain: torch.Tensor, statistics: Any, at: int | None) -> Tensor:
        name, role = self._names.get(id(tensor), (None, None))
        strides = plain.stride() if at is not None else None
        if self.writer.tensors and at is None:
            # Its axes are stored in the order that they have in memory, so that its views need no copy.
            stored = plain.detach().permute(sorted(range(plain.ndim), key=plain.stride().__getitem__, reverse=True))
            strides = plain.stride() if stored.is_contiguous() else None
            at = self.writer.store(to_array(borrowed(stored if strides is not None else plain)))
        levels = None
        if tensor.is_quantized and role and self.writer.tensors:
            weight = levels_of(tensor)
            levels = self.writer.levels(weight.levels, weight.grid.scale, weight.grid.zero_point)
        return self.writer.tensor(
            name_of(plain.dtype),
            tuple(plain.shape),
            statistics=statistics,
            at=at,
            strides=strides,
            name=name,
            role=role,
            levels=levels,
            spacing=_spacing(tensor) if tensor.is_quantized and not role else None,
        )

    def _statistics(self, tensor: torch.Tensor) -> list[Any] | None:
        if not tensor.numel():
            return None
        if tensor.dtype.is_complex:
            tensor = torch.view_as_real(tensor.resolve_conj())
        tensor = borrowed(tensor) if tensor.dtype in _WIDE else tensor.float()
        if tensor.is_cpu:
            flat = tensor.numpy(force=True).ravel("K")
            if flat.size <= _SMALL:
                return _of_small(flat)
            return _in_blocks(flat) if torch.get_num_threads() <= _FEW_THREADS else _of_large(torch.from_numpy(flat))
        # Reading a result would make the host wait for the device, so all are read together later.
        low, high = torch.aminmax(tensor)
        found: list[Any] = [0.0] * 4
        self._pending.append((found, torch.stack((high, low, tensor.mean(), torch.linalg.vector_norm(tensor))).float()))
        return found

    def _fetch(self) -> None:
        pending, self._pending = self._pending, []
        for device in {results.device for _, results in pending}:
            there = [entry for entry in pending if entry[1].device == device]
            for (found, _), row in zip(there, torch.stack([results for _, results in there]).tolist(), strict=True):
                found[:] = row


def _spacing(quantized: torch.Tensor) -> tuple[float, float, float] | None:
    if not quantized.numel() or quantized.qscheme() != torch.per_tensor_affine:
        return None
    low, high = torch.aminmax(quantized.dequantize())
    return quantized.q_scale(), low.item(), high.item()


def _of_small(flat: Any) -> list[float]:
    """`dot`, `argmax` and `argmin` go straight to their loops. `sum`, `max` and `min` take longer to start."""
    with np.errstate(all="ignore"):
        squares = float(flat.dot(flat))
        if math.isnan(squares):  # Only a NaN gives that, since no square is negative.
            return [math.nan] * 4
        total = float(flat.dot(_ones(flat.dtype)[: flat.size]))
    return [flat.item(flat.argmax()), flat.item(flat.argmin()), total / flat.size, math.sqrt(squares)]


def _in_blocks(flat: Any) -> list[float]:
    """On one thread. Only the first pass over a block reads memory; the others find it in the core's own cache."""
    high, low, total, squares = -math.inf, math.inf, 0.0, 0.0
    ones, largest, smallest = _ones(flat.dtype), np.maximum.reduce, np.minimum.reduce
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _SMALL):
            block = flat[start : start + _SMALL]
            squares += float(block.dot(block))
            total += float(block.dot(ones if block.size == _SMALL else ones[: block.size]))
            high, low = max(high, float(largest(block))), min(low, float(smallest(block)))
    return [math.nan] * 4 if math.isnan(squares) else [high, low, total / flat.size, math.sqrt(squares)]


def _of_large(flat: torch.Tensor) -> list[float]:
    """On PyTorch's threads. A piece at a time, so that the passes find it in the cache and the sums stay accurate."""
    high, low, total, squares = -math.inf, math.inf, 0.0, 0.0
    for piece in flat.split(_PIECE) if len(flat) > _PIECE else (flat,):
        least, most = torch.aminmax(piece)
        if math.isnan(greatest := most.item()):
            return [math.nan] * 4
        high, low = max(high, greatest), min(low, least.item())
        total += piece.sum().item()
        numbers = piece.numpy()
        with np.errstate(all="ignore"):  # PyTorch's own `dot` is off by 3e-5 at this length.
            for start in range(0, numbers.size, _SMALL):
                part = numbers[start : start + _SMALL]
                squares += float(part.dot(part))
    return [high, low, total / len(flat), math.sqrt(squares)]


@functools.cache
def _ones(dtype: Any) -> Any:
    return np.ones(_SMALL, dtype)


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """None unless it is an ordinary dense tensor."""
    if type(tensor) not in _ORDINARY or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return None if is_transformed(tensor) else tensor.untyped_storage()


def plain_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """An ordinary dense tensor with this rank's numbers, or None if there are none to be had."""
    storage = storage_of(tensor)
    if storage is not None and storage.nbytes() and not (tensor.is_meta or tensor.is_quantized):
        return tensor.detach() if tensor.requires_grad else tensor
    tensor = unwrapped(tensor)
    if tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
        return None
    if is_transformed(tensor):
        return None
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        return tensor.to_dense()
    # A sharded parameter keeps its shape while its memory is freed.
    return tensor if tensor.untyped_storage().size() or not tensor.numel() else None
