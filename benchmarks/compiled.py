"""Healthy compiled models: `diff` must pass them, and beyond compiling cost at most twice what the eager one does.

    python benchmarks/compiled.py [WORD]... [-v]

The golden is the float32 model. The suspect is a copy in the row's dtype, once eager and once compiled.
The Llama is the first four layers of SmolLM2-135M. It needs a C++ compiler.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import re
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo.callback
import transformers as hf
import zoo
from huggingface_hub import hf_hub_download
from measuring import print_table
from safetensors.torch import load_file
from torch import nn

import layerglass
from layerglass.runtimes.torch.casting import cast

_TIMM_NAMES = {
    r"^conv1": "resnet.embedder.embedder.convolution",
    r"^bn1": "resnet.embedder.embedder.normalization",
    r"^fc": "classifier.1",
    r"^layer(\d)": lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers",
    r"\.conv(\d)": lambda found: f".layer.{int(found[1]) - 1}.convolution",
    r"\.bn(\d)": lambda found: f".layer.{int(found[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def minilm() -> tuple[nn.Module, Any]:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return zoo.First(hf.AutoModel.from_pretrained(name)), zoo.text(name, 0)


def resnet() -> tuple[nn.Module, Any]:
    config = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    model, weights = hf.ResNetForImageClassification(config), {}
    for name, tensor in load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")).items():
        for pattern, replacement in _TIMM_NAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    model.load_state_dict(weights)
    return zoo.First(model), zoo.picture("", 0)


def llama() -> tuple[nn.Module, Any]:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, num_hidden_layers=4)
    return zoo.First(model, use_cache=False), zoo.text(name, 0)


MODELS = {"MiniLM": minilm, "ResNet-18": resnet, "Llama": llama}


def timed(*models: Any, **settings: Any) -> tuple[layerglass.Report, float]:
    """The time is without that of compiling."""
    marks = [time.perf_counter()]
    handler = torch._dynamo.callback.callback_handler
    handler.clear()
    for register in (handler.register_start_callback, handler.register_end_callback):
        register(lambda *_: marks.append(time.perf_counter()))
    report = layerglass.diff(*models, **settings)
    marks.append(time.perf_counter())
    return report, sum(marks[1::2]) - sum(marks[::2])


def cases(words: list[str], verbose: bool) -> Iterator[tuple[str, str, str, bool]]:
    for name, dtype, backward in itertools.product(MODELS, (torch.float32, torch.bfloat16), (False, True)):
        case = f"{name}, {str(dtype).removeprefix('torch.')}, {'backward' if backward else 'forward'}"
        if words and not any(word in case for word in words):
            continue
        golden, inputs = MODELS[name]()
        suspect = cast(copy.deepcopy(golden.eval()), str(dtype))
        torch.compiler.reset()
        compiled = torch.compile(suspect)
        eager = min(timed(golden, suspect, inputs, backward=backward)[1] for _ in range(2))
        runs = [timed(golden, compiled, inputs, backward=backward) for _ in range(2)]
        report, seconds = min(runs, key=lambda run: run[1])
        if verbose:
            print(report, file=sys.stderr)
        was_seen = not any("Only the outputs" in note for note in report.notes)
        result = f"`{report.verdict}`; {seconds:.2f} s against {eager:.2f} s: {seconds / eager:.1f} times"
        passes = report.verdict in ("match", "noise") and was_seen and seconds <= 2 * eager
        yield case, result, "`match` or `noise`; at most 2 times", passes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("-v", "--verbose", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    return print_table(cases(options.words, options.verbose))


if __name__ == "__main__":
    sys.exit(main())
