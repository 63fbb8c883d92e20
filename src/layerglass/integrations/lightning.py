"""A callback for Lightning, under either of its package names."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layerglass.base.errors import require
from layerglass.integrations.callback import TrainerCallback
from layerglass.training.loop import Training
from layerglass.training.resuming import TrainerStart

__all__ = ["LayerglassCallback"]


def _package() -> Any:
    """A trainer takes only its own package's callbacks, so the one that is imported decides."""
    old_name = "pytorch_lightning" in sys.modules or importlib.util.find_spec("lightning") is None
    name = "pytorch_lightning" if old_name and "lightning.pytorch" not in sys.modules else "lightning.pytorch"
    return require(name, "lightning", "The Lightning callback")


class LayerglassCallback(TrainerCallback, _package().Callback):  # type: ignore[misc]
    """Logs to `folder`, or to the trainer's `log_dir`. The default is a UIListener alone: the trainer prints."""

    _sent: dict[str, Any]
    _optimizer_steps = 0

    def on_train_start(self, trainer: Any, module: Any) -> None:
        objects = {
            "scheduler": [entry.scheduler for entry in trainer.lr_scheduler_configs] or None,
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
        }
        folder = Path(self._folder or trainer.log_dir)
        training = Training(module, list(trainer.optimizers), folder, self._listeners, objects)
        config = self._config_with(module.hparams)
        loss_function = next((part for part in module.modules() if type(part).__name__.endswith("Loss")), None)
        self._optimizer_steps = trainer.global_step
        steps = trainer.global_step // max(len(trainer.optimizers), 1)  # Lightning counts each optimizer's steps.
        origin = None
        if trainer.ckpt_path:
            origin = {"checkpoint": trainer.ckpt_path, "step": steps, **self._saved_when(folder, trainer.ckpt_path)}
        start = TrainerStart(steps, trainer.current_epoch, origin)
        self.training = training.open_run(config, loss_function, False, start)
        training.describe_data(trainer.train_dataloader)
        self._sent, self._losses = dict(trainer.callback_metrics), []
        self._begin_wait()

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._end_epoch(trainer)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self._end_wait()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        self._losses += [] if loss is None else [loss]
        if self.training is not None and trainer.global_step != self._optimizer_steps:
            losses, self._losses, self._optimizer_steps = self._losses, [], trainer.global_step
            # Lightning has divided each by the number of batches that it accumulates, even where fewer are left.
            scale = trainer.accumulate_grad_batches / max(len(losses), 1)
            self.training.step(sum(losses) * scale if losses else None)
            self._send_metrics(trainer)
        self._begin_wait()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._send_metrics(trainer)
        self._begin_wait()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._end_epoch(trainer)
        self._close(trainer, None)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._close(trainer, exception)

    def _end_epoch(self, trainer: Any) -> None:
        """Not in Lightning's own hook for it, which comes before the module's and before the schedulers' step."""
        if self.training is not None and self.training.pace.steps:
            self._send_metrics(trainer)
            self.training.end_epoch()
        self._begin_wait()

    def _send_metrics(self, trainer: Any) -> None:
        """Lightning keeps each metric's last value for good. Only a new tensor is a new value."""
        if self.training is not None:
            current = dict(trainer.callback_metrics)
            fresh = {name: value for name, value in current.items() if self._sent.get(name) is not value}
            self._sent = current
            # A metric logged by step and by epoch also appears under its bare name, as either.
            self.training.log({name: value for name, value in fresh.items() if f"{name}_step" not in current})

    def _close(self, trainer: Any, error: BaseException | None) -> None:
        if self.training is not None:
            paths = {getattr(saver, "best_model_path", "") for saver in trainer.checkpoint_callbacks}
            self.training.run.describe(checkpoints=[{"path": path} for path in sorted(paths) if path])
            self.training.close(error)
            self.training = None
