"""Runs each page's Python, block after block, with stand-ins for what the reader is taken to have."""

import argparse
import re
import runpy
import shutil
import types

import duckdb
import numpy as np
import pytest
import torch
import transformers
from manual.pages import ENGLISH, blocks_of, name_of
from manual.stand_ins import stand_ins  # noqa: F401
from safetensors.torch import save_file

import layerglass
from layerglass import training

# tests/viewer, tests/runtimes and tests/op_support run these, and test_commands.py runs the tutorial's file.
ELSEWHERE = re.compile(r"%layerglass|onnx\.inliner|import jax|import mindspore|get_parameters|parallelize_|__main__")


def python_of(page):
    return [block for block in blocks_of(page, "python") if not ELSEWHERE.search(block)]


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
    return {"model": model, "batches": batches, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}


def for_run_format():
    return {"duckdb": duckdb, "folder": "runs/before"}


def for_runs():
    shutil.copytree("runs/before", "runs/first", dirs_exist_ok=True)
    return {}


def for_training():
    return {
        "loader": [(torch.randn(8, 16), torch.randn(8, 4))] * 2,
        "loss_function": torch.nn.MSELoss(),
        "evaluate": lambda model: 1.0,
        "Trainer": lambda *_, callbacks: callbacks,  # tests/training runs the real one.
        "args": argparse.Namespace(lr=0.1),
        "array": np.arange(9.0),
    }


def for_ci():
    model = anywhere()["model"]
    save_file(model.state_dict(), "checkpoint.safetensors")
    return {"MyModel": lambda: runpy.run_path("model.py")["build"]()[0]}


GIVEN = {
    "ci.md": for_ci,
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


@pytest.mark.parametrize("page", [page for page in ENGLISH if python_of(page)], ids=name_of)
def test_the_python_on(page, stand_ins, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    monkeypatch.setenv("BROWSER", "true")
    names = anywhere() | GIVEN.get(page.name, dict)()
    for block in python_of(page):
        for old, new in EDITS.items():
            block = block.replace(old, new)
        exec(compile(block, page.name, "exec"), names)
        for name, test in list(names.items()):
            if name.startswith("test_") and isinstance(test, types.FunctionType):
                test()
        shutil.rmtree("run", ignore_errors=True)
