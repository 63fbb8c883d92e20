"""The runs below some folders, kept up to date for as long as a page asks and at no cost when none does."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from layerglass.base.errors import LayerglassError, one_line
from layerglass.training.discovery import find_runs, name_below
from layerglass.training.log import RunLog
from layerglass.training.storage import Location, is_remote, one_listing, parallel_map
from layerglass.viewer.dashboard.folder_rows import FolderRows
from layerglass.viewer.dashboard.summaries import CachedRows, Row, read_cached_rows, write_cached_rows

_IDLE_SHARE = 0.004
"""The share of a core that scans may take, and that polls may take, while they find nothing new."""

_SCAN_SECONDS, _BUCKET_SECONDS, _POLL_SECONDS, _LONGEST_WAIT = 1.0, 5.0, 0.5, 60.0


class ListedAttempt(NamedTuple):
    """An attempt's row, as it was last sent to the pages."""

    folder: FolderRows
    row: Row
    version: int
    """The catalog's version when the row last changed."""

    def opened(self) -> AbstractContextManager[RunLog]:
        return self.folder.opened(self.row["key"])


class _Root:
    def __init__(self, path: Location, prefix: str | None) -> None:
        self.path, self.prefix = path, prefix
        self.runs: dict[str, FolderRows] = {}
        self.shown: dict[str, list[ListedAttempt]] = {}
        """By the folder's name, once it has been read: the latest attempt, and then the others from the first."""
        self.problems: list[str] = []
        self.cached: CachedRows | None = None
        self.due = 0.0
        """When the next scan is due. It is 0 until the first has ended."""

    def name_of(self, run: Location) -> str:
        below = name_below(self.path, run)
        if self.prefix is not None:
            return _printable(self.prefix if below == "." else f"{self.prefix}/{below}")
        is_named_by_root = below == "." and self.path.name and not (self.path / self.path.name).is_dir()
        return _printable(self.path.name if is_named_by_root else below)


class RunCatalog:
    """A *scan* walks every folder. Between scans, a *poll* checks only the live runs."""

    def __init__(self, roots: Sequence[Location], holds: Callable[[Path], bool]) -> None:
        names = [root.name for root in roots]
        prefixes = [root.name if names.count(root.name) == 1 else str(root) for root in roots]
        self._roots = [_Root(root, prefixes[at] if len(roots) > 1 else None) for at, root in enumerate(roots)]
        self._holds = holds
        self._lock = threading.Lock()
        self._worker: threading.Thread | None = None
        # It starts from the time, so that an open page also follows a server that was started again.
        self._version = time.time_ns() // 1000
        self._poll_due = 0.0
        self._found: tuple[int, dict[str, ListedAttempt]] = 0, {}

    def find(self, name: str) -> ListedAttempt:
        """By its name, or by its row's `id`, which stays with it when a later attempt takes the name."""
        with self._lock:
            if self._found[0] != self._version:
                shown = self._shown()
                self._found = self._version, {each.row[key]: each for key in ("name", "id") for each in shown}
            if (found := self._found[1].get(name)) is not None:
                return found
        raise LayerglassError(f"no run is named {name!r}; it may have been moved or deleted")

    def follow(self, seconds: float) -> None:
        """Check for changes on another thread if that is due, and wait up to `seconds` for the result."""
        with self._lock:
            is_due = time.monotonic() >= min([self._poll_due, *(root.due for root in self._roots)])
            if self._worker is None or (is_due and not self._worker.is_alive()):
                self._worker = threading.Thread(target=self._update, name="layerglass runs", daemon=True)
                self._worker.start()
            worker = self._worker
        worker.join(seconds)

    def changes(self, since: int) -> dict[str, Any]:
        """If anything is newer than that version: every run's name, and the newer rows."""
        with self._lock:
            first = [root for root in self._roots if not root.due]
            found: dict[str, Any] = {
                "version": self._version,
                "unread": sum(len(root.runs) - len(root.shown) or 1 for root in first),
                "problems": [problem for root in self._roots for problem in root.problems],
            }
            if since != self._version:
                shown = self._shown()
                taken = {each.folder.path / inner for each in shown for inner in each.row["subfolders"]}
                found["names"] = [each.row["name"] for each in shown if each.folder.path not in taken]
                found["rows"] = [each.row | {"version": each.version} for each in shown if each.version > since]
            return found

    def announce(self, run: FolderRows) -> None:
        """Show the folder as it is now. A row that has not changed keeps its version, so no page loads it again."""
        with self._lock:
            for root in self._roots:
                if root.runs.get(run.name) is run and (rows := _named_rows(run, root.runs)):
                    self._version += 1
                    before = {each.row["id"]: each for each in root.shown.get(run.name, [])}
                    root.shown[run.name] = [
                        old
                        if (old := before.get(row["id"])) and old.row == row
                        else ListedAttempt(run, row, self._version)
                        for row in rows
                    ]

    def _shown(self) -> list[ListedAttempt]:
        return [each for root in self._roots for name in root.runs for each in root.shown.get(name, [])]

    def _update(self) -> None:
        for root in self._roots:
            if time.monotonic() >= root.due:
                cost = 0.0
                try:
                    with one_listing(root.path):
                        cost = self._scan(root)
                except (LayerglassError, OSError) as error:
                    root.problems = [one_line(error, 600)]
                finally:
                    root.due = _due(cost, _BUCKET_SECONDS if is_remote(root.path) else _SCAN_SECONDS)
        local = [run for root in self._roots if not is_remote(root.path) for run in root.runs.values()]
        self._poll_due = _due(sum(self._visit(run, run.update) for run in local if run.is_live), _POLL_SECONDS)

    def _scan(self, root: _Root) -> float:
        """Returns the processor time that did not go into reading changed runs."""
        started, outside = time.thread_time(), list[Path]()

        def follows(link: Path) -> bool:
            """No link is followed: what lies inside the viewer's folders is listed under its own name."""
            outside.extend([] if self._holds(link) else [link])
            return False

        found = {root.name_of(path): (path, files) for path, files in find_runs(root.path, follows)}
        runs = {name: root.runs.get(name) or FolderRows(name, path, self._holds) for name, (path, _) in found.items()}
        with self._lock:
            changed = runs.keys() ^ root.runs.keys()
            self._version += bool(changed)
            root.runs, root.shown = runs, {name: shown for name, shown in root.shown.items() if name in runs}
        for name in root.shown.keys() & {name.rpartition("@")[0] for name in changed}:
            self.announce(runs[name])  # A folder may have taken the name of one of its attempts.
        cost = time.thread_time() - started
        cached = read_cached_rows(str(root.path)) if root.cached is None else root.cached

        def visit(run: FolderRows) -> float:
            files, earlier = found[run.name][1], cached.get(run.name)
            return self._visit(run, lambda: run.update(files, earlier) | run.update_notes())

        cost += sum(parallel_map(root.path, visit, runs.values()))
        root.problems = _about_links(outside)
        settled = (run for run in runs.values() if not run.is_live and not any(row["problems"] for row in run.rows))
        root.cached = {run.name: (run.signature, run.rows) for run in settled if run.signature}
        if root.cached != cached:
            write_cached_rows(str(root.path), root.cached)
        return cost

    def _visit(self, run: FolderRows, update: Callable[[], bool]) -> float:
        """Returns the processor time, if it found nothing new."""
        started = time.thread_time()
        if update():
            self.announce(run)
            return 0.0
        return time.thread_time() - started


def _named_rows(run: FolderRows, folders: Container[str]) -> list[Row]:
    """The latest first. Where a folder is really named NAME@1, the attempt is NAME/@1."""
    rows, shared = run.rows, {"latest": run.name, "path": _printable(run.path), "notes": run.notes}
    named = []
    for number, row in enumerate(rows, 1):
        name = f"{run.name}{'/' * (f'{run.name}@{number}' in folders)}@{number}" if number < len(rows) else run.name
        named.append(row | shared | {"name": name, "id": f"{run.id}-{row['key']}", "attempt": number})
    return named[-1:] + named[:-1]


def _due(cost: float, shortest: float) -> float:
    return time.monotonic() + min(max(cost / _IDLE_SHARE, shortest), _LONGEST_WAIT)


def _about_links(links: list[Path]) -> list[str]:
    more = f" and {len(links) - 1} more" * (len(links) > 1)
    remedy = "to see any runs there, name its target on the command line too"
    return [f"{link}{more}: a link out of the viewer's folders is not followed; {remedy}" for link in links[-1:]]


def _printable(name: object) -> str:
    """A file's name need not be valid Unicode, but a link has to be."""
    return str(name).encode(errors="backslashreplace").decode()
