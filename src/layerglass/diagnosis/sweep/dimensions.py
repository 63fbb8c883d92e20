"""The sizes that a set of inputs has, each with the axes that must change together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from layerglass.base.arrays import Array
from layerglass.diagnosis.sweep.roles import Role, is_causal, resized, role_of

Tensors = Mapping[str, Array]
Axis = tuple[str, int]

BATCH, LENGTH, CACHE_LENGTH = "batch", "length", "cache length"
_MOST_CHANNELS = 4
_SIDES = ("depth", "height", "width")


@dataclass(frozen=True, slots=True)
class Dimension:
    name: str
    size: int
    axes: tuple[Axis, ...]
    """Each grows by as much as the size does, so a mask over a cache and new tokens follows both."""
    is_spatial: bool = False

    def at(self, tensors: Tensors, size: int) -> dict[str, Array]:
        generator = np.random.default_rng(size)
        changed = dict(tensors)
        for name, tensor in tensors.items():
            role = role_of(name, tensor)
            shape = [n + (size - self.size) * ((name, axis) in self.axes) for axis, n in enumerate(tensor.shape)]
            if tuple(shape) != tensor.shape:
                changed[name] = resized(name, tensor, role, shape, generator)
            elif role is Role.LENGTHS and self.name != BATCH and tensor.max(initial=0) == self.size:
                changed[name] = np.full_like(tensor, size)
            elif role is Role.POSITIONS and self.name == CACHE_LENGTH:
                changed[name] = np.maximum(tensor + (size - self.size), 0)
        return changed


def find_dimensions(tensors: Tensors, declared: Mapping[Axis, str]) -> list[Dimension]:
    """`declared` has the names that an ONNX model gives to dynamic axes. Which sizes are free shows only on trial."""
    roles = {name: role_of(name, tensor) for name, tensor in tensors.items() if tensor.ndim}
    data = [name for name, role in roles.items() if role is Role.DATA]
    data.sort(key=lambda name: tensors[name].ndim == 1)
    if not data:
        return []
    batch = tensors[data[0]].shape[0]
    rows = [(name, 0) for name in roles if tensors[name].shape[0] == batch and _has_rows(name, tensors[name])]
    found = [Dimension(BATCH, batch, tuple(rows))]
    caches = [name for name, role in roles.items() if role is Role.CACHE and "encoder" not in name]
    past = tensors[caches[0]].shape[-2] if caches else 0
    taken = set(rows)
    for leader in data:
        tensor = tensors[leader]
        sides = []
        for axis, label in _free_axes(tensor).items():
            if (leader, axis) not in taken:
                axes = [(leader, axis), *_linked_axes((leader, axis), tensors, roles, past, declared, taken)]
                taken.update(own for own in axes if tensors[own[0]].shape[own[1]] == tensor.shape[axis])
                name = label if leader == data[0] else f"{label} of {leader}"
                sides.append(Dimension(name, tensor.shape[axis], tuple(axes), tensor.ndim >= 4))
        if tensor.ndim >= 4 and sides[1:] and sides[-1].size == sides[-2].size:
            name = "image size" if leader == data[0] else f"image size of {leader}"
            sides.insert(0, Dimension(name, sides[-1].size, sides[-2].axes + sides[-1].axes, True))
        found += sides
    if caches:
        masks = [name for name, role in roles.items() if role is Role.MASK and tensors[name].shape[-1] > past]
        axes = [(name, tensors[name].ndim - 2) for name in caches] + [(name, tensors[name].ndim - 1) for name in masks]
        found.append(Dimension(CACHE_LENGTH, past, tuple(axes)))
    return found


def _has_rows(name: str, tensor: Array) -> bool:
    role = role_of(name, tensor)
    return not (role is Role.POSITIONS and tensor.ndim == 1) and not (tensor.ndim == 2 and is_causal(name, tensor))


def _free_axes(tensor: Array) -> dict[int, str]:
    if tensor.ndim <= 3:
        return {axis: LENGTH if axis == 1 else "last axis" for axis in range(1, tensor.ndim)}
    channels_last = tensor.shape[-1] <= _MOST_CHANNELS < tensor.shape[1]
    axes = range(1, tensor.ndim - 1) if channels_last else range(2, tensor.ndim)
    return dict(reversed(list(zip(reversed(axes), reversed(_SIDES), strict=False))))


def _linked_axes(
    lead: Axis, tensors: Tensors, roles: Mapping[str, Role], past: int, declared: Mapping[Axis, str], taken: set[Axis]
) -> list[Axis]:
    leader, size = tensors[lead[0]], tensors[lead[0]].shape[lead[1]]
    followers = []
    for name, role in roles.items():
        shape = tensors[name].shape
        if name == lead[0] or role in (Role.CACHE, Role.LENGTHS) or _side(name) != _side(lead[0]):
            continue
        free = [axis for axis in range(len(shape)) if (name, axis) not in taken]
        if role is Role.DATA or len(shape) == leader.ndim >= 4:
            aligned = lead[1] - leader.ndim + len(shape) if leader.ndim >= 4 else lead[1]
            axes = [axis for axis in free if axis == aligned and shape[axis] == size]
            if lead in declared and role is Role.DATA:
                axes = [axis for axis in axes if declared.get((name, axis), declared[lead]) == declared[lead]]
        elif leader.ndim >= 4:
            axes = [axis for axis in free if len(shape) - axis == leader.ndim - lead[1] and shape[axis] == size]
        else:
            # A single token's axis cannot be told from those that a mask is broadcast along.
            axes = [axis for axis in free if shape[axis] in (size, past + size)][-2 if size > 1 else -1 :]
        followers += [(name, axis) for axis in axes]
    return followers


def _side(name: str) -> str:
    """An encoder and a decoder each have a length of their own, even where the given ones are equal."""
    words = {"decoder": "target", "tgt": "target", "encoder": "memory", "memory": "memory"}
    return next((side for word, side in words.items() if word in name.lower()), "")
