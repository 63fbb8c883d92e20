"""Reads a model file's bytes or text, and turns each failure into a clear error."""

from __future__ import annotations

import io
import mmap
import re
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.limits import LARGEST_DOCUMENT, read_within

_HEAD = 65536
_EMPTY = "the file is empty; copy or export it again"
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1f]")

before_read: ContextVar[Callable[[Path], object]] = ContextVar("before_read", default=lambda path: None)
"""Called with each file before it is read, and may raise. A model can name other files, which a server must check."""


def map_file(path: Path, remedy: str = "check the path") -> mmap.mmap:
    before_read.get()(path)
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise LayerglassError(f"{path}: {error.strerror}; {remedy}") from error
    except ValueError as error:
        raise LayerglassError(f"{path}: {_EMPTY}") from error


def head(model: Any) -> bytes:
    """The start of a file; empty for anything else."""
    if not isinstance(model, Path) or not model.is_file():
        return b""
    before_read.get()(model)
    try:
        with model.open("rb") as file:
            start = file.read(_HEAD)
    except OSError as error:
        raise LayerglassError(f"{model}: {error.strerror}; check the path") from error
    if not start:
        raise LayerglassError(f"{model}: {_EMPTY}")
    return start


def is_text(model: Any) -> bool:
    start = head(model)
    return bool(start) and not _CONTROL_BYTES.search(start)


def read_text(path: Path, limit: int = LARGEST_DOCUMENT, errors: str = "strict") -> str:
    before_read.get()(path)
    try:
        return io.TextIOWrapper(io.BytesIO(read_within(path, limit)), "utf-8-sig", errors).read()
    except OSError as error:
        raise LayerglassError(f"{path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise LayerglassError(f"{path}: not UTF-8 text (at byte {error.start}); save it as UTF-8") from error


def damaged(path: Path | str, expected: str, reason: str | BaseException) -> LayerglassError:
    """The error for a file that is not the `expected` thing, such as "a Caffe net"."""
    if isinstance(reason, RecursionError):
        reason = "it is nested too deeply"
    cause = reason if isinstance(reason, str) else one_line(reason)
    cause = "".join(filter(str.isprintable, cause))  # A parser may quote the file.
    return LayerglassError(f"{path}: truncated or not {expected} ({cause}); copy or export it again")
