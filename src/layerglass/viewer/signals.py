"""Catches Ctrl-C and SIGTERM for a process that only serves."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Signals are noted, not raised: an exception inside an import can be lost, or leave the import lock held."""
    received: list[int] = []
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, lambda number, _: received.append(number)))
        yield received
