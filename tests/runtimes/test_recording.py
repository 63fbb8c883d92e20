"""The recorder sees what really happened, and leaves the model as it was."""

import numpy as np
import pytest
import torch
import zoo
from torch import nn

import layerglass
from layerglass.runtimes import store
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.torch.model import TorchModel


def writes_through_a_view(x):
    y = x * 2
    row = y[1]
    y[:, 2:] += 1
    row.mul_(3)
    return y.t() + row.sum()


def fills_fresh_memory(x):
    y = torch.empty(4, 8)
    y[:, :4], y[:, 4:] = x, x.sin()
    y.unsqueeze_(0).transpose_(1, 2)
    return y.as_strided((2, 3), (8, 2), 1).exp()


def overwrites_its_input(x):
    return x.relu_().add_(1).data.cos()


@pytest.mark.parametrize("function", [writes_through_a_view, fills_fresh_memory, overwrites_its_input])
def test_the_steps_reproduce_the_model_on_other_inputs(function):
    first, second = zoo.normal(4, 4), zoo.normal(4, 4, seed=1)
    flow = Dataflow(TorchModel(zoo.Apply(function), "model"), {"x": first}, keep_all=False)
    graph = flow.trace.graph
    known = lambda value: second if value == graph.inputs["x"] else flow.given(value)  # noqa: E731
    replayed = flow.evaluate(graph.outputs["output"], known, lambda *_: None, exact=False)
    np.testing.assert_array_equal(replayed, function(torch.tensor(second)))
    np.testing.assert_array_equal(first, zoo.normal(4, 4))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 8))
        self.register_buffer("total", torch.zeros(()))
        self.calls, self.history = 0, []

    def forward(self, x):
        self.calls += 1
        self.history.append(len(x))
        self.total += 1
        return self.body(x.mul_(2)) * self.total


@pytest.mark.parametrize("options", [{}, {"backward": True}, {"suspect_dtype": "bfloat16"}])
def test_models_inputs_and_random_state_come_back_unchanged(options):
    model, x = Stateful(), torch.randn(6, 8)
    model.body[0].weight.requires_grad_(False)
    model.body[3].bias.grad = torch.ones(8)
    state, inputs, random = zoo.copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    assert layerglass.diff(model, model, x, **options).verdict in ("match", "noise")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(x, inputs) and torch.equal(torch.get_rng_state(), random)
    assert (model.training, model.calls, model.history) == (True, 0, [])
    assert [p.requires_grad for p in model.parameters()] == [False] + [True] * 5
    assert [p.grad is not None for p in model.parameters()] == [False] * 5 + [True]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_failed_run_restores_the_model_too():
    model = Stateful()
    with pytest.raises(layerglass.LayerglassError):
        layerglass.diff(model, model, torch.randn(6, 9))
    assert (model.calls, model.total.item()) == (0, 0)
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spilled_tensors_give_the_same_report(monkeypatch, dtype):
    golden, inputs = zoo.build("vit")
    suspect = zoo.build("vit")[0].to(dtype)
    zoo.change(suspect, "blocks.1.attention.out.weight", torch.t)
    in_memory = layerglass.diff(golden, suspect, inputs)
    monkeypatch.setattr(store, "MEMORY_BUDGET", 0)
    monkeypatch.setattr(store, "_TOO_SMALL_TO_SPILL", 0)
    assert TorchModel(suspect, "").trace({"image": inputs["image"].numpy()}, keep_all=True).store.bytes_on_disk > 0
    assert layerglass.diff(golden, suspect, inputs) == in_memory


def test_works_inside_inference_mode():
    model, inputs = zoo.build("mlp")
    with torch.inference_mode():
        assert layerglass.diff(model, model, inputs).verdict == "match"


def test_an_error_is_located_in_its_module_and_at_the_users_line():
    def reshape(x):
        return x.view(7)

    model = TorchModel(nn.Sequential(nn.Linear(4, 4), nn.Sequential(zoo.Apply(reshape))), "model")
    with pytest.raises(RuntimeError) as caught:
        model.module(torch.ones(4))
    module, source = model.locate_error(caught.value)
    assert (module, "zoo.py:" in source) == ("1.0", True)
    assert model.locate_error(ValueError()) == (None, None)
