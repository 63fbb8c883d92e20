"""Runs Python in a child process, so that a library that crashes, hangs or prints cannot harm the caller."""

from __future__ import annotations

import contextlib
import marshal
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from layerglass.base.errors import LayerglassError

PARSER_TIMEOUT = 20
_PARSER_MEMORY, _PARSER_MEMORY_PER_BYTE = 2 * 2**30, 200

_Result = TypeVar("_Result")
_Task = Callable[[], object]


class ChildError(Exception):
    """The work in a child process failed."""


class CrashError(ChildError):
    """The child died or hung, and so gave no answer."""


def run_python(code: str, data: bytes = b"", folder: str | None = None) -> subprocess.CompletedProcess[bytes]:
    """Run `code` with `data` as its standard input. It imports nothing from its working `folder`."""
    return subprocess.run(python_command(code), input=data, capture_output=True, cwd=folder, check=False)


def python_command(code: str) -> list[str]:
    """Runs `code` so that a file in the working folder cannot stand in for a module."""
    if sys.version_info >= (3, 11):
        return [sys.executable, "-P", "-c", code]
    return [sys.executable, "-c", f"import sys; sys.path[:] = filter(None, sys.path)\n{code}"]


def last_error_line(child: subprocess.CompletedProcess[bytes]) -> str:
    return child.stderr.decode(errors="replace").strip().rpartition("\n")[2]


class Worker:
    """A child process that starts quickly and calls one function at a time. After a crash, a new one starts."""

    def __init__(self, most_memory: int = 0) -> None:
        """`most_memory` is in bytes, and 0 is no limit. Only Linux enforces it."""
        self._most_memory = most_memory
        self._child: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        if self._child is None:
            # The current folder may hold a stranger's files, so nothing is imported from it.
            script, folders = Path(__file__).with_name("worker_main.py"), filter(None, sys.path)
            command = [sys.executable, "-I", "-S", str(script), str(self._most_memory), *folders]
            try:
                pipe = subprocess.PIPE
                self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            except OSError as error:
                raise LayerglassError(f"{sys.executable} did not start ({error.strerror}); check Python") from error
        return self._child

    def call(
        self, function: Callable[..., _Result], *args: Any, timeout: float = 60, meanwhile: _Task | None = None
    ) -> _Result:
        """Call `function` in the child, and `meanwhile` here. An exception in the child becomes a ChildError.

        The child loads the function's file alone, so that file must not import layerglass. Arguments and results are
        plain values. Each megabyte of arguments adds a second to `timeout`.
        """
        child, request = self.start(), marshal.dumps((function.__globals__["__file__"], function.__name__, args))
        assert child.stdin and child.stdout
        with contextlib.suppress(OSError):  # If the child has ended, the missing reply shows that.
            child.stdin.write(len(request).to_bytes(8, "big") + request)
            child.stdin.flush()
        if meanwhile:
            meanwhile()
        timeout += len(request) / 1e6
        alarm, deadline = threading.Timer(timeout, child.kill), time.monotonic() + timeout
        alarm.start()
        try:
            worked, reply = marshal.loads(child.stdout.read(int.from_bytes(child.stdout.read(8), "big")))
        except (OSError, EOFError) as error:
            self.close()
            cause = "crashed on it" if time.monotonic() < deadline else f"did not finish in {timeout:.0f} s"
            raise CrashError(f"the library {cause}") from error
        finally:
            alarm.cancel()
        if not worked:
            raise ChildError(reply)
        return reply

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with contextlib.suppress(OSError), child:
                child.kill()


def call_once(parser: Callable[..., _Result], data: bytes | str, *args: Any, meanwhile: _Task | None = None) -> _Result:
    """Call a parser in a worker with limited memory, since a small file can ask for more than the machine has."""
    with contextlib.closing(Worker(_PARSER_MEMORY + _PARSER_MEMORY_PER_BYTE * len(data))) as worker:
        try:
            worker.start()
        except LayerglassError as error:
            raise ChildError(str(error)) from error
        return worker.call(parser, data, *args, timeout=PARSER_TIMEOUT, meanwhile=meanwhile)


def kernel_threads() -> int:
    """How many threads a runtime may compute with."""
    import psutil

    threads = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(threads), 1) if threads.isdecimal() else psutil.cpu_count(logical=False) or 1
