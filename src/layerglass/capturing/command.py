"""`layerglass capture -- COMMAND`: runs a training job so that each of its Python processes records itself."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from layerglass.base.errors import LayerglassError
from layerglass.base.printing import counted, size

VARIABLE = "LAYERGLASS_CAPTURE"
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


@dataclass(frozen=True, slots=True)
class Order:
    """What to record. The job's processes get it in their environment."""

    folder: str
    start: int
    steps: int
    level: str
    tensors: bool
    modules: Sequence[str]
    keep_going: bool
    notes: str = ""
    """A folder in which a process makes an empty file for each thing that it has to tell."""
    no_dropout: bool = False

    @classmethod
    def from_text(cls, text: str) -> Order:
        return cls(**json.loads(text))


@dataclass(frozen=True, slots=True)
class Outcome:
    status: int
    """The command's; negative if a signal ended it."""
    message: str
    is_empty: bool


def capture_command(command: Sequence[str], order: Order, eager: bool = False) -> Outcome:
    folder = Path(order.folder)
    _check_folder(folder)
    with tempfile.TemporaryDirectory(prefix="layerglass-") as notes:
        text = json.dumps(dataclasses.asdict(dataclasses.replace(order, folder=str(folder.absolute()), notes=notes)))
        paths = filter(None, (str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")))
        environment = {**os.environ, VARIABLE: text, "PYTHONPATH": os.pathsep.join(paths)}
        if eager:
            environment["TORCHDYNAMO_DISABLE"] = "1"
        try:
            # Pipes and sockets that the caller has set up for the job stay open.
            job = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise LayerglassError(f"{command[0]}: cannot run it ({error.strerror}); check the command") from error
        with _passing_signals(job):
            status = job.wait()
        return _outcome(order, status, {file.name for file in Path(notes).iterdir()})


def _check_folder(folder: Path) -> None:
    """Before the job starts, which may take minutes."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise LayerglassError(f"{folder}: cannot write there; choose another folder")
        if _step_files(folder):
            raise LayerglassError(f"{folder}: it already holds a capture; choose another folder")
    except OSError as error:
        raise LayerglassError(f"{folder}: cannot make it ({error.strerror}); choose another folder") from error


def _step_files(folder: Path) -> list[Path]:
    """Those of this process's rank, if a launcher has started one command for each."""
    rank = os.environ.get("RANK", "")
    return sorted(folder.glob(f"rank{rank if rank.isdigit() else '*'}/step*.jsonl"))


@contextlib.contextmanager
def _passing_signals(job: subprocess.Popen[bytes]) -> Iterator[None]:
    def pass_on(number: int, _: object) -> None:
        # A terminal sends its keys to the job too, and a second Ctrl-C would cut its cleaning up short.
        if signal.Signals(number).name not in ("SIGINT", "SIGQUIT") or not _has_terminal():
            job.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    handlers = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _has_terminal() -> bool:
    if os.name != "posix":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _outcome(order: Order, status: int, events: set[str]) -> Outcome:
    folder = Path(order.folder)
    files = [file for file in _step_files(folder) if file.stat().st_size]
    if not files:
        return Outcome(status, f"Nothing was captured: {_why_empty(order, events)}.", True)
    steps = sorted({int(file.stem.removeprefix("step")) for file in files})
    ranks = {file.parent for file in files}
    total = sum(file.stat().st_size for rank in ranks for file in rank.glob("step*"))
    span = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
    sentences = [f"Captured {span} of {counted(len(ranks), 'rank')} in {folder} ({size(total)})."]
    if "trouble" in events:
        sentences.append("The capture is not complete; see the warnings above.")
    elif not any(folder.glob("rank*/step*.training.*")):
        sentences.append("No optimizer took a step, so it holds no update.")
    elif len(steps) < order.steps:
        sentences.append(f"The job ended before step {steps[-1] + 1} did.")
    if "stopped" in events:
        sentences.append("The job was stopped there; --keep-going lets it go on.")
    return Outcome(status, " ".join(sentences), False)


def _why_empty(order: Order, events: set[str]) -> str:
    if "trouble" in events:
        return "it could not be written; see the warnings above"
    if order.start:
        return f"no model was trained up to step {order.start}; check --start"
    if "model" in events:
        return (
            "a model ran, but none was trained. For inference, use `layerglass capture MODEL` or `layerglass.capture`"
        )
    return "no PyTorch model ran. The command must start a Python that has layerglass, without -I, -E or -S"
