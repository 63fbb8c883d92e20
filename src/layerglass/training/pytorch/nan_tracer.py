"""Runs a call again, operator by operator, to find which one first makes a NaN or an Inf that matters."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from torch import nn

from layerglass.runtimes.torch.attention import as_expected
from layerglass.runtimes.torch.dispatch import describe, tensors_in
from layerglass.runtimes.torch.modules import hook_modules, named_tensors, stored_tensors
from layerglass.runtimes.torch.private import TorchDispatchMode
from layerglass.runtimes.torch.scopes import Scopes
from layerglass.runtimes.torch.unwritten import clear_unwritten

# Masks are filled with -inf on purpose.
_FILLING = ("full", "new_full", "fill", "masked_fill", "scalar_tensor", "where", "constant_pad", "lift_fresh")
_RISKY = ("Log", "Div", "Sqrt", "Rsqrt", "Exp", "Pow", "Reciprocal", "Acos", "Asin", "Atanh", "Tan", "Xlogy", "Std")


class Origin(NamedTuple):
    operator: str | None
    layer: str | None
    sentence: str
    source: str | None = None
    harmless: bool = False
    """An infinity that was put there on purpose. Whatever turns it into a NaN is the origin of that."""


class NanTracer(TorchDispatchMode):
    """Each non-finite tensor carries its origin, so a NaN that is masked away later takes no blame."""

    def __init__(self, module: nn.Module, path: str, inputs: dict[str, Any]) -> None:
        super().__init__()
        self._scopes = Scopes()
        self._path = path
        self._origins: dict[int, Origin] = {}
        for name, tensor in stored_tensors(module).items():
            if kind := _nan_or_inf(tensor):
                name = f"{path}.{name}".lstrip(".")
                harmless = kind == "Inf" and not isinstance(tensor, nn.Parameter)
                origin = Origin(None, name.rpartition(".")[0] or None, f"{name} already holds {kind}", None, harmless)
                self._origins[_address(tensor)] = origin
        for name, tensor in named_tensors(inputs).items():
            if kind := _nan_or_inf(tensor):
                sentence, harmless = f"the argument {name!r} holds {kind}", kind == "Inf" and "mask" in name
                self._origins[_address(tensor)] = Origin(None, None, sentence, None, harmless)

    def following(self, module: nn.Module) -> contextlib.ExitStack:
        return hook_modules(list(module.named_modules())[1:], self._scopes.enter, self._scopes.leave, prepend=True)

    def origin_of(self, result: Any) -> Origin | None:
        found = (self._origins.get(_address(tensor)) for tensor in dense_tensors(result) if _nan_or_inf(tensor))
        return next((origin for origin in found if origin and not origin.harmless), None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = describe(func).name
        read = dense_tensors((args, kwargs or {}))
        kinds = [_nan_or_inf(tensor) for tensor in read]  # Before the operator can overwrite them.
        extremes = [_extremes(tensor) for tensor in read]
        inherited = [self._origins.get(_address(tensor)) for tensor, kind in zip(read, kinds, strict=True) if kind]
        result = func(*as_expected(describe(func), args), **(kwargs or {}))
        clear_unwritten(describe(func), args, kwargs or {}, tensors_in(result))
        for tensor in dense_tensors(result):
            kind = None if describe(func).allocates else _nan_or_inf(tensor)
            if kind is None:
                if _address(tensor) not in map(_address, read):
                    self._origins.pop(_address(tensor), None)
                continue
            blamed = next((origin for origin in inherited if origin and not origin.harmless), None)
            if blamed is None and kind == "Inf" and (inherited or name.startswith(_FILLING)) and "loss" not in name:
                blamed = Origin(None, None, "", None, True)
            self._origins[_address(tensor)] = blamed or self._made_here(name, kind, tensor, extremes)
        return result

    def _made_here(self, operator: str, kind: str, made: torch.Tensor, extremes: list[str]) -> Origin:
        scope, source = self._scopes.scope_and_source()
        layer = ".".join(filter(None, (self._path, *scope))) or None
        inputs = " and ".join(filter(None, extremes))
        sentence = f"{operator} makes {kind} in {str(made.dtype).removeprefix('torch.')}"
        return Origin(operator, layer, sentence + f" from inputs in {inputs}" * bool(inputs), source)


def risky_operators(loss: Any, output_nodes: set[Any]) -> list[str]:
    """The operators between the model's outputs and the loss that can make a NaN or an Inf from moderate numbers."""
    pending, seen, found = [getattr(loss, "grad_fn", None)], set(output_nodes), set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            name = type(node).__name__.partition("Backward")[0]
            if name.removesuffix("1P").rstrip("012") in _RISKY:
                found.add(name.lower())
            pending += [following for following, _ in node.next_functions]
    return sorted(found)


def dense_tensors(thing: Any) -> list[torch.Tensor]:
    return [tensor for tensor in named_tensors(thing).values() if tensor.layout == torch.strided]


def _nan_or_inf(tensor: torch.Tensor) -> str | None:
    if not tensor.is_floating_point() or tensor.layout != torch.strided or bool(tensor.isfinite().all()):
        return None
    return "NaN" if bool(tensor.isnan().any()) else "Inf"


def _extremes(tensor: torch.Tensor) -> str:
    if not tensor.is_floating_point() or not tensor.numel():
        return ""
    return f"[{tensor.min().item():.3g}, {tensor.max().item():.3g}]"


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
