"""Runs each page's Python, block after block, with stand-ins for what the reader is taken to have."""

import argparse
import re
import runpy
import shutil
import types
from pathlib import Path

import duckdb
import numpy as np
import pyarrow
import pytest
import torch
import transformers
from manual.stand_ins import stand_ins  # noqa: F401

import layerglass
from layerglass import training

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
# tests/drawing, tests/notebooks, tests/runtimes and tests/support run these, on what they need.
ELSEWHERE = re.compile(r"class Mermaid|%layerglass|onnx\.inliner|import jax|import mindspore|get_parameters")


def blocks_of(page):
    return [block for block in BLOCK.findall(page.read_text(encoding="utf-8")) if not ELSEWHERE.search(block)]


def anywhere():
    torch.manual_seed(0)  # As for the stand-ins' export.
    model, inputs = runpy.run_path("model.py")["build"]()
    names = {name: getattr(training, name) for name in training.__all__}
    names |= {"layerglass": layerglass, "np": np, "model": model, "module": model, "inputs": inputs}
    return names | {"golden": model, "suspect": "model.onnx", "optimizer": torch.optim.SGD(model.parameters(), 0.1)}


def for_capture():
    for name in ("ids", "logits", *(f"layer{number}" for number in range(12))):
        np.save(name, np.ones((1, 3)))
    model = transformers.GPT2LMHeadModel.from_pretrained("hub")
    batches = [{"input_ids": torch.ones(1, 3).long(), "labels": torch.ones(1, 3).long()}] * 4
    arrays = {"x": np.ones((1, 3)), "integers": np.ones((3, 3), np.int8), "scales": np.ones((3, 1), np.float32)}
    arrays |= {"levels": np.ones((1, 3), np.uint8), "logits": np.ones((1, 3), np.float16)}
    return arrays | {"model": model, "batches": batches, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}


def for_readme():
    shutil.copy("gpt2.onnx", "model.onnx")
    return {"model": transformers.GPT2LMHeadModel.from_pretrained("hub"), "ids": torch.ones(1, 3).long()}


def for_run_format():
    folder = Path("runs/before")
    return {"pyarrow": pyarrow, "duckdb": duckdb, "folder": folder, "path": next(folder.glob("*.arrows"))}


def for_runs():
    shutil.copytree("runs/before", "runs/first", dirs_exist_ok=True)
    return {}


def for_training():
    return {
        "loader": [(torch.randn(8, 16), torch.randn(8, 4))] * 2,
        "loss_function": torch.nn.MSELoss(),
        "evaluate": lambda model: 1.0,
        "Trainer": lambda *_, callbacks: callbacks,  # tests/training runs the real one.
        **{name: {"w": np.ones(3)} for name in ("weights", "new_weights", "moments", "gradients")},
        "args": argparse.Namespace(lr=0.1),
        "array": np.arange(9.0),
    }


GIVEN = {
    "README.md": for_readme,
    "capture.md": for_capture,
    "run-format.md": for_run_format,
    "runs.md": for_runs,
    "training.md": for_training,
}
# What a reader does between the lines, or cannot wait for.
EDITS = {
    'metric="val/loss")\n...\n': 'metric="val/loss")\n'
    'with layerglass.watch(model, optimizer, "runs/saved", [saver]) as run:\n'
    '    for _ in range(500):\n        run.log({"val/loss": 1.0})\n        run.step(1.0)\n',
    "viewer.wait()": "viewer.stop()",
    "range(3990, 4010)": "range(1, 3)",
}
PAGES = [page for page in sorted([ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]) if blocks_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_on(page, stand_ins, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    monkeypatch.setenv("BROWSER", "true")
    names = anywhere() | GIVEN.get(page.name, dict)()
    for block in blocks_of(page):
        for old, new in EDITS.items():
            block = block.replace(old, new)
        exec(compile(block, page.name, "exec"), names)
        for name, test in list(names.items()):
            if name.startswith("test_") and isinstance(test, types.FunctionType):
                test()
        shutil.rmtree("run", ignore_errors=True)
