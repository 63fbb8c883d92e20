"""Which call of a module, and which line of the user's code, is behind the operator that runs now."""

from __future__ import annotations

import bisect
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, Generic, TypeVar

import torch

from layerglass.runtimes.torch.private import current_node, next_node_number, node_number

Scope = tuple[str, ...]
PACKAGE = Path(__file__).parents[2]
_NOT_USER_CODE = (f"{Path(torch.__file__).parent}{os.sep}", f"{PACKAGE}{os.sep}", "<")
_Call = TypeVar("_Call")


class CallStack(Generic[_Call]):
    """The calls of modules that have begun and not ended, and the call that made each node of autograd's graph.

    Autograd numbers its nodes as the forward pass makes them, so each call owns ranges of those numbers.
    """

    def __init__(self, outermost: _Call) -> None:
        self.open = [outermost]
        self._range_starts, self._owners = [0], [outermost]

    def push(self, call: _Call) -> None:
        self.open.append(call)
        self._start_range()

    def pop(self) -> _Call:
        call = self.open.pop()
        self._start_range()
        return call

    def current(self) -> tuple[_Call, Any]:
        """The call that the running operator belongs to, and its autograd node if it is of the backward pass."""
        node = current_node()
        if node is None or len(self.open) > 1:  # Checkpointing calls modules again during the backward pass.
            return self.open[-1], None
        return self._owners[bisect.bisect_right(self._range_starts, node_number(node)) - 1], node

    def _start_range(self) -> None:
        if (number := next_node_number()) >= self._range_starts[-1]:
            self._range_starts.append(number)
            self._owners.append(self.open[-1])


class Scopes(CallStack[Scope]):
    """A call stack of module paths, with the hooks that keep it up to date."""

    def __init__(self) -> None:
        super().__init__(())
        self._sources: dict[int, str | None] = {}

    def enter(self, path: str, *_: Any) -> None:
        self.push(tuple(path.split(".")))

    def leave(self, *_: Any) -> None:
        self.pop()

    def scope_and_source(self) -> tuple[Scope, str | None]:
        """An operator of the backward pass gets its forward operator's line, unless the user wrote that backward."""
        scope, node = self.current()
        if node is not None and not isinstance(node, torch.autograd.function.BackwardCFunction):
            return scope, self._sources.get(node_number(node))
        (source,) = user_lines(1, call_model.__code__) or (None,)
        if node is None:
            self._sources.setdefault(next_node_number() - 1, source)
        return scope, source


def call_model(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`Scopes` looks for the model's line only inside this call, so that it never blames the code that called us."""
    return function(*args, **kwargs)


def user_lines(most: int, stop_at: object = None) -> list[str]:
    """The innermost "file:line" of the call stack that are not PyTorch's or ours. `stop_at` is a function's code."""
    lines: list[str] = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and (code := frame.f_code) is not stop_at:
        if is_user_code(code.co_filename):
            lines.append(f"{code.co_filename}:{frame.f_lineno}")
            if len(lines) == most:
                break
        frame = frame.f_back
    return lines


@functools.cache
def is_user_code(file: str) -> bool:
    return not file.startswith(_NOT_USER_CODE)
