"""The tracer of `diff`: records each ATen operator that PyTorch runs, with a kernel that can run it again."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from layerglass.base.arrays import Array
from layerglass.formats.pytorch.operators import PYTORCH_OPERATORS
from layerglass.formats.pytorch.subclasses import as_plain, inner_tensors, is_wrapper
from layerglass.formats.pytorch.tensors import copied_array, name_of, to_array, to_tensor
from layerglass.graph import Node, Value
from layerglass.runtimes.torch.attention import as_expected
from layerglass.runtimes.torch.bitsandbytes import LayerKernel, is_quantized_layer
from layerglass.runtimes.torch.dispatch import Operator, describe, is_higher_order, is_setting, tensors_in
from layerglass.runtimes.torch.functions import Backward, Forward, held_tensors
from layerglass.runtimes.torch.kernels import AtenKernel, Slot, map_arguments
from layerglass.runtimes.torch.memory import Memory, Overlay, Sources, window_of
from layerglass.runtimes.torch.modules import hook_modules, named_tensors
from layerglass.runtimes.torch.opaque import OpaqueKernel
from layerglass.runtimes.torch.packed import PackedKernel, is_packed_layer
from layerglass.runtimes.torch.precision import note_precision, packed_tensors
from layerglass.runtimes.torch.private import (
    TorchDispatchMode,
    following_functions,
    is_faking,
    is_transformed,
    no_dispatch,
    no_dispatch_modes,
    no_torch_function,
    own_parameters,
    storage_key,
)
from layerglass.runtimes.torch.scopes import Scopes
from layerglass.runtimes.torch.sharding import is_distributed, sharded_modules, unwrapped
from layerglass.runtimes.torch.state import Backup
from layerglass.runtimes.torch.unseen import UnseenWrites, is_plain
from layerglass.runtimes.torch.unwritten import clear_unwritten
from layerglass.runtimes.trace import Kernel, Kind, Trace

_DECIDING = ("_local_scalar_dense", "nonzero", "equal", "is_nonzero", "_unique2", "unique_dim", "bincount")
_MASKING = ("index", "masked_select")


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
    guards: list[int] = field(default_factory=list)
    state: list[torch.Tensor] = field(default_factory=list)
    """The user's tensors that it wrote to through a pointer."""
    writes_unseen: bool = False
    is_backward: bool = False
    arguments: tuple[Any, Any] = ((), {})


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: torch.nn.Module, keep_all: bool, replaced: Mapping[int, Array], backup: Backup) -> None:
        super().__init__()
        self.trace = Trace(operators=PYTORCH_OPERATORS, scopes_are_calls=True)
        self._scopes = Scopes()
        self._open: list[_Call] = []
        self._unseen: UnseenWrites | None = None
        self._model = model
        self._keep_all = keep_all
        self._replaced = replaced
        self._backup = backup
        self._memories: weakref.WeakKeyDictionary[Any, Memory] = weakref.WeakKeyDictionary()
        self._sparse_memories = torch.utils.weak.WeakIdKeyDictionary()  # Sparse and opaque tensors have no storage.
        self._parameters = {id(unwrapped(tensor)): name for name, tensor in model.named_parameters()}
        self._parameters |= _inner_names(model)
        self._borrows_weights = bool(sharded_modules(model))
        self._buffers = {id(tensor): name for name, tensor in model.named_buffers()}
        self._fixed: set[int] = set()  # Values that depend on no input can be computed again, and are not stored.
        self._calls: Counter[str] = Counter()

    def following(self, model: torch.nn.Module) -> contextlib.ExitStack:
        hooks = hook_modules(list(model.named_modules())[1:], self._enter, self._leave, prepend=True, with_kwargs=True)
        hooks.enter_context(following_functions(self, self._forward_pass, self._backward_pass, self._note_saved))
        self._unseen = UnseenWrites()
        return hooks

    def watching_python(self) -> contextlib.AbstractContextManager[Any]:
        return PythonReads(self)

    def whole_call(self, args: Any, kwargs: Any) -> Any:
        """Calls the model itself, which has no scope."""
        self._begin(self._model, args, kwargs, is_module=True)
        self._end_module(result := self._model(*args, **kwargs))
        return result

    def begin_call(self) -> None:
        """Each call of a decoder names its nodes anew, so that they keep their names from call to call."""
        self.trace.calls.append(len(self.trace.kinds))
        self._calls.clear()

    def add_input(self, name: str, tensor: torch.Tensor) -> None:
        value = self.trace.graph.inputs[name] = self._add_value(name, tensor)
        self._memory(tensor, foreign=False).put(window_of(tensor), value)
        self._keep(value, tensor)

    def add_alias(self, copy: torch.Tensor, original: torch.Tensor) -> None:
        self._memory(copy, foreign=False).put(window_of(copy), self.value_of(original))

    def add_output(self, name: str, tensor: torch.Tensor) -> None:
        value = self.trace.graph.outputs[name] = self.value_of(tensor)
        self._keep(value, tensor)

    def add_guard(self, tensor: torch.Tensor) -> None:
        with no_dispatch_modes():
            if (value := self.value_of(tensor)) not in self.trace.guards and self._open:
                self._open[-1].guards.append(value)
            self.trace.guards.add(value)
            self._keep(value, tensor)

    def watch(self, tensor: torch.Tensor) -> None:
        """Python has got at its memory. No kernel is expected to write to a parameter."""
        if self._unseen and self._open and not self._open[-1].is_one_step and type(tensor) is torch.Tensor:
            with no_dispatch(), no_torch_function():
                if _is_checked(tensor):
                    self._check([tensor])
                    self._unseen.watch(tensor)
                    self._open[-1].watched.append(tensor)

    def value_of(self, tensor: torch.Tensor) -> int:
        tensor = unwrapped(tensor)
        if is_wrapper(tensor):
            tensor = as_plain(tensor)
        return self._memory(tensor, foreign=True).read(tensor, self._add_unknown)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._open and self._open[-1].is_one_step:
            return func(*args, **kwargs)
        if is_higher_order(func):
            kernel: Any = OpaqueKernel(func, args, kwargs, self._model)
            return self._add_opaque(func.name(), kernel, args, kwargs, func(*args, **kwargs))
        if any(map(is_distributed, types)) or (types and any(map(is_wrapper, tensors_in([*args, *kwargs.values()])))):
            return NotImplemented  # The subclass then calls operators on the plain tensors inside, which come here too.
        operator = describe(func)
        if operator.is_ignored or is_faking():  # DTensor works out shapes with fake tensors.
            return func(*args, **kwargs)
        if operator.allocates:
            return self._allocated(func(*args, **kwargs))
        if self._open and not operator.is_view:
            with no_torch_function():
                self._check(tensors_in([*args, *kwargs.values()]))
        if operator.name == "equal" and not all(isinstance(argument, torch.Tensor) for argument in args):
            return func(*map(torch.as_tensor, args))  # TorchScript is pooling its constants, which come as numbers.
        read: list[int] = []
        slots = [self._slots(operator, index, argument, read) for index, argument in enumerate(args)]
        keyword_slots = {name: self._slots(operator, name, argument, read) for name, argument in kwargs.items()}
        result = func(*as_expected(operator, args), **kwargs)
        made = operator.results(result, args, kwargs)
        if not made or made[0].is_meta:
            self._note_writes(operator, args, kwargs, [])
            return result
        clear_unwritten(operator, args, kwargs, made)
        named = {**dict(zip(operator.parameters, args, strict=False)), **kwargs}
        attributes = {name: setting for name, setting in named.items() if is_setting(setting)}
        kernel = AtenKernel(func, slots, keyword_slots)
        kind, changes_data = operator.effect(named)
        packed = packed_tensors(func, args)
        if packed and ("embedding" in operator.name or "linear" in operator.name):
            path = ".".join(self._scopes.scope_and_source()[0])
            read += [
                self._add_constant(x, f"{path}.{role}".lstrip("."))
                for x, role in zip(packed, ("weight", "bias"), strict=False)
            ]
        values = self._add_step(
            operator.name, kind, kernel, read, made, attributes, self._keep_all and not operator.is_view
        )
        note_precision(self.trace, packed, args, made)
        for tensor, value in zip(made, values, strict=True):
            self._memory(tensor, foreign=False).put(window_of(tensor), value, changes_data)
        self._note_writes(operator, args, kwargs, made)
        return result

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
        if not self._open or self._open[-1].is_one_step:
            return run()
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
            for tensor in tensors if self._unseen and len(self._open) == 1 and is_module else ():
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
                self._unseen.unwatch(tensor)  # type: ignore[union-attr]
        return self._open.pop()

    def _check(self, tensors: Sequence[torch.Tensor]) -> None:
        """A tensor that has changed with no operator becomes a constant, until the call that did it ends."""
        if not self._unseen or not self._open or (call := self._open[-1]).is_one_step:
            return
        for checked in tensors:
            for tensor, before in self._unseen.changes(checked) if _is_checked(checked) else ():
                call.writes_unseen = True
                if (memory := self._memory(tensor, foreign=True)).foreign and before is not None:
                    self._back_up(tensor, self.value_of(tensor), before)
                    for each in self._open:
                        each.state.append(tensor)
                memory.put(window_of(tensor), self._add_constant(tensor.detach().clone()))

    def _note_writes(self, operator: Operator, args: Any, kwargs: Any, made: Sequence[torch.Tensor]) -> None:
        if not self._unseen or operator.is_view:
            return
        with no_torch_function():
            if operator.finishes_later(args, kwargs):
                for tensor in filter(_is_checked, tensors_in([made, args])):
                    self._unseen.forget(tensor)
                return
            for tensor in filter(_is_checked, tensors_in([made, args]) if operator.hides_writes else made):
                if not self._memory(tensor, foreign=True).foreign or any(tensor is other for other in made):
                    self._unseen.note(tensor)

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
        step = len(self.trace.kinds) - 1
        self.trace.quantization[step] = kernel.quantization(x)
        if dtype := kernel.compute_dtype():
            self.trace.compute_dtypes[step] = dtype

    def _add_opaque(
        self, op: str, kernel: Kernel, args: Any, kwargs: Any, result: Any, stored: Sequence[int] = ()
    ) -> Any:
        read = [*map(self.value_of, OpaqueKernel.tensors(args, kwargs)), *stored]
        self._add_results(op, kernel, read, list(named_tensors(result).values()))
        return result

    def _add_results(
        self, op: str, kernel: Kernel, read: Sequence[int], made: Sequence[torch.Tensor], source: str | None = None
    ) -> None:
        values = self._add_step(op, Kind.ARITHMETIC, kernel, read, made, {}, self._keep_all, source)
        # Where results share memory, the first one is laid on top.
        for tensor, value in reversed(list(zip(made, values, strict=True))):
            self._memory(tensor, foreign=False).put(window_of(tensor), value)
            if self._unseen and _is_checked(tensor):
                with no_torch_function():
                    self._unseen.note(tensor)

    def _add_unknown(self, tensor: torch.Tensor, sources: Sources) -> int:
        """A tensor that no step made as it is: one of the user's, or a view over several results."""
        memory, window = self._memory(tensor, foreign=True), window_of(tensor)
        if not sources or (memory.foreign and window not in memory.seen):
            return self._add_constant(tensor)
        windows, read = zip(*sources, strict=True)
        return self._add_step("view", Kind.MOVE, Overlay(windows, window), read, [tensor], {}, self._keep_all)[0]

    def _allocated(self, tensor: torch.Tensor) -> torch.Tensor:
        """Fresh memory is filled with zeros, and counts as a constant."""
        if not tensor.is_quantized and not tensor.is_meta:
            value = self._add_constant(zeros := tensor.zero_().clone())
            self._memory(tensor, foreign=False).put(window_of(tensor), value)
            if self._unseen and self._open and _is_checked(tensor):
                with no_torch_function():
                    self._unseen.note(tensor)
                    self._unseen.watch(tensor.detach(), zeros)
                self._open[-1].watched.append(tensor.detach())
        return tensor

    def _slots(self, operator: Operator, place: int | str, argument: Any, read: list[int]) -> Any:
        # Batch norm updates its running statistics without declaring it.
        written = any(place in where for where in operator.written) or (
            "batch_norm" in operator.name and place in (3, 4)
        )

        def slot(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item
            read.append(self.value_of(item))
            if operator.name in _DECIDING or (operator.name in _MASKING and place != 0 and item.dtype == torch.bool):
                self.add_guard(item)
            if written and self._memory(item, foreign=True).foreign:
                self._back_up(item, read[-1])
            return Slot(len(read) - 1, item.device, tuple(item.shape), window_of(item).strides or None, written)

        return map_arguments(argument, slot)

    def _back_up(self, tensor: torch.Tensor, value: int, before: torch.Tensor | None = None) -> None:
        kept = self._backup.add(tensor, before)
        if self.trace.graph.values[value].constant:
            self.trace.graph.values[value].load = lambda: to_array(kept)

    def _add_step(
        self,
        op: str,
        kind: Kind,
        kernel: Kernel,
        read: Sequence[int],
        made: Sequence[torch.Tensor],
        attributes: Mapping[str, Any],
        keep: bool,
        source: str | None = None,
    ) -> tuple[int, ...]:
        scope, line = self._scopes.scope_and_source()
        stage = "" if self.trace.backward_from is None else "backward/"
        name = f"{'.'.join(scope)}/{stage}{op}".lstrip("/")
        self._calls[name] += 1
        if self._calls[name] > 1:
            name = f"{name}_{self._calls[name] - 1}"
        values = tuple(self._add_value(f"{name}:{index}" if index else name, x) for index, x in enumerate(made))
        fixed = kind is not Kind.RANDOM and self._fixed.issuperset(read)
        for value, tensor in zip(values, made, strict=True):
            if value in self._replaced and tensor.shape == self._replaced[value].shape and 0 not in tensor.stride():
                tensor.data.copy_(to_tensor(self._replaced[value]))
            if kind in (Kind.SHAPE, Kind.RANDOM) or (keep and not fixed):
                self._keep(value, tensor)
        if fixed:
            self._fixed.update(values)
        node = Node(name, op, tuple(read), values, scope, "aten", attributes, source=source or line)
        self.trace.add_step(node, kind, kernel)
        return values

    def _add_value(self, name: str, tensor: torch.Tensor) -> int:
        dtype = "float32" if tensor.is_quantized else name_of(tensor.dtype)
        return self.trace.graph.add_value(Value(name, dtype, tuple(tensor.shape)))

    def _add_constant(self, tensor: torch.Tensor, otherwise: str = "constant") -> int:
        name = self._parameters.get(id(tensor)) or self._loaded_late(tensor)
        index = self._add_value(name or self._buffers.get(id(tensor)) or otherwise, tensor)
        value, held = self.trace.graph.values[index], tensor.detach()
        if self._borrows_weights:  # Their memory is freed when their module returns.
            held = held.clone()
        # Buffers are copied, since an observer's must stay resizable.
        load = copied_array if id(tensor) in self._buffers else to_array
        value.constant, value.auxiliary, value.load = True, not name, lambda: load(held)
        self._fixed.add(index)
        return index

    def _loaded_late(self, tensor: torch.Tensor) -> str | None:
        """The name of an offloaded weight, which a hook has just put into its module."""
        own = own_parameters(self._open[-1].module).items() if self._open else ()
        key = next((key for key, weight in own if weight is tensor), None)
        return key and ".".join((*self._scopes.scope_and_source()[0], key))

    def _keep(self, value: int, tensor: torch.Tensor) -> None:
        if value not in self.trace.store and not tensor.is_meta:
            self.trace.store.put(value, copied_array(unwrapped(tensor)))

    def _memory(self, tensor: torch.Tensor, foreign: bool) -> Memory:
        dense = tensor.layout == torch.strided
        memories, key = (self._memories, storage_key(tensor)) if dense else (self._sparse_memories, tensor)
        return memories.get(key) or memories.setdefault(key, Memory(foreign))


def _is_checked(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not is_transformed(tensor)


def _inner_names(model: torch.nn.Module) -> dict[int, str]:
    """A wrapper's largest tensor takes the parameter's name, and its scales and the like get theirs below that."""
    names = {}
    for name, weight in model.named_parameters():
        if is_wrapper(weight) and not is_distributed(type(weight)):
            inside = inner_tensors(weight)
            largest = max(inside.values(), key=torch.Tensor.numel)
            names |= {id(x): name if x is largest else f"{name}.{part}" for part, x in inside.items()}
    return names


class PythonReads(TorchFunctionMode):
    """Notices tensors that leave PyTorch without an operator. What Python does with them shapes the run."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            self._recorder.watch(args[0])
            self._recorder.add_guard(args[0])
        elif func in (torch.Tensor.data_ptr, torch.Tensor.__dlpack__):
            self._recorder.watch(args[0])
        return func(*args, **(kwargs or {}))
