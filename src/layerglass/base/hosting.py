"""Keeps the objects of a native library in a child process, so that a crash costs one answer and not the program.

`processes.Worker` is for one quick call with plain values. A `Host` is for a runtime: its objects live from call to
call, and arrays go both ways.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import itertools
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from typing import IO, Any

from layerglass.base.channel import Channel, shared_memory
from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.processes import ChildError, CrashError, python_command

_PIPE_BYTES = 1 << 20
_LAST_WORDS = 2000
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""A run that keeps all its tensors would otherwise spend half its time in page faults."""
_PRELOAD = "import contextlib, ctypes\nwith contextlib.suppress(OSError): ctypes.CDLL({!a})\n"
_SERVE = "import sys; sys.path[:] = sys.argv[2:]; from layerglass.base.hosting import _serve; _serve(sys.argv[1])"


class Host:
    """One child process for all the models of a runtime. It starts when it is needed, and again after a crash."""

    def __init__(self, library: str, preload: str | None = None) -> None:
        """`library` is its name in messages. `preload` is a shared library to load before any other, if it loads."""
        self.library = library
        self._code = _PRELOAD.format(preload) + _SERVE if preload else _SERVE
        self._child: subprocess.Popen[bytes] | None = None
        self._channel: Channel | None = None
        self._log: IO[bytes] | None = None
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._keys = itertools.count()
        self._made: set[int] = set()
        self._dropped: list[int] = []
        atexit.register(self.close)

    def make(self, maker: str, *arguments: Any) -> Hosted:
        """`maker` is a class or a function, as "module:name". Only the child imports it, at the first call."""
        hosted = Hosted(self, next(self._keys), maker, arguments)
        weakref.finalize(hosted, self._dropped.append, hosted.key)
        return hosted

    def call(self, hosted: Hosted, method: str, arguments: tuple[Any, ...]) -> Any:
        with self._lock:
            child = self._started()
            assert self._channel
            recipe = None if hosted.key in self._made else (hosted.maker, hosted.arguments)
            dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
            self._made.difference_update(dropped)
            try:
                self._channel.send((dropped, hosted.key, recipe, method, arguments))
                exists, failure, reply = self._channel.receive()
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                raise CrashError(self._cause_of_death(child)) from error
            except BaseException:  # After Ctrl-C, the next call would get this one's reply.
                self.close()
                raise
            if exists:
                self._made.add(hosted.key)
        if failure:
            raise failure(reply)
        return reply

    def _started(self) -> subprocess.Popen[bytes]:
        if self._child is not None and (self._owner != os.getpid() or self._child.poll() is not None):
            self.close()
        if self._child is None:
            self._owner, self._log = os.getpid(), tempfile.TemporaryFile(prefix="layerglass-")  # noqa: SIM115
            try:
                with shared_memory() as shared:
                    # The current folder may hold a stranger's files, so nothing is imported from it.
                    command = [*python_command(self._code), str(shared or ""), *filter(None, sys.path)]
                    pipe, passed = subprocess.PIPE, [shared] if shared else []
                    self._child = subprocess.Popen(
                        command,
                        stdin=pipe,
                        stdout=pipe,
                        stderr=self._log,
                        pass_fds=passed,
                        env={**_HUGE_PAGES, **os.environ},
                    )
                    assert self._child.stdin and self._child.stdout
                    self._channel = Channel(self._child.stdout, self._child.stdin, shared)
            except OSError as error:
                self.close()
                raise LayerglassError(f"{sys.executable} did not start ({error.strerror}); check Python") from error
        return self._child

    def _cause_of_death(self, child: subprocess.Popen[bytes]) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(5)
        assert self._log
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LAST_WORDS, 0))
        words, code = self._log.read().decode(errors="replace").strip().rpartition("\n")[2], child.returncode or 0
        self.close()
        words = re.sub(r"^\S*/(?=\S+:\d+:)", "", words)  # A failed assertion starts with the path of its build.
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return f"{self.library} crashed ({how}{f'; its last message was: {one_line(words, 160)}' if words else ''})"

    def close(self) -> None:
        child, self._child, self._channel = self._child, None, None
        self._made.clear()
        if child is not None and self._owner == os.getpid():  # A fork must leave its parent's child alone.
            with contextlib.suppress(OSError), child:
                child.kill()
        if self._log:
            self._log.close()


class Hosted:
    """An object in the child. After a crash it is made anew from its arguments, so whatever else it held is lost."""

    def __init__(self, host: Host, key: int, maker: str, arguments: tuple[Any, ...]) -> None:
        self.host, self.key, self.maker, self.arguments = host, key, maker, arguments

    def call(self, method: str, *arguments: Any) -> Any:
        """Raises CrashError if the child dies, and ChildError with the text of any exception in it.

        A LayerglassError or a MemoryError comes back as it is.
        """
        return self.host.call(self, method, arguments)


def _serve(shared: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the library prints must not get among the replies.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
    if sys.platform == "linux":
        import fcntl
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold the user's model.
        for pipe in (sys.stdin, replies):
            with contextlib.suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    objects: dict[int, Any] = {}
    channel = Channel(sys.stdin.buffer, replies, int(shared) if shared else None)
    with contextlib.suppress(EOFError):
        while True:
            channel.send(_answer(objects, *channel.receive()))


def _answer(
    objects: dict[int, Any], dropped: list[int], key: int, recipe: Any, method: str, arguments: tuple[Any, ...]
) -> tuple[bool, type[Exception] | None, Any]:
    for other in dropped:
        objects.pop(other, None)
    try:
        if recipe:
            module, _, name = recipe[0].partition(":")
            objects[key] = getattr(importlib.import_module(module), name)(*recipe[1])
        return True, None, getattr(objects[key], method)(*arguments)
    except Exception as error:
        kind = next((kind for kind in (LayerglassError, MemoryError) if isinstance(error, kind)), ChildError)
        return key in objects, kind, str(error) or type(error).__name__


def _end_with(parent: int) -> None:
    """A parent that is killed cannot end a child that is busy."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
