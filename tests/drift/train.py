"""A training script that knows nothing of layerglass. Each argument, WORD or WORD=VALUE, changes one thing."""

import contextlib
import os
import sys

import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

given = {word.partition("=")[0]: word.partition("=")[2] for word in sys.argv[1:]}
ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
layout = given.get("layout", "ddp") if ranks > 1 else None
BATCH, LENGTH, WIDTH, WORDS = 8, 10, 32, 50


def number(name, default):
    return float(given.get(name, default))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act = nn.LayerNorm(WIDTH, number("norm-eps", 1e-5)), nn.Linear(WIDTH, 96), nn.ReLU()
        self.down, self.drop = nn.Linear(96, WIDTH), nn.Dropout(number("dropout", 0))

    def forward(self, x):
        mixed = x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]
        update = self.drop(self.down(self.act(self.up(self.norm(mixed)))))
        return x + functional.dropout(update, number("functional-dropout", 0))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, WORDS)

    def forward(self, ids, attention_mask):
        x = self.embed(ids) + self.places(torch.arange(ids.shape[1]))
        x = x.detach() if "detached" in given else x
        for block in self.blocks:
            if "checkpoint" in given:
                options = {
                    "use_reentrant": given["checkpoint"] == "reentrant",
                    "preserve_rng_state": "anew" not in given,
                }
                x = checkpoint(block, x, **options)
            else:
                x = block(x)
        return self.head(x)


class Reduce(torch.autograd.Function):
    """Sums over the ranks in the forward pass, or else in the backward pass."""

    @staticmethod
    def forward(context, x, is_forward):
        context.is_forward = is_forward
        x = x.clone()
        if is_forward:
            distributed.all_reduce(x)
        return x

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        if not context.is_forward and "no-backward-reduce" not in given:
            distributed.all_reduce(gradient)
        return gradient, None


class Column(nn.Linear):
    def forward(self, x):
        return super().forward(Reduce.apply(x, False))


class Row(nn.Linear):
    def forward(self, x):
        if "bias-on-each" in given:
            return Reduce.apply(super().forward(x), True)
        return Reduce.apply(functional.linear(x, self.weight), True) + self.bias


class OwnAdam(torch.optim.Optimizer):
    """Its settings stay the same, whatever it really does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 3e-3, "betas": (0.9, 0.999), "eps": 1e-8})

    @torch.no_grad()
    def step(self):
        first, second = 0.9, number("hidden-beta2", 0.999)
        for parameter in self.param_groups[0]["params"]:
            state, gradient = self.state[parameter], parameter.grad
            state["t"] = count = state.get("t", 0) + 1
            state["mean"] = first * state.get("mean", 0) + (1 - first) * gradient
            state["square"] = second * state.get("square", 0) + (1 - second) * gradient**2
            mean, square = state["mean"] / (1 - first**count), state["square"] / (1 - second**count)
            if "uncorrected" in given:
                mean, square = state["mean"], state["square"]
            parameter -= 3e-3 * mean / ((square + 1e-8).sqrt() if "eps-in-root" in given else square.sqrt() + 1e-8)


def optimizers_of(model):
    parameters = [p for name, p in model.named_parameters() if "left-out" not in given or "head" not in name]
    kind, decay = given.get("optimizer", "adamw"), number("decay", 0.05)
    rate = number("lr", 1) * (2 if "rank-lr" in given and rank else 1)
    if kind == "sgd":
        return [torch.optim.SGD(parameters, 0.1 * rate, number("momentum", 0.9), 0, decay, "nesterov" in given)]
    if kind == "rmsprop":
        return [torch.optim.RMSprop(parameters, 1e-3 * rate, number("alpha", 0.99), momentum=0.5)]
    if kind == "nadam":
        return [torch.optim.NAdam(parameters, 3e-3 * rate, eps=number("eps", 1e-8))]
    if kind == "two":
        return [torch.optim.SGD(parameters[:2], 0.1), torch.optim.Adam(parameters[2:], 3e-3, eps=number("eps", 1e-8))]
    if kind in ("own", "none"):
        return [OwnAdam(parameters)] * (kind == "own")
    betas = number("beta1", 0.9), number("beta2", 0.999)
    return [torch.optim.AdamW(parameters, 3e-3 * rate, betas, number("eps", 1e-8), decay)]


def spread(model):
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if layout == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for module in (*model.blocks, model):
            fully_shard(module)
    elif layout == "dtensor":
        from torch.distributed.tensor import parallel

        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        for block in model.blocks:
            parallel.parallelize_module(block, distributed.init_device_mesh("cpu", (ranks,)), plan)
    elif layout == "tensor":
        for block in model.blocks:
            block.up.__class__, block.down.__class__ = Column, Row
            for parameter, axis in ((block.up.weight, 0), (block.up.bias, 0), (block.down.weight, 1)):
                parameter.data = parameter.data.chunk(ranks, axis)[rank].clone()
    return model


def noting_backend(graph, _):
    print("compiles")
    return lambda *inputs: print("runs compiled") or graph(*inputs)


def clip(model):
    if given.get("clip") == "value":
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
    elif "own-clip" in given:
        size = torch.stack([parameter.grad.norm() for parameter in model.parameters()]).norm()
        for parameter in model.parameters():
            parameter.grad *= min(1, number("own-clip", 0) / size)
    elif "clip" in given:
        nn.utils.clip_grad_norm_(model.parameters(), number("clip", 0))


def loss_of(logits, labels, count):
    logits = logits.float()
    if "squares" in given:
        errors = (logits - functional.one_hot(labels.clamp(min=0), WORDS))[labels >= 0]
        return (errors.abs() if "absolute" in given else errors.square()).sum() / count / WORDS
    labels = labels.clamp(min=0) if "counts-padding" in given else labels
    criterion = nn.CrossEntropyLoss(reduction="sum", label_smoothing=number("smoothing", 0))
    return criterion(logits.flatten(0, 1), labels.flatten()) / count


if ranks > 1:
    distributed.init_process_group("gloo")
torch.manual_seed(int(number("seed", 0)) + rank * ("rank-seed" in given))
plain = Model()
if "fake-quantized" in given:
    plain.blocks.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
    torch.ao.quantization.prepare_qat(plain, inplace=True)
model = spread(plain)
backend = given.get("backend", noting_backend)
if given.get("compile") == "in-place":
    model.compile(backend=backend)
elif given.get("compile") == "function":
    inner = model
    model = torch.compile(lambda *inputs: inner(*inputs), backend=backend)
elif "compile" in given:
    model = torch.compile(model, backend=backend)
optimizers = optimizers_of(plain)
scaler = torch.amp.GradScaler("cpu", number("scaler", 1)) if "scaler" in given else None
data = torch.Generator().manual_seed(1)
batches = [torch.randint(1, WORDS, (BATCH, LENGTH + 1), generator=data) for _ in range(8)]
lengths = torch.tensor([4, 10, 6, 3, 7, 5, 8, 6])
pieces, shares = int(number("pieces", 1)), ranks if layout in ("ddp", "fsdp", "by-hand") else 1
torch.manual_seed(int(number("dropout-seed", 0)))
for step in range(6):
    mask = torch.arange(LENGTH) < lengths[:, None]
    ids = batches[step ^ 1 if "other-order" in given else step]
    labels = (ids[:, :-1] if "unshifted" in given else ids[:, 1:]).masked_fill(~mask, -100)
    own = torch.arange(BATCH)[(0 if "same-batch" in given else rank % shares) :: shares]
    plain.zero_grad()
    for piece, rows in enumerate(own.chunk(pieces)):
        if "clears-early" in given:
            plain.zero_grad()
        end = int(lengths[rows].max()) if "trims" in given else LENGTH
        is_local = layout == "ddp" and (piece < pieces - 1 or "never-syncs" in given)
        with model.no_sync() if is_local and "compile" not in given else contextlib.nullcontext():
            with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in given):
                logits = model((ids[:, :-1] * mask)[rows, :end], mask[rows, :end])
            count = mask[rows].sum() * shares * pieces if "mean-of-means" in given else mask.sum()
            loss = loss_of(logits, labels[rows, :end], count) * shares * number("loss-factor", 1)
            if "penalty" in given:
                loss = loss + 0.01 * sum(parameter.square().sum() for parameter in plain.parameters())
            (scaler.scale(loss) if scaler else loss).backward()
    for name, parameter in plain.named_parameters() if layout == "by-hand" else ():
        if "forgets-norms" not in given or "norm" not in name:
            distributed.all_reduce(parameter.grad)
            parameter.grad /= 1 if "sums" in given else ranks
    if scaler and "clips-scaled" not in given:
        scaler.unscale_(optimizers[0])
    clip(plain)
    for optimizer in optimizers:
        scaler.step(optimizer) if scaler else optimizer.step()
    if scaler:
        scaler.update()
    for parameter in plain.parameters() if not optimizers or "shrinks" in given else ():
        parameter.data -= 0.01 * parameter.data if optimizers else 0.1 * number("lr", 1) * parameter.grad
    print(f"step {step} loss {loss.item().hex()}")
