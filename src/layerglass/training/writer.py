"""One process's log file. Rows wait in memory, and a thread appends them a few times a second."""

from __future__ import annotations

import collections
import itertools
import math
import os
import secrets
import threading
import time
from pathlib import Path
from typing import Any

from layerglass.base.warn_once import Warner
from layerglass.formats.logs import native
from layerglass.formats.logs.native import WIDTH
from layerglass.training.environment import HEARTBEAT

_INTERVAL = 0.25
_SYNC_INTERVAL = 30.0
_MOST_ROWS = 16_384
_MOST_BYTES = 8 * 2**20
_MOST_HELD = 64 * 2**20  # While the disk refuses, this much waits for it.


class Writer:
    def __init__(self, folder: Path, rank: int, warner: Warner) -> None:
        self.cells: list[Any] = []
        """Rows, laid end to end. A tuple kept for each would cost more in garbage collection than all the rest."""
        self.path = folder / f"layerglass.{time.time_ns():020d}.rank{rank}.{secrets.token_hex(4)}.arrows"
        self._warner = warner
        self._held = collections.deque([native.header()])
        self._written = 0  # Of the first held piece.
        self._file: int | None = None
        self._lock = threading.RLock()  # A signal handler may close the run in the middle of a flush.
        self._stopped = threading.Event()
        self._beat = self._synced = time.monotonic()
        threading.Thread(target=self._work, name="layerglass", daemon=True).start()

    def flush(self, durably: bool = False) -> None:
        with self._lock, self._warner.shielding(f"write the log in {self.path.parent}"):
            self._encode()
            self._write()
            if durably and self._file is not None:
                self._synced = time.monotonic()
                os.fsync(self._file)

    def close(self) -> None:
        self._stopped.set()
        with self._lock:
            self.flush(durably=True)
            file, self._file = self._file, None
            self._held.clear()
            if file is not None:
                with self._warner.shielding(f"write the log in {self.path.parent}"):
                    os.close(file)

    def _work(self) -> None:
        while not self._stopped.wait(_INTERVAL):
            now = time.monotonic()
            if self.cells:
                self._beat = now
            elif now - self._beat > HEARTBEAT and not self._held:
                self.cells.extend(("heartbeat", "", 0, time.time(), math.nan, b""))
            if self.cells or self._held:
                self.flush(durably=now - self._synced > _SYNC_INTERVAL)

    def _encode(self) -> None:
        left = len(self.cells) // WIDTH
        while left:
            batch = self.cells[: WIDTH * min(left, _MOST_ROWS)]
            kinds, data = batch[::WIDTH], batch[WIDTH - 1 :: WIDTH]
            count = len(kinds)
            if any(data):
                sizes = itertools.accumulate(map(len, data))
                count = next((at + 1 for at, size in enumerate(sizes) if size > _MOST_BYTES), count)
                if "restart" in kinds[1:count]:  # Readers divide a log between batches, so it starts one.
                    count = kinds.index("restart", 1)
                del batch[WIDTH * count :]
            del self.cells[: WIDTH * count]
            left -= count
            if sum(map(len, self._held)) > _MOST_HELD:
                self._write_or_drop(left)
            self._held.append(native.encode(batch))

    def _write_or_drop(self, rows: int) -> None:
        try:
            self._write()
        except OSError:
            del self.cells[: WIDTH * rows]
            raise

    def _write(self) -> None:
        """After a short write it goes on from the same byte, so a disk that frees up leaves no damage."""
        while self._held:
            if self._file is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
                self._file = os.open(self.path, flags, 0o666)
            self._written += os.write(self._file, memoryview(self._held[0])[self._written :])
            if self._written == len(self._held[0]):
                self._held.popleft()
                self._written = 0
