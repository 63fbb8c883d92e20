"""The files in stored/ were written by released versions. They are never changed, and must always open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

import layerglass
from layerglass.formats.logs import native
from layerglass.profiling import Profile
from layerglass.training import list_checkpoints
from layerglass.viewer import preferences
from layerglass.viewer.dashboard.notes import read_notes

STORED = Path(__file__).with_name("stored")


class Net(nn.Module):
    """The golden of the files. The suspect had an epsilon of 0.1."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2)
        for index, parameter in enumerate(self.parameters()):
            parameter.data = torch.sin(torch.arange(parameter.numel()) * (index + 1.0)).reshape(parameter.shape)

    def forward(self, x):
        return self.last(self.norm(self.first(x)).relu())


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def with_keys_of(old, new):
    """`new` without the keys that later releases have added, at any depth."""
    if isinstance(old, dict):
        return {key: with_keys_of(value, new[key]) for key, value in old.items()}
    return [with_keys_of(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


def test_a_report(stored):
    report = layerglass.Report.load(stored / "report-1.json")
    assert report.culprits[0].module == "norm"
    assert report.culprits[0].cause.details["suspect"] == 0.1
    assert report.proof.complete
    written = json.loads((stored / "report-1.json").read_bytes())
    assert len(report.graph.nodes) == len(written.pop("graph")["nodes"])
    assert report.side_by_side.to_stored().keys() >= written.pop("exhibit").keys()
    written["proof"]["side"] = "suspect"  # The first release proved faults on no other side.
    del written["version"]
    assert with_keys_of(written, report.to_dict()) == written


def test_a_capture(stored):
    report = layerglass.diff(Net(), stored / "capture-1")
    assert [culprit.module for culprit in report.culprits] == ["norm"]
    assert "epsilon 0.1" in report.culprits[0].explanation


def test_a_profile(stored):
    profile = Profile.load(stored / "profile-1.json")
    assert profile.steps == 2
    assert "first" in str(profile)


def test_a_run(stored):
    run = layerglass.read_run(stored / "run-1")
    steps, values = run.scalar("loss")
    assert steps.tolist() == [1, 2, 3, 4]
    assert values == pytest.approx([1.00545704, 0.91669148, 0.7659328, 0.58712548])
    assert (run.status, run.config, run.problems) == ("finished", {"lr": 0.01}, [])
    assert run.entry("remark", "text") == "Grüße"
    assert np.array_equal(run.entry("eye", "tensor"), np.eye(2))
    assert (run.tags("image"), len(run.tags("histogram"))) == (["dot"], 21)
    assert run.graph().nodes


def test_a_run_whose_steps_go_back(stored):
    run = layerglass.read_run(stored / "repeats-1")
    np.testing.assert_array_equal(run.scalar("loss"), [[0, 1, 2, 1, 2, 3, 3], [6, 5, 4, 3, 2, np.nan, 1]])
    assert [finding.kind for finding in run.findings()] == ["nonfinite"]


def test_a_run_that_was_resumed_and_then_started_again(stored):
    attempts = layerglass.read_run(stored / "attempts-1").attempts()
    assert [(run.config["lr"], run.status, run.branched_at, run.profile_steps()) for run in attempts] == [
        (0.1, "finished", None, [4]),
        (0.2, "finished", 3, []),
        (0.3, "failed", None, []),
    ]
    assert [run.scalar("loss")[1].tolist() for run in attempts[:2]] == [[1, 1, 1, 1], [1, 1, 2]]
    assert [[saved["step"] for saved in run.lineage.get("checkpoints", [])] for run in attempts] == [[2, 4], [2], []]


def test_checkpoints(stored):
    checkpoints = list_checkpoints(stored / "run-1")
    assert [checkpoint.step for checkpoint in checkpoints] == [2, 4]
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 1, momentum=0.9)
    checkpoints[-1].load(model, optimizer=optimizer)
    assert model.last.bias.tolist() == pytest.approx([0.1004, -0.2607], abs=1e-4)
    assert (optimizer.param_groups[0]["lr"], len(optimizer.state)) == (0.01, 6)


def test_notes_and_preferences(stored, monkeypatch):
    assert read_notes(stored / "run-1") == {"note": "The baseline. 基线", "tags": ["keep"]}
    monkeypatch.setattr(preferences, "_path", lambda: stored / "viewer-1.json")
    assert preferences.read() == {"theme": "dark", "language": "zh"}


@pytest.mark.parametrize(
    ("file", "read"),
    [
        ("report-1.json", lambda folder: layerglass.Report.load(folder / "report-1.json")),
        ("profile-1.json", lambda folder: Profile.load(folder / "profile-1.json")),
        ("capture-1/rank0/capture.json", lambda folder: layerglass.diff(Net(), folder / "capture-1")),
        ("run-1/layerglass-notes.json", lambda folder: read_notes(folder / "run-1")),
    ],
)
def test_a_newer_file_is_refused(stored, file, read):
    (stored / file).write_text(json.dumps({**json.loads((stored / file).read_bytes()), "version": 99}))
    with pytest.raises(layerglass.LayerglassError, match=r"newer layerglass \(version 99"):
        read(stored)


def test_a_newer_checkpoint_is_refused(stored):
    checkpoint = list_checkpoints(stored / "run-1")[-1]
    with safe_open(checkpoint.path, "pt") as file:
        tensors, header = {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118
    save_file(tensors, checkpoint.path, {**header, "version": "99"})
    with pytest.raises(layerglass.LayerglassError, match=r"newer layerglass \(version 99"):
        checkpoint.load(Net())


def test_a_newer_log_is_refused(stored, monkeypatch):
    monkeypatch.setattr(native, "VERSION", 0)
    try:
        said = " ".join(layerglass.read_run(stored / "run-1").problems)
    except layerglass.LayerglassError as error:
        said = str(error)
    assert "newer layerglass (version 1" in said
