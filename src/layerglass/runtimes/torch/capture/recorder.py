"""Records the steps of a model that is given to `layerglass.capture`: its calls, and what training does with it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import nn

from layerglass.base.errors import LayerglassError
from layerglass.formats.capture.writer import StepWriter
from layerglass.runtimes.torch.capture.events import listening
from layerglass.runtimes.torch.capture.models import Models
from layerglass.runtimes.torch.capture.steps import ModuleRecorder
from layerglass.runtimes.torch.capture.training import TrainingRecorder


class ModelRecorder:
    def __init__(self, model: nn.Module, operators: bool, patterns: Sequence[str]) -> None:
        if isinstance(model, torch.jit.ScriptModule):
            raise LayerglassError("a TorchScript module takes no hooks; capture the module that it was made from")
        self._models = Models(patterns)
        self._models.add(model)
        if unknown := [pattern for pattern in patterns if not self._models.matches(pattern)]:
            raise LayerglassError(f"modules: the model has no module {unknown[0]!r}; see its named_modules()")
        self._calls = ModuleRecorder(self._models, operators, self._model_runs)

    def run_eagerly(self) -> None:
        self._models.eager = True

    def start(self, writer: StepWriter) -> None:
        self._writer, self._listening = writer, contextlib.ExitStack()
        self._training = self._calls.training = TrainingRecorder(self._models.parameters, writer.tensors)
        self._listening.enter_context(listening(self._training))
        self._calls.start(writer)

    def stop(self) -> bool:
        used = self._calls.stop()
        self._listening.close()
        if used and self._training.is_one_step:
            self._writer.training(self._training.recorded())
        return used

    def _model_runs(self) -> None:
        if torch.is_grad_enabled():
            self._training.begin()
