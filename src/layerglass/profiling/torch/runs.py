"""Profiles a module as it is deployed, on given inputs, and leaves it unchanged."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from layerglass.base.errors import LayerglassError, described, one_line
from layerglass.base.printing import printable
from layerglass.graph import Graph
from layerglass.profiling.measured import Measured
from layerglass.profiling.timing import step_count, warm_up
from layerglass.profiling.torch.layers import layers_of, record_layers
from layerglass.profiling.torch.session import COMPILED, Session
from layerglass.profiling.torch.trace import MODULE
from layerglass.runtimes.inputs.nesting import enclosing_paths, leaves
from layerglass.runtimes.torch.deferred import hold_weights
from layerglass.runtimes.torch.devices import synchronize
from layerglass.runtimes.torch.model import TorchModel
from layerglass.runtimes.torch.state import Backup, preserved


def measure(
    model: TorchModel, feeds: Mapping[str, Any], steps: int | None, backward: bool, optimizer: str | None
) -> Measured:
    hold_weights(model.module)  # Else reading them would be timed too.
    module, compiled, notes = model.module, set(model.compiled_modules), list[str]()
    # A hook inside compiled code would have it compiled again, or would not be called.
    hooked = {path: part for path, part in module.named_modules() if compiled.isdisjoint(enclosing_paths(path))}
    step = _Step(model, feeds, backward or optimizer is not None, optimizer)
    with _unchanged(module), torch.set_grad_enabled(step.backward):
        plain = warm_up(step.timed)
        session = Session(hooked, model.device)
        try:
            for at in range(1 + step_count(plain, steps)):
                work = step.prepared()
                session.begin_step()
                work()
                session.end_step(whole=at > 0)  # The profiler has its own warming up to do.
        finally:
            session.stop()
    layers, graph = layers_of(module), Graph()
    if "" in compiled:
        notes.append(COMPILED)
    else:
        if compiled:
            notes.append(f"A compiled module, such as {min(compiled)}, counts as part of the module around it.")
        try:
            graph = record_layers(module, feeds, layers)
        except LayerglassError as error:
            notes.append(f"There is no graph: {one_line(error)}.")
    return dataclasses.replace(session.measured(model.label, layers, graph, notes), plain_seconds=plain)


class _Step:
    """One forward pass, and if asked a backward pass and an optimizer's step on copies of the weights."""

    def __init__(self, model: TorchModel, feeds: Mapping[str, Any], backward: bool, optimizer: str | None) -> None:
        self.backward = backward
        self._model, self._feeds = model, feeds
        self._weights = [weight for weight in model.module.parameters() if weight.requires_grad]
        if backward and not self._weights:
            raise LayerglassError(f"{model.label}: no weight takes a gradient; leave out --backward and --optimizer")
        self._kind = None if optimizer is None else _optimizer_named(optimizer)
        self._optimizer: Any = None
        self._seeds: dict[Any, torch.Tensor] = {}

    def prepared(self) -> Callable[[], None]:
        """The step, ready to run. It gets fresh inputs, since a model may write to them."""
        arguments = self._model.as_arguments(self._feeds)
        return lambda: self._run(arguments)

    def timed(self) -> float:
        work = self.prepared()
        synchronize(self._model.device)
        started = time.perf_counter()
        work()
        synchronize(self._model.device)
        return time.perf_counter() - started

    def _run(self, arguments: dict[str, Any]) -> None:
        try:
            is_compiled = "" in self._model.compiled_modules  # Then no hook marks its call.
            with torch.profiler.record_function(MODULE) if is_compiled else contextlib.nullcontext():
                result = self._model.forward(arguments, as_deployed=True)
            if self.backward:
                self._backward([end for _, end in leaves("", result) if getattr(end, "requires_grad", False)])
        except LayerglassError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in leaves("", arguments))
            raise LayerglassError(
                f"{self._model.label}: it does not run on the inputs {printable(shapes, 120)} ({described(error)}); "
                "give others with --input"
            ) from error

    def _backward(self, ends: list[torch.Tensor]) -> None:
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
def _unchanged(module: nn.Module) -> Iterator[None]:
    buffers = [buffer for buffer in module.buffers() if not nn.parameter.is_lazy(buffer)]
    gradients = [(weight, weight.grad) for weight in module.parameters()]
    module.zero_grad()
    try:
        with Backup(buffers), preserved(module, fused=True):
            yield
    finally:
        for weight, gradient in gradients:
            weight.grad = gradient
