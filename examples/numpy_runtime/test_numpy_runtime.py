"""Install this folder with pip, then run pytest in it."""

from __future__ import annotations

import numpy as np
import pytest
import torch
from numpy_runtime import RUNTIME, Layer, Network
from torch import nn

import layerglass
from layerglass.runtimes.conformance import RuntimeConformance

X = np.random.default_rng(0).standard_normal((8, 16), np.float32)


def golden() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))


def port() -> Network:
    ops = {nn.Linear: "dense", nn.LayerNorm: "layer_norm", nn.GELU: "gelu", nn.ReLU: "relu"}
    return Network(
        {
            f"layer{index}": Layer(ops[type(part)], {key: x.numpy() for key, x in part.state_dict().items()})
            for index, part in enumerate(golden())
        }
    )


class TestConformance(RuntimeConformance):
    runtime = RUNTIME

    def example(self) -> tuple[Network, tuple[np.ndarray]]:
        return port(), (X,)


def test_a_right_port_matches_either_way() -> None:
    for sides in ((golden(), port()), (port(), golden())):
        assert layerglass.assert_matches(*sides, (X,)).coverage == 1


@pytest.mark.parametrize(("name", "says"), [("layer1", "epsilon"), ("layer2", "ReLU"), ("layer3", "transposed")])
def test_a_fault_is_located_and_its_cause_proven(name: str, says: str) -> None:
    broken = port()
    if says == "epsilon":
        broken.layers[name].settings["eps"] = 1e-2
    elif says == "ReLU":
        broken.layers[name].op = "relu"
    else:
        broken.layers[name].weights["weight"] = broken.layers[name].weights["weight"].T
    report = layerglass.diff(golden(), broken, (X,))
    (culprit,) = report.culprits
    assert (culprit.module, says in culprit.cause.text, report.proof.complete) == (name, True, True), str(report)
