"""Atomic writes, file locks and strict JSON."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError

if sys.platform != "win32":
    import fcntl

LOCK_NAME = ".layerglass.lock"
_PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")
_ABANDONED_AFTER_S = 600


@contextlib.contextmanager
def locked(path: Path, timeout: float = 60) -> Iterator[None]:
    """Hold this while reading, changing and writing `path`. It is not reentrant.

    The lock is a file in the same folder, so that other users and other machines take the same one.
    """
    import filelock

    lock = filelock.FileLock(path.parent / LOCK_NAME, timeout, mode=0o666)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise LayerglassError(f"{path}: another program is still saving in its folder; try again") from error
    except (OSError, NotImplementedError) as error:
        cause = getattr(error, "strerror", None) or "its file system has no locks"
        raise LayerglassError(f"{path}: cannot lock it with {LOCK_NAME} ({cause}); nothing was saved") from error
    try:
        yield
    finally:
        lock.release()


def write_atomically(path: Path, content: bytes, mode: int | None = None) -> None:
    """Replace `path` in one step, so that a failed write leaves what was there."""
    remove_partial_files(path.parent)
    try:
        while not _replace(path, content, mode):
            pass
    except OSError as error:
        raise LayerglassError(f"{path}: cannot write it ({error.strerror}); choose another path") from error


def _replace(path: Path, content: bytes, mode: int | None) -> bool:
    """False if another save removed the partial file, in the instant before it was locked or after it was closed."""
    partial = path.parent / f".{os.urandom(8).hex()}.partial"  # Short, and another one in each thread.
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode or 0o666)) as file:
            if sys.platform != "win32":  # Windows does not remove a file that is open.
                with contextlib.suppress(OSError):  # Some mounts have no locks.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if mode is not None:
                    os.fchmod(file.fileno(), mode)  # Whatever the umask took away.
            file.write(content)
        try:
            partial.replace(path)
        except FileNotFoundError:
            if partial.exists():
                raise
            return False
        return True
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Remove what writers left that were killed. A live writer holds a lock on its file."""
    with contextlib.suppress(OSError):
        for name in filter(_PARTIAL.fullmatch, os.listdir(folder)):  # noqa: PTH208 (paths are slow to make)
            with contextlib.suppress(OSError):
                if _is_abandoned(folder / name):
                    (folder / name).unlink()


def _is_abandoned(partial: Path) -> bool:
    if sys.platform != "win32":
        try:
            with os.fdopen(os.open(partial, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # It is another user's, or the mount has no locks.
            return time.time() - partial.lstat().st_mtime > _ABANDONED_AFTER_S
    return True


def strict(data: Any) -> Any:
    """`data` as plain JSON values, with non-finite numbers as "nan", "inf" and "-inf"."""
    if isinstance(data, float):
        return data if math.isfinite(data) else str(data)
    if isinstance(data, dict):
        return {key: strict(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [strict(value) for value in data]
    return data


def to_json(data: Any) -> str:
    return json.dumps(strict(data), allow_nan=False)
