"""Which module, which layer of a library and which line of the user's code is behind each equation."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

PATH_MARK = "layerglass:"
"""Begins a named scope that holds a module's whole path."""

_LIBRARIES = ("jax", "jaxlib", "flax", "keras", "equinox", "haiku", "einops", "numpy", "absl", "layerglass")
_NAMESPACES = ("jax.nn", "jax.image", "flax.linen", "flax.nnx", "keras.layers", "keras.activations", "keras.ops")
_CONTAINERS = re.compile(
    r"Module|Layer|Sequential|Wrapper|Lambda|Pipeline|TimeDistributed|Bidirectional|RNN|Vmap|Scan|(Flax|Jax)Layer"
)
_FLAX_FUNCTIONS = ("avg_pool", "max_pool", "dot_product_attention")
_NAME = re.compile(r"[\w-]+")


class Place(NamedTuple):
    scope: tuple[str, ...] = ()
    source: str | None = None
    called: str | None = None
    """The library's layer or function that the user's line called, as in "flax.linen.LayerNorm"."""
    differentiated: bool = False
    """It belongs to a derivative, where equations keep the names of the functions that they came from."""
    turns: str = ""
    """As in "scan[2]/", for the loops around it."""


class Places:
    def __init__(self) -> None:
        self._names = dict(_public_code())
        folders = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
        self._libraries = tuple(f"{Path(file).parent}{os.sep}" for file in folders if file)
        self._callers: dict[Any, tuple[str | None, str | None]] = {}
        self._is_users: dict[str, bool] = {}

    def of(self, equation: Any, outer: Place) -> Place:
        """An equation knows only what happened inside its own jitted function or loop. `outer` has the rest."""
        scope, differentiated = outer.scope, outer.differentiated
        for entry in equation.source_info.name_stack.stack:
            if type(entry).__name__ == "Transform":
                differentiated |= entry.name in ("jvp", "transpose")
            elif entry.name.startswith(PATH_MARK):
                scope = tuple(filter(None, entry.name.removeprefix(PATH_MARK).split(".")))
            elif _NAME.fullmatch(entry.name):  # Not an einsum's formula, nor Linen's "module.method".
                scope += (entry.name,)
            elif (module := entry.name.partition(".")[0]) not in scope[-1:] and _NAME.fullmatch(module):
                scope += (module,)
        if (traceback := equation.source_info.traceback) not in self._callers:
            self._callers[traceback] = self._caller(traceback)
        source, called = self._callers[traceback]
        return Place(
            scope, source or outer.source, called if source else outer.called or called, differentiated, outer.turns
        )

    def is_users(self, file: str) -> bool:
        if file not in self._is_users:
            self._is_users[file] = not (file.startswith(self._libraries) or _is_pythons(file))
        return self._is_users[file]

    def _caller(self, traceback: Any) -> tuple[str | None, str | None]:
        called = None
        for code, instruction in frames_of(traceback):
            if self.is_users(code.co_filename):
                return f"{code.co_filename}:{traceback.code_addr2line(code, instruction)}", called
            if code.co_name == "staged":  # Older releases keep the frames of whoever called us.
                break
            called = self._names.get(code, called)
        return None, called


def frames_of(traceback: Any) -> Iterator[tuple[CodeType, int]]:
    """Innermost first."""
    return zip(*traceback.raw_frames(), strict=True) if traceback else iter(())


def _is_pythons(file: str) -> bool:
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return is_standard or file.startswith("<frozen")


def _public_code() -> Iterator[tuple[CodeType, str]]:
    """Later entries win."""
    for namespace in reversed(_NAMESPACES):
        if namespace in sys.modules:
            yield from _code_in(namespace)


@functools.cache
def _code_in(namespace: str) -> list[tuple[CodeType, str]]:
    found = []
    for name, thing in sorted(vars(sys.modules[namespace]).items(), key=lambda item: -len(item[0])):
        if isinstance(thing, type):
            is_layer = not _CONTAINERS.fullmatch(name) and namespace.startswith(("flax", "keras.layers"))
            method = "call" if namespace == "keras.layers" else "__call__"
            thing = getattr(thing, method, None) if is_layer else None
        elif namespace.startswith("flax") and name not in _FLAX_FUNCTIONS:
            continue
        with contextlib.suppress(AttributeError, ValueError):
            found.append((inspect.unwrap(thing).__code__, f"{namespace}.{name}"))
    return found
