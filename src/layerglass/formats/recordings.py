"""Tells recordings from other files, and opens them. It imports no reader until one is needed."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layerglass.base.errors import LayerglassError, one_line

if TYPE_CHECKING:
    from layerglass.formats.calls import Recording

GRAPH_SUFFIXES = (".vis", ".vis.db")
CAPTURE_MARKER = "capture.json"
COARSE = "recorded calls"
"""This key is in a graph's metadata if its nodes are not single operators, so that their cost is unknown."""
_LEVEL = re.compile(r"(step|rank|proc)\d*", re.IGNORECASE)


def is_recording(model: Any) -> bool:
    try:
        return isinstance(model, str | os.PathLike) and _kind(Path(model)) is not None
    except (OSError, ValueError):
        return False


def open_recording(path: str | os.PathLike[str], tensors: Sequence[Path] = ()) -> Recording:
    """`tensors` holds the folder with a graph's tensors, or the golden's and then the suspect's."""
    from layerglass.formats.calls import Recording

    where, training = Path(path).absolute(), {}
    try:
        kind = _kind(where)
        if tensors and kind != "graph":
            raise LayerglassError(f"{path}: --tensors is for .vis and .vis.db files; leave it out")
        if kind == "capture":
            from layerglass.formats.capture.reader import capture_parts, training_parts

            parts, training = capture_parts(where), training_parts(where)
        elif kind == "dump":
            from layerglass.formats.msprobe.dump import dump_parts

            parts = dump_parts(where)
        else:
            from layerglass.formats.msprobe.vis import graph_parts

            parts = graph_parts(where, [folder.absolute() for folder in tensors])
    except OSError as error:
        raise LayerglassError(f"{path}: {error.strerror or one_line(error)}; check the path") from error
    if not parts:
        raise LayerglassError(f"{path}: no step is recorded there; check the steps and ranks that were chosen")
    return Recording(os.fspath(path), dict(sorted(parts.items())), training)


def levels_in(folder: Path) -> list[Path]:
    """The folders of steps and ranks."""
    return sorted(entry for entry in folder.iterdir() if _LEVEL.fullmatch(entry.name) and entry.is_dir())


def graphs_in(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.name.lower().endswith(GRAPH_SUFFIXES))


def _kind(path: Path, depth: int = 2) -> str | None:
    if path.is_file():
        return "graph" if path.name.lower().endswith(GRAPH_SUFFIXES) else "dump" if path.name == "dump.json" else None
    if not path.is_dir():
        return None
    for marker, kind in ((CAPTURE_MARKER, "capture"), ("dump.json", "dump")):
        if (path / marker).is_file():
            return kind
    below = (_kind(level, depth - 1) for level in (levels_in(path) if depth else ()))
    return next(filter(None, below), "graph" if depth == 2 and graphs_in(path) else None)
