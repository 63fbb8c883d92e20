"""The two passes of a user's `torch.autograd.Function` as plain functions, which can run again without autograd."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import Function, FunctionCtx


class _Context(FunctionCtx):
    def __init__(self, attributes: Mapping[str, Any]) -> None:
        vars(self).update(attributes)


def held_tensors(context: Any, saved: Sequence[Any]) -> dict[int | str, torch.Tensor]:
    """What a forward pass leaves for the backward pass, by position or by the attribute's name."""
    held: dict[Any, Any] = dict(enumerate(saved)) | vars(context)
    return {key: tensor for key, tensor in held.items() if isinstance(tensor, torch.Tensor)}


class Forward:
    """Gives the result, and then the tensors that the pass left under `keys`."""

    def __init__(self, function: Any, args: Sequence[Any], keys: Sequence[int | str]) -> None:
        self._function, self._keys = function, keys
        self._needs = tuple(isinstance(argument, torch.Tensor) and argument.requires_grad for argument in args)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, context = self._function, _Context({"needs_input_grad": self._needs, "to_save": ()})
        for argument, needs in zip(args, self._needs, strict=True):
            if needs:
                argument.requires_grad_()
        if function.setup_context is Function.setup_context:
            result = function.forward(context, *args, **kwargs)
        else:
            function.setup_context(context, args, result := function.forward(*args, **kwargs))
        held = held_tensors(context, context.to_save)
        return result, [held[key] for key in self._keys]


class Backward:
    def __init__(self, function: Any, needs: Sequence[bool]) -> None:
        self._backward = function.backward if function.vjp is Function.vjp else function.vjp
        self._needs = needs

    @property
    def source(self) -> str | None:
        code = getattr(inspect.unwrap(self._backward), "__code__", None)
        return code and f"{code.co_filename}:{code.co_firstlineno}"

    def __call__(self, gradients: Sequence[Any], saved: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        context = _Context({**attributes, "needs_input_grad": self._needs, "saved_tensors": tuple(saved)})
        return self._backward(context, *gradients)

    def first(self, saved: Sequence[Any], attributes: Mapping[str, Any], gradient: torch.Tensor) -> torch.Tensor:
        result = self([gradient], saved, attributes)
        return result[0] if isinstance(result, tuple) else result
