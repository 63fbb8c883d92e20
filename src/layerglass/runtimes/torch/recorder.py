"""Writes down each ATen operator that PyTorch runs."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from layerglass.base.arrays import Array
from layerglass.formats.pytorch.tensors import name_of, to_array, to_tensor
from layerglass.graph import Node, Value
from layerglass.runtimes.torch.backup import Backup
from layerglass.runtimes.torch.kernels import AtenKernel, Operator, Slot, describe, map_arguments, results_of
from layerglass.runtimes.torch.memory import Memory, Overlay, window_of
from layerglass.runtimes.torch.precision import note_precision, packed_weights
from layerglass.runtimes.torch.scopes import Scopes
from layerglass.runtimes.trace import Kernel, Kind, Trace

# What these return is a window of known memory, which `value_of` works out when it is read.
_UNRECORDED = ("detach", "alias", "lift_fresh", "as_strided", "as_strided_", "set_", "resize_")
_UNINITIALIZED = ("empty", "new_empty")
_DECIDING = ("_local_scalar_dense", "nonzero", "equal", "is_nonzero", "_unique2", "unique_dim", "bincount")
_MASKING = ("index", "masked_select")


class Recorder(TorchDispatchMode):
    def __init__(self, model: torch.nn.Module, record: bool, pins: Mapping[int, Array], backup: Backup) -> None:
        super().__init__()
        self.trace = Trace(scopes_are_calls=True)
        self.scopes = Scopes(self.trace)
        self._record = record
        self._pins = pins
        self._backup = backup
        self._memories: weakref.WeakKeyDictionary[Any, Memory] = weakref.WeakKeyDictionary()
        self._parameters = {id(tensor): name for name, tensor in model.named_parameters()}
        self._buffers = {id(tensor): name for name, tensor in model.named_buffers()}
        self._fixed: set[int] = set()  # Values that depend on no input can be computed again, and are not stored.
        self._calls: Counter[str] = Counter()

    def add_input(self, name: str, tensor: torch.Tensor) -> None:
        value = self.trace.graph.inputs[name] = self._add_value(name, tensor)
        self._memory(tensor, foreign=False).write(window_of(tensor), value)
        self._keep(value, tensor)

    def add_alias(self, copy: torch.Tensor, original: torch.Tensor) -> None:
        self._memory(copy, foreign=False).write(window_of(copy), self.value_of(original))

    def add_output(self, name: str, tensor: torch.Tensor) -> None:
        value = self.trace.graph.outputs[name] = self.value_of(tensor)
        self._keep(value, tensor)

    def add_guard(self, tensor: torch.Tensor) -> None:
        with _disable_current_modes():
            value = self.value_of(tensor)
            self.trace.guards.add(value)
            self._keep(value, tensor)

    def value_of(self, tensor: torch.Tensor) -> int:
        memory, window = self._memory(tensor, foreign=True), window_of(tensor)
        sources = memory.sources(window)
        if sources and sources[-1][0] == window:
            value = sources[-1][1]
        elif not sources or (memory.foreign and window not in memory.seen):
            value = self._add_constant(tensor)
        else:
            kernel = Overlay([source for source, _ in sources], window)
            read = [value for _, value in sources]
            (value,) = self._add_step("view", Kind.MOVE, kernel, read, [tensor], {}, self._record)
        memory.show(window, value)
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operator = describe(func)
        if operator.name in _UNRECORDED:
            return func(*args, **kwargs)
        if operator.name.startswith(_UNINITIALIZED):
            return self._allocated(func(*args, **kwargs))
        if operator.name == "equal" and not all(isinstance(argument, torch.Tensor) for argument in args):
            return func(*map(torch.as_tensor, args))  # TorchScript is pooling its constants, which come as numbers.
        read: list[int] = []
        slots = [self._slots(operator, index, argument, read) for index, argument in enumerate(args)]
        keyword_slots = {name: self._slots(operator, name, argument, read) for name, argument in kwargs.items()}
        result = func(*args, **kwargs)
        made = results_of(operator, result, args, kwargs)
        if not made:
            return result
        named = {**dict(zip(operator.parameters, args, strict=False)), **kwargs}
        attributes = {name: setting for name, setting in named.items() if _is_setting(setting)}
        kernel = AtenKernel(func, slots, keyword_slots)
        kind = Kind.MOVE if operator.name == "native_dropout" and not named.get("train") else operator.kind
        packed = packed_weights(func, args)
        if "embedding" in operator.name:  # Only a table among its inputs makes what a lookup gives an activation.
            read += map(self._add_constant, packed)
        values = self._add_step(
            operator.name, kind, kernel, read, made, attributes, self._record and not operator.is_view
        )
        note_precision(self.trace, packed, args, made)
        for tensor, value in zip(made, values, strict=True):
            memory = self._memory(tensor, foreign=False)
            changes_data = (bool(operator.written) and kind is not Kind.MOVE) or operator.name == "copy_"
            (memory.write if changes_data or not memory.seen else memory.show)(window_of(tensor), value)
        return result

    def _allocated(self, tensor: torch.Tensor) -> torch.Tensor:
        """Fresh memory counts as constant zeros. Leftover bytes would differ between runs, and may read as NaN."""
        if not tensor.is_quantized:
            self._memory(tensor, foreign=False).write(window_of(tensor), self._add_constant(tensor.zero_().clone()))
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
                before = self._backup.add(item)
                if self.trace.graph.values[read[-1]].constant:
                    self.trace.graph.values[read[-1]].load = lambda: to_array(before)
            return Slot(len(read) - 1, item.device, tuple(item.shape), window_of(item).strides or None, written)

        return map_arguments(argument, slot)

    def _add_step(
        self,
        op: str,
        kind: Kind,
        kernel: Kernel,
        read: Sequence[int],
        made: Sequence[torch.Tensor],
        attributes: Mapping[str, Any],
        keep: bool,
    ) -> tuple[int, ...]:
        scope, source = self.scopes.current()
        stage = "" if self.trace.backward_from is None else "backward/"
        name = f"{'.'.join(scope)}/{stage}{op}".lstrip("/")
        self._calls[name] += 1
        if self._calls[name] > 1:
            name = f"{name}_{self._calls[name] - 1}"
        values = tuple(self._add_value(f"{name}:{index}" if index else name, x) for index, x in enumerate(made))
        fixed = kind is not Kind.RANDOM and self._fixed.issuperset(read)
        for value, tensor in zip(values, made, strict=True):
            if value in self._pins and tensor.shape == self._pins[value].shape and 0 not in tensor.stride():
                tensor.data.copy_(to_tensor(self._pins[value]))
            if kind in (Kind.SHAPE, Kind.RANDOM) or (keep and not fixed):
                self._keep(value, tensor)
        if fixed:
            self._fixed.update(values)
        node = Node(name, op, tuple(read), values, scope, "aten", attributes, source=source)
        self.trace.add_step(node, kind, kernel)
        return values

    def _add_value(self, name: str, tensor: torch.Tensor) -> int:
        dtype = "float32" if tensor.is_quantized else name_of(tensor.dtype)
        return self.trace.graph.add_value(Value(name, dtype, tuple(tensor.shape)))

    def _add_constant(self, tensor: torch.Tensor) -> int:
        name = self._parameters.get(id(tensor)) or self._buffers.get(id(tensor)) or "constant"
        index = self._add_value(name, tensor)
        value, held = self.trace.graph.values[index], tensor.detach()
        value.constant, value.load = True, lambda: to_array(held)
        value.auxiliary = id(tensor) not in self._parameters
        self._fixed.add(index)
        return index

    def _keep(self, value: int, tensor: torch.Tensor) -> None:
        if value not in self.trace.store and not tensor.is_meta:
            self.trace.store.put(value, to_array(tensor).copy())

    def _memory(self, tensor: torch.Tensor, foreign: bool) -> Memory:
        owner = tensor.untyped_storage() if tensor.layout == torch.strided else _Identity.of(tensor)
        memory = self._memories.get(owner)
        if memory is None:
            memory = self._memories[owner] = Memory(foreign)
        return memory


class _Identity:
    """A key for a sparse or opaque tensor, which has no storage. It lives as long as the tensor does."""

    _known: torch.utils.weak.WeakIdKeyDictionary = torch.utils.weak.WeakIdKeyDictionary()

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Identity:
        return cls._known.setdefault(tensor, cls())


def _is_setting(argument: Any) -> bool:
    if isinstance(argument, list | tuple):
        return all(isinstance(item, int | float) for item in argument)
    return isinstance(argument, int | float | str)
