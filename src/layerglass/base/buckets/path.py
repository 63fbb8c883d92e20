"""`BucketPath`: the part of `pathlib.Path` that reading runs needs. s3fs makes the requests.

universal_pathlib would use s3fs's own listing. That fails on the second page of an OBS bucket, which has no
continuation token, and `iterdir` costs a request for each folder. Its errors also pass on the server's words, which
may quote an access key.

A look for news costs one listing for every 1,000 objects. A log that has grown costs its new bytes, and 4 kB to check
that it is the same log. An image or a tensor is fetched when it is shown, and a checkpoint's weights only to compare or
to resume. The server's own words are never shown, since they may quote a key.
"""

from __future__ import annotations

import dataclasses
import errno
import fnmatch
import io
import posixpath
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import BinaryIO, Literal, cast

from layerglass.base.buckets.listing import Bucket, bucket_named
from layerglass.base.buckets.service import Stat
from layerglass.base.errors import LayerglassError

_SMALLEST_REQUEST = 2048
_KEPT_PIECES = 3


@dataclasses.dataclass(frozen=True)
class BucketPath:
    root: str
    """As in "s3://bucket"."""
    key: str
    bucket: Bucket = dataclasses.field(compare=False, repr=False)

    @classmethod
    def parse(cls, url: str) -> BucketPath:
        scheme, _, rest = url.partition("://")
        scheme, (name, _, key) = scheme.lower(), rest.partition("/")
        # Neither message quotes the URL, which may hold a secret. One of Amazon's may have a slash in it.
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            raise LayerglassError(f"write a bucket's path as {scheme}://BUCKET/FOLDER, with keys in the environment")
        if re.search(r"\?.*=", key):
            raise LayerglassError(f"{scheme}://{name}: a path takes no query; put keys and endpoint in the environment")
        return cls(f"{scheme}://{name}", "", bucket_named(scheme, name)) / key

    def __str__(self) -> str:
        return f"{self.root}/{self.key}" if self.key else self.root

    def __truediv__(self, inner: str) -> BucketPath:
        return BucketPath(self.root, posixpath.normpath(f"/{self.key}/{inner}").lstrip("/"), self.bucket)

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.key)[1]

    @property
    def parent(self) -> BucketPath:
        return self / ".."

    def resolve(self) -> BucketPath:
        return self

    absolute = resolve

    def relative_to(self, above: object) -> PurePosixPath:
        return PurePosixPath(str(self)).relative_to(str(above))

    def is_dir(self) -> bool:
        return self.bucket.folder(self.key) is not None

    def is_file(self) -> bool:
        return self.bucket.stat(self.key) is not None

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self) -> Stat:
        if (stat := self.bucket.stat(self.key)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such object")
        return stat

    def iterdir(self) -> Iterator[BucketPath]:
        if (folder := self.bucket.folder(self.key)) is None:
            raise FileNotFoundError(errno.ENOENT, "No object lies there")
        return (self / name for name in folder)

    def glob(self, pattern: str) -> Iterator[BucketPath]:
        return (self / name for name in self.bucket.folder(self.key) or () if fnmatch.fnmatchcase(name, pattern))

    def open(self, mode: Literal["rb"], buffering: int = -1) -> BinaryIO:
        return cast(BinaryIO, _Object(self, self.stat().st_size))

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()


class _Object(io.RawIOBase):
    """Fetches ranges, with next to no reading ahead. Readers go back to both ends of what they scanned, so the last
    few pieces are kept."""

    def __init__(self, path: BucketPath, size: int) -> None:
        self._path, self._size, self._at = path, size, 0
        self._pieces: list[tuple[int, bytes]] = []

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        end = self._size if size is None or size < 0 else min(self._at + size, self._size)
        parts = []
        while self._at < end:
            start, data = self._piece(end)
            parts.append(data[self._at - start : end - start])
            self._at += len(parts[-1])
        return b"".join(parts)

    def _piece(self, end: int) -> tuple[int, bytes]:
        for start, data in self._pieces:
            if start <= self._at < start + len(data):
                return start, data
        end = min(max(end, self._at + _SMALLEST_REQUEST), self._size)
        data = self._path.bucket.service.read(self._path.key, self._at, end)
        if len(data) != end - self._at:
            raise OSError(errno.EIO, "The object has changed")
        self._pieces = [(self._at, data), *self._pieces[: _KEPT_PIECES - 1]]
        return self._pieces[0]
