"""The user's own note and tags for a run: beside its logs where that can be written, and else in the user's data."""

from __future__ import annotations

import hashlib
import json
import os
import threading
from pathlib import Path
from typing import Any

import platformdirs

from layerglass.errors import LayerglassError, one_line, refuse_newer
from layerglass.files import write_atomically
from layerglass.training.storage import Location

_NAME, _FORMAT, _VERSION = "layerglass-notes.json", "layerglass-notes", 1
_writing = threading.Lock()


class Conflict(LayerglassError):
    """The note is no longer the one that an edit began from."""


def place_for(run: Location) -> Path:
    """Where edits go. Once a run has notes in the user's data, they stay there."""
    key = hashlib.sha256(str(run).encode(errors="backslashreplace")).hexdigest()[:32]
    own = Path(os.environ.get("LAYERGLASS_DATA") or platformdirs.user_data_dir("layerglass")) / "notes" / f"{key}.json"
    if isinstance(run, Path) and not own.exists() and run.is_dir() and os.access(run, os.W_OK):
        return run / _NAME
    return own


def read_notes(run: Location) -> dict[str, Any]:
    stored = _stored(run)
    return {"note": stored["note"], "tags": stored["tags"]}


def edit_notes(run: Location, note: tuple[str, str] | None, add: list[str], remove: list[str]) -> None:
    """`note` is the text that the edit began from, and the new one. Tags merge with whatever others did meanwhile."""
    with _writing:
        stored = _stored(run)
        if note is not None:
            if stored["note"] not in note:
                raise Conflict("the note was changed in another window; merge the two, and save again")
            stored["note"] = note[1]
        wanted = [*stored["tags"], *(" ".join(tag.split()) for tag in add)]
        stored["tags"] = [tag for tag in dict.fromkeys(wanted) if tag and tag not in remove]
        path = place_for(run)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LayerglassError(f"{path.parent}: {error.strerror}; name another folder in LAYERGLASS_DATA") from error
        text = json.dumps(stored, indent=1, ensure_ascii=False) + "\n"
        write_atomically(path, text.encode(errors="backslashreplace"))


def _stored(run: Location) -> dict[str, Any]:
    """A file that cannot be understood is an error, so that no edit replaces it."""
    blank = {"format": _FORMAT, "version": _VERSION, "note": "", "tags": []}
    path = next((path for path in (place_for(run), run / _NAME) if path.is_file()), None)
    if path is None:
        return blank
    if isinstance(path, Path) and path.is_symlink():
        raise LayerglassError(f"{path}: it is a link, which the viewer does not follow; put the file itself there")
    try:
        stored = blank | json.loads(path.read_bytes())
        refuse_newer(f"{path}: the file of notes", stored["version"], _VERSION)
        if not isinstance(stored["tags"], list) or not all(
            isinstance(t, str) for t in (stored["note"], *stored["tags"])
        ):
            raise ValueError("the note and each tag must be text")
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise LayerglassError(f"{path}: the notes cannot be read ({one_line(error)}); mend or move the file") from error
    return stored
