"""Runs the comparisons of many steps and ranks: here, on this machine's other cores, or on a Dask cluster."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from layerglass.base.errors import LayerglassError, one_line, require

_WORTH_PROCESSES = 2.0
"""Seconds of work. Starting a process takes a good part of one."""
_CONNECT_SECONDS = 20
_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


def compare_steps(
    compare_step: Callable[[_Task], _Result],
    tasks: Sequence[_Task],
    scheduler: str | None,
    jobs: int | None,
    progress: Callable[[int, int], None],
) -> list[_Result]:
    """The results are in the order of the tasks."""
    results = []
    for result in _on_cluster(compare_step, tasks, scheduler) if scheduler else _locally(compare_step, tasks, jobs):
        results.append(result)
        progress(len(results), len(tasks))
    return results


def _locally(compare_step: Callable[[_Task], _Result], tasks: Sequence[_Task], jobs: int | None) -> Iterator[_Result]:
    started = time.perf_counter()
    yield from map(compare_step, tasks[:1])
    rest = tasks[1:]
    if jobs == 1 or len(rest) < 2 or (not jobs and (time.perf_counter() - started) * len(rest) < _WORTH_PROCESSES):
        yield from map(compare_step, rest)
        return
    # Unlike the standard pool, loky's neither forks a process that has threads nor runs the user's script again.
    import loky

    try:
        with loky.ProcessPoolExecutor(min(jobs or loky.cpu_count(), len(rest))) as pool:
            yield from pool.map(compare_step, rest)
    except loky.BrokenProcessPool as error:
        raise LayerglassError("a worker process was killed, perhaps for lack of memory; try --jobs 1") from error


def _on_cluster(compare_step: Callable[[_Task], _Result], tasks: Sequence[_Task], scheduler: str) -> Iterator[_Result]:
    """Dask gives the tasks of a worker that dies to another."""
    distributed = require("distributed", "dask", "--scheduler")
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise LayerglassError(f"--scheduler {scheduler}: cannot connect ({one_line(error)}); check it") from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
            futures = [client.submit(compare_step, task, pure=False) for task in tasks]
            yield from (future.result() for future in futures)
        except LayerglassError as error:
            raise LayerglassError(f"on a Dask worker: {error}") from error
        except Exception as error:  # Dask's failures share no base class.
            raise LayerglassError(
                f"--scheduler {scheduler}: {one_line(error)}; its workers need this layerglass, and the same paths"
            ) from error
