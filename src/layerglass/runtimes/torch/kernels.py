"""One ATen call as a step that can run again, and what kind of step it is."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from layerglass.base.errors import one_line
from layerglass.formats.pytorch.tensors import to_array, to_tensor
from layerglass.runtimes.trace import Kind, StepError

aten = torch.ops.aten

_MOVES = """_to_copy _unsafe_view cat clone constant_pad_nd copy embedding flip gather index index_select masked_select
pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d repeat replication_pad1d replication_pad2d roll
select_backward slice_backward stack unsafe_split unsafe_split_with_sizes squeeze unsqueeze transpose t"""
_SHAPES = "full_like new_full new_ones new_zeros ones_like zeros_like zero"
_KINDS = {**dict.fromkeys(_MOVES.split(), Kind.MOVE), **dict.fromkeys(_SHAPES.split(), Kind.SHAPE)}
_NEED_CONTIGUOUS = (aten.view.default, aten._unsafe_view.default)
_UNCHECKED = re.compile("attention|rnn|lstm|gru|batch_norm")
"""These kernels leave it to their callers to check shapes, and kill the process on some that do not fit."""
_NARROW = (torch.float16, torch.bfloat16)


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    kind: Kind
    is_view: bool
    written: tuple[tuple[int, str], ...]
    """The position and name of each argument that is changed in place."""
    parameters: tuple[str, ...]


@functools.cache
def describe(function: Any) -> Operator:
    arguments = function._schema.arguments
    name = function._schema.name.partition("::")[2]
    written = tuple((i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write)
    kind = Kind.MOVE if function.is_view else _KINDS.get(name.rstrip("_"), Kind.ARITHMETIC)
    # Attention and recurrent operators are tagged as random for the sake of a dropout that is usually off.
    if torch.Tag.nondeterministic_seeded in function.tags and not any(w in name for w in ("attention", "rnn", "lstm")):
        kind = Kind.RANDOM
    return Operator(name, kind, function.is_view, written, tuple(argument.name for argument in arguments))


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a tensor among a call's arguments."""

    index: int
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    written: bool


def map_arguments(argument: Any, change: Callable[[Any], Any]) -> Any:
    """An ATen argument is a single thing or a flat list."""
    return [change(item) for item in argument] if isinstance(argument, list | tuple) else change(argument)


def tensors_in(result: Any) -> list[torch.Tensor]:
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in tensors_in(item)]
    return [result] if isinstance(result, torch.Tensor) else []


def results_of(operator: Operator, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """What a call returned, and what it wrote without returning it."""
    made = tensors_in(result)
    for position, name in operator.written:
        written = tensors_in(args[position] if position < len(args) else kwargs.get(name))
        made += [tensor for tensor in written if not any(tensor is other for other in made)]
    return made


class AtenKernel:
    __slots__ = ("_args", "_function", "_kwargs", "_with_grad")

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._function = function
        self._args = args
        self._kwargs = kwargs
        self._with_grad = torch.is_grad_enabled()  # Recurrent kernels then return their workspace too.

    @property
    def call(self) -> tuple[Any, Sequence[Any], dict[str, Any]]:
        """The function and its arguments, with a `Slot` for each tensor."""
        return aten.reshape.default if self._function in _NEED_CONTIGUOUS else self._function, self._args, self._kwargs

    def settings(self) -> dict[str, Any]:
        """The arguments that are no tensors, defaults included."""
        arguments = self._function._schema.arguments
        named = {argument.name: argument.default_value for argument in arguments if argument.has_default_value()}
        named |= dict(zip(describe(self._function).parameters, self._args, strict=False)) | self._kwargs
        return {name: setting for name, setting in named.items() if _is_plain(setting)}

    def changed(self, settings: Mapping[str, Any]) -> AtenKernel:
        names = describe(self._function).parameters[: len(self._args)]
        args = [settings.get(name, argument) for name, argument in zip(names, self._args, strict=True)]
        kwargs = self._kwargs | {name: setting for name, setting in settings.items() if name not in names}
        kernel = AtenKernel(self._function, args, kwargs)
        kernel._with_grad = self._with_grad
        return kernel

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        operator = describe(self._function)

        def filled(item: Any) -> Any:
            if exact and isinstance(item, torch.dtype) and item in _NARROW:
                return torch.float32
            if not isinstance(item, Slot):
                return item
            tensor = to_tensor(inputs[item.index]).to(item.device)
            if tensor.shape != item.shape and _UNCHECKED.search(operator.name):
                raise StepError(f"{operator.name} was recorded with other shapes")
            if exact and tensor.dtype in _NARROW:
                tensor = tensor.float()
            if operator.is_view and self._function is not aten.view.dtype:
                return tensor
            return _laid_out(tensor, item)

        try:
            with torch.set_grad_enabled(self._with_grad):
                args = [map_arguments(argument, filled) for argument in self._args]
                kwargs = {name: map_arguments(argument, filled) for name, argument in self._kwargs.items()}
                result = (aten.reshape if self._function in _NEED_CONTIGUOUS else self._function)(*args, **kwargs)
                return [to_array(tensor) for tensor in results_of(operator, result, args, kwargs)]
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise StepError(one_line(error)) from error


def _is_plain(setting: Any) -> bool:
    return all(map(_is_plain, setting)) if isinstance(setting, list) else isinstance(setting, int | float | str | None)


def _laid_out(tensor: torch.Tensor, slot: Slot) -> torch.Tensor:
    """Some kernels rely on the memory layout that their caller arranged."""
    strides = slot.strides
    if strides is None or tensor.stride() == strides or len(strides) != tensor.ndim or 0 in strides:
        return tensor.clone() if slot.written else tensor
    order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
