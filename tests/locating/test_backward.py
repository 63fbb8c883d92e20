import pytest
import torch
import zoo
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerglass
from layerglass.locating.replay import resync as repair


def with_gradient(function):
    class Wrong(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return function(gradient)

    return zoo.Apply(Wrong.apply)


@pytest.mark.parametrize("name", zoo.NAMES)
def test_healthy_gradients(name):
    model, inputs = zoo.build(name)
    report = layerglass.diff(model, zoo.build(name)[0], inputs, backward=True)
    assert report.verdict == "match", str(report)
    assert sum(output.suspect.startswith("gradient of") for output in report.outputs) >= len(list(model.parameters()))


@pytest.mark.parametrize("name", ["vit", "moe", "cnn"])
def test_healthy_gradients_in_bfloat16(name):
    model, inputs = zoo.build(name)
    report = layerglass.diff(model, model, inputs, backward=True, suspect_dtype=torch.bfloat16)
    assert report.verdict == "noise", str(report)


@pytest.mark.parametrize("function", [lambda g: g * 1.01, torch.zeros_like, lambda g: g.flip(1)])
def test_a_wrong_gradient_shows_only_backward(function):
    golden, inputs = zoo.build("vit")
    suspect, _ = zoo.build("vit")
    suspect.blocks[1].mlp.insert(1, with_gradient(function))
    assert layerglass.diff(golden, suspect, inputs).verdict == "match"
    report = layerglass.diff(golden, suspect, inputs, backward=True)
    assert zoo.modules(report) == ["blocks.1.mlp.1"]
    assert report.culprits[0].stage == "backward"


@pytest.mark.parametrize("rounding", [1e-12, -1e-12])
def test_the_processors_rounding_does_not_choose_between_a_gradient_and_its_view(monkeypatch, rounding):
    exact = repair.likely_layouts

    def rounded(own, theirs, *others):
        return [(unlike + rounding * theirs.ndim, layout) for unlike, layout in exact(own, theirs, *others)]

    monkeypatch.setattr(repair, "likely_layouts", rounded)
    golden, inputs = zoo.build("vit")
    suspect, _ = zoo.build("vit")
    suspect.blocks[1].mlp.insert(1, with_gradient(torch.zeros_like))
    assert zoo.modules(layerglass.diff(golden, suspect, inputs, backward=True)) == ["blocks.1.mlp.1"]


@pytest.mark.parametrize("path", ["blocks.1.mlp.1", "blocks.1.attention.key"])
def test_a_forward_fault_and_its_backward_twin_are_one_culprit(path):
    golden, inputs = zoo.build("vit")
    suspect, _ = zoo.build("vit")
    suspect.set_submodule(path, nn.Linear(32, 32) if path.endswith("key") else nn.SiLU())
    report = layerglass.diff(golden, suspect, inputs, backward=True)
    assert zoo.modules(report) == [path]
    assert report.culprits[0].stage == "forward"


def test_a_gradient_that_is_cut_off():
    golden, inputs = zoo.build("vit")
    suspect, _ = zoo.build("vit")
    suspect.blocks[1].mlp.insert(2, zoo.Apply(torch.Tensor.detach))
    report = layerglass.diff(golden, suspect, inputs, backward=True)
    assert len(zoo.modules(report)) == 1
    assert "No gradient reaches blocks.1.mlp.0" in report.culprits[0].explanation
    assert zoo.modules(report) == ["blocks.1.mlp.0"]


def test_checkpointing_changes_nothing():
    golden, inputs = zoo.build("mlp")

    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = zoo.build("mlp")[0]

        def forward(self, input):
            return checkpoint(self.inner, input, use_reentrant=False)

    assert layerglass.diff(golden, Checkpointed(), inputs, backward=True).verdict == "match"
    assert layerglass.diff(Checkpointed(), golden, inputs, backward=True).verdict == "match"


def test_onnx_has_no_backward_pass(tmp_path):
    model, inputs = zoo.build("mlp")
    with pytest.raises(layerglass.LayerglassError, match="has no backward pass"):
        layerglass.diff(model, zoo.export(model, inputs, tmp_path / "m.onnx"), inputs, backward=True)
