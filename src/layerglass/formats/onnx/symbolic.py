"""The shapes that ONNX's own inference leaves open, as after a Reshape to computed sizes. They take seconds."""

from __future__ import annotations

from pathlib import Path

from layerglass.base.errors import LayerglassError
from layerglass.base.processes import ChildError, call_once
from layerglass.formats.onnx import symbolic_worker
from layerglass.formats.onnx.model import open_file
from layerglass.graph import Shape


def symbolic_shapes(path: Path) -> dict[str, Shape]:
    """By the names of the values. Empty if the inference fails."""
    try:
        return call_once(symbolic_worker.infer, open_file(path).proto.SerializeToString())
    except (ChildError, LayerglassError):
        return {}
