"""Notices writes that the dispatcher does not show: a Triton or CUDA kernel gets a pointer, and writes through it."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

from layerglass.runtimes.torch.memory import Window, window_of
from layerglass.runtimes.torch.private import storage_key

_SAMPLES = 64
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128
_SAMPLED = frozenset((*_FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))


class Change(NamedTuple):
    tensor: torch.Tensor
    before: torch.Tensor | None
    """What it held, if that is known."""


def is_plain(tensor: torch.Tensor) -> bool:
    is_ordinary = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_ordinary and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


class UnseenWrites:
    """Fresh memory, and tensors whose pointer Python takes, are compared in full.

    A C++ extension takes pointers with no sign, so a sample is compared of everything else that a run makes.
    No mode may be on while these methods run.
    """

    def __init__(self) -> None:
        self._samples: weakref.WeakKeyDictionary[Any, tuple[Any, list[Any]]] = weakref.WeakKeyDictionary()
        self._copies: dict[Any, dict[Window, tuple[torch.Tensor, torch.Tensor]]] = {}

    def note(self, tensor: torch.Tensor) -> None:
        """What its memory holds now is accounted for."""
        self._copies.pop(key := storage_key(tensor), None)
        if tensor.dtype in _SAMPLED:
            self._samples[key] = _sample(tensor)
        else:
            self._samples.pop(key, None)

    def forget(self, tensor: torch.Tensor) -> None:
        """For memory that an operator goes on writing after it has returned."""
        self._copies.pop(key := storage_key(tensor), None)
        self._samples.pop(key, None)

    def watch(self, tensor: torch.Tensor) -> None:
        watched = self._copies.setdefault(storage_key(tensor), {})
        if (window := window_of(tensor)) not in watched:
            watched[window] = tensor, tensor.detach().clone()

    def unwatch(self, tensor: torch.Tensor) -> None:
        if (watched := self._copies.get(key := storage_key(tensor))) is not None:
            watched.pop(window_of(tensor), None)
            if not watched:
                del self._copies[key]

    def changes(self, tensor: torch.Tensor) -> list[Change]:
        """The windows of its memory that have changed. Each change is told once."""
        key, found = storage_key(tensor), []
        watched = self._copies.get(key, {})
        for window, (held, before) in watched.items():
            if not torch.equal(_bytes(held), _bytes(before)):
                found.append(Change(held, before))
                watched[window] = held, held.detach().clone()
        if (known := self._samples.get(key)) is not None and tensor.dtype in _SAMPLED:
            now = self._samples[key] = _sample(tensor)
            # Only as text does a NaN equal itself.
            if not found and now[0] == known[0] and now[1] != known[1] and repr(now[1]) != repr(known[1]):
                found.append(Change(tensor, None))
        elif found:
            self._samples.pop(key, None)
        return found


def _sample(tensor: torch.Tensor) -> tuple[Any, list[Any]]:
    """How the whole storage was read, and some of its elements. An odd step meets many channels."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    step = size // _SAMPLES | 1
    elements = tensor.data.as_strided((-(-size // step),), (step,), 0)
    is_flipped = tensor.is_conj() or tensor.is_neg()
    return (tensor.dtype, size, is_flipped), [] if is_flipped else elements.tolist()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
