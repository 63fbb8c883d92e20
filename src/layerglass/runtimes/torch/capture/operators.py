"""Records each ATen operator, and which tensors flow between them. Each runs exactly as it was called."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from layerglass.base.files import strict
from layerglass.formats.calls import OPERATOR
from layerglass.formats.capture.lines import EMPTY, Tensor
from layerglass.formats.capture.writer import StepWriter
from layerglass.formats.pytorch.tensors import name_of
from layerglass.runtimes.torch import attention
from layerglass.runtimes.torch.capture.quantized import operator_precision, subclass_precision
from layerglass.runtimes.torch.capture.values import Values, storage_of
from layerglass.runtimes.torch.dispatch import describe, is_setting, tensors_in
from layerglass.runtimes.torch.fast_math import narrower_dtype
from layerglass.runtimes.torch.memory import Memory, Sources, window_of
from layerglass.runtimes.torch.private import TorchDispatchMode, storage_key

Where = Callable[[], dict[str, Any] | None]
"""Gives the fields that place an operator in the tree, or None if it is not to be recorded."""

_PLAIN, _SEQUENCES, _INTEGERS = (int, float, str), (list, tuple), {int}


class ValuesByMemory(Values):
    """Knows what a tensor holds by the writes to its memory, all of which level "op" sees."""

    def __init__(self, writer: StepWriter, names: dict[int, tuple[str, str]], where: Where) -> None:
        super().__init__(writer, names)
        self.where = where
        self._memories: weakref.WeakKeyDictionary[Any, Memory] = weakref.WeakKeyDictionary()
        self._lines: dict[int, Tensor] = {}

    def of(self, tensor: torch.Tensor) -> int:
        memory = self._memory(tensor)
        return self.record(tensor).id if memory is None else memory.read(tensor, self._add_unknown)

    def made(self, tensor: torch.Tensor, viewed: tuple[torch.Tensor, int] | None, writes: bool) -> int:
        """`viewed` is the argument of an operator that gives views, and its value."""
        memory = self._memory(tensor)
        if memory is None:
            return self.record(tensor).id
        window = window_of(tensor)
        if viewed and not (window.negated or window.conjugated) and self._memory(viewed[0]) is memory:
            value = self._kept(self._view(tensor, *viewed))
        else:
            value = self._kept(self.record(tensor))
        memory.put(window, value, writes)
        return value

    def allocated(self, tensor: torch.Tensor) -> int:
        """Records a tensor without reading its bytes."""
        value = self._kept(self.writer.tensor(name_of(tensor.dtype), tuple(tensor.shape), role=EMPTY))
        if (memory := self._memory(tensor)) is not None:
            memory.put(window_of(tensor), value)
        return value

    def is_empty(self, value: int) -> bool:
        return value in self._lines and self._lines[value].role == EMPTY

    def forget(self, tensors: Sequence[torch.Tensor] | None = None) -> None:
        if tensors is None:
            self._memories.clear()
        for tensor in tensors or ():
            if self._memory(tensor) is not None:
                del self._memories[storage_key(tensor)]

    def _add_unknown(self, tensor: torch.Tensor, sources: Sources) -> int:
        value = self._kept(self.record(tensor))
        if sources and (place := self.where()):  # It shows parts of what earlier operators wrote.
            reads = {str(index): source for index, (_, source) in enumerate(sources)}
            self.writer.call(OPERATOR, "view", **place, inputs=reads, outputs={"0": value}, effect="move")
        return value

    def _kept(self, line: Tensor) -> int:
        self._lines[line.id] = line
        return line.id

    def _view(self, tensor: torch.Tensor, viewed: torch.Tensor, value: int) -> Tensor:
        """A view shares the stored elements of its base, and one that shows them all shares the statistics too."""
        if viewed.dtype != tensor.dtype or viewed.is_neg() or viewed.is_conj():
            return self.record(tensor)
        base, at = self._lines[value], None
        if base.at is not None and base.strides is not None:
            at = base.at + int(tensor.storage_offset() - viewed.storage_offset()) * tensor.itemsize
        if base.statistics and viewed.numel() == tensor.numel() and (at is not None or not self.writer.tensors):
            return self._write(tensor, tensor, base.statistics, at)
        return self.record(tensor, at)

    def _memory(self, tensor: torch.Tensor) -> Memory | None:
        if storage_of(tensor) is None:
            return None
        return self._memories.get(key := storage_key(tensor)) or self._memories.setdefault(key, Memory())


class OperatorRecorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, values: ValuesByMemory) -> None:
        super().__init__()
        self._values = values

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, a compiled function would run eagerly."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operator, values = describe(func), self._values
        if operator.is_ignored:
            return func(*args, **kwargs)
        name, place, is_collective = operator.name, values.where(), operator.domain == "c10d"
        if place is None:
            result = func(*args, **kwargs)
            if operator.written or is_collective:
                values.forget(operator.results(result, args, kwargs) + tensors_in(args[:1]))
            return result
        if operator.allocates:
            values.allocated(result := func(*args, **kwargs))
            return result
        inputs, settings = self._arguments(operator.parameters, args, kwargs)
        if quantized := operator_precision(operator.domain, name):
            inputs, values.packed = inputs | values.packed, {}
        else:
            quantized = values.precision or next(filter(None, map(subclass_precision, args if types else ())), None)
        started = time.perf_counter()
        result = func(*args, **kwargs)
        seconds = round(time.perf_counter() - started, 7)
        if is_collective:
            made = self._collective_results(name, result, args)
        elif not (made := operator.results(result, args, kwargs)):
            return result
        viewed = (args[0], inputs["0"]) if (operator.is_view or name == "_unsafe_view") and "0" in inputs else None
        if viewed and operator.is_view and values.is_empty(viewed[1]):
            for tensor in made:
                values.allocated(tensor)
            return result
        if "batch_norm" in name:  # It updates its running statistics without declaring it.
            values.forget(tensors_in(args[3:5]) if settings.get("training") else [])
        kind, changes_data = operator.effect(settings)
        writes = changes_data or is_collective
        # Beside their results these give a workspace or a seed, most of whose bytes are never written.
        has_scratch = "rnn" in name or "attention" in name
        outputs = {}
        for index, tensor in enumerate(made):
            is_padded = index == 1 and name in attention.FORWARD  # With +Inf, which is no overflow.
            is_scratch = is_padded or (has_scratch and not (tensor.is_floating_point() and tensor.ndim))
            outputs[str(index)] = values.allocated(tensor) if is_scratch else values.made(tensor, viewed, writes)
        values.writer.call(
            OPERATOR,
            name,
            **place,
            inputs=inputs,
            outputs=outputs,
            settings=settings or None,
            seconds=seconds,
            domain=operator.domain,
            effect=kind._name_.lower(),  # `name` is a property, and slower.
            precision=quantized or (narrower_dtype(name, made[0]) if made else None),
        )
        return result

    def _arguments(self, names: Sequence[str], args: Any, kwargs: Any) -> tuple[dict[str, int], dict[str, Any]]:
        inputs: dict[str, int] = {}
        settings: dict[str, Any] = {}
        arguments = list(zip(map(str, range(len(args))), names, args, strict=False))
        if kwargs:
            arguments += [(name, name, argument) for name, argument in kwargs.items() if name != "out"]
        for key, name, argument in arguments:
            if isinstance(argument, _PLAIN):
                settings[name] = strict(argument)
            elif isinstance(argument, torch.Tensor):
                inputs[key] = self._values.of(argument)
            elif not isinstance(argument, _SEQUENCES):
                continue
            elif _INTEGERS.issuperset(map(type, argument)):
                settings[name] = list(argument)
            elif tensors := tensors_in(argument):
                inputs.update({f"{key}.{index}": self._values.of(tensor) for index, tensor in enumerate(tensors)})
            elif is_setting(argument):
                settings[name] = strict(argument)
        return inputs, settings

    def _collective_results(self, name: str, result: Any, args: Any) -> list[torch.Tensor]:
        """A collective's result is there only once it has been waited for."""
        filled = tensors_in(args[:1])
        if "send" in name or "recv" in name or "barrier" in name:  # Waiting here could deadlock a pipeline.
            self._values.forget(filled if "recv" in name else [])
            return []
        work = result[-1] if isinstance(result, tuple) else result
        if isinstance(work, torch.ScriptObject) and (waiting := torch.distributed.Work.unbox(work)) is not None:
            waiting.wait()
        return filled
