import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import zoo
from causes.planted import FAULTS
from click.testing import CliRunner

import layerglass
from layerglass.cli import main

WITHOUT = """import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv[1].split(",")))
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")"""


def run(script, *arguments, without="layerglass"):
    return subprocess.run([sys.executable, "-c", WITHOUT, without, script, *arguments], capture_output=True, text=True)


@pytest.fixture
def exports(tmp_path):
    golden, suspect, inputs = FAULTS["epsilon"].models()
    return zoo.export(golden, inputs, tmp_path / "a.onnx"), zoo.export(suspect, inputs, tmp_path / "b.onnx"), inputs


def test_an_onnx_culprit_needs_only_onnx_runtime(exports, tmp_path):
    layerglass.diff(*exports, repro=tmp_path / "repro")
    folder = shutil.move(tmp_path / "repro" / "culprit_1", tmp_path / "sent élsewhere")
    assert [node.op_type for node in onnx.load(folder / "suspect.onnx").graph.node] == ["LayerNormalization"]
    failed = run(folder / "check.py", without="layerglass,torch,onnx")
    assert failed.returncode == 1
    assert failed.stderr.startswith("FAIL")
    assert "epsilon 1e-3" in failed.stderr
    assert run(folder / "check.py", "golden", without="layerglass,torch,onnx").returncode == 0
    model = onnx.load(folder / "suspect.onnx")
    next(attribute for attribute in model.graph.node[0].attribute if attribute.name == "epsilon").f = 1e-5
    onnx.save(model, folder / "suspect.onnx")
    assert run(folder / "check.py").stdout.startswith("OK")


def test_a_pytorch_culprit_in_bfloat16(tmp_path):
    report = layerglass.diff(*FAULTS["silu-for-gelu"].models(), suspect_dtype="bfloat16", repro=tmp_path)
    script = report.culprits[0].repro
    assert run(script).stderr.startswith("FAIL")
    assert run(script, "golden").returncode == 0


def test_names_from_the_model_stay_text(exports, tmp_path):
    model = onnx.load(exports[1])
    for node in model.graph.node:
        node.name += '"""\nraise SystemExit(7) # {x} \\'
    onnx.save(model, exports[1])
    report = layerglass.diff(*exports, repro=tmp_path / "repro")
    assert run(report.culprits[0].repro).returncode == 1


def test_the_optimizers_fault_fails_only_with_optimizations(tmp_path):
    text = """g (float[2, 6, 16] x) => (float[2, 6, 16] y) {
        h = MatMul(x, w)  mean = ReduceMean<axes = [-1]>(h)  centred = Sub(h, mean)  power = Pow(centred, four)
        moment = ReduceMean<axes = [-1]>(power)  safe = Add(moment, eps)  root = Sqrt(safe)
        unit = Div(centred, root)  scaled = Mul(unit, gain)  moved = Add(scaled, bias)  y = MatMul(moved, w)
    }"""
    weights = {"w": zoo.normal(16, 16), "gain": zoo.normal(16, seed=1), "bias": zoo.normal(16, seed=2)}
    numbers = {"four": np.float32(4), "eps": np.float32(1e-5)}
    path = zoo.write_onnx(tmp_path / "pow.onnx", text, **weights, **numbers)
    report = layerglass.diff(path, path, repro=tmp_path / "repro")
    if report.verdict == "match":
        pytest.skip("this ONNX Runtime no longer fuses it")
    (culprit,) = report.culprits
    assert culprit.cause.details == {"setting": "exponent", "golden": 4, "suspect": 2}
    assert report.proof.complete
    assert run(culprit.repro).stderr.startswith("FAIL")
    assert run(culprit.repro, "golden").returncode == 0


def test_a_folder_in_use_is_left_alone(exports, tmp_path):
    with pytest.raises(layerglass.LayerglassError, match="new or empty folder"):
        layerglass.diff(*exports, repro=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.onnx", "b.onnx"]


def test_the_command_names_the_script(exports, tmp_path):
    result = CliRunner().invoke(main, ["diff", *map(str, exports[:2]), "--repro", str(tmp_path / "out")])
    assert result.exit_code == 1
    assert "culprit_1/check.py" in result.output.replace("\n", "")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["culprit_1"]
