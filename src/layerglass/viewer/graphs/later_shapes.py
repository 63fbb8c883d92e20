"""The shapes of an ONNX model that take seconds to infer, and so come after the first picture."""

from __future__ import annotations

import threading
from pathlib import Path

from layerglass.formats.shape_rules import refined
from layerglass.graph import Graph, Value


class LaterShapes:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._found: dict[str, Value] | None = None

    @classmethod
    def of(cls, graph: Graph, path: Path | None) -> LaterShapes | None:
        lacks_some = graph.format == "onnx" and any(
            value.shape is None or None in value.shape for value in graph.values
        )
        return cls(path) if path and lacks_some else None

    def infer(self) -> None:
        from layerglass.formats.onnx.symbolic import inferred_types

        with self._lock:  # Another window may be waiting for the same.
            if self._found is None:
                self._found = inferred_types(self._path)

    def fill_in(self, graph: Graph) -> bool:
        """False if they are not known yet."""
        if self._found is None:
            return False
        for value in graph.values:
            if known := self._found.get(value.name):
                value.dtype, value.shape = value.dtype or known.dtype, refined(value.shape, known.shape)
        return True
