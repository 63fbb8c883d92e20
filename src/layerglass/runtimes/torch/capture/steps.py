"""Records the calls of a model's modules in one step, and says where in their tree each operator belongs."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from layerglass.base.errors import LayerglassError
from layerglass.base.files import strict
from layerglass.formats.calls import GRADIENTS, MODULE
from layerglass.formats.capture.lines import BUFFER, WEIGHT, Returned
from layerglass.formats.capture.writer import StepWriter
from layerglass.runtimes.inputs.nesting import enclosing_paths
from layerglass.runtimes.torch.capture.gradients import BackwardRecorder, Edge, edge_of
from layerglass.runtimes.torch.capture.operators import OperatorRecorder, ValuesByMemory
from layerglass.runtimes.torch.capture.own_code import OwnCode
from layerglass.runtimes.torch.capture.quantized import module_precision, packed_weights
from layerglass.runtimes.torch.capture.values import Values
from layerglass.runtimes.torch.compiled import uncompiled
from layerglass.runtimes.torch.fast_math import inner_dtype
from layerglass.runtimes.torch.modules import hook_modules, named_arguments, named_tensors, signature_of
from layerglass.runtimes.torch.private import (
    next_node_number,
    no_dispatch,
    no_torch_function,
    node_number,
    own_buffers,
    own_parameters,
)
from layerglass.runtimes.torch.scopes import CallStack, user_lines

_FRAMES_KEPT = 8


@dataclass(slots=True)
class _ModuleCall:
    id: int | None
    chosen: bool
    """False for a module that is followed only because a chosen one is inside it."""
    first_node: int = 0
    edges: dict[Edge, str] = field(default_factory=dict)
    started: float = 0.0


class ModuleRecorder:
    def __init__(self, model: nn.Module, operators: bool, patterns: Sequence[str]) -> None:
        self._model, self._operators = model, operators
        if isinstance(model, torch.jit.ScriptModule):
            raise LayerglassError("a TorchScript module takes no hooks; capture the module that it was made from")
        paths = self._chosen = self._hooked = {path for path, _ in model.named_modules()}
        if patterns:
            matches = {pattern: {path for path in paths if fnmatch.fnmatchcase(path, pattern)} for pattern in patterns}
            if unknown := [pattern for pattern in patterns if not matches[pattern]]:
                raise LayerglassError(f"modules: the model has no module {unknown[0]!r}; see its named_modules()")
            named = set().union(*matches.values())
            self._chosen = {path for path in paths if not named.isdisjoint(enclosing_paths(path))}
            self._hooked = {above for path in self._chosen for above in enclosing_paths(path)}

    def start(self, writer: StepWriter) -> None:
        model, self._writer, self._own_code = self._model, writer, OwnCode()
        names = {id(tensor): (name, BUFFER) for name, tensor in model.named_buffers()}
        parameters = list(model.named_parameters())
        names.update({id(tensor): (name, WEIGHT) for name, tensor in parameters})
        self._values = ValuesByMemory(writer, names, self._where) if self._operators else Values(writer, names)
        self._for_backward = self._unobserved(self._values.of), self._unobserved(writer.add)
        self._calls = CallStack(_ModuleCall(None, "" in self._chosen))
        self._stacks: dict[int, int] = {}
        self._first_calls: dict[str, int] = {}
        self._backwards: list[BackwardRecorder] = []
        self._model_calls, self._paused, self._used = 0, 0, False
        self._handles: list[Any] = []
        self._hooks = hooks = contextlib.ExitStack()
        hooks.enter_context(uncompiled())  # Code that is already compiled would not call the hooks.
        enter, leave = self._for_users_calls(self._enter), self._for_users_calls(self._leave)
        gradient = self._for_users_calls(self._gradient)
        modules = [(path, module) for path, module in model.named_modules() if path in self._hooked]
        hooks.enter_context(hook_modules(modules, enter, leave, with_kwargs=True))
        for name, parameter in parameters:
            learns = parameter.requires_grad and not nn.parameter.is_lazy(parameter)
            if learns and name.rpartition(".")[0] in self._chosen:
                self._handles.append(parameter.register_hook(functools.partial(gradient, name)))
        # An optimizer's arithmetic amplifies rounding. What it does shows in the weights of the next step.
        hooks.enter_context(register_optimizer_step_pre_hook(self._pause))
        hooks.enter_context(register_optimizer_step_post_hook(self._resume))
        if isinstance(self._values, ValuesByMemory):
            hooks.enter_context(OperatorRecorder(self._values))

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

    def _unobserved(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Our own arithmetic must not be seen by any dispatch mode: ours, or that of selective checkpointing."""

        def unobserved(*args: Any) -> Any:
            with no_dispatch(), no_torch_function():
                return function(*args)

        return torch.compiler.disable(unobserved) if "torch._dynamo" in sys.modules else unobserved

    def _for_users_calls(self, hook: Callable[..., None]) -> Callable[..., Any]:
        """Skips the calls that `watch` makes itself, to record the graph or to trace a NaN."""
        return self._unobserved(lambda *args: None if self._own_code.is_running() else hook(*args))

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
        call = _ModuleCall(None, path in self._chosen, next_node_number())
        fields: dict[str, Any] = {"parent": place["parent"], "in_backward": place.get("in_backward", False)}
        if call.chosen:
            # The model's own arguments are named, so that a golden can be run on them.
            wrapped = not path and isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
            signature = () if path else signature_of(module.get_submodule("module") if wrapped else module)
            named = named_arguments(signature, args, kwargs)
            tensors = {key: x for name, thing in named.items() for key, x in named_tensors(thing, name).items()}
            call.edges = {edge_of(tensor): key for key, tensor in tensors.items() if tensor.requires_grad}
            stored = (*own_parameters(module).items(), *own_buffers(module).items())
            fields["inputs"] = {key: values.of(tensor) for key, tensor in tensors.items()}
            fields["parameters"] = {name: values.of(tensor) for name, tensor in stored if tensor is not None}
            values.packed = {
                name: values.of_packed(f"{path}.{name}".lstrip("."), x) for name, x in packed_weights(module).items()
            }
            fields["parameters"] |= values.packed
            fields["settings"] = strict({k: v for k, v in named.items() if type(v) in (int, float, str, bool)}) or None
            if not self._operators:
                fields["precision"] = module_precision(module) or inner_dtype(module, tensors.values())
        call.id = writer.call(MODULE, type(module).__name__, module=path, stack=self._stack(), **fields)
        self._first_calls.setdefault(path, call.id)
        self._calls.push(call)
        self._used, call.started = True, time.perf_counter()

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        if len(self._calls.open) == 1:  # The step began inside this call, or an earlier hook raised.
            return
        call = self._calls.open[-1]
        seconds = round(time.perf_counter() - call.started, 7)
        outputs = named_tensors(result) if call.chosen else {}
        assert call.id is not None
        self._writer.add(Returned(call.id, {key: self._values.of(tensor) for key, tensor in outputs.items()}, seconds))
        self._calls.pop()
        if (not self._operators or module is self._model) and any(x.grad_fn is not None for x in outputs.values()):
            backward = BackwardRecorder(call.id, *self._for_backward)
            backward.watch_outputs(outputs)
            if not self._operators:
                backward.watch_inputs(outputs, call.edges, call.first_node)
            self._backwards.append(backward)
        call.edges = {}  # They would keep autograd's graph alive.

    def _gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        """This rank's own gradient for one micro step, before it is accumulated or averaged."""
        path, _, key = name.rpartition(".")
        parent = next((self._first_calls[p] for p in enclosing_paths(path) if p in self._first_calls), None)
        if gradient is not None:
            place = {"module": path, "parent": parent, "in_backward": True, "backward": True}
            self._writer.call(GRADIENTS, "gradient", **place, outputs={key: self._values.of(gradient)})

    def _place(self) -> dict[str, Any]:
        """The fields that put the running operator or module in the tree of calls."""
        owner, node = self._calls.current()
        if node is None:
            return {"parent": owner.id, "chosen": owner.chosen}
        if hasattr(node, "variable"):  # An accumulator belongs to no call.
            return {"parent": None, "chosen": self._calls.open[0].chosen, "in_backward": True, "backward": True}
        # Operators that checkpointing runs again have gradients on, where those of the backward pass do not.
        way = {"in_backward": True, "backward": not torch.is_grad_enabled()}
        return {"parent": owner.id, "chosen": owner.chosen, **way, "stack": self._stacks.get(node_number(node))}

    def _where(self) -> dict[str, Any] | None:
        if self._paused or self._writer.failed or self._own_code.is_running():
            return None
        place = self._place()
        if not place.pop("chosen"):
            return None
        if "in_backward" not in place:
            place["stack"] = self._stack()
            self._stacks.setdefault(next_node_number() - 1, place["stack"])
        return place

    def _stack(self) -> int:
        return self._writer.stack(tuple(user_lines(_FRAMES_KEPT)))
