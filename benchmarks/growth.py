"""Each command at a usual size and at ten times that: python benchmarks/growth.py [WORD ...]

Words choose the cases whose names hold them. Growth is that of the cost above a run on a tiny input, so that the time
and memory of starting Python hide nothing. Each size counts with the quickest of three runs.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from measuring import Cost, in_another_process, print_table, run_once

MOST_GROWTH = 15
"""Ten, and room for sorting and for the processor's caches."""
_REPEATS = 3
_CHANCE = 0.1
"""Two runs of one command differ by about this share, so a smaller cost above the tiny run's counts as this much."""
_MODULE = """import torch
from torch import nn

def model(fault=0):
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()) for _ in range({blocks})))
    net[{blocks} // 2][0].bias.data[0] += fault
    return net, {{"input": torch.randn(4, 16)}}

def faulty():
    return model(1)
"""


def _save(path: Path, nodes: list[Any], shape: list[int], weights: dict[str, Any]) -> None:
    from onnx import TensorProto, helper, numpy_helper, save

    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in ("x", nodes[-1].output[0]))
    graph = helper.make_graph(nodes, "g", *ends, [numpy_helper.from_array(w, name) for name, w in weights.items()])
    graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, shape))
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def _residual_blocks(folder: Path, blocks: int, rows: int, named: bool = True) -> None:
    """a.onnx; b.onnx, with one wrong weight in its middle; c.onnx, with one in every fourth block too."""
    import numpy as np
    from onnx.helper import make_node

    random = np.random.default_rng(0)
    nodes, last = [make_node("Sigmoid", ["x"], ["mask"])], "x"
    weights = {"scale": np.ones(16, np.float32)}
    for block in range(blocks):
        weights[f"w{block}"] = random.normal(0, 0.1, (16, 16)).astype(np.float32)
        others = {"MatMul": [f"w{block}"], "Tanh": [], "Mul": ["mask"], "Add": [last], "LayerNormalization": ["scale"]}
        for op, more in others.items():
            name = f"/layers.{block}/{op}" if named else f"{op}_{len(nodes)}"
            nodes.append(make_node(op, [last, *more], [last := f"{name}_output"], name))
    _save(folder / "a.onnx", nodes, [rows, 16], weights)
    weights[f"w{blocks // 2}"] = weights[f"w{blocks // 2}"].T
    _save(folder / "b.onnx", nodes, [rows, 16], weights)
    _save(folder / "c.onnx", nodes, [rows, 16], weights | {name: weights[name].T for name in [*weights][3::4]})


def layers(folder: Path, nodes: int) -> None:
    _residual_blocks(folder, max(nodes // 5, 1), 4)


def unnamed_layers(folder: Path, nodes: int) -> None:
    _residual_blocks(folder, max(nodes // 5, 1), 4, named=False)


def batch(folder: Path, rows: int) -> None:
    _residual_blocks(folder, 6, rows)


def concatenations(folder: Path, nodes: int) -> None:
    from onnx.helper import make_node

    chain = [make_node("Concat", [f"v{at - 1}" if at else "x", "x"], [f"v{at}"], axis=0) for at in range(nodes)]
    _save(folder / "a.onnx", chain, [2], {})


def module(folder: Path, blocks: int) -> None:
    (folder / "net.py").write_text(_MODULE.format(blocks=blocks), encoding="utf-8")


def dumps(folder: Path, calls: int) -> None:
    for side in "ab":
        records, value = {}, 1.0
        for call in range(calls):
            before, value = value, 1 + call / calls + (side == "b" and call >= calls // 2)
            tensor = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [4, 16]}
            taken, given = ([tensor | {"Max": x, "Min": -x, "Mean": 0.1, "Norm": 4 * x}] for x in (before, value))
            records[f"Module.layers.{call}.Linear.forward.0"] = {"input_args": taken, "output": given}
        (folder / side).mkdir()
        (folder / side / "dump.json").write_text(json.dumps({"data": records}), encoding="utf-8")


def _log(folder: Path, runs: int, steps: int, tags: int) -> None:
    import layerglass

    for number in range(runs):
        with layerglass.Run(folder / f"runs/{number}", {"lr": number}) as run:
            for step in range(steps):
                run.log({f"loss/{tag}": 1 / (step + 1) for tag in range(tags)}, step)


def long_run(folder: Path, steps: int) -> None:
    _log(folder, 1, steps, 5)


def wide_run(folder: Path, tags: int) -> None:
    _log(folder, 1, 50, tags)


def many_runs(folder: Path, runs: int) -> None:
    _log(folder, runs, 200, 5)


class Case(NamedTuple):
    command: str
    write: Callable[[Path, int], None]
    size: int
    unit: str
    status: int = 0


CASES = [
    Case("summary a.onnx", layers, 5_000, "nodes"),
    Case("summary a.onnx", concatenations, 5_000, "Concat nodes"),
    Case("render a.onnx -o a.txt", layers, 5_000, "nodes"),
    Case("render a.onnx -o a.svg", layers, 5_000, "nodes"),
    Case("render a.onnx -o a.svg", unnamed_layers, 2_000, "nodes without scopes"),
    Case("analyze -gm a.onnx --target cpu --target Ascend310 -o result", layers, 2_000, "nodes"),
    Case("diff a.onnx b.onnx", layers, 500, "nodes", 1),
    Case("diff a.onnx c.onnx", layers, 200, "nodes with a wrong weight per 20", 1),
    Case("diff a.onnx b.onnx", batch, 5_000, "rows of input", 1),
    Case("diff net.py:model net.py:faulty", module, 50, "blocks", 1),
    Case("diff a b", dumps, 3_000, "dumped calls", 1),
    Case("capture a.onnx -o capture", layers, 2_000, "nodes"),
    Case("capture net.py:model -o capture --backward", module, 50, "blocks"),
    Case("profile a.onnx", layers, 200, "nodes"),
    Case("profile net.py:model", module, 20, "blocks"),
    Case("runs runs", long_run, 50_000, "steps"),
    Case("runs runs", wide_run, 500, "tags"),
    Case("runs runs", many_runs, 30, "runs"),
]


def measure(case: Case, size: int, root: Path) -> Cost:
    """Cases with the same files share them."""
    folder = root / f"{case.write.__name__}-{size}"
    if not folder.exists():
        folder.mkdir()
        in_another_process(case.write, folder, size)
    os.chdir(folder)
    command = [sys.executable, "-m", "layerglass", *case.command.split()]
    return min((run_afresh(command, case.status, folder) for _ in range(_REPEATS)), key=lambda cost: cost.cpu_seconds)


def run_afresh(command: list[str], status: int, folder: Path) -> Cost:
    """The next run must not find this one's results."""
    before = set(folder.iterdir())
    cost = run_once(command, status)
    for made in set(folder.iterdir()) - before:
        shutil.rmtree(made) if made.is_dir() else made.unlink()
    return cost


def growth(tiny: float, usual: float, large: float) -> float:
    return max(large - tiny, 0) / max(usual - tiny, _CHANCE * tiny)


def rows(words: list[str], root: Path) -> Iterator[tuple[str, str, str, bool]]:
    for case in CASES:
        name = f"`{case.command}`, {case.size:,} {case.unit}"
        if words and not any(word in name for word in words):
            continue
        tiny, usual, large = (measure(case, size, root) for size in (4, case.size, 10 * case.size))
        time = growth(tiny.cpu_seconds, usual.cpu_seconds, large.cpu_seconds)
        memory = growth(tiny.megabytes, usual.megabytes, large.megabytes)
        result = (
            f"{usual.cpu_seconds:.1f} to {large.cpu_seconds:.1f} s ({time:.1f}x), "
            f"{usual.megabytes:,.0f} to {large.megabytes:,.0f} MB ({memory:.1f}x)"
        )
        yield name, result, f"at most {MOST_GROWTH}x", max(time, memory) <= MOST_GROWTH


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", LAYERGLASS_CACHE="")
    with tempfile.TemporaryDirectory() as scratch:
        status = print_table(rows(sys.argv[1:], Path(scratch)))
        os.chdir(Path.home())
    sys.exit(status)
