"""Keeps the user's tensors that a run writes to, such as a BatchNorm's statistics, and puts them back."""

from __future__ import annotations

import torch

from layerglass.runtimes.torch.memory import window_of


class Backup:
    def __init__(self) -> None:
        self._saved: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a copy of what it holds now."""
        before = tensor.detach().clone()
        self._saved.append((tensor, tensor.detach(), before))
        return before

    def restore(self) -> None:
        for tensor, view, before in reversed(self._saved):
            if window_of(tensor) != window_of(view):  # Operators such as transpose_ change the shape in place.
                tensor.data = view
            if 0 not in window_of(view).strides:
                view.data.copy_(before)
