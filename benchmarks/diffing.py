"""Times `layerglass diff` beside plain ONNX Runtime and Polygraphy, and as models grow.

    python benchmarks/diffing.py [minilm] [layers] [gpt2] --polygraphy PATH [--repeats N]

Each figure is the median of several whole commands, run in turns. It downloads MiniLM and GPT-2.
It needs Linux or macOS. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from measuring import Cost, in_another_process, print_table, run_once

DIFF = [sys.executable, "-m", "layerglass", "diff"]
FLOOR = """
import sys, numpy, onnxruntime
feeds = dict(numpy.load(sys.argv[3]))
golden, suspect = (onnxruntime.InferenceSession(path) for path in sys.argv[1:3])
print(abs(golden.run(None, feeds)[0] - suspect.run(None, feeds)[0]).max())
"""
TO_POLYGRAPHY = "import sys, numpy, polygraphy.json as j; j.save_json([dict(numpy.load(sys.argv[1]))], sys.argv[2])"
FAULTY_NODE = "/encoder/layer.2/attention/output/dense/MatMul"
Case = tuple[str, str, str, bool]


def write_minilm(folder: Path) -> None:
    import numpy as np
    import onnx
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    onnx.save(model, folder / "golden.onnx")
    # All 8 bits really saturate on x86 without VNNI.
    quantize_dynamic(folder / "golden.onnx", folder / "int8.onnx", per_channel=True, reduce_range=True)
    name = next(node.input[1] for node in model.graph.node if node.name == FAULTY_NODE)
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight).T.copy(), name))
    onnx.save(model, folder / "suspect.onnx")
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 23))
    np.savez(folder / "inputs.npz", input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))


def write_stacks(folder: Path, nodes: int) -> None:
    """A narrow transformer, so that the time is spent per node, and a copy with one matrix transposed halfway."""
    import big_onnx
    import onnx

    model = big_onnx.make_model(nodes)
    onnx.save(model, folder / f"{nodes}-False.onnx")
    squares = [tensor for tensor in model.graph.initializer if tensor.name.endswith("o_proj.weight")]
    weight = squares[len(squares) // 2]
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight).T.copy(), weight.name))
    onnx.save(model, folder / f"{nodes}-True.onnx")


def write_gpt2(folder: Path) -> None:
    import numpy as np
    import torch
    import transformers

    model = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2", use_cache=False)
    ids = np.random.default_rng(0).integers(0, 50000, (1, 256))
    np.savez(folder / "inputs.npz", input_ids=ids)
    torch.onnx.export(model, (torch.tensor(ids),), folder / "gpt2.onnx", output_names=["logits"], verbose=False)


def in_turns(repeats: int, *commands: Callable[[], Cost]) -> list[Cost]:
    """One round more than asked for is run first, to fill the page cache."""
    rounds = [[command() for command in commands] for _ in range(repeats + 1)][1:]
    return [
        Cost(statistics.median(c.seconds for c in costs), max(c.megabytes for c in costs), costs[0].output)
        for costs in zip(*rounds, strict=True)
    ]


def minilm(folder: Path, options: argparse.Namespace) -> Iterator[Case]:
    in_another_process(write_minilm, folder)
    golden, suspect, inputs = (folder / name for name in ("golden.onnx", "suspect.onnx", "inputs.npz"))
    peer = options.polygraphy
    run_once([peer.with_name("python"), "-c", TO_POLYGRAPHY, inputs, folder / "inputs.json"])
    marked = ["--onnxrt", "--onnx-outputs", "mark", "all", "--load-inputs", folder / "inputs.json"]

    def polygraphy() -> Cost:
        saving = run_once([peer, "run", golden, *marked, "--save-outputs", folder / "outputs.json"])
        comparing = run_once([peer, "run", suspect, *marked, "--load-outputs", folder / "outputs.json"], status=1)
        return comparing._replace(seconds=saving.seconds + comparing.seconds)

    floor, ours, theirs = in_turns(
        options.repeats,
        lambda: run_once([sys.executable, "-c", FLOOR, golden, suspect, inputs]),
        lambda: run_once([*DIFF, golden, suspect, "--input", inputs, "--json"], status=1),
        polygraphy,
    )
    if [culprit["node"] for culprit in json.loads(ours.output)["culprits"]] != [FAULTY_NODE]:
        sys.exit(f"diff did not name the fault: {ours.output}")
    time, memory, speed = ours.seconds / floor.seconds, ours.megabytes / floor.megabytes, theirs.seconds / ours.seconds
    result = f"{ours} against {floor}: {time:.1f} × the time, {memory:.1f} × the memory"
    yield "MiniLM with one fault, beside loading and running both", result, "2 ×", max(time, memory) <= 2
    result = f"{theirs.seconds:.1f} s and {theirs.lines:,} lines: `diff` is {speed:.1f} × faster"
    yield "The same, beside Polygraphy with all outputs marked", result, "5 ×", speed >= 5
    floor, ours = in_turns(
        options.repeats,
        lambda: run_once([sys.executable, "-c", FLOOR, golden, folder / "int8.onnx", inputs]),
        lambda: run_once([*DIFF, golden, folder / "int8.onnx", "--input", inputs]),
    )
    time = ours.seconds / floor.seconds
    yield (
        "MiniLM and a healthy int8 build, beside loading and running both",
        f"{ours} against {floor}: {time:.1f} × the time",
        "2 ×",
        time <= 2,
    )


def layers(folder: Path, options: argparse.Namespace) -> Iterator[Case]:
    sizes = 2000, 20_000
    for nodes in sizes:
        in_another_process(write_stacks, folder, nodes)
    for faulty in (False, True):
        commands = [[*DIFF, folder / f"{n}-False.onnx", folder / f"{n}-{faulty}.onnx"] for n in sizes]
        small, large = in_turns(options.repeats, *(lambda c=c, s=int(faulty): run_once(c, s) for c in commands))
        growth = large.seconds / small.seconds
        result = f"{small.seconds:.1f} s to {large.seconds:.1f} s: {growth:.1f} ×"
        yield f"From 2,000 nodes to 20,000, {'with' if faulty else 'without'} a fault", result, "12 ×", growth <= 12


def gpt2(folder: Path, _: argparse.Namespace) -> Iterator[Case]:
    in_another_process(write_gpt2, folder)
    weights = sum(path.stat().st_size for path in folder.glob("gpt2.onnx*")) / 1e6
    cost = run_once([*DIFF, "hf:openai-community/gpt2", folder / "gpt2.onnx", "--input", folder / "inputs.npz"])
    beyond = cost.megabytes - 2 * min(weights, 498)  # 124M float32 weights; an export may hold the tied ones twice.
    result = f"{cost}: {beyond:,.0f} MB beyond the two models' weights"
    yield "GPT-2 against its export, 256 tokens", result, "3,000 MB", beyond < 3000


def main() -> int:
    parts = {part.__name__: part for part in (minilm, layers, gpt2)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--polygraphy", type=Path, required=True, help="its command, in an environment of its own")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"no part is called {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        return print_table(case for name in options.parts or parts for case in parts[name](Path(folder), options))


if __name__ == "__main__":
    sys.exit(main())
