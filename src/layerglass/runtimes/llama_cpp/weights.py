"""Quantized weights as numbers, and how far each of ggml's types rounds them."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import sys
import tempfile
import weakref
from typing import IO, Any

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.errors import LayerglassError
from layerglass.base.hosting import Hosted
from layerglass.base.processes import ChildError
from layerglass.formats.gguf.file import StoredTensor, TensorType
from layerglass.runtimes.blocks import BlockRounding, BlockWeight
from layerglass.runtimes.llama_cpp.kernels import extent_of

_ERRORS = {
    **{"Q4_0": 0.039, "Q4_1": 0.036, "Q5_0": 0.019, "Q5_1": 0.018, "Q8_0": 0.0023, "IQ4_NL": 0.039, "IQ4_XS": 0.038},
    **{"Q2_K": 0.14, "Q3_K": 0.073, "Q4_K": 0.032, "Q5_K": 0.016, "Q6_K": 0.0077, "TQ1_0": 0.29, "TQ2_0": 0.29},
    **{"IQ1_S": 0.25, "IQ1_M": 0.3, "IQ2_XXS": 0.2, "IQ2_XS": 0.17, "IQ2_S": 0.14, "IQ3_XXS": 0.12, "IQ3_S": 0.083},
    **{"MXFP4": 0.076, "NVFP4": 0.062},
}
"""Measured on llama.cpp's own quantizers, as tests/runtimes/test_gguf_types.py does."""
_REACH = {"Q8_0": 127, "IQ4_NL": 127, "Q4_K": 945, "Q5_K": 1953, "Q6_K": 4096, "IQ4_XS": 4064, "NVFP4": 2**16}
"""A block's largest value over its scale. The other types stay below 32 with blocks of 32, and else below 512."""
_NOT_FITTED = ("Q8_0", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4")
_SHRINK = {"MXFP4": 0.2}
"""Its scale is a power of two, and may cut a quarter off the largest values."""
_SMALLEST_SCALE = 2.0**-25
"""What a scale in float16 can be off by, however small it is."""
_MOST_BUFFERS = 3
_LARGEST_KEPT = 256 << 20


def rounding_of(kind: TensorType) -> BlockRounding:
    """A newer type is taken to use its bits as well as Q4_0 does."""
    error = _ERRORS.get(kind.name, 0.9 * 2 ** (-8 * kind.block_bytes / kind.block))
    floor = _REACH.get(kind.name, 32 if kind.block == 32 else 512) * _SMALLEST_SCALE
    return BlockRounding(kind.block, error, floor, _SHRINK.get(kind.name, 0.0), kind.name not in _NOT_FITTED)


class Unpacker:
    """The child unpacks a weight into memory that both processes share, and that the next weight uses again."""

    def __init__(self, computer: Hosted) -> None:
        self._computer = computer
        self._buffers: list[_Buffer] = []

    def weight(self, stored: StoredTensor) -> BlockWeight:
        return BlockWeight(self.numbers(stored), rounding_of(stored.type))

    def numbers(self, stored: StoredTensor) -> Array:
        count = math.prod(stored.shape)
        buffer = next((one for one in self._buffers if one.is_free and one.size >= 4 * count), None)
        if buffer is None:
            self._buffers = [one for one in self._buffers if not one.is_free]
            buffer = _Buffer(4 * count)
            if buffer.size <= _LARGEST_KEPT:
                self._buffers.append(buffer)
        try:
            self._computer.call("dequantize", stored.code, stored.type, extent_of(stored), buffer.path)
        except ChildError as error:
            raise LayerglassError(f"{stored.path}: {stored.name} cannot be unpacked: {error}") from error
        numbers = buffer.lent(count).reshape(stored.shape)
        # Each buffer takes file descriptors, so those who keep many weights get copies.
        return numbers.copy() if sum(not one.is_free for one in self._buffers) >= _MOST_BUFFERS else numbers


class _Buffer:
    def __init__(self, size: int) -> None:
        self.size = size
        self._lent: Any = lambda: None
        with contextlib.ExitStack() as cleanup:
            file, self.path = shared_file(cleanup, in_memory=True)
            file.truncate(size)
            self._pages = mmap.mmap(file.fileno(), size)
            weakref.finalize(self, cleanup.pop_all().close)

    @property
    def is_free(self) -> bool:
        return self._lent() is None

    def lent(self, count: int) -> Array:
        """Every view of the array keeps it alive."""
        array = np.frombuffer(self._pages, np.float32, count)
        self._lent = weakref.ref(array)
        return array


def shared_file(cleanup: contextlib.ExitStack, in_memory: bool = False) -> tuple[IO[bytes], str]:
    """A temporary file, and the path by which the child opens it. On Linux nothing is left, however we end."""
    if sys.platform == "linux":
        file = os.fdopen(os.memfd_create("layerglass"), "r+b") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
        return cleanup.enter_context(file), f"/proc/{os.getpid()}/fd/{file.fileno()}"
    folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="layerglass-", ignore_cleanup_errors=True))
    path = os.path.join(folder, "tensors")  # noqa: PTH118
    return cleanup.enter_context(open(path, "w+b")), path  # noqa: PTH123
