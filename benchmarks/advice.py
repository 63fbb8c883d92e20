"""Precision advice on int8 MiniLM, against picking layers by their own error.

    python benchmarks/advice.py

The advice sees one set of sentences and is measured on another. Its rival keeps layers in float in the order of the
error that each adds to its own result, and stops as soon as the error on the held-out sentences is halved. Where the
advice changes the quantizer's settings, the rival runs with and without that change, and its better result counts. It
needs the dev extra, and downloads MiniLM. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import contextlib
import logging
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from measuring import print_table
from onnxruntime.quantization import quantize_dynamic
from sentences import HELD_OUT, TUNING
from transformers import AutoTokenizer

import layerglass

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def encoded(sentences: str) -> dict[str, Any]:
    return dict(AutoTokenizer.from_pretrained(REPOSITORY)(sentences.split("\n"), padding=True, return_tensors="np"))


def error_of(path: str, inputs: dict[str, Any], expected: Any) -> float:
    found = ort.InferenceSession(path).run(None, inputs)[0]
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def case(name: str, suspect: str) -> tuple[str, str, str, bool]:
    held_out = encoded(HELD_OUT)
    expected = ort.InferenceSession("model.onnx").run(None, held_out)[0]
    start = time.perf_counter()
    advice = layerglass.diff("model.onnx", suspect, encoded(TUNING), advise=True).advice
    seconds = time.perf_counter() - start

    def error_after(code: str) -> float:
        exec(code, {})
        return error_of("mixed.onnx", held_out, expected)

    before, after = error_of(suspect, held_out, expected), error_after(advice["code"])
    by_own_error = sorted(advice["layers"], key=lambda layer: -layer["error"])

    def rival(code: str) -> tuple[int, str]:
        for count in range(len(by_own_error) + 1):
            names = [part for layer in by_own_error[:count] for part in layer["needs"]]
            error = error_after(re.sub(r"(?s)nodes_to_exclude = \[.*?\]\n", f"nodes_to_exclude = {names}\n", code))
            if error <= before / 2:
                break
        weights = sum(layer["weights"] for layer in by_own_error[:count])
        return weights, f"to {error:.2%} with {weights:,} ({len(names)} kept)"

    def kept(choice: dict[str, Any]) -> str:
        return f"with {choice['weights_kept']:,} weights ({len(choice['keep'])} kept)"

    fewest, told = rival(advice["code"])
    changed = "".join(f" and `{key}={value}`" for key, value in advice["changed"].items())
    result = f"{before:.2%} to {after:.2%} {kept(advice)}{changed}, found in {seconds:.0f} s; by own error, {told}"
    if plain := advice["unchanged"]:
        weights, told = rival(plain["code"])
        fewest = min(fewest, weights)
        result += f". With no setting changed: to {error_after(plain['code']):.2%} {kept(plain)}; by own error, {told}"
    return name, result, "half the error, fewer weights", after <= before / 2 and advice["weights_kept"] < fewest


def cases() -> Iterator[tuple[str, str, str, bool]]:
    shutil.copy(hf_hub_download(REPOSITORY, "onnx/model.onnx"), "model.onnx")
    quantize_dynamic("model.onnx", "int8.onnx")
    yield case("`quantize_dynamic` with its defaults", "int8.onnx")
    quantize_dynamic("model.onnx", "channels.onnx", per_channel=True)
    yield case("`quantize_dynamic`, per channel", "channels.onnx")
    yield case("The published `model_quantized.onnx`", hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx"))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(Path(folder)):
        status = print_table(cases())
    sys.exit(status)
