"""The user's language, theme, metric and colours. A browser would forget them, since each launch has another port."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.base.files import locked, write_atomically

VERSION = 1
_LARGEST = 100_000


def _path() -> Path:
    import platformdirs

    return platformdirs.user_config_path("layerglass") / "viewer.json"


def _stored() -> dict[str, Any]:
    try:
        stored = json.loads(_path().read_bytes(), parse_constant=str)
    except (OSError, ValueError, RecursionError):
        stored = None
    return stored if isinstance(stored, dict) and isinstance(stored.get("settings"), dict) else {}


def read() -> dict[str, Any]:
    stored = _stored()
    return stored["settings"] if stored.get("version") == VERSION else {}


def write(key: str, value: Any, was: Any = None) -> None:
    """`was` is the value that the page began from. Of a mapping, only the entries that it changed are written."""
    path = _path().resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path):
            stored = _stored()
            if stored.get("version", VERSION) != VERSION:
                raise LayerglassError(f"{path}: a newer layerglass wrote it; upgrade to change these settings")
            settings = stored.get("settings", {})
            settings[key] = _merged(settings.get(key), was, value)
            content = json.dumps({"version": VERSION, "settings": settings}, indent=1).encode()
            if len(content) > _LARGEST:
                raise LayerglassError("these settings are too large to keep")
            if not stored and path.exists():  # Perhaps a slip in an edit by hand.
                path.replace(path.with_name(f"{path.name}.damaged"))
            write_atomically(path, content)
    except OSError as error:
        raise LayerglassError(f"{path.parent}: {error.strerror}; settings last for this visit only") from error


def _merged(stored: Any, was: Any, value: Any) -> Any:
    if not all(isinstance(each, dict) for each in (stored, was, value)):
        return value
    kept = {name: entry for name, entry in stored.items() if name in value or name not in was}
    return kept | {name: entry for name, entry in value.items() if entry != was.get(name)}
