"""Sees the outermost call of any module, through one global hook."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from layerglass.runtimes.torch.private import global_pre_hooks, is_compiling, keywords_of_call, outside_compiler

Watcher = Callable[[nn.Module, Any, Any], None]

_KEY = -1
"""Compiled code is guarded on the hooks' keys, so a new one in each step would have it compiled again."""
_watchers: list[Watcher] = []


@contextlib.contextmanager
def before_any_module(watcher: Watcher) -> Iterator[None]:
    """Calls `watcher(module, args, kwargs)`, except in compiled code."""
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
    _watchers.append(watcher)
    global_pre_hooks[_KEY] = _hook
    try:
        yield
    finally:
        _watchers.remove(watcher)
        if not _watchers:
            global_pre_hooks.pop(_KEY, None)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For the inside of a model, where the hook would cost time and be traced by the compiler."""
    global_pre_hooks.pop(_KEY, None)
    try:
        yield
    finally:
        if _watchers:
            global_pre_hooks[_KEY] = _hook


def _hook(module: nn.Module, args: Any) -> None:
    if not is_compiling():
        _tell(module, args, keywords_of_call(sys._getframe(1)))


@outside_compiler
def _tell(*call: Any) -> None:
    for watcher in tuple(_watchers):
        watcher(*call)
