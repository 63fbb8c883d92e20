"""One rank of test_sharded.py. It writes what it finds to a JSON file."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import layerglass


def build(way=None, factor=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 8))
    model[2].weight.data *= factor
    if way == "fsdp":
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh)
    elif way:
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def trained(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for _ in range(2):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(x).detach() + 0


def outcome(suspect, **options):
    try:
        report = layerglass.diff(build(), suspect, (x,), **options)
    except layerglass.LayerglassError as error:
        return str(error)
    return [report.verdict, *(culprit.module for culprit in report.culprits)]


folder = Path(sys.argv[1])
dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
x = torch.randn(16, 64, generator=torch.Generator().manual_seed(1))
found = {}
for way in ("fsdp", "tensor"):
    plain, compared, captured = (build(way) for _ in range(3))
    compared(x)
    found[way] = {"healthy": outcome(compared), "faulty": outcome(build(way, 2))}
    with layerglass.capture(captured, folder / way):
        result = trained(captured)
    expected = trained(plain)
    found[way]["unchanged"] = [torch.equal(expected, other) for other in (result, trained(compared))]
found["backward"] = outcome(build("fsdp"), backward=True)
(folder / f"{dist.get_rank()}.json").write_text(json.dumps(found))
dist.destroy_process_group()
