"""One side of what the page shows: entries inside entries, with edges between them and overlays on them."""

from __future__ import annotations

import functools
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from layerglass.drawing.diagram import Box, Edge
from layerglass.graph import Value

if TYPE_CHECKING:
    from layerglass.base.arrays import Array

Kind = Literal["call", "input", "output", "constant", "group", "run", "part"]
"""A run holds equal blocks. A part holds a stretch of a group that is too long to take in at once."""

ROOT = 0
NO_ENTRY = -1
INFINITE = 1e308
"""Stands for NaN and Inf in an overlay, since JSON has neither."""
_MOST_MEMBERS, _PART = 250, 50

Item = TypeVar("Item")


class Tensor(NamedTuple):
    """One row of a node's panel."""

    name: str
    fields: Mapping[str, Any]
    errors: Mapping[str, Any] = {}
    load: Callable[[], Array | None] | None = None
    neighbours: Sequence[int] = ()
    """The entries that make it or read it."""
    elements: int = 0
    """For a model's weight, how many it has."""


class Tree(ABC):
    """Entries are numbered in the order of a walk from the root, so those inside one follow it without a gap."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.names, self.ops, self.modules = [""], [""], [""]
        self.kinds: list[Kind] = ["group"]
        self.parents = [NO_ENTRY]
        self.subjects: list[Any] = [None]
        """Whatever a subclass keeps for each entry."""
        self.ends: list[int] = []
        self.sources: list[int] = []
        self.targets: list[int] = []
        self.carried: list[Value | None] = []
        """For each edge, its tensor; None where it only says which call came next."""
        self.partners: dict[int, int] = {}
        self.compared: dict[int, int] = {}
        """Where the verdict chose another partner than `partners` has: that one, or ROOT for none."""
        self.micro_steps: dict[int, int] = {}
        """For the root's members."""
        self.overlays: dict[str, dict[int, float]] = {}

    @abstractmethod
    def box(self, entry: int, is_open: bool, arriving: list[Edge]) -> Box:
        """The label. Its part is placed in the scene by the caller."""

    @abstractmethod
    def tensors(self, entry: int) -> dict[str, list[Tensor]]:
        """By role: inputs, weights and outputs."""

    @abstractmethod
    def facts(self, entry: int) -> dict[str, Any]:
        """The rest of the panel: attributes, stack, figures, notes and peers."""

    @abstractmethod
    def first_opened(self) -> list[int]:
        """The groups that are open before the user has opened any."""

    def add(self, parent: int, kind: Kind, name: str, op: str = "", module: str = "", subject: Any = None) -> int:
        self.names.append(name)
        self.ops.append(op)
        self.modules.append(module)
        self.kinds.append(kind)
        self.parents.append(parent)
        self.subjects.append(subject)
        return len(self.names) - 1

    def add_all(self, parent: int, items: Sequence[Item], add: Callable[[int, Item], object]) -> None:
        """A long list goes into parts, so that opening any entry takes a bounded time."""
        if len(items) <= (_PART + _PART // 4 if self.kinds[parent] == "run" else _MOST_MEMBERS):
            for item in items:
                add(parent, item)
            return
        size = _PART ** max(1, math.ceil(math.log(len(items), _PART)) - 1)
        for start in range(0, len(items), size):
            stretch = items[start : start + size]
            name = f"{start + 1:,}–{start + len(stretch):,}"
            self.add_all(self.add(parent, "part", name, subject=len(stretch)), stretch, add)

    def close(self) -> None:
        """Works out where each group ends. Call it once all entries are added."""
        ends = self.ends = list(range(1, len(self.names) + 1))
        parents = self.parents
        for entry in range(len(ends) - 1, ROOT, -1):
            if ends[entry] > ends[parents[entry]]:
                ends[parents[entry]] = ends[entry]

    def members(self, parent: int) -> Iterator[int]:
        entry = parent + 1
        while entry < self.ends[parent]:
            yield entry
            entry = self.ends[entry]

    def has_members(self, entry: int) -> bool:
        return self.ends[entry] > entry + 1

    def add_edge(self, source: int, target: int, carried: Value | None) -> None:
        self.sources.append(source)
        self.targets.append(target)
        self.carried.append(carried)

    def crossing(self, entry: int) -> tuple[list[int], list[int]]:
        """The edges that enter an entry, and those that leave it."""
        end = self.ends[entry]
        entering = [n for n, target in enumerate(self.targets) if entry <= target < end]
        leaving = [n for n, source in enumerate(self.sources) if entry <= source < end]
        inner = set(entering).intersection(leaving)
        return [n for n in entering if n not in inner], [n for n in leaving if n not in inner]

    def levels_that_fit(self, most_boxes: int, opens: Callable[[int], bool]) -> list[int]:
        opened: list[int] = []
        level = list(self.members(ROOT))
        boxes = len(level)
        while groups := [entry for entry in level if self.has_members(entry) and opens(entry)]:
            level = [member for group in groups for member in self.members(group)]
            boxes += len(level) - len(groups)
            if boxes > most_boxes:
                break
            opened += groups
        return opened

    @functools.cached_property
    def fingerprint(self) -> int:
        """Trees that share it number their entries alike."""
        return zlib.crc32(
            "\n".join(self.names if all(self.names[1:]) else self.names + self.ops).encode(errors="replace")
        )

    def structure(self) -> dict[str, Any]:
        """All that the page needs to search and trace without asking again."""
        data = [number for number, carried in enumerate(self.carried) if carried]
        return {
            "label": self.label,
            "names": self.names,
            "ops": _words(self.ops),
            "modules": _words(self.modules),
            "kinds": _words(self.kinds),
            "parents": self.parents,
            "ends": self.ends,
            "sources": [self.sources[number] for number in data],
            "targets": [self.targets[number] for number in data],
            "microSteps": _column(self.micro_steps),
            "opened": self.first_opened(),
        }

    def marks(self) -> dict[str, Any]:
        """What a verdict or a match changes."""
        return {
            "partners": _column(self.partners),
            "compared": _column(self.compared),
            "overlays": {name: column(overlay) for name, overlay in self.overlays.items()},
        }


def _words(texts: Sequence[str]) -> dict[str, list[Any]]:
    """Each text once, since a large graph has few that differ."""
    places = {word: place for place, word in enumerate(dict.fromkeys(texts))}
    return {"words": list(places), "places": list(map(places.__getitem__, texts))}


def column(overlay: Mapping[int, float]) -> dict[str, list[Any]]:
    return {"entries": list(overlay), "values": [v if abs(v) < INFINITE else INFINITE for v in overlay.values()]}


def _column(numbers: Mapping[int, int]) -> dict[str, list[int]]:
    return {"entries": list(numbers), "values": list(numbers.values())}
