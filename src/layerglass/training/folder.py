"""Follows the log files of one folder, and the attempts that they hold."""

from __future__ import annotations

from layerglass.base.buckets.service import BucketError
from layerglass.base.errors import LayerglassError
from layerglass.training.attempts import Attempt, attempts_of
from layerglass.training.discovery import files_of
from layerglass.training.launches import Launch, launches_of
from layerglass.training.logfiles import LogFile
from layerglass.training.storage import Location, one_listing, parallel_map


class RunFolder:
    def __init__(self, path: Location) -> None:
        self.path = path
        self.launches: list[Launch] = []
        self.attempts: list[Attempt] = []
        self.version = 0
        """Rises with each refresh that finds a change."""
        self._known: dict[Location, LogFile] = {}
        self._files: tuple[list[LogFile], list[LogFile]] = [], []
        self._owners: dict[str, Attempt] = {}
        self.refresh()

    @property
    def files(self) -> list[LogFile]:
        return list(dict.fromkeys(part.file for launch in self.launches for part in launch.parts))

    def attempt(self, part_id: str | None) -> Attempt:
        """The attempt that holds that part of a file, or else the latest. A folder with no log has an empty one."""
        return self._owners.get(part_id or "") or (self.attempts[-1] if self.attempts else Attempt([]))

    def refresh(self) -> None:
        with one_listing(self.path):
            try:
                logs, inner = files_of(self.path)
            except OSError as error:
                raise LayerglassError(f"{self.path}: {error.strerror}; check the path") from error
            self._known = {log[0]: self._known.get(log[0]) or LogFile(*log) for log in logs + inner}
            try:
                has_changed = any(parallel_map(self.path, LogFile.refresh, self._known.values()))
            except BucketError:  # Some files may have grown before it.
                self._regroup()
                raise
        own, extra = ([self._known[path] for path, _ in found] for found in (logs, inner))
        extra = [file for file in extra if file.reader == "tensorboard" and "config" in file.index.lineage]
        if has_changed or (own, extra) != self._files:
            self._files = own, extra
            self._regroup()

    def _regroup(self) -> None:
        self.launches = launches_of(*self._files)
        self.attempts = attempts_of(self.launches)
        self._owners = {
            part.id: each for each in self.attempts for segment in each.own for part in segment.launch.parts
        }
        self._owners |= {each.id: each for each in self.attempts}  # A rank that did not restart is in several.
        self.version += 1
