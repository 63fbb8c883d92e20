"""What one viewer may show: the paths that it was given, and the graphs that were handed to it."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError


class Outside(LayerglassError):
    """A path that the viewer was not given."""


@dataclass(frozen=True, eq=False)
class Registered:
    model: Any
    title: str
    listed: bool


class Workspace:
    def __init__(self, paths: Iterable[str | os.PathLike[str]] = ()) -> None:
        names = [os.fsdecode(path) for path in paths]
        self.remote = [name for name in names if "://" in name]
        if self.remote:
            from layerglass.training.storage import locate

            self.remote = [str(locate(name)) for name in self.remote]  # It refuses a URL with a key in it.
        self.paths = list(dict.fromkeys(Path(os.path.abspath(name)) for name in names if "://" not in name))  # noqa: PTH100
        for path in self.paths:
            if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for long names)
                raise LayerglassError(f"{path}: no such file or folder; check the path")
        self._roots = [path.resolve() for path in self.paths]
        self.registered: dict[str, Registered] = {}
        self._uploads: tempfile.TemporaryDirectory[str] | None = None

    def holds(self, path: Path) -> bool:
        """Whether `path`, with its links followed, is one of those given or lies in one."""
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(root) or is_own_blob(root, real) for root in self._roots)

    def confined(self, path: Path, beside: Path | None = None) -> Path:
        """A model that was named alone, `beside`, may also read its own weights: plain files in its folder."""
        if not self.holds(path) and not self.is_upload(path) and not (beside and _is_own_file(beside, path)):
            raise Outside(f"{path}: it lies outside the paths that the viewer was given; name it on the command line")
        return path

    def register(self, model: Any, title: str, key: str | None = None, listed: bool = False) -> str:
        """Make a graph or a report known to the page, under the key that is returned."""
        key = key or f"live:{len(self.registered)}"
        self.registered[key] = Registered(model, title, listed)
        return key

    def is_upload(self, path: Path) -> bool:
        return self._uploads is not None and path.resolve().is_relative_to(Path(self._uploads.name).resolve())

    def upload_path(self, batch: str, name: str, folder: str = "") -> Path:
        """Where to keep a file that was opened in the page, until the viewer stops. `folder` was dropped with it."""
        names = [*filter(None, re.split(r"[/\\]", folder)), re.split(r"[/\\]", name)[-1]]
        if not re.fullmatch(r"[0-9a-z]{1,32}", batch) or not all(each.strip(". ") for each in names):
            raise LayerglassError("an upload needs a batch and a file name")
        if self._uploads and not Path(self._uploads.name).is_dir():  # The system clears old temporary files.
            self._uploads = None
        self._uploads = self._uploads or tempfile.TemporaryDirectory(prefix="layerglass-", ignore_cleanup_errors=True)
        plain = (re.sub(r"[\x00-\x1f:]", "_", each) for each in names)  # No FILE.py:NAME.
        path = Path(self._uploads.name, batch, *plain)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def upload_batches(self) -> list[Path]:
        return sorted(Path(self._uploads.name).glob("*")) if self._uploads else []

    def without_upload_folders(self, text: str) -> str:
        """The user knows an uploaded file by its own name."""
        return re.sub(rf"{re.escape(self._uploads.name)}[/\\]\w+[/\\]", "", text) if self._uploads else text

    def close(self) -> None:
        if self._uploads:
            self._uploads.cleanup()


def _is_own_file(model: Path, path: Path) -> bool:
    real = Path(os.path.realpath(path))
    folder = model.parent.resolve()
    return model.is_file() and (real.is_relative_to(folder) or is_own_blob(folder, real))


def is_own_blob(folder: Path, real: Path) -> bool:
    """In a Hugging Face cache, a snapshot's files are links to the blobs of the same model."""
    snapshots = next((above for above in (folder, *folder.parents) if above.name == "snapshots"), None)
    return bool(
        snapshots and snapshots.parent.name.startswith("models--") and real.parent == snapshots.parent / "blobs"
    )
