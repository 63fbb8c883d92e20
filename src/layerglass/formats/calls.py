"""One step of one rank as a tree of calls, whichever tool recorded it."""

from __future__ import annotations

import enum
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from layerglass.graph.operators import Op

MODULE, OPERATOR, GRADIENTS = "module", "operator", "gradients"
DEEPEST = 200
"""Trees are walked by recursion, so readers refuse deeper ones."""
_FRAME = re.compile(r"File (.+), line (\d+), in ")
_FRAMEWORK = re.compile(r"-packages[/\\](torch|torch_npu|msprobe|mindspore)[/\\]")


class ValueGrid(NamedTuple):
    """The evenly spaced values of a quantized tensor that was recorded as real numbers."""

    step: float
    low: float
    high: float


class Approximation(NamedTuple):
    """How far a tensor is from what exact kernels would have given, since the last matrix product."""

    error: float
    """Relative to its size. Infinite if compiled code hides its kernels, so that it could not be measured."""
    in_statistics: float
    """The same, as far as its statistics show it."""


# Structs, because a recording holds these by the hundred thousand, and they are made several times faster.
class Slot(Struct, gc=False, eq=False):
    """A tensor that a call takes or gives. A statistic that was not recorded is None."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    max: float | None = None
    min: float | None = None
    mean: float | None = None
    norm: float | None = None
    checksum: str | None = None
    load: Callable[[], Any] | None = None
    """Reads the array, or gives None if its file is gone."""
    value: int | None = None
    """The same for every use of one tensor, where the recording knows the data flow."""
    detail: Any = None
    """The tensor's line in a capture."""
    grid: ValueGrid | None = None
    approximation: Approximation | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def broken(self) -> bool:
        """It holds NaN or Inf. -Inf alone is what masks are made of, so that does not count."""
        return self.max is not None and not self.max < math.inf

    @property
    def finite(self) -> bool:
        return not self.broken and (self.min is None or self.min > -math.inf)


def fingerprint(slot: Slot) -> str | None:
    """The same for every use of one tensor. The norm is rounded, since a view may be summed in another order."""
    return slot.checksum if slot.max is None else f"{slot.max} {slot.min} {slot.norm or 0:.3g}"


class Collective(enum.Enum):
    """How a call exchanges data with other ranks. Each value is a pattern for the names of such operators."""

    RECEIVE = "recv"
    SEND = "send"
    INTO_BUFFERS = "gather|scatter|all_?to_?all"
    """Its first argument is where the result goes, and holds no data yet."""
    OTHER = ""

    @classmethod
    def of(cls, op: str) -> Collective:
        return next(kind for kind in cls if re.search(kind.value, op))


class Call(Struct, eq=False):
    """One call of a module or an operator. A backward call turns gradients of outputs into gradients of inputs."""

    name: str
    kind: str
    op: str
    """The operator, or the module's class."""
    module: str | None
    """The module's dotted path; for an operator, that of the module around it."""
    backward: bool = False
    canonical: Op = Op.OTHER
    inputs: Sequence[Slot] = ()
    outputs: Sequence[Slot] = ()
    parameters: Sequence[Slot] = ()
    settings: dict[str, Any] | None = None
    """The arguments that are no tensors."""
    stack: Sequence[str] = ()
    """Frames as "file:line" or as msprobe writes them, innermost first."""
    children: list[Call] = []
    seconds: float | None = None
    collective: Collective | None = None
    graph_node: str | None = None
    """For a model that is a graph, the node's name there. Converters reorder nodes, but keep their names."""
    detail: Any = None
    """The call's line in a capture."""
    forward: Call | None = None
    """For a backward call, its forward call, if the recording names it."""
    precision: str | None = None
    """What it computes in, which its tensors need not show: a type of floats or of integers."""
    accumulator: str | None = None
    """The type that its products add up in."""
    random: int | None = None
    """If a module drew random numbers: a checksum of the generator's state before."""

    def __repr__(self) -> str:
        return f"Call({self.name!r})"

    @property
    def only_allocates(self) -> bool:
        """Its result is fresh memory, which holds whatever was there before."""
        return self.canonical is Op.EMPTY and self.kind == OPERATOR

    def walk(self) -> Iterator[Call]:
        """The calls below this one, in the order in which they end."""
        for child in self.children:
            if child.children:
                yield from child.walk()
            yield child


def micro_steps(root: Call) -> list[list[Call]]:
    """The root's children in groups. A micro step ends when a forward module follows a backward one."""
    groups: list[list[Call]] = [[]]
    after_backward = False
    for call in root.children:
        if call.kind == MODULE:
            groups += [[]] * (after_backward and not call.backward)
            after_backward = call.backward
        groups[-1].append(call)
    return groups


def source_of(call: Call) -> str | None:
    """The innermost frame that is not the framework's, as "file:line"."""
    for frame in call.stack:
        if place := _place_of(str(frame)):
            return place
    return None


@functools.lru_cache(maxsize=4096)
def _place_of(frame: str) -> str | None:
    found = _FRAME.match(frame)
    place = f"{found[1]}:{found[2]}" if found else frame
    return None if _FRAMEWORK.search(place) else place


@dataclass(slots=True)
class CallTree:
    root: Call
    """Stands for the step. It has no tensors of its own."""
    format: str
    finished: bool = True
    resolution: float = 0.0
    """The statistics were rounded to multiples of this."""
    links: dict[str, str] = field(default_factory=dict)
    """The names of calls that a user paired by hand, each with that of its golden partner."""
    tensors: Callable[[int], Slot] | None = None
    """In a capture, the tensor with a given `Slot.value`."""
    reordered: bool = False
    """The file had lost the order of the calls, so the one here is inferred."""


class Place(NamedTuple):
    step: int
    rank: int

    def __str__(self) -> str:
        return f"step {self.step}, rank {self.rank}"


class Sides(NamedTuple):
    suspect: CallTree
    golden: CallTree | None = None
    report: str | None = None
    """The JSON of the report from which layerglass wrote the file."""


Part = Callable[[], Sides]
"""Reads one step of one rank. It can be pickled, so that another process can do the reading."""


@dataclass(slots=True)
class Recording:
    label: str
    parts: dict[Place, Part]
    training: dict[Place, Callable[[], Any]] = field(default_factory=dict)
    """Where an update was recorded: reads its `TrainingStep`."""
