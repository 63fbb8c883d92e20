"""Finds the reader for a file, a name or a live model, and reads its Graph."""

from __future__ import annotations

import codecs
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.plugins import installed
from layerglass.formats.contents import head
from layerglass.formats.reader import Reader
from layerglass.graph import Graph

_PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".bin")


def open_graph(model: Any) -> Graph:
    """The graph of a file or folder, of `file.py:name` or `hf:NAME`, or of a live model. No weight is read."""
    return _open(model, lambda reader: reader.read)


def open_incomplete_graph(model: Any) -> Graph:
    """Also that of a model which cannot run, since a picture is how to find what it lacks."""
    return _open(model, lambda reader: reader.read_incomplete or reader.read)


def _open(model: Any, read_of: Callable[[Reader], Callable[[Any], Graph]]) -> Graph:
    if isinstance(model, Graph):
        return model
    if isinstance(model, str | os.PathLike):
        name = os.fsdecode(model)
        model = Path(name) if os.path.exists(name) else name  # noqa: PTH110 (Path.exists raises for long names)
    try:
        reader = reader_for(model)
        with no_garbage_collection():
            graph = read_of(reader)(model)
    except OSError as error:
        raise LayerglassError(f"{model}: {error.strerror or one_line(error)}; check the path") from error
    graph.format = graph.format or reader.name
    return graph


def reader_for(model: Any) -> Reader:
    suffix = model.suffix.lower() if isinstance(model, Path) else ""
    readers = sorted(_installed_readers(), key=lambda reader: suffix not in reader.suffixes)
    for reader in readers:
        if reader.recognizes(model):
            return reader
    if isinstance(model, str):
        raise LayerglassError(f"{model}: no such file or folder; give a path, FILE.py:NAME or hf:NAME")
    formats = ", ".join(sorted(reader.name for reader in readers))
    if not isinstance(model, Path):
        raise LayerglassError(f"this {type(model).__name__} is not a model; give a path or a model of: {formats}")
    if head(model).startswith(b"version https://git-lfs"):
        raise LayerglassError(f"{model}: a Git LFS pointer, not the model; fetch it with git lfs pull")
    if head(model).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise LayerglassError(f"{model}: UTF-16 text; save it as UTF-8")
    if suffix in _PICKLE_SUFFIXES and head(model).startswith((b"PK", b"\x80")):
        raise LayerglassError(
            f"{model}: a pickle, which can run code when opened; name the model as FILE.py:NAME or save safetensors"
        )
    if model.is_file() and readers and suffix in readers[0].suffixes:
        return readers[0]
    if model.is_dir():
        raise LayerglassError(
            f"{model}: a folder with no SavedModel or safetensors in it; name the model's file, or one run's folder"
        )
    raise LayerglassError(f"{model}: truncated or in no known format; give a model of: {formats}")


def known_suffixes() -> tuple[str, ...]:
    return tuple(suffix for reader in _installed_readers() for suffix in reader.suffixes)


def _installed_readers() -> list[Reader]:
    return installed("layerglass.readers", Reader)


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """A reader or an import makes many objects and no cycles, which the collector would visit again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
