"""Hooks that stay out of the way of copying, pickling and compiling the user's model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from layerglass.base.warn_once import Warner
from layerglass.runtimes.torch.private import TorchDispatchMode, is_compiling


class Hook:
    """Warns if it fails. A copy of the model, such as one for a moving average, gets a hook that does nothing."""

    def __init__(self, action: Callable[..., Any] | None = None, task: str = "") -> None:
        self._action, self._task, self._warner = action, task, Warner()

    def __call__(self, *arguments: Any) -> None:
        if self._action is not None and not is_compiling():
            try:
                self._action(*arguments)
            except Exception:  # Entering a context at every call would cost more than many hooks do.
                with self._warner.shielding(self._task):
                    raise

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class GradientsReadyHook(Hook):
    """Runs before an optimizer's step, once the gradients exist. Lightning and LBFGS compute them in a closure."""

    def __call__(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        act = functools.partial(super().__call__, optimizer)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure) or is_compiling():
            return act()
        due = [act]

        def observed(*positional: Any, **named: Any) -> Any:
            loss = closure(*positional, **named)
            if due:
                due.pop()()
            return loss

        return (
            (args, {**kwargs, "closure": observed}) if "closure" in kwargs else ((args[0], observed, *args[2:]), kwargs)
        )


class NoCollectives(TorchDispatchMode):
    """Refuses collectives in a pass that only this rank runs. One would hang, or pair with another rank's."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("the model talks to other ranks")
        return func(*args, **(kwargs or {}))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Plain data: this rank's part of a sharded tensor, or the values of a sparse one."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # Anything else would wait for ranks that are not measuring.
        return tensor.to_local()
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def is_overflowing(optimizer: Any) -> bool:
    """Whether a loss scaler has told a fused optimizer to skip this step."""
    found = getattr(optimizer, "found_inf", None)
    return found is not None and bool(found)
