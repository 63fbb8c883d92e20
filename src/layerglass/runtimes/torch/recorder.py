"""The tracer of `diff`: records each ATen operator that PyTorch runs, with a kernel that can run it again."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from layerglass.base.arrays import Array
from layerglass.formats.pytorch.operators import PYTORCH_OPERATORS
from layerglass.formats.pytorch.subclasses import as_plain, inner_tensors, is_wrapper
from layerglass.formats.pytorch.tensors import copied_array, name_of, to_array, to_tensor
from layerglass.graph import Node, Value
from layerglass.runtimes.store import Converted
from layerglass.runtimes.torch.attention import as_expected
from layerglass.runtimes.torch.deferred import Deferred
from layerglass.runtimes.torch.dispatch import Operator, describe, is_higher_order, is_setting, tensors_in
from layerglass.runtimes.torch.kernels import AtenKernel, Slot, map_arguments
from layerglass.runtimes.torch.memory import Memory, Overlay, Sources, window_of
from layerglass.runtimes.torch.modules import named_tensors
from layerglass.runtimes.torch.opaque import OpaqueKernel
from layerglass.runtimes.torch.precision import note_precision, packed_tensors
from layerglass.runtimes.torch.private import (
    TorchDispatchMode,
    is_faking,
    no_dispatch_modes,
    storage_key,
)
from layerglass.runtimes.torch.scopes import Scopes
from layerglass.runtimes.torch.sharding import is_distributed, sharded_modules, unwrapped
from layerglass.runtimes.torch.state import Backup
from layerglass.runtimes.torch.unwritten import clear_unwritten
from layerglass.runtimes.trace import Kernel, Kind, Trace

_DECIDING = ("_local_scalar_dense", "nonzero", "equal", "is_nonzero", "_unique2", "unique_dim", "bincount")
_MASKING = ("index", "masked_select")


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: torch.nn.Module, keep_all: bool, replaced: Mapping[int, Array], backup: Backup) -> None:
        super().__init__()
        self.trace = Trace(operators=PYTORCH_OPERATORS, scopes_are_calls=True)
        self._scopes = Scopes()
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

    def watching_python(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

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
            value = self.value_of(tensor)
            self.trace.guards.add(value)
            self._keep(value, tensor)

    def value_of(self, tensor: torch.Tensor) -> int:
        tensor = unwrapped(tensor)
        if is_wrapper(tensor):
            tensor = as_plain(tensor)
        return self._memory(tensor, foreign=True).read(tensor, self._add_unknown)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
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
        return self._run_operator(func, operator, args, kwargs)

    def _run_operator(self, func: Any, operator: Operator, args: Any, kwargs: Any) -> Any:
        if operator.name == "equal" and not all(isinstance(argument, torch.Tensor) for argument in args):
            return func(*map(torch.as_tensor, args))  # TorchScript is pooling its constants, which come as numbers.
        read: list[int] = []
        slots = [self._slots(operator, index, argument, read) for index, argument in enumerate(args)]
        keyword_slots = {name: self._slots(operator, name, argument, read) for name, argument in kwargs.items()}
        result = func(*as_expected(operator, args), **kwargs)
        made = operator.results(result, args, kwargs)
        if not made or made[0].is_meta:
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
        return result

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
            value = self._add_constant(tensor.zero_().clone())
            self._memory(tensor, foreign=False).put(window_of(tensor), value)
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
        name = self._parameter_name(tensor)
        index = self._add_value(name or self._buffers.get(id(tensor)) or otherwise, tensor)
        value, held = self.trace.graph.values[index], tensor.detach()
        if self._borrows_weights:  # Their memory is freed when their module returns.
            held = held.clone()
        # Buffers are copied, since an observer's must stay resizable.
        load = copied_array if id(tensor) in self._buffers else to_array
        value.constant, value.auxiliary, value.load = True, not name, lambda: load(held)
        if isinstance(held, Deferred):
            value.load = Converted(held.source, held.as_array)
        self._fixed.add(index)
        return index

    def _parameter_name(self, tensor: torch.Tensor) -> str | None:
        return self._parameters.get(id(tensor))

    def _keep(self, value: int, tensor: torch.Tensor) -> None:
        if value not in self.trace.store and not tensor.is_meta:
            self.trace.store.put(value, copied_array(unwrapped(tensor)))

    def _memory(self, tensor: torch.Tensor, foreign: bool) -> Memory:
        dense = tensor.layout == torch.strided
        memories, key = (self._memories, storage_key(tensor)) if dense else (self._sparse_memories, tensor)
        return memories.get(key) or memories.setdefault(key, Memory(foreign))


def _inner_names(model: torch.nn.Module) -> dict[int, str]:
    """A wrapper's largest tensor takes the parameter's name, and its scales and the like get theirs below that."""
    names: dict[int, str] = {}
    for name, weight in model.named_parameters():
        if is_wrapper(weight) and not is_distributed(type(weight)):
            inside = inner_tensors(weight)
            largest = max(inside.values(), key=torch.Tensor.numel)
            names |= {id(x): name if x is largest else f"{name}.{part}" for part, x in inside.items()}
    return names
