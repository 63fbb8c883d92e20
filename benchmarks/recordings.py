"""Times capturing beside msprobe, a large .vis beside json.load, and 8 ranks beside 80.

    python benchmarks/recordings.py --msprobe-python PYTHON [--turns N] [--repeats N]

PYTHON is the interpreter of an environment with mindstudio-probe, transformers and the same torch. Without it,
that part is skipped. It needs Linux, and the exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from measuring import stepper

BATCH = (8, 128)
WARM_UP = 2
Row = tuple[str, str, float, float]
"""What is measured, the figures, their ratio, and the largest ratio that meets the target."""


def minilm_step() -> tuple[Any, Callable[[], None]]:
    """all-MiniLM-L6-v2's architecture. The time does not depend on the weights, so none are downloaded."""
    import torch
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    model = BertModel(BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)).train()
    tokens = torch.randint(30000, BATCH)

    def step() -> None:
        model.zero_grad()
        model(input_ids=tokens).last_hidden_state.square().mean().backward()

    return model, step


def serve_steps(tool: str, level: str, folder: Path, clock: Callable[[], float]) -> None:
    """Runs a step for each line of standard input and answers with its time, writing included."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # msprobe prints.
    model, step = minilm_step()
    with contextlib.ExitStack() as stack:
        calls = [step]
        if tool == "msprobe":
            from msprobe.pytorch import PrecisionDebugger

            debugger = PrecisionDebugger(task="statistics", dump_path=str(folder), level=level)
            calls = [lambda: debugger.start(model=model), step, debugger.stop, debugger.step]
        elif tool == "layerglass":
            import layerglass

            calls = [step, stack.enter_context(layerglass.capture(model, folder, level, tensors=False)).step]
        for _ in sys.stdin:
            started = clock()
            for call in calls:
                call()
            print(clock() - started, file=answers)


def served(python: str, tool: str, level: str, folder: Path, cpu_time: bool) -> list[str]:
    """A process for each, since msprobe's patches would slow the plain steps in its own."""
    return [python, __file__, "--serve", tool, level, str(folder), *["--cpu-time"] * cpu_time]


def capturing(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    """All take turns, one step at a time, so that a slow spell of the machine falls on all alike."""
    sides = {"layerglass": (sys.executable, "module", "op"), "msprobe": (options.msprobe_python, "L0", "mix")}
    with contextlib.ExitStack() as stack:
        steps = {
            (tool, level): stack.enter_context(
                stepper(served(python, "none" if level == "plain" else tool, level, folder / level, options.cpu_time))
            )
            for tool, (python, *levels) in sides.items()
            for level in ("plain", *levels)
        }
        turns = [{key: step() for key, step in steps.items()} for _ in range(WARM_UP + options.turns)][WARM_UP:]

    def added(tool: str, level: str) -> float:
        return statistics.median(turn[tool, level] - turn[tool, "plain"] for turn in turns)

    plain = statistics.median(turn["layerglass", "plain"] for turn in turns)
    for level, their_level in (("module", "L0"), ("op", "mix")):
        ours, theirs = added("layerglass", level), added("msprobe", their_level)
        figures = f"adds {ours:.3f} s to a step of {plain:.2f} s; msprobe at {their_level} adds {theirs:.3f} s"
        yield f"capture, level {level}", figures, ours / theirs, 0.5


def cost(words: list[Any], options: argparse.Namespace) -> tuple[float, float]:
    """The best seconds and peak megabytes of a fresh process, imports included."""
    costs = []
    for _ in range(options.repeats):
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 1):
            raise SystemExit(f"failed: {words}")
        seconds = usage.ru_utime + usage.ru_stime if options.cpu_time else time.perf_counter() - started
        costs.append((seconds, usage.ru_maxrss / 1024))
    return min(costs)


def large_graph(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    path = folder / "large.vis"
    subprocess.run(
        [sys.executable, Path(__file__).with_name("big_vis.py"), path], check=True, stdout=subprocess.DEVNULL
    )
    theirs, _ = cost(["-c", "import json, sys; json.load(open(sys.argv[1]))", path], options)
    ours, _ = cost(["-m", "layerglass", "diff", path], options)
    yield "diff, .vis of 100,000 nodes", f"{ours:.2f} s; json.load {theirs:.2f} s", ours / theirs, 2.0


def many_ranks(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    """Each rank is a copy of one captured step. One process does the work, so that its memory is all there is."""
    with stepper(sys.executable, "layerglass", "op", folder / "one", options.cpu_time) as step:
        step()
    costs = []
    for count in (8, 80):
        run = folder / f"ranks{count}"
        for rank in range(count):
            home = shutil.copytree(folder / "one" / "rank0", run / f"rank{rank}")
            header = json.loads((home / "capture.json").read_text())
            (home / "capture.json").write_text(json.dumps({**header, "rank": rank}))
        costs.append(cost(["-m", "layerglass", "diff", run, run, "--step", 0, "--jobs", 1], options))
    (few, small), (many, large) = costs
    yield "diff, time from 8 ranks to 80", f"{few:.2f} s to {many:.2f} s", many / few, 10.0
    yield "diff, memory from 8 ranks to 80", f"{small:.0f} MB to {large:.0f} MB", large / small, 1.1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--msprobe-python")
    parser.add_argument("--turns", type=int, default=11, help="training steps timed for each tool and level")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each other command")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        tool, level, folder = options.serve
        clock = time.process_time if options.cpu_time else time.perf_counter
        serve_steps(tool, level, Path(folder), clock)
        return 0
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for part, possible in ((capturing, options.msprobe_python), (large_graph, 1), (many_ranks, 1)):
            if not possible:
                print(f"{part.__name__}: skipped; see --help")
            for name, figures, ratio, target in part(Path(folder), options) if possible else ():
                missed |= ratio > target
                print(
                    f"{name}: {figures}; ratio {ratio:.2f}, target {target}{', MISSED' * (ratio > target)}", flush=True
                )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
