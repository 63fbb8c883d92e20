"""The files that the page may open. A request names one by its key here, and never by a path of its own."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.formats.builtin import is_profile, is_report
from layerglass.formats.recordings import CAPTURE_MARKER, GRAPH_SUFFIXES, graphs_in, is_recording, levels_in
from layerglass.formats.registry import known_suffixes
from layerglass.viewer import safety
from layerglass.viewer.workspace import Outside, Workspace

_DEEPEST = 5
_MOST_FILES = 2_000
_MOST_FOLDERS = 5_000
_SKIPPED = ("node_modules", "__pycache__", "site-packages")
_WHOLE_FOLDERS = ("saved_model.pb", "saved_model.pbtxt", "model.safetensors.index.json", CAPTURE_MARKER, "dump.json")


@dataclass(frozen=True, slots=True)
class _File:
    path: Path
    problems: list[dict[str, str]]


def is_vis(path: Path) -> bool:
    return path.name.lower().endswith(GRAPH_SUFFIXES) and not path.is_dir()


class Catalog:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.trusted: bool | None = None
        """The user's answer on the files that fail the safety check."""
        self._files: dict[str, _File] = {}
        self._gone: dict[str, _File] = {}
        """Those that were listed once. A window may still show one."""
        self._complete = True

    def described(self) -> dict[str, Any]:
        self._scan()
        live = self.workspace.registered.items()
        files: list[dict[str, Any]] = [
            {"key": key, "title": known.title, "problems": []} for key, known in live if known.listed
        ]
        for key, file in self._files.items():
            uploaded = self.workspace.is_upload(file.path)
            entry = {"key": key, "title": key.partition("/")[2] if uploaded else key, "uploaded": uploaded}
            files.append({**entry, "problems": file.problems, "barred": self._is_barred(file)})
        return {"files": files, "trusted": self.trusted, "complete": self._complete}

    def path_of(self, key: str) -> Path:
        if key not in self._files:
            self._scan()
        known = self._files.get(key) or self._gone.get(key)
        if known and (cause := _why_missing(known.path)):
            raise LayerglassError(f"{key}: {cause}; it was deleted or moved, so put it back or choose another file")
        if key not in self._files:
            raise Outside(f"{key}: it is not among the files that the viewer was given; choose one from the list")
        file = self._checked(self.workspace.confined(self._files[key].path))  # It may have become a link since.
        if self._is_barred(file):
            raise Outside(f"{key}: it fails the safety check; choose to go on with it, or fix its owner and mode")
        return file.path

    def beside(self, path: Path) -> dict[Path, str]:
        files = self._files.items()
        return {f.path: key for key, f in files if f.path.parent == path.parent and not self._is_barred(f)}

    def _is_barred(self, file: _File) -> bool:
        return any(problem["code"] == safety.OUTSIDE or not self.trusted for problem in file.problems)

    def _checked(self, path: Path) -> _File:
        if self.workspace.is_upload(path):
            return _File(path, [])
        if not self.workspace.holds(path):
            return _File(path, [{"path": str(path), "code": safety.OUTSIDE}])
        return _File(path, safety.problems_of(path) if is_vis(path) else [])

    def _scan(self) -> None:
        self._complete = True
        files: dict[str, _File] = {}
        roots = self.workspace.paths
        for root in roots:
            for path in self._found_in(root):
                name = path.relative_to(root if len(roots) == 1 and path != root else root.parent).as_posix()
                files[_free_key(name, files)] = self._checked(path)
        for batch in self.workspace.upload_batches():
            given = sorted(batch.iterdir())
            found = [path for top in given for path in self._found_in(top) if top.is_dir() or _is_model(path)]
            for path in found or given[:1]:  # Opening it will say what is wrong with it.
                files[f"upload:{path.relative_to(batch.parent).as_posix()}"] = self._checked(path)
        self._gone |= {key: file for key, file in self._files.items() if key not in files}
        self._files = files

    def _found_in(self, root: Path) -> Iterator[Path]:
        if not root.is_dir():
            yield root
            return
        count = 0
        for visited, (name, folders, files) in enumerate(os.walk(root)):
            folder = Path(name)
            if count >= _MOST_FILES or visited >= _MOST_FOLDERS:
                self._complete = False
                return
            whole = any(marker in files for marker in _WHOLE_FOLDERS) or _holds_steps(folder)
            wanted = (path for path in (folder / file for file in sorted(files)) if self._is_listed(path, whole))
            found = [*[folder] * whole, *wanted]
            count += len(found)
            yield from found
            inside = () if len(folder.relative_to(root).parts) >= _DEEPEST else sorted(folders)
            own = levels_in(folder) if whole else ()
            folders[:] = [f for f in inside if not f.startswith(".") and f not in _SKIPPED and folder / f not in own]

    def _is_listed(self, path: Path, in_whole_folder: bool) -> bool:
        if path.name.startswith(".") or (in_whole_folder and path.suffix in (".safetensors", ".pb", ".pbtxt")):
            return False
        if self.workspace.holds(path) or self.workspace.is_upload(path):
            return _is_model(path)
        return path.name.lower().endswith(known_suffixes())


def _why_missing(path: Path) -> str | None:
    """The system's error message, if nothing is there. A link is not followed, since it may lead outside."""
    try:
        path.lstat()
    except OSError as error:
        return error.strerror if isinstance(error, FileNotFoundError | NotADirectoryError) else None
    return None


def _is_model(path: Path) -> bool:
    name = path.name.lower()
    try:
        if name.endswith(".json"):
            return is_report(path) or is_profile(path)
        return name.endswith(GRAPH_SUFFIXES if name.endswith(".db") else known_suffixes()) and path.is_file()
    except (LayerglassError, OSError):
        return False


def _holds_steps(folder: Path) -> bool:
    """A folder of graphs counts as a recording too, but there each graph is listed by itself."""
    return any(is_recording(level) and not graphs_in(level) for level in levels_in(folder)[:1])


def _free_key(name: str, taken: dict[str, _File]) -> str:
    """A name that is no UTF-8 could not come back in a URL."""
    key = name = name.encode(errors="replace").decode()
    count = 1
    while key in taken:
        count += 1
        key = f"{name} ({count})"
    return key
