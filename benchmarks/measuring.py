"""Runs commands and peers, and measures their wall time and peak memory."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    output: str
    cpu_seconds: float = 0.0

    @property
    def lines(self) -> int:
        return self.output.count("\n")

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


def run_once(command: Sequence[object], status: int = 0) -> Cost:
    """Stops the benchmark unless the command exits with `status`."""
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as child:
        output = child.stdout.read()
        _, ended, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(ended) != status:
        sys.exit(f"failed: {command}\n{output[-2000:]}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(time.perf_counter() - start, peak / 1e6, output, usage.ru_utime + usage.ru_stime)


def in_another_process(function: Callable[..., None], *arguments: object) -> None:
    """A child's peak memory starts at its parent's, so the process that measures has to stay small."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"failed: {function.__name__}")


def print_table(cases: Iterable[tuple[str, str, str, bool]]) -> int:
    """Takes each case's name, result and target, and whether that is met. Returns the exit status."""
    print("| Case | Result | Target | Met |\n|---|---|---|---|")
    missed = False
    for name, result, target, met in cases:
        print(f"| {name} | {result} | {target} | {'yes' if met else 'NO'} |", flush=True)
        missed |= not met
    return int(missed)


def install(environment: Path, requirements: Sequence[str]) -> None:
    """Into an environment of their own. An installation that was interrupted is taken up again."""
    if not (done := environment / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin" / "python", "-m", "pip", "install", "--quiet", *requirements], check=True)
        done.touch()


@contextlib.contextmanager
def stepper(words: Sequence[str]) -> Iterator[Callable[[], float]]:
    """A function that times one step of a process, which takes a step for each line it reads and prints the time."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(words, stderr=log, **pipes) as process:

        def step() -> float:
            with contextlib.suppress(BrokenPipeError):
                print(file=process.stdin, flush=True)
            if answer := process.stdout.readline():
                return float(answer)
            log.seek(0)
            raise SystemExit(log.read())

        yield step
