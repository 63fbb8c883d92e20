"""Messages between a process and its child, which take turns. Arrays go through shared memory, the rest by pipe."""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from layerglass.base.arrays import Array

SHARED_BYTES = 32 << 20
"""What does not fit takes the pipe, which is a few times slower."""
_HEADER = 8


@contextlib.contextmanager
def shared_memory() -> Iterator[int | None]:
    """A descriptor for both ends of a channel, or None if the system lacks `memfd_create` or refuses it.

    It is not in /dev/shm, which a container makes so small that writing there can kill the process.
    """
    with contextlib.ExitStack() as opened:
        try:
            file = opened.enter_context(os.fdopen(os.memfd_create("layerglass"), "wb"))
            file.truncate(SHARED_BYTES)
            descriptor = file.fileno()
        except (AttributeError, OSError):
            descriptor = None
        yield descriptor


class Channel:
    def __init__(self, reader: IO[bytes], writer: IO[bytes], shared: int | None) -> None:
        self._reader, self._writer = reader, writer
        self._shared = np.frombuffer(mmap.mmap(shared, SHARED_BYTES) if shared else b"", np.uint8)

    def send(self, message: object) -> None:
        room = self._shared

        def takes_the_pipe(buffer: pickle.PickleBuffer) -> bool:
            nonlocal room
            data = buffer.raw()
            if (end := _HEADER + data.nbytes) > room.size:
                return True
            room[:_HEADER], room[_HEADER:end] = memoryview(data.nbytes.to_bytes(_HEADER, "little")), data
            room = room[end:]
            return False

        pickle.dump(message, self._writer, 5, buffer_callback=takes_the_pipe)
        self._writer.flush()

    def receive(self) -> Any:
        return pickle.load(self._reader, buffers=self._buffers())

    def _buffers(self) -> Iterator[Array]:
        """Copies, since the next message overwrites them."""
        rest = self._shared
        while True:
            end = _HEADER + int.from_bytes(rest[:_HEADER].tobytes(), "little")
            yield rest[_HEADER:end].copy()
            rest = rest[end:]
