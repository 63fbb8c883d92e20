"""Paths of runs, on a disk or in a bucket."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from layerglass.base.buckets.path import BucketPath
from layerglass.base.buckets.service import PARALLEL_REQUESTS
from layerglass.base.errors import LayerglassError

Location = Path | BucketPath
Named = str | os.PathLike[str] | BucketPath
"""A location as a user may give it."""

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)
"""What parsing a damaged file may raise."""

_URL = re.compile(r"([A-Za-z][\w+.-]+)://")
_COPIED_AT_ONCE = 32 * 2**20
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def locate(named: Named) -> Location:
    if isinstance(named, BucketPath):
        return named
    if not (url := _URL.match(text := os.fspath(named))):
        return Path(named).expanduser()
    if not is_remote(text):
        raise LayerglassError(f"{url[0]} cannot be read; give a folder, s3://BUCKET/FOLDER or obs://BUCKET/FOLDER")
    return BucketPath.parse(text)


def is_remote(named: Named) -> bool:
    return isinstance(named, BucketPath) or os.fspath(named).lower().startswith(("s3://", "obs://"))


def is_file(location: Location) -> bool:
    return os.path.isfile(location) if isinstance(location, Path) else location.is_file()  # noqa: PTH113 (long names)


def one_listing(named: Named) -> contextlib.AbstractContextManager[None]:
    """List a bucket's folder now, unless a block around this one did. A disk is always up to date."""
    location = locate(named) if is_remote(named) else None
    return location.bucket.listed(location.key) if isinstance(location, BucketPath) else contextlib.nullcontext()


def parallel_map(root: Location, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """`map`, on threads for a bucket, where the time goes into waiting."""
    items = list(items)
    if isinstance(root, Path) or len(items) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(PARALLEL_REQUESTS, "layerglass bucket") as pool:
        return list(pool.map(work, items))


@contextlib.contextmanager
def on_disk(location: Location) -> Iterator[Path]:
    """A local path for the file, for a library that opens files itself. A bucket's file is copied."""
    if isinstance(location, Path):
        yield location
        return
    with tempfile.TemporaryDirectory(prefix="layerglass-") as folder:
        copy = Path(folder, f"copy{location.suffix}")
        with location.open("rb") as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target, _COPIED_AT_ONCE)
        yield copy
