"""Runs a call again, operator by operator, to find which one first makes a NaN or an Inf that matters."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from layerglass.runtimes.inputs.nesting import leaves
from layerglass.runtimes.torch.scopes import Scopes
from layerglass.runtimes.trace import Trace

# Masks are filled with -inf on purpose, and new memory holds anything.
_FILLING = ("full", "new_full", "fill", "masked_fill", "scalar_tensor", "where", "constant_pad", "lift_fresh")
_UNINITIALIZED = ("empty", "new_empty")
_RISKY = ("Log", "Div", "Sqrt", "Rsqrt", "Exp", "Pow", "Reciprocal", "Acos", "Asin", "Atanh", "Tan", "Xlogy", "Std")


class Origin(NamedTuple):
    operator: str | None
    layer: str | None
    sentence: str
    source: str | None = None
    harmless: bool = False
    """An infinity that was put there on purpose. Whatever turns it into a NaN is the origin of that."""


class Tracer(TorchDispatchMode):
    """Each non-finite tensor carries its origin, so a NaN that is masked away later takes no blame."""

    def __init__(self, module: nn.Module, path: str) -> None:
        super().__init__()
        self.scopes = Scopes(Trace())
        self._path = path
        self._origins: dict[int, Origin] = {}
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if kind := _kind(tensor):
                name = f"{path}.{name}".lstrip(".")
                harmless = kind == "Inf" and not isinstance(tensor, nn.Parameter)
                origin = Origin(None, name.rpartition(".")[0] or None, f"{name} already holds {kind}", None, harmless)
                self._origins[_memory(tensor)] = origin

    def add_input(self, name: str, tensor: torch.Tensor) -> None:
        if kind := _kind(tensor):
            harmless = kind == "Inf" and "mask" in name
            self._origins[_memory(tensor)] = Origin(None, None, f"the argument {name!r} holds {kind}", None, harmless)

    def origin_of(self, result: Any) -> Origin | None:
        found = (self._origins.get(_memory(tensor)) for tensor in tensors_in(result) if _kind(tensor))
        return next((origin for origin in found if origin and not origin.harmless), None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        read = tensors_in((args, kwargs or {}))
        kinds = [_kind(tensor) for tensor in read]  # Before the operator can overwrite them.
        extremes = [_extremes(tensor) for tensor in read]
        inherited = [self._origins.get(_memory(tensor)) for tensor, kind in zip(read, kinds, strict=True) if kind]
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            kind = None if name.startswith(_UNINITIALIZED) else _kind(tensor)
            if kind is None:
                if _memory(tensor) not in map(_memory, read):
                    self._origins.pop(_memory(tensor), None)
                continue
            blamed = next((origin for origin in inherited if origin and not origin.harmless), None)
            if blamed is None and kind == "Inf" and (inherited or name.startswith(_FILLING)) and not _is_loss(name):
                blamed = Origin(None, None, "", None, True)
            self._origins[_memory(tensor)] = blamed or self._made_here(name, kind, tensor, extremes)
        return result

    def _made_here(self, operator: str, kind: str, made: torch.Tensor, extremes: list[str]) -> Origin:
        scope, source = self.scopes.current()
        layer = ".".join(filter(None, (self._path, *scope))) or None
        inputs = " and ".join(filter(None, extremes))
        sentence = f"{operator} makes {kind} in {str(made.dtype).removeprefix('torch.')}"
        return Origin(operator, layer, sentence + f" from inputs in {inputs}" * bool(inputs), source)


@contextlib.contextmanager
def tracing(module: nn.Module, path: str, inputs: dict[str, Any]) -> Iterator[Tracer]:
    tracer = Tracer(module, path)
    for name, tensor in leaves("", inputs):
        if isinstance(tensor, torch.Tensor):
            tracer.add_input(name, tensor)
    with tracer.scopes.following(module), tracer:
        yield tracer


def risky_operators(loss: Any, ends: set[Any]) -> list[str]:
    """Those between the model's outputs and the loss that can make a NaN or an Inf from moderate numbers."""
    pending, seen, found = [getattr(loss, "grad_fn", None)], set(ends), set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            name = type(node).__name__.partition("Backward")[0]
            if name.removesuffix("1P").rstrip("012") in _RISKY:
                found.add(name.lower())
            pending += [following for following, _ in node.next_functions]
    return sorted(found)


def tensors_in(thing: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves("", thing) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


def _is_loss(operator: str) -> bool:
    return "loss" in operator


def _kind(tensor: torch.Tensor) -> str | None:
    if not tensor.is_floating_point() or tensor.layout != torch.strided or bool(tensor.isfinite().all()):
        return None
    return "NaN" if bool(tensor.isnan().any()) else "Inf"


def _extremes(tensor: torch.Tensor) -> str:
    if not tensor.is_floating_point() or not tensor.numel():
        return ""
    return f"[{tensor.min().item():.3g}, {tensor.max().item():.3g}]"


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
