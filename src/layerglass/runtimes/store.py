"""Keeps recorded tensors: in memory up to a budget, and on disk beyond it."""

from __future__ import annotations

import shutil
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any

import numpy as np

from layerglass.base.arrays import Array, is_numeric
from layerglass.base.errors import LayerglassError
from layerglass.base.pages import release_freed

MEMORY_BUDGET = 256 << 20
LARGE_MODEL = 200_000_000
"""From this many weights on, memory is spared at some cost in time: no converted weight is kept."""
VERY_LARGE_MODEL = 1_000_000_000
"""From this many on, each run takes seconds, so checks that need many more runs are left to their options."""
_TOO_SMALL_TO_SPILL = 4096
_weights: ContextVar[int] = ContextVar("weights", default=0)
_passed: ContextVar[int] = ContextVar("passed", default=0)
_BUDGETS_PER_TIDYING = 4


def plan_for(weights: int) -> None:
    """Sets the budgets for a model with this many weights."""
    _weights.set(weights)


def memory_budget() -> int:
    """In bytes, for each store and each cache. Together they stay a small share of a large model."""
    weights = _weights.get()
    return MEMORY_BUDGET if weights < LARGE_MODEL else min(MEMORY_BUDGET, weights // 16)


def note_passing(size: int) -> None:
    """Counts the bytes of a large model that were read or stored, and tidies the heap now and then."""
    if _weights.get() >= LARGE_MODEL:
        _passed.set(passed if (passed := _passed.get() + size) < _BUDGETS_PER_TIDYING * memory_budget() else 0)
        if not _passed.get():
            release_freed()


def require_room(size: int) -> None:
    """Refuses at once if a store could not keep this many bytes."""
    if size > memory_budget() and (short := size - memory_budget()) > (free := shutil.disk_usage(gettempdir()).free):
        raise _no_room(f"they need at least {short / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free")


def _no_room(reason: str | None) -> LayerglassError:
    return LayerglassError(
        f"{gettempdir()}: cannot keep the recorded tensors there ({reason}); "
        "set TMPDIR to a folder with more room, or use smaller inputs"
    )


class RecentTensors:
    """A cache that drops what was used longest ago, once it holds more than its share of the budget."""

    def __init__(self, share: float = 1.0) -> None:
        self._tensors: OrderedDict[int, Any] = OrderedDict()
        self._share, self._size = share, 0

    def get(self, key: int) -> Any:
        tensor = self._tensors.get(key)
        if tensor is not None:
            self._tensors.move_to_end(key)
        return tensor

    def put(self, key: int, tensor: Any) -> None:
        self.drop(key)
        self._tensors[key] = tensor
        self._size += getattr(tensor, "nbytes", 0)
        budget = self._share * memory_budget()
        while self._size > budget and len(self._tensors) > 1:
            self.drop(next(iter(self._tensors)))

    def drop(self, key: int) -> None:
        self._size -= getattr(self._tensors.pop(key, None), "nbytes", 0)


class TensorStore:
    """The spill file has no name, so the system removes it however the process ends."""

    def __init__(self) -> None:
        self._held: dict[int, Any] = {}
        self._room = memory_budget()
        self._spilled: dict[int, tuple[int, np.dtype[Any], tuple[int, ...]]] = {}
        self._reshaped: dict[int, tuple[int, tuple[int, ...]]] = {}
        self._recent = RecentTensors(1 / 2)
        self._file: IO[bytes] | None = None
        self.bytes_on_disk = 0

    def __contains__(self, key: int) -> bool:
        return key in self._held or key in self._spilled or key in self._reshaped

    def put(self, key: int, tensor: Any) -> None:
        if not is_numeric(tensor) or tensor.nbytes <= max(self._room, _TOO_SMALL_TO_SPILL):
            self._held[key] = tensor
            self._room -= getattr(tensor, "nbytes", 0)
            return
        try:
            file = self._file or self._open()
            file.seek(self.bytes_on_disk)
            file.write(_bytes_of(np.ascontiguousarray(tensor)))
            file.flush()
        except OSError as error:
            raise _no_room(error.strerror) from error
        self._spilled[key] = (self.bytes_on_disk, tensor.dtype, tensor.shape)
        self.bytes_on_disk += tensor.nbytes
        note_passing(tensor.nbytes)

    def put_reshaped(self, key: int, source: int, shape: tuple[int, ...]) -> None:
        """It holds the elements of `source`, and so takes no room."""
        self._reshaped[key] = source, shape

    def get(self, key: int) -> Any:
        if key in self._held:
            return self._held[key]
        if key in self._reshaped:
            source, shape = self._reshaped[key]
            return self.get(source).reshape(shape)
        tensor = self._recent.get(key)
        if tensor is None:
            # Read rather than mapped: mapped pages would pile up in the process's memory.
            offset, dtype, shape = self._spilled[key]
            tensor = np.empty(shape, dtype)
            assert self._file is not None
            self._file.seek(offset)
            self._file.readinto(_bytes_of(tensor))  # type: ignore[attr-defined]
            self._recent.put(key, tensor)
        return tensor

    def _open(self) -> IO[bytes]:
        self._file = TemporaryFile(prefix="layerglass-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        return self._file


def _bytes_of(contiguous: Array) -> memoryview:
    return contiguous.reshape(-1).view(np.uint8).data


@dataclass(frozen=True, slots=True)
class Converted:
    """Loads a weight that is stored in another type. A few elements are read far sooner from `source`."""

    source: Array
    load: Callable[[], Array]

    def __call__(self) -> Array:
        return self.load()
