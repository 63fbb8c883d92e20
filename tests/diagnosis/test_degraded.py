"""A build with no faulty step whose outputs are not fit for use fails, in every form of comparison."""

import copy
import json
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from torch import nn

import layerglass


def data(seed, scale=1.0):
    return {"x": scale * np.random.default_rng(seed).standard_normal((64, 32)).astype(np.float32)}


def classifier():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 100, bias=False)).eval()
    model[2].weight.data *= 12
    return model


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A float file with an unnamed output, a sound int8 one, and one calibrated on data that is 30 times too large."""
    folder = tmp_path_factory.mktemp("degraded")
    paths = [str(folder / f"{name}.onnx") for name in ("float", "sound", "coarse")]
    torch.onnx.export(classifier(), (torch.zeros(64, 32),), paths[0], input_names=["x"], dynamo=False)

    class Reader(CalibrationDataReader):
        def __init__(self, scale):
            self.batches = (data(seed, scale) for seed in range(4))

        def get_next(self):
            return next(self.batches, None)

    quantize_static(paths[0], paths[1], Reader(1), reduce_range=True)  # All 8 bits saturate without VNNI.
    quantize_static(paths[0], paths[2], Reader(30))
    return paths


def far_from_zero():
    """Its logits lie near 250, where bfloat16 has a spacing of 1 or 2."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 100)).eval()
    model[2].weight.data *= 12
    model[2].bias.data += 280
    return model


class Named(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return {"logits": self.net(x)}


def test_a_coarse_build_is_degraded_and_a_sound_one_is_not(files):
    assert layerglass.assert_matches(files[0], files[1], data(0)).verdict == "noise"
    report = layerglass.diff(files[0], files[2], data(0))
    assert (report.verdict, report.culprits, report.outputs[0].kind) == ("degraded", [], "logits")
    with pytest.raises(AssertionError, match=r"(?s)DEGRADED.*first choices.*most harm.*Next:.*advise=True"):
        layerglass.assert_matches(files[0], files[2], data(0))


def test_the_users_limits_decide_both_ways(files):
    layerglass.assert_matches(files[0], files[2], data(0), max_kl=5)
    layerglass.assert_matches(files[0], files[2], data(0), max_error=0.9)
    assert layerglass.diff(files[0], files[1], data(0), max_kl=1e-6).verdict == "degraded"


def test_the_command_exits_with_1_and_spells_out_the_next_one(files, tmp_path):
    np.savez(tmp_path / "x.npz", **data(0))
    words = ["diff", files[0], files[2], "--input", "x.npz", "--min-top1", "0.9"]
    done = subprocess.run([sys.executable, "-m", "layerglass", *words], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"layerglass {' '.join(words)} --advise" in done.stdout


def test_every_saved_form_keeps_the_verdict(files, tmp_path):
    report = layerglass.diff(files[0], files[2], data(0))
    for name in ("r.json", "r.vis", "r.vis.db", "r.dot"):
        report.save(tmp_path / name)
    assert layerglass.Report.load(tmp_path / "r.json").outputs == report.outputs
    assert layerglass.diff(tmp_path / "r.vis").verdict == layerglass.diff(tmp_path / "r.vis.db").verdict == "degraded"
    nodes = json.loads((tmp_path / "r.vis").read_text())["NPU"]["node"]
    assert nodes[report.contributors[0].node]["data"]["precision_index"] > 0.5
    assert "Most harm: " in (tmp_path / "r.dot").read_text()


def test_a_degraded_build_gets_advice(files):
    report = layerglass.diff(files[0], files[2], data(0), advise=True)
    assert report.verdict == "degraded"
    assert report.advice["error_after"] < report.advice["error_before"]


def test_among_several_inputs_the_one_that_is_not_fit_is_named():
    model, inputs = Named(classifier()), [data(0), data(1), data(2, scale=30), data(3)]
    report = layerglass.diff(model, model, inputs, suspect_dtype="bfloat16", max_kl=0.002)
    trials = report.sweep["trials"]
    assert report.verdict == "degraded"
    assert [trial["outcome"] for trial in trials] == ["agrees", "agrees", "degraded", "agrees"]
    assert report.sweep["diagnosed"] == report.sweep["distribution"]["kl"]["worst_input"] == trials[2]["input"]
    assert report.sweep["distribution"]["kl"]["worst"] == max(trial["kl"] for trial in trials)
    assert "1 of 4 inputs" in report.headline
    assert "median" in str(report)


def test_a_sweep_keeps_a_degraded_verdict_and_does_not_fail_for_scaled_values():
    model = Named(far_from_zero())
    assert layerglass.diff(model, model, data(0), suspect_dtype="bfloat16", sweep=True).verdict == "degraded"
    model = Named(classifier())
    report = layerglass.diff(model, model, data(0), suspect_dtype="bfloat16", sweep=True, max_kl=0.002)
    assert report.verdict == "noise"
    assert any(trial["varied"] == "magnitude" and trial["outcome"] == "degraded" for trial in report.sweep["trials"])


def test_recordings_with_tensors_are_degraded_too(tmp_path):
    golden, x = Named(far_from_zero()), torch.from_numpy(data(0)["x"])
    for name, dtype in (("golden", torch.float32), ("suspect", torch.bfloat16)):
        model = copy.deepcopy(golden).to(dtype)
        with layerglass.capture(model, tmp_path / name, tensors=True):
            model(x.to(dtype))
    for first in (golden, tmp_path / "golden"):
        report = layerglass.diff(first, tmp_path / "suspect")
        assert (report.verdict, report.outputs[0].kl > 0.1) == ("degraded", True)
        assert layerglass.diff(first, tmp_path / "suspect", max_kl=2).verdict == "noise"


def test_a_limit_that_statistics_cannot_check_does_not_pass(tmp_path):
    model = classifier()
    with layerglass.capture(model, tmp_path / "run", tensors=False):
        model(torch.from_numpy(data(0)["x"]))
    assert layerglass.diff(tmp_path / "run", tmp_path / "run").verdict == "match"
    assert layerglass.diff(tmp_path / "run", tmp_path / "run", max_kl=0.1).verdict == "inconclusive"


class Chooser(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x).argmax(-1)


def test_changed_ids_fail_unless_they_were_near_ties():
    model = Chooser(far_from_zero())
    report = layerglass.diff(model, model, data(0), suspect_dtype="bfloat16")
    assert (report.verdict, report.outputs[0].kind) == ("degraded", "ids")
    assert report.output_error == pytest.approx(1 - report.outputs[0].agreement)
    model = Chooser(nn.Linear(32, 2))
    model.net.weight.data[1], model.net.bias.data[:] = model.net.weight.data[0] + 1e-3 * torch.randn(32), 3
    report = layerglass.diff(model, model, data(0), suspect_dtype="bfloat16")
    assert (report.verdict, report.outputs[0].agreement < 0.9) == ("noise", True)


def test_a_culprit_names_the_goldens_module():
    golden = classifier()
    suspect = nn.Sequential(OrderedDict(zip(("first", "act", "last"), copy.deepcopy(golden), strict=True)))
    suspect.last.weight.data *= 1.5
    assert [(c.module, c.golden_module) for c in layerglass.diff(golden, suspect, (data(0)["x"],)).culprits] == [
        ("last", "2")
    ]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8)

    def forward(self, input_ids, attention_mask=None):
        weights = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        return (self.table(input_ids) * weights[..., None]).sum(1)


class WithoutMask(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids):
        return self.inner(input_ids)


@pytest.mark.parametrize("mask", [{}, {"attention_mask": np.ones((2, 6), np.int64)}])
def test_a_sweep_never_pads_for_one_side_only(mask):
    golden = Masked()
    report = layerglass.diff(
        golden, WithoutMask(golden), {"input_ids": np.arange(12).reshape(2, 6), **mask}, sweep=True
    )
    assert report.verdict == "match"
    assert any("Only one of the models takes attention_mask" in note for note in report.notes) == bool(mask)
