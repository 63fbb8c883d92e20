"""One ATen call as a step that can run again."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from layerglass.base.errors import one_line
from layerglass.formats.pytorch.tensors import to_array, to_tensor
from layerglass.runtimes.torch.attention import as_expected
from layerglass.runtimes.torch.deferred import Deferred
from layerglass.runtimes.torch.dispatch import describe, is_setting
from layerglass.runtimes.torch.private import schema_of
from layerglass.runtimes.torch.unwritten import clear_unwritten
from layerglass.runtimes.trace import StepError

aten = torch.ops.aten

_NEED_CONTIGUOUS = (aten.view.default, aten._unsafe_view.default)
_UNCHECKED = re.compile("attention|rnn|lstm|gru|batch_norm")
"""These kernels leave it to their callers to check shapes, and kill the process on some that do not fit."""
_LARGE = 1 << 22
"""A larger weight is widened a part at a time."""
_NARROW = (torch.float16, torch.bfloat16, *(getattr(torch, name) for name in dir(torch) if name.startswith("float8_e")))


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
        arguments = schema_of(self._function).arguments
        named = {argument.name: argument.default_value for argument in arguments if argument.has_default_value()}
        named |= dict(zip(describe(self._function).parameters, self._args, strict=False)) | self._kwargs
        return {name: setting for name, setting in named.items() if setting is None or is_setting(setting)}

    def changed(self, settings: Mapping[str, Any]) -> AtenKernel:
        if describe(self._function).name.startswith("_fft_") and not self._is_safe_transform(settings):
            raise StepError("a Fourier transform cannot run with these settings")
        if "batch_norm" in describe(self._function).name and self._lacks_statistics(settings):
            raise StepError("it has no running statistics to normalize with")
        names = describe(self._function).parameters[: len(self._args)]
        args = [settings.get(name, argument) for name, argument in zip(names, self._args, strict=True)]
        kwargs = self._kwargs | {name: setting for name, setting in settings.items() if name not in names}
        kernel = AtenKernel(self._function, args, kwargs)
        kernel._with_grad = self._with_grad
        return kernel

    def _lacks_statistics(self, changed: Mapping[str, Any]) -> bool:
        """An instance norm has none, and out of training mode its kernel reads them unchecked."""
        held = self.settings() | dict(changed)
        has_none = any(name in held for name in ("running_mean", "running_var"))  # A tensor is no setting.
        return has_none and not held.get("training", held.get("train", True))

    def _is_safe_transform(self, changed: Mapping[str, Any]) -> bool:
        """The inner Fourier transforms trust their axes and sizes, and wrong ones can kill the process."""
        shape, own = self._args[0].shape, self.settings()["dim"]
        axes = changed.get("dim", own)
        if changed.keys() - {"dim", "normalization", "forward"} or not axes:
            return False
        keeps_length = describe(self._function).name == "_fft_c2r"
        return all(0 <= x < len(shape) for x in axes) and (not keeps_length or shape[axes[-1]] == shape[own[-1]])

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
                is_weight = tensor.is_cpu and tensor.numel() > _LARGE and operator.name in ("mm", "addmm", "embedding")
                tensor = Deferred(inputs[item.index], torch.float32) if is_weight else tensor.float()
            if operator.is_view and self._function is not aten.view.dtype:
                return tensor
            return _laid_out(tensor, item)

        try:
            with torch.set_grad_enabled(self._with_grad):
                args = [map_arguments(argument, filled) for argument in self._args]
                kwargs = {name: map_arguments(argument, filled) for name, argument in self._kwargs.items()}
                function = aten.reshape if self._function in _NEED_CONTIGUOUS else self._function
                # With their rounding taken out, a quantizer's levels are no longer whole numbers.
                if exact and operator.name == "_int_mm" and args[0].is_floating_point():
                    function = aten.mm
                elif exact and operator.name == "_scaled_mm":
                    function = _scaled_product
                elif exact and operator.name == "sum" and args[0].is_floating_point() and kwargs.get("dtype"):
                    kwargs["dtype"] = torch.promote_types(kwargs["dtype"], torch.float32)
                made = operator.results(function(*as_expected(operator, args), **kwargs), args, kwargs)
                clear_unwritten(operator, args, kwargs, made)
                return [to_array(tensor) for tensor in made]
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise StepError(one_line(error)) from error


def _scaled_product(
    left: torch.Tensor, right: torch.Tensor, scale_a: Any = 1, scale_b: Any = 1, bias: Any = None, *_: Any, **__: Any
) -> torch.Tensor:
    """`_scaled_mm` takes only float8. Scales for blocks do not broadcast, and such a product keeps its rounding."""
    product = (left * scale_a) @ (right * scale_b)
    return product if bias is None else product + bias


def _laid_out(tensor: torch.Tensor, slot: Slot) -> torch.Tensor:
    """Some kernels rely on the memory layout that their caller arranged."""
    strides = slot.strides
    if strides is None or tensor.stride() == strides or len(strides) != tensor.ndim or 0 in strides:
        return tensor.clone() if slot.written else tensor
    order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
