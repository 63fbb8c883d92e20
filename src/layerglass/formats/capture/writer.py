"""Appends one step to a capture. A line is written after what it refers to, so any prefix of the files is valid."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from layerglass.base.arrays import Array, dtype_name, is_numeric, widened
from layerglass.base.errors import LayerglassError, described
from layerglass.base.files import strict, write_atomically
from layerglass.formats.calls import Approximation
from layerglass.formats.capture.lines import Called, End, Line, Stack, Tensor
from layerglass.formats.capture.training import TrainingStep, encoded, training_path

_LINES_HELD = 512
_KEPT_FREE = 10**9
_CHECKS = 64
"""How often the free space is read while as much is written as is kept free."""


class StepWriter:
    """Before the disk fills up it warns and writes no more: the user's run matters more than its recording."""

    def __init__(self, folder: Path, step: int, tensors: bool, warn: Callable[[str], None] = warnings.warn) -> None:
        self.tensors, self._warn = tensors, warn
        self.failed = False
        self.overflowed = False
        """A tensor holds NaN or Inf."""
        self.micro_step = 0
        self.before_flush: Callable[[], None] = lambda: None
        self._paths = folder / f"step{step}.jsonl", folder / f"step{step}.bin"
        self._training = training_path(folder, step)
        self._files: dict[Path, IO[bytes]] = {}
        self._held: list[Line] = []
        self._ids = itertools.count()
        self._stacks: dict[tuple[str, ...], int] = {}
        self._bytes = self._unchecked = 0
        self._encoder = msgspec.json.Encoder(enc_hook=lambda number: number.item())  # NumPy's scalars.
        self._write(self._paths[0], b"")

    def add(self, line: Line) -> None:
        self._held.append(line)
        if len(self._held) >= _LINES_HELD:
            self.flush()

    def call(self, kind: str, op: str, **fields: Any) -> int:
        line = Called(next(self._ids), kind, op, micro_step=self.micro_step, **fields)
        self.add(line)
        return line.id

    def tensor(self, dtype: str, shape: tuple[int, ...], **fields: Any) -> Tensor:
        line = Tensor(next(self._ids), dtype, shape, **fields)
        self._held.append(line)  # It is written with the call that refers to it.
        return line

    def array(self, array: Array, approximation: Approximation | None = None, **fields: Any) -> int:
        fields["approximation"] = approximation and strict(list(approximation))
        at = self.store(array) if self.tensors else None
        return self.tensor(dtype_name(array.dtype), array.shape, statistics=_statistics(array), at=at, **fields).id

    def levels(self, levels: Array | None, scale: Array, zero_point: Array) -> tuple[int, int, int] | None:
        """The field of that name."""
        if not self.tensors or levels is None:
            return None
        parts = (_one_for_each_block(np.array(part, np.float32, ndmin=levels.ndim)) for part in (scale, zero_point))
        return self.array(levels), *map(self.array, parts)  # type: ignore[return-value]

    def store(self, array: Array) -> int:
        """Returns where the elements start, which are written in C order."""
        start = self._bytes
        flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<") if array.dtype.kind != "V" else None)
        self._write(self._paths[1], flat.reshape(-1).view(np.uint8).data)
        self._bytes += array.nbytes
        return start

    def stack(self, frames: tuple[str, ...]) -> int:
        if frames not in self._stacks:
            self._stacks[frames] = len(self._stacks)
            self.add(Stack(self._stacks[frames], list(frames)))
        return self._stacks[frames]

    def training(self, step: TrainingStep) -> None:
        """It may be written again after `close`, once a further optimizer has taken its turn."""
        if not self.failed and self._has_room(self._training, len(content := encoded(step))):
            try:
                write_atomically(self._training, content)
            except LayerglassError as error:
                self.failed = True
                self._warn(f"{str(error).rpartition(';')[0]}; the capture ends here")

    def give_up(self, error: Exception) -> None:
        if not self.failed:
            self.failed = True
            self._warn(f"{self._paths[0]}: cannot record it ({described(error)}); the capture ends here")

    def flush(self) -> None:
        self.before_flush()
        lines, self._held = self._held, []
        for line in lines:
            if isinstance(line, Tensor) and line.statistics and not math.isfinite(sum(map(float, line.statistics))):
                self.overflowed |= not float(line.statistics[0]) < math.inf
                line.statistics = strict(line.statistics)
        self._write(self._paths[0], self._encoder.encode_lines(lines))

    def close(self, finished: bool = True) -> None:
        self._held += [End()] * finished
        self.flush()
        for file in self._files.values():
            with contextlib.suppress(OSError):
                file.close()

    def discard(self) -> None:
        for path in (*self._files, self._training):
            path.unlink(missing_ok=True)

    def _has_room(self, path: Path, count: int) -> bool:
        """The job needs some for its logs and checkpoints."""
        self._unchecked -= count
        if self._unchecked < 0:
            kept = _kept_free(path.parent)
            self._unchecked = kept // _CHECKS
            if kept and _free(path.parent) - count < kept:
                self.failed = True
                self._warn(f"{path}: the disk is nearly full, and the job may need the rest; the capture ends here")
        return not self.failed

    def _write(self, path: Path, content: bytes | memoryview) -> None:
        if self.failed or not self._has_room(path, len(content)):
            return
        try:
            file = self._files.get(path) or self._files.setdefault(path, path.open("xb"))
            file.write(content)
            file.flush()
        except OSError as error:
            self.failed = True
            self._warn(f"{path}: cannot write it ({error.strerror}); the capture ends here")


@functools.cache
def _kept_free(folder: Path) -> int:
    """On a disk that was nearly full to begin with, half of what was left."""
    return min(_KEPT_FREE, _free(folder) // 2)


def _free(folder: Path) -> int:
    """0 also if the file system does not tell."""
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return 0


def _one_for_each_block(part: Array) -> Array:
    for axis, length in enumerate(part.shape):
        along = np.moveaxis(part, axis, 0).reshape(length, -1)
        changes = np.flatnonzero((along[1:] != along[:-1]).any(1)) + 1
        part = part.take(range(0, length, math.gcd(length, *changes.tolist())), axis)
    return part


def _statistics(array: Array) -> list[float | str] | None:
    if not array.size or not is_numeric(array):
        return None
    with np.errstate(all="ignore"):
        flat = widened(array).reshape(-1).astype(np.float64)
        return [float(flat.max()), float(flat.min()), float(flat.mean()), math.sqrt(flat.dot(flat))]
