"""The tracer of an eager model: it follows the calls of modules and autograd functions around the operators.

A call whose inside the dispatcher does not show becomes one step.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from layerglass.base.arrays import Array
from layerglass.graph import Value
from layerglass.runtimes.torch.bitsandbytes import LayerKernel, is_quantized_layer
from layerglass.runtimes.torch.dispatch import Operator, tensors_in
from layerglass.runtimes.torch.functions import Backward, Forward, held_tensors
from layerglass.runtimes.torch.memory import window_of
from layerglass.runtimes.torch.modules import hook_modules, named_tensors
from layerglass.runtimes.torch.opaque import GradientKernel, OpaqueKernel
from layerglass.runtimes.torch.packed import PackedKernel, is_packed_layer
from layerglass.runtimes.torch.private import (
    following_functions,
    is_transformed,
    no_dispatch,
    no_dispatch_modes,
    no_torch_function,
    node_number,
    own_parameters,
)
from layerglass.runtimes.torch.recorder import Recorder
from layerglass.runtimes.torch.state import Backup
from layerglass.runtimes.torch.unseen import UnseenWrites, is_plain
from layerglass.runtimes.trace import Kernel

_Layer = LayerKernel | PackedKernel


@dataclass(slots=True)
class _Call:
    """Of a module, or one pass of an autograd function. If its own kernel writes to memory, it becomes one step."""

    module: torch.nn.Module
    first_step: int
    is_one_step: bool = False
    given: dict[int, tuple[torch.Tensor, int, int]] = field(default_factory=dict)
    """By id: each argument, its value at the start, and how many writes its memory had had."""
    watched: list[torch.Tensor] = field(default_factory=list)
    saved: Sequence[Any] = ()
    passes: list[Any] = field(default_factory=list)
    """For a quantized layer: the results of the autograd functions inside it."""
    guards: list[int] = field(default_factory=list)
    state: list[torch.Tensor] = field(default_factory=list)
    """The user's tensors that it wrote to through a pointer."""
    writes_unseen: bool = False
    is_backward: bool = False
    arguments: tuple[Any, Any] = ((), {})


class CallRecorder(Recorder):
    def __init__(self, model: torch.nn.Module, keep_all: bool, replaced: Mapping[int, Array], backup: Backup) -> None:
        super().__init__(model, keep_all, replaced, backup)
        self._open: list[_Call] = []
        self._unseen = UnseenWrites()
        self._layers: dict[int, tuple[int, _Layer]] = {}
        """The weight and the kernel of each quantized layer, by the number of its node in autograd's graph."""

    def following(self, model: torch.nn.Module) -> contextlib.ExitStack:
        hooks = hook_modules(list(model.named_modules())[1:], self._enter, self._leave, prepend=True, with_kwargs=True)
        hooks.enter_context(following_functions(self, self._forward_pass, self._backward_pass, self._note_saved))
        return hooks

    def watching_python(self) -> contextlib.AbstractContextManager[Any]:
        return PythonReads(self)

    def whole_call(self, args: Any, kwargs: Any) -> Any:
        """Calls the model itself, which has no scope."""
        self._begin(self._model, args, kwargs, is_module=True)
        self._end_module(result := self._model(*args, **kwargs))
        return result

    def watch(self, tensor: torch.Tensor) -> None:
        """Python has got at its memory. No kernel is expected to write to a parameter."""
        if self._open and not self._open[-1].is_one_step and type(tensor) is torch.Tensor:
            with no_dispatch(), no_torch_function():
                if _is_checked(tensor):
                    self._check([tensor])
                    self._unseen.watch(tensor)
                    self._open[-1].watched.append(tensor)

    def add_guard(self, tensor: torch.Tensor) -> None:
        known = len(self.trace.guards)
        super().add_guard(tensor)
        if self._open and len(self.trace.guards) > known:
            self._open[-1].guards.append(self.value_of(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._open and self._open[-1].is_one_step:
            return func(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _run_operator(self, func: Any, operator: Operator, args: Any, kwargs: Any) -> Any:
        if operator.is_view:
            return super()._run_operator(func, operator, args, kwargs)
        with no_torch_function():
            self._check(read := tensors_in([*args, *kwargs.values()]))
        result = super()._run_operator(func, operator, args, kwargs)
        with no_torch_function():
            made = operator.results(result, args, kwargs)
            if operator.finishes_later(args, kwargs) or operator.hides_writes:
                for tensor in filter(_is_checked, read):
                    self._unseen.forget(tensor)
            account = self._unseen.forget if operator.finishes_later(args, kwargs) else self._unseen.note
            for tensor in filter(_is_checked, made):
                account(tensor)
        return result

    def _allocated(self, tensor: torch.Tensor) -> torch.Tensor:
        super()._allocated(tensor)
        if self._open and _is_checked(tensor):
            with no_torch_function():
                self._unseen.note(tensor)
                self._unseen.watch(held := tensor.detach())
            self._open[-1].watched.append(held)
        return tensor

    def _add_results(
        self, op: str, kernel: Kernel, read: Sequence[int], made: Sequence[torch.Tensor], source: str | None = None
    ) -> None:
        super()._add_results(op, kernel, read, made, source)
        with no_torch_function():
            for tensor in filter(_is_checked, made):
                self._unseen.note(tensor)

    def _parameter_name(self, tensor: torch.Tensor) -> str | None:
        """Also that of an offloaded weight, which a hook has just put into its module."""
        if name := super()._parameter_name(tensor):
            return name
        own = own_parameters(self._open[-1].module).items() if self._open else ()
        key = next((key for key, weight in own if weight is tensor), None)
        return key and ".".join((*self._scopes.scope_and_source()[0], key))

    def _enter(self, path: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._scopes.enter(path)
        self._begin(module, args, kwargs, is_module=True)

    def _leave(self, module: torch.nn.Module, _: Any, result: Any) -> None:
        call = self._end_module(result)
        scope = self._scopes.pop()
        if call.first_step == len(self.trace.kinds) and "Drop" not in type(module).__name__:
            self.trace.idle_modules.append((call.first_step, scope))

    def _end_module(self, result: Any) -> _Call:
        call = self._end(result)
        if call.is_one_step and result is not None:
            with no_dispatch_modes(), no_torch_function():
                self._add_layer(call, result)
        elif call.writes_unseen and result is not None:
            self._add_call(type(call.module).__name__, call, call.module, result)
        return call

    def _forward_pass(self, run: Callable[[], Any], function: Any, args: Any, kwargs: Any) -> Any:
        if not self._open:
            return run()
        if self._open[-1].is_one_step:
            self._open[-1].passes.append(result := run())
            return result
        self._begin(self._open[-1].module, args, kwargs)
        result, held = None, {}
        try:
            result = run()
            nodes = (tensor.grad_fn for tensor in tensors_in(result))
            if context := next((node for node in nodes if isinstance(node, BackwardCFunction)), None):
                held = held_tensors(context, self._open[-1].saved)
        finally:
            call = self._end((result, held))
        if call.writes_unseen:
            # What it leaves for the backward pass is a result too, unless it is a view of another tensor.
            others = {id(self._memory(x, True)) for x in tensors_in([result, args]) if is_plain(x)}
            own = {key: x for key, x in held.items() if is_plain(x) and id(self._memory(x, True)) not in others}
            self._add_call(function.__name__, call, Forward(function, args, list(own)), (result, list(own.values())))
        return result

    def _backward_pass(self, run: Callable[[], Any], function: Any, context: Any, gradients: Any) -> Any:
        attributes = dict(vars(context))
        if weight := self._layers.get(node_number(context)):
            return self._layer_backward(run, Backward(function, context.needs_input_grad), context, gradients, weight)
        self._begin(self._model, (gradients, attributes), {}).is_backward = True
        result = None
        try:
            with self.watching_python():  # The call of `autograd.grad` has switched that off.
                result = run()
        finally:
            call = self._end(result)
        if call.writes_unseen:
            call.arguments = (gradients, call.saved, attributes), {}
            again = Backward(function, context.needs_input_grad)
            self._add_call(f"{function.__name__}Backward", call, again, result, again.source)
        return result

    def _note_saved(self, tensors: Sequence[Any]) -> None:
        if self._open and not (call := self._open[-1]).saved:
            call.saved = tensors
            if call.is_backward:
                with no_dispatch(), no_torch_function():
                    self._note_given(call, tensors_in(tensors))

    def _begin(self, module: torch.nn.Module, args: Any, kwargs: Any, is_module: bool = False) -> _Call:
        is_one_step = is_module and (is_quantized_layer(module) or is_packed_layer(module))
        call = _Call(module, len(self.trace.kinds), is_one_step, arguments=(args, kwargs))
        with no_dispatch(), no_torch_function():
            tensors = list(named_tensors(args[0] if len(args) == 1 and not kwargs else (args, kwargs)).values())
            self._check(tensors)  # What has changed so far is the caller's work.
            self._open.append(call)
            self._note_given(call, tensors)
            for tensor in tensors if len(self._open) == 1 and is_module else ():
                if _is_checked(tensor):  # The model's inputs, which no operator has made.
                    self._unseen.note(tensor)
        return call

    def _note_given(self, call: _Call, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in filter(_is_checked, tensors):
            call.given[id(tensor)] = tensor, self.value_of(tensor), len(self._memory(tensor, True).writes)

    def _end(self, result: Any) -> _Call:
        call = self._open[-1]
        with no_dispatch(), no_torch_function():
            given = (tensor for tensor, _, _ in call.given.values())
            self._check([*call.watched, *given, *named_tensors(result).values()])
            for tensor in call.watched:
                self._unseen.unwatch(tensor)
        return self._open.pop()

    def _check(self, tensors: Sequence[torch.Tensor]) -> None:
        """A tensor that has changed with no operator becomes a constant, until the call that did it ends."""
        if not self._open or (call := self._open[-1]).is_one_step:
            return
        for checked in tensors:
            for tensor, before in self._unseen.changes(checked) if _is_checked(checked) else ():
                call.writes_unseen = True
                if (memory := self._memory(tensor, foreign=True)).foreign and before is not None:
                    self._back_up(tensor, self.value_of(tensor), before)
                    for each in self._open:
                        each.state.append(tensor)
                memory.put(window_of(tensor), self._add_constant(tensor.detach().clone()))

    def _add_call(self, op: str, call: _Call, function: Any, result: Any, source: str | None = None) -> None:
        """One step from its arguments to its results, and to the arguments that it wrote to."""
        with no_dispatch_modes(), no_torch_function():
            tensors, made = OpaqueKernel.tensors(*call.arguments), list(named_tensors(result).values())
            read = [call.given[id(x)][1] if id(x) in call.given else self.value_of(x) for x in tensors]
            changed = {id(x) for x, _, writes in call.given.values() if len(self._memory(x, True).writes) > writes}
            returned = {(id(self._memory(x, False)), window_of(x)) for x in made if is_plain(x)}
            written = [
                at
                for at, x in enumerate(tensors)
                if id(x) in changed and (id(self._memory(x, False)), window_of(x)) not in returned
            ]
            kernel = OpaqueKernel(function, *call.arguments, call.module, written, call.state)
            self._add_results(op, kernel, read, [*made, *(tensors[at] for at in written)], source)
        self.trace.guards.difference_update(call.guards)  # The step makes those decisions again.

    def _add_layer(self, call: _Call, result: torch.Tensor) -> None:
        layer: Any = call.module
        kernel = (LayerKernel if is_quantized_layer(layer) else PackedKernel)(layer, *call.arguments)
        (x,) = OpaqueKernel.tensors(*call.arguments)
        name = ".".join((*self._scopes.scope_and_source()[0], "weight"))
        shape = layer.out_features, layer.in_features
        weight = Value(name, "float32", shape, True, lambda: (found := kernel.weight()).grid.real(found.levels))
        stored = [self.trace.graph.add_value(weight), *([] if layer.bias is None else [self.value_of(layer.bias)])]
        self._fixed.add(stored[0])
        self._add_opaque("linear", kernel, *call.arguments, result, stored)
        for made in tensors_in(call.passes):
            if isinstance(made.grad_fn, BackwardCFunction):
                self._layers[node_number(made.grad_fn)] = stored[0], kernel
        step = len(self.trace.kinds) - 1
        self.trace.quantization[step] = kernel.quantization(x)
        if dtype := kernel.compute_dtype():
            self.trace.compute_dtypes[step] = dtype

    def _layer_backward(
        self, run: Callable[[], Any], again: Backward, context: Any, gradients: Any, layer: tuple[int, _Layer]
    ) -> Any:
        """A quantized layer unpacks its weight in its backward pass too. That is one product with the same weight."""
        (weight, forward), attributes = layer, dict(vars(context))
        self._open.append(call := _Call(self._model, len(self.trace.kinds), is_one_step=True))
        try:
            result = run()
        finally:
            self._open.pop()
        with no_dispatch_modes(), no_torch_function():
            gradient = self.value_of(gradients[0])
            for at, made in enumerate(result if isinstance(result, tuple) else [result]):
                if made is not None and at == 0:
                    first = functools.partial(again.first, call.saved, attributes)
                    kernel = GradientKernel(first, gradients[:1], {}, self._model)
                    self._add_results("matmul", kernel, [gradient, weight], [made])
                    step = len(self.trace.kinds) - 1
                    self.trace.quantization[step] = dataclasses.replace(forward.quantization(made), input_step=0.0)
                    if dtype := forward.compute_dtype():
                        self.trace.compute_dtypes[step] = dtype
                elif made is not None:  # That of the bias.
                    summed = OpaqueKernel(lambda x: x.reshape(-1, x.shape[-1]).sum(0), gradients[:1], {}, self._model)
                    self._add_results("sum", summed, [gradient], [made])
        return result


def _is_checked(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not is_transformed(tensor)


class PythonReads(TorchFunctionMode):
    """Notices tensors that leave PyTorch without an operator. What Python does with them shapes the run."""

    def __init__(self, recorder: CallRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            self._recorder.watch(args[0])
            self._recorder.add_guard(args[0])
        elif func in (torch.Tensor.data_ptr, torch.Tensor.__dlpack__):
            self._recorder.watch(args[0])
        return func(*args, **(kwargs or {}))
