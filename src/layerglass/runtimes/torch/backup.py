"""Keeps the user's tensors that a run writes to, such as a BatchNorm's statistics, and puts them back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

import torch

from layerglass.runtimes.torch.memory import window_of


class Backup:
    def __init__(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        self._saved = [(tensor, tensor.detach(), tensor.detach().clone()) for tensor in tensors]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for tensor, view, before in reversed(self._saved):
            if window_of(tensor) != window_of(view):  # Operators such as transpose_ change the shape in place.
                tensor.data = view
            if 0 not in window_of(view).strides:
                view.data.copy_(before)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, _, _ in self._saved]

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a copy of what it holds now."""
        before = tensor.detach().clone()
        self._saved.append((tensor, tensor.detach(), before))
        return before
