"""The near end of the child process: one call at a time, and a new child after a crash."""

from __future__ import annotations

import contextlib
import marshal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.formats.onnx.native import NativeError


class CrashError(NativeError):
    """The library died or hung, and so gave no answer."""


class Worker:
    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        if self._child is None:
            # The current folder may hold a stranger's files, so nothing is imported from it.
            folders = [folder for folder in sys.path if folder]
            command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("child.py")), *folders]
            try:
                pipe = subprocess.PIPE
                self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            except OSError as error:
                raise LayerglassError(f"{sys.executable} did not start ({error.strerror}); check Python") from error
        return self._child

    def call(self, task: str, *arguments: Any, patience: float = 60) -> Any:
        """Run a function of child.py. Its exception comes back as a NativeError."""
        child, request = self.start(), marshal.dumps((task, arguments))
        assert child.stdin and child.stdout
        alarm = threading.Timer(patience + len(request) / 1e6, child.kill)
        alarm.start()
        try:
            child.stdin.write(len(request).to_bytes(8) + request)
            child.stdin.flush()
            worked, reply = marshal.loads(child.stdout.read(int.from_bytes(child.stdout.read(8))))
        except (OSError, EOFError) as error:
            self.close()
            raise CrashError("the library crashed or hung on it") from error
        finally:
            alarm.cancel()
        if not worked:
            raise NativeError(reply)
        return reply

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with contextlib.suppress(OSError), child:
                child.kill()
