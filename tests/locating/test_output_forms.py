"""Outputs that pair badly must never read as a match."""

import numpy as np
import pytest
import torch
import zoo
from torch import nn

import layerglass

INPUTS = {"x": zoo.normal(6, 8)}


def ending(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), zoo.Apply(function))


def compared(golden, suspect, inputs=INPUTS):
    return layerglass.diff(ending(golden), ending(suspect), inputs)


@pytest.mark.parametrize("wrong", [lambda x: x.tanh()[:, :5], lambda x: x.tanh()[:0], lambda x: x.tanh().sum()])
@pytest.mark.parametrize("pack", [lambda *parts: parts, lambda *parts: list(parts)[::-1]])
def test_an_output_of_another_size_among_right_ones(wrong, pack):
    report = compared(lambda x: pack(x, x.tanh()), lambda x: pack(x, wrong(x)))
    assert zoo.modules(report) == ["1"]
    assert "identical" not in report.headline


def test_an_output_of_another_kind_among_right_ones():
    assert compared(lambda x: (x, x.tanh()), lambda x: (x, x.tanh().long())).verdict == "diverged"


def test_outputs_with_other_names_are_not_forced_together():
    report = compared(lambda x: {"logits": x, "loss": x.sum()}, lambda x: {"logits": x, "hidden": x.tanh()})
    assert (report.verdict, len(report.outputs)) == ("match", 1)


def test_swapped_outputs_get_a_note():
    report = compared(lambda x: (x.sin(), x.cos()), lambda x: (x.cos(), x.sin()))
    assert any("another order" in note for note in report.notes), str(report)
    assert not compared(lambda x: (x.sin(), x.cos()), lambda x: (x.sin(), x.cos())).notes


def test_a_transposed_output_gets_a_note():
    report = compared(lambda x: (x, x.tanh()), lambda x: (x, x.tanh().T))
    assert any("[8, 6]" in note and "[6, 8]" in note for note in report.notes), str(report)
    assert "identical" not in report.headline


def test_integer_outputs_that_differ_are_not_called_identical():
    report = compared(lambda x: (x, x.argmax(1)), lambda x: (x, x.argmin(1)))
    assert (report.verdict, "identical" in report.headline) == ("diverged", False)


def test_python_numbers_are_listed_as_not_compared():
    report = compared(lambda x: {"y": x, "count": 3}, lambda x: {"y": x, "count": 4})
    assert any("count" in part for part in report.not_compared), str(report)


def test_an_empty_batch_shows_nothing():
    assert compared(torch.sin, torch.cos, {"x": np.zeros((0, 8), np.float32)}).verdict == "inconclusive"


def test_named_outputs_in_each_others_place_are_one_fault_of_no_layer():
    golden, inputs = zoo.build("decoder")
    suspect, _ = zoo.build("decoder")
    suspect.register_forward_hook(lambda _, given, made: {**made, "present": made["present"][::-1]})
    report = layerglass.diff(golden, suspect, inputs)
    assert zoo.modules(report) == [""]
    assert "present.0.0 holds the golden's present.1.0, and 3 more" in report.culprits[0].explanation


def test_steps_that_nothing_uses_are_listed_as_such():
    report = compared(torch.tanh, lambda x: (x.exp(), x.tanh())[1])
    assert report.not_compared == ["1 operator whose values reach no output, 1/exp"]
