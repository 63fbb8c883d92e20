"""GGUF files, run in the user's own build of llama.cpp."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from layerglass.formats.builtin import GGUF
from layerglass.runtimes.model import Model, Placement, Runtime


def _recognizes(thing: Any) -> bool:
    return (
        isinstance(thing, Path) and not thing.is_dir() and (thing.suffix.lower() == ".gguf" or GGUF.recognizes(thing))
    )


def _open(path: Path, placement: Placement) -> Model:
    from layerglass.runtimes.llama_cpp.model import open_gguf

    return open_gguf(path, placement)


RUNTIME = Runtime("llama.cpp", _recognizes, _open, ("provider", "device"), takes="A GGUF file")
