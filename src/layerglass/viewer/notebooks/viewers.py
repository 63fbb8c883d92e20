"""The running viewers, and the rules for starting one more."""

from __future__ import annotations

import dataclasses
import gc
import os
import secrets
import threading
import time
from pathlib import Path
from typing import Any, Literal

from layerglass.base.errors import LayerglassError
from layerglass.training.storage import locate
from layerglass.viewer.access import Access
from layerglass.viewer.app import create_app
from layerglass.viewer.workspace import Workspace

MOST = 10
IfOpen = Literal["ask", "reuse", "new"]


@dataclasses.dataclass(eq=False)
class Running:
    path: str
    app: Any
    started: float = dataclasses.field(default_factory=time.time)
    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(4))
    """Never used again, so an old link cannot show another folder."""
    cells: set[str] = dataclasses.field(default_factory=set)
    """Those whose output shows it. Jupyter loads an output anew whenever it is drawn again."""


def full_path(given: str, base: Path) -> str:
    """One spelling for each place, so that it is known when it is named again."""
    text = given.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":  # As a file manager copies a path.
        text = text[1:-1]
    if not text.isprintable():
        raise LayerglassError("the path holds a line end or another control character; type it again")
    location = locate(text) if "://" in text else base / os.path.expanduser(text)  # noqa: PTH111 (Path's raises)
    if isinstance(location, Path) and not os.path.exists(location):  # noqa: PTH110 (Path.exists raises for long names)
        raise LayerglassError(f"{location}: no such file or folder; check the path")
    return str(location.resolve())


class Viewers:
    def __init__(self, folder: Path, access: Access) -> None:
        self.folder = folder
        self.running: dict[str, Running] = {}
        self._access = access
        self._lock = threading.Lock()

    def open(self, given: str, if_open: IfOpen, cell: str) -> dict[str, Any]:
        """Either the `id` of the viewer to show, or a `question` that the user has to answer first."""
        path = full_path(given, self.folder)
        with self._lock:
            same = [viewer for viewer in self.running.values() if viewer.path == path]
            viewer = next((viewer for viewer in same if cell in viewer.cells), None)
            if viewer is None and same and if_open == "ask":
                return {"question": "same", "path": path}
            if viewer is None and same and if_open == "reuse":
                viewer = same[-1]
            if viewer is None:
                if len(self.running) >= MOST:
                    return {"question": "full", "path": path}
                viewer = Running(path, create_app(Workspace([path]), self._access))
                self.running = self.running | {viewer.id: viewer}
            viewer.cells.update(filter(None, [cell]))
            return {"id": viewer.id}

    def close(self, ids: list[Any]) -> None:
        with self._lock:
            for key in [key for key in self.running if key in ids]:
                self.running[key].app.extensions["library"].close()
            self.running = {key: viewer for key, viewer in self.running.items() if key not in ids}
        gc.collect()  # An app is full of cycles, and holds every curve that it has read.

    def described(self) -> dict[str, Any]:
        rows = [{"id": viewer.id, "path": viewer.path, "started": viewer.started} for viewer in self.running.values()]
        return {"folder": str(self.folder), "most": MOST, "viewers": rows}
