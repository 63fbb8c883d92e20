"""ONNX files, and folders that hold a model in several, run in ONNX Runtime."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from layerglass.formats.builtin import ONNX
from layerglass.runtimes.model import Model, Placement, Runtime
from layerglass.runtimes.onnx.builds import require_runtime


def _recognizes(thing: Any) -> bool:
    if not isinstance(thing, Path):
        return False
    if thing.is_dir():
        return any(any(home.glob("*.[oO][nN][nN][xX]")) for home in (thing, thing / "onnx"))
    return thing.suffix.lower() == ".onnx" or ONNX.recognizes(thing)


def _open(path: Path, placement: Placement) -> Model:
    require_runtime()
    if path.is_dir():
        from layerglass.runtimes.onnx.folders import open_folder

        return open_folder(path, placement.provider)
    from layerglass.runtimes.onnx.model import OnnxModel

    return OnnxModel(path, placement.provider)


RUNTIME = Runtime(
    "ONNX Runtime", _recognizes, _open, ("provider",), takes="An ONNX file, or a folder of exported parts"
)
