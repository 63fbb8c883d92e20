"""The command, its report and its refusals."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import zoo
from click.testing import CliRunner
from safetensors.torch import save_file

import layerglass
from layerglass.cli import main

ROOT = Path(__file__).parents[2]


def run(*arguments):
    return CliRunner().invoke(main, ["diff", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modèles")
    model, inputs = zoo.build("vit")
    zoo.export(model, inputs, folder / "good.onnx")
    zoo.change(model, "blocks.1.attention.key.weight", torch.t)
    zoo.export(model, inputs, folder / "bad.onnx")
    save_file(model.state_dict(), folder / "bad.safetensors")
    zoo.export(*zoo.build("cnn"), folder / "other.onnx")
    np.savez(folder / "inputs.npz", image=inputs["image"].numpy())
    (folder / "model.py").write_text("import zoo\nprint('loading')\nmodule = zoo.build('vit')[0]\ndef pair(): return zoo.build('vit')\n")  # fmt: skip  # noqa: E501
    return folder


@pytest.fixture(autouse=True)
def beside_the_files(files, monkeypatch):
    monkeypatch.chdir(files)


@pytest.mark.parametrize(
    ("arguments", "verdict", "status"),
    [
        ("good.onnx good.onnx", "match", 0),
        ("good.onnx bad.onnx --input inputs.npz", "diverged", 1),
        ("good.onnx other.onnx", "inconclusive", 2),
        ("model.py:pair good.onnx --suspect-provider CPU", "match", 0),
        ("model.py:module model.py:module --input inputs.npz --suspect-dtype bf16 --suspect-device cpu", "noise", 0),
        ("model.py:pair model.py:pair --weights bad.safetensors --backward", "diverged", 1),
    ],
)
def test_verdicts_and_exit_status(arguments, verdict, status):
    result = run(*arguments.split(), "--json")
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (report["verdict"], result.exit_code) == (verdict, status)
    assert [culprit["module"] for culprit in report["culprits"]] == ["blocks.1.attention.key"] * (status == 1)
    assert run(*arguments.split()).stdout.startswith(verdict.upper())


def test_the_report_is_plain_fits_a_screen_and_owns_up_to_seeded_inputs():
    text = run("good.onnx", "bad.onnx").stdout
    assert "\x1b" not in text
    assert len(text.splitlines()) < 24
    assert "/blocks.1/attention/key/MatMul (MatMul)" in text
    assert "No inputs were given" in text


def test_a_saved_report_shows_the_same(tmp_path):
    saved = tmp_path / "report.json"
    first = run("good.onnx", "bad.onnx", "-o", saved)
    again = run(saved)
    assert (again.stdout, again.exit_code) == (first.stdout, 1)
    assert json.loads(run(saved, "--json").stdout) == layerglass.diff("good.onnx", "bad.onnx").to_dict()
    graph = layerglass.Report.load(saved).graph
    blamed = [graph.nodes[index].name for index, status in graph.overlays["status"].items() if status == "culprit"]
    assert blamed == ["/blocks.1/attention/key/MatMul"]


def test_a_report_is_saved_in_the_format_that_its_name_says(tmp_path):
    report = layerglass.diff("good.onnx", "bad.onnx", "inputs.npz")
    assert not any("random ones" in note for note in report.notes)
    for name, start in (("a.TXT", b"DIVERGED"), ("a.png", b"\x89PNG"), ("a.dot", b"digraph"), ("a.report", b"{")):
        report.save(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    assert pickle.loads(pickle.dumps(report)) == report  # So a worker process can return it.


def test_an_input_of_any_name_is_saved(tmp_path):
    model = zoo.write_onnx(tmp_path / "m.onnx", "g (float[2] file) => (float[2] y) { y = Tanh(file) }")
    layerglass.diff(model, model, {"file": np.array([1, 2], np.float32)}, save_input=tmp_path / "kept.npz")
    assert np.load(tmp_path / "kept.npz")["file"].tolist() == [1, 2]


def test_a_report_of_version_1_opens():
    result = run(Path(__file__).with_name("report_v1.json"))
    assert result.exit_code == 1
    assert "The weight w differs" in result.stdout


def test_control_characters_in_names_stay_text(tmp_path):
    model = zoo.onnx.load("bad.onnx")
    for node in model.graph.node:
        node.name += "\x1b[2J\n"
    zoo.onnx.save(model, tmp_path / "m.onnx")
    assert "MatMul\\x1b[2J\\n" in run("good.onnx", tmp_path / "m.onnx").stdout


@pytest.fixture(scope="module")
def bad_files(files):
    (files / "cut.onnx").write_bytes((files / "good.onnx").read_bytes()[:5000])
    (files / "empty.onnx").touch()
    (files / "text.onnx").write_text("hello, this is no model")
    (files / "broken.py").write_text("raise ValueError('no\\ngood')")
    (files / "future.json").write_text('{"format": "layerglass-report", "version": 99}')
    (files / "damaged.json").write_text('{"format": "layerglass-report", "version": 1}')
    np.savez(files / "small.npz", image=np.zeros((2, 3, 8, 8), np.float32))
    np.savez(files / "flat.npz", image=np.zeros(3, np.float32))
    zoo.write_onnx(files / "custom.onnx", "g (float[2] x) => (float[2] y) { y = own.Mystery(x) }")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("good.onnx missing.onnx", "missing.onnx: No such file"),
        ("good.onnx cut.onnx", "cut.onnx: truncated"),
        ("good.onnx empty.onnx", "empty.onnx: the file is empty"),
        ("text.onnx good.onnx", "text.onnx: truncated or not an ONNX model"),
        ("good.onnx .", "are not one model"),
        ("good.onnx bad.safetensors", "weights alone cannot run"),
        ("custom.onnx custom.onnx", "Mystery"),
        ("good.onnx bad.onnx --input small.npz", "has the shape [2, 3, 16, 16], and got [2, 3, 8, 8]"),
        ("model.py:module model.py:module --input flat.npz", "does not run on these inputs"),
        ("good.onnx bad.onnx --input missing.npz", "missing.npz: No such file"),
        ("good.onnx bad.onnx --text hello", "--processor"),
        ("good.onnx bad.onnx --suspect-provider abacus", "no provider 'abacus'"),
        ("good.onnx bad.onnx --suspect-dtype float16", "takes no --suspect-dtype"),
        ("good.onnx bad.onnx --map nonsense", "--map nonsense"),
        ("good.onnx bad.onnx -o bad.onnx", "would overwrite an input"),
        ("good.onnx model.py:pair --suspect-dtype int3", "cannot cast"),
        ("good.onnx model.py:pair --suspect-device abacus", "cannot move it"),
        ("good.onnx model.py:pair --weights inputs.npz", "none of its names"),
        ("good.onnx model.py", "say which model"),
        ("good.onnx model.py:nothing", "defines no 'nothing'"),
        ("good.onnx broken.py:model", "ValueError: no good"),
        ("good.onnx", "to compare two models, name both"),
        ("future.json", "version 99"),
        ("damaged.json", "damaged"),
    ],
)
def test_bad_input_gets_one_line(bad_files, arguments, said):
    result = run(*arguments.split())
    (line,) = [line for line in result.stderr.splitlines() if line != "loading"]
    assert said in line
    assert (result.exit_code, result.stdout) == (2, "")


def without(modules, *arguments):
    script = f"import sys; sys.modules.update(dict.fromkeys({modules})); from layerglass.cli import main; main()"
    return subprocess.run([sys.executable, "-c", script, "diff", *arguments], capture_output=True, text=True)


def test_two_onnx_files_need_no_framework():
    assert without(["torch", "transformers"], "good.onnx", "bad.onnx").stdout.startswith("DIVERGED")
    missing = without(["torch", "transformers"], "hf:gpt2", "bad.onnx")
    assert (missing.returncode, missing.stderr.count("\n")) == (2, 1)
    assert "layerglass[transformers]" in missing.stderr


def test_assert_matches_fails_with_the_report():
    assert layerglass.assert_matches("good.onnx", "good.onnx").verdict == "match"
    with pytest.raises(AssertionError, match=r"(?s)DIVERGED.*blocks\.1\.attention\.key"):
        layerglass.assert_matches("good.onnx", "bad.onnx")
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        layerglass.assert_matches("good.onnx", "other.onnx")
    with pytest.raises(AssertionError, match="not within 1e-05"):
        layerglass.assert_matches("model.py:pair", "model.py:pair", suspect_dtype="bfloat16", max_error=1e-5)


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar_and_colour():
    import pty

    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "layerglass", "diff", "good.onnx", "bad.onnx"]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env={**os.environ, "TERM": "xterm"}):
        os.close(terminal)
        shown = b""
        while b"Compared" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert b"Loading" in shown
    assert b"\x1b[31m\x1b[1mDIVERGED" in shown


SPILLS_THEN_WAITS = """
import pathlib, time, torch
from layerglass.runtimes import store
store.MEMORY_BUDGET = 0
class Model(torch.nn.Module):
    def forward(self, x):
        x = x.sin()
        pathlib.Path(__file__).with_name("waiting").touch()
        time.sleep(60)
def slow(): return Model()
def quick(): return torch.nn.Tanh(), torch.randn(100, 100)
"""


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_leaves_no_tensors_behind(tmp_path):
    (tmp_path / "m.py").write_text(SPILLS_THEN_WAITS)
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-m", "layerglass", "diff", f"{tmp_path}/m.py:quick", f"{tmp_path}/m.py:slow"]
    process = subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
    )
    while not (tmp_path / "waiting").exists() and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == ("layerglass: interrupted\n", 130)
    assert [path for path in scratch.rglob("*") if path.is_file()] == []


def test_the_demo_finds_its_fault(tmp_path):
    demo = subprocess.run([sys.executable, ROOT / "examples/demo.py", tmp_path], capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    assert "DIVERGED  1 fault." in demo.stdout
    assert "1. blocks.2.merge\n" in demo.stdout


def test_the_golden_takes_a_checkpoint_and_the_refusals_lead_there(tmp_path, cli):
    (tmp_path / "net.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(8, 4)\n")
    trained, saved, exported = torch.nn.Linear(8, 4), tmp_path / "net.pt", tmp_path / "net.onnx"
    torch.save(trained.state_dict(), saved)
    torch.onnx.export(trained, (torch.zeros(2, 8),), exported, dynamo=False)
    golden = f"{tmp_path / 'net.py'}:build"
    assert "add --golden-weights" in cli("diff", saved, exported).output
    assert "use --golden-weights" in cli("diff", golden, exported, "--weights", saved).output
    assert cli("diff", golden, exported, "--golden-weights", saved).exit_code == 0
    assert layerglass.diff(golden, exported, golden_weights=trained.state_dict()).verdict == "match"
    assert layerglass.diff(golden, exported).verdict != "match"
