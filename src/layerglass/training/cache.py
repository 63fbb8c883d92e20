"""Keeps the index of each large log in the user's cache folder, as an Arrow file that is mapped and not read.

Nothing is written beside the logs, which may be someone else's. A cache that cannot be used is ignored.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
from pathlib import Path

import platformdirs

from layerglass.base.errors import LayerglassError
from layerglass.base.files import write_atomically
from layerglass.formats.logs.index import Index, Points
from layerglass.training.storage import Location

_VERSION = 2  # Raise it whenever a reader would index the same file differently.
_SMALLEST_LOG = 256 * 2**10
_LARGEST_CACHE = 2 * 2**30
_FIELDS = ("offset", "restarts", "lineage", "state", "skipped")


def folder() -> Path | None:
    """None if the user has turned the cache off."""
    named = os.environ.get("LAYERGLASS_CACHE", platformdirs.user_cache_dir("layerglass"))
    return Path(named) if named else None


def is_worthwhile(scanned: int, cached: int) -> bool:
    """A growing log is stored again only when it has grown by a good part."""
    return scanned - cached > max(_SMALLEST_LOG, cached // 4)


def read(log: Location, size: int) -> tuple[Index, int] | None:
    """The index of the log's start, and the fingerprint of that start."""
    if size <= _SMALLEST_LOG or (path := _path_for(log)) is None:
        return None
    import pyarrow as pa  # Slow to import, and small logs of other tools never need it.

    from layerglass.formats.logs.native import as_numpy

    try:
        with pa.memory_map(str(path)) as mapped:
            reader = pa.ipc.open_file(mapped)
            stored = json.loads(reader.schema.metadata[b"index"])
            index = Index(**{name: stored[name] for name in _FIELDS})
            for at, (kind, tag) in enumerate(stored["keys"]):
                batch = reader.get_batch(at)
                batch.validate()
                index.series[kind, tag] = [Points(*map(as_numpy, batch.columns))]
        return index, stored["fingerprint"]
    except (OSError, ValueError, TypeError, LookupError, pa.ArrowException):
        return None


def write(log: Location, index: Index, fingerprint: int) -> None:
    if (path := _path_for(log)) is None:
        return
    import pyarrow as pa

    from layerglass.formats.logs.native import as_arrow

    stored = {name: getattr(index, name) for name in _FIELDS} | {"keys": list(index.series), "fingerprint": fingerprint}
    types = pa.int64(), pa.float64(), pa.float64(), pa.int64()
    schema = pa.schema(zip(Points._fields, types, strict=True), {"index": json.dumps(stored)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, schema) as writer:
        for key in index.series:
            writer.write_batch(pa.record_batch(list(map(as_arrow, index.points(key))), schema))
    with contextlib.suppress(OSError, LayerglassError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _prune(path.parent)
        write_atomically(path, sink.getvalue())


def _path_for(log: Location) -> Path | None:
    name = hashlib.sha256(os.fsencode(str(log.resolve()))).hexdigest()[:32]
    return None if (root := folder()) is None else root / "log-indexes" / f"{name}.{_VERSION}.arrow"


@functools.cache
def _prune(folder: Path) -> None:
    """Deletes the oldest indexes beyond the size limit, once in a process."""
    total = 0
    for path in sorted(folder.glob("*.arrow"), key=lambda path: -path.stat().st_mtime):
        total += path.stat().st_size
        if total > _LARGEST_CACHE:
            path.unlink(missing_ok=True)
