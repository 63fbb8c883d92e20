"""The types that a first reading leaves open: after a Reshape to computed sizes, or anywhere in a large model."""

from __future__ import annotations

import functools
from pathlib import Path

from layerglass.base.errors import LayerglassError
from layerglass.base.processes import ChildError, call_once
from layerglass.formats.onnx import propagation, symbolic_worker
from layerglass.formats.onnx.model import open_file
from layerglass.formats.onnx.schema import DTYPES
from layerglass.graph import Value


def inferred_types(path: Path) -> dict[str, Value]:
    """By the names of the values. Empty if the inference fails."""
    try:
        model = open_file(path).proto
        serialized = model.SerializeToString()
        infer = functools.partial(
            call_once, symbolic_worker.infer, serialized, propagation.is_affordable(model, serialized)
        )
        try:
            found = infer(True)
        except ChildError:  # Symbolic inference can crash, or take too long. ONNX's own is still worth having.
            found = infer(False)
    except (ChildError, LayerglassError):
        return {}
    return {name: Value(name, DTYPES.get(code), shape) for name, (code, shape) in found.items()}
