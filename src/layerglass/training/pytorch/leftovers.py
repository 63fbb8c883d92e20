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


class Leftovers:
    """Follows a few parameters from an optimizer's 1st, 2nd, 4th, 8th... step to its next, so it soon costs nothing."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Any], report: Callable[[str | None], None]) -> None:
        self._model, self._report = model, report
        self._counts = [0] * len(optimizers)
        self._witnesses: dict[int, list[_Witness]] = {}
        self._found = False
        self._hooks = [
            optimizer.register_step_post_hook(Hook(functools.partial(self._after_step, at), _TASK))
            for at, optimizer in enumerate(optimizers)
        ]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for at in list(self._witnesses):
            self._dismiss(at)

    def _after_step(self, at: int, optimizer: Any, *_: Any) -> None:
        if (carried := self._dismiss(at)) and not self._found:
            self._found = True
            self._report(next((name for name, p in self._model.named_parameters() if p is carried[0]), None))
        self._counts[at] += 1
        if not self._found and self._counts[at].bit_count() == 1:
            groups = (
                [p for p in group["params"] if p.grad is not None and p.requires_grad and p.is_leaf]
                for group in optimizer.param_groups
            )
            self._witnesses[at] = [_Witness(p) for held in groups for p in held[:1] + held[1:][-1:]]

    def _dismiss(self, at: int) -> list[torch.Tensor]:
        return [witness.parameter for witness in self._witnesses.pop(at, ()) if witness.close()]


class _Witness:
    """Only the whole stretch between two steps tells. An adversary's backward pass, say, adds to a used gradient,
    which is then cleared in good time."""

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
