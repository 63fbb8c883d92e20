"""`Profile`, and the file that it is saved in."""

from __future__ import annotations

import dataclasses
import gzip
import json
import math
import os
from pathlib import Path
from typing import Any

import msgspec

from layerglass.base.display import DisplayedWithGraph
from layerglass.base.errors import LayerglassError, one_line, refuse_newer
from layerglass.base.files import to_json, write_atomically
from layerglass.base.limits import read_within
from layerglass.graph import Graph
from layerglass.graph.stored import from_stored, to_stored
from layerglass.profiling.measured import Sample

FORMAT, VERSION = "layerglass-profile", 1
_NOT_PRINTED = ("graph", "samples", "trace")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModuleRow:
    module: str
    type: str
    calls: float
    seconds: float
    """With the modules in it, as are all figures but `self_seconds`."""
    self_seconds: float
    forward_seconds: float
    backward_seconds: float
    bytes: int
    """Allocated, however soon it was freed."""
    kept_bytes: int | None
    """Still held when its forward pass ends."""
    weight_bytes: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class OperatorRow:
    operator: str
    calls: float
    seconds: float
    backward_seconds: float
    bytes: int


@dataclasses.dataclass(frozen=True)
class Advice:
    kind: str
    message: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Profile(DisplayedWithGraph):
    """Times and sizes are those of one step."""

    model: str
    framework: str
    device: str
    steps: int
    seconds: float
    step_seconds: list[float]
    peak_bytes: int | None
    """The most that the step's tensors held at once, beyond what was held before."""
    phases: dict[str, float]
    modules: list[ModuleRow] = dataclasses.field(repr=False)
    """In running order, each before those in it."""
    operators: list[OperatorRow] = dataclasses.field(repr=False)
    advice: list[Advice]
    notes: list[str]
    graph: Any = dataclasses.field(default_factory=Graph, repr=False, compare=False)
    """A `Graph` with the overlays "time" and "memory"."""
    samples: dict[str, tuple[Sample | None, Sample | None]] = dataclasses.field(default_factory=dict, repr=False)
    trace: bytes | None = dataclasses.field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        fields = {name: value for name, value in vars(self).items() if name not in _NOT_PRINTED}
        return {"format": FORMAT, "version": VERSION, **msgspec.to_builtins(fields)}

    def __str__(self) -> str:
        from layerglass.profiling.text import profile_text

        return profile_text(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """With its graph, and without the trace."""
        stored = {**self.to_dict(), "samples": msgspec.to_builtins(self.samples), "graph": to_stored(self.graph)}
        write_atomically(Path(path), to_json(stored).encode())

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """For Perfetto: JSON, or compressed if the name ends in .gz."""
        if self.trace is None:
            raise LayerglassError("a saved profile holds no trace; profile the model again")
        compressed = os.fspath(path).lower().endswith(".gz")
        write_atomically(Path(path), gzip.compress(self.trace, 3) if compressed else self.trace)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Profile:
        try:
            return parse_profile(read_within(Path(path)), path)
        except OSError as error:
            raise LayerglassError(f"{path}: {error.strerror}; check the path") from error


def parse_profile(content: bytes, source: object) -> Profile:
    try:
        stored = json.loads(content, parse_float=_finite, parse_int=_bounded, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise LayerglassError(f"{source}: the profile is damaged ({one_line(error)}); make it again") from error
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise LayerglassError(f"{source}: not a profile; save one with layerglass profile -o")
    try:
        refuse_newer(f"{source}: the profile", stored["version"], VERSION)
        graph = from_stored(stored.get("graph", {}))
        graph.overlays = msgspec.convert(graph.overlays, dict[str, dict[int, float]])
        if any(not 0 <= node < len(graph.nodes) for overlay in graph.overlays.values() for node in overlay):
            raise ValueError("its graph is damaged")
        return msgspec.convert({**stored, "graph": graph, "trace": None}, Profile)
    except (msgspec.ValidationError, KeyError, ValueError, TypeError, AttributeError) as error:
        raise LayerglassError(f"{source}: the profile is damaged ({one_line(error)}); make it again") from error


def _bounded(number: str) -> int:
    if abs(value := int(number)) >= 2**64:
        raise ValueError("it holds a number of over 64 bits")
    return value


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"it holds {number}")
    return value
