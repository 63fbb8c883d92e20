"""Runs that look ill and are not, and faults of the loop itself. benchmarks/diagnoses.py has the other kinds."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from layerglass import Run, read_run, watch
from layerglass.training import UIListener

pytestmark = pytest.mark.slow

NOISE = np.random.default_rng(0).normal(0, 0.02, 400)
FLAT, RISING = 2.3 + NOISE, np.linspace(1, 9, 400) + NOISE


def kinds(folder):
    return [finding.kind for finding in read_run(folder).findings()]


def log(run, curves, first=1):
    for tag, values in curves.items():
        for step, value in enumerate(values, first):
            run.log({tag: value}, step)
    run.flush()


@pytest.mark.parametrize(
    ("curves", "first", "expected"),
    [
        ({"loss": FLAT}, 1, ["plateau"]),
        ({"loss": FLAT}, 5001, []),
        ({"loss": FLAT + 0.3 * np.exp(-np.arange(400) / 3)}, 1, ["plateau"]),
        ({"loss": FLAT + 0.3 * np.exp(-np.arange(400) / 40)}, 1, []),
        ({"loss": RISING, "grad_norm/policy_loss.weight": FLAT}, 1, ["divergence"]),
        ({"train/loss": RISING, "rollout/ep_rew_mean": RISING}, 1, []),
        ({"loss": FLAT, "losses/g": FLAT / 2, "losses/d": FLAT / 2}, 1, []),
        ({"precision": [0.1, np.nan, 0.3, np.nan]}, 1, []),
        ({"precision": [0.1, 0.3, np.nan, np.nan]}, 1, ["nonfinite"]),
    ],
)
def test_what_a_curve_means_depends_on_the_rest_of_the_log(tmp_path, curves, first, expected):
    with Run(tmp_path) as run:
        log(run, curves, first)
    assert kinds(tmp_path) == expected


def test_a_few_hard_examples_in_a_row_are_no_divergence(tmp_path):
    easy_or_hard = np.where(np.random.default_rng(0).random(95) < 0.25, 2.5, 0.1) + NOISE[:95]
    with Run(tmp_path) as run:
        log(run, {"loss": [2.3, 2.3, *easy_or_hard, 2.5, 2.5, 2.5]})
    assert kinds(tmp_path) == []


def single_examples(seed, classifies, jump=1):
    """The losses of a real run on batches of one, whose learning rate is multiplied at step 200."""
    torch.manual_seed(seed)
    inputs = torch.randn(260, 1, 16)
    targets = inputs[..., :10].argmax(-1) if classifies else (inputs[..., :1] + torch.randn(260, 1, 1)) / 1.4
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10 if classifies else 1))
    optimizer, criterion = torch.optim.Adam(model.parameters(), 3e-3), nn.CrossEntropyLoss if classifies else nn.MSELoss
    for step, (x, y) in enumerate(zip(inputs, targets, strict=True), 1):
        optimizer.param_groups[0]["lr"] *= jump if step == 200 else 1
        optimizer.zero_grad()
        (loss := criterion()(model(x), y)).backward()
        optimizer.step()
        yield step, loss.item()


@pytest.mark.parametrize("classifies", [True, False])
def test_a_live_run_on_batches_of_one_is_quiet_at_every_step(tmp_path, classifies):
    alarms = []
    for seed in range(4):
        with Run(tmp_path / str(seed)) as run:
            for step, loss in single_examples(seed, classifies):
                log(run, {"loss": [loss]}, step)
                if step < 60 or step % 5 == 0:
                    alarms += [(seed, step, kind) for kind in kinds(run.folder)]
    assert alarms == []


def test_a_run_on_batches_of_one_can_still_diverge(tmp_path):
    with Run(tmp_path) as run:
        log(run, {"loss": [loss for _, loss in single_examples(0, False, jump=1000)]})
    assert "divergence" in kinds(tmp_path)


@pytest.mark.parametrize(
    ("by_epoch", "expected"),
    [
        ([2.3, 1.2, 0.8, 0.6, 0.5, 0.45, 0.46, 0.43, 0.42, 1.5, 2.6, 3.0, 3.1, 3.3, 3.2, 3.4], "divergence"),
        ([2.3, 1.9, 1.7, 1.6, 1.5, 1.45, 9.0, 1.43, 1.42, 1.4, 1.41, 1.38], "loss_spike"),
    ],
)
def test_a_few_points_are_enough_where_the_curve_is_smooth(tmp_path, by_epoch, expected):
    with Run(tmp_path) as run:
        log(run, {"loss": by_epoch})
    assert kinds(tmp_path) == [expected]


def test_a_noisy_loss_that_stays_back_at_its_start_has_diverged(tmp_path):
    learnt = np.random.default_rng(0).uniform(0.3, 1.6, 30)
    with Run(tmp_path) as run:
        log(run, {"loss": [*np.linspace(2.3, 1.3, 13), *learnt, *FLAT]})
    assert [(found.kind, found.step < 45) for found in read_run(tmp_path).findings()] == [("divergence", True)]


def test_a_held_out_loss_in_a_folder_of_its_own_does_not_diverge(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step, value in enumerate(RISING[::10]):
            writer.add_scalars("loss", {"train": value, "val": value}, step)
    assert (kinds(tmp_path / "loss_train"), kinds(tmp_path / "loss_val")) == (["divergence"], [])


def test_a_warm_up_is_no_plateau_until_the_run_ends_in_it(tmp_path):
    with Run(tmp_path) as run:
        log(run, {"loss": FLAT, "lr": np.arange(400) * 1e-9, "update_ratio/weight": np.full(400, 1e-6)})
        assert kinds(tmp_path) == []
    assert kinds(tmp_path) == ["update_ratio_low", "plateau"]


def train(folder, model, steps, take_step, rows=8):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, optimizer, folder, [UIListener(graph=False, histograms=0)]) as training:
        for step in range(1, steps + 1):
            loss = model(torch.randn(rows, 4)).square().mean()
            loss.backward()
            take_step(step, optimizer)
            optimizer.zero_grad()
            training.step(loss)
    return read_run(folder)


@pytest.mark.parametrize("every", [1000, 110])
def test_an_optimizer_that_never_steps_is_told_from_long_accumulation(tmp_path, every):
    found = train(tmp_path, nn.Linear(4, 4), 260, lambda step, optimizer: step % every or optimizer.step()).findings()
    blamed = [finding.step for finding in found if "has taken no step" in finding.evidence]
    assert blamed == [1] * (every == 1000)


def test_weights_that_move_without_the_optimizers_hooks_are_not_idle(tmp_path):
    model = nn.Linear(4, 4)
    assert "idle_steps" not in train(tmp_path, model, 160, lambda *_: model.weight.data.mul_(0.99)).tags()


def test_a_unit_is_not_dead_for_being_silent_on_one_example(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 256, bias=False), nn.ReLU(), nn.Linear(256, 1))
    shares = train(tmp_path, model, 200, lambda *_: None, rows=1).scalar("dead/1")[1]
    assert shares[0] > 0.4
    assert shares[4:].mean() < 0.2


def test_updates_are_measured_again_after_a_first_step_at_a_rate_of_zero(tmp_path):
    def warm_up(step, optimizer):
        optimizer.param_groups[0]["lr"] = (step - 1) / 100
        optimizer.step()

    steps, ratios = train(tmp_path, nn.Linear(4, 4), 3, warm_up).scalar("update_ratio/weight")
    assert (steps.tolist(), (ratios > 0).tolist()) == ([1, 2], [False, True])


FALLING = 2 * np.exp(-np.arange(400) / 100) + 0.2 + NOISE


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (FALLING, []),
        (FLAT, [("plateau", 0)]),
        (np.where(np.arange(400) == 330, 9, FALLING), [("loss_spike", 30)]),
        (np.where(np.arange(400) >= 320, 9, FALLING), [("divergence", 20)]),
        (np.where(np.arange(400) == 110, np.nan, FALLING), [("nonfinite", 10)]),
    ],
)
def test_a_counter_that_starts_again_each_epoch_changes_no_finding(tmp_path, values, expected):
    with Run(tmp_path) as run:
        for at, value in enumerate(values):
            run.log({"loss": value}, at % 50)
    assert [(found.kind, found.step) for found in read_run(tmp_path).findings()] == expected


def test_validation_by_epoch_is_held_against_the_training_loss_of_its_time(tmp_path):
    with Run(tmp_path) as run:
        for epoch, held_out in enumerate([2, 1.5, 1.2, 1, 1.2, 1.5, 1.8, 2]):
            for value in FALLING[50 * epoch : 50 * epoch + 50]:
                run.log({"loss": value})
            run.log({"val/loss": held_out}, epoch)
    (found,) = read_run(tmp_path).findings()
    then = float(found.evidence.partition("fell from ")[2].split()[0])
    assert (found.kind, found.step, then) == ("overfitting", 3, pytest.approx(FALLING[200], abs=0.05))
