"""The text gives a fault once, however many blocks repeat it."""

import pytest
import torch
import zoo
from torch import nn

import layerglass

X = {"x": torch.from_numpy(zoo.normal(8, 16))}


class Block(nn.Module):
    def __init__(self, function, epsilon):
        super().__init__()
        self.norm, self.first, self.second = nn.LayerNorm(16, epsilon), nn.Linear(16, 16), nn.Linear(16, 16)
        self.step = zoo.Apply(function)

    def forward(self, x):
        return x + self.second(self.step(self.first(self.norm(x))))


def blocks(functions, epsilons=None):
    torch.manual_seed(0)
    return nn.Sequential(*map(Block, functions, epsilons or [1e-5] * len(functions)))


def plain(x):
    return x.tanh()


def odd(x):
    return (x.sin() * x.cos()).sinh()


def entries(report):
    return [line for line in str(report).splitlines() if line.partition(". ")[0].isdigit()]


def words(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize("exported", [False, True])
def test_a_fault_with_no_cause_in_every_block(exported, tmp_path):
    suspect = blocks([lambda x: x.sin() * x.cos()] * 12)
    suspect = zoo.export(suspect, X, tmp_path / "suspect.onnx") if exported else suspect
    report = layerglass.diff(blocks([plain] * 12), suspect, list(X.values()))
    assert [culprit["cause"] for culprit in report.to_dict()["culprits"]] == [None] * 12
    assert entries(report) == ["1. 0.step"], str(report)
    low, high = (f"{pick(culprit.error for culprit in report.culprits[1:]):.0%}" for pick in (min, max))
    places = "1.step, 2.step, 3.step, 4.step and 7 more"
    assert f"again a similar difference of {low} to {high} in {places}" in words(report)


def test_a_cause_that_names_each_blocks_own_node():
    report = layerglass.diff(blocks([lambda x: x.tanh().sinh()] * 12), blocks([plain] * 12), list(X.values()))
    assert len({culprit.explanation for culprit in report.culprits}) == 12
    assert len(entries(report)) == 1, str(report)
    assert "again the same cause in" in words(report)


def test_a_cause_whose_figures_are_each_blocks_own():
    suspect = blocks([plain] * 6)
    for block in suspect:
        block.first.weight.data *= block.first.weight.abs() > 0.1
    report = layerglass.diff(blocks([plain] * 6), suspect, list(X.values()))
    assert len({culprit.cause.details["count"] for culprit in report.culprits}) > 1
    assert entries(report) == ["1. 0.first"], str(report)


def test_other_numbers_and_other_code_stay_apart():
    suspect = blocks([plain, plain, odd, lambda x: x.sin() * x.cos()], [0.1, 0.01, 1e-5, 1e-5])
    report = layerglass.diff(blocks([plain] * 4), suspect, list(X.values()))
    assert (len(report.culprits), len(entries(report))) == (4, 4), str(report)
