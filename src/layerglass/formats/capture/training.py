"""What a step does to the parameters: `step<N>.training.msgpack`, which docs/reference/capture.md describes.

Summing, clipping and most optimizers treat each element alike, so a sample of the elements shows what they do. It is
taken at the same positions of the whole parameter in every run, however that is sharded.
"""

from __future__ import annotations

import functools
import math
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from layerglass.base.arrays import Array
from layerglass.base.distance import sample_positions
from layerglass.base.errors import LayerglassError
from layerglass.base.limits import checked_shape, read_within
from layerglass.formats.contents import damaged

SAMPLED = 2048
_SUMS = 16
BY_NORM, BY_VALUE = "norm", "value"


class Sample(Struct, omit_defaults=True, gc=False):
    numbers: bytes
    """Little-endian floats, with zeros where another rank holds the element."""
    dtype: str
    """The tensor's own."""
    wide: bool = False
    """The numbers have 64 bits, and not 32."""
    part: str = ""
    """Names this rank's share. The samples of different parts add up to that of the whole."""

    def values(self) -> Array:
        return np.frombuffer(self.numbers, "<f8" if self.wide else "<f4").astype(np.float64)


class Parameter(Struct, omit_defaults=True):
    shape: tuple[int, ...]
    learns: bool
    start: Sample | None = None
    leftover: Sample | None = None
    """Its gradient before the step's first backward pass."""
    passes: dict[int, Sample] = {}
    """This rank's own gradient in each backward pass."""
    clip_factor: float = 1.0
    clipped: Sample | None = None
    """Its gradient after it was last clipped."""
    gradient: Sample | None = None
    """As the optimizer gets it."""
    gradient_norm: float | None = None
    """Of all of this rank's part, unless clipping has measured the norm."""
    group: int | None = None
    """None if no optimizer that took a step holds it."""
    state: dict[str, Sample] = {}
    counters: dict[str, float] = {}
    """The optimizer's state before the update: tensors of the parameter's shape, and single numbers."""
    before: Sample | None = None
    after: Sample | None = None

    def samples(self) -> list[Sample]:
        single = self.start, self.leftover, self.clipped, self.gradient, self.before, self.after
        return [sample for sample in (*single, *self.passes.values(), *self.state.values()) if sample]


class Group(Struct):
    optimizer: str
    settings: dict[str, float | bool | list[float]]


class Clip(Struct):
    by: str
    limit: float
    after_passes: int
    norm: float | None = None
    """The norm that it measured."""


class TrainingStep(Struct, omit_defaults=True):
    world_size: int
    summed: bool
    """For statistics only: each sample holds signed sums of its elements, and none of the elements."""
    parameters: dict[str, Parameter]
    groups: list[Group]
    losses: list[float | None]
    """What each backward pass started from."""
    clips: list[Clip] = []
    skipped: bool = False
    """A loss scaler found NaN or Inf, and left the update out."""


def training_path(folder: Path, step: int) -> Path:
    return folder / f"step{step}.training.msgpack"


def positions_in(shape: tuple[int, ...]) -> Array:
    return sample_positions(math.prod(shape), SAMPLED)


def signed_sums(values: Array) -> Array:
    """They are linear in the elements, so sums and factors of tensors still show in them."""
    return _signs(values.size) @ values


@functools.lru_cache(maxsize=64)
def _signs(count: int) -> Array:
    sums, at = _count_of_sums(count), np.arange(count)
    signs = np.zeros((sums, count))
    signs[at % sums, at] = np.where((at * at * 2654435761 + at * 40503) >> 15 & 1, -1.0, 1.0)
    return signs


def _count_of_sums(count: int) -> int:
    return min(_SUMS, max(1, count // 4))


def encoded(step: TrainingStep) -> bytes:
    return msgspec.msgpack.encode(step)


def read_training(path: Path) -> TrainingStep:
    if path.resolve().parent != path.parent.resolve():
        raise LayerglassError(f"{path}: a link that leads out of the capture; put the file itself there")
    try:
        step = msgspec.msgpack.decode(read_within(path), type=TrainingStep)
        for name, parameter in step.parameters.items():
            _check(name, parameter, step)
    except OSError as error:
        raise LayerglassError(f"{path}: {error.strerror}; check the path") from error
    except (ValueError, msgspec.DecodeError) as error:
        raise damaged(path, "a capture's step", error) from error
    return step


def _check(name: str, parameter: Parameter, step: TrainingStep) -> None:
    count = min(math.prod(checked_shape(parameter.shape)), SAMPLED)
    count = _count_of_sums(count) if step.summed else count
    if any(len(sample.numbers) != count * (8 if sample.wide else 4) for sample in parameter.samples()):
        raise ValueError(f"a sample of {name} has the wrong size")
    if parameter.group is not None and not 0 <= parameter.group < len(step.groups):
        raise ValueError(f"{name} is in a group that is not there")
