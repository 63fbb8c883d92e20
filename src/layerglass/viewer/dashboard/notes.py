"""The user's own note and tags for a run: beside its logs where that can be written, and else in the user's data."""

from __future__ import annotations

import hashlib
import json
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs

from layerglass.base.errors import LayerglassError, one_line, refuse_newer
from layerglass.base.files import locked, write_atomically
from layerglass.training.storage import Location

_NAME, _FORMAT, _VERSION = "layerglass-notes.json", "layerglass-notes", 1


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
    return _contents(_stored(run, place_for(run)))


def edit_notes(run: Location, note: tuple[str, str] | None, add: Sequence[str], remove: Sequence[str]) -> None:
    """`note` is the text that the edit began from, and the new one. Tags merge with whatever others did meanwhile."""
    path = place_for(run)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LayerglassError(f"{path.parent}: {error.strerror}; name another folder in LAYERGLASS_DATA") from error
    with locked(path):
        stored = _stored(run, path)
        if note is not None:
            if stored["note"] not in note:
                raise Conflict("the note was changed in another window; merge the two, and save again")
            stored["note"] = note[1]
        wanted = [*stored["tags"], *(" ".join(tag.split()) for tag in add)]
        stored["tags"] = [tag for tag in dict.fromkeys(wanted) if tag and tag not in remove]
        text = json.dumps(stored, indent=1, ensure_ascii=False) + "\n"
        # With a mode of its own, one user's save could lock the others out.
        mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
        write_atomically(path, text.encode(errors="backslashreplace"), mode)


def _stored(run: Location, place: Path) -> dict[str, Any]:
    """Notes in the user's data take in what others have saved beside the logs since, which `shared` tells."""
    shared = _read(run / _NAME)
    if place.name == _NAME:
        return shared
    if not place.is_file():
        return shared | {"shared": _contents(shared)}
    own = _read(place)
    before = own.get("shared", {"note": "", "tags": []})
    if own["note"] == before["note"]:
        own["note"] = shared["note"]
    elif shared["note"] != before["note"] and shared["note"] not in own["note"]:
        own["note"] = f"{shared['note']}\n{own['note']}".strip("\n")
    kept = [tag for tag in own["tags"] if tag in shared["tags"] or tag not in before["tags"]]
    added = [tag for tag in shared["tags"] if tag not in before["tags"] and tag not in kept]
    return own | {"tags": kept + added, "shared": _contents(shared)}


def _read(path: Location) -> dict[str, Any]:
    """A file that cannot be understood is an error, so that no edit replaces it."""
    blank = {"format": _FORMAT, "version": _VERSION, "note": "", "tags": []}
    if not path.is_file():
        return blank
    if isinstance(path, Path) and path.is_symlink():
        raise LayerglassError(f"{path}: it is a link, which the viewer does not follow; put the file itself there")
    try:
        stored = blank | json.loads(path.read_bytes())
        refuse_newer(f"{path}: the file of notes", stored["version"], _VERSION)
        for part in (stored, stored.get("shared", stored)):
            if not isinstance(part["tags"], list) or not all(isinstance(t, str) for t in (part["note"], *part["tags"])):
                raise ValueError("the note and each tag must be text")
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise LayerglassError(f"{path}: the notes cannot be read ({one_line(error)}); fix or move the file") from error
    return stored


def _contents(stored: dict[str, Any]) -> dict[str, Any]:
    return {"note": stored["note"], "tags": stored["tags"]}
