"""Follows a model's modules through one step, and says where in their tree each operator belongs."""

from __future__ import annotations

import bisect
import contextlib
import fnmatch
import functools
import inspect
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from layerglass.base.errors import LayerglassError
from layerglass.base.files import strict
from layerglass.formats.calls import GRADIENTS, MODULE
from layerglass.formats.capture.lines import BUFFER, WEIGHT, Returned
from layerglass.formats.capture.writer import StepWriter
from layerglass.runtimes.inputs.nesting import leaves
from layerglass.runtimes.torch.capture.gradients import Backward, Edge, edge_of
from layerglass.runtimes.torch.capture.operators import Flow, Operators
from layerglass.runtimes.torch.capture.own_code import OwnCode
from layerglass.runtimes.torch.capture.values import Values
from layerglass.runtimes.torch.fast_math import inner_dtype

_NOT_USER_CODE = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[3]}{os.sep}", "<")
_FRAMES_KEPT = 8


@dataclass(slots=True)
class _Open:
    """A call of a module."""

    id: int | None
    chosen: bool
    first_node: int = 0
    edges: dict[Edge, str] = field(default_factory=dict)
    started: float = 0.0


class Watcher:
    def __init__(self, model: nn.Module, operators: bool, patterns: Sequence[str]) -> None:
        self._model, self._operators = model, operators
        if isinstance(model, torch.jit.ScriptModule):
            raise LayerglassError("a TorchScript module takes no hooks; capture the module that it was made from")
        paths = [path for path, _ in model.named_modules()]
        for pattern in patterns:
            if not any(fnmatch.fnmatchcase(path, pattern) for path in paths):
                raise LayerglassError(f"modules: the model has no module {pattern!r}; see its named_modules()")
        named = {path for path in paths if not patterns or any(fnmatch.fnmatchcase(path, p) for p in patterns)}
        self._chosen = {path for path in paths if not named.isdisjoint(_lineage(path))}
        self._watched = {above for path in self._chosen for above in _lineage(path)}

    def start(self, writer: StepWriter) -> None:
        model, self._writer, self._own_code = self._model, writer, OwnCode()
        names = {id(tensor): (name, BUFFER) for name, tensor in model.named_buffers()}
        parameters = list(model.named_parameters())
        names.update({id(tensor): (name, WEIGHT) for name, tensor in parameters})
        self._values = Flow(writer, names, self._where) if self._operators else Values(writer, names)
        self._for_backward = self._quietly(self._values.of), self._quietly(writer.add)
        self._open = [_Open(None, "" in self._chosen)]
        # Autograd numbers its nodes as the forward pass makes them, which ties each to a call.
        self._numbers, self._owners = [0], self._open[:]
        self._stacks: dict[int, int] = {}
        self._first_calls: dict[str, int] = {}
        self._backwards: list[Backward] = []
        self._model_calls, self._paused, self._used = 0, 0, False
        self._handles: list[Any] = []
        self._hooks = hooks = contextlib.ExitStack()
        if "torch._dynamo" in sys.modules:  # Code that is already compiled would not call the hooks.
            hooks.enter_context(torch.compiler.set_stance("force_eager"))
        enter, leave = self._for_users_calls(self._enter), self._for_users_calls(self._leave)
        gradient = self._for_users_calls(self._gradient)
        for path, module in model.named_modules():
            if path in self._watched and not isinstance(module, torch.jit.ScriptModule):
                self._handles += (
                    module.register_forward_pre_hook(functools.partial(enter, path), with_kwargs=True),
                    module.register_forward_hook(leave, always_call=True),
                )
        for name, parameter in parameters:
            learns = parameter.requires_grad and not nn.parameter.is_lazy(parameter)
            if learns and name.rpartition(".")[0] in self._chosen:
                self._handles.append(parameter.register_hook(functools.partial(gradient, name)))
        # An optimizer's arithmetic amplifies rounding. What it does shows in the weights of the next step.
        hooks.enter_context(register_optimizer_step_pre_hook(self._pause))
        hooks.enter_context(register_optimizer_step_post_hook(self._resume))
        if isinstance(self._values, Flow):
            hooks.enter_context(Operators(self._values))

    def stop(self) -> bool:
        """False if the model did not run."""
        self._hooks.close()
        for backward in self._backwards:
            backward.finish()
            self._handles += backward.handles
        for handle in self._handles:
            handle.remove()
        self._backwards, self._handles = [], []
        return self._used

    def _quietly(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Our own arithmetic must not be seen by any dispatch mode: ours, or that of selective checkpointing."""

        def quiet(*args: Any) -> Any:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                return function(*args)

        return torch.compiler.disable(quiet) if "torch._dynamo" in sys.modules else quiet

    def _for_users_calls(self, hook: Callable[..., None]) -> Callable[..., Any]:
        """`watch` runs the model too, for its graph or to trace a NaN."""
        return self._quietly(lambda *args: None if self._own_code.is_running() else hook(*args))

    def _pause(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._paused = not any(map(callable, (*args[1:], *kwargs.values())))  # A closure runs the model.

    def _resume(self, *_: Any) -> None:
        self._paused = False
        self._values.forget()

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        writer, values = self._writer, self._values
        place = self._place()
        if not path and not place.get("in_backward"):
            writer.micro_step, self._model_calls = self._model_calls, self._model_calls + 1
            self._first_calls.clear()
        call = _Open(None, path in self._chosen, _next_node())
        fields: dict[str, Any] = {"parent": place["parent"], "in_backward": place.get("in_backward", False)}
        if call.chosen:
            # The model's own arguments are named, so that a golden can be run on them.
            named = {**dict(zip(_argument_names(module, len(args), not path), args, strict=True)), **kwargs}
            tensors = {key: leaf for name, thing in named.items() for key, leaf in _tensors(name, thing).items()}
            call.edges = {edge_of(tensor): key for key, tensor in tensors.items() if tensor.requires_grad}
            stored = (*module._parameters.items(), *module._buffers.items())  # The public way takes far longer.
            fields["inputs"] = {key: values.of(tensor) for key, tensor in tensors.items()}
            fields["parameters"] = {name: values.of(tensor) for name, tensor in stored if tensor is not None}
            fields["settings"] = strict({k: v for k, v in named.items() if type(v) in (int, float, str, bool)}) or None
            if not self._operators:
                fields["precision"] = inner_dtype(module, tensors.values())
        call.id = writer.call(MODULE, type(module).__name__, module=path, stack=self._stack(), **fields)
        self._first_calls.setdefault(path, call.id)
        self._open.append(call)
        self._mark()
        self._used, call.started = True, time.perf_counter()

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        if len(self._open) == 1:  # The step began inside this call, or an earlier hook raised.
            return
        call = self._open[-1]
        seconds = round(time.perf_counter() - call.started, 7)
        outputs = _tensors("", result) if call.chosen else {}
        assert call.id is not None
        self._writer.add(Returned(call.id, {key: self._values.of(tensor) for key, tensor in outputs.items()}, seconds))
        self._open.pop()
        self._mark()
        if (not self._operators or module is self._model) and any(x.grad_fn is not None for x in outputs.values()):
            backward = Backward(call.id, *self._for_backward)
            backward.watch_outputs(outputs)
            if not self._operators:
                backward.watch_inputs(outputs, call.edges, call.first_node)
            self._backwards.append(backward)
        call.edges = {}  # They would keep autograd's graph alive.

    def _gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        """This rank's own gradient for one micro step, before it is accumulated or averaged."""
        path, _, key = name.rpartition(".")
        parent = next((self._first_calls[above] for above in _lineage(path) if above in self._first_calls), None)
        if gradient is not None:
            place = {"module": path, "parent": parent, "in_backward": True, "backward": True}
            self._writer.call(GRADIENTS, "gradient", **place, outputs={key: self._values.of(gradient)})

    def _place(self) -> dict[str, Any]:
        node = torch._C._current_autograd_node()
        if node is None or len(self._open) > 1:  # Checkpointing calls modules again during the backward pass.
            return {"parent": self._open[-1].id, "chosen": self._open[-1].chosen}
        number = node._sequence_nr()
        if hasattr(node, "variable"):  # An accumulator belongs to no call.
            return {"parent": None, "chosen": self._open[0].chosen, "in_backward": True, "backward": True}
        owner = self._owners[bisect.bisect_right(self._numbers, number) - 1]
        # Operators that checkpointing runs again have gradients on, where those of the backward pass do not.
        way = {"in_backward": True, "backward": not torch.is_grad_enabled()}
        return {"parent": owner.id, "chosen": owner.chosen, **way, "stack": self._stacks.get(number)}

    def _where(self) -> dict[str, Any] | None:
        if self._paused or self._writer.failed or self._own_code.is_running():
            return None
        place = self._place()
        if not place.pop("chosen"):
            return None
        if "in_backward" not in place:
            place["stack"] = self._stack()
            self._stacks.setdefault(_next_node() - 1, place["stack"])
        return place

    def _mark(self) -> None:
        if _next_node() >= self._numbers[-1]:
            self._numbers.append(_next_node())
            self._owners.append(self._open[-1])

    def _stack(self) -> int:
        frames: list[str] = []
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            if _is_user_code(file := frame.f_code.co_filename):
                frames.append(f"{file}:{frame.f_lineno}")
                if len(frames) == _FRAMES_KEPT:
                    break
            frame = frame.f_back
        return self._writer.stack(tuple(frames))


@functools.cache
def _is_user_code(file: str) -> bool:
    return not file.startswith(_NOT_USER_CODE)


def _lineage(path: str) -> list[str]:
    """A module's path and those of the modules around it, innermost first."""
    parts = path.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts), -1, -1)]


def _tensors(name: str, thing: Any) -> dict[str, torch.Tensor]:
    if isinstance(thing, torch.Tensor):
        return {name or "output": thing}
    return {key: leaf for key, leaf in leaves(name, thing) if isinstance(leaf, torch.Tensor)}


def _argument_names(module: nn.Module, count: int, by_name: bool) -> list[str]:
    names: list[str] = []
    if by_name:
        wrapped = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
        parameters = inspect.signature((module.module if wrapped else module).forward).parameters  # type: ignore[union-attr]
        names = [name for name, parameter in parameters.items() if parameter.kind < parameter.VAR_POSITIONAL]
    return names[:count] + [str(index) for index in range(len(names), count)]


def _next_node() -> int:
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
