"""A forgotten zero_grad is named, and no way of clearing gradients is mistaken for one."""

import copy
import pickle

import pytest
import torch
from torch import nn

from layerglass import read_run, watch


def blamed(folder, loop, optimizers=lambda model: [torch.optim.SGD(model.parameters(), 0.01)]):
    """The loop is words, of which a digit at the end picks the optimizer."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    made, weights = optimizers(model), list(model.parameters())

    def loss():
        return model(torch.randn(8, 4)).square().mean()

    def closure():
        (value := loss()).backward()
        return value

    def overwrite(_):
        for weight, gradient in zip(weights, torch.autograd.grad(loss(), weights), strict=True):
            weight.grad = gradient if weight.grad is None else weight.grad.copy_(gradient)

    actions = {
        "backward": lambda _: closure(),
        "step": lambda optimizer: optimizer.step(),
        "closure": lambda optimizer: optimizer.step(closure),
        "clear": lambda optimizer: optimizer.zero_grad(),
        "zero": lambda optimizer: optimizer.zero_grad(set_to_none=False),
        "clip": lambda _: nn.utils.clip_grad_norm_(weights, 0.1),
        "decay": lambda _: [weight.grad.mul_(0.9) for weight in weights],
        "copy": lambda _: (pickle.dumps(model), copy.deepcopy(model)),
        "overwrite": overwrite,
    }
    with watch(model, made, folder, []) as training:
        for _ in range(10):
            for word in loop.split():
                actions[word.removesuffix("1")](made[word.endswith("1")])
            training.step()
    assert not any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)
    return [(found.kind, found.step, found.layer) for found in read_run(folder).findings()]


def one_for_each_layer(model):
    return [torch.optim.Adam(model[at].parameters()) for at in (0, 2)]


@pytest.mark.parametrize("loop", ["backward step", "backward clip step", "backward backward step", "closure"])
def test_a_loop_that_never_clears_is_named_at_its_second_step(tmp_path, caplog, loop):
    assert blamed(tmp_path, loop) == [("uncleared_gradients", 2, "0.weight")]
    assert caplog.text.count("zero_grad()") == 1


def test_of_two_optimizers_the_forgotten_one_is_named(tmp_path):
    found = blamed(tmp_path, "clear backward step step1", one_for_each_layer)
    assert found == [("uncleared_gradients", 2, "2.weight")]


@pytest.mark.parametrize(
    "loop",
    [
        "clear backward step copy",
        "backward step zero",
        "zero backward backward step",
        "clear closure",
        "clear backward step step",
        "backward step decay",
        "overwrite step",
    ],
)
def test_a_loop_that_deals_with_its_gradients_is_left_alone(tmp_path, caplog, loop):
    assert (blamed(tmp_path, loop), caplog.text) == ([], "")


@pytest.mark.parametrize("clear", ["clear", "zero"])
def test_adversaries_may_add_to_each_others_used_gradients(tmp_path, clear):
    assert blamed(tmp_path, f"{clear} backward step {clear}1 backward step1", one_for_each_layer) == []
