"""Runs `torch.profiler`, with a named range around each step and each module's call."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.profiler import ProfilerActivity, record_function
from torch.profiler.profiler import profile

from layerglass.base.errors import LayerglassError
from layerglass.graph import Graph
from layerglass.profiling.measured import Layer, Measured
from layerglass.profiling.torch.trace import EVALUATION, MODULE, STEP, TraceReader
from layerglass.runtimes.torch.devices import synchronize
from layerglass.runtimes.torch.hooks import Hook
from layerglass.runtimes.torch.modules import hook_modules
from layerglass.runtimes.torch.private import close_range, is_profiling, open_range, trace_without_kineto

COMPILED = "The model is compiled, so its time is not split by module."
_TASK = "time a module"


@contextlib.contextmanager
def _own_activities() -> Iterator[dict[str, Any]]:
    """torch_npu's `transfer_to_npu` puts its own in their place, which PyTorch's profiler does not take.

    It replaces `torch.profiler.profile` too, by one with other arguments and another trace.
    """
    kinds = dict(ProfilerActivity.__members__)
    others = {name: held for name, kind in kinds.items() if (held := getattr(ProfilerActivity, name)) is not kind}
    try:
        for name in others:
            setattr(ProfilerActivity, name, kinds[name])
        yield kinds
    finally:
        for name, held in others.items():
            setattr(ProfilerActivity, name, held)


class Session:
    def __init__(self, modules: Mapping[str, nn.Module], device: torch.device, in_training: bool = False) -> None:
        if is_profiling():
            raise LayerglassError("another profiler is running, and PyTorch has room for one; stop it first")
        self._whole: list[bool] = []
        """For each step that was begun, whether it was ended rather than broken off."""
        self._device = device
        self._trained = modules[""] if in_training else None
        self._step: Any = None
        self._calls = threading.local()
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would print two lines of its own.
        with _own_activities() as kinds:
            wanted = {kinds["CPU"], kinds.get(device.type.upper(), kinds.get("PrivateUse1"))}
            self._profiler = profile(activities=wanted & torch.profiler.supported_activities(), profile_memory=True)
            self._profiler.start()
        fusing = [
            each for each in modules.values() if isinstance(each, nn.TransformerEncoderLayer) and not each.training
        ]
        inside = {id(inner) for layer in fusing for inner in layer.modules()}
        others = [(path, module) for path, module in modules.items() if id(module) not in inside]
        self._hooks = hook_modules(others, Hook(self._enter, _TASK), Hook(self._leave, _TASK), prepend=True)
        self._time_unhooked({id(module): path for path, module in modules.items() if id(module) in inside})

    def begin_step(self) -> None:
        self.end_step(whole=False)
        self._step = record_function(STEP).__enter__()

    def end_step(self, whole: bool = True) -> None:
        if self._step is not None:
            synchronize(self._device)
            self._step.__exit__(None, None, None)
            self._step = None
            self._whole.append(whole)

    def stop(self) -> None:
        self.end_step(whole=False)
        self._hooks.close()
        with _own_activities():
            self._profiler.stop()

    def measured(self, name: str, layers: Mapping[str, Layer], graph: Graph, notes: list[str]) -> Measured:
        """What the profiler saw, once it has stopped."""
        trace, device = self._trace(), self._device
        reader = TraceReader(trace, graph, device.type == "cpu", self._whole)
        if device.type != "cpu" and not reader.by_kernels:
            notes.append(f"This PyTorch cannot time the kernels of {device}, so the times are those of launching them.")
        for path, calls in reader.calls.items():
            layers[path].calls = calls / len(reader.steps)
        in_order, repeated = {path: layers[path] for path in (*reader.calls, *layers)}, self._trained is None
        return Measured(name, "pytorch", device.type, reader.steps, in_order, graph, trace, notes, repeated)

    def _trace(self) -> bytes:
        if not torch.profiler.kineto_available():
            return trace_without_kineto(self._profiler)
        with tempfile.TemporaryDirectory(prefix="layerglass-") as folder:
            self._profiler.export_chrome_trace(str(file := Path(folder, "trace.json")))
            return file.read_bytes()

    def _time_unhooked(self, paths: Mapping[int, str]) -> None:
        """An encoder layer leaves its fused path if a hook is on it or inside it. Global hooks do not count."""

        def enter(module: nn.Module, *_: Any) -> None:
            if id(module) in paths:
                self._enter(paths[id(module)])

        def leave(module: nn.Module, *_: Any) -> None:
            if id(module) in paths:
                self._leave()

        if paths:
            self._hooks.enter_context(register_module_forward_pre_hook(Hook(enter, _TASK)))
            self._hooks.enter_context(register_module_forward_hook(Hook(leave, _TASK), always_call=True))

    def _enter(self, path: str, *_: Any) -> None:
        name = MODULE + path
        if self._trained is not None and not self._trained.training and not torch.is_grad_enabled():
            name = EVALUATION
        # Not `record_function`, whose operators a dispatch mode would see: selective checkpointing counts them.
        handle = open_range(name)
        vars(self._calls).setdefault("open", []).append(handle)

    def _leave(self, *_: Any) -> None:
        if handles := vars(self._calls).get("open"):
            close_range(handles.pop())
