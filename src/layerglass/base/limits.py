"""How large an input may be, and how to tell that memory has run out.

Other limits stand beside the code that needs them:
- Nesting that is refused: 64 levels of functions, 100 of protobuf messages (each ONNX subgraph takes three), 100 of
  Relay expressions, 32 of Caffe's text, 200 of recorded calls, and Python's recursion limit for JSON and YAML.
- Nesting that is flattened: scopes found from names past 32 levels, and groups in a picture past 64.
- A safetensors header has at most 100 MB, and a TensorFlow node 100,000 outputs.
- The viewer takes 64 MiB in a request that is no upload, 64 KiB without the token, 256 KiB of headers and 100 kB of
  preferences. It shows 200,000 characters of a logged text.
- ONNX's shape inference gets 20 s plus 1 s for each MB of graph. Outside `analyze`, Linux also holds it to 2 GiB plus
  200 times the graph. If it fails, the shapes in the file are shown, with a note.

`ulimit -v` counts address space. With one thread, `summary` starts in 200 MB, `runs` in 600 MB, and a `diff` of PyTorch
models in 1 GB.
"""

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
