"""Faults planted in several architectures, each met in several forms."""

import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn

import layerglass


def weight(parameter, function):
    return parameter.rpartition(".")[0], lambda model: zoo.change(model, parameter, function)


def setting(path, **values):
    return path, lambda model: vars(model.get_submodule(path)).update(values)


def replaced(path, module):
    return path, lambda model: model.set_submodule(path, module)


GROSS = {
    "vit-flipped-patches": ("vit", weight("patches.weight", lambda w: w.flip(2))),
    "vit-attention-scale": ("vit", setting("blocks.1.attention", scale=1.0)),
    "vit-relu": ("vit", replaced("blocks.2.mlp.1", nn.ReLU())),
    "vit-zeroed": ("vit", weight("blocks.0.mlp.2.weight", torch.zeros_like)),
    "vit-last-layer": ("vit", weight("head.weight", lambda w: w.roll(1, 0))),
    "decoder-transposed-key": ("decoder", weight("blocks.1.attention.key.weight", torch.t)),
    "decoder-shifted-gain": ("decoder", weight("blocks.0.norm2.weight", lambda w: w + 1)),
    "decoder-embedding": ("decoder", weight("embed.weight", lambda w: w.roll(1, 0))),
    "encoder-value": ("encoder", weight("blocks.0.attention.value.weight", torch.t)),
    "lstm-gate-order": ("lstm", weight("lstm.weight_hh_l1", lambda w: w.roll(24, 0))),
    "lstm-transposed": ("lstm", weight("mix.weight", torch.t)),
    "lstm-sigmoid": ("lstm", replaced("squash", nn.Sigmoid())),
    "moe-expert": ("moe", weight("blocks.1.mlp.experts.2.0.weight", torch.t)),
    "moe-router": ("moe", weight("blocks.1.mlp.router.weight", lambda w: w.flip(0))),
    "moe-before-routing": ("moe", weight("blocks.0.attention.out.weight", torch.t)),
    "cnn-pool-divisor": ("cnn", setting("1", count_include_pad=False)),
    "cnn-kernel": ("cnn", weight("2.0.weight", lambda w: w.transpose(2, 3))),
}
SUBTLE = {
    "vit-epsilon": ("vit", setting("blocks.1.norm2", eps=1e-4)),
    "vit-tanh-gelu": ("vit", replaced("blocks.0.mlp.1", nn.GELU("tanh"))),
    "decoder-bias": ("decoder", weight("blocks.0.attention.out.bias", lambda b: b * 1.01)),
}


def in_form(form, model, inputs, folder):
    if form in ("torch", "bfloat16", "float16"):
        return model if form == "torch" else model.to(getattr(torch, form))
    return zoo.export(model, inputs, folder / "suspect.onnx")


@pytest.mark.parametrize(
    ("fault", "form"),
    [(fault, form) for fault in GROSS for form in ("torch", "bfloat16", "onnx")]
    + [(fault, form) for fault in SUBTLE for form in ("torch", "onnx")],
)
def test_names_the_faulty_module_and_no_other(fault, form, tmp_path):
    name, (path, plant) = (GROSS | SUBTLE)[fault]
    golden, inputs = zoo.build(name)
    suspect, _ = zoo.build(name)
    plant(suspect)
    assert zoo.modules(layerglass.diff(golden, in_form(form, suspect, inputs, tmp_path), inputs)) == [path]


@pytest.mark.parametrize("name", zoo.NAMES)
@pytest.mark.parametrize(
    ("form", "verdict"), [("torch", "match"), ("onnx", "match"), ("bfloat16", "noise"), ("float16", "noise")]
)
def test_healthy_models_are_cleared(name, form, verdict, tmp_path):
    golden, inputs = zoo.build(name)
    report = layerglass.diff(golden, in_form(form, zoo.build(name)[0], inputs, tmp_path), inputs)
    assert (report.verdict, report.culprits) == (verdict, []), str(report)
    assert report.coverage >= 0.9
    assert (report.output_error < 1e-5) == (verdict == "match")


@pytest.mark.parametrize("fault", ["vit-attention-scale", "vit-tanh-gelu", "decoder-transposed-key", "cnn-kernel"])
def test_needs_no_names(fault, tmp_path):
    name, (path, plant) = (GROSS | SUBTLE)[fault]
    golden, inputs = zoo.build(name)
    suspect, _ = zoo.build(name)
    plant(suspect)
    old_names = zoo.anonymous(zoo.export(suspect, inputs, tmp_path / "a.onnx"), tmp_path / "b.onnx")
    report = layerglass.diff(golden, tmp_path / "b.onnx", inputs)
    (node,) = zoo.nodes(report)
    assert report.culprits[0].module is None
    assert path.rpartition(".")[2] in old_names[node]
    assert zoo.modules(layerglass.diff(golden, tmp_path / "a.onnx", inputs)) == [path]


def test_blames_the_fused_operator(tmp_path):
    model, inputs = zoo.build("vit")
    clean = zoo.export(model, inputs, tmp_path / "clean.onnx")
    assert layerglass.diff(clean, zoo.optimized(clean, tmp_path / "healthy.onnx"), inputs).verdict == "match"
    zoo.change(model, "blocks.1.mlp.0.bias", torch.neg)
    fused = zoo.optimized(zoo.export(model, inputs, tmp_path / "faulty.onnx"), tmp_path / "fused.onnx")
    (culprit,) = layerglass.diff(clean, fused, inputs).culprits
    assert (culprit.module, culprit.operator) == ("blocks.1.mlp.0", "Gemm")
    assert "blocks.1.mlp.0.bias" in culprit.explanation


def test_one_run_finds_every_fault_in_order():
    golden, inputs = zoo.build("vit")
    suspect, _ = zoo.build("vit")
    faults = [
        weight("blocks.0.attention.query.weight", torch.t),
        weight("blocks.0.attention.key.weight", torch.t),
        setting("blocks.1.norm1", eps=1e-3),
        weight("blocks.2.mlp.0.weight", lambda w: w * 1.1),
        replaced("blocks.2.mlp.1", nn.SiLU()),
    ]
    for _, plant in faults:
        plant(suspect)
    assert zoo.modules(layerglass.diff(golden, suspect, inputs)) == [path for path, _ in faults]


def test_a_fault_under_a_large_residual_is_not_taken_for_noise():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32, bias=False)

        def forward(self, x):
            return 150 * x + self.second(self.first(x))

    torch.manual_seed(0)
    golden, suspect = Residual(), Residual()
    suspect.load_state_dict(golden.state_dict())
    zoo.change(suspect, "first.weight", torch.t)
    assert zoo.modules(layerglass.diff(golden, suspect.bfloat16(), torch.randn(20, 32))) == ["first"]


def test_a_module_called_twice_is_one_culprit():
    torch.manual_seed(0)
    shared, inputs = nn.Linear(16, 16), torch.randn(4, 16)
    golden = nn.Sequential(nn.Linear(16, 16), shared, nn.Tanh(), shared, nn.Tanh())
    suspect = zoo.copy.deepcopy(golden)
    zoo.change(suspect, "1.weight", torch.t)
    (culprit,) = layerglass.diff(golden, suspect, inputs).culprits
    assert (culprit.module, culprit.node, culprit.repeats) == ("1", "1/addmm", ["1/addmm_1"])


@pytest.mark.parametrize(
    ("module", "seen"),
    [
        (nn.Identity(), "no activation where the golden applies the exact GELU"),
        (zoo.Apply(lambda x: F.gelu(x) * 1.5), "multiplies the result by 1.5"),
        (zoo.Apply(lambda x: F.gelu(x).flip(0)), "nothing like this flip"),
    ],
)
def test_missing_and_extra_work(module, seen):
    golden, inputs = zoo.build("mlp")
    suspect, _ = zoo.build("mlp")
    suspect[5] = module
    report = layerglass.diff(golden, suspect, inputs)
    assert zoo.modules(report) == ["5"]
    assert seen in report.culprits[0].explanation


def test_a_wrong_table_is_blamed_where_it_is_made():
    class Waves(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.register_buffer("rates", base ** -torch.linspace(0, 1, 16))

        def forward(self, length):
            return torch.outer(torch.arange(length).float(), self.rates).cos()

    class Model(nn.Module):
        def __init__(self, base):
            super().__init__()
            torch.manual_seed(0)
            self.waves = Waves(base)
            self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

        def forward(self, x):
            waves = self.waves(len(x))
            for layer in self.layers:
                x = torch.tanh(layer(x) * waves)
            return x

    assert zoo.modules(layerglass.diff(Model(100.0), Model(1000.0), torch.randn(12, 16))) == ["waves"]


def test_another_output_shape_is_a_fault():
    golden, inputs = zoo.build("cnn")
    golden, suspect = golden[:3], zoo.build("cnn")[0][:3]
    suspect[1].padding = 0
    report = layerglass.diff(golden, suspect, inputs)
    assert zoo.modules(report) == ["1"]
    assert report.output_error is None


@pytest.mark.parametrize("name", ["vit", "mlp", "cnn"])
def test_other_weights_throughout_are_inconclusive(name):
    golden, inputs = zoo.build(name)
    report = layerglass.diff(golden, zoo.build(name, seed=1)[0], inputs)
    assert (report.verdict, report.culprits, report.coverage) == ("inconclusive", [], 0)


def test_other_architectures_are_inconclusive():
    (vit, inputs), (cnn, _) = zoo.build("vit"), zoo.build("cnn")
    assert layerglass.diff(vit, cnn, inputs).verdict == "inconclusive"
