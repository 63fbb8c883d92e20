"""How many steps to time, and notes on what distorts the times: the profiler itself, and other processes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import psutil

from layerglass.base.printing import duration

_FEWEST, _MOST, _SECONDS = 3, 20, 2.0
_NOTABLE_OVERHEAD = 1.25
_BUSY = 0.4


def warm_up(timed_step: Callable[[], float]) -> float:
    """Returns the seconds of a step without the profiler."""
    times = [timed_step() for _ in range(2)][1:]
    while len(times) < 5 and sum(times) < _SECONDS / 4:
        times.append(timed_step())
    return statistics.median(times)


def step_count(seconds: float, asked: int | None) -> int:
    return asked or max(_FEWEST, min(_MOST, round(_SECONDS / max(seconds, 1e-6))))


def overhead_notes(plain: float | None, profiled: float) -> list[str]:
    if plain is None or profiled < _NOTABLE_OVERHEAD * plain:
        return []
    return [f"Without the profiler a step took {duration(plain)}. Its own work weighs most on small operators."]


class MachineLoad:
    """Measures other processes' use of the CPU. It makes a few operators look slow, and other ones each time."""

    def __init__(self) -> None:
        self._started, self._used = time.perf_counter(), self._used_by_others()

    def notes(self) -> list[str]:
        seconds = time.perf_counter() - self._started
        share = (self._used_by_others() - self._used) / seconds / (psutil.cpu_count() or 1)
        if share < _BUSY or seconds < 0.2:  # The system counts in hundredths of a second.
            return []
        return [f"Other processes used {min(share, 1):.0%} of the machine meanwhile, so the times are unreliable."]

    @staticmethod
    def _used_by_others() -> float:
        used = psutil.cpu_times()
        return used.user + used.system - time.process_time()
