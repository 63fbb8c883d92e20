"""Tells listeners of backward passes, clipping and updates, wherever in a process they happen.

Optimizers have global hooks. The other functions have none, so they are wrapped while anyone listens.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from layerglass.base.warn_once import Warner
from layerglass.formats.capture.training import BY_NORM, BY_VALUE
from layerglass.runtimes.torch.hooks import GradientsReadyHook
from layerglass.runtimes.torch.private import is_compiling, is_in_backward, optimizer_depth, outside_compiler

_CLIPS = {"clip_grad_norm_": (BY_NORM, "max_norm"), "clip_grad_value_": (BY_VALUE, "clip_value")}


class Listener:
    def before_backward(self) -> None: ...

    def after_backward(self, loss: Any) -> None: ...

    def after_clip(self, parameters: list[torch.Tensor], by: str, limit: float, norm: Any) -> None: ...

    def before_update(self, optimizer: Any) -> None:
        """The gradients are ready, even if a closure computes them."""

    def after_update(self, optimizer: Any) -> None: ...

    def skipped_update(self, optimizer: Any) -> None: ...


_listeners: list[Listener] = []
_installed = contextlib.ExitStack()
_warner = Warner()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    if not _listeners:
        _Wrappers().install(_installed)
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            _installed.close()


def _tell(event: str, *arguments: Any) -> None:
    for listener in tuple(_listeners):
        with _warner.shielding("record the optimizer's step"):
            getattr(listener, event)(*arguments)


class _Wrappers:
    def __init__(self) -> None:
        self._in_backward = False
        self._updates = 0

    def install(self, stack: contextlib.ExitStack) -> None:
        ready = GradientsReadyHook(functools.partial(_tell, "before_update"))
        before = outside_compiler(lambda *call: ready(*call) if optimizer_depth() <= 1 else None)
        stack.enter_context(register_optimizer_step_pre_hook(before))
        stack.enter_context(register_optimizer_step_post_hook(outside_compiler(self._after_update)))
        _replace(stack, [torch.autograd], "backward", self._backward)
        for name, (by, argument) in _CLIPS.items():
            _replace(stack, [clip_grad, torch.nn.utils], name, functools.partial(_clip, by, argument))
        scaler = getattr(torch.amp, "GradScaler", None) or sys.modules["torch.cuda.amp"].GradScaler
        _replace(stack, [scaler], "step", self._scaled_step)

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if optimizer_depth() <= 1:  # One optimizer may drive another, or call its base class.
            self._updates += 1
            _tell("after_update", optimizer)

    def _backward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if self._in_backward or is_in_backward():  # Reentrant checkpointing runs one pass inside another.
                return original(tensors, *args, **kwargs)
            _tell("before_backward")
            self._in_backward = True
            try:
                result = original(tensors, *args, **kwargs)
            finally:
                self._in_backward = False
            _tell("after_backward", tensors)
            return result

        return outside_compiler(backward)

    def _scaled_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            updates = self._updates
            result = original(scaler, optimizer, *args, **kwargs)
            if self._updates == updates and not is_compiling():
                _tell("skipped_update", optimizer)
            return result

        return step


def _clip(by: str, argument: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def clip(parameters: torch.Tensor | Iterable[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        if is_compiling():  # It stays in the compiled graph.
            return original(parameters, *args, **kwargs)
        listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        norm = original(listed, *args, **kwargs)
        _tell("after_clip", listed, by, args[0] if args else kwargs[argument], norm)
        return norm

    return clip


def _replace(stack: contextlib.ExitStack, owners: list[Any], name: str, wrap: Callable[[Any], Any]) -> None:
    for owner in owners:
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(wrap(original))
        setattr(owner, name, wrapper)
        stack.callback(_restore, owner, name, original, wrapper)


def _restore(owner: Any, name: str, original: Any, wrapper: Any) -> None:
    if getattr(owner, name) is wrapper:  # If not, another library has wrapped it since, and still calls it.
        setattr(owner, name, original)
