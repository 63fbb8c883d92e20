"""A callback for the Hugging Face Trainer."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layerglass.base.errors import require
from layerglass.base.warn_once import Warner
from layerglass.integrations.callback import TrainerCallback
from layerglass.training.loop import Training
from layerglass.training.resuming import TrainerStart

__all__ = ["LayerglassCallback"]

_Callback: Any = require("transformers", "transformers", "The Trainer callback").TrainerCallback
_OUR_OWN = ("learning_rate", "epoch")
_STATE = "trainer_state.json"
_UNFINISHED = "the Trainer stopped before its end"


class LayerglassCallback(TrainerCallback, _Callback):  # type: ignore[misc]
    """Logs to `folder`, or to the Trainer's `output_dir`. The default is a UIListener alone: the Trainer prints."""

    _is_summed = _sees_loss = False
    _run_folder: Path | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        from layerglass.runtimes.torch.hooks import Hook

        self._close(RuntimeError(_UNFINISHED))
        model, optimizer = given["model"], given["optimizer"]
        folder = Path(self._folder or args.output_dir)
        training = Training(model, optimizer, folder, self._listeners, {"scheduler": given.get("lr_scheduler")})
        config = self._config_with(args.to_dict())
        loss_function = getattr(model, "loss_type", None)
        step, origin = state.global_step, None
        if step:
            saved = Path(args.output_dir, f"checkpoint-{step}", _STATE)
            origin = {"run": args.output_dir, "step": step, **self._saved_when(folder, saved)}
        self.training = training.open_run(
            config, loss_function, False, TrainerStart(step, int(state.epoch or 0), origin)
        )
        training.describe_data(given.get("train_dataloader"))
        if step and training.run.rank == 0:
            _warn_of_abandoned(Path(args.output_dir), step)
        atexit.register(self._close_unfinished)
        self._hook = model.register_forward_hook(Hook(self._note_loss, "read the loss"), with_kwargs=True)
        self._run_folder = training.run.folder
        self._begin_wait()

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._end_wait()  # The Trainer fetches all of a step's batches before it begins the step.
        self._losses = []

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.training is not None:
            # The Trainer's own figure is a mean over its logging interval, with every NaN replaced.
            losses, self._losses = self._losses, []
            self._sees_loss = bool(losses)
            # Where the tokens were counted over all ranks, this rank's losses add up to only its share.
            ranks = args.world_size if getattr(args, "average_tokens_across_devices", False) else 1
            self.training.step(sum(losses) * (ranks if self._is_summed else 1 / len(losses)) if losses else None)
        self._begin_wait()

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **given: Any) -> None:
        metrics = {self._tag(name): value for name, value in logs.items() if name not in _OUR_OWN}
        if self.training is not None:
            self.training.log(metrics)
        elif self._run_folder is not None:  # An evaluation after training.
            from layerglass.training.run import Run

            with Run(self._run_folder) as run:
                run.log(metrics, state.global_step)
        self._begin_wait()

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.training is not None:
            saved = sorted(
                Path(args.output_dir).absolute().glob("checkpoint-*/"), key=lambda path: path.stat().st_mtime
            )
            self.training.run.describe(checkpoints=[{"path": path} for path in saved])
        self._begin_wait()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.training is not None:
            self.training.end_epoch()
        self._begin_wait()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._close(None)

    def _close_unfinished(self) -> None:
        """The Trainer tells no callback of an exception, and the script may have caught it."""
        self._close(getattr(sys, "last_value", None) or RuntimeError(_UNFINISHED))

    def _close(self, error: BaseException | None) -> None:
        if self.training is not None:
            atexit.unregister(self._close_unfinished)
            self._hook.remove()
            self.training.close(error)
            self.training = None

    def _note_loss(self, model: Any, args: Any, kwargs: Mapping[str, Any], output: Any) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else output[0] if isinstance(output, tuple) else None
        if model.training and loss is not None and getattr(loss, "requires_grad", False) and loss.numel() == 1:
            self._losses.append(loss.detach().clone())  # The Trainer may scale it in place.
            self._is_summed = kwargs.get("num_items_in_batch") is not None  # Then each is a share of the step's loss.

    def _tag(self, name: str) -> str:
        if name == "loss" and not self._sees_loss:  # The Trainer computes it, as it does for label smoothing.
            return name
        group, _, rest = name.partition("_")
        return f"{group}/{rest}" if group in ("eval", "test") else f"trainer/{name}"


def _warn_of_abandoned(folder: Path, step: int) -> None:
    """`resume_from_checkpoint=True` takes the highest step, and the Trainer has loaded it before any callback runs."""
    warner = Warner()
    with warner.shielding("look at the Trainer's checkpoints"):
        named = {path.parent.name.rpartition("-")[2]: path for path in folder.glob(f"checkpoint-*/{_STATE}")}
        times = {int(number): path.stat().st_mtime for number, path in named.items() if number.isdecimal()}
        if step == max(times, default=None) and times[last := max(times, key=times.__getitem__)] > times[step]:
            warner.warn(
                "abandoned",
                f"the Trainer has resumed from checkpoint-{step}, but checkpoint-{last} was saved later; "
                "to go on from the branch that was trained last, give resume_from_checkpoint its path",
            )
