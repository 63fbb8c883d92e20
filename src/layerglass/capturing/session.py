"""`layerglass.capture`: opens a capture's folder, and starts and ends its steps."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Container, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal

from typing_extensions import Self

from layerglass.base.errors import LayerglassError
from layerglass.base.files import to_json, write_atomically
from layerglass.capturing.by_hand import ArrayRecorder, checked
from layerglass.capturing.traced import TraceRecorder
from layerglass.formats.capture.lines import BY_HAND, FORMAT, VERSION
from layerglass.formats.capture.reader import steps_in
from layerglass.formats.capture.writer import StepWriter
from layerglass.formats.recordings import CAPTURE_MARKER
from layerglass.runtimes.abilities import Hookable, StepRecorder
from layerglass.runtimes.model import Placement
from layerglass.runtimes.registry import runtime_for

_next_steps: dict[Path, int] = {}
"""For each folder that this process has recorded into. A loop may open a new capture for each step."""


def capture(
    model: Any,
    folder: str | os.PathLike[str],
    level: Literal["module", "op"] = "op",
    tensors: bool = True,
    *,
    steps: Container[int] | None = None,
    ranks: Container[int] | None = None,
    modules: str | Sequence[str] = (),
    first_overflow: bool = False,
    first_step: int | None = None,
    eager: bool = False,
) -> Capture:
    """Record what `model` does inside a `with` block, for `diff` to diagnose later. It changes no result.

    `model` is a live model, or None to add arrays by hand. `tensors=False` keeps statistics only. `steps`, `ranks`
    and `modules` (paths or patterns) limit what is recorded; `first_overflow` keeps only the first step with a NaN
    or Inf. Steps are numbered from `first_step`, and `Capture.step` ends one. An optimizer's update is recorded too.
    Compiled code stays compiled, unless `eager` is set. See docs/reference/capture.md.
    """
    if level not in ("module", "op"):
        raise LayerglassError(f"the level is {level!r}; choose 'module' or 'op'")
    for name, chosen in (("steps", steps), ("ranks", ranks)):
        if chosen is not None and (isinstance(chosen, str) or not isinstance(chosen, Container)):
            raise LayerglassError(f"{name} is {chosen!r}; give a list or a range of numbers")
    recorder: StepRecorder = ArrayRecorder()
    if model is not None:
        runtime = None if isinstance(model, str | os.PathLike) else runtime_for(model)
        if runtime is None:
            raise LayerglassError(
                f"the model is a {type(model).__name__}; pass an nn.Module, another live model, or None to add arrays"
            )
        if isinstance(opened := runtime.open(model, Placement()), Hookable):
            recorder = opened.step_recorder(level == "op", [modules] if isinstance(modules, str) else modules)
        elif modules or level != "op":
            raise LayerglassError(f"a {runtime.name} model is recorded whole; leave out level and modules")
        else:
            recorder = TraceRecorder(lambda: runtime.open(model, Placement()))
        if eager:
            recorder.run_eagerly()
    rank = own_rank()
    header = {"rank": rank, "level": BY_HAND if model is None else level, "tensors": tensors}
    home = rank_folder(folder, rank) if ranks is None or rank in ranks else None
    return Capture(recorder, home, header, steps, first_overflow, first_step)


class Capture:
    """What `layerglass.capture` returns."""

    def __init__(
        self,
        recorder: StepRecorder,
        folder: Path | None,
        header: dict[str, Any],
        steps: Container[int] | None,
        first_overflow: bool,
        first_step: int | None,
    ) -> None:
        self._recorder, self._folder, self._header = recorder, folder, header
        self._steps, self._first_overflow, self._first_step = steps, first_overflow, first_step
        self._step = 0
        self._writer: StepWriter | None = None
        self._entered = self._done = self._stepped = self._abandoned = False

    def __enter__(self) -> Self:
        if self._entered:
            raise LayerglassError("this capture is already open; use one `with` block at a time")
        if self._folder:
            self._step = claim_folder(self._folder, self._header, self._first_step)
        self._entered, self._first_step = True, None
        self._begin()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._entered = False
        self._end(finished=kind is None, last=True)

    def step(self) -> None:
        """End a step and begin the next. Several calls of the model within one step are its micro steps."""
        self._check_open()
        self._stepped = True
        self._end(finished=True, last=False)
        self._begin()

    def add(
        self,
        name: str,
        array: Any,
        role: Literal["input", "output", "weight"] | None = None,
        *,
        precision: Any = None,
        scale: Any = None,
        zero_point: Any = None,
        accumulator: Any = None,
        inputs: str | Sequence[str] | None = None,
    ) -> None:
        """Record an array of a model in another framework: its inputs, then its layers' results, then its outputs.

        `precision` is the type that it was computed in, such as "float16" or "int8"; integers have a `scale` and a
        `zero_point`. `accumulator` is the type that its products add up in. `inputs` names the earlier arrays and
        weights that it was made from. See docs/reference/capture.md.
        """
        self._check_open()
        if not isinstance(self._recorder, ArrayRecorder):
            raise LayerglassError("this capture watches a model; open one with None as the model to add arrays")
        added = checked(str(name), array, role, precision, scale, zero_point, accumulator, inputs)
        if self._writer:
            self._recorder.add(added)

    def run(self, inputs: Any) -> None:
        """Record one run on these inputs. It is for a JAX function, whose own calls cannot be seen."""
        self._check_open()
        if not isinstance(self._recorder, TraceRecorder):
            raise LayerglassError("this capture sees the model's own calls, or has no model; leave out `run`")
        if self._writer:
            self._recorder.run(inputs)

    def _check_open(self) -> None:
        if not self._entered:
            raise LayerglassError("the capture is not open; use it inside its `with` block")

    def _begin(self) -> None:
        if self._folder and not self._done and (self._steps is None or self._step in self._steps):
            self._writer = StepWriter(self._folder, self._step, self._header["tensors"])
            self._recorder.start(self._writer)

    def _end(self, finished: bool, last: bool) -> None:
        writer, self._writer = self._writer, None
        unused = False
        if writer:
            unused = not self._recorder.stop()
            writer.close(finished)
            self._done = writer.failed or (self._first_overflow and writer.overflowed)
            if unused and finished and not (last and self._stepped):
                other = " outside jit, or use `run`" * isinstance(self._recorder, TraceRecorder)
                other = other or ", or pass eager=True if compiled code calls it" * (self._header["level"] != BY_HAND)
                warnings.warn(
                    f"{self._folder}: nothing was recorded in step {self._step}; call the model{other}", stacklevel=3
                )
            if unused or self._abandoned or (self._first_overflow and finished and not writer.overflowed):
                writer.discard()
        # A loop that ends each iteration with `step` leaves one step that never began.
        self._step += not (last and unused)
        if self._folder:
            _next_steps[self._folder] = self._step


def rank_folder(folder: str | os.PathLike[str], rank: int) -> Path:
    return Path(folder).absolute() / f"rank{rank}"


def claim_folder(folder: Path, header: dict[str, Any], first_step: int | None) -> int:
    """Make a rank's folder, and return the number of its next step. No recorded step is ever replaced."""
    from importlib.metadata import version

    try:
        folder.mkdir(parents=True, exist_ok=True)
        recorded = steps_in(folder)
    except OSError as error:
        raise LayerglassError(f"{folder}: cannot make it ({error.strerror}); choose another folder") from error
    known = (folder / CAPTURE_MARKER).is_file()
    step = first_step if first_step is not None else _next_steps.get(folder, 0) if known else 0
    if step < 0:
        raise LayerglassError(f"first_step is {step}; steps are numbered from 0")
    if recorded and recorded[-1] >= step:
        raise LayerglassError(
            f"{folder.parent}: it already holds a capture, up to step {recorded[-1]}; choose another folder"
        )
    if not known or not recorded:
        facts = {"format": FORMAT, "version": VERSION, **header, "layerglass": version("layerglass")}
        write_atomically(folder / CAPTURE_MARKER, to_json(facts).encode())
    return step


def own_rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    rank = os.environ.get("RANK") or os.environ.get("RANK_ID", "")  # MindSpore's launchers set the second.
    return int(rank) if rank.isdigit() else 0
