import pytest
import torch
import zoo
from causes.planted import plain

import layerglass


def broken(name, *parameters):
    golden, inputs = zoo.build(name)
    suspect, _ = zoo.build(name)
    for parameter in parameters:
        zoo.change(suspect, parameter, lambda weight: weight * 1.5)
    return golden, suspect, inputs


def test_each_culprits_share_is_what_mending_its_weight_gives():
    first, second = "blocks.0.mlp.0.weight", "blocks.2.attention.value.weight"
    report = layerglass.diff(*broken("vit", first, second))
    alone = [layerglass.diff(*broken("vit", parameter)).output_error for parameter in (second, first)]
    assert [culprit.proof.output_error for culprit in report.culprits] == pytest.approx(alone, rel=1e-3)
    assert report.proof.complete
    assert report.proof.output_error < 1e-5
    assert "With both faults fixed" in str(report)


@pytest.mark.parametrize(
    ("name", "parameter"),
    [
        ("decoder", "blocks.0.attention.key.weight"),
        ("encoder", "embed.weight"),
        ("lstm", "lstm.weight_hh_l0"),
        ("cnn", "2.1.weight"),
        ("moe", "blocks.0.attention.out.weight"),  # Mending it changes the routing, and so the steps that follow.
    ],
)
def test_one_fault_accounts_for_the_whole_error(name, parameter):
    report = layerglass.diff(*broken(name, parameter))
    assert report.output_error > 1e-3
    assert report.proof.output_error < 1e-5


def test_gradients_are_fixed_too():
    report = layerglass.diff(*broken("mlp", "3.weight"), backward=True)
    assert report.proof.output_error < 1e-5


def test_an_error_that_no_culprit_explains_is_said_to_remain():
    golden, suspect, inputs = broken("mlp", "3.weight")
    zoo.change(suspect, "9.weight", lambda weight: weight * (1 + 0.05 * torch.randn_like(weight)))
    report = layerglass.diff(golden, suspect, inputs, tolerance=0.1)
    assert zoo.modules(report) == ["3"]
    assert not report.proof.complete
    assert "there is more to find" in report.proof.text
    assert "All other" not in report.headline


def test_a_match_needs_no_proof():
    assert layerglass.diff(*broken("mlp")).proof is None


def test_a_value_too_large_for_float16_is_fixed_in_float32():
    def normalize(x):
        return (100 * x) * (100 * x).square().mean(-1, keepdim=True).rsqrt()

    model, _, inputs = plain("overflow", "", normalize, normalize).models()
    report = layerglass.diff(model, model, inputs, suspect_dtype="float16")
    assert report.output_error > 0.1
    assert report.proof.output_error < 2e-3


def test_one_mistake_in_every_layer_is_shown_once():
    report = layerglass.diff(*broken("vit", *(f"blocks.{index}.mlp.0.weight" for index in range(3))))
    assert len(report.culprits) == 3
    assert str(report).count("1.5 times") == 1
    assert "the same cause in blocks.1.mlp.0, blocks.2.mlp.0" in str(report)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_what_is_called_rounding_noise_is_what_the_healthy_build_shows(dtype):
    healthy = layerglass.diff(*broken("vit"), suspect_dtype=dtype).output_error
    proof = layerglass.diff(*broken("vit", "blocks.1.mlp.0.weight"), suspect_dtype=dtype).proof
    assert proof.text.endswith("which is rounding noise.")
    assert healthy / 2 < proof.output_error < 2 * healthy


def test_an_error_that_stays_without_the_rounding_is_not_called_rounding_noise(monkeypatch):
    """The second fault is smaller than the sum of the steps' rounding errors, and the replay is made to lose it."""
    from layerglass.locating.replay.log import ReplayLog

    golden, suspect, inputs = broken("vit", "blocks.0.mlp.0.weight")
    zoo.change(suspect, "blocks.2.mlp.0.weight", lambda weight: weight * 1.05)
    add = ReplayLog.add
    monkeypatch.setattr(ReplayLog, "add", lambda log, value, faults: log.faults or add(log, value, faults))
    report = layerglass.diff(golden, suspect, inputs, suspect_dtype="bfloat16")
    assert zoo.modules(report) == ["blocks.0.mlp.0"]
    assert "there is more to find" in report.proof.text
