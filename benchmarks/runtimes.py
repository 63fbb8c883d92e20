"""Times `diff` against each runtime, beside running both models.

    python benchmarks/runtimes.py [WORD]... [--repeats N] [--cache FOLDER]

A word picks the pairs whose name holds it. Each figure is the fastest of several, in one process, after one `diff`
that is not timed. The runtime's loading and compiling of the suspect is timed apart, and taken off once.
It needs the runtimes' extras, flax and nncf. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import functools
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import conversions
import numpy as np
import ported
import torch
import zoo
from measuring import print_table

import layerglass

TARGET = 5
MINILM, RESNET = (next(entry for entry in zoo.MODELS if word in entry.name) for word in ("all-MiniLM", "resnet"))


class Pair(NamedTuple):
    golden: torch.nn.Module
    suspect: Any
    inputs: dict[str, torch.Tensor]
    load: Callable[[], Callable[[], object]]
    """Loads or compiles the suspect without layerglass. The function that it returns runs the suspect to the end."""


def paragraphs(turn: int) -> dict[str, torch.Tensor]:
    """8 texts of 128 tokens."""
    ids = zoo.text(MINILM.name, turn)["input_ids"][0]
    ids = torch.stack([ids.roll(row).repeat(7)[:128] for row in range(8)])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def in_litert(path: Path, inputs: dict[str, np.ndarray]) -> Callable[[], object]:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(str(path)).get_signature_runner()
    taken = runner.get_input_details()  # The converter narrows int64 to int32.
    return functools.partial(runner, **{name: x.astype(taken[name]["dtype"]) for name, x in inputs.items()})


def in_openvino(path: Path, inputs: dict[str, np.ndarray]) -> Callable[[], object]:
    import openvino

    return functools.partial(openvino.Core().compile_model(path, "CPU"), inputs)


def converted(entry: zoo.Entry, precision: str, cache: Path) -> Pair:
    batches = [paragraphs(turn) if entry is MINILM else entry.inputs(entry.name, turn) for turn in range(3)]
    golden, stem = zoo.load(entry), cache / (entry.short + "-8x128" * (entry is MINILM and "LiteRT" in precision))
    path = conversions.converted(precision, golden, batches[1:], stem)
    load = in_litert if precision in conversions.IN_LITERT else in_openvino
    return Pair(golden, path, batches[0], lambda: load(path, {name: x.numpy() for name, x in batches[0].items()}))


def port(build: Callable[..., ported.Port], cache: Path) -> Pair:
    """A live model is compiled once, before the timing, so nothing is taken off for that."""
    golden, inputs = ported.encoder()
    suspect, run = build(golden, inputs["input"].numpy())
    return Pair(golden, suspect, inputs, lambda: run)


PAIRS: dict[str, Callable[[Path], Pair]] = {
    f"{name}, {precision}": functools.partial(converted, entry, precision)
    for name, entry, precisions in (
        ("MiniLM", MINILM, ("LiteRT float32", "LiteRT int8 dynamic", "OpenVINO float32", "OpenVINO int8 weights")),
        ("ResNet-50", RESNET, ("LiteRT float32", "OpenVINO float32", "OpenVINO int8")),
    )
    for precision in precisions
}
"""Each function gets the cache's folder."""
PAIRS["An encoder of MiniLM's size, JAX"] = functools.partial(port, ported.in_jax)
PAIRS["An encoder of MiniLM's size, MindSpore"] = functools.partial(port, ported.in_mindspore)


def seconds(function: Callable[[], object], repeats: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return min(once() for _ in range(repeats))


def measured(name: str, pair: Pair, repeats: int) -> tuple[str, str, str, bool]:
    compare = functools.partial(layerglass.diff, pair.golden, pair.suspect, pair.inputs)
    if (report := compare()).verdict in ("diverged", "inconclusive"):
        sys.exit(f"{name} is healthy, but diff says:\n{report}")
    with torch.no_grad():
        golden = seconds(lambda: pair.golden(**pair.inputs), repeats + 1)
    suspect = seconds(pair.load(), repeats + 1)
    loading = max(seconds(lambda: pair.load()(), repeats) - suspect, 0)
    whole = seconds(compare, repeats)
    ratio = (whole - loading) / (golden + suspect)
    result = f"{whole:.2f} s, less {loading:.2f} s of loading, against {golden + suspect:.2f} s: {ratio:.1f} ×"
    return name, result, f"{TARGET} ×", ratio <= TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cache", type=Path, default=Path(__file__).parents[1] / "build" / "zoo")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    def cases() -> Iterator[tuple[str, str, str, bool]]:
        for name, make in PAIRS.items():
            if not options.words or any(word in name for word in options.words):
                yield measured(name, make(options.cache), options.repeats)

    return print_table(cases())


if __name__ == "__main__":
    sys.exit(main())
