"""Faults that show only on some inputs."""

import json
import warnings

import numpy as np
import pytest
import torch
import zoo
from click.testing import CliRunner
from torch import nn

import layerglass
from layerglass.cli import main
from layerglass.diagnosis.sweep import sizes as sweep_sizes

TOKENS = {"input_ids": torch.arange(3, 13)[None], "attention_mask": torch.ones(1, 10, dtype=torch.long)}
SEQUENCE = {0: "batch", 1: "length"}


class Visible(nn.Module):
    """Attention is limited to a window, which the given input is too short to fill."""

    def __init__(self, window):
        super().__init__()
        self.window, self.padding = window, lambda mask: mask

    def forward(self, mask):
        places = torch.arange(mask.shape[1])
        near = (places[:, None] - places).abs() < self.window
        return torch.where(near & self.padding(mask)[:, None, None].bool(), 0.0, -1e4)


class Encoder(nn.Module):
    def __init__(self, window=40, positions=100):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.positions = nn.Embedding(60, 32), nn.Embedding(positions, 32)
        self.blocks = nn.ModuleList(zoo.Block(32) for _ in range(2))
        self.masks = nn.ModuleList(Visible(window) for _ in range(2))
        self.eval()

    def forward(self, input_ids, attention_mask):
        x = self.embed(input_ids) + self.positions(torch.arange(input_ids.shape[1]))
        for block, mask in zip(self.blocks, self.masks, strict=True):
            x, _ = block(x, mask=mask(attention_mask))
        return x


def exported(model, inputs, path, axes):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names, axes = list(inputs), dict.fromkeys(inputs, axes)
        torch.onnx.export(model, tuple(inputs.values()), path, dynamo=False, input_names=names, dynamic_axes=axes)
    return path


@pytest.fixture(params=["pytorch", "onnx"])
def in_form(request, tmp_path):
    return lambda model: exported(model, TOKENS, tmp_path / "m.onnx", SEQUENCE) if request.param == "onnx" else model


def swept(golden, suspect, inputs, **options):
    assert layerglass.diff(golden, suspect, inputs, **options).verdict in ("match", "noise")
    return layerglass.diff(golden, suspect, inputs, sweep=True, **options)


def varied(report):
    return {trial["varied"] for trial in report.sweep["trials"] if trial["error"] is not None}


def test_a_healthy_model_passes_every_variation(in_form):
    report = swept(Encoder(), in_form(Encoder()), TOKENS)
    assert (report.verdict, report.sweep["fixed_sizes"]) == ("match", []), str(report)
    assert varied(report) == {"given", "batch", "length", "padding", "tokens"}
    assert max(t["size"] for t in report.sweep["trials"] if t["varied"] == "length" and t["outcome"] == "agrees") == 100


def test_a_mask_fault_that_needs_padding(in_form):
    suspect = Encoder()
    suspect.masks[1].padding = torch.ones_like
    report = swept(Encoder(), in_form(suspect), TOKENS)
    assert report.verdict == "diverged", str(report)
    assert report.sweep["diagnosed"] == "1 padded on the right"
    (culprit,) = report.culprits  # An export shares what the two masks have in common.
    assert culprit.module.startswith("masks.") and any("masks.1" in node for node in culprit.region), str(report)


def test_one_rows_mask_used_for_all():
    suspect = Encoder()
    suspect.masks[0].padding = lambda mask: mask[:1]
    report = swept(Encoder(), suspect, TOKENS)
    assert (report.verdict, report.sweep["shapes"]["input_ids"]) == ("diverged", [2, 10]), str(report)


def test_a_fault_that_needs_a_long_sequence_is_shown_on_the_shortest(in_form, tmp_path):
    suspect = Encoder()
    suspect.masks[1].window = 41
    suspect = in_form(suspect)
    report = swept(Encoder(), suspect, TOKENS, save_input=tmp_path / "failing.npz")
    assert (report.verdict, report.sweep["diagnosed"]) == ("diverged", "length 41"), str(report)
    assert [culprit.module for culprit in report.culprits] == ["masks.1"], str(report)
    assert not report.sweep["fixed_sizes"]
    assert layerglass.diff(Encoder(), suspect, dict(np.load(tmp_path / "failing.npz"))).culprits == report.culprits


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.pool, self.last = nn.Linear(8, 16), zoo.Apply(pool), nn.Linear(16, 4)

    def forward(self, x):
        return self.last(self.pool(self.first(x).tanh()))


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: x.sum(1) / int(x.shape[1]),
        lambda x: x.reshape(-1, int(x.shape[1]), 16).mean(1),
        lambda x: sum(x[:, step] for step in range(x.shape[1])),
        lambda x: x * torch.arange(int(x.shape[1]))[:, None],
    ],
    ids=["divisor", "reshape", "loop", "table"],
)
def test_a_size_that_tracing_baked_in(pool, tmp_path):
    model, inputs = Pooled(pool), {"x": torch.from_numpy(zoo.normal(2, 6, 8))}
    report = swept(model, exported(model, inputs, tmp_path / "m.onnx", SEQUENCE), inputs)
    assert zoo.modules(report) == ["pool"], str(report)
    assert report.culprits[0].explanation.startswith("Length 6 was fixed at export"), str(report)
    assert ("introduces" in str(report)) == (report.output_error is not None)
    assert [(entry["dimension"], entry["how"]) for entry in report.sweep["fixed_sizes"]] == [("length", "traced")]


def test_a_size_that_the_file_declares_is_told_but_is_no_fault(tmp_path):
    model, inputs = Pooled(lambda x: x.mean(1)), {"x": torch.from_numpy(zoo.normal(2, 6, 8))}
    report = swept(model, exported(model, inputs, tmp_path / "m.onnx", {0: "batch"}), inputs)
    assert report.verdict == "match"
    assert "Length 6 was fixed at export: its input declares it" in str(report)


def test_an_image_size_at_which_pooling_differs():
    golden, inputs = zoo.build("cnn")
    suspect, _ = zoo.build("cnn")
    golden[1], suspect[1] = nn.MaxPool2d(2), nn.MaxPool2d(2, ceil_mode=True)
    report = swept(golden, suspect, inputs)
    assert zoo.modules(report)[0] == "1", str(report)
    assert any(size % 2 for size in report.sweep["shapes"]["input"][2:])


def test_a_magnitude_at_which_a_clamp_bites():
    golden, suspect = (nn.Sequential(Pooled(nn.Identity()).first, step) for step in (nn.ReLU(), nn.ReLU6()))
    report = swept(golden, suspect, {"input": zoo.normal(3, 8)})
    assert (zoo.modules(report), report.sweep["diagnosed"]) == (["1"], "values × 10")


@pytest.mark.parametrize("name", ["decoder", "lstm", "moe", "cnn"])
def test_rounding_is_no_fault_on_any_variation(name, monkeypatch):
    monkeypatch.setattr(sweep_sizes, "LONGEST", 65)
    model, inputs = zoo.build(name)
    report = swept(model, model, inputs, suspect_dtype="bfloat16")
    assert report.verdict == "noise", str(report)
    assert len(varied(report)) > 2


def test_a_fault_on_the_given_input_needs_no_sweep():
    golden, inputs = zoo.build("mlp")
    suspect, _ = zoo.build("mlp")
    zoo.change(suspect, "3.weight", torch.t)
    report = layerglass.diff(golden, suspect, inputs, sweep=True)
    assert (zoo.modules(report), len(report.sweep["trials"])) == (["3"], 1)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    exported(Encoder(), TOKENS, folder / "good.onnx", SEQUENCE)
    exported(Encoder(window=20), TOKENS, folder / "bad.onnx", SEQUENCE)
    for name, length in {"short": 5, "middle": 30, "long": 60, "beyond": 200}.items():
        ids = np.arange(length)[None] % 60
        np.savez(folder / f"{name}.npz", input_ids=ids, attention_mask=np.ones_like(ids))
        np.save(folder / f"{name}.npy", ids)
    np.save(folder / "attention_mask.npy", np.ones((1, 30), np.int64))
    return folder


@pytest.mark.parametrize(
    ("names", "status", "diagnosed"),
    [
        ("long.npz short.npz middle.npz beyond.npz", 1, "middle.npz"),
        ("short.npz beyond.npz", 0, "short.npz"),
        ("short.npy long.npy", 1, "long.npy"),
        ("middle.npy attention_mask.npy", 1, None),
    ],
)
def test_several_files_are_several_inputs_unless_they_add_up_to_one(names, status, diagnosed, files, monkeypatch):
    monkeypatch.chdir(files)
    arguments = ["diff", "good.onnx", "bad.onnx", *(f"--input={name}" for name in names.split())]
    result = CliRunner().invoke(main, [*arguments, "--json", "-o", "report.json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    report = json.loads(result.stdout)
    assert (report["sweep"] or {}).get("diagnosed") == diagnosed
    assert ("beyond" in names) == any("beyond.npz was left out" in note for note in report["notes"])
    assert (diagnosed or "DIVERGED") in CliRunner().invoke(main, ["diff", "report.json"]).stdout


def test_a_list_of_mappings_is_several_inputs(files):
    sets = [dict(np.load(files / f"{name}.npz")) for name in ("short", "long")]
    assert layerglass.diff(files / "good.onnx", files / "bad.onnx", sets).sweep["diagnosed"] == "inputs[1]"


@pytest.mark.parametrize(("saved", "message"), [("short.npz", "would overwrite an input"), ("x.txt", "saved as .npz")])
def test_the_input_is_saved_only_where_it_does_no_harm(saved, message, files, monkeypatch):
    monkeypatch.chdir(files)
    result = CliRunner().invoke(main, ["diff", "good.onnx", "bad.onnx", "--input", "short.npz", "--save-input", saved])
    assert (result.exit_code, message in result.stderr) == (2, True)
