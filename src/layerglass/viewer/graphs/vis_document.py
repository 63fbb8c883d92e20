"""A `.vis` or `.vis.db` file, with the matches made by hand that are not yet saved.

All windows share one list of edits. If another program changes the file, the edits are made again on what it wrote.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.base.files import locked, remove_partial_files, write_atomically
from layerglass.formats.calls import Place
from layerglass.formats.msprobe import matching, scoring
from layerglass.formats.msprobe.matching import CONFIG_SUFFIX, Edit
from layerglass.formats.msprobe.stored import StoredGraph, is_database, read_stored, slots_of, write_changes
from layerglass.formats.msprobe.vis import graph_parts, place_named, series_of
from layerglass.viewer.graphs.document import Choice, Sheet
from layerglass.viewer.graphs.judging import JudgingJob
from layerglass.viewer.graphs.recordings import StepsDocument, Verdicts, pair_runs
from layerglass.viewer.graphs.tensor_folders import find_tensors
from layerglass.viewer.graphs.vis_tree import VisTree
from layerglass.viewer.workspace import Workspace

_UNSAVED = ".unsaved"


class VisDocument(StepsDocument):
    def __init__(self, path: Path, workspace: Workspace, siblings: Mapping[Path, str]) -> None:
        """`siblings` are the graphs in the same folder that may be opened, with their keys."""
        super().__init__(sorted(graph_parts(path, ())))
        if not self.places:
            raise LayerglassError(f"{path}: no step is recorded there; build the graph again")
        self.path, self._workspace = path, workspace
        others = () if is_database(path) else [file for file in siblings if series_of(file) == series_of(path)]
        self._series = {place_named(file): (file, siblings[file]) for file in others if file != path}
        self._graphs: dict[Place, StoredGraph] = {}
        self._edits: list[tuple[Place, Edit]] = []
        self._stamp = stamp_of(path)
        self._lost = 0
        self._offered: dict[Path, tuple[int, ...]] = {}
        """The configs that the user was asked whether to replace, as they were then."""
        self.revision = 0

    @property
    def has_unsaved_edits(self) -> bool:
        return bool(self._edits)

    def refresh(self, always: bool = False) -> None:
        if (stamp := stamp_of(self.path)) != self._stamp or always:
            self._stamp, self.places = stamp, sorted(graph_parts(self.path, ()))
            self._graphs.clear()
            self._changed()

    def _changed(self) -> None:
        self.revision += 1
        self.verdicts, self.sheets = Verdicts(), {}

    def _graph(self, place: Place) -> StoredGraph:
        if place not in self._graphs:
            self._graphs = {other: graph for other, graph in self._graphs.items() if graph.changed}
            graph = self._graphs[place] = read_stored(self.path, place)
            edits = [edit for at, edit in self._edits if at == place]
            folders = self._tensors(graph)[1] if edits else []
            failed = {edit for edit in edits if len(graph.sides) < 2 or not matching.apply(graph, edit, folders)}
            self._lost += len(failed)
            self._edits = [(at, edit) for at, edit in self._edits if at != place or edit not in failed]
        return self._graphs[place]

    def _tensors(self, graph: StoredGraph) -> tuple[list[Path], list[Path]]:
        return find_tensors(graph, self.path, self._workspace)

    def read(self, place: Place) -> Sheet:
        graph = self._graph(place)
        folders: list[Path | None] = [*self._tensors(graph)[1], None, None]
        trees = [VisTree(side, "", folder) for side, folder in zip(graph.sides, folders, strict=False)]
        for tree, other in zip(trees, [*trees[1:], None] if len(trees) == 1 else trees[::-1], strict=True):
            tree.read_marks(other)
        about: dict[str, Any] = {
            "facts": [("format", "msprobe graph"), *[("task", graph.task)] * (len(trees) == 2)],
            "operators": len(trees[0].entries),
            "bands": graph.bands(),
            "higherIsBetter": graph.task == "md5" and not graph.graded,
            "tips": {key: str(tip) for key, tip in graph.tips.items()} if isinstance(graph.tips, dict) else {},
            "revision": self.revision,
        }
        if self._series:
            others = [{**at._asdict(), "file": key} for at, (_, key) in self._series.items() if at != place]
            about["places"] = sorted([place._asdict(), *others], key=lambda row: (row["step"], row["rank"]))
        if len(trees) == 2:
            pair_runs(trees)
            manual = [trees[0].entries[name] for name in matching.manual_pairs(graph) if name in trees[0].entries]
            about |= {"matched": True, "manual": manual, "lacksTensors": graph.task == "all" and not folders[0]}
        return Sheet(list(trees), about)

    def opening(self, choice: Choice) -> Sheet:
        self.refresh()
        sheet = super().opening(choice)
        if len(sheet.trees) == 2:
            sheet.about["editing"] = {"unsaved": len(self._edits), "configs": [file.name for file in self._configs()]}
        return sheet

    def job(self, choice: Choice) -> JudgingJob:
        from layerglass.locating.recorded.mapping import Overrides
        from layerglass.locating.recorded.step_result import Task

        roots = self._tensors(self._graph(self.place_of(choice)))[0]
        latest = {edit.suspect: edit for _, edit in self._edits}  # The file itself has those that were saved.
        by_hand = Overrides({edit.suspect: edit.golden for edit in latest.values() if edit.is_match})
        parts = graph_parts(self.path, roots[::-1])
        tasks = [Task(place, parts[place], None, by_hand) for place in sorted(parts)]
        others = {place: graph_parts(file, ())[place] for place, (file, _) in self._series.items() if file.exists()}
        return JudgingJob(self.path.name, tasks, choice, self.verdicts.report, others)

    def note_partners(self, sheet: Sheet, partners: Mapping[str, str]) -> None:
        """Where the file has no match, the comparison's own is offered."""
        own, theirs = (
            {name: entry for entry, name in enumerate(tree.names) if entry not in tree.partners} for tree in sheet.trees
        )
        found = [(entry, theirs.get(partners.get(name, ""))) for name, entry in own.items()]
        sheet.about["suggested"] = [pair for pair in found if all(pair)]

    def metric(self, choice: Choice, statistics: Sequence[str]) -> dict[int, float]:
        """Each matched node's largest relative error among these statistics of its outputs."""
        suspect, golden = self.sheet(choice).trees
        assert isinstance(suspect, VisTree) and isinstance(golden, VisTree)
        found = {}
        for entry, partner in suspect.partners.items():
            if (node := suspect.node_of(entry)) and (other := golden.node_of(partner)):
                pairs = zip(slots_of(node.output_data).values(), slots_of(other.output_data).values(), strict=False)
                if (error := scoring.worst_error(pairs, statistics)) is not None:
                    found[entry] = min(error, 1.0)
        return found

    def editable(self, choice: Choice) -> tuple[Place, StoredGraph]:
        self.refresh()
        graph = self._graph(place := self.place_of(choice))
        if len(graph.sides) < 2:
            raise LayerglassError(f"{self.path}: it holds one graph, and matching takes two")
        return place, graph

    def edit(self, place: Place, edits: Sequence[Edit]) -> dict[str, int]:
        graph = self._graph(place)
        folders = self._tensors(graph)[1]
        done = skipped = 0
        try:
            for edit in edits:
                node = graph.sides[0].node.get(edit.suspect)
                if node and edit.is_match == (node.partner == edit.golden):
                    continue
                if matching.apply(graph, edit, folders):
                    self._edits.append((place, edit))
                    done += 1
                else:
                    skipped += 1
        finally:  # A damaged tensor stops the work half way.
            self._changed()
        return {"done": done, "skipped": skipped}

    def save(self) -> dict[str, int]:
        if not os.access(self.path, os.W_OK):
            raise LayerglassError(f"{self.path}: it is read-only; make it writable, or export the matches")
        with locked(real := self.path.resolve()):
            remove_partial_files(real.parent)
            self.refresh(always=True)  # On a shared folder, a stamp can be coarse or cached.
            graphs = {place: self._graph(place) for place in {place for place, _ in self._edits}}
            if self._edits:
                write_changes(self.path, graphs, self._refuse_if_changed)
            self._stamp = stamp_of(self.path)
        counts = {"done": len(self._edits), "skipped": self._lost}
        self._edits, self._lost = [], 0
        self.revision += 1
        for sheet in self.sheets.values():
            sheet.about["revision"] = self.revision
        return counts

    def keep_unsaved(self) -> list[Path]:
        if self._workspace.is_upload(self.path):
            return []
        matches: dict[Path, dict[str, str]] = {}
        for (place, suspect), edit in {(place, edit.suspect): edit for place, edit in self._edits}.items():
            if edit.is_match:
                matches.setdefault(self._config_path(place, _UNSAVED), {})[suspect] = edit.golden
        for target, pairs in matches.items():
            with locked(target):
                is_there = target.is_file() and not target.is_symlink()
                earlier = matching.parse_config(target.read_bytes(), target.name) if is_there else {}
                write_atomically(target, json.dumps(earlier | pairs, indent=4).encode(), 0o640)
        return list(matches)

    def _refuse_if_changed(self) -> None:
        """Other programs, such as tb-graph-ascend, do not take our lock."""
        if stamp_of(self.path) != self._stamp:
            raise LayerglassError(f"{self.path}: another program changed it just now; your edits are kept, save again")

    def _configs(self) -> list[Path]:
        if not self._workspace.holds(self.path.parent):  # A file that was named alone brings only its own.
            found = [self._config_path(place, tag) for place in self.places for tag in ("", _UNSAVED)]
        else:
            found = sorted(file for file in self.path.parent.iterdir() if file.name.lower().endswith(CONFIG_SUFFIX))
        return [file for file in found if file.is_file() and (not file.is_symlink() or self._workspace.holds(file))]

    def _config_path(self, place: Place, tag: str = "") -> Path:
        stem = self.path.name[: self.path.name.lower().rindex(".vis")]
        return self.path.with_name(stem + f"_{place.step}_{place.rank}" * is_database(self.path) + tag + CONFIG_SUFFIX)

    def read_config(self, name: str) -> dict[str, str]:
        file = next((file for file in self._configs() if file.name == name), None)
        if file is None:
            raise LayerglassError(f"{name}: there is no such file beside {self.path.name}")
        return matching.parse_config(file.read_bytes(), name)

    def export_config(self, choice: Choice, overwrite: bool) -> dict[str, Any]:
        """A config is replaced only if that is asked for, and if it has not changed since the question."""
        place, graph = self.editable(choice)
        pairs, target = matching.manual_pairs(graph), self._config_path(place)
        if not pairs:
            raise LayerglassError("no nodes are matched by hand, so there is nothing to export")
        content = json.dumps(pairs, indent=4)
        with locked(target):
            stamp = _stamp(target.lstat()) if os.path.lexists(target) else None
            written = stamp is None or (overwrite and self._offered.pop(target, stamp) == stamp)
            if written:
                write_atomically(target, content.encode(), 0o640)
            elif stamp:
                self._offered[target] = stamp
        return {"name": target.name, "written": written, "content": content}


def stamp_of(path: Path) -> list[tuple[int, ...]]:
    """Changes whenever the file does."""
    files = [path, *[path.with_name(f"{path.name}-wal")] * is_database(path)]
    states = [file.stat() for file in files if file.exists()]
    return [_stamp(state) for state in states if state.st_size]


def _stamp(state: os.stat_result) -> tuple[int, ...]:
    return state.st_mtime_ns, state.st_size, state.st_ino
