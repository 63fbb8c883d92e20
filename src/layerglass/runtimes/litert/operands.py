"""How an operator's input gets to the child process."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array


class Operand(NamedTuple):
    array: Array | None = None
    """None for what the file itself has there: a weight, a state or nothing."""
    is_constant: bool = True
    """XNNPACK takes only constant weights, so they must not become inputs."""

    def key(self) -> Any:
        """Equal for two operands that one interpreter can take."""
        if self.array is None:
            return None
        data = np.ascontiguousarray(self.array).reshape(-1).view(np.uint8).data if self.is_constant else None
        return self.array.dtype.str, self.array.shape, data and (zlib.crc32(data), zlib.adler32(data))
