"""Reads a weight's bytes when they are asked for, from a file that was described earlier."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from layerglass.base.errors import LayerglassError
from layerglass.base.limits import check_memory
from layerglass.formats.contents import before_read, damaged

if TYPE_CHECKING:
    from layerglass.base.arrays import Array


class WeightFile:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._stamp = _stamp(path.stat())
        self.size = self._stamp[0]

    def read(self, offset: int, length: int) -> bytes:
        """Offsets hold only for the file as it was, and an export writes over the old one."""
        before_read.get()(self.path)
        try:
            with self.path.open("rb") as file:
                if _stamp(state := os.fstat(file.fileno())) != self._stamp:
                    raise LayerglassError(f"{self.path}: it has changed since it was opened; open it again")
                if not 0 <= offset <= offset + length <= state.st_size:
                    raise damaged(self.path, "a file of weights", "a tensor lies outside it")
                check_memory(self.path, length)
                file.seek(offset)
                return file.read(length)
        except OSError as error:
            raise LayerglassError(f"{self.path}: {error.strerror}; check the path") from error


def _stamp(state: os.stat_result) -> tuple[int, int]:
    return state.st_size, state.st_mtime_ns


def array_of(data: bytes, dtype: str, shape: Sequence[int], name: str) -> Array:
    import numpy as np  # A model can be described without it.

    from layerglass.base.arrays import numpy_dtype

    try:
        return np.frombuffer(data, numpy_dtype(dtype)).reshape(shape)
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise LayerglassError(f"{name}: its data cannot be read as {dtype} of that shape") from error
