"""`Run`: the log of one training run."""

from __future__ import annotations

import atexit
import math
import multiprocessing
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np
from typing_extensions import Self

from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.warn_once import Warner
from layerglass.formats.logs import native
from layerglass.training import environment, payloads
from layerglass.training.masking import plain_facts
from layerglass.training.secret_texts import masked_text
from layerglass.training.writer import Writer

_LARGEST_TENSOR = 2**20
_LEAST_STEP, _MOST_STEP = -(2**63), 2**63 - 2
_now = time.time
_OPEN: dict[Run, None] = {}


class Run:
    """Logs to `folder`. If a run is already there, this one continues it or is a new attempt, as its steps tell.

    Once it is open, no method raises: what cannot be logged is left out, with one warning.
    Without a `step`, `log` uses the one after the highest so far, and the other methods use the last that `log` used.
    """

    def __init__(self, folder: str | os.PathLike[str], config: Any = None, *, rank: int | None = None) -> None:
        if "://" in os.fspath(folder):
            raise LayerglassError(f"{masked_text(os.fspath(folder))}: a run is written to a local folder; give a path")
        self.folder = Path(folder).expanduser().absolute()
        if os.path.isfile(self.folder):  # noqa: PTH113 (Path.is_file raises for long names)
            raise LayerglassError(f"{folder}: a file, not a folder; give the run a folder of its own")
        self.rank = environment.current_rank() if rank is None else rank
        if not isinstance(self.rank, int) or self.rank < 0:
            raise LayerglassError(f"the rank is {rank!r}; give a whole number from 0 up")
        self._warner = Warner()
        self._step: int | None = None
        self._highest = _LEAST_STEP
        self._knows_start = False
        self._file: Path | None = None
        self._closed = False
        self._writer: Writer | None = None
        self._add_row: Callable[[native.Row], None] = self._reopen
        self._open("running")
        if config is not None:
            self.describe(config=config)
        with self._warner.shielding("record the run's lineage"):
            self.describe(**environment.process_facts())
        self.flush()

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Log numbers by tag. A string is logged as text, and a nested mapping under tags such as "val/loss"."""
        try:
            if type(step) is int and self._highest <= step <= _MOST_STEP:
                self._highest = step
            elif step is None:
                step = self._highest = self._next_step(values)
            elif type(step) is not int or not _LEAST_STEP <= step <= _MOST_STEP:
                step = self._resolved(step)
                self._highest = max(self._highest, step)
            self._step = step
            now = _now()
            for tag, value in values.items():
                if type(value) is float and type(tag) is str:
                    self._add_row(("scalar", tag, step, now, value, b""))
                else:
                    self._log_other(str(tag), value, step, now)
        except Exception as error:
            self._warner.warn("log", f"cannot log ({one_line(error)}); give a mapping of tags and a whole step")

    def log_histogram(self, tag: str, tensor: Any, step: int | None = None, bins: int = 30) -> None:
        self._log("histogram", tag, step, lambda: payloads.histogram_of(tensor, bins))

    def log_image(self, tag: str, image: Any, step: int | None = None) -> None:
        """An array as HW, HWC or CHW, a batch of those, a PIL image, or the bytes of a PNG file."""
        self._log("image", tag, step, lambda: payloads.image_of(image))

    def log_text(self, tag: str, text: str, step: int | None = None) -> None:
        self._log("text", tag, step, lambda: str(text))

    def log_tensor(self, tag: str, tensor: Any, step: int | None = None) -> None:
        """Up to about a million elements."""

        def small() -> Any:
            if math.prod(np.shape(tensor)) > _LARGEST_TENSOR:
                raise ValueError(f"it has over {_LARGEST_TENSOR:,} elements; log its histogram")
            array = payloads.as_array(tensor)
            return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)  # As bfloat16 is.

        self._log("tensor", tag, step, small)

    def log_graph(self, model: Any, inputs: Any = None) -> None:
        """Whatever `open_graph` takes. With `inputs`, a PyTorch module, which is run once and left as it was."""

        def graph() -> Any:
            if inputs is not None:
                from layerglass.runtimes.torch.model import record_graph

                return record_graph(model, inputs)
            from layerglass.formats.registry import open_graph

            return open_graph(model)

        self._log("graph", "", 0, graph)

    def describe(self, **facts: Any) -> None:
        """Add to the lineage, as in `describe(dataset={"name": "digits", "size": 1797})`. Secrets are masked."""
        self._log("lineage", "", 0, lambda: plain_facts(facts))

    def restart(self, step: int) -> None:
        """Training goes on from an earlier state. What was logged from `step` on stays, as an earlier attempt."""
        self._log("restart", "", step, dict)
        with self._warner.shielding("log the restart"):
            self._step = self._highest = self._resolved(step) - 1
            self._knows_start = True
        self.flush()

    def flush(self) -> None:
        """Write now what would be written within a second."""
        if self._writer is not None:
            self._writer.flush()

    def close(self, error: BaseException | None = None) -> None:
        """End the run: as finished, or as failed with `error`."""
        if self._closed:
            return
        if self._writer is not None:
            self._log("process", "", 0, lambda: _ending(error))
            self._writer.close()
        _OPEN.pop(self, None)
        self._closed, self._writer, self._add_row = True, None, self._reopen

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error)

    def _log_other(self, tag: str, value: Any, step: int, now: float) -> None:
        if isinstance(value, str):
            self.log_text(tag, value, step)
        elif isinstance(value, Mapping):
            for name, item in value.items():
                self._log_other(f"{tag}/{name}", item, step, now)
        elif value is not None:
            try:
                self._add_row(("scalar", tag, step, now, payloads.as_number(value), b""))
            except Exception:  # Each framework has its own way to refuse.
                self._warner.warn(tag, f"cannot log {tag!r}: it is not one number; use log_histogram or log_tensor")

    def _log(self, kind: str, tag: str, step: int | None, make: Callable[[], Any]) -> None:
        with self._warner.shielding(f"log the {kind} {tag!r}".removesuffix(" ''")):
            self._add_row((kind, str(tag), self._resolved(step), time.time(), math.nan, native.pack(kind, make())))

    def _resolved(self, step: Any) -> int:
        if step is None:
            return max(self._next_step() - 1 if self._step is None else self._step, 0)
        if step != int(step) or not _LEAST_STEP <= int(step) <= _MOST_STEP:
            raise ValueError(f"the step is {step}")
        return int(step)

    def _next_step(self, tags: Collection[str] = ()) -> int:
        if not self._knows_start:
            self._knows_start = True
            with self._warner.shielding("find the step at which the run stopped"):
                if any(path != self._file for path in self.folder.glob("*")):
                    from layerglass.training.log import step_to_follow

                    last = step_to_follow(self, tags)
                    self._highest = self._highest if last is None else max(self._highest, last)
        return self._highest + 1 if self._highest >= 0 else 0

    def _open(self, status: str | None) -> None:
        self._writer = Writer(self.folder, self.rank, self._warner)
        self._file = self._writer.path
        self._add_row = self._writer.cells.extend
        _OPEN[self] = None
        if multiprocessing.parent_process() is not None:  # Such a process leaves without calling `atexit`.
            multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
        role = {"status": status, "helper": not status, "folder": str(self.folder)}
        self._log("process", "", 0, lambda: environment.this_process() | role)

    def _reopen(self, row: native.Row) -> None:
        """Where rows go when there is no writer: after the end, or in a forked process such as a loader's worker."""
        if self._closed:
            self._warner.warn("closed", f"the run in {self.folder} is closed; what is logged now is left out")
        else:
            self._open(None)
            self._add_row(row)


def _ending(error: BaseException | None) -> dict[str, Any]:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return {"status": "finished"}
    status = "killed" if isinstance(error, KeyboardInterrupt) else "failed"
    name, message = type(error).__name__, masked_text(str(error)).strip()
    return {"status": status, "error": f"{name}: {one_line(Exception(message))}" if message else name}


def _close_all() -> None:
    """For runs that nobody closed. At a prompt, the last exception ended only one command."""
    error = sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    for run in list(_OPEN):
        run.close(error)


def _detach_in_child() -> None:
    """A forked child has no writer thread, and must not write to its parent's file."""
    for run in _OPEN:
        run._writer, run._add_row = None, run._reopen
    _OPEN.clear()


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_in_child)
