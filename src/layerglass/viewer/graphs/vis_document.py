"""A `.vis` or `.vis.db` file as the page shows it, with its unsaved matches and its configs."""

from __future__ import annotations

import functools
import json
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.base.files import locked, write_atomically
from layerglass.formats.calls import Call, Part, Place
from layerglass.formats.msprobe import matching, scoring
from layerglass.formats.msprobe.matching import CONFIG_SUFFIX, Edit
from layerglass.formats.msprobe.stored import StoredGraph, is_database
from layerglass.formats.msprobe.vis import graph_parts, place_named, series_of, with_links
from layerglass.viewer.graphs.document import Choice, Sheet
from layerglass.viewer.graphs.judging import JudgingJob, tasks_of
from layerglass.viewer.graphs.recordings import StepsDocument, Verdicts, pair_runs
from layerglass.viewer.graphs.tensor_folders import find_tensors
from layerglass.viewer.graphs.tree import ROOT
from layerglass.viewer.graphs.vis_edits import UNSAVED, Edits, stamp_in
from layerglass.viewer.graphs.vis_tree import VisTree
from layerglass.viewer.workspace import Workspace

_SLOWLY_JUDGED = 50 * 2**20


class VisDocument(StepsDocument):
    def __init__(self, path: Path, workspace: Workspace, siblings: Mapping[Path, str], edits: Edits) -> None:
        """`siblings` are the graphs in the same folder that may be opened, with their keys."""
        self.path, self.edits, self._file = path, edits, edits.file(path)
        edits.refresh(self._file)
        super().__init__(self._file.places)
        if not self.places:
            raise LayerglassError(f"{path}: no step is recorded there; build the graph again")
        self._workspace, self._keys = workspace, siblings
        others = () if is_database(path) else [file for file in siblings if series_of(file) == series_of(path)]
        self._series = {place_named(file): file for file in others if file != path}
        self._offered: dict[Path, tuple[int, ...]] = {}
        """The configs that the user was asked whether to replace, as they were then."""
        self.revision = edits.revision
        self._without_tensors: Verdicts | None = None
        if (
            path.stat().st_size > _SLOWLY_JUDGED
        ):  # It starts before the graph is read, which says where its tensors are.
            self._without_tensors = self.verdicts
            threading.Thread(
                target=self.work_on(self._job(Choice(), ())), name="layerglass verdict", daemon=True
            ).start()

    def refresh(self) -> None:
        self.edits.refresh(self._file)
        if self.revision != self.edits.revision:
            self.revision, self.places = self.edits.revision, self._file.places
            self.verdicts, self.sheets = Verdicts(), {}

    def _graph(self, place: Place) -> StoredGraph:
        return self.edits.graph(self._file, place)

    def _tensors(self, graph: StoredGraph) -> tuple[list[Path], list[Path]]:
        return find_tensors(graph, self.path, self._workspace)

    def sheet(self, choice: Choice) -> Sheet:
        self.refresh()
        return super().sheet(choice)

    def read(self, place: Place) -> Sheet:
        graph = self._graph(place)
        folders: list[Path | None] = [*self._tensors(graph)[1], None, None]
        if folders[0] and self.verdicts is self._without_tensors:
            self.verdicts = Verdicts()
        named: dict[str, Call] = {}
        trees = [VisTree(side, folder, named) for side, folder in zip(graph.sides, folders, strict=False)]
        about: dict[str, Any] = {
            "facts": [("format", "msprobe graph"), *[("task", graph.task)] * (len(trees) == 2)],
            "operators": len(trees[0].entries),
            "bands": graph.bands(),
            "higherIsBetter": graph.task == "md5" and not graph.graded,
            "tips": {key: str(tip) for key, tip in graph.tips.items()} if isinstance(graph.tips, dict) else {},
            "revision": self.revision,
        }
        if self._series:
            others = [{**at._asdict(), "file": self._keys[file]} for at, file in self._series.items() if at != place]
            about["places"] = sorted([place._asdict(), *others], key=lambda row: (row["step"], row["rank"]))
        if len(trees) == 2:
            for tree, other in (trees, trees[::-1]):
                tree.pair_with(other)
            pair_runs(trees)
            manual = trees[0].changed_by_hand
            about |= {"matched": True, "manual": manual, "lacksTensors": graph.task == "all" and not folders[0]}
        return Sheet(list(trees), about)

    def opening(self, choice: Choice) -> Sheet:
        self.refresh()
        sheet = super().opening(choice)
        if len(sheet.trees) == 2:
            sheet.about["editing"] = {**self.edits.described(), "configs": [file.name for file in self._configs()]}
        return sheet

    def job(self, choice: Choice) -> JudgingJob:
        return self._job(choice, self._tensors(self._graph(self.place_of(choice)))[0])

    def _job(self, choice: Choice, roots: Sequence[Path]) -> JudgingJob:
        unsaved = {(file.path, place): pairs for (file, place), pairs in self.edits.unsaved().items()}

        def parts_of(path: Path, roots: Sequence[Path] = ()) -> dict[Place, Part]:
            parts = sorted(graph_parts(path, roots).items())
            return {at: functools.partial(with_links, part, unsaved.get((path, at), {})) for at, part in parts}

        tasks = functools.partial(tasks_of, parts_of(self.path, roots[::-1]))
        others = {place: parts_of(file)[place] for place, file in self._series.items() if file.exists()}
        return JudgingJob(self.path.name, tasks, choice, self.verdicts.report, others)

    def note_partners(self, sheet: Sheet, partners: Mapping[str, str]) -> None:
        """The verdict pairs the nodes by itself, and its figures are against its own partners."""
        suspect, golden = sheet.trees
        assert isinstance(suspect, VisTree) and isinstance(golden, VisTree)
        found = ((entry, golden.entries.get(partners.get(name, ""), ROOT)) for name, entry in suspect.entries.items())
        suspect.compared = {entry: own for entry, own in found if own != suspect.partners.get(entry, ROOT)}

    def metric(self, choice: Choice, statistics: Sequence[str]) -> dict[int, float]:
        suspect, golden = self.sheet(choice).trees
        assert isinstance(suspect, VisTree) and isinstance(golden, VisTree)
        found = {}
        for entry, partner in suspect.partners.items():
            node, other = suspect.node_of(entry), golden.node_of(partner)
            if node and other and (error := scoring.own_metric(node, other, statistics)) is not None:
                found[entry] = error
        return found

    def editable(self, choice: Choice) -> tuple[Place, StoredGraph]:
        self.refresh()
        graph = self._graph(place := self.place_of(choice))
        if len(graph.sides) < 2:
            raise LayerglassError(f"{self.path}: it holds one graph, and matching takes two")
        return place, graph

    def edit(self, place: Place, edits: Sequence[Edit]) -> dict[str, int]:
        return self.edits.make(self._file, place, edits)

    def save(self) -> dict[str, Any]:
        """Also gives the keys of the files that are only copies, for the page to download."""
        counts, written = self.edits.save()
        copies = [self._keys[path] for path in written if path in self._keys and self._workspace.is_upload(path)]
        return {**counts, **({"copies": copies} if copies else {})}

    def _configs(self) -> list[Path]:
        if not self._workspace.holds(self.path.parent):  # A file that was named alone brings only its own.
            found = [self._file.config_path(place, tag) for place in self.places for tag in ("", UNSAVED)]
        else:
            found = sorted(file for file in self.path.parent.iterdir() if file.name.lower().endswith(CONFIG_SUFFIX))
        return [file for file in found if file.is_file() and (not file.is_symlink() or self._workspace.holds(file))]

    def read_config(self, name: str) -> dict[str, str]:
        file = next((file for file in self._configs() if file.name == name), None)
        if file is None:
            raise LayerglassError(f"{name}: there is no such file beside {self.path.name}")
        return matching.parse_config(file.read_bytes(), name)

    def export_config(self, choice: Choice, overwrite: bool) -> dict[str, Any]:
        """A config is replaced only if that is asked for, and if it has not changed since the question."""
        place, graph = self.editable(choice)
        pairs, target = matching.corrections(graph), self._file.config_path(place)
        if not pairs:
            raise LayerglassError("no nodes are matched or unmatched by hand, so there is nothing to export")
        content = json.dumps(pairs, indent=4)
        with locked(target):
            stamp = stamp_in(target.lstat()) if os.path.lexists(target) else None
            written = stamp is None or (overwrite and self._offered.pop(target, stamp) == stamp)
            if written:
                write_atomically(target, content.encode(), 0o640)
            elif stamp:
                self._offered[target] = stamp
        return {"name": target.name, "written": written, "content": content}
