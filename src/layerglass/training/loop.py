"""`watch` and `Training`: the calls that a training loop makes, passed on to its listeners."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

from typing_extensions import Self

from layerglass.base.errors import LayerglassError
from layerglass.base.warn_once import Warner
from layerglass.runtimes.inputs.nesting import leaves
from layerglass.training import checkpoints, lineage
from layerglass.training.branches import Branches, Start, starts_from
from layerglass.training.checkpoints import CHECKPOINTS, Checkpoint
from layerglass.training.environment import current_rank
from layerglass.training.listeners.base import Listener
from layerglass.training.listeners.checkpoint import CheckpointListener
from layerglass.training.listeners.score import ScoreListener
from layerglass.training.listeners.ui import UIListener
from layerglass.training.payloads import as_number
from layerglass.training.resuming import DataPosition, Loaded, TrainerStart, load_for
from layerglass.training.run import Run
from layerglass.training.state import check_savable, restore, state_of, unwrapped

_Batch = TypeVar("_Batch")
_END: Any = object()
_SAVED_ANYWAY = ("model", "optimizer", "random", "data")


def watch(
    model: Any,
    optimizer: Any,
    folder: str | os.PathLike[str],
    listeners: Sequence[Listener] | None = None,
    *,
    config: Any = None,
    loss_function: Any = None,
    scheduler: Any = None,
    scaler: Any = None,
    state: Mapping[str, Any] | None = None,
    resume: bool | Checkpoint | str | os.PathLike[str] = False,
) -> Training:
    """Attach listeners to a model and its optimizer, and start a run in `folder`.

    `model` is a PyTorch module, or a dictionary of arrays that the loop keeps up to date, or None.
    The default listeners are a ScoreListener and a UIListener. `state` names anything else that checkpoints hold.
    """
    if taken := [name for name in state or () if name in _SAVED_ANYWAY]:
        raise LayerglassError(f"state: a checkpoint has its own {taken[0]!r}; choose another name")
    objects = {"scheduler": scheduler, "scaler": scaler, **(state or {})}
    return Training(model, optimizer, folder, listeners, objects).open_run(config, loss_function, resume)


def _is_compiled(module: Any) -> bool:
    """By `torch.compile(module)`, or in place by `module.compile()`."""
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


@dataclasses.dataclass
class Pace:
    steps: int = 0
    examples: int = 0
    seconds: float = 0.0
    waited: float | None = None
    """The seconds spent waiting for data, where that is known."""


class Training:
    """Made by `watch`. Steps and epochs are numbered from 1, so each number is also a count of those done."""

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        folder: str | os.PathLike[str],
        listeners: Sequence[Listener] | None,
        objects: Mapping[str, Any],
    ) -> None:
        if not (model is None or isinstance(model, Mapping) or hasattr(model, "named_parameters")):
            raise LayerglassError(
                f"a {type(model).__name__} is no model; give a module, a dictionary of arrays or None"
            )
        listeners = [listeners] if isinstance(listeners, Listener) else listeners
        self.listeners = [ScoreListener(), UIListener()] if listeners is None else list(listeners)
        if others := [listener for listener in self.listeners if not isinstance(listener, Listener)]:
            raise LayerglassError(f"{others[0]!r} is no listener; give instances, as in [ScoreListener()]")
        self.model = unwrapped(model)
        self.compiled = hasattr(model, "modules") and any(map(_is_compiled, model.modules()))
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        # Accelerate's wrapper has the method for hooks, but only the optimizer inside it can take one.
        inner = (getattr(each, "optimizer", each) for each in given)
        self.optimizers: list[Any] = [each for each in inner if hasattr(each, "register_step_pre_hook")]
        self.steps = self.epoch = 0
        self.resumed = False
        self.loss: float | None = None
        self.is_finite = True
        """False after a step whose loss or gradients were not."""
        self.losses: dict[str, float] = {}
        """The parts of the last loss, if it was given in parts."""
        self.metrics: dict[str, float] = {}
        """The loss, and what else was logged at this step."""
        self.learning_rates: dict[str, float] = {}
        self.gradients: Mapping[str, Any] | None = None
        self.pace = Pace()
        """Of this epoch."""
        self.timing: tuple[float, float | None] = 0.0, None
        """The last step's seconds, and how many of them it waited for data."""
        self._outermost, self._folder = model, folder
        self._objects = {"model": self.model, "optimizer": optimizer, **objects}
        self._objects = {name: item for name, item in self._objects.items() if item is not None}
        self._position = DataPosition()
        self._starts: dict[Path, Start] = {}
        self._unrecorded_forks: list[Start] = []
        self._warner = Warner()
        self._locks = contextlib.ExitStack()
        self._nan_detector: Any = None
        self._hooks: list[Any] = []
        self._mark, self._examples = time.perf_counter(), 0
        self._waited: float | None = None
        self._in_epochs = self._in_batches = self._closed = self._described = False

    def open_run(self, config: Any, loss_function: Any, resume: Any, at: TrainerStart | None = None) -> Self:
        """`at` is given for a trainer, which does its own resuming and may call the model's parts."""
        folder = Path(self._folder).expanduser().absolute()
        is_used = any(folder.glob("layerglass.*.rank0.*.arrows"))
        savers = [listener for listener in self.listeners if isinstance(listener, CheckpointListener)]
        places = [saver.resolve_folder(folder) for saver in savers] or [folder / CHECKPOINTS]
        if savers:
            check_savable(self._objects)
        elif is_used:
            from layerglass.training.watch_history import earlier_folders

            places += [place for place in earlier_folders(folder) if place != Path(os.path.normpath(places[0]))]
        facts = lineage.of_training(self.model, self.optimizers, self._objects.get("scheduler"), loss_function)
        if hasattr(self.model, "named_modules"):
            from layerglass.training.pytorch.shards import whole_size

            facts["parameters"] = whole_size(self.model)
        # Before anything is written, so that a refusal leaves the earlier run as it was.
        if origin := self._find_start(folder, places, savers, resume, at or TrainerStart(0, 0)):
            facts["resumed_from"] = origin
        for place in places if savers and current_rank() == 0 else ():
            checkpoints.claim_folder(place, self._locks)
        if is_used and not self.resumed and current_rank() == 0:
            self._warner.warn("again", f"{folder} holds an earlier run; it stays there as an earlier attempt")
        self.run = Run(self._folder, config)
        try:
            self.run.describe(**facts, checkpoint_folders=[os.path.relpath(place, folder) for place in places])
            self.run.restart(self.steps + self.resumed)
            self._attach(loss_function, parts=at is not None)
            for listener in self.listeners:
                listener.on_start(self)
        except BaseException as error:
            self._detach()
            self.run.close(error)
            raise
        self._mark = time.perf_counter()
        return self

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but from where a resumed run was, and it ends each epoch after the loop's body."""
        self._in_epochs = True
        try:
            while self.epoch < count:
                yield self.epoch
                self.end_epoch()
        finally:
            self._in_epochs = False

    def batches(self, loader: Iterable[_Batch]) -> Iterator[_Batch]:
        """The loader's batches, timed, and from where a resumed run was. Outside `epochs`, a pass is an epoch."""
        self.describe_data(loader)
        batches = self._position.start(loader)
        self._in_batches, self._mark = True, time.perf_counter()
        try:
            while True:
                asked = time.perf_counter()
                batch = next(batches, _END)
                if batch is _END:
                    break
                self.waited(time.perf_counter() - asked)
                self._position.taken += 1
                self._examples += next((len(leaf) for _, leaf in leaves("", batch) if leaf.ndim), 0)
                steps = self.steps
                yield batch
                if self.steps != steps:  # In between, gradients are being accumulated, and no checkpoint holds those.
                    self._notify("on_pause")
        finally:
            self._in_batches = False
        if not self._in_epochs:
            self.end_epoch()

    def step(self, loss: Any = None, *, gradients: Mapping[str, Any] | None = None) -> None:
        """Call it after the optimizer's and the scheduler's step. `loss` is a number, or a mapping of parts to add up.

        `gradients` is for a model that is a dictionary of arrays.
        """
        self.loss, self.losses = None, {}
        with self._warner.shielding("read the loss"):
            if isinstance(loss, Mapping):
                self.losses = {str(name): as_number(part) for name, part in loss.items()}
            self.loss = None if loss is None else sum(self.losses.values()) if self.losses else as_number(loss)
        self.is_finite = self.loss is None or math.isfinite(self.loss)
        if self._nan_detector is not None:
            with self._warner.shielding("find the operator behind a NaN"):
                self._examples = self._examples or self._nan_detector.examples()
                if (finding := self._nan_detector.explain(loss, self.loss)) is not None:
                    self.is_finite = False
                    self.run._log("finding", "nonfinite", self.coming_step, lambda: finding)
                    self._warner.warn("nonfinite", f"step {self.coming_step}: {finding['evidence']}")
        self.steps += 1
        if self._unrecorded_forks:
            with self._warner.shielding("record which checkpoint this run goes on from"):
                self._record_forks()
        self.metrics, self.gradients = {} if self.loss is None else {"loss": self.loss}, gradients
        self._count_time()
        self._notify("on_step")
        self.gradients = None
        if self._nan_detector is not None:
            self._nan_detector.forget()
            self._restore_step_hooks()
        self._pause_unless(self._in_batches)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Evaluation metrics or any other numbers, at the step that was done last."""
        numbers = {}
        with self._warner.shielding("log metrics"):
            for tag, value in metrics.items():
                try:
                    numbers[str(tag)] = as_number(value if not isinstance(value, str) else None)
                except Exception:  # Text, a nested mapping, or a mistake for `Run` to point out.
                    self.run.log({tag: value}, self.steps)
        self.metrics |= numbers
        self._notify("on_metrics", numbers)
        self._pause_unless(self._in_batches or self._in_epochs)

    def end_epoch(self) -> None:
        """For a loop that uses neither `epochs` nor `batches`."""
        self.epoch += 1
        self._position.end_epoch()
        self._notify("on_epoch")
        self._notify("on_pause")
        self.pace, self._mark = Pace(), time.perf_counter()

    def waited(self, seconds: float) -> None:
        """For a loop that times its own loading: how long the coming step waited for its data."""
        self._waited = (self._waited or 0.0) + seconds

    def describe_data(self, loader: Any) -> None:
        """Record the dataset and its pipeline. `batches` does it by itself."""
        if not self._described:
            self._described = True
            with self._warner.shielding("describe the data"):
                self.run.describe(**lineage.of_data(loader))

    def close(self, error: BaseException | None = None) -> None:
        if not self._closed:
            self._closed = True
            if error is None:
                self._notify("on_pause")
            self._detach()
            self._notify("on_end")
            self.run.close(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error)

    @property
    def coming_step(self) -> int:
        return self.steps + 1

    def record_graph(self) -> None:
        """From the model's call in this step, if there was one."""
        if self._nan_detector is not None:
            self._nan_detector.log_graph()

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        """For a listener's slow work, which must not read as a slow step."""
        started = time.perf_counter()
        try:
            yield
        finally:
            self._mark += time.perf_counter() - started

    def position(self) -> dict[str, Any]:
        return self._position.state()

    def state(self) -> dict[str, Any]:
        return {name: state_of(item) for name, item in self._objects.items()} | self.position()

    def _find_start(
        self, folder: Path, places: list[Path], savers: list[CheckpointListener], resume: Any, at: TrainerStart
    ) -> dict[str, Any]:
        """Loads the checkpoint to resume from, if there is one, and returns what the lineage says of it."""
        branches = {place: Branches(place, folder) for place in places}
        loaded = load_for(resume, list(branches.values()), self._warner)
        self.steps, self.epoch, self.resumed = at.step, at.epoch, loaded is not None or at.step > 0
        starting_over = [] if self.resumed or resume else list(zip(savers, places, strict=False))
        to_delete = [(place, saver.start_over(branches[place], folder)) for saver, place in starting_over]
        origin = dict(at.origin or {}) if loaded is None else self._resume(loaded)
        checkpoint = None if loaded is None else loaded.checkpoint
        starts = starts_from(checkpoint, self.steps, origin.get("time", math.inf), list(branches.values()))
        self._starts = dict(zip(branches, starts, strict=True))
        for place, earlier in to_delete:
            self._starts[place].to_delete += earlier
        self._unrecorded_forks = [start for start in starts if start.fork is not None and current_rank() == 0]
        return origin

    def _resume(self, loaded: Loaded) -> dict[str, Any]:
        checkpoint, state, of_ranks = loaded
        restore(self._objects, state, checkpoint.path)
        if rank := current_rank():
            own = checkpoints.rank_file(checkpoint.path.parent, checkpoint._ranks, rank)
            if own.name not in of_ranks:
                self._warner.warn("rank", f"{own} is missing, so rank {rank} resumes with rank 0's random state")
            state = of_ranks.get(own.name, state)
        self._position.restore(state)
        self.steps, self.epoch, self.metrics = checkpoint.step, checkpoint.epoch, dict(checkpoint.metrics)
        path = str(checkpoint.path.absolute())
        return {"run": checkpoint.run, "checkpoint": path, "step": checkpoint.step, "time": checkpoint.time}

    def _record_forks(self) -> None:
        """A fork that cannot be written is tried again, and no checkpoint is saved before it."""
        while self._unrecorded_forks:
            if (start := self._unrecorded_forks[-1]).fork is not None:
                start.branches.record(start.fork)
            self._unrecorded_forks.pop()

    def _attach(self, loss_function: Any, parts: bool) -> None:
        if not hasattr(self.model, "named_parameters"):
            return
        from layerglass.runtimes.torch.hooks import Hook
        from layerglass.training.pytorch.nan_detector import NanDetector
        from layerglass.training.pytorch.uncleared_gradients import UnclearedGradients

        self._restore_step_hooks()
        self._nan_detector = NanDetector(self, self._outermost, loss_function, parts)
        hook = Hook(self._note_rates, "read the learning rate")
        self._hooks = [optimizer.register_step_pre_hook(hook) for optimizer in self.optimizers]
        if self.run.rank == 0:
            self._hooks.append(UnclearedGradients(self.model, self.optimizers, self._report_uncleared))

    def _restore_step_hooks(self) -> None:
        from layerglass.runtimes.torch.private import restore_step_hooks

        with self._warner.shielding("hook the optimizer"):
            for optimizer in self.optimizers:
                restore_step_hooks(optimizer)

    def _report_uncleared(self, parameter: str | None) -> None:
        evidence = "This step's gradient was added to the one that the optimizer had already used: no zero_grad() ran."
        finding = {"evidence": evidence, "layer": parameter}
        self.run._log("finding", "uncleared_gradients", self.coming_step, lambda: finding)
        self._warner.warn("uncleared_gradients", f"step {self.coming_step}: {evidence}")

    def _note_rates(self, *_: Any) -> None:
        """The rates that the step uses. By the time that the loop reports the step, a scheduler has set the next."""
        rates = [group["lr"] for optimizer in self.optimizers for group in optimizer.param_groups if "lr" in group]
        distinct = len(rates) if any(rate is not rates[0] and rate != rates[0] for rate in rates) else 1
        self.learning_rates = {
            f"learning_rate/{at}".removesuffix("/0"): rate for at, rate in enumerate(rates[:distinct])
        }

    def _detach(self) -> None:
        if self._nan_detector is not None:
            self._nan_detector.close()
        for hook in self._hooks:
            hook.remove()
        self._locks.close()

    def _count_time(self) -> None:
        now, pace = time.perf_counter(), self.pace
        self.timing = now - self._mark, self._waited
        pace.steps, pace.examples = pace.steps + 1, pace.examples + self._examples
        pace.seconds += now - self._mark
        if self._waited is not None:
            pace.waited = (pace.waited or 0.0) + self._waited
        self._mark, self._waited, self._examples = now, None, 0

    def _pause_unless(self, more_to_come: bool) -> None:
        if not more_to_come:
            self._notify("on_pause")

    def _notify(self, event: str, *arguments: Any) -> None:
        for listener in self.listeners:
            with self._warner.shielding(f"run {type(listener).__name__}.{event}"):
                getattr(listener, event)(self, *arguments)
