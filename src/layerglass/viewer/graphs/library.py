"""Opens documents, and caches those in use."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.formats.builtin import is_instance
from layerglass.formats.contents import before_read
from layerglass.formats.recordings import is_recording, levels_in, open_recording
from layerglass.formats.registry import no_garbage_collection, open_graph, reader_for
from layerglass.graph import Graph
from layerglass.viewer.catalog import Catalog, is_vis
from layerglass.viewer.graphs.document import Choice, Document
from layerglass.viewer.workspace import Outside, Registered

_KEPT = 6


class Library:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self._workspace = catalog, catalog.workspace
        self._open: dict[str, tuple[object, Document]] = {}
        """Each with the stamp of its source. The latest in use is last."""
        self._locks: dict[str, threading.Lock] = {}
        self.early_failure: LayerglassError | None = None

    @contextlib.contextmanager
    def using(self, key: str) -> Iterator[Document]:
        """While the document is in use, no file is read that the viewer was not given."""
        source = self._workspace.registered.get(key) or self.catalog.path_of(key)
        token = before_read.set(
            functools.partial(self._workspace.confined, beside=source) if isinstance(source, Path) else lambda _: None
        )
        try:
            with self._locks.setdefault(key, threading.Lock()), no_garbage_collection():
                stamp = _stamp(source)
                known, document = self._open.get(key, (None, None))
                if document is None or known != stamp:
                    document = self._read(source)
                self._keep(key, stamp, document)
                yield document
        finally:
            before_read.reset(token)

    def open_early(self) -> None:
        """Read the one file that was named while the browser is still starting."""
        if len(self._workspace.paths) == 1 and self._workspace.paths[0].is_file():
            # The page asks for the same, and then shows whatever went wrong.
            with contextlib.suppress(Exception):
                try:
                    with self.using(self.catalog.described()["files"][0]["key"]) as document:
                        _lay_out_early(document)
                except LayerglassError as error:
                    from layerglass.viewer.dashboard.routes import holds_runs

                    is_alone = not self._workspace.registered and not holds_runs(self._workspace)
                    self.early_failure = error if is_alone and not isinstance(error, Outside) else None

    def _keep(self, key: str, stamp: object, document: Document) -> None:
        self._open.pop(key, None)
        self._open[key] = stamp, document
        for stale, (_, other) in list(self._open.items())[:-_KEPT]:
            if not other.has_unsaved_edits:
                self._open.pop(stale, None)

    def close(self) -> None:
        """Matches that were not saved go into a config beside their file, from which they can be applied."""
        opened, self._open = self._open, {}
        for key, (_, document) in opened.items():
            if document.has_unsaved_edits:
                try:
                    kept = "".join(f"; they are kept in {path}" for path in document.keep_unsaved())
                except (LayerglassError, OSError) as error:
                    kept = f", and cannot be kept ({error})"
                print(f"layerglass: warning: {key}: the latest matches were not saved{kept}", file=sys.stderr)
        self._workspace.close()

    def _read(self, source: Path | Registered) -> Document:
        if isinstance(source, Registered):
            return document_of(source.model, source.title)
        path = source
        if is_vis(path):
            from layerglass.viewer.graphs.vis_document import VisDocument

            for journal in (path.with_name(path.name + ending) for ending in ("-wal", "-journal")):
                self._workspace.confined(journal, beside=path)
            return VisDocument(path, self._workspace, self.catalog.beside(path))
        for folder, folders, files in os.walk(path.parent if path.name == "dump.json" else path):
            for link in filter(Path.is_symlink, (Path(folder, name) for name in (*folders, *files))):
                self._workspace.confined(link)
        return document_of(path, path.name)


def _lay_out_early(document: Document) -> None:
    """The layout is cached by structure, so the page's first scene is then ready."""
    from layerglass.viewer.graphs.scene import scene_of

    tree = document.sheet(Choice()).trees[0]
    scene_of(tree, tree.first_opened())


def _stamp(source: Path | Registered) -> object:
    """Changes when the source has to be read again. A `.vis` document follows its file itself, to keep its edits."""
    if isinstance(source, Registered) or is_vis(source):
        return source
    try:
        paths = [source, *(levels_in(source) if source.is_dir() else ())]  # A recording grows inside those.
        return [(path, path.stat().st_mtime_ns, path.stat().st_size) for path in paths]
    except OSError as error:
        raise LayerglassError(f"{source}: {error.strerror}; choose another file") from error


def document_of(model: Any, title: str) -> Document:
    """`model` is a path, a report, or anything else that has a graph."""
    if isinstance(model, Path) and is_recording(model):
        from layerglass.viewer.graphs.recordings import RecordingDocument

        return RecordingDocument.of_recording(open_recording(model))
    if isinstance(model, Path) and reader_for(model).name == "report":
        from layerglass.report.result import Report

        model = Report.load(model)
    if not is_instance(model, "layerglass.report.result", "Report"):
        model = open_graph(model)  # Before the imports below, which would hold up the inference of shapes.
    from layerglass.viewer.graphs.model_document import ModelDocument, of_report

    if isinstance(model, Graph):
        return ModelDocument(model)
    if not model.tasks:
        return of_report(model, title)
    from layerglass.viewer.graphs.recordings import RecordingDocument

    return RecordingDocument(model.tasks, (model.suspect, model.golden), model)
