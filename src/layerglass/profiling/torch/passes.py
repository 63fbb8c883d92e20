"""Profiles a module on given inputs, and gives it back as it came."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.printing import printable
from layerglass.graph import Graph
from layerglass.profiling.measured import Measured
from layerglass.profiling.pacing import step_count, warm_up
from layerglass.profiling.torch.layers import as_called, layers_of, record_layers
from layerglass.profiling.torch.session import Session, device_of, synchronize
from layerglass.profiling.torch.trace import Reading
from layerglass.runtimes.inputs.nesting import leaves, rebuilt
from layerglass.runtimes.torch.model import TorchModel
from layerglass.runtimes.torch.state import preserved

NO_KERNELS = "This PyTorch cannot time the kernels of {device}, so the times are those of launching them."


def measure(
    model: TorchModel, feeds: Mapping[str, Any], steps: int | None, backward: bool, optimizer: str | None
) -> Measured:
    module, device, notes = model.module, device_of(model.module), list[str]()
    step = _Step(model, feeds, backward or optimizer is not None, optimizer)
    with _left_as_it_was(module), torch.set_grad_enabled(step.backward):
        plain = warm_up(step.timed)
        session = Session(dict(module.named_modules()), device)
        try:
            for at in range(1 + step_count(plain, steps)):
                work = step.prepared()
                session.begin_step()
                work()
                session.end_step(whole=at > 0)  # The profiler has its own warming up to do.
        finally:
            session.stop()
    layers, trace = layers_of(module), session.trace()
    try:
        graph = record_layers(module, feeds, layers)
    except LayerglassError as error:
        graph = Graph()
        notes.append(f"There is no graph: {one_line(error)}.")
    reading = Reading(trace, graph, device.type == "cpu", session.whole)
    notes += [NO_KERNELS.format(device=device)] * (device.type != "cpu" and not reading.by_kernels)
    layers = as_called(layers, reading)
    return Measured(model.label, "pytorch", device.type, reading.steps, layers, graph, trace, notes, True, plain)


class _Step:
    """The optimizer moves copies of the weights."""

    def __init__(self, model: TorchModel, feeds: Mapping[str, Any], backward: bool, optimizer: str | None) -> None:
        self.backward = backward
        self._model, self._feeds, self._device = model, feeds, device_of(model.module)
        self._weights = [weight for weight in model.module.parameters() if weight.requires_grad]
        if backward and not self._weights:
            raise LayerglassError(f"{model.label}: no weight takes a gradient; leave out --backward and --optimizer")
        self._kind = None if optimizer is None else _optimizer_named(optimizer)
        self._optimizer: Any = None
        self._seeds: dict[Any, torch.Tensor] = {}

    def prepared(self) -> Callable[[], None]:
        """With fresh inputs, since a model may write to them."""
        arguments = {
            name: rebuilt(name, feed, lambda _, array: self._model.as_tensor(array))
            for name, feed in self._feeds.items()
        }
        return lambda: self._take(arguments)

    def timed(self) -> float:
        work = self.prepared()
        synchronize(self._device)
        started = time.perf_counter()
        work()
        synchronize(self._device)
        return time.perf_counter() - started

    def _take(self, arguments: dict[str, Any]) -> None:
        try:
            result = self._model.forward(arguments)
            if self.backward:
                self._learn([end for _, end in leaves("", result) if getattr(end, "requires_grad", False)])
        except LayerglassError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {one_line(error)}"
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in leaves("", arguments))
            raise LayerglassError(
                f"{self._model.label}: it does not run on the inputs {printable(shapes, 120)} ({cause}); "
                "give others with --input"
            ) from error

    def _learn(self, ends: list[torch.Tensor]) -> None:
        if not ends:
            raise LayerglassError(f"{self._model.label}: no output has a gradient; leave out --backward")
        for end in ends:
            if (end.shape, end.dtype) not in self._seeds:
                self._seeds[end.shape, end.dtype] = torch.randn_like(end)
        seeds = [self._seeds[end.shape, end.dtype] for end in ends]
        torch.autograd.backward(ends, seeds)  # Reentrant checkpointing refuses `autograd.grad`.
        if self._kind is not None:
            self._optimizer = self._optimizer or self._kind([weight.detach().clone() for weight in self._weights])
            for copy, weight in zip(self._optimizer.param_groups[0]["params"], self._weights, strict=True):
                copy.grad = weight.grad
            self._optimizer.step()
            self._optimizer.zero_grad()
        for weight in self._weights:
            weight.grad = None


def _optimizer_named(name: str) -> Any:
    kinds = {
        known: kind
        for known, kind in vars(torch.optim).items()
        if isinstance(kind, type) and known not in ("Optimizer", "LBFGS", "SparseAdam")
    }
    for known, kind in kinds.items():
        if known.lower() == name.lower():
            return kind
    raise LayerglassError(f"there is no optimizer {name!r}; choose from {', '.join(sorted(kinds))}")


@contextlib.contextmanager
def _left_as_it_was(module: nn.Module) -> Iterator[None]:
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers() if not nn.parameter.is_lazy(buffer)]
    gradients = [(weight, weight.grad) for weight in module.parameters()]
    module.zero_grad()
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        with preserved(module):
            torch.backends.mha.set_fastpath_enabled(fast_path)  # What is timed must be what really runs.
            yield
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)
        for weight, gradient in gradients:
            weight.grad = gradient
