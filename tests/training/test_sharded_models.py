"""Two real processes, each with half of the model."""

import datetime
import os
import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from layerglass import read_run, watch
from layerglass.training import UIListener

pytestmark = pytest.mark.slow

SHARD = " (shard of rank 0)"


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def descend(model, folder):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer, folder, [UIListener(gradient_norms=1, update_ratios=1)]) as training:
        for _ in range(2):
            optimizer.zero_grad()
            (loss := model(torch.ones(3, 4)).square().mean()).backward()
            optimizer.step()
            training.step(loss)


def train(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    timeout = datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", timeout, rank=rank, world_size=2)
    descend(fully_shard(network(), mesh=init_device_mesh("cpu", (2,))), folder / "dtensor")
    copies = init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards"))
    descend(fully_shard(network(), mesh=copies), folder / "copies")
    for name, original in (("flat", False), ("views", True)):
        descend(
            FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=original), folder / name
        )
    distributed.destroy_process_group()


def test_a_measure_is_the_whole_models_or_says_whose_shard_it_is(tmp_path):
    torch.multiprocessing.spawn(train, (tmp_path,), nprocs=2)
    (whole := network())(torch.ones(3, 4)).square().mean().backward()
    flat = torch.cat([p.grad.flatten() for p in whole.parameters()])
    halves = torch.cat([p.grad.chunk(2)[0].flatten() for p in whole.parameters()])
    assert read_run(tmp_path / "copies").scalar("gradient_norm")[1][0] == pytest.approx(flat.norm().item())
    # With views, FSDP pads the 44 weights to 46.
    for name, held in (("dtensor", halves), ("flat", flat[:22]), ("views", flat[:23])):
        log = read_run(tmp_path / name)
        assert log.scalar(f"gradient_norm{SHARD}")[1][0] == pytest.approx(held.norm().item())
        measures = [
            tag for tag in log.tags() + log.tags("histogram") if tag.startswith(("gradient", "update", "param"))
        ]
        assert len(measures) >= 6
        assert all(tag.endswith(SHARD) for tag in measures)
        assert (log.status, log.lineage["parameters"]) == ("finished", len(flat))
