"""Peak resident memory of `diff` on large models with random weights, at 128 tokens.

    python benchmarks/memory.py [1GB] [7B] [--layers N] [--folder FOLDER]

"7B" needs llama.cpp (see gguf_files.py) and 18 GB of disk; with less, it takes as many layers as fit. Memory is the
largest sum over the command and its child processes, sampled 20 times a second.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from measuring import in_another_process, print_table, run_once

TOKENS = 128
SHAPES = {  # Width, width of the feed-forward, heads, layers, vocabulary.
    "tiny": (64, 128, 4, 2, 1000),
    "1GB": (1024, 2816, 16, 15, 32000),
    "7B": (4096, 11008, 32, 32, 32000),
}
_BYTES_PER_7B_LAYER = 530e6
_GOLDEN_ALONE = """
import sys, numpy
from layerglass.runtimes.model import Placement
from layerglass.runtimes.registry import open_model
model = open_model(sys.argv[1], Placement(), "model")
model._written = []
model.run(dict(numpy.load(sys.argv[2])))
"""
Row = tuple[str, str, str, bool]


def write_llama(folder: Path, shape: tuple[int, ...], dtype: str) -> None:
    """One shard for each layer, so that the model is never whole in memory."""
    import torch
    import transformers
    from safetensors.torch import save_file

    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
    config = transformers.LlamaConfig(
        **dict(zip(names, shape, strict=True)), architectures=["LlamaForCausalLM"], dtype=dtype
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        empty = transformers.LlamaForCausalLM(config).state_dict()
    files = {name: f"{name.split('.')[2] if '.layers.' in name else 'ends'}.safetensors" for name in empty}
    torch.manual_seed(0)
    for file in dict.fromkeys(files.values()):
        shapes = {name: empty[name].shape for name in empty if files[name] == file}
        drawn = ((name, (len(x) == 1) + (torch.rand(x) - 0.5) * 2 / shape[0] ** 0.5) for name, x in shapes.items())
        save_file({name: x.to(getattr(torch, dtype)) for name, x in drawn}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    np.savez(folder / "input.npz", input_ids=np.random.default_rng(0).integers(shape[-1], size=(1, TOKENS)))


def write_gguf(folder: Path) -> None:
    import gguf_files

    gguf_files.convert(folder, folder / "model.gguf", "Q4_0")


def float32_megabytes(shape: tuple[int, ...]) -> float:
    width, inner, _, layers, vocabulary = shape
    return 4 * (layers * (4 * width + 3 * inner) * width + 2 * vocabulary * width) / 1e6


def diff(*arguments: object) -> tuple[str, float, float]:
    """The verdict, the peak in megabytes, and the seconds."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as output:
        child = psutil.Popen(
            [sys.executable, "-m", "layerglass", "diff", *map(str, arguments), "--json"], stdout=output
        )
        while child.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in (child, *child.children(recursive=True))))
            time.sleep(0.05)
        output.seek(0)
        verdict = json.loads(output.read() or "{}").get("verdict", "failed")
        return verdict, peak / 1e6, time.perf_counter() - start


def against_bfloat16(root: Path) -> Iterator[Row]:
    for dtype in ("float32", "bfloat16"):
        peaks = {}
        for name in ("tiny", "1GB"):
            in_another_process(write_llama, folder := root / f"{name}-{dtype}", SHAPES[name], dtype)
            given = "--suspect-dtype", "bfloat16", "--input", folder / "input.npz"
            verdict, peaks[name], seconds = diff(f"hf:{folder}", f"hf:{folder}", *given)
            shutil.rmtree(folder)
        above, weights = peaks["1GB"] - peaks["tiny"], float32_megabytes(SHAPES["1GB"])
        result = (
            f"`{verdict}`; {above:,.0f} MB above a tiny model: {above / weights:.2f} of the weights; {seconds:.0f} s"
        )
        case = f"{weights:,.0f} MB in float32, stored in {dtype}, against itself in bfloat16"
        yield case, result, "at most 0.5", verdict == "noise" and above <= weights / 2


def against_gguf(root: Path, layers: int) -> Iterator[Row]:
    import gguf_files

    layers = min(layers, int(shutil.disk_usage(root).free / _BYTES_PER_7B_LAYER) - 12)
    shape, folder = (*SHAPES["7B"][:3], layers, SHAPES["7B"][4]), root / "7B"
    in_another_process(write_llama, folder, shape, "bfloat16")
    in_another_process(write_gguf, folder)
    build, inputs = next(iter(gguf_files.builds().values())), folder / "input.npz"
    models = f"hf:{folder}", folder / "model.gguf"
    alone = run_once([sys.executable, "-c", _GOLDEN_ALONE, models[0], inputs]).seconds
    start = time.perf_counter()
    bench = [build / "bin" / "llama-bench", "-m", models[1], "-p", str(TOKENS), "-n", "0", "-r", "1", "--no-warmup"]
    subprocess.run(bench, check=True, capture_output=True)
    alone += time.perf_counter() - start
    verdict, peak, seconds = diff(*models, "--input", inputs, "--suspect-provider", build)
    case = f"7B's shape with {layers} of 32 layers, against its Q4_0 GGUF"
    yield (
        f"{case}: memory",
        f"`{verdict}`; {peak / 1e3:.1f} GB",
        "at most 12 GB",
        peak <= 12e3 and verdict in ("noise", "degraded"),
    )
    result = f"{seconds:.0f} s against {alone:.0f} s for running both once: {seconds / alone:.1f} times"
    yield f"{case}: time", result, "at most 5 times", seconds <= 5 * alone


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["1GB", "7B"])
    parser.add_argument("--layers", type=int, default=SHAPES["7B"][3])
    parser.add_argument("--folder", type=Path, help="where the models are written")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        rows = [*against_bfloat16(Path(root))] if "1GB" in options.cases else []
        rows += against_gguf(Path(root), options.layers) if "7B" in options.cases else ()
    return print_table(rows)


if __name__ == "__main__":
    sys.exit(main())
