"""The text tree. It starts at the outputs, and its size is linear in that of the graph."""

from __future__ import annotations

from collections import Counter, deque
from itertools import islice

from layerglass.base.printing import printable
from layerglass.drawing.bodies import is_boundary
from layerglass.drawing.diagram import Diagram, Edge
from layerglass.drawing.style import is_control
from layerglass.graph import CONTROL

_DEEPEST = 20
"""Indenting a whole chain would take quadratic space, so a tree this deep goes on at the left margin."""


class TextPlotter:
    def plot(self, diagram: Diagram) -> str:
        inputs = [box for box in diagram.boxes.values() if box.part.kind == "input" and not is_boundary(box.part)]
        signature = ", ".join(": ".join([box.name, *box.details[:1]]) for box in inputs)
        lines = [f"{diagram.title}({signature})", *diagram.notes, *_Tree(diagram).lines()]
        return "".join(f"{printable(line)}\n" for line in lines)


class _Tree:
    def __init__(self, diagram: Diagram) -> None:
        self._boxes = diagram.boxes
        self._arriving: dict[int, list[Edge]] = {}
        for edge in diagram.edges:
            self._arriving.setdefault(edge.target, []).append(edge)
        self._readers = Counter(edge.source for edge in diagram.edges)
        self._marks: dict[int, str] = {}
        self._printed: set[int] = set()
        self._postponed: deque[int] = deque()

    def lines(self) -> list[str]:
        ends = [box.part for box in self._boxes.values() if box.part.kind != "frame" and not self._readers[box.part.id]]
        lines: list[str] = []
        for end in sorted(ends, key=lambda part: part.kind != "output"):
            self._postponed.append(end.id)
            while self._postponed:
                lines += self._tree(self._postponed.popleft())
        return lines

    def _tree(self, root: int) -> list[str]:
        lines = [self._label(root)]
        self._printed.add(root)
        pending = self._branches(root, "")
        while pending:
            edge, indent, is_last = pending.pop()
            start = f"{indent}{'└─' if is_last else '├─'} {self._edge_label(edge)}"
            if edge.source in self._marks:
                lines.append(start + self._reference(edge.source))
            elif len(indent) >= 3 * _DEEPEST and edge.source in self._arriving:
                self._postponed.append(edge.source)
                lines.append(start + self._reference(edge.source))
            else:
                self._printed.add(edge.source)
                lines.append(start + self._label(edge.source))
                pending += self._branches(edge.source, indent + ("   " if is_last else "│  "))
        return lines

    def _branches(self, target: int, indent: str) -> list[tuple[Edge, str, bool]]:
        return [(edge, indent, not position) for position, edge in enumerate(self._arriving.get(target, ())[::-1])]

    def _mark(self, number: int) -> str:
        return self._marks.setdefault(number, f"#{len(self._marks) + 1}")

    def _reference(self, number: int) -> str:
        return f"{self._mark(number)} ({'above' if number in self._printed else 'below'})"

    def _edge_label(self, edge: Edge) -> str:
        if edge.label:
            return f"{edge.label}: "
        if is_control(edge):
            return "after "
        results = (value for value in self._boxes[edge.source].part.outputs if value.dtype != CONTROL)
        return f"result {edge.port} of " if any(islice(results, 1, 2)) else ""

    def _label(self, number: int) -> str:
        box = self._boxes[number]
        mark = f"{self._mark(number)} =" if number in self._marks or self._readers[number] > 1 else ""
        part, count = box.part, box.part.count
        while part.parent is not None:
            part = self._boxes[part.parent].part
            count *= part.count
        head = " ".join(filter(None, [mark, *dict.fromkeys([box.title, box.name]), f"× {count:,}" * (count > 1)]))
        return f"{head}: {'; '.join(box.details)}" if box.details else head
