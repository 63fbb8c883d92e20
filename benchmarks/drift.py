"""Times `layerglass capture -- COMMAND` beside msprobe on a training step, and gives the size of a capture.

    python benchmarks/drift.py --msprobe-python PYTHON [--turns N]

PYTHON is the interpreter of an environment with mindstudio-probe, transformers and the same torch. The exit status is
1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from measuring import stepper
from recordings import WARM_UP, minilm_step

TINY_STEPS = 200
NEVER = 10**9


def training_step(is_tiny: bool) -> tuple[Any, Callable[[], None]]:
    import torch

    if is_tiny:
        model = torch.nn.Linear(2, 2)

        def passes() -> None:
            model.zero_grad()
            model(torch.ones(2)).sum().backward()
    else:
        model, passes = minilm_step()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step() -> None:
        for _ in range(TINY_STEPS if is_tiny else 1):
            passes()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return model, step


def serve_steps(job: str, folder: str, clock: Callable[[], float]) -> None:
    """An ordinary training script, which runs a step for each line of its input and answers with its time."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # msprobe prints.
    model, step = training_step(job == "tiny")
    calls = [step]
    if job == "msprobe":
        from msprobe.pytorch import PrecisionDebugger

        debugger = PrecisionDebugger(task="statistics", dump_path=folder, level="L0")
        calls = [lambda: debugger.start(model=model), step, debugger.stop, debugger.step]
    for _ in sys.stdin:
        started = clock()
        for call in calls:
            call()
        print(clock() - started, file=answers)


def served(launch: list[Any], job: str, folder: Path, cpu_time: bool) -> list[str]:
    return [*map(str, launch), __file__, "--serve", job, str(folder), *["--cpu-time"] * cpu_time]


def captured(folder: Path, *options: Any) -> list[Any]:
    return [sys.executable, "-m", "layerglass", "capture", "-o", folder, *options, "--", sys.executable]


def times(jobs: dict[str, tuple[list[Any], str]], folder: Path, options: argparse.Namespace) -> list[dict[str, float]]:
    """All take turns, one step at a time, so that a slow spell of the machine falls on all alike."""
    with contextlib.ExitStack() as stack:
        steps = {
            name: stack.enter_context(stepper(served(*job, folder, options.cpu_time))) for name, job in jobs.items()
        }
        return [{name: step() for name, step in steps.items()} for _ in range(WARM_UP + options.turns)][WARM_UP:]


def added(turns: list[dict[str, float]], name: str, plain: str = "plain") -> float:
    return statistics.median(turn[name] - turn[plain] for turn in turns)


def measure(folder: Path, options: argparse.Namespace) -> bool:
    jobs = {
        "plain": ([sys.executable], "minilm"),
        "layerglass": (captured(folder / "statistics", "--statistics", "--steps", NEVER), "minilm"),
    }
    if options.msprobe_python:
        jobs |= {job: ([options.msprobe_python], job) for job in ("minilm", "msprobe")}
    turns = times(jobs, folder / "msprobe", options)
    plain, ours = statistics.median(turn["plain"] for turn in turns), added(turns, "layerglass")
    line, missed = f"a recorded step, statistics only: adds {ours:.3f} s to a step of {plain:.2f} s", False
    if options.msprobe_python:
        theirs = added(turns, "msprobe", "minilm")
        missed = ours / theirs > 1 / 3
        line += f"; msprobe at L0 adds {theirs:.3f} s; ratio {ours / theirs:.2f}, target 0.33{', MISSED' * missed}"
    print(line, flush=True)

    # The cost does not depend on the model, and it is far below the jitter of a large one's step.
    jobs = {"plain": ([sys.executable], "tiny"), "waiting": (captured(folder / "waiting", "--start", NEVER), "tiny")}
    cost = added(times(jobs, folder, options), "waiting") / TINY_STEPS
    is_slow = cost / plain > 0.01
    print(f"a step that is not recorded: adds {cost * 1e6:.0f} µs, {cost / plain:.3%} of that step; target 1%", end="")
    print(", MISSED" * is_slow, flush=True)

    with stepper(captured(folder / "tensors", "--steps", 1, "--keep-going"), "minilm", folder, False) as step:
        step()
    sizes = [sum(f.stat().st_size for f in folder.glob(f"{name}/rank0/step0.*")) for name in ("tensors", "statistics")]
    print(f"a step on disk: {sizes[0] / 1e6:.0f} MB with tensors, {sizes[1] / 1e6:.2f} MB with statistics only")
    return missed or is_slow


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--msprobe-python")
    parser.add_argument("--turns", type=int, default=15, help="training steps timed for each tool")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve_steps(*options.serve, time.process_time if options.cpu_time else time.perf_counter)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        return int(measure(Path(folder), options))


if __name__ == "__main__":
    sys.exit(main())
