"""One rank of test_sharded.py. It writes what it finds to a JSON file."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import layerglass
from layerglass.runtimes.torch.distributed import meetings


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(64, 64, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attn, self.norm = nn.Linear(64, 64), Attention(), nn.LayerNorm(64)
        self.up, self.act, self.down = nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64, bias=False)
        self.last, self.head = nn.LayerNorm(64), nn.Linear(64, 24)

    def forward(self, x):
        x = self.first(x)
        x = x + self.attn(x)
        x = x + self.down(self.act(self.up(self.norm(x))))
        return self.head(self.last(x))


class Copy(torch.autograd.Function):
    """Megatron's two operators, for tensor parallelism without DTensor."""

    @staticmethod
    def forward(context, x, reduces):
        context.reduces = reduces
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        if context.reduces:
            dist.all_reduce(gradient)
        return gradient, None


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient


class Column(nn.Linear):
    reduces = True

    def forward(self, x):
        return super().forward(Copy.apply(x, self.reduces))


class Row(nn.Linear):
    reduces = True

    def forward(self, x):
        return Reduce.apply(super().forward(x)) if self.reduces else super().forward(x)


class Tour(nn.GELU):
    """Sends its result through each kind of collective, in ways that leave it as it is."""

    def forward(self, x):
        y = super().forward(x).flatten(0, 1)
        own = y.chunk(ranks)[rank].contiguous()
        dist.all_gather(parts := [torch.empty_like(own) for _ in range(ranks)], own)
        dist.reduce_scatter(own := torch.empty_like(own), [part / ranks for part in parts])
        dist.all_gather_into_tensor(y := torch.empty_like(y), own)
        dist.reduce_scatter_tensor(own := torch.empty_like(own), y / ranks)
        dist.all_to_all_single(y := torch.empty_like(y), own.repeat(ranks, 1))
        dist.broadcast(y := y * (rank == 1), 1)
        dist.all_reduce(y := y - rank, dist.ReduceOp.MAX, async_op=True).wait()
        dist.barrier()
        return y.view_as(x)


class Stage(nn.GELU):
    def forward(self, x):
        dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
        return x


class SteepGelu(nn.GELU):
    """Right forward, and wrong backward."""

    def forward(self, x):
        y = super().forward(x)
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient * 1.5)
        return y


def build(way=None, change=None):
    torch.manual_seed(0)
    model = Net()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    if change:
        change(model)
    own = tensor_mesh if way == "both" else mesh
    plan = {name: ColwiseParallel() for name in ("attn.q", "attn.k", "attn.v", "up")}
    if way in ("tensor", "both"):
        plan |= {"attn.out": RowwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model, own, plan | {"head": ColwiseParallel(use_local_output=False)})
    elif way == "sequence":
        plan |= {
            "first": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "attn": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
            "attn.out": RowwiseParallel(output_layouts=Shard(1)),
            "norm": SequenceParallel(),
            "up": ColwiseParallel(input_layouts=Shard(1)),
            "down": RowwiseParallel(output_layouts=Shard(1)),
            "last": SequenceParallel(),
            "head": ColwiseParallel(input_layouts=Shard(1)),
        }
        parallelize_module(model, mesh, plan)
    elif way == "by hand":
        model.up.__class__, model.down.__class__ = Column, Row
        for weight, axis in ((model.up.weight, 0), (model.up.bias, 0), (model.down.weight, 1)):
            weight.data = weight.data.chunk(ranks, axis)[rank].clone()
    if way in ("fsdp", "mixed", "both"):
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if way == "mixed" else None)
        for part in (model.attn, model.up, model):
            fully_shard(part, mesh=data_mesh if way == "both" else mesh, mp_policy=policy)
    return model


def local(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def trained(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for _ in range(2):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return local(model(x)) + 0


def outcome(suspect, given=None, golden=None, **options):
    try:
        report = layerglass.diff(golden or build(), suspect, (x if given is None else given,), **options)
    except layerglass.LayerglassError as error:
        return {"error": str(error)}
    return {
        "verdict": report.verdict,
        "coverage": report.coverage,
        "proven": report.proof and report.proof.complete,
        "culprits": [[one.module, one.stage] for one in report.culprits],
        "text": " ".join([*(one.explanation for one in report.culprits), *report.notes, *report.not_compared]),
    }


def doubled(model):
    model.down.weight.data *= 2


def steep(model):
    model.act = SteepGelu()


def on_last_rank(model, change):
    if rank == ranks - 1:
        change(model)
    return model


def fails(*_):
    raise RuntimeError("out of order")


def each_way(way):
    plain, compared, captured = (build(way) for _ in range(3))
    compared(x)
    found[way] = outcome(compared)
    found[f"{way}, backward"] = outcome(compared, backward=True)
    found[f"{way}, weight"] = outcome(build(way, doubled))
    found[f"{way}, gradient"] = outcome(build(way, steep), backward=True)
    with layerglass.capture(captured, folder / way):
        result = trained(captured)
    expected = trained(plain)
    found[f"{way}, unchanged"] = [torch.equal(expected, other) for other in (result, trained(compared))]


def between_ranks():
    found["mixed, backward"] = outcome(build("mixed"), backward=True)
    found["bfloat16"] = outcome(build("tensor", lambda model: model.bfloat16()))
    found["as the golden"] = outcome(build(None, doubled), golden=build("tensor"))
    found["one shard"] = outcome(on_last_rank(build("tensor"), lambda m: local(m.attn.v.weight).mul_(1.2)))
    found["one copy"] = outcome(on_last_rank(build("tensor"), lambda m: m.norm.weight.data.mul_(1.2)))
    found["last copy"] = outcome(on_last_rank(build("by hand"), lambda m: m.head.weight.data.mul_(1.2)))
    for name, part in (("no sum", "down"), ("no sum backward", "up")):
        getattr(model := build("by hand"), part).reduces = False
        if part == "down":  # The ranks of a model with no collective at all are compared one by one.
            model.first.register_forward_hook(lambda *call: Reduce.apply(call[-1]) / ranks)
        found[name] = outcome(model, backward=part == "up")
    found["tour"] = outcome(build(None, lambda model: setattr(model, "act", Tour())))
    found["after a tour"] = outcome(build(None, lambda model: (setattr(model, "act", Tour()), doubled(model))))
    found["pipeline"] = outcome(build(None, lambda model: setattr(model, "act", Stage())))
    found["own data"] = outcome(build("fsdp", doubled), x + rank, backward=True)
    found["other inputs"] = outcome(build("tensor"), x + rank)
    model = on_last_rank(build("tensor"), lambda m: m.act.register_forward_hook(fails))
    found["one fails"] = outcome(model)
    found["options"] = outcome(build("tensor"), backward=rank == 0)
    model, patience, meetings.PATIENCE = build("tensor"), meetings.PATIENCE, timedelta(seconds=0.2)
    found["alone"] = outcome(model) if rank == 0 else None
    meetings.PATIENCE = patience
    dist.barrier()
    found["afterwards"] = outcome(model)


folder = Path(sys.argv[1])
dist.init_process_group("gloo", timeout=timedelta(minutes=5))
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = dist.init_device_mesh("cpu", (ranks,))
x = torch.randn(2, 12, 64, generator=torch.Generator().manual_seed(1))
found = {}
if "both" in sys.argv:
    grid = dist.init_device_mesh("cpu", (2, ranks // 2), mesh_dim_names=("data", "tensor"))
    data_mesh, tensor_mesh = grid["data"], grid["tensor"]
for argument in sys.argv[2:]:
    between_ranks() if argument == "between ranks" else each_way(argument)
(folder / f"{rank}.json").write_text(json.dumps(found))
dist.destroy_process_group()
