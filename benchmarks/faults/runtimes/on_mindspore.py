"""Ports to MindSpore, each caught by one of its defaults."""

import contextlib

import torch
from torch import nn

from faults.reported.case import Case
from faults.reported.parts import trained_like
from faults.runtimes.builds import effect


def mindspore_norm_epsilon(folder):
    """MindSpore's LayerNorm has an epsilon of 1e-7 unless told, where PyTorch's has 1e-5."""
    import mindspore as ms

    with contextlib.suppress(SystemError):  # Under NumPy 2 the first reshape fails, and later ones work.
        ms.Tensor([1.0]).reshape(1, 1)
    golden = nn.Sequential()
    for name, layer in {
        "embed": nn.Linear(16, 32),
        "norm": nn.LayerNorm(32),
        "up": nn.Linear(32, 64),
        "act": nn.GELU(),
        "down": nn.Linear(64, 8),
    }.items():
        golden.add_module(name, layer)
    trained_like(golden).embed.bias.data *= 0.1
    inputs = {"input": 0.03 * torch.randn(4, 12, 16)}

    def port(**epsilon):
        cells = [
            ms.nn.Dense(16, 32),
            ms.nn.LayerNorm((32,), **epsilon),
            ms.nn.Dense(32, 64),
            ms.nn.GELU(False),
            ms.nn.Dense(64, 8),
        ]
        net = ms.nn.SequentialCell(cells)
        for theirs, ours in zip(net.get_parameters(), golden.parameters(), strict=True):
            theirs.set_data(ms.Tensor(ours.detach().numpy()))
        return net.set_train(False)

    return Case(
        golden,
        port(),
        port(epsilon=1e-5),
        inputs,
        ("norm",),
        "epsilon 1e-7 for 1e-5",
        effect=effect(golden, inputs, lambda net, x: net(ms.Tensor(x)).asnumpy()),
    )
