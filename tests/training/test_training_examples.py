"""Runs the examples, and the two benchmarks that are scores and not timings."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from layerglass import read_run
from layerglass.training import list_checkpoints

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
DIAGNOSES = runpy.run_path(str(ROOT / "benchmarks/diagnoses.py"))
CASES = DIAGNOSES["FAULTY"] | DIAGNOSES["HEALTHY"]


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def run_example(name, folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, str(folder)])
    return runpy.run_path(str(ROOT / "examples" / name))


def test_linear_regression(tmp_path, monkeypatch, capsys):
    model = run_example("linear_regression.py", tmp_path, monkeypatch)["model"]
    assert model.weight[0].tolist() == pytest.approx([1, -2, 3, 0.5], abs=0.03)
    assert "epoch 5  iteration 80  loss" in capsys.readouterr().out
    log = read_run(tmp_path)
    assert (len(log.steps("update_ratio/weight")), log.findings(), list_checkpoints(tmp_path)[-1].epoch) == (9, [], 5)


def test_the_cnn_killed_and_resumed_ends_with_the_same_bits(tmp_path, monkeypatch):
    whole = run_example("digits_cnn.py", tmp_path / "whole", monkeypatch)["model"]
    command = [sys.executable, ROOT / "examples/digits_cnn.py", tmp_path / "cut"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "iteration 70" in line)
        process.kill()
    assert read_run(tmp_path / "cut").status == "killed"
    resumed = run_example("digits_cnn.py", tmp_path / "cut", monkeypatch)["model"]
    assert all(map(torch.equal, whole.state_dict().values(), resumed.state_dict().values()))
    log = read_run(tmp_path / "cut")
    assert log.scalar("loss")[1].tolist() == read_run(tmp_path / "whole").scalar("loss")[1].tolist()
    assert log.lineage["resumed_from"]["step"] >= 60
    assert (log.lineage["metrics"]["val/accuracy"] > 0.9, log.findings()) == (True, [])


@pytest.mark.parametrize("name", CASES)
def test_a_planted_fault_is_found_and_a_healthy_run_is_quiet(tmp_path, name):
    findings = DIAGNOSES["train"](CASES[name], tmp_path, 0)
    assert DIAGNOSES["is_right"](CASES[name], findings), findings


def test_runs_survive_being_killed():
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/crashes.py", "--kills", "4"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
