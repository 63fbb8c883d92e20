"""Times `render` on large transformers, with scopes and without, and beside Graphviz where that is installed.

    python benchmarks/drawing.py [--repeats N] [--scale FRACTION]

Each figure is the best of several fresh processes, from launch to the last byte of the document. It needs Linux or
macOS. The exit status is 1 if the layers are not folded into one block.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from measuring import in_another_process
from reading import measure, write_chain

NODES_PER_LAYER = 20
GRAPHVIZ_LIMIT = 60
UNFOLDED = ["--no-fold-repeats", "--depth", "99"]


def write_transformer(path: Path, layers: int, scoped: bool) -> None:
    """Every layer reads one mask, as in real models. Those long edges are what makes layout slow."""
    import numpy as np
    import onnx

    nodes, weights = [], []

    def call(scope: str, op: str, *inputs: str) -> str:
        name = f"{scope}/{op}_{len(nodes)}" if scoped else f"{op}_{len(nodes)}"
        nodes.append(onnx.helper.make_node(op, inputs, [f"v{len(nodes)}"], name))
        return nodes[-1].output[0]

    def weight(*shape: int) -> str:
        weights.append(onnx.numpy_helper.from_array(np.zeros(shape, np.float32), f"w{len(weights)}"))
        return weights[-1].name

    def linear(scope: str, x: str) -> str:
        return call(scope, "Add", call(scope, "MatMul", x, weight(4, 4)), weight(4))

    x = "x"
    for layer in range(layers):
        top, attention, mlp = f"/layers.{layer}", f"/layers.{layer}/attention", f"/layers.{layer}/mlp"
        normed = call(top, "LayerNormalization", x, weight(4))
        query, key, value = (linear(f"{attention}/{role}", normed) for role in ("query", "key", "value"))
        scores = call(attention, "MatMul", query, call(attention, "Transpose", key))
        attended = call(attention, "Softmax", call(attention, "Add", scores, "mask"))
        x = call(top, "Add", x, call(attention, "MatMul", attended, value))
        hidden = linear(f"{mlp}/up", call(top, "LayerNormalization", x, weight(4)))
        x = call(top, "Add", x, linear(f"{mlp}/down", call(mlp, "Relu", hidden)))
    ends = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [4, 4]) for name in ("x", "mask", x)]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph(nodes, "benchmark", ends[:2], ends[2:], weights)), path)


def graphviz_time(source: Path) -> str:
    start = time.perf_counter()
    try:
        done = subprocess.run(["dot", "-Tsvg", source], capture_output=True, timeout=GRAPHVIZ_LIMIT)
    except subprocess.TimeoutExpired:
        return f"over {GRAPHVIZ_LIMIT} s"
    return f"{'fails after ' * bool(done.returncode)}{time.perf_counter() - start:.2f} s"


def cases(folder: Path, repeats: int, scale: float) -> Iterator[tuple[str, ...]]:
    model = folder / "model.onnx"

    def draw(file: str, *options: str) -> str:
        arguments = ["render", str(model), "-o", str(folder / file), *options]
        return str(measure(f"from layerglass.cli import main; main({arguments!r})", model, repeats))

    def row(name: str, count: int, with_graphviz: bool) -> tuple[str, ...]:
        cells = name, draw("folded.svg"), draw("whole.svg", *UNFOLDED), draw("tree.txt")
        if f"× {count:,}<" not in (folder / "folded.svg").read_text(encoding="utf-8"):
            sys.exit(f"{name}: not folded into one block")
        if not with_graphviz or not shutil.which("dot"):
            return (*cells, "not run")
        draw("whole.dot", *UNFOLDED)
        return (*cells, graphviz_time(folder / "whole.dot"))

    for nodes in (2_000, 10_000, 50_000):
        layers = max(3, round(nodes * scale / NODES_PER_LAYER))
        for scoped in (True, False):
            in_another_process(write_transformer, model, layers, scoped)
            yield row(f"{layers * NODES_PER_LAYER:,} nodes, {'scopes' if scoped else 'flat'}", layers, nodes < 50_000)
    in_another_process(write_chain, model, length := max(50, round(100_000 * scale)))
    yield row(f"A chain {length:,} deep", length, False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="shrinks the models")
    options = parser.parse_args()
    print("| Model | SVG | SVG, every node drawn | Text tree | Graphviz on our DOT, every node drawn |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for cells in cases(Path(folder), options.repeats, options.scale):
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
