"""How large an input may be, and how to tell that memory has run out. docs/reference/limits.md explains each limit."""

from __future__ import annotations

import errno
import math
import re
from collections.abc import Iterable
from pathlib import Path

from layerglass.base.errors import LayerglassError, one_line

LARGEST_DOCUMENT = 16 * 2**30
"""A file that is parsed whole: a model as text, a report, a profile, one step of a recording, inputs as JSON."""
LARGEST_TABLE = 64 * 2**20
"""A file of names or settings: a mapping, a table of operators, an index of shards, a capture's header."""
LARGEST_UNPACKED = 2**30
"""The graph in a `.pt2` archive."""
LARGEST_PICKLE = 2**20
"""The description of the one tensor in a dump's `.pt` file."""
MOST_EXPANDED_NODES = 50_000_000
"""Of a model with every call of a function replaced by its body."""
MOST_AXES = 64
"""NumPy's own limit."""
MOST_ELEMENTS = 2**63 - 1
"""Of a tensor that is only described."""

# PyTorch, ONNX Runtime, C++, protobuf, the dynamic loader and Python's threads each have their own words for it.
_NO_MEMORY = re.compile(
    r"(can't|cannot|could not|failed to|unable to) allocate|out of memory|not enough memory|bad.alloc"
    r"|arena alloc failed|failed to map segment|can't start new thread|pthread_create failed",
    re.IGNORECASE,
)


def check_size(name: object, size: int, limit: int) -> None:
    if size > limit:
        raise LayerglassError(
            f"{name}: {size:,} bytes are over the limit of {limit >> 20:,} MiB for such a file; check that it is the "
            "one you mean"
        )


def read_within(path: Path, limit: int = LARGEST_DOCUMENT) -> bytes:
    """A pipe or a device has no size to ask for, and may have no end."""
    if path.is_file():
        check_size(path, path.stat().st_size, limit)
        return path.read_bytes()
    with path.open("rb") as stream:
        content = stream.read(LARGEST_TABLE + 1)
    if len(content) > LARGEST_TABLE:
        raise LayerglassError(f"{path}: over the limit of {LARGEST_TABLE >> 20} MiB for a pipe; give a file")
    return content


def checked_shape(sizes: Iterable[int]) -> tuple[int, ...]:
    """Raises ValueError if no tensor can have this shape."""
    shape = tuple(sizes)
    if len(shape) > MOST_AXES or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MOST_ELEMENTS:
        raise ValueError("a tensor has an impossible shape")
    return shape


def check_memory(name: object, size: int) -> None:
    """For what a small file can ask for. Where the system grants any amount, using it would get the process killed."""
    if size < LARGEST_TABLE:
        return
    import psutil

    if size > (total := psutil.virtual_memory().total):
        raise LayerglassError(
            f"{name}: it needs {size >> 30:,} GiB of memory, and this machine has {total >> 30:,}; use a smaller one"
        )


def lack_of_memory(error: BaseException | None) -> str | None:
    """The words of the failed allocation behind `error`, if there is one."""
    while error is not None:
        is_foreign = not isinstance(error, LayerglassError | LookupError)  # Those may quote a user's names.
        if isinstance(error, OSError) and error.errno:
            if error.errno == errno.ENOMEM:
                return error.strerror
        elif isinstance(error, MemoryError) or (is_foreign and _NO_MEMORY.search(str(error))):
            return one_line(error, 160)
        error = error.__cause__
    return None
