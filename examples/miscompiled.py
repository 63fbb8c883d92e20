"""A small model, and a compiled copy in which Inductor's own test switch makes the code for ReLU wrong."""

from collections import OrderedDict

import torch
from torch import nn


def model() -> tuple[nn.Module, dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    layers = OrderedDict(linear=nn.Linear(32, 32), relu=nn.ReLU(), norm=nn.LayerNorm(32))
    return nn.Sequential(layers).eval(), {"input": torch.randn(48, 32)}


def compiled() -> nn.Module:
    return torch.compile(model()[0], options={"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})
