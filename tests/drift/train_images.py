"""A second script, in another style: images, a DataLoader, validation between steps, and a schedule.

Each argument, WORD or WORD=VALUE, changes one thing.
"""

import copy
import os
import sys

import torch
from torch import distributed, nn
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

given = {word.partition("=")[0]: word.partition("=")[2] for word in sys.argv[1:]}
ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
BATCH, CLASSES = 16, 6


def number(name, default):
    return float(given.get(name, default))


def norm(channels):
    return nn.BatchNorm2d(channels, momentum=number("bn", 0.1)) if "batch-norm" in given else nn.GroupNorm(4, channels)


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.norm, self.drop = norm(channels), nn.Dropout2d(number("dropout", 0))
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return functional.relu_(x + self.gain * self.second(self.drop(functional.silu(self.norm(self.first(x))))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), norm(8), nn.ReLU(True), nn.MaxPool2d(2))
        self.stages = nn.ModuleList([Residual(8), Residual(8)])
        self.classifier = nn.Linear(8 * 16, CLASSES)

    def forward(self, images):
        x = self.stem(images)
        for stage in self.stages:
            if "checkpoint" in given:
                x = checkpoint(stage, x, use_reentrant=False, preserve_rng_state="anew" not in given)
            else:
                x = stage(x)
        return self.classifier(x.flatten(1))


class Custom(torch.optim.Optimizer):
    """Momentum as Caffe has it, LARS, or Lion. Its settings do not show what the arguments change."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.02 * number("lr", 1)})

    @torch.no_grad()
    def step(self):
        kind, momentum = given["optimizer"], number("hidden-momentum", 0.9)
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                decay = group["weight_decay"] * number("hidden-decay", 1) * weight
                if kind == "lion":
                    weight -= group["lr"] / 20 * (velocity.lerp(weight.grad, 1 - momentum).sign() + decay)
                    velocity.lerp_(weight.grad, 0.01)
                    continue
                gradient = weight.grad + decay * ("decoupled" not in given)
                if kind == "lars" and weight.ndim > 1:
                    gradient *= 0.5 * weight.norm() / gradient.norm()
                velocity.mul_(momentum).add_(gradient, alpha=group["lr"])
                weight -= velocity + group["lr"] * decay * ("decoupled" in given)


def optimizer_of(model):
    named = [(name, p) for name, p in model.named_parameters() if given.get("left-out", "?") not in name]
    groups = [
        {"params": [p for _, p in named if p.ndim > 1], "weight_decay": number("decay", 5e-4)},
        {"params": [p for _, p in named if p.ndim <= 1], "weight_decay": number("norm-decay", 0)},
    ]
    kind, rate, options = given.get("optimizer", "sgd"), number("lr", 1), {"foreach": "foreach" in given}
    if kind == "sgd":
        options |= {"nesterov": "nesterov" in given, "dampening": number("dampening", 0)}
        return torch.optim.SGD(groups, 0.02 * rate, number("momentum", 0.9), **options)
    if kind == "rmsprop":
        options |= {"momentum": number("momentum", 0.9), "centered": "centered" in given}
        return torch.optim.RMSprop(groups, 2e-4 * rate, number("alpha", 0.9), number("eps", 1e-8), **options)
    if kind in ("caffe", "lars", "lion"):
        return Custom(groups)
    return getattr(torch.optim, kind)(
        groups, 1e-3 * rate, **{"betas": (0.9, number("beta2", 0))} if "beta2" in given else {}
    )


def loss_of(logits, labels):
    if given.get("loss") == "binary":
        smoothing = number("smoothing", 0)
        targets = functional.one_hot(labels, CLASSES) * (1 - smoothing) + smoothing / CLASSES
        return functional.binary_cross_entropy_with_logits(logits, targets)
    if given.get("loss") == "squares":
        return functional.mse_loss(logits, functional.one_hot(labels, CLASSES).float())
    weights = torch.linspace(0.5, 2, CLASSES) if "class-weights" in given else None
    reduction = "sum" if "sums-loss" in given else "mean"
    return functional.cross_entropy(
        logits, labels, weights, reduction=reduction, label_smoothing=number("smoothing", 0)
    )


if ranks > 1:
    distributed.init_process_group("gloo")
torch.manual_seed(3)
pictures, classes = torch.randn(3 * BATCH, 3, 8, 8), torch.randint(CLASSES, (3 * BATCH,))
dataset = TensorDataset(pictures * number("brightness", 1), classes.roll(int(number("label-shift", 0))))
model = net = Net().to(memory_format=torch.channels_last if "channels-last" in given else torch.contiguous_format)
if "frozen" in given:
    net.get_submodule(given["frozen"]).requires_grad_(False)
if "rank-init" in given:
    net.classifier.weight.data += 0.01 * rank
if given.get("layout") == "fsdp":
    from torch.distributed.fsdp import fully_shard

    for stage in net.stages:
        stage.gain = nn.Parameter(stage.gain.data[None])
        fully_shard(stage)
    fully_shard(net)
elif ranks > 1 and "by-hand" not in given:
    model = nn.parallel.DistributedDataParallel(net)
average = copy.deepcopy(net) if "average" in given else None
optimizer = optimizer_of(net)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(number("horizon", 20)))
scaler = torch.amp.GradScaler("cpu", number("scaler", 1), enabled="scaler" in given)
sampler = DistributedSampler(dataset, ranks, rank, seed=int(number("data-seed", 0)))
sizes = [int(size) for size in given.get("split", str(BATCH // ranks)).split("+")]
for epoch in range(3):
    sampler.set_epoch(0 if "same-epoch" in given else epoch)
    for images, labels in DataLoader(dataset, BATCH // ranks, sampler=sampler):
        for some, targets in zip(images.split(sizes), labels.split(sizes), strict=True):
            with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in given):
                logits = (net if "skips-wrapper" in given else model)(some)
            share = 1 / len(sizes) if "mean-of-means" in given else len(some) / len(images)
            scaler.scale(loss_of(logits.float(), targets) * (1 if "undivided" in given else share)).backward()
        for name, weight in net.named_parameters() if "by-hand" in given else ():
            if given.get("unreduced", "?") not in name:
                distributed.all_reduce(weight.grad)
                weight.grad /= 1 if "sums" in given else ranks
        if "clips-scaled" not in given and "never-unscales" not in given:
            scaler.unscale_(optimizer)
        if "clip" in given and "clips-late" not in given:
            clip_grad_norm_(net.parameters(), number("clip", 0), number("clip-order", 2))
        if "schedule-first" in given:
            schedule.step()
        if "never-unscales" in given:
            optimizer.step()
        else:
            scaler.step(optimizer)
            scaler.update()
        if "clips-late" in given:
            clip_grad_norm_(net.parameters(), number("clip", 0))
        if "schedule-first" not in given and "schedule-by-epoch" not in given:
            schedule.step()
        if "stale" not in given:
            optimizer.zero_grad(set_to_none="zeros" not in given)
        if "new-state" in given:
            optimizer.state.clear()
        for mean, weight in zip(average.parameters(), net.parameters(), strict=True) if average else ():
            mean.data.lerp_(weight.data, 0.1)
        print(f"epoch {epoch} logits {logits.sum().item().hex()}")
    net.eval()
    with torch.set_grad_enabled("validates-with-grad" in given):
        (average or net)(pictures[:5])
    net.train("stays-in-eval" not in given)
    if "schedule-by-epoch" in given:
        schedule.step()
