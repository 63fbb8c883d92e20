"""Records the calls of a model's modules in one step, and says where in their tree each operator belongs."""

from __future__ import annotations

import contextlib
import functools
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from layerglass.base.files import strict
from layerglass.base.warn_once import Warner
from layerglass.formats.calls import GRADIENTS, MODULE
from layerglass.formats.capture.lines import BUFFER, WEIGHT, Returned
from layerglass.formats.capture.writer import StepWriter
from layerglass.runtimes.inputs.nesting import enclosing_paths
from layerglass.runtimes.torch.capture.events import Listener, listening
from layerglass.runtimes.torch.capture.gradients import BackwardRecorder, Edge, edge_of
from layerglass.runtimes.torch.capture.models import Models, class_name, hook_compiled_call, unwrapped_module
from layerglass.runtimes.torch.capture.operators import OperatorRecorder, ValuesByMemory
from layerglass.runtimes.torch.capture.own_code import OwnCode
from layerglass.runtimes.torch.capture.quantized import module_precision, packed_weights, subclass_precision
from layerglass.runtimes.torch.capture.values import Values
from layerglass.runtimes.torch.capture.watching import before_any_module, unwatched
from layerglass.runtimes.torch.compiled import uncompiled
from layerglass.runtimes.torch.devices import random_state
from layerglass.runtimes.torch.fast_math import inner_dtype
from layerglass.runtimes.torch.hooks import Hook
from layerglass.runtimes.torch.modules import hook_modules, named_arguments, named_tensors, signature_of
from layerglass.runtimes.torch.private import (
    has_compiler,
    is_in_backward,
    next_node_number,
    no_dispatch,
    no_torch_function,
    node_number,
    outside_compiler,
    own_buffers,
    own_parameters,
    wrapped_by_compiler,
)
from layerglass.runtimes.torch.scopes import CallStack, user_lines

if TYPE_CHECKING:
    from layerglass.runtimes.torch.capture.training import TrainingRecorder

_FRAMES_KEPT = 8
_STAYS_COMPILED = (
    "the model is compiled and stays so. Its inputs, outputs and gradients are recorded, and the optimizer, but "
    "nothing inside it; `eager=True` or `--eager` runs it uncompiled"
)
_CALLED_BY_COMPILED = (
    "compiled code calls the model and stays compiled, so only its gradients and the optimizer are recorded; "
    "`eager=True` or `--eager` runs it uncompiled"
)


@dataclass(slots=True)
class _ModuleCall:
    id: int | None
    chosen: bool
    """False for a module that is followed only because a chosen one is inside it."""
    first_node: int = 0
    edges: dict[Edge, str] = field(default_factory=dict)
    started: float = 0.0
    device: torch.device | None = None
    random: bytes = b""
    """The state of that device's generator before the call."""


class ModuleRecorder(Listener):
    def __init__(
        self, models: Models, operators: bool, model_runs: Callable[[], None], only_training: bool = False
    ) -> None:
        """`model_runs` is called before each outermost call. `only_training` leaves out those without gradients."""
        self._models, self._wants_operators = models, operators
        self._model_runs, self._only_training = model_runs, only_training
        self.training: TrainingRecorder | None = None
        self._calls = CallStack(_ModuleCall(None, False))
        self._is_open = False
        self._warner = Warner()
        self._on_enter, self._on_leave = (Hook(self._for_users_calls(hook)) for hook in (self._enter, self._leave))
        self._on_gradient = self._for_users_calls(self._gradient)
        self._for_backward = self._hook(lambda x: self._values.of(x), -1), self._hook(lambda x: self._writer.add(x))

    @property
    def is_in_model(self) -> bool:
        return self._is_open and len(self._calls.open) > 1

    def start(self, writer: StepWriter) -> None:
        self._writer, self._own_code = writer, OwnCode()
        self._models.wrappers.clear()
        self._models.refresh()
        self._names: dict[int, tuple[str, str]] = {}
        self._operators = self._wants_operators and not self._models.is_compiled
        self._values = (
            ValuesByMemory(writer, self._names, self._where) if self._operators else Values(writer, self._names)
        )
        self._calls = CallStack(_ModuleCall(None, not self._models.patterns))
        self._stacks: dict[int, int] = {}
        self._first_calls: dict[str, int] = {}
        self._outermost: set[str] = set()
        self._backwards: list[BackwardRecorder] = []
        self._model_calls, self._paused, self._has_calls, self._has_gradients = 0, False, False, False
        self._handles: list[Any] = []
        self._learning: dict[int, torch.Tensor] = {}
        self._hooks, self._module_hooks, self._mode, self._inside = (contextlib.ExitStack() for _ in range(4))
        self._is_open = True
        if self._models.eager:
            self._hooks.enter_context(uncompiled())  # Code that is already compiled would not call the hooks.
        else:
            self._hooks.enter_context(before_any_module(self._notice_compiled))
        self._hook_models()
        self._hooks.enter_context(listening(self))
        if isinstance(self._values, ValuesByMemory):
            self._mode.enter_context(OperatorRecorder(self._values))

    def attach(self) -> None:
        """Takes in models that were added or compiled since the step began."""
        self._models.refresh()
        if self._operators and self._models.is_compiled:  # A dispatch mode would make compiled code run eagerly.
            self._mode.close()
            self._writer.flush()
            self._operators, self._values = False, Values(self._writer, self._names)
        self._hook_models()

    def enter_late(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """For a call that has begun. It still runs the hooks that come after it, but not those before."""
        for path in (path for path, visible in self._models.visible() if visible is module and path in self._hooked):
            self._on_enter(path, module, args, kwargs)

    def stop(self) -> bool:
        """False if the model did not run."""
        self._is_open = False
        for stack in (self._mode, self._inside, self._module_hooks, self._hooks):
            stack.close()
        for backward in self._backwards:
            backward.finish()
            self._handles += backward.handles
        for handle in self._handles:
            handle.remove()
        self._backwards, self._handles, self._learning = [], [], {}
        is_unseen = self._has_gradients and not self._has_calls and has_compiler() and not self._models.eager
        if is_unseen:  # New hooks in each step would have it compiled again and again.
            self._models.in_compiled_function = True
            self._warner.warn("function", _CALLED_BY_COMPILED)
        return self._has_calls or is_unseen

    def _hook_models(self) -> None:
        models = self._models
        self._module_hooks.close()
        self._chosen = models.chosen()
        self._hooked = self._chosen.union(*map(enclosing_paths, self._chosen if models.patterns else ()))
        for path, module in models.modules:
            for key, buffer in own_buffers(module).items():
                self._names.setdefault(id(buffer), (f"{path}.{key}".lstrip("."), BUFFER))
        self._parameter_names = models.parameter_names()
        for path, module in models.modules:
            self._hook_parameters(path, module)
        enter, leave = self._on_enter, self._on_leave
        modules = [(path, module) for path, module in models.visible() if path in self._hooked]
        plain = [entry for entry in modules if not hook_compiled_call(*entry, enter, leave, self._module_hooks)]
        self._module_hooks.enter_context(hook_modules(plain, enter, leave, with_kwargs=True))

    def _hook_parameters(self, path: str, module: nn.Module) -> None:
        """This is done again at each call, since FSDP puts gathered parameters in the place of the sharded ones."""
        for key, parameter in own_parameters(module).items():
            if parameter is not None and id(parameter) not in self._learning:
                name = f"{path}.{key}".lstrip(".")
                name = self._parameter_names.get(name, name)
                self._names[id(parameter)] = name, WEIGHT
                if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                    self._learning[id(parameter)] = parameter
                    self._handles.append(parameter.register_hook(functools.partial(self._on_gradient, name)))

    def _notice_compiled(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """The user may give us a model, and call `torch.compile` of it. Our hooks must go before that is traced."""
        models = self._models
        is_wrapper = wrapped_by_compiler(module) is not None and id(module) not in models.paths
        if is_wrapper and (path := models.paths.get(id(unwrapped_module(module)))) is not None:
            models.wrappers[path] = module
            self.attach()
            self.enter_late(module, args, kwargs)

    def _hook(self, function: Callable[..., Any], instead: Any = None) -> Callable[..., Any]:
        """No dispatch mode may see our own arithmetic, and no error of ours may stop the job."""

        def unobserved(*args: Any) -> Any:
            try:
                with no_dispatch(), no_torch_function():
                    return function(*args)
            except Exception as error:
                self._writer.give_up(error)
                return instead

        return outside_compiler(unobserved)

    def _for_users_calls(self, hook: Callable[..., None]) -> Callable[..., Any]:
        """Skips the calls that `watch` makes itself, to record the graph or to trace a NaN."""
        return self._hook(lambda *args: None if self._own_code.is_running() else hook(*args))

    def before_update(self, optimizer: Any) -> None:
        """An optimizer's arithmetic amplifies rounding, so it is recorded by its inputs and results alone."""
        self._paused = True

    def after_update(self, optimizer: Any) -> None:
        self._paused = False
        self._values.forget()

    def _begin_outermost(self, path: str) -> bool:
        """Whether to record the call."""
        is_recorded = torch.is_grad_enabled() or not self._only_training
        if is_recorded and not is_in_backward():
            self._model_runs()
            self._paused = False  # An optimizer's closure may call the model again.
            # A framework may call the model's parts and not the model. A micro step ends where one comes again.
            if path in self._outermost or not self._outermost or not path:
                self._writer.micro_step, self._model_calls = self._model_calls, self._model_calls + 1
                self._first_calls.clear()
                self._outermost.clear()
            self._outermost.add(path)
        if self._is_open:
            self._inside.enter_context(unwatched())
        return is_recorded

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        is_outermost = len(self._calls.open) == 1
        is_recorded = self._begin_outermost(path) if is_outermost else self._calls.open[-1].id is not None
        if not self._is_open:
            return
        if not is_recorded:
            self._calls.push(_ModuleCall(None, False))
            return
        writer, values, place = self._writer, self._values, self._place()
        call = _ModuleCall(None, path in self._chosen, next_node_number())
        fields: dict[str, Any] = {"parent": place["parent"], "in_backward": place.get("in_backward", False)}
        if own_parameters(module):
            self._hook_parameters(path, module)
        if path in self._models.compiled:
            fields["compiled"] = True
            self._warner.warn("compiled", _STAYS_COMPILED)
        if call.chosen:
            # The model's own arguments are named, so that a golden can be run on them.
            signature = signature_of(unwrapped_module(module)) if not path or is_outermost else ()
            named = named_arguments(() if fields["in_backward"] else signature, args, kwargs)
            tensors = {key: x for name, thing in named.items() for key, x in named_tensors(thing, name).items()}
            call.edges = {edge_of(tensor): key for key, tensor in tensors.items() if tensor.requires_grad}
            if tensors and module.training:
                call.device = next(iter(tensors.values())).device
                call.random = random_state(call.device).numpy().tobytes()
            stored = (*own_parameters(module).items(), *own_buffers(module).items())
            if "compiled" in fields:
                inner = unwrapped_module(module)
                stored = (*inner.named_parameters(), *inner.named_buffers())
            fields["inputs"] = {key: values.of(tensor) for key, tensor in tensors.items()}
            fields["parameters"] = {name: values.of(tensor) for name, tensor in stored if tensor is not None}
            values.packed = {
                name: values.of_packed(f"{path}.{name}".lstrip("."), x) for name, x in packed_weights(module).items()
            }
            fields["parameters"] |= values.packed
            fields["precision"] = subclass_precision(own_parameters(module).get("weight"))
            values.precision = "int4" if fields["precision"] == "int4" else None
            fields["settings"] = strict({k: v for k, v in named.items() if type(v) in (int, float, str, bool)}) or None
            if not self._operators:
                fields["precision"] = module_precision(module) or inner_dtype(module, tensors.values())
        call.id = writer.call(MODULE, class_name(module), module=path, stack=self._stack(), **fields)
        self._first_calls.setdefault(path, call.id)
        self._calls.push(call)
        self._has_calls, call.started = True, time.perf_counter()

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        if len(self._calls.open) == 1:  # The step began inside this call, or an earlier hook raised.
            return
        call, self._values.precision = self._calls.open[-1], None
        if is_outermost := len(self._calls.open) == 2:
            self._inside.close()
        if call.id is None:
            self._calls.pop()
            return
        seconds = round(time.perf_counter() - call.started, 7)
        outputs = named_tensors(result) if call.chosen else {}
        draws = call.device is not None and random_state(call.device).numpy().tobytes() != call.random
        values = {key: self._values.of(tensor) for key, tensor in outputs.items()}
        self._writer.add(Returned(call.id, values, seconds, zlib.crc32(call.random) if draws else None))
        self._calls.pop()
        is_model = is_outermost and not is_in_backward()
        if is_model:  # The first call of a model is entered before FSDP has gathered its parameters.
            self._hook_parameters(self._models.paths.get(id(module), ""), module)
        if (not self._operators or is_model) and any(x.grad_fn is not None for x in outputs.values()):
            backward = BackwardRecorder(call.id, *self._for_backward)
            backward.watch_outputs(outputs)
            if not self._operators:
                backward.watch_inputs(outputs, call.edges, call.first_node)
            self._backwards.append(backward)
        call.edges = {}  # They would keep autograd's graph alive.

    def _gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        """This rank's own gradient for one micro step, before it is accumulated or averaged."""
        if gradient is None:
            return
        self._has_gradients = True
        if self.training:
            self.training.own_gradient(name, gradient)
        path, _, key = name.rpartition(".")
        if path in self._chosen:
            parent = next((self._first_calls[p] for p in enclosing_paths(path) if p in self._first_calls), None)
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
