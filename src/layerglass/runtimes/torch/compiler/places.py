"""The module and the source line of an operator in compiled code, where no hook runs."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from torch import fx, nn

from layerglass.runtimes.torch.compiler.private import module_id
from layerglass.runtimes.torch.private import current_node, next_node_number, node_number
from layerglass.runtimes.torch.scopes import Scope, Scopes, call_model, is_user_code, user_lines

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_ASSIGNED = re.compile(r"\s*(\w*)")


class GraphCall(NamedTuple):
    """One graph serves every repeat of a compiled block, and names the modules of the first."""

    first: Scope
    now: Scope


class Places(Scopes):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.node: fx.Node | None = None
        """Set while we run a graph ourselves."""
        self._paths = {id(module): tuple(path.split(".")) if path else () for path, module in model.named_modules()}
        self._call: GraphCall | None = None
        self._calls: dict[int, GraphCall] = {}
        self._places: dict[int, tuple[Scope, str | None]] = {}
        self._lines: dict[CodeType, list[fx.Node | None]] = {}

    def caller(self) -> Scope:
        for frame in _frames():
            if frame.f_code.co_name == "_call_impl" and (path := self._paths.get(id(frame.f_locals["self"]))):
                return path
        return ()

    @contextlib.contextmanager
    def calling(self, call: GraphCall) -> Iterator[None]:
        outer, self._call, first = self._call, call, next_node_number()
        try:
            yield
        finally:
            self._call = outer
            self._calls |= dict.fromkeys(range(first, next_node_number()), call)

    def scope_and_source(self) -> tuple[Scope, str | None]:
        number = None if (backward := current_node()) is None else node_number(backward)
        call = self._call if number is None else self._calls.get(number)
        if call and (node := self.node or self.running()[1]):
            place = self._place_of(node, call)
        elif number is not None:
            return self._places.get(number, ((), None))
        else:
            place = self.caller(), next(iter(user_lines(1, call_model.__code__)), None)
        self._places.setdefault(next_node_number() - 1, place)
        return place

    def running(self) -> tuple[nn.Module | None, fx.Node | None]:
        """The graph that another back end runs now, and its node."""
        for frame in _frames():
            code = frame.f_code
            if code.co_name == "run_node" and isinstance(runner := frame.f_locals.get("self"), fx.Interpreter):
                return runner.module, frame.f_locals.get("n")
            if code.co_name == "forward" and isinstance(module := frame.f_locals.get("self"), fx.GraphModule):
                if code not in self._lines:
                    nodes = {node.name: node for node in module.graph.nodes}
                    self._lines[code] = [nodes.get(_ASSIGNED.match(x)[1]) for x in module.code.split("\n")]  # type: ignore[index]
                return module, next(iter(self._lines[code][frame.f_lineno - 1 :]), None)
        return None, None

    def _place_of(self, node: fx.Node, call: GraphCall) -> tuple[Scope, str | None]:
        path = self._paths.get(module_id(node) or 0, call.first)
        if path[: len(call.first)] == call.first:
            path = call.now + path[len(call.first) :]
        frames = reversed(_FRAME.findall(node.meta.get("stack_trace") or ""))
        return path, next((f"{file}:{line}" for file, line in frames if is_user_code(file)), None)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not call_model.__code__:
        yield frame
        frame = frame.f_back
