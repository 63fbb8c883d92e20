"""`.tflite` files, run in LiteRT."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from layerglass.base.errors import require_installed
from layerglass.formats.builtin import TFLITE
from layerglass.runtimes.model import Model, Placement, Runtime


def _recognizes(thing: Any) -> bool:
    if not isinstance(thing, Path) or thing.is_dir():
        return False
    return thing.suffix.lower() in TFLITE.suffixes or TFLITE.recognizes(thing)


def _open(path: Path, placement: Placement) -> Model:
    path.stat()
    require_installed("ai_edge_litert", "litert", f"{path}: running it")
    from layerglass.runtimes.litert.model import LiteRtModel

    return LiteRtModel(path, placement.provider)


RUNTIME = Runtime(
    "LiteRT",
    _recognizes,
    _open,
    ("provider",),
    takes="A `.tflite` file: float, float16, dynamic or static int8",
    extra="litert",
)
