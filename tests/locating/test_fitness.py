"""Outputs are measured by what they hold, and only a real loss makes them unfit."""

import numpy as np
import pytest
import torch
from torch import nn

import layerglass
from layerglass.base.errors import LayerglassError
from layerglass.locating.fitness import assess_tensors
from layerglass.locating.limits import Limits
from layerglass.locating.output_measures import as_rows, worst_cosine


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def noisy(x, error):
    return x + np.float32(error * np.sqrt(np.square(x).mean())) * normal(*x.shape, seed=1)


def judged(name, golden, suspect, **limits):
    return assess_tensors({name: golden}, {name: suspect}, Limits(**limits))


def softmax(x):
    return torch.from_numpy(x).softmax(-1).numpy()


@pytest.mark.parametrize(
    ("name", "tensor", "kind"),
    [
        ("logits", normal(2, 5, 30), "logits"),
        ("y", np.log(softmax(normal(4, 10))), "logits"),
        ("y", softmax(normal(4, 10)), "probabilities"),
        ("last_hidden_state", normal(2, 5, 30), "embeddings"),
        ("y", nn.functional.normalize(torch.from_numpy(normal(3, 16))).numpy(), "embeddings"),
        ("y", np.arange(6), "ids"),
        ("y", np.arange(6, dtype=np.uint8), "other"),
        ("representation", normal(2, 8), "other"),
        ("present.0.key", normal(1, 2, 5, 8), "cache"),
        ("gradient of lm_head.weight", normal(8, 8), "gradient"),
        ("pred_boxes", normal(1, 9, 4), "other"),
        ("logits", normal(3, 1), "other"),
        ("loss", np.array(2.0, np.float32), "other"),
        ("logits", normal(0, 4), "other"),
    ],
)
def test_the_kind_comes_from_the_name_or_the_values(name, tensor, kind):
    (output,) = judged(name, tensor, tensor).outputs
    assert (output.kind, output.shortfall) == (kind, None)
    assert (output.kl is not None) == (kind in ("logits", "probabilities"))


@pytest.mark.parametrize(
    ("layers", "kind"),
    [
        (lambda: [nn.Linear(16, 10)], "logits"),
        (lambda: [nn.Linear(16, 32), nn.LayerNorm(32)], "embeddings"),
        (lambda: [nn.Linear(16, 16)], "other"),
        (lambda: [nn.Linear(16, 10), nn.Tanh()], "other"),
    ],
)
def test_an_unnamed_output_is_told_by_the_step_that_made_it(layers, kind):
    model = nn.Sequential(*layers())
    assert layerglass.diff(model, model, (normal(4, 16),)).outputs[0].kind == kind


def test_kl_and_first_choices_are_those_of_the_textbook():
    golden = 3 * normal(2, 40, 50)
    golden[..., :5] = -np.inf
    suspect = golden + normal(2, 40, 50, seed=1)
    (output,) = judged("logits", golden, suspect).outputs
    own, theirs = (torch.from_numpy(x[..., 5:]).log_softmax(-1) for x in (golden, suspect))
    assert output.kl == pytest.approx((own.exp() * (own - theirs)).sum(-1).mean().item(), rel=1e-4)
    assert output.top1 == pytest.approx((golden.argmax(-1) == suspect.argmax(-1)).mean())
    assert "KL divergence" in output.shortfall


def test_logits_with_a_large_offset_fail_at_a_small_error():
    golden = 3 * normal(30, 50) - 100
    (output,) = judged("logits", golden, noisy(golden, 0.009)).outputs
    assert output.error < 0.01
    assert output.shortfall


def test_near_ties_do_not_fail_a_build():
    golden = np.tile(np.float32([5, 4.98, 0, -3]), (20, 1))
    (output,) = judged("logits", golden, golden[:, [1, 0, 2, 3]]).outputs
    assert (output.top1, output.shortfall) == (0, None)


def test_an_untrained_classifier_that_loses_its_choices_fails_though_its_kl_is_tiny():
    golden = 0.05 * normal(64, 10)
    (output,) = judged("logits", golden, noisy(golden, 0.45)).outputs
    assert output.kl < 0.001
    assert "first choices" in output.shortfall


def test_one_position_fails_only_if_its_choice_is_really_lost():
    assert not judged("logits", np.float32([[0.1, 0, -2]]), np.float32([[0, 0.1, -2]])).shortfall
    assert judged("logits", np.float32([[3, 0, -2]]), np.float32([[1, 2, -2]])).shortfall


def test_probabilities_that_are_rounded_to_zero_keep_a_finite_kl():
    golden = softmax(3 * normal(8, 200))
    (output,) = judged("y", golden, np.round(golden * 255) / 255).outputs
    assert output.kl < 0.05


def test_one_wrong_embedding_in_a_batch_fails():
    golden = normal(200, 64)
    suspect = noisy(golden, 0.02)
    assert not judged("embedding", golden, suspect).shortfall
    suspect[7] = golden[8]
    assert "cosine" in judged("embedding", golden, suspect).shortfall


def test_padded_positions_are_left_out():
    golden, real = normal(2, 5, 5), np.arange(5) < np.array([[5], [2]])
    assert np.array_equal(as_rows(golden, -1, real), golden[real])
    assert worst_cosine(golden, np.where(real[..., None], golden, -golden), -1, real) == pytest.approx(1)
    assert len(as_rows(golden[:, 0], -1, real)) == 2  # Five classes are not five positions.


def test_ids_are_counted_and_never_subtracted():
    golden = np.arange(10, 30)
    suspect = np.where(golden == 12, 50_000, golden)
    fitness = judged("tokens", golden, suspect)
    assert (fitness.outputs[0].error, fitness.outputs[0].agreement, fitness.shortfall) == (0.05, 0.95, None)
    assert "keeps 0 of 20" in judged("tokens", golden, golden + 1).shortfall


def test_large_boxes_do_not_hide_lost_confidences():
    golden = np.abs(normal(1, 50, 6)) * np.float32([300] * 4 + [0.3] * 2)
    assert not judged("y", golden, golden * (1 + 0.01 * normal(1, 50, 6, seed=1))).shortfall
    fitness = judged("y", golden, np.round(golden / 4) * 4)
    assert fitness.outputs[0].error < 0.01
    assert "[:, :, " in fitness.shortfall


def test_scores_of_absent_classes_may_be_lost():
    golden = np.abs(normal(1, 50, 8)) * np.float32([300] * 4 + [0.3] + [1e-4] * 3)
    assert not judged("y", golden, np.where(golden < 1e-3, 0, golden)).shortfall


@pytest.mark.parametrize("name", ["past_key_values.0.key", "gradient of weight"])
def test_caches_and_gradients_fail_only_for_nan(name):
    golden = normal(4, 16)
    assert not judged(name, golden, noisy(golden, 0.6)).shortfall
    assert "NaN" in judged(name, golden, golden * np.nan).shortfall


@pytest.mark.parametrize("name", ["logits", "embedding", "y"])
def test_no_limit_excuses_nan(name):
    golden = normal(4, 16)
    suspect = golden.copy()
    suspect[0, 0] = np.nan
    assert "NaN" in judged(name, golden, suspect, max_error=float("inf"), max_kl=float("inf")).shortfall


def test_a_limit_replaces_the_defaults_of_the_outputs_that_it_applies_to():
    golden = {"logits": 3 * normal(30, 50), "embedding": normal(4, 64)}
    suspect = {name: noisy(x, 0.4) for name, x in golden.items()}

    def unfit(**limits):
        return [
            output.golden for output in assess_tensors(golden, suspect, Limits(**limits)).outputs if output.shortfall
        ]

    assert unfit() == unfit(max_kl=0.2) == ["logits", "embedding"]
    assert unfit(max_kl=5) == unfit(min_top1=0.1) == ["embedding"]
    assert unfit(min_cosine=0.5) == ["logits"]
    assert not assess_tensors(golden, suspect, Limits(max_error=0.5)).shortfall
    assert "not within 0.3" in assess_tensors(golden, suspect, Limits(max_error=0.3)).shortfall


def test_a_limit_shows_what_an_unknown_output_is_or_else_is_a_doubt():
    golden = normal(4, 16)
    assert judged("y", golden, noisy(golden, 0.05), min_cosine=0.9999).shortfall
    assert judged("y", golden, noisy(golden, 0.05), max_kl=1e-6).shortfall
    assert "cannot be checked" in judged("embedding", golden, golden, max_kl=1).doubt


@pytest.mark.parametrize("limits", [{"min_top1": 95}, {"max_kl": -1}, {"max_error": float("nan")}, {"min_cosine": "1"}])
def test_a_senseless_limit_is_refused(limits):
    with pytest.raises(LayerglassError, match="the limit on the"):
        Limits(**limits)
