"""`capture` needs nothing of a runtime but its trace, and nothing of PyTorch."""

import contextlib
import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from recorded import tree_of

import layerglass
from layerglass import LayerglassError
from layerglass.cli.capture import command
from layerglass.graph.operators import Op, OperatorTable
from layerglass.runtimes import registry


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "numpy_runtime")
    module = importlib.import_module("test_numpy_runtime")
    found = [module.RUNTIME, *registry.runtimes()]
    monkeypatch.setattr(registry, "installed", lambda *_: found)
    return module


def capture_port(folder, change="pass", *options):
    file = folder.with_suffix(".py")
    lines = [
        "from test_numpy_runtime import X, port",
        "def build():",
        "network = port()",
        change,
        "return network, (X,)",
    ]
    file.write_text("\n".join(lines[:2]) + "".join(f"\n    {line}" for line in lines[2:]))
    return CliRunner().invoke(command, [f"{file}:build", "-o", str(folder), *options], catch_exceptions=False)


def test_a_fault_in_a_captured_numpy_model_is_located(example, tmp_path):
    right, wrong = tmp_path / "right", tmp_path / "wrong"
    capture_port(right)
    capture_port(wrong, "network.layers['layer2'].op = 'relu'")
    assert layerglass.diff(example.golden(), right).verdict == "match"
    for golden in (example.golden(), example.port(), right):
        assert [culprit.module for culprit in layerglass.diff(golden, wrong).culprits] == ["layer2"]
    assert "onnx" not in (right / "rank0" / "step0.jsonl").read_text()


def test_a_capture_keeps_the_canonical_operators_of_its_runtime(example, tmp_path, monkeypatch):
    monkeypatch.setattr(OperatorTable, "canonical", lambda table, op: Op.SOFTMAX)
    capture_port(tmp_path / "run")
    monkeypatch.undo()
    assert {call.canonical for call in tree_of(tmp_path / "run").root.walk() if call.kind == "operator"} == {Op.SOFTMAX}


def test_a_runtime_is_traced_under_its_own_seed(example, tmp_path, monkeypatch):
    kind, events = sys.modules["numpy_runtime"].NetworkModel, []
    trace = kind.trace

    @contextlib.contextmanager
    def seeded(self):
        events.append("seed")
        yield
        events.append("restore")

    monkeypatch.setattr(kind, "seeded", seeded, raising=False)
    monkeypatch.setattr(kind, "trace", lambda *args, **named: events.append("trace") or trace(*args, **named))
    capture_port(tmp_path / "run")
    assert events == ["seed", "trace", "restore"]


def test_what_needs_hooks_is_refused_and_leaves_no_folder(example, tmp_path):
    with pytest.raises(LayerglassError, match="leave them out"):
        capture_port(tmp_path / "run", "pass", "--backward")
    for model in ("hf:gpt2", np.ones(2)):
        with pytest.raises(LayerglassError, match="or None to add arrays"):
            layerglass.capture(model, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_model_without_hooks_is_captured_when_the_recording_runs_it(example, tmp_path):
    with layerglass.capture(example.port(), tmp_path) as recording:
        recording.run((example.X,))
    assert layerglass.diff(example.port(), tmp_path).verdict == "match"


def test_arrays_are_captured_with_no_framework_installed(tmp_path):
    script = """
import sys
sys.modules.update(torch=None, onnx=None, onnxruntime=None)
import layerglass
with layerglass.capture(None, sys.argv[1]) as recording:
    recording.add("x", [1.0, 2.0], "input")
    recording.add("y", [2.0, 4.0], "output")
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert layerglass.diff(tmp_path, tmp_path).verdict == "match"
