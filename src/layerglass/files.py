"""Writing results: atomically, and as strict JSON."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

from layerglass.errors import LayerglassError


def write_atomically(path: Path, content: bytes, mode: int | None = None) -> None:
    """Replace `path` in one step, so that a failed write leaves what was there."""
    partial = path.parent / f".{os.urandom(8).hex()}.partial"  # Short, and another one in each thread.
    try:
        try:
            if mode is not None:
                partial.touch(mode)
                partial.chmod(mode)  # Whatever the umask took away.
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise LayerglassError(f"{path}: cannot write it ({error.strerror}); choose another path") from error


def strict(data: Any) -> Any:
    """`data` as plain JSON values, with non-finite numbers as "nan", "inf" and "-inf"."""
    if isinstance(data, float):
        return data if math.isfinite(data) else str(data)
    if isinstance(data, dict):
        return {key: strict(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [strict(value) for value in data]
    return data


def to_json(data: Any) -> str:
    return json.dumps(strict(data), allow_nan=False)
