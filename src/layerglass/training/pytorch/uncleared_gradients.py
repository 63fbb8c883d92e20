"""Notices a forgotten `zero_grad`: a backward pass that adds to the gradient that the optimizer has already used."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from layerglass.runtimes.torch.hooks import Hook, local
from layerglass.training.measuring import sample_of

_TASK = "look for gradients that are not cleared"


class UnclearedGradients:
    """Watches a few gradients after an optimizer's 1st, 2nd, 4th, 8th... step, so it soon costs nothing."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Any], report: Callable[[str | None], None]) -> None:
        self._model, self._report = model, report
        self._counts = [0] * len(optimizers)
        self._watched: dict[int, list[_WatchedGradient]] = {}
        self._found = False
        self._hooks = [
            optimizer.register_step_post_hook(Hook(functools.partial(self._after_step, at), _TASK))
            for at, optimizer in enumerate(optimizers)
        ]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for at in list(self._watched):
            self._stop_watching(at)

    def _after_step(self, at: int, optimizer: Any, *_: Any) -> None:
        if (uncleared := self._stop_watching(at)) and not self._found:
            self._found = True
            self._report(next((name for name, p in self._model.named_parameters() if p is uncleared[0]), None))
        self._counts[at] += 1
        if not self._found and self._counts[at].bit_count() == 1:
            groups = (
                [p for p in group["params"] if p.grad is not None and p.requires_grad and p.is_leaf]
                for group in optimizer.param_groups
            )
            self._watched[at] = [_WatchedGradient(p) for held in groups for p in held[:1] + held[1:][-1:]]

    def _stop_watching(self, at: int) -> list[torch.Tensor]:
        return [watched.parameter for watched in self._watched.pop(at, ()) if watched.close()]


class _WatchedGradient:
    """One parameter's gradient, from one optimizer step to the next.

    Only the whole interval shows a fault. In a GAN, a backward pass adds to a used gradient that is cleared in time.
    """

    def __init__(self, parameter: Any) -> None:
        self.parameter: Any = parameter
        self._gradient = weakref.ref(parameter.grad)
        self._used = sample_of(local(parameter.grad))
        self._kept, self._added = True, False
        self._hooks = contextlib.ExitStack()
        self._hooks.enter_context(parameter.register_hook(Hook(self._before_adding, _TASK)))
        # The first hook is called by `autograd.grad` too, which adds nothing.
        self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(Hook(self._after_adding, _TASK)))

    def close(self) -> bool:
        """Whether the used gradient is part of the present one."""
        self._hooks.close()
        return self._added and self._is_kept()

    def _is_kept(self) -> bool:
        gradient = self.parameter.grad
        is_same = gradient is not None and gradient is self._gradient()
        return self._kept and is_same and bool(local(gradient).any())

    def _before_adding(self, _: torch.Tensor) -> None:
        self._kept = self._is_kept()
        if self._kept and not self._added:  # One that was scaled down is kept on purpose.
            self._kept = torch.equal(sample_of(local(self.parameter.grad)), self._used)

    def _after_adding(self, _: torch.Tensor) -> None:
        self._added = True
