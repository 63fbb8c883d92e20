"""Samples of a parameter's elements, at the same positions however it is sharded."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from layerglass.formats.capture.training import Sample, positions_in, signed_sums
from layerglass.formats.pytorch.tensors import name_of
from layerglass.runtimes.torch.capture.values import plain_tensor
from layerglass.runtimes.torch.private import offset_of_shard


class Taken(NamedTuple):
    """The elements stay on their device until the step is written, so that the host does not wait for each."""

    elements: torch.Tensor
    held: Any
    """Which of the positions this rank holds, or None for all."""
    part: str
    scale: float = 1.0

    def written(self, summed: bool) -> Sample:
        dtype = name_of(self.elements.dtype)
        values = self.elements.cpu().double().numpy()
        if self.scale != 1:
            values = values * self.scale
        if self.held is not None:
            values, own = np.zeros(len(self.held)), values
            values[self.held] = own
        wide = summed or dtype == "float64"
        numbers = (signed_sums(values) if summed else values).astype("<f8" if wide else "<f4", copy=False)
        return Sample(numbers.tobytes(), dtype, wide, self.part)


def take(tensor: torch.Tensor | None) -> Taken | None:
    """None if it has no real numbers to read."""
    if tensor is None:
        return None
    local = plain_tensor(tensor)
    if local is None or not local.is_floating_point() or local.itemsize < 2:
        return None
    shape, own = tensor.shape, local.shape
    offset, part = (0,) * len(shape), ""
    if shape != own:
        offset = offset_of_shard(tensor)
        part = f"{list(own)} at {list(offset)}"
    placements = getattr(tensor, "placements", None)
    if placements and (axes := [axis for axis, placement in enumerate(placements) if placement.is_partial()]):
        coordinate = tensor.device_mesh.get_coordinate()  # type: ignore[attr-defined]
        part += f" term {[coordinate[axis] for axis in axes]}"
    positions, held = _positions(shape, own, offset, local.device)
    return Taken(local.take(positions), held, part)


@functools.lru_cache(maxsize=1024)
def _positions(
    shape: tuple[int, ...], own: tuple[int, ...], offset: tuple[int, ...], device: torch.device
) -> tuple[torch.Tensor, Any]:
    positions, held = positions_in(shape), None
    if shape != own:
        indices = np.stack(np.unravel_index(positions, shape), 1) - offset
        held = ((indices >= 0) & (indices < own)).all(1)
        positions = np.ravel_multi_index(tuple(indices[held].T), own) if held.any() else positions[:0]
    return torch.tensor(positions, dtype=torch.int64, device=device), held
