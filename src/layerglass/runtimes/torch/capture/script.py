"""Records a training script that knows nothing of layerglass. It finds the models, and ends each step at its update."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import nn
from torch.multiprocessing.spawn import ProcessContext

from layerglass.base.warn_once import Warner
from layerglass.formats.capture.writer import StepWriter
from layerglass.runtimes.torch.capture.events import Listener, listening
from layerglass.runtimes.torch.capture.models import (
    REPLICATORS,
    Models,
    calling_module,
    outermost_modules,
    unwrapped_module,
)
from layerglass.runtimes.torch.capture.steps import ModuleRecorder
from layerglass.runtimes.torch.capture.training import TrainingRecorder
from layerglass.runtimes.torch.capture.watching import before_any_module
from layerglass.runtimes.torch.private import is_in_backward, wrapped_by_compiler


class Job(Protocol):
    """What the command asks of this process."""

    steps: range
    operators: bool
    modules: Sequence[str]
    stops: bool

    def writer(self, step: int) -> StepWriter | None:
        """None if the step cannot be written."""

    def note(self, event: str) -> None:
        """Tells the command that a "model" ran, that the job was "stopped", or of "trouble"."""

    def is_stopped(self) -> bool:
        """Whether any of the job's processes was."""


class ScriptRecorder(Listener):
    """A step ends at an update, but the next begins only when a model runs: several optimizers may take turns."""

    def __init__(self, job: Job) -> None:
        self._job, self._models = job, Models(job.modules)
        self._calls = ModuleRecorder(self._models, job.operators, self._model_runs, only_training=True)
        self._step = 0
        self._updated_by: set[int] = set()
        self._writer: StepWriter | None = None
        """That of the step whose calls are being recorded, which after an update is the next."""
        self._training: TrainingRecorder | None = None
        self._finished: StepWriter | None = None
        self._watching = contextlib.ExitStack()
        self._installed = contextlib.ExitStack()
        self._has_optimizer = self._is_over = False
        self._process = os.getpid()
        self._warner = Warner()

    def install(self) -> None:
        self._installed.enter_context(listening(self))
        if hasattr(nn.Module, "compile"):
            self._notice_compile()
        self._stop_with_workers()
        if 0 in self._job.steps:
            self._watch()
        atexit.register(self._at_exit)

    def _notice_compile(self) -> None:
        """After `model.compile()`, even the global hooks run inside the compiled code."""
        compile_in_place = nn.Module.compile

        @functools.wraps(compile_in_place)
        def noticed(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            compile_in_place(module, *args, **kwargs)
            with self._warner.shielding("find the model"):
                self._add(module)

        nn.Module.compile = noticed  # type: ignore[method-assign, assignment]

    def _stop_with_workers(self) -> None:
        """A script that has spawned its ranks would go on without their results, or wait for them forever."""
        join = ProcessContext.join

        @functools.wraps(join)
        def joined(*args: Any, **kwargs: Any) -> bool:
            if (have_ended := join(*args, **kwargs)) and self._job.is_stopped():
                sys.exit(0)
            return have_ended

        ProcessContext.join = joined  # type: ignore[method-assign]

    # Finding the models

    def _watch(self) -> None:
        self._watching.close()
        self._watching.enter_context(before_any_module(self._before_module))

    def _before_module(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._calls.is_in_model or is_in_backward() or not self._is_own_process():
            return
        if self._is_over:
            if torch.is_grad_enabled():
                self._stop()
        elif not self._is_known(module) and not isinstance(module, (*REPLICATORS, torch.jit.ScriptModule)):
            with self._warner.shielding("find the model"):
                if next(module.parameters(), None) is not None:
                    self._job.note("model")
                    if torch.is_grad_enabled() and self._add(module):
                        self._calls.enter_late(module, args, kwargs)

    def _is_known(self, module: nn.Module) -> bool:
        return id(unwrapped_module(module)) in self._models.paths

    def _add(self, module: nn.Module) -> bool:
        """Whether the module was new, and is now recorded."""
        if is_new := not self._is_known(module):
            holders = [holder for holder in outermost_modules(module) if wrapped_by_compiler(holder) is None]
            root = holders[0] if len(holders) == 1 else calling_module(module)
            self._models.add(root.module if isinstance(root, REPLICATORS) and root is not module else root)
        self._open(self._step + bool(self._updated_by))
        if self._writer:
            self._calls.attach()
        return is_new and self._writer is not None

    def _add_unseen_models(self) -> None:
        """Gradients are computed although no module was seen to run: compiled code has called them."""
        for root in outermost_modules():
            if any(parameter.requires_grad for parameter in root.parameters()):
                self._models.in_compiled_function = True
                self._models.add(root.module if isinstance(root, REPLICATORS) else root)
        self._job.note("model")
        self._open(self._step)

    def _is_own_process(self) -> bool:
        """A process that is forked before any model has run may be the one that trains."""
        if self._process != os.getpid() and not self._models.roots and torch.utils.data.get_worker_info() is None:
            self._process = os.getpid()
        return self._process == os.getpid()

    # Steps

    def _open(self, step: int) -> None:
        if self._writer is None and step in self._job.steps and self._models.roots:
            self._writer = self._job.writer(step)
            if self._writer:
                self._calls.start(self._writer)

    def _model_runs(self) -> None:
        training = self._training
        if training and training.has_gradients and not self._has_optimizer and training.found_update_by_hand():
            self.after_update(None)
        self._advance()
        if self._writer and not self._writer.failed:
            self._training = self._training or TrainingRecorder(self._models.parameters, self._writer.tensors)
            self._calls.training = self._training
            self._training.may_lack_optimizer = not self._has_optimizer
            self._training.begin()

    def _advance(self) -> None:
        if self._updated_by:
            self._step += 1
            self._training = self._calls.training = self._finished = None
            self._updated_by.clear()
        if self._is_over:
            self._stop()

    def before_backward(self) -> None:
        if not self._is_own_process():
            return
        self._advance()
        if self._step in self._job.steps and not self._models.roots:
            self._add_unseen_models()
        if self._writer and not self._training:
            self._model_runs()
        if self._training:
            self._training.before_backward()

    def after_backward(self, loss: Any) -> None:
        if self._training:
            self._training.after_backward(loss)

    def after_clip(self, *clip: Any) -> None:
        if self._training:
            self._training.after_clip(*clip)

    def before_update(self, optimizer: Any) -> None:
        self._has_optimizer = True
        if id(optimizer) in self._updated_by:
            self._advance()
        if self._training:
            self._training.before_update(optimizer)

    def skipped_update(self, optimizer: Any) -> None:
        if self._training:
            self._training.skipped_update(optimizer)
        self.after_update(optimizer)

    def after_update(self, optimizer: Any) -> None:
        if not self._is_own_process():
            return
        is_first, following = not self._updated_by, self._step + 1
        self._updated_by.add(id(optimizer))
        try:
            if self._training:
                self._training.after_update(optimizer)
            if is_first:
                self._finished = self._close(finished=True)
            if self._training and self._finished:
                self._finished.training(self._training.recorded())
        finally:
            if is_first:
                self._prepare(following)

    def _prepare(self, step: int) -> None:
        self._is_over = self._job.stops and step >= self._job.steps.stop
        if step in self._job.steps or self._is_over:
            self._watch()
            self._open(step)
        else:
            self._watching.close()

    def _close(self, finished: bool) -> StepWriter | None:
        writer, self._writer = self._writer, None
        if writer:
            used = self._calls.stop()
            writer.close(finished)
            if writer.failed:
                self._job.note("trouble")
            if not used:
                writer.discard()
                return None
        return writer

    def _stop(self) -> None:
        """At the start of the next step, so that the script has logged the last one that was recorded."""
        self._job.note("stopped")
        atexit.register(_leave_process_group)
        sys.exit(0)

    def _at_exit(self) -> None:
        if self._process == os.getpid():
            with self._warner.shielding("finish the capture"):
                if self._training and not self._has_optimizer and self._training.found_update_by_hand():
                    self.after_update(None)
                # What runs after the last update, such as a gradient that is never used, is no step.
                if (writer := self._close(finished=False)) and self._has_optimizer and not _is_failing():
                    writer.discard()


def _is_failing() -> bool:
    return getattr(sys, "last_value", None) is not None


def _leave_process_group() -> None:
    """A process group that is left open can abort the process as it ends."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
