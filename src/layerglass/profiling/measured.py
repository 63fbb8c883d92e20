"""What a profiler saw, in the same form for every framework."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from layerglass.graph import Graph

DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER = PHASES = "data", "forward", "backward", "optimizer", "other"
PYTHON = "(Python)"
"""The name under which the time between operators is listed."""


class Place(NamedTuple):
    phase: str
    module: str | None
    """The innermost one. None outside the model."""
    operator: str
    node: int | None = None


@dataclass(slots=True)
class Cost:
    calls: float = 0
    seconds: float = 0.0
    bytes: float = 0
    freed: float = 0


@dataclass(slots=True)
class Step:
    seconds: float
    costs: defaultdict[Place, Cost] = field(default_factory=lambda: defaultdict(Cost))
    """They do not overlap. What they leave of `seconds` is "other"."""
    peak_bytes: int | None = None


class Sample(Struct, array_like=True):
    """A tensor's shape and statistics, which identify a layer that has another name in a second profile."""

    shape: tuple[int, ...]
    statistics: tuple[float, float, float, float] | None = None
    """Largest, least, mean and norm."""


@dataclass(slots=True)
class Layer:
    type: str
    calls: float = 0
    weight_bytes: int = 0
    """Of its own weights, without those of the modules in it."""
    takes: Sample | None = None
    gives: Sample | None = None


@dataclass(slots=True)
class Measured:
    model: str
    framework: str
    device: str
    steps: list[Step]
    layers: dict[str, Layer]
    """By dotted path, in the order in which they start."""
    graph: Graph
    trace: bytes
    notes: list[str]
    repeated: bool = True
    """Every step did the same work."""
    plain_seconds: float | None = None
    """Of a step without the profiler."""
