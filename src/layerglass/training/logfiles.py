"""Finds log files by their names, and follows each as it grows."""

from __future__ import annotations

import importlib
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from layerglass.base.buckets.service import BucketError
from layerglass.base.errors import LayerglassError, one_line
from layerglass.formats.logs.index import Index
from layerglass.training import cache
from layerglass.training.storage import MALFORMED, Location

_BLOCK = 4 * 2**20
_FINGERPRINT_BYTES = 512
_DAMAGE = (DecodeError, *MALFORMED)
_OURS = re.compile(r"layerglass\.(\d+)\.rank(\d+)\.\w+\.arrows")
_MINDSPORE = re.compile(r"summary\.\d+")
_MAYBE_SAMEDIFF = ("", ".bin", ".fb", ".log", ".ui", ".dat")


def format_of(path: Location, named_by_user: bool = False) -> str | None:
    """The module of `formats.logs` that reads the file."""
    name = path.name
    if name.startswith(".") or name.endswith((".profile-empty", ".sagemaker-uploaded")):
        return None
    if _OURS.fullmatch(name):
        return "native"
    if "tfevents" in name:
        return "tensorboard"
    if _MINDSPORE.search(name) and not name.endswith((".json", ".txt", ".csv", "_explain")):
        return "mindspore_lineage" if name.endswith("_lineage") else "mindspore"
    # In a bucket, each look at a file's contents would be a request.
    if (named_by_user or (isinstance(path, Path) and path.suffix.lower() in _MAYBE_SAMEDIFF)) and path.is_file():
        try:
            with path.open("rb", buffering=0) as file:
                start = file.read(64)
        except OSError:
            return None
        if start.startswith(b"\0\0\0") and _module("samediff").recognizes(start):
            return "samediff"
    return None


def in_written_order(path: Location) -> list[Any]:
    """Names hold a time, a process number and a counter, which have to be compared as numbers."""
    name = re.sub(r"^.*(tfevents|summary)\.", "", path.name)
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]


def _time_in(path: Location) -> float:
    return float(next(iter(in_written_order(path)[1:2]), 0))


class LogFile:
    def __init__(self, path: Location, reader: str) -> None:
        self.path = path
        self.reader = reader
        ours = _OURS.fullmatch(path.name)
        self.started, self.rank = (int(ours[1]) / 1e9, int(ours[2])) if ours else (_time_in(path), 0)
        self.index = Index()
        self.size = 0
        self.modified = 0.0
        self.problem: str | None = None
        self._fingerprint = self._cached = 0

    def refresh(self) -> bool:
        """Scan what is new. Returns whether anything may have changed."""
        try:
            status = self.path.stat()
            if (status.st_size, status.st_mtime) == (self.size, self.modified) and self.problem is None:
                return False
            with self.path.open("rb") as file:
                self._catch_up(file, status.st_size)
            self.size, self.modified, self.problem = status.st_size, status.st_mtime, None
        except BucketError:
            raise
        except OSError as error:
            self.problem = error.strerror or one_line(error)
        except (LayerglassError, *_DAMAGE) as error:
            self.index, self.problem = Index(), one_line(error)
        return True

    def load(self, place: int, position: int, kind: str) -> Any:
        try:
            with self.path.open("rb") as file:
                return _module(self.reader).load(file, place, position, kind)
        except OSError as error:
            raise LayerglassError(f"{self.path}: {error.strerror}; read the run again") from error
        except _DAMAGE as error:
            raise LayerglassError(f"{self.path}: the {kind} at byte {place} is damaged ({one_line(error)})") from error

    def _catch_up(self, file: BinaryIO, size: int) -> None:
        if not self.index.offset and (found := cache.read(self.path, size)) is not None:
            self.index, self._fingerprint = found
            self._cached = self.index.offset
        if self.index.offset and self._fingerprint != _fingerprint_of(
            file, self.index.offset
        ):  # Another file has taken its name.
            self.index, self._cached = Index(), 0
        wanted = _BLOCK
        while (left := size - self.index.offset) > 0:
            file.seek(self.index.offset)
            used = _module(self.reader).scan(file.read(min(wanted, left)), self.index)
            self.index.advance(used)
            self._fingerprint = _fingerprint_of(
                file, self.index.offset
            )  # At each block, since a bucket may fail before the next.
            if wanted >= left:
                break
            wanted = _BLOCK if used else wanted * 4  # One record is longer than the block.
        if cache.is_worthwhile(self.index.offset, self._cached):
            cache.write(self.path, self.index, self._fingerprint)
            self._cached = self.index.offset


def files_in(folder: Location) -> tuple[list[tuple[Location, str]], list[Location]]:
    """A folder's log files with their formats, in the order in which they were started, and its subfolders."""
    logs, folders = [], []
    entries: Iterable[Any] = os.scandir(folder) if isinstance(folder, Path) else folder.iterdir()
    for entry in list(entries):
        if entry.is_dir():
            folders.append(folder / entry.name)
        elif (reader := format_of(path := folder / entry.name)) is not None and entry.is_file():
            logs.append((path, reader))
    return sorted(logs, key=lambda log: in_written_order(log[0])), sorted(folders, key=_by_numbers)


def _by_numbers(folder: Location) -> list[Any]:
    """So that "run9" comes before "run10", and "lr0.05" before "lr0.1"."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", folder.name)
    return [float(part) if at % 2 else part for at, part in enumerate(parts)]


def _fingerprint_of(file: BinaryIO, offset: int) -> int:
    """Both ends of what was scanned hold times and checksums, so no other log has the same."""
    file.seek(0)
    fingerprint = zlib.crc32(file.read(min(offset, _FINGERPRINT_BYTES)))
    file.seek(max(offset - _FINGERPRINT_BYTES, 0))
    return zlib.crc32(file.read(min(offset, _FINGERPRINT_BYTES)), fingerprint)


def _module(reader: str) -> ModuleType:
    return importlib.import_module(f"layerglass.formats.logs.{reader}")
