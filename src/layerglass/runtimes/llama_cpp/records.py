"""What the child process tells of ggml's tensors, and is told to compute."""

from __future__ import annotations

import enum
from typing import NamedTuple

Axes = tuple[int, ...]
"""Four numbers in NumPy's order, which is the reverse of ggml's."""

VIEWS = ("RESHAPE", "VIEW", "PERMUTE", "TRANSPOSE")
WRITES = ("SET_ROWS", "CPY")
OUTPUT = "result_output"
"""llama.cpp's name for the logits."""


class Memory(enum.Enum):
    """Where a tensor lies. The numbers are ggml's, for the usage of a buffer."""

    CACHE = 0
    WEIGHTS = 1
    COMPUTE = 2


class Extent(NamedTuple):
    """Some bytes of a file."""

    path: str
    offset: int
    size: int


class Operand(NamedTuple):
    code: int
    """Of its type."""
    shape: Axes
    strides: Axes
    """In bytes."""


class Device(NamedTuple):
    name: str
    kind: str
    """One of "cpu", "gpu", and "library" for one such as BLAS."""


class Operator(NamedTuple):
    code: int
    name: str
    """Of a unary operator or a gated unit, the function."""
    parameters: bytes
    flags: int
    device: Device | None


class Record(NamedTuple):
    """One tensor of a graph. Its sources come before it."""

    address: int
    name: str
    operand: Operand
    memory: Memory
    operator: Operator | None
    sources: tuple[int, ...]
    """Their addresses, with 0 for one that is left out."""
    root: int
    """The address of the tensor whose memory it shares, which may be its own."""
    offset: int
    """In bytes, from the start of the root."""


class Watched(NamedTuple):
    """One call of the model."""

    records: list[Record]
    contents: dict[int, Extent]
    """By address: the results, the inputs, and what was read from the cache."""


class Setup(NamedTuple):
    """How to run a model. None leaves the build's default."""

    library: str
    model: str
    only_cpu: bool = False
    flash_attention: bool | None = None
    threads: int = 1
    overrides: tuple[tuple[str, int | float | bool | str], ...] = ()
    """Metadata keys with other values than the file's."""
