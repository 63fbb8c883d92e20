"""Collectives as steps of a trace. None of them talks to another rank when it runs again."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.runtimes.trace import StepError

REDUCTIONS: dict[str, Any] = {
    "sum": np.add,
    "avg": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def checksum(tensor: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)


@dataclass(frozen=True, slots=True)
class Collective:
    """One result of a collective, in one rank's trace. The step reads what this rank sends.

    With no other rank's values at hand, it can only give its recorded result for its recorded inputs.
    """

    ranks: tuple[int, ...]
    number: int
    """It counts the collectives of these ranks."""
    parts: tuple[tuple[int, int], ...]
    """What the result is made of: each sender's place in `ranks`, and which of its tensors. Empty if not known."""
    reduction: str | None = None
    """Without one, the parts are concatenated."""
    splits: tuple[int, ...] | None = None
    """How many elements this rank sends to each, if each gets only a part."""
    sent: tuple[int, ...] = ()
    """The checksums of the inputs."""
    result: Array | None = None

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        if self.result is None or tuple(map(checksum, inputs)) != self.sent:
            raise StepError("a collective cannot run again on one rank")
        return [self.result]


@dataclass(frozen=True, slots=True)
class Combining:
    """The same step in the trace of all ranks, where it reads each part."""

    reduction: str | None
    ranges: tuple[tuple[int, int] | None, ...]
    """The elements that it takes from each part, or None for all."""
    shape: tuple[int, ...]

    def __call__(self, inputs: Sequence[Any], exact: bool = False) -> Sequence[Any]:
        parts = [x.reshape(-1)[slice(*span or (None,))] for x, span in zip(inputs, self.ranges, strict=True)]
        try:
            if self.reduction is None:
                return [np.concatenate(parts).reshape(self.shape)]
            widens = exact and "float" in parts[0].dtype.name
            total = functools.reduce(REDUCTIONS[self.reduction], map(widened, parts) if widens else parts)
            return [
                np.asarray(total / len(parts) if self.reduction == "avg" else total, total.dtype).reshape(self.shape)
            ]
        except ValueError as error:
            raise StepError("the ranks' tensors have other shapes than were recorded") from error
