"""Scores the diagnoses on real training runs: some with a planted fault, and some healthy.

    python benchmarks/diagnoses.py [--seeds N] [--first-seed N] [NAME]...

Each run takes a second or so on one core. The exit status is 1 if a fault is missed or a healthy run has a finding.
The data sets are those that scikit-learn ships.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from sklearn import datasets
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import layerglass
from layerglass.training import UIListener

SGD, ADAM = torch.optim.SGD, torch.optim.Adam


@functools.cache
def data(name: str) -> tuple[torch.Tensor, torch.Tensor]:
    inputs, targets = map(torch.tensor, getattr(datasets, f"load_{name}")(return_X_y=True))
    inputs = inputs / 16 if name == "digits" else (inputs - inputs.mean(0)) / inputs.std(0)
    if name == "diabetes":
        targets = ((targets - targets.mean()) / targets.std()).float()[:, None]
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))
    return inputs.float()[order], targets[order]


def mlp(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Module:
    blocks = [(nn.Conv2d(a, b, 3), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((1, 8), (8, 16))]
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *blocks[0], *blocks[1], nn.Flatten(), nn.Linear(256, 10))


class RowReader(nn.Module):
    """Reads a digit as a sequence of eight rows."""

    def __init__(self, recurrent: bool) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(8, 16), nn.Linear(128, 10)
        attention = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.body = nn.LSTM(16, 16, batch_first=True) if recurrent else attention

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = self.body(self.embed(x.view(-1, 8, 8)))
        return self.head((rows[0] if isinstance(rows, tuple) else rows).flatten(1))


class Function(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


class TakingTurns(nn.Module):
    """Five tasks' heads, of which each step trains one."""

    def __init__(self) -> None:
        super().__init__()
        self.body, self.heads, self.turn = mlp(64, 32, 32), nn.ModuleList(nn.Linear(32, 10) for _ in range(5)), 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.turn += self.training
        return self.heads[self.turn % 5](self.body(x))


def smoothed(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """It has a high floor, as the loss of a language model does."""
    return functional.cross_entropy(scores, labels, label_smoothing=0.3)


def pretrained() -> nn.Module:
    model, (inputs, labels) = mlp(64, 32, 10), data("digits")
    optimizer = ADAM(model.parameters(), 3e-3)
    for rows in torch.randint(1400, (150, 64)):
        optimizer.zero_grad()
        smoothed(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    return model


def altered(model: nn.Sequential, change: Callable[[Any], Any]) -> nn.Module:
    with torch.no_grad():
        change(model)
    return model


@dataclass
class Case:
    model: Callable[[], nn.Module] = lambda: mlp(64, 32, 10)
    optimizer: Callable[[Any], torch.optim.Optimizer] = lambda weights: ADAM(weights, 3e-3)
    dataset: str = "digits"
    loss: Callable[..., torch.Tensor] = functional.cross_entropy
    steps: int = 300
    batch: int = 32
    share: float = 0.8
    """Of the data set, for training."""
    schedule: Callable[[Any], Any] | None = None
    meddle: Callable[[int, Any, Any], Any] = lambda step, x, y: (x, y)
    clears: bool = True
    delay: float = 0.0
    expected: str | None = None
    layer: str | None = None


def jump(factor: float, at: int) -> Callable[[Any], Any]:
    return lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factor if step >= at else 1)


REGRESSION: dict[str, Any] = {"dataset": "diabetes", "loss": functional.mse_loss}
HEALTHY = {
    "mlp, Adam": Case(),
    "mlp, SGD with momentum": Case(optimizer=lambda w: SGD(w, 0.05, 0.9), steps=600),
    "mlp, batches of 2": Case(optimizer=lambda w: ADAM(w, 1e-3), batch=2, steps=600),
    "mlp, batches of 1, early on": Case(optimizer=lambda w: SGD(w, 0.02), batch=1, steps=120),
    "mlp, a slow start": Case(optimizer=lambda w: ADAM(w, 5e-5)),
    "mlp, warm restarts": Case(schedule=lambda o: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(o, 80)),
    "tanh mlp, RMSprop": Case(lambda: mlp(64, 32, 32, 10, activation=nn.Tanh), lambda w: torch.optim.RMSprop(w, 1e-3)),
    "cnn, one cycle": Case(
        cnn, lambda w: SGD(w, 0.1, 0.9), schedule=lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 301)
    ),
    "transformer, AdamW": Case(lambda: RowReader(False), lambda w: torch.optim.AdamW(w, 2e-3), steps=200),
    "lstm": Case(lambda: RowReader(True), steps=200),
    "linear regression": Case(lambda: nn.Linear(10, 1), lambda w: SGD(w, 0.02), **REGRESSION),
    "autoencoder": Case(lambda: mlp(64, 16, 64), loss=functional.mse_loss, meddle=lambda step, x, y: (x, x)),
    "logistic regression": Case(
        lambda: nn.Sequential(nn.Linear(30, 1), nn.Sigmoid()),
        lambda w: SGD(w, 0.2),
        "breast_cancer",
        lambda p, y: functional.binary_cross_entropy(p[:, 0], y.float()),
    ),
    "a gentle fine-tune": Case(pretrained, lambda w: ADAM(w, 1e-4), loss=smoothed, batch=8, steps=400),
    "tasks that take turns": Case(TakingTurns),
    "full batch, frozen layer": Case(
        lambda: altered(mlp(13, 32, 3), lambda m: m[0].requires_grad_(False)), dataset="wine", batch=200
    ),
}
FAULTY = {
    "log of a zero": Case(
        lambda: nn.Sequential(*mlp(64, 32, 10), Function(lambda x: (1000 * x).softmax(1).log())),
        loss=functional.nll_loss,
        expected="nonfinite",
        layer="3",
    ),
    "one unscaled batch": Case(
        meddle=lambda step, x, y: (x * 16, y.roll(1)) if step == 200 else (x, y), expected="loss_spike"
    ),
    "the rate jumps": Case(schedule=jump(300, 150), expected="divergence"),
    "shuffled labels": Case(meddle=lambda step, x, y: (x, y[torch.randperm(len(y))]), expected="plateau"),
    "the rate ends early": Case(schedule=jump(0, 80), expected="plateau"),
    "too few examples": Case(lambda: mlp(10, 128, 1), share=0.15, expected="overfitting", **REGRESSION),
    "twelve sigmoids": Case(
        lambda: mlp(64, *[16] * 12, 10, activation=nn.Sigmoid), lambda w: SGD(w, 0.1), expected="vanishing_gradients"
    ),
    "an unstable rate": Case(
        lambda: mlp(10, 32, 32, 1, activation=nn.Identity),
        lambda w: SGD(w, 0.8),
        expected="exploding_gradients",
        **REGRESSION,
    ),
    "Adam at 1": Case(optimizer=lambda w: ADAM(w, 1.0), expected="update_ratio_high"),
    "SGD at 1e-5": Case(optimizer=lambda w: SGD(w, 1e-5), expected="update_ratio_low"),
    "a stray detach": Case(
        lambda: nn.Sequential(nn.Linear(64, 64), Function(torch.detach), mlp(64, 32, 10)),
        expected="unchanged_weights",
        layer="0.weight",
    ),
    "a negative bias": Case(
        lambda: altered(mlp(64, 32, 32, 10), lambda m: m[2].bias.fill_(-3)), expected="dead_activations", layer="3"
    ),
    "large first weights": Case(
        lambda: altered(mlp(64, 32, 10, activation=nn.Tanh), lambda m: m[0].weight.normal_(0, 20)),
        expected="saturated_activations",
        layer="1",
    ),
    "no zero_grad": Case(clears=False, expected="uncleared_gradients"),
    "a slow disk": Case(delay=0.02, steps=40, expected="starved_loader"),
}


def train(case: Case, folder: Path, seed: int) -> list[Any]:
    """Returns the findings."""
    torch.manual_seed(seed)
    inputs, targets = data(case.dataset)
    cut = int(case.share * len(inputs))

    def collate(rows: list[int]) -> Any:
        if case.delay:  # Even a sleep of zero gives up the core, which on a busy machine is a real wait.
            time.sleep(case.delay)
        return inputs[rows], targets[rows]

    loader = DataLoader(range(cut), case.batch, shuffle=True, collate_fn=collate, drop_last=case.batch < cut)
    model = case.model()
    optimizer = case.optimizer(model.parameters())
    scheduler = case.schedule(optimizer) if case.schedule else None
    with layerglass.watch(model, optimizer, folder, [UIListener()]) as training:
        while training.steps < case.steps:
            for batch in training.batches(loader):
                x, y = case.meddle(training.steps + 1, *batch)
                loss = case.loss(model(x), y)
                if case.clears:
                    optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if scheduler:
                    scheduler.step()
                training.step(loss)
                if training.steps % 20 == 0:
                    with torch.no_grad():
                        x, y = case.meddle(0, inputs[cut:], targets[cut:])
                        training.log({"val/loss": case.loss(model.eval()(x), y)})
                    model.train()
                if training.steps == case.steps:
                    break
    return layerglass.read_run(folder).findings()


def is_right(case: Case, findings: list[Any]) -> bool:
    if case.expected is None:
        return not findings
    return any(found.kind == case.expected and case.layer in (None, found.layer) for found in findings)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("layerglass").setLevel(logging.ERROR)
    wrong = 0
    for title, cases in (("Faults found", FAULTY), ("Healthy runs left quiet", HEALTHY)):
        scores = []
        for name in (name for name in cases if name in (options.names or cases)):
            for seed in range(options.first_seed, options.first_seed + options.seeds):
                with tempfile.TemporaryDirectory() as folder:
                    findings = train(cases[name], Path(folder), seed)
                scores.append(is_right(cases[name], findings))
                shown = ", ".join(f"{found.kind} at {found.step}" for found in findings)
                print(f"{'ok' if scores[-1] else 'WRONG':6}{name:29}seed {seed}  {shown}", flush=True)
                for found in findings if not scores[-1] else ():
                    print(f"{'':8}{found.evidence}")
        print(f"{title}: {sum(scores)} of {len(scores)}\n")
        wrong += scores.count(False)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
