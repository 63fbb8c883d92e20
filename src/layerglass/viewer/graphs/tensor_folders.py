"""Finds the tensors of a `.vis` graph. The paths in the file are another machine's, and are not trusted."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path

from layerglass.formats.msprobe.stored import StoredGraph
from layerglass.formats.msprobe.vis import tensor_folder
from layerglass.viewer.workspace import Workspace


def find_tensors(graph: StoredGraph, file: Path, workspace: Workspace) -> tuple[list[Path], list[Path]]:
    """For each side, the given folder to look below, and the folder of tensors there. Both are empty if one lacks."""
    places = [path for path in (*workspace.paths, file.parent) if path.is_dir() and workspace.holds(path)]
    roots, folders = [], []
    for side in graph.sides:
        names = re.split(r"[/\\:]", side.dump_data_dir or "")
        found = {root: tensor_folder(root, side.dump_data_dir) for root in places} if side.dump_data_dir else {}
        scores = {root: _shared_end(folder, names) for root, folder in found.items()}
        best = max(scores, key=scores.__getitem__, default=None)
        if best is None or not scores[best]:
            return [], []
        roots.append(best)
        folders.append(found[best])
    return (roots, folders) if len(set(map(os.path.realpath, folders))) == len(folders) else ([], [])


def _shared_end(folder: Path, names: list[str]) -> int:
    pairs = zip(reversed(folder.parts), reversed([name for name in names if name]), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
