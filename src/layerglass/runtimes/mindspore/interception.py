"""Shows each call of a cell and of an operator to an observer.

`MsDispatchMode` misses indexing, concatenation and compiled functions, so those are wrapped by hand.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import mindspore as ms
from mindspore.graph import api
from mindspore.ops.auto_generate import gen_ops_prim, pyboost_inner_prim

_READS = ("asnumpy", "numpy", "tolist", "item", "__bool__", "__int__", "__float__", "__index__")


class Observer(Protocol):
    paused: bool
    """Set while an operator or our own code runs."""

    def operator(self, op: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Returns `function(*args)`."""

    def read_by_python(self, tensor: Any) -> None: ...

    def made_by_python(self, tensor: Any) -> None: ...


def watching_cells(
    on_call: Callable[[Any, Callable[..., Any], Any, Any], Any],
) -> contextlib.AbstractContextManager[None]:
    """`on_call` gets the cell, its own way to be called, and the arguments. Hooks would be compiled into graphs."""

    def wrapped(call: Any, cell: Any, *args: Any, **kwargs: Any) -> Any:
        return on_call(cell, functools.partial(call, cell), args, kwargs)

    return _wrapping(ms.nn.Cell, "__call__", wrapped, lambda: False)


@contextlib.contextmanager
def watching_operators(observer: Observer) -> Iterator[None]:
    class Mode(ms.MsDispatchMode):  # type: ignore[misc]
        def __ms_dispatch__(self, func: Any, args: Any = (), kwargs: Any = None) -> Any:
            function = functools.partial(func, **kwargs) if kwargs else func
            return function(*args) if observer.paused else observer.operator(func.name, function, args)

    def get_item(get: Any, tensor: Any, index: Any) -> Any:
        return observer.operator("getitem", get, (tensor, index))

    def set_item(put: Any, tensor: Any, index: Any, value: Any) -> None:
        def written(tensor: Any, index: Any, value: Any) -> Any:
            put(tensor, index, value)
            return tensor

        observer.operator("setitem", written, (tensor, index, value))

    def joined(op: str) -> Callable[..., Any]:
        return lambda call, primitive, *args: observer.operator(op, functools.partial(call, primitive), args)

    def compiled(call: Any, executor: Any, *args: Any, **kwargs: Any) -> Any:
        return observer.operator("jit", lambda args, kwargs: call(executor, *args, **kwargs), (args, kwargs))

    def read(method: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        observer.read_by_python(tensor)
        return method(tensor, *args, **kwargs)

    def made(initialize: Any, tensor: Any, *args: Any, **kwargs: Any) -> None:
        initialize(tensor, *args, **kwargs)
        observer.made_by_python(tensor)

    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        *((kind, "__getitem__", get_item) for kind in (ms.Tensor, ms.Parameter)),
        *((kind, "__setitem__", set_item) for kind in (ms.Tensor, ms.Parameter)),
        *((ms.Tensor, name, read) for name in _READS),
        (ms.Tensor, "__init__", made),
        (getattr(pyboost_inner_prim, "_PyboostConcatPrim", None), "__call__", joined("Concat")),
        (getattr(pyboost_inner_prim, "_PyboostStackExtPrim", None), "__call__", joined("StackExt")),
        (getattr(gen_ops_prim, "Concat", None), "__call__", joined("Concat")),
        (getattr(api, "_JitExecutor", None), "__call__", compiled),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, wrapper in wrappers:
            if owner is not None and hasattr(owner, name):
                stack.enter_context(_wrapping(owner, name, wrapper, lambda: observer.paused))
        with Mode():
            try:
                yield
            finally:
                # An operator that failed in the background would raise while the mode is left, and keep it on.
                api._pynative_executor.sync()


@contextlib.contextmanager
def _wrapping(owner: type, name: str, wrapper: Callable[..., Any], is_off: Callable[[], bool]) -> Iterator[None]:
    """`wrapper` gets the method first. Other threads, such as those that load data, are left alone."""
    method, was_own, thread = getattr(owner, name), name in vars(owner), threading.get_ident()

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if is_off() or threading.get_ident() != thread:
            return method(*args, **kwargs)
        return wrapper(method, *args, **kwargs)

    setattr(owner, name, wrapped)
    try:
        yield
    finally:
        setattr(owner, name, method) if was_own else delattr(owner, name)


def is_graph_mode() -> bool:
    return bool(ms.get_context("mode") == ms.GRAPH_MODE) and os.environ.get("MS_JIT") != "0"


def is_compiled(cell: Any) -> bool:
    return hasattr(cell.construct, "__wrapped_by_jit__")


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """MindSpore reads this variable at each call of a jitted function.

    It would also do for graph mode, but there `grad` then calls itself without end.
    """
    before = os.environ.get("MS_JIT")
    os.environ["MS_JIT"] = "0"
    try:
        with pynative_mode():
            yield
    finally:
        os.environ.pop("MS_JIT") if before is None else os.environ.update(MS_JIT=before)


@contextlib.contextmanager
def pynative_mode() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if ms.get_context("mode") == ms.GRAPH_MODE:
            ms.set_context(mode=ms.PYNATIVE_MODE)
            stack.callback(ms.set_context, mode=ms.GRAPH_MODE)
        yield
