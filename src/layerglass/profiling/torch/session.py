"""Runs `torch.profiler`, with a named range around each step and each module's call."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.profiler import ProfilerActivity, record_function

from layerglass.base.errors import LayerglassError
from layerglass.profiling.torch.trace import EVALUATION, MODULE, STEP
from layerglass.runtimes.torch.hooks import Hook


def device_of(module: nn.Module) -> torch.device:
    return next((tensor.device for tensor in (*module.parameters(), *module.buffers())), torch.device("cpu"))


class Session:
    def __init__(self, modules: Mapping[str, nn.Module], device: torch.device, in_training: bool = False) -> None:
        if torch._C._autograd._profiler_enabled():
            raise LayerglassError("another profiler is running, and PyTorch has room for one; stop it first")
        self.whole: list[bool] = []
        """For each step that was begun, whether it was ended rather than broken off."""
        self._device = device
        self._trained = modules[""] if in_training else None
        self._step: Any = None
        self._calls = threading.local()
        self._hooks = contextlib.ExitStack()
        own = getattr(ProfilerActivity, device.type.upper(), ProfilerActivity.PrivateUse1)
        activities = {ProfilerActivity.CPU, own} & torch.profiler.supported_activities()
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would print two lines of its own.
        self._profiler = torch.profiler.profile(activities=activities, profile_memory=True, acc_events=False)
        self._profiler.start()
        leave = Hook(self._leave, "time a module")
        fusing = [
            each for each in modules.values() if isinstance(each, nn.TransformerEncoderLayer) and not each.training
        ]
        inside = {id(inner) for layer in fusing for inner in layer.modules()}
        self._time_unhooked({id(module): MODULE + path for path, module in modules.items() if id(module) in inside})
        for path, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule) and id(module) not in inside:
                enter = Hook(functools.partial(self._enter, MODULE + path), "time a module")
                self._hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                self._hooks.enter_context(module.register_forward_hook(leave, always_call=True))

    def begin_step(self) -> None:
        self.end_step(whole=False)
        self._step = record_function(STEP).__enter__()

    def end_step(self, whole: bool = True) -> None:
        if self._step is not None:
            synchronize(self._device)
            self._step.__exit__(None, None, None)
            self._step = None
            self.whole.append(whole)

    def stop(self) -> None:
        self.end_step(whole=False)
        self._hooks.close()
        self._profiler.stop()

    def trace(self) -> bytes:
        with tempfile.TemporaryDirectory(prefix="layerglass-") as folder:
            self._profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
            return path.read_bytes()

    def _time_unhooked(self, names: Mapping[int, str]) -> None:
        """An encoder layer leaves its fused path if a hook is on it or inside it. Global hooks do not count."""

        def enter(module: nn.Module, *_: Any) -> None:
            if id(module) in names:
                self._enter(names[id(module)])

        def leave(module: nn.Module, *_: Any) -> None:
            if id(module) in names:
                self._leave()

        if names:
            self._hooks.enter_context(register_module_forward_pre_hook(Hook(enter, "time a module")))
            self._hooks.enter_context(register_module_forward_hook(Hook(leave, "time a module"), always_call=True))

    def _enter(self, name: str, *_: Any) -> None:
        if self._trained is not None and not self._trained.training and not torch.is_grad_enabled():
            name = EVALUATION
        # Not `record_function`, whose operators a dispatch mode would see: selective checkpointing counts them.
        handle = torch._C._autograd._record_function_with_args_enter(name)
        vars(self._calls).setdefault("open", []).append(handle)

    def _leave(self, *_: Any) -> None:
        if handles := vars(self._calls).get("open"):
            torch._C._autograd._record_function_with_args_exit(handles.pop())


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
