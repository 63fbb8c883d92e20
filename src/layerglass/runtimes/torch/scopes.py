"""Which module, and which line of its code, is behind the operator that runs now."""

from __future__ import annotations

import bisect
import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from layerglass.runtimes.trace import Trace

Scope = tuple[str, ...]
_NOT_MODEL_CODE = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}", "<")


class Scopes:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._open: list[tuple[Scope, int]] = [((), 0)]
        # Autograd numbers its nodes as the forward pass makes them, which ties each to a module.
        self._numbers = [0]
        self._from_number: list[Scope] = [()]
        self._sources: dict[int, str | None] = {}

    @contextlib.contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                if path and not isinstance(module, torch.jit.ScriptModule):
                    enter = functools.partial(self._enter, tuple(path.split(".")))
                    hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                    hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def current(self) -> tuple[Scope, str | None]:
        node = torch._C._current_autograd_node()
        if node is None or len(self._open) > 1:  # Checkpointing calls modules again during the backward pass.
            source = _model_line()
            self._sources.setdefault(_next_number() - 1, source)
            return self._open[-1][0], source
        number = node._sequence_nr()
        custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        scope = self._from_number[bisect.bisect_right(self._numbers, number) - 1]
        return scope, _model_line() if custom else self._sources.get(number)

    def _enter(self, scope: Scope, *_: Any) -> None:
        self._open.append((scope, len(self._trace.kinds)))
        self._mark()

    def _leave(self, module: nn.Module, *_: Any) -> None:
        scope, first_step = self._open.pop()
        if first_step == len(self._trace.kinds) and "Drop" not in type(module).__name__:
            self._trace.idle_modules.append((first_step, scope))
        self._mark()

    def _mark(self) -> None:
        if _next_number() >= self._numbers[-1]:
            self._numbers.append(_next_number())
            self._from_number.append(self._open[-1][0])


def _next_number() -> int:
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def _model_line() -> str | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_call_model":
        if not frame.f_code.co_filename.startswith(_NOT_MODEL_CODE):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None
