"""Times what a fault and a saved report add to a comparison on long inputs.

    python benchmarks/long_inputs.py [faults] [saving] [--repeats N]

The model is a small Llama with random weights. Each figure is a ratio of medians, from runs made in turns.
It needs Linux or macOS. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import copy
import functools
import logging
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from diffing import DIFF, Case, in_turns
from measuring import print_table, run_once
from onnxruntime.quantization import quantize_dynamic
from transformers.models.llama import modeling_llama

import layerglass

Inputs = dict[str, torch.Tensor]


class Llama(torch.nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}
        config = transformers.LlamaConfig(
            **sizes, num_hidden_layers=layers, vocab_size=500, initializer_range=0.05, use_cache=False
        )
        self.model = transformers.LlamaModel(config)
        self.eval()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, attention_mask).last_hidden_state


def padded_tokens(length: int) -> Inputs:
    mask = torch.ones(2, length, dtype=torch.int64)
    mask[1, 3 * length // 4 :] = 0
    return {"input_ids": torch.randint(500, (2, length)), "attention_mask": mask}


def with_one_loud_head(model: Llama) -> Llama:
    model, gains = copy.deepcopy(model), torch.ones(128)
    gains[32:64] = 1.02
    model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda _, __, x: x * gains.to(x.dtype))
    return model


def with_interleaved_rotation(model: Llama) -> Llama:
    model = copy.deepcopy(model)
    attention = model.model.layers[1].self_attn
    forward = attention.forward

    def rotated(x: torch.Tensor) -> torch.Tensor:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)

    def wrong(*args: object, **kwargs: object) -> object:
        with mock.patch.object(modeling_llama, "rotate_half", rotated):
            return forward(*args, **kwargs)

    attention.forward = wrong
    return model


def exported(model: Llama, inputs: Inputs, path: Path) -> Path:
    torch.onnx.export(model, (), kwargs=inputs, dynamo=True, verbose=False).save(path, external_data=False)
    return path


def in_int8(path: Path) -> Path:
    quantize_dynamic(path, target := path.with_suffix(".int8.onnx"), reduce_range=True)
    return target


def faults(folder: Path, repeats: int) -> Iterator[Case]:
    """Calls in one process, since the time that it takes to start would flatter the ratio."""
    model, inputs = Llama(layers=2), padded_tokens(512)
    file = exported(model, inputs, folder / "golden.onnx")
    rotating = exported(with_interleaved_rotation(model), inputs, folder / "rotating.onnx")
    cases = {
        "one head 2% too large, in bfloat16": (
            (model, copy.deepcopy(model).bfloat16(), with_one_loud_head(model).bfloat16()),
            "layers.1.self_attn.v_proj",
        ),
        "a wrong rotary embedding, in ONNX": ((file, file, rotating), "layers.1.self_attn"),
        "the same in int8": ((file, in_int8(file), in_int8(rotating)), "layers.1.self_attn"),
    }

    def seconds(golden: object, suspect: object, module: str | None) -> float:
        start = time.perf_counter()
        report = layerglass.diff(golden, suspect, inputs)
        if [(one.module or "").endswith(module or "") for one in report.culprits] != [True] * bool(module):
            sys.exit(f"diff should have named {module or 'nothing'}: {report}")
        return time.perf_counter() - start

    for name, ((golden, healthy, faulty), module) in cases.items():
        rounds = [(seconds(golden, healthy, None), seconds(golden, faulty, module)) for _ in range(repeats + 1)][1:]
        without, with_fault = map(statistics.median, zip(*rounds, strict=True))
        ratio = with_fault / without
        result = f"{with_fault:.1f} s against {without:.1f} s: {ratio:.1f} ×"
        yield f"2 × 512 tokens with {name}, beside a healthy build", result, "3 ×", ratio <= 3


def saving(folder: Path, repeats: int) -> Iterator[Case]:
    """So long that one layer's attention scores fill the cache of tensors."""
    model, inputs = Llama(layers=4), padded_tokens(1024)
    golden = exported(model, inputs, folder / "long.onnx")
    np.savez(folder / "inputs.npz", **{name: tensor.numpy() for name, tensor in inputs.items()})
    command = [*DIFF, golden, in_int8(golden), "--input", folder / "inputs.npz", "--max-error", 1, "--min-cosine", 0]
    plain, saved = in_turns(
        repeats, *(functools.partial(run_once, [*command, *more]) for more in ([], ["-o", folder / "report.html"]))
    )
    added = saved.seconds / plain.seconds - 1
    result = f"{saved.seconds:.1f} s against {plain.seconds:.1f} s: {added:+.0%}"
    yield "2 × 1,024 tokens in int8, with and without `-o report.html`", result, "+25%", added <= 0.25


def main() -> int:
    parts = {part.__name__: part for part in (faults, saving)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"no part is called {unknown.pop()}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        cases = (case for name in options.parts or parts for case in parts[name](Path(folder), options.repeats))
        return print_table(cases)


if __name__ == "__main__":
    sys.exit(main())
