"""Runs the benchmarks, and writes their figures into docs/benchmarks.md.

    python benchmarks/everything.py [NAME]... [--peers FOLDER]

Sections that are not named keep their figures. Peers are installed under build/peers, each in its own environment.
The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import compileall
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from measuring import install

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "benchmarks.md"
PEERS = {
    "netron": ["netron==9.3.8"],
    "model-explorer": ["ai-edge-model-explorer==0.1.34", "model-explorer-onnx==0.4.2"],
    "tb-graph-ascend": ["tb-graph-ascend==8.3.2", "tensorboard"],
    "msprobe": ["mindstudio-probe==26.2.0", "torch==2.13.0", f"transformers=={version('transformers')}"],
    "polygraphy": ["polygraphy", *(f"{name}=={version(name)}" for name in ("onnx", "onnxruntime"))],
}


class Benchmark(NamedTuple):
    command: str
    peers: tuple[str, ...] = ()
    last_lines: int = 0
    """How much of its output goes on the page; 0 for all."""
    shown: str = ""
    """A pattern that those lines hold."""
    is_brief: bool = False
    """Of its table, only the cases that miss their target go on the page."""


BENCHMARKS = {
    "faults": Benchmark("benchmarks/score.py"),
    "sensitivity": Benchmark("benchmarks/sensitivity.py"),
    "zoo": Benchmark("benchmarks/zoo.py", last_lines=1),
    "margins": Benchmark("benchmarks/margins.py"),
    "advice": Benchmark("benchmarks/advice.py"),
    "diffing": Benchmark(
        "benchmarks/diffing.py --polygraphy {peers}/polygraphy/bin/polygraphy",
        ("polygraphy",),
    ),
    "generation": Benchmark("benchmarks/generation.py"),
    "gguf": Benchmark("benchmarks/gguf_smollm2.py"),
    "runtimes": Benchmark("benchmarks/runtimes.py"),
    "long-inputs": Benchmark("benchmarks/long_inputs.py"),
    "compiled": Benchmark("benchmarks/compiled.py"),
    "memory": Benchmark("benchmarks/memory.py"),
    "recordings": Benchmark(
        "benchmarks/recordings.py --msprobe-python {peers}/msprobe/bin/python",
        ("msprobe",),
    ),
    "drift": Benchmark("benchmarks/drift.py --msprobe-python {peers}/msprobe/bin/python", ("msprobe",)),
    "starting": Benchmark("benchmarks/starting.py"),
    "reading": Benchmark("benchmarks/reading.py"),
    "drawing": Benchmark("benchmarks/drawing.py"),
    "analysis": Benchmark("benchmarks/analysis.py", is_brief=True),
    "viewing": Benchmark("benchmarks/viewing.py --peers {peers}", ("netron", "model-explorer", "tb-graph-ascend")),
    "training": Benchmark("benchmarks/training.py"),
    "diagnoses": Benchmark("benchmarks/diagnoses.py", shown=r": \d+ of \d+$"),
    "crashes": Benchmark("benchmarks/crashes.py", last_lines=1),
    "dashboard": Benchmark("benchmarks/dashboard.py"),
    "growth": Benchmark("benchmarks/growth.py", is_brief=True),
}


def in_brief(lines: list[str]) -> list[str]:
    head, rule, *rows = (line for line in lines if line.startswith("|"))
    met = sum(row.endswith("| yes |") for row in rows)
    summary = f"| {met} other cases {'| ' * (head.count('|') - 2)}yes |"
    return [head, rule, *(row for row in rows if row.endswith("| NO |")), summary]


def publish(name: str, lines: list[str], failed: bool) -> None:
    """Tables go in as they are, and other output as text."""
    table = [line for line in lines if line.startswith("|")]
    body = "\n".join(table or ["```text", *lines, "```"])
    page = PAGE.read_text(encoding="utf-8")
    section = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", page, re.DOTALL)
    if failed and body.count("\n") < section[1].strip().count("\n"):
        print(f"{name}: it ended early, so the page keeps its figures")
        return
    PAGE.write_text(f"{page[: section.start(1)]}\n{body}\n\n{page[section.end(1) :]}", encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--peers", type=Path, default=ROOT / "build" / "peers")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is called {unknown.pop()}")
    compileall.compile_dir(ROOT / "src", quiet=1)  # As pip does, for us and for the peers.
    missed = []
    for name in options.names or BENCHMARKS:
        benchmark = BENCHMARKS[name]
        for peer in benchmark.peers:
            install(options.peers / peer, PEERS[peer])
        arguments = [word.format(peers=options.peers) for word in benchmark.command.split()]
        start = time.monotonic()
        run = subprocess.run([sys.executable, "-B", *arguments], cwd=ROOT, stdout=subprocess.PIPE, text=True)
        print(f"== {name}, in {time.monotonic() - start:.0f} s\n{run.stdout}", flush=True)
        lines = [line for line in run.stdout.splitlines() if re.search(benchmark.shown, line)]
        lines = in_brief(lines) if benchmark.is_brief and lines[2:] else lines[-benchmark.last_lines :]
        publish(name, lines, bool(run.returncode) and not benchmark.is_brief)
        missed += [name] * bool(run.returncode)
    print(f"missed or failed: {', '.join(missed) or 'none'}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
