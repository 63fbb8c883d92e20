"""Writes down each ATen operator, and which tensors flow between them. It runs each exactly as it was called."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from layerglass.base.files import strict
from layerglass.formats.calls import OPERATOR
from layerglass.formats.capture.lines import EMPTY, Tensor
from layerglass.formats.capture.writer import StepWriter
from layerglass.formats.pytorch.tensors import name_of
from layerglass.runtimes.torch.capture.values import Values, storage_of
from layerglass.runtimes.torch.fast_math import narrower_dtype
from layerglass.runtimes.torch.kernels import Operator, describe, results_of, tensors_in
from layerglass.runtimes.torch.memory import Memory, Window

Where = Callable[[], dict[str, Any] | None]
"""Gives the fields that place an operator in the tree, or None if it is not to be recorded."""

_ALIASES = ("detach", "alias", "lift_fresh", "as_strided", "as_strided_", "set_", "resize_", "record_stream")
_ALLOCATIONS = ("empty", "new_empty")
_PLAIN, _SEQUENCES, _INTEGERS = (int, float, str), (list, tuple), {int}


class Flow(Values):
    """Tells what a tensor holds by the writes to its memory."""

    def __init__(self, writer: StepWriter, names: dict[int, tuple[str, str]], where: Where) -> None:
        super().__init__(writer, names)
        self.where = where
        self._memories: weakref.WeakKeyDictionary[Any, Memory] = weakref.WeakKeyDictionary()
        self._lines: dict[int, Tensor] = {}

    def of(self, tensor: torch.Tensor) -> int:
        memory = self._memory(tensor)
        if memory is None:
            return self.record(tensor).id
        window = Window.of(tensor)
        sources = memory.sources(window)
        if sources and sources[-1][0] == window:
            value = sources[-1][1]
        else:
            value = self._kept(self.record(tensor))
            if sources and (place := self.where()):  # It shows parts of what earlier operators wrote.
                reads = {str(index): source for index, (_, source) in enumerate(sources)}
                self.writer.call(OPERATOR, "view", **place, inputs=reads, outputs={"0": value}, effect="move")
        memory.show(window, value)
        return value

    def made(self, tensor: torch.Tensor, viewed: tuple[torch.Tensor, int] | None, writes: bool) -> int:
        """`viewed` is the argument of an operator that gives views, and its value."""
        memory = self._memory(tensor)
        if memory is None:
            return self.record(tensor).id
        window = Window.of(tensor)
        if viewed and not (window.negated or window.conjugated) and self._memory(viewed[0]) is memory:
            value = self._kept(self._view(tensor, *viewed))
        else:
            value = self._kept(self.record(tensor))
        (memory.write if writes or not memory.seen else memory.show)(window, value)
        return value

    def allocated(self, tensor: torch.Tensor) -> int:
        """Leftover bytes are not looked at: they differ between runs, and may read as NaN."""
        value = self._kept(self.writer.tensor(name_of(tensor.dtype), tuple(tensor.shape), role=EMPTY))
        if (memory := self._memory(tensor)) is not None:
            memory.write(Window.of(tensor), value)
        return value

    def is_empty(self, value: int) -> bool:
        return value in self._lines and self._lines[value].role == EMPTY

    def forget(self, tensors: Sequence[torch.Tensor] | None = None) -> None:
        if tensors is None:
            self._memories.clear()
        for tensor in tensors or ():
            if self._memory(tensor) is not None:
                del self._memories[tensor.untyped_storage()]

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
        storage = storage_of(tensor)
        if storage is None:
            return None
        return self._memories.get(storage) or self._memories.setdefault(storage, Memory(False))


@dataclass(frozen=True, slots=True)
class _Traits:
    """What follows from an operator's name and schema, worked out once."""

    operator: Operator
    domain: str
    effect: str
    ignored: bool
    allocates: bool
    exchanges: bool
    gives_views: bool
    has_scratch: bool
    """Beside its results it gives a workspace or a seed, most of whose bytes are leftovers."""


@functools.cache
def _traits(function: Any) -> _Traits:
    operator, domain = describe(function), function.namespace
    name = operator.name
    return _Traits(
        operator,
        domain,
        effect=operator.kind.name.lower(),
        ignored=name in _ALIASES or domain == "profiler",
        allocates=name.startswith(_ALLOCATIONS),
        exchanges=domain == "c10d",
        gives_views=operator.is_view or name == "_unsafe_view",
        has_scratch="rnn" in name or "attention" in name,
    )


class Operators(TorchDispatchMode):
    def __init__(self, flow: Flow) -> None:
        super().__init__()
        self._flow = flow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        traits, flow = _traits(func), self._flow
        if traits.ignored:
            return func(*args, **kwargs)
        operator, place = traits.operator, flow.where()
        if place is None:
            result = func(*args, **kwargs)
            if operator.written or traits.exchanges:
                flow.forget(results_of(operator, result, args, kwargs) + tensors_in(args[:1]))
            return result
        if traits.allocates:
            flow.allocated(result := func(*args, **kwargs))
            return result
        inputs, settings = self._arguments(operator.parameters, args, kwargs)
        started = time.perf_counter()
        result = func(*args, **kwargs)
        seconds = round(time.perf_counter() - started, 7)
        if traits.exchanges:
            made = self._exchanged(operator.name, result, args)
        elif not (made := results_of(operator, result, args, kwargs)):
            return result
        viewed = (args[0], inputs["0"]) if traits.gives_views and "0" in inputs else None
        if viewed and operator.is_view and flow.is_empty(viewed[1]):
            for tensor in made:
                flow.allocated(tensor)
            return result
        if "batch_norm" in operator.name:  # It updates its running statistics without declaring it.
            flow.forget(tensors_in(args[3:5]) if settings.get("training") else [])
        effect = "move" if operator.name == "native_dropout" and not settings.get("train") else traits.effect
        writes = (bool(operator.written) and effect != "move") or operator.name == "copy_" or traits.exchanges
        outputs = {}
        for index, tensor in enumerate(made):
            is_scratch = traits.has_scratch and not tensor.is_floating_point()
            outputs[str(index)] = flow.allocated(tensor) if is_scratch else flow.made(tensor, viewed, writes)
        flow.writer.call(
            OPERATOR,
            operator.name,
            **place,
            inputs=inputs,
            outputs=outputs,
            settings=settings or None,
            seconds=seconds,
            domain=traits.domain,
            effect=effect,
            precision=narrower_dtype(operator.name, made[0]) if made else None,
        )
        return result

    def _arguments(self, names: Sequence[str], args: Any, kwargs: Any) -> tuple[dict[str, int], dict[str, Any]]:
        inputs: dict[str, int] = {}
        settings: dict[str, Any] = {}
        given = list(zip(map(str, range(len(args))), names, args, strict=False))
        if kwargs:
            given += [(name, name, argument) for name, argument in kwargs.items() if name != "out"]
        for key, name, argument in given:
            if isinstance(argument, _PLAIN):
                settings[name] = strict(argument)
            elif isinstance(argument, torch.Tensor):
                inputs[key] = self._flow.of(argument)
            elif not isinstance(argument, _SEQUENCES):
                continue
            elif _INTEGERS.issuperset(map(type, argument)):
                settings[name] = list(argument)
            elif tensors := tensors_in(argument):
                inputs.update({f"{key}.{index}": self._flow.of(tensor) for index, tensor in enumerate(tensors)})
            elif all(isinstance(item, int | float) for item in argument):
                settings[name] = strict(argument)
        return inputs, settings

    def _exchanged(self, name: str, result: Any, args: Any) -> list[torch.Tensor]:
        """A collective's result is there only once it has been waited for."""
        filled = tensors_in(args[:1])
        if "send" in name or "recv" in name or "barrier" in name:  # Waiting here could deadlock a pipeline.
            self._flow.forget(filled if "recv" in name else [])
            return []
        work = result[-1] if isinstance(result, tuple) else result
        if isinstance(work, torch.ScriptObject) and (waiting := torch.distributed.Work.unbox(work)) is not None:
            waiting.wait()
        return filled
