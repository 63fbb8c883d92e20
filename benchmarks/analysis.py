"""Times `analyze` beside `summary`, on a model of 600 MB and on one of 50,000 nodes.

    python benchmarks/analysis.py [--repeats N] [--scale FRACTION]

Each figure is the best of several fresh processes, imports included, with the file in the page cache. It needs Linux
or macOS, 600 MB of temporary disk and 2 GB of memory. The exit status is 1 if `analyze` takes more than twice as long
with a target from the tables. Asking a runtime means loading the model, so that time is only reported.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from measuring import in_another_process
from reading import SUMMARY, measure, write_residual_blocks

# At opset 17 every operator is supported. At 21 the Ascend tables say nothing, so a conversion is tried and checked.
RUNS = ((17, "Ascend310P3"), (21, "Ascend310P3"), (21, "tensorrt"), (21, "cuda"), (21, "cpu"))


def write_model(path: Path, blocks: int, width: int, opset: int) -> None:
    import onnx

    write_residual_blocks(path, blocks, width)
    model = onnx.load(path)
    model.opset_import[0].version, model.ir_version = opset, 10
    onnx.save(model, path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="shrinks the models; the target is for 1")
    options = parser.parse_args()
    print("| Model | Opset | Target | `analyze` | `summary` | Ratio | At most 2 |\n|---|---|---|---|---|---|---|")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        path, written = Path(folder, "model.onnx"), None
        for blocks, width in ((max(1, round(72 * options.scale)), 1024), (max(1, round(10_000 * options.scale)), 4)):
            for opset, target in RUNS:
                if written != (shape := (blocks, width, opset)):
                    in_another_process(write_model, path, *shape)
                    written, theirs = shape, measure(SUMMARY, path, options.repeats)
                flags = ["-o", folder, "--target", target, "--no-atc"]
                quiet = "import os, sys; sys.stderr = open(os.devnull, 'w')"
                code = f"{quiet}; from layerglass.cli import main; main(['analyze', '-gm', path, *{flags!r}])"
                ours = measure(code, path, options.repeats)
                ratio = ours.seconds / theirs.seconds
                met = "no limit" if target == "cpu" else "yes" if ratio <= 2 else "no"
                missed |= met == "no"
                model = f"{path.stat().st_size / 1e6:,.0f} MB, {5 * blocks:,} nodes"
                times = f"{ours.seconds:.2f} s | {theirs.seconds:.2f} s | {ratio:.1f}"
                print(f"| {model} | {opset} | {target} | {times} | {met} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
