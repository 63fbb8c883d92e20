"""Which value a tensor holds right now, although views share memory and operators write in place."""

from __future__ import annotations

from collections.abc import Sequence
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

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Window:
        place = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        return cls(*place, tensor.dtype, tensor.is_conj(), tensor.is_neg())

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
    if tensor.layout == torch.strided:
        return Window.of(tensor)
    return Window(0, (), (), tensor.dtype)


@dataclass(slots=True)
class Memory:
    """The history of one storage."""

    foreign: bool
    """It existed before the run, so it belongs to the user."""
    writes: list[tuple[Window, int]] = field(default_factory=list)
    seen: dict[Window, tuple[int, int]] = field(default_factory=dict)
    """The value that each window last held, and how many writes had been made by then."""

    def show(self, window: Window, value: int) -> None:
        self.seen[window] = (value, len(self.writes))

    def write(self, window: Window, value: int) -> None:
        self.writes.append((window, value))
        self.show(window, value)

    def sources(self, window: Window) -> list[tuple[Window, int]]:
        """The values that, laid over each other in order, give what the window shows now."""
        value, since = self.seen.get(window, (None, 0))
        later = [(written, made) for written, made in self.writes[since:] if written.overlaps(window)]
        return later if value is None else [(window, value), *later]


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
