"""Opens documents, and caches those in use."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layerglass.base.errors import LayerglassError
from layerglass.formats.builtin import is_instance
from layerglass.formats.contents import before_read
from layerglass.formats.recordings import is_recording, levels_in, open_recording
from layerglass.formats.registry import no_garbage_collection, open_incomplete_graph, reader_for
from layerglass.graph import Graph
from layerglass.viewer.catalog import Catalog, is_vis
from layerglass.viewer.graphs.document import Choice, Document
from layerglass.viewer.workspace import Outside, Registered

if TYPE_CHECKING:
    from layerglass.viewer.graphs.vis_edits import Edits

_KEPT = 6


class Library:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self._workspace = catalog, catalog.workspace
        self._open: dict[str, tuple[object, Document]] = {}
        """Each with the stamp of its source. The latest in use is last."""
        self._edits: dict[object, Edits] = {}
        self._locks: dict[object, threading.Lock] = {}
        self.early_failure: LayerglassError | None = None

    @contextlib.contextmanager
    def using(self, key: str) -> Iterator[Document]:
        """While the document is in use, no file is read that the viewer was not given."""
        source = self._workspace.registered.get(key) or self.catalog.path_of(key)
        token = before_read.set(
            functools.partial(self._workspace.confined, beside=source) if isinstance(source, Path) else lambda _: None
        )
        try:
            with self._locks.setdefault(_series(source) or key, threading.Lock()), no_garbage_collection():
                stamp = _stamp(source)
                known, document = self._open.get(key, (None, None))
                if document is None or known != stamp:
                    document = self._read(source)
                self._keep(key, stamp, document)
                yield document
        finally:
            before_read.reset(token)

    def stamp(self, key: str) -> int | None:
        """Changes with a file on the disk, which is not read for this. None for what cannot change."""
        if key in self._workspace.registered:
            return None
        try:
            return zlib.crc32(repr(_file_stamp(self.catalog.path_of(key))).encode(errors="replace"))
        except LayerglassError:  # It is gone.
            return 0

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
        for stale in list(self._open)[:-_KEPT]:
            self._open.pop(stale, None)

    def close(self) -> None:
        """Matches that were not saved go into a config beside their file, from which they can be applied."""
        all_edits, self._edits, self._open = self._edits, {}, {}
        for edits in all_edits.values():
            if names := ", ".join(dict.fromkeys(file.path.name for file, _ in edits.unsaved())):
                try:
                    kept = "".join(f"; they are kept in {path}" for path in edits.keep_unsaved())
                except (LayerglassError, OSError) as error:
                    kept = f", and cannot be kept ({error})"
                print(f"layerglass: warning: {names}: the latest matches were not saved{kept}", file=sys.stderr)
        self._workspace.close()

    def _read(self, source: Path | Registered) -> Document:
        if isinstance(source, Registered):
            return document_of(source.model, source.title)
        path = source
        if is_vis(path):
            from layerglass.viewer.graphs.vis_document import VisDocument
            from layerglass.viewer.graphs.vis_edits import Edits

            for journal in (path.with_name(path.name + ending) for ending in ("-wal", "-journal")):
                self._workspace.confined(journal, beside=path)
            edits = self._edits.setdefault(_series(path), Edits(self._workspace))
            return VisDocument(path, self._workspace, self.catalog.beside(path), edits)
        for folder, folders, files in os.walk(path.parent if path.name == "dump.json" else path):
            for link in filter(Path.is_symlink, (Path(folder, name) for name in (*folders, *files))):
                self._workspace.confined(link)
        return document_of(path, path.name)


def _lay_out_early(document: Document) -> None:
    """The layout is cached by structure, so the page's first scene is then ready."""
    from layerglass.viewer.graphs.scene import scene_of

    tree = document.sheet(Choice()).trees[0]
    scene_of(tree, tree.first_opened())


def _series(source: Path | Registered) -> Path | None:
    """The same for the graphs of one comparison, which share their edits."""
    if isinstance(source, Registered) or not is_vis(source):
        return None
    from layerglass.formats.msprobe.stored import is_database
    from layerglass.formats.msprobe.vis import series_of

    return source if is_database(source) else source.with_name(series_of(source))


def _stamp(source: Path | Registered) -> object:
    """Changes when the source has to be read again. A `.vis` document follows its file itself, to keep its edits."""
    if isinstance(source, Registered) or is_vis(source):
        return source
    return _file_stamp(source)


def _file_stamp(source: Path) -> object:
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
    source = model
    if not is_instance(model, "layerglass.report.result", "Report"):
        model = open_incomplete_graph(model)  # Before the imports below, which would hold up the inference of shapes.
    from layerglass.viewer.graphs.model_document import ModelDocument, of_report

    if isinstance(model, Graph):
        return ModelDocument(model, path=source if isinstance(source, Path) else None)
    if not model.tasks:
        return of_report(model, title)
    from layerglass.viewer.graphs.recordings import RecordingDocument

    return RecordingDocument(model.tasks, (model.suspect, model.golden), model)
