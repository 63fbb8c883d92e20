"""Runs or copies the user's model without leaving a change in it."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from typing_extensions import Self

from layerglass.formats.pytorch.subclasses import is_wrapper
from layerglass.runtimes.torch.compiled import compile_like, compilers
from layerglass.runtimes.torch.devices import seeded
from layerglass.runtimes.torch.memory import window_of
from layerglass.runtimes.torch.modules import device_of
from layerglass.runtimes.torch.sharding import reshard

SEED = 0


class Backup:
    """Keeps the user's tensors that a run writes to, such as a BatchNorm's statistics, and puts them back on exit."""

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

    def add(self, tensor: torch.Tensor, before: torch.Tensor | None = None) -> torch.Tensor:
        """Returns what it gets back: `before`, or a copy of what it holds now."""
        before = tensor.detach().clone() if before is None else before
        self._saved.append((tensor, tensor.detach(), before))
        return before


@contextlib.contextmanager
def preserved(model: nn.Module, fused: bool = False) -> Iterator[None]:
    """Undo what a run assigns to the modules, and seed it so that both sides draw the same random numbers.

    Unless `fused`, every operator runs by itself, where a hook can see it.
    """
    reshard(model)  # FSDP swaps its modules' parameters, so they are saved and restored in one known state.
    saved = [(held, held.copy()) for module in model.modules() for held in _containers(module)]
    devices = {device_of(model), *(tensor.device for tensor in (*model.parameters(), *model.buffers()))}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with (
            seeded(devices, SEED),
            torch.inference_mode(False),
            contextlib.nullcontext() if fused else _unfused(),
        ):
            random.seed(SEED)
            np.random.seed(SEED)
            yield
    finally:
        reshard(model)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for held, before in saved:
            held.clear()
            if isinstance(held, list):
                held.extend(before)
            else:
                held.update(before)


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    """The fast path runs a whole transformer layer as one operator, and TorchScript fuses from its third run on."""
    with contextlib.ExitStack() as stack:
        if attention := getattr(torch.backends, "mha", None):
            stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
            attention.set_fastpath_enabled(False)
        else:
            stack.enter_context(_Overriding())
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        yield


class _Overriding(TorchFunctionMode):
    """It changes nothing, but the fast path is not taken while any such mode is on."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def differentiable(model: nn.Module) -> Iterator[dict[str, nn.Parameter]]:
    """The floating parameters, frozen ones included, each with a gradient to compute."""
    parameters = {
        name: parameter
        for name, parameter in model.named_parameters()
        if (parameter.is_floating_point() or parameter.is_complex())
        and not parameter.is_inference()
        and (parameter.requires_grad or not is_wrapper(parameter))  # A quantized one has no gradient.
    }
    frozen = [parameter for parameter in parameters.values() if not parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        yield parameters
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def copied(model: nn.Module, replaced: dict[int, Any]) -> nn.Module:
    """`replaced` gives, by its `id`, what the copy is to have in the place of a part."""
    with _DetachingCopies():
        clone = copy.deepcopy(model, replaced | {id(compiler): compiler for compiler in compilers(model)})
    compile_like(model, clone)
    return clone


class _DetachingCopies(TorchFunctionMode):
    """PyTorch refuses to copy a computed tensor, as weight_norm and pruning leave on their modules."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _containers(module: nn.Module) -> list[Any]:
    """A module's attributes, and the lists and dictionaries among them, where models keep caches."""
    attributes = vars(module)
    return [
        attributes,
        *(held for held in attributes.values() if type(held) in (dict, list) and held is not attributes),
    ]
