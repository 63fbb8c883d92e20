"""ONNX files, run in ONNX Runtime."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from layerglass.formats.builtin import ONNX
from layerglass.runtimes.model import Model, Placement, Runtime


def _recognizes(thing: Any) -> bool:
    return (
        isinstance(thing, Path) and not thing.is_dir() and (thing.suffix.lower() == ".onnx" or ONNX.recognizes(thing))
    )


def _open(path: Path, placement: Placement) -> Model:
    from layerglass.runtimes.onnx.model import OnnxModel

    return OnnxModel(path, placement.provider)


RUNTIME = Runtime("ONNX Runtime", _recognizes, _open, ("provider",))
