"""The matches made by hand that are not yet saved.

All windows share one list of edits, and so do the files of one comparison, which has a `.vis` for each step and rank.
If another program changes a file, the edits are made again on what it wrote.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from layerglass.base.errors import LayerglassError
from layerglass.base.files import locked, remove_partial_files, write_atomically
from layerglass.formats.calls import Place
from layerglass.formats.msprobe import matching
from layerglass.formats.msprobe.matching import CONFIG_SUFFIX, NO_PARTNER, Edit
from layerglass.formats.msprobe.stored import StoredGraph, is_database, read_stored, write_changes
from layerglass.formats.msprobe.vis import graph_parts
from layerglass.viewer.graphs.tensor_folders import find_tensors
from layerglass.viewer.workspace import Workspace

UNSAVED = ".unsaved"


class VisFile:
    """What was read of one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.read_again()

    def read_again(self) -> None:
        self.stamp, self.places = stamp_of(self.path), sorted(graph_parts(self.path, ()))
        self.graphs: dict[Place, StoredGraph] = {}

    def refuse_if_changed(self) -> None:
        """Other programs, such as tb-graph-ascend, do not take our lock."""
        if stamp_of(self.path) != self.stamp:
            raise LayerglassError(f"{self.path}: another program changed it just now; your edits are kept, save again")

    def config_path(self, place: Place, tag: str = "") -> Path:
        stem = self.path.name[: self.path.name.lower().rindex(".vis")]
        return self.path.with_name(stem + f"_{place.step}_{place.rank}" * is_database(self.path) + tag + CONFIG_SUFFIX)


class _Made(NamedTuple):
    action: int
    """The same for all edits of one press of a button, which are undone together."""
    file: VisFile
    place: Place
    edit: Edit


class Edits:
    """Those of one database, or of one series of `.vis` files."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._files: WeakValueDictionary[Path, VisFile] = WeakValueDictionary()
        self._made: list[_Made] = []
        self._lost = 0
        self.revision = 0
        """Rises whenever a graph changes."""

    def file(self, path: Path) -> VisFile:
        return self._files.get(path) or self._files.setdefault(path, VisFile(path))

    def refresh(self, file: VisFile) -> None:
        if stamp_of(file.path) != file.stamp:
            file.read_again()
            self.revision += 1

    def graph(self, file: VisFile, place: Place) -> StoredGraph:
        """With the edits made."""
        if place not in file.graphs:
            file.graphs = {other: graph for other, graph in file.graphs.items() if graph.changed}
            graph = read_stored(file.path, place)
            edits = [made for made in self._made if made.file is file and made.place == place]
            folders = find_tensors(graph, file.path, self._workspace)[1] if edits else []
            failed = {made for made in edits if len(graph.sides) < 2 or not matching.apply(graph, made.edit, folders)}
            self._lost += len(failed)
            self._made = [made for made in self._made if made not in failed]
            file.graphs[place] = graph
        return file.graphs[place]

    def unsaved(self) -> dict[tuple[VisFile, Place], dict[str, str]]:
        """The new partner of each node whose partner is not the file's."""
        before: dict[tuple[VisFile, Place, str], str] = {}
        after = {}
        for _, file, place, edit in self._made:
            before.setdefault((file, place, edit.suspect), NO_PARTNER if edit.is_match else edit.golden)
            after[file, place, edit.suspect] = edit.golden if edit.is_match else NO_PARTNER
        found: dict[tuple[VisFile, Place], dict[str, str]] = {}
        for (file, place, name), partner in after.items():
            if partner != before[file, place, name]:
                found.setdefault((file, place), {})[name] = partner
        return found

    def described(self) -> dict[str, Any]:
        unsaved = self.unsaved()
        places = [{**place._asdict(), "count": len(pairs)} for (_, place), pairs in unsaved.items()]
        return {"unsaved": sum(map(len, unsaved.values())), "places": places, "undoable": bool(self._made)}

    def make(self, file: VisFile, place: Place, edits: Sequence[Edit]) -> dict[str, int]:
        """Counts the nodes that got another partner, and the edits that could not be made."""
        graph, action = self.graph(file, place), self.revision
        folders = find_tensors(graph, file.path, self._workspace)[1]
        done, skipped = set(), 0
        try:
            for edit in edits:
                node = graph.sides[0].node.get(edit.suspect)
                if node and edit.is_match == (node.partner == edit.golden):
                    continue
                if matching.apply(graph, edit, folders):
                    self._made.append(_Made(action, file, place, edit))
                    done.add(edit.suspect)
                else:
                    skipped += 1
        finally:  # A damaged tensor stops the work half way.
            self.revision += 1
        return {"done": len(done), "skipped": skipped}

    def undo(self, everything: bool) -> dict[str, int]:
        """Takes back the latest action, or all since the last save."""
        undone = [made for made in self._made if everything or made.action == self._made[-1].action]
        del self._made[len(self._made) - len(undone) :]
        for made in undone:
            made.file.graphs.pop(made.place, None)
        self.revision += 1
        return {"done": len({(made.file, made.place, made.edit.suspect) for made in undone}), "skipped": 0}

    def save(self) -> tuple[dict[str, int], list[Path]]:
        """The counts, and the files that were written."""
        files = list(dict.fromkeys(made.file for made in self._made))
        for file in files:
            if file.path.stat() and not os.access(file.path, os.W_OK):
                raise LayerglassError(f"{file.path}: it is read-only; make it writable, or export the matches")
        done = {file.path: self._save(file) for file in files}
        counts = {"done": sum(done.values()), "skipped": self._lost}
        self._lost = 0
        return counts, [path for path, count in done.items() if count]

    def _save(self, file: VisFile) -> int:
        with locked(real := file.path.resolve()):
            remove_partial_files(real.parent)
            file.read_again()  # On a shared folder, a stamp can be coarse or cached.
            self.revision += 1
            graphs = {place: self.graph(file, place) for place in {m.place for m in self._made if m.file is file}}
            count = sum(side == 0 for graph in graphs.values() for side, _ in graph.changed)
            if any(graph.changed for graph in graphs.values()):
                write_changes(file.path, graphs, file.refuse_if_changed)
            file.stamp = stamp_of(file.path)
        self._made = [made for made in self._made if made.file is not file]
        return count

    def keep_unsaved(self) -> list[Path]:
        """Writes the edits into configs beside their files, from which they can be applied, and returns those."""
        unsaved = {at: pairs for at, pairs in self.unsaved().items() if not self._workspace.is_upload(at[0].path)}
        configs = {file.config_path(place, UNSAVED): pairs for (file, place), pairs in unsaved.items()}
        for target, pairs in configs.items():
            with locked(target):
                is_there = target.is_file() and not target.is_symlink()
                earlier = matching.parse_config(target.read_bytes(), target.name) if is_there else {}
                write_atomically(target, json.dumps(earlier | pairs, indent=4).encode(), 0o640)
        return list(configs)


def stamp_of(path: Path) -> list[tuple[int, ...]]:
    """Changes whenever the file does."""
    files = [path, *[path.with_name(f"{path.name}-wal")] * is_database(path)]
    states = [file.stat() for file in files if file.exists()]
    return [stamp_in(state) for state in states if state.st_size]


def stamp_in(state: os.stat_result) -> tuple[int, ...]:
    return state.st_mtime_ns, state.st_size, state.st_ino
