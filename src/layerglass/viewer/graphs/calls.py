"""Recorded calls as a tree. msprobe's files tell only the order of calls; a capture knows the data flow too."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from layerglass.base.printing import shortened
from layerglass.drawing.diagram import Box, Edge, Part
from layerglass.drawing.wording import amount
from layerglass.formats.calls import GRADIENTS, MODULE, OPERATOR, Call, CallTree, Slot, micro_steps
from layerglass.graph import Node, Value
from layerglass.locating.recorded.overflow import overflow_level
from layerglass.viewer.graphs.overlays import OVERFLOWS
from layerglass.viewer.graphs.tree import ROOT, Tensor, Tree

_MOST_BOXES = 40
_SHORTEST_RUN = 12
_DEEPEST = 32

Item = TypeVar("Item")


class SequenceTree(Tree):
    """What captures, dumps and `.vis` graphs share."""

    def call_of(self, entry: int) -> Call:
        return self.subjects[entry]

    def add_in_runs(
        self, parent: int, items: Sequence[Item], call_of: Callable[[Item], Call], add: Callable[[int, Item], object]
    ) -> None:
        """Many numbered modules of one class in a row, as a deep model's layers are, go into one run."""
        if len(items) < _SHORTEST_RUN:
            for item in items:
                add(parent, item)
            return

        def family(item: Item) -> object:
            call = call_of(item)
            stem, _, last = (call.module or "").rpartition(".")
            return (stem, call.op, call.backward) if call.kind == MODULE and last.isdigit() else None

        def add_stretch(parent: int, stretch: list[Item]) -> None:
            if len(stretch) == 1:
                add(parent, stretch[0])
                return
            first, last = call_of(stretch[0]), call_of(stretch[-1])
            name = f"{first.module}–{(last.module or '').rpartition('.')[2]}"
            self.add_all(self.add(parent, "run", name, first.op, subject=len(stretch)), stretch, add)

        stretches: list[list[Item]] = []
        for key, alike in itertools.groupby(items, family):
            together = list(alike)
            stretches += [together] if key and len(together) >= _SHORTEST_RUN else [[item] for item in together]
        self.add_all(parent, stretches, add_stretch)

    def connect_in_order(self, fed: set[int]) -> None:
        """Each entry follows the one before it, unless it is among those that data is known to reach."""
        parents, ends = self.parents, self.ends
        followed = [e for e in range(ROOT + 1, len(parents)) if ends[e] < ends[parents[e]] and ends[e] not in fed]
        self.sources += followed
        self.targets += [ends[entry] for entry in followed]
        self.carried += [None] * len(followed)

    def first_opened(self) -> list[int]:
        return self.levels_that_fit(
            _MOST_BOXES, lambda entry: self.kinds[entry] == "group" or bool(self.modules[entry])
        )

    def box(self, entry: int, is_open: bool, arriving: list[Edge]) -> Box:
        kind = self.kinds[entry]
        part = Part(entry, "frame" if is_open else "group" if self.has_members(entry) else "call", self.names[entry])
        if kind in ("run", "part"):
            part.count = self.subjects[entry] if kind == "run" else 1
            details = [amount(self.subjects[entry], "call")] * (kind == "part" and not is_open)
            return Box(part, shortened(self.names[entry], 48), self.ops[entry], details)
        call = self.call_of(entry)
        part.nodes = [Node(call.name, call.op, (), ())]
        title, name = _label(call)
        return Box(part, shortened(title, 40), shortened(name, 32), minor=call.kind != MODULE and not call.collective)


def _label(call: Call) -> tuple[str, str]:
    """msprobe's names are split in two, so that they still read as the whole."""
    title = call.op if call.kind != MODULE and call.kind != GRADIENTS else call.module or call.op
    if call.detail is None and f"{title}." in call.name:
        rest = call.name.partition(f"{title}.")[2]
        counter, _, direction = rest.partition(".")
        return (f"{title}.{counter}", direction) if counter.isdigit() else (title, rest)
    if call.kind == GRADIENTS:
        return title, "gradient"
    words = [call.op] * (title != call.op) + ["backward"] * call.backward
    return title, " ".join(words)


class RecordedTree(SequenceTree):
    def __init__(self, recorded: CallTree, label: str) -> None:
        super().__init__(label)
        self.entries: dict[Call, int] = {}
        self._made_by: dict[int, int] = {}
        self._add_root(recorded.root)
        self.close()
        self.connect_in_order(self._connect() if recorded.tensors else set())
        calls = self.entries.items()
        if seconds := {entry: call.seconds for call, entry in calls if call.seconds is not None}:
            self.overlays["time"] = seconds
        if levels := {entry: OVERFLOWS[level] for call, entry in calls if (level := overflow_level(call))}:
            self.overlays["overflow"] = dict(levels)

    def _add_root(self, root: Call) -> None:
        for number, calls in enumerate(micro_steps(root)):
            start = len(self.names)
            self.add_in_runs(ROOT, calls, lambda call: call, self._add_call)
            self.micro_steps |= {e: number for e in range(start, len(self.names)) if self.parents[e] == ROOT}

    def _add_call(self, parent: int, call: Call) -> None:
        kind = "group" if call.children else "call"
        entry = self.entries[call] = self.add(parent, kind, call.name, call.op, call.module or "", call)  # type: ignore[arg-type]
        if call.children and all(child.kind == OPERATOR for child in call.children):
            self._add_by_module(entry, call.children, call.module or "")
        elif call.children:
            self.add_in_runs(entry, call.children, lambda inner: inner, self._add_call)

    def _add_by_module(self, parent: int, calls: list[Call], around: str) -> None:
        """In a capture of an ONNX model no module is a call, but each operator knows the module that it came from."""
        stem = f"{around}." if around else ""

        def inner_module(call: Call) -> str:
            path = call.module or ""
            if not path.startswith(stem) or path == around or path.count(".") > _DEEPEST:
                return ""
            return stem + path.removeprefix(stem).partition(".")[0]

        def add(parent: int, visit: tuple[str, list[Call]]) -> None:
            module, inside = visit
            if len(inside) == 1:
                self._add_call(parent, inside[0])
            else:
                self._add_by_module(self.add(parent, "part", module, "", module, len(inside)), inside, module)

        visits: list[tuple[str, list[Call]]] = []
        for module, together in itertools.groupby(calls, inner_module):
            inside = list(together)
            visits += [(module, inside)] if module else [("", [call]) for call in inside]
        self.add_all(parent, visits, add)

    def _connect(self) -> set[int]:
        """Returns the entries that data reaches from an earlier member of their own group."""
        fed = set()
        values: dict[int, tuple[Value, bool]] = {}
        for call, entry in self.entries.items():
            for slot in () if call.children else call.inputs:
                # What the backward pass reads of the forward pass would tie the two into a knot.
                if slot.value in values and slot.value is not None and values[slot.value][1] == call.backward:
                    source, reached = self._made_by[slot.value], entry
                    self.add_edge(source, entry, values[slot.value][0])
                    while self.parents[reached] > source:
                        reached = self.parents[reached]
                    fed.add(reached)
            for slot in () if call.children else call.outputs:
                if slot.value is not None:
                    self._made_by[slot.value] = entry
                    values[slot.value] = Value(slot.key, slot.dtype, slot.shape), call.backward
        return fed

    def tensors(self, entry: int) -> dict[str, list[Tensor]]:
        if self.kinds[entry] in ("run", "part"):
            return {}
        call = self.call_of(entry)
        roles = {"inputs": call.inputs, "weights": call.parameters, "outputs": call.outputs}
        return {role: [self._row(slot, entry) for slot in slots] for role, slots in roles.items()}

    def _row(self, slot: Slot, entry: int) -> Tensor:
        statistics = {"Max": slot.max, "Min": slot.min, "Mean": slot.mean, "Norm": slot.norm}
        fields = {"dtype": slot.dtype, "shape": "×".join(map(str, slot.shape)) or "scalar", "md5": slot.checksum}
        fields |= {name: f"{number:.7g}" for name, number in statistics.items() if number is not None}
        maker = entry if slot.value is None else self._made_by.get(slot.value, entry)
        return Tensor(slot.key, {k: v for k, v in fields.items() if v}, {}, slot.load, [maker] * (maker < entry))

    def facts(self, entry: int) -> dict[str, Any]:
        if self.kinds[entry] in ("run", "part"):
            return {}
        call = self.call_of(entry)
        settings = {str(key): str(setting) for key, setting in (call.settings or {}).items()}
        return {"attributes": settings, "stack": [str(frame) for frame in call.stack]}
