"""Which value a tensor holds right now, although views share memory and operators write in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.lib.stride_tricks import as_strided


class Window(Struct, frozen=True, gc=False):  # A Struct, since one is made for each argument of each operator.
    """The part of a storage that a tensor shows."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    conjugated: bool = False
    negated: bool = False
    """PyTorch conjugates and negates by a flag on the view, and leaves the storage as it is."""

    def flipped(self, array: Any) -> Any:
        """From what is stored to what the window shows, or back."""
        array = array.conj() if self.conjugated else array
        return -array if self.negated else array

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def overlaps(self, other: Window) -> bool:
        return self.dtype == other.dtype and self.offset < other.end and other.offset < self.end


def window_of(tensor: torch.Tensor) -> Window:
    if tensor.layout is not torch.strided:
        return Window(0, (), (), tensor.dtype)
    offset = int(tensor.storage_offset())
    return Window(offset, tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())


Sources = list[tuple[Window, int]]
"""Values that, laid over each other in order, give what a window shows."""


@dataclass(slots=True)
class Memory:
    """The history of one storage."""

    foreign: bool = False
    """It existed before the run, so it belongs to the user."""
    writes: Sources = field(default_factory=list)
    seen: dict[Window, tuple[int, int]] = field(default_factory=dict)
    """The value that each window last held, and how many writes had been made by then."""

    def read(self, tensor: torch.Tensor, add_value: Callable[[torch.Tensor, Sources], int]) -> int:
        """The value that a tensor holds now. `add_value` is called if that is not exactly one known value."""
        window = window_of(tensor)
        value, since = self.seen.get(window, (None, 0))
        later = [(written, made) for written, made in self.writes[since:] if written.overlaps(window)]
        sources = later if value is None else [(window, value), *later]
        value = sources[-1][1] if sources and sources[-1][0] == window else add_value(tensor, sources)
        self.seen[window] = (value, len(self.writes))
        return value

    def put(self, window: Window, value: int, changes_data: bool = True) -> None:
        """Note that a window holds a value. The first value in a storage always counts as a write."""
        if changes_data or not self.seen:
            self.writes.append((window, value))
        self.seen[window] = (value, len(self.writes))


class Overlay:
    """The kernel that lays values over each other in one storage, and reads a window of the result."""

    def __init__(self, windows: Sequence[Window], target: Window) -> None:
        self.windows = windows
        self.target = target

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        dtype = np.float32 if exact and self.target.dtype.is_floating_point else inputs[0].dtype
        storage = np.zeros(max(window.end for window in (*self.windows, self.target)), dtype)

        def view(window: Window) -> Any:
            strides = [stride * storage.itemsize for stride in window.strides]
            raw = as_strided(storage[window.offset :].view(f"V{storage.itemsize}"), window.shape, strides)
            return raw.view(storage.dtype)

        for window, tensor in zip(self.windows, inputs, strict=True):
            view(window)[...] = window.flipped(tensor)
        return [self.target.flipped(view(self.target)).copy()]
