"""The list's rows for one run folder, one for each attempt. Logs are read only when a row is stale or is opened."""

from __future__ import annotations

import collections
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from layerglass.base.buckets.service import BucketError
from layerglass.base.errors import LayerglassError, one_line
from layerglass.training.discovery import RunFiles, files_of
from layerglass.training.log import RunLog
from layerglass.training.storage import Location, one_listing
from layerglass.viewer.dashboard import notes
from layerglass.viewer.dashboard.histograms import HistogramRanges
from layerglass.viewer.dashboard.summaries import Row, digest, summarize, unreadable

_LIVE_SECONDS = 600
_PAUSE_FACTOR = 5  # A long run is summarized for at most a sixth of the time.


class FolderRows:
    def __init__(self, name: str, path: Location, holds: Callable[[Path], bool]) -> None:
        self.name, self.path = name, path
        self.rows: list[Row] = []
        """One for each attempt, the oldest first."""
        self.notes: dict[str, Any] = {}
        self.signature: str | None = None
        """The names, sizes and times of the files that the rows were made from. None if the rows must not be cached."""
        self.id = digest(str(path))
        self.histograms: dict[tuple[str, str], HistogramRanges] = collections.defaultdict(HistogramRanges)
        """By an attempt's key and a tag. They are used while that attempt is opened."""
        self._holds = holds
        self._log: RunLog | None = None
        self._lock = threading.RLock()
        self._grew = self._paused_until = -float("inf")

    @property
    def is_live(self) -> bool:
        """Other tools' runs have no status, so those count as live for a while after they have grown."""
        statuses = {row["status"] for row in self.rows}
        return "running" in statuses or ("unknown" in statuses and time.monotonic() - self._grew < _LIVE_SECONDS)

    @contextlib.contextmanager
    def opened(self, key: str) -> Iterator[RunLog]:
        """The attempt with that key. A folder's attempts share its files, and serve one thread at a time."""
        with self._lock:
            if self._log is None:
                self._log = self._open()
            found = [attempt for attempt in self._log.attempts() if attempt.attempt_id == key]
            if key and not found:
                raise LayerglassError(f"{self.name} no longer has this attempt; its log may have been deleted")
            yield found[0] if found else self._log

    def update(self, files: RunFiles | None = None, cached: tuple[str, list[Row]] | None = None) -> bool:
        """Returns whether anything changed."""
        if time.monotonic() < self._paused_until:
            return False
        with self._lock:
            before, started = (self.rows, self.signature), time.thread_time()
            try:
                self._catch_up(files_of(self.path) if files is None else files, cached)
            except BucketError:  # An outage is the whole bucket's, and what was read stays.
                raise
            except (LayerglassError, OSError) as error:
                self._fail(str(error) if isinstance(error, LayerglassError) else f"{self.path}: {error.strerror}")
            except Exception as error:  # One odd run must not cost the list.
                logging.getLogger("layerglass").exception("cannot summarize %s", self.path)
                self._fail(f"{self.path}: layerglass failed on it ({one_line(error)}); please report it")
            self._paused_until = time.monotonic() + _PAUSE_FACTOR * (time.thread_time() - started) * bool(before[0])
            return before != (self.rows, self.signature)

    def update_notes(self) -> bool:
        with self._lock:
            before = self.notes
            try:
                self.notes = notes.read_notes(self.path)
            except (LayerglassError, OSError) as error:
                self.notes = {"note": "", "tags": [], "problem": one_line(error)}
            return self.notes != before

    def _open(self) -> RunLog:
        try:
            with one_listing(self.path):
                self._confine(files_of(self.path))
                return RunLog(self.path, self.name)
        except OSError as error:
            raise LayerglassError(f"{self.path}: {error.strerror}; it may have been moved or deleted") from error

    def _catch_up(self, files: RunFiles, cached: tuple[str, list[Row]] | None) -> None:
        signature = " ".join(f"{file.name}:{(got := file.stat()).st_size}:{got.st_mtime}" for file in files.paths())
        if signature == self.signature:
            if self._log is not None and any(row["status"] == "running" for row in self.rows):
                self._summarize(self._log, self.rows)  # A killed process writes nothing more.
            return
        self._confine(files)
        if self.rows:
            self._grew = time.monotonic()
        if not self.rows and cached is not None and cached[0] == signature:
            self.rows = cached[1]
        else:
            if self._log is None:
                self._log = RunLog(self.path, self.name)
            else:
                self._log.refresh()
            self._summarize(self._log, self.rows[:-1])
        self.signature = signature

    def _summarize(self, log: RunLog, kept: list[Row]) -> None:
        """A row of `kept` serves again if its attempt's files have not changed."""
        known, rows = {(row["key"], row["signature"]): row for row in kept}, []
        for run in log.attempts() or [log]:
            signature, parent = digest(run.signature), run.parent
            row = known.get((run.attempt_id, signature)) or summarize(run)
            if not run.is_latest:  # Each would otherwise keep a copy of all the points that it inherited.
                run.free_memory()
            branch = parent and {"attempt": parent.attempt, "step": run.branched_at}
            rows.append(row | {"key": run.attempt_id, "signature": signature, "status": run.status, "parent": branch})
        self.rows = rows

    def _confine(self, files: RunFiles) -> None:
        for file in files.paths():
            if isinstance(file, Path) and not self._holds(file):
                raise LayerglassError(f"{file}: it leads outside the viewer's folders; name its target there too")

    def _fail(self, problem: str) -> None:
        self.rows, self.signature, self._log = [unreadable(problem)], None, None
