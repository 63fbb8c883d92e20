"""Two real processes under DistributedDataParallel."""

import os
import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

from layerglass import LayerglassError, read_run, watch
from layerglass.training import CheckpointListener, ProfileListener, UIListener, list_checkpoints

pytestmark = pytest.mark.slow


class Gathering(nn.Linear):
    """Talks to the other rank in its forward pass, as a contrastive model does."""

    def forward(self, x):
        distributed.all_reduce(total := torch.ones(1))
        return super().forward(x) / total


def train(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    for name, layer in (("plain", nn.Linear), ("gathering", Gathering)):
        model = nn.parallel.DistributedDataParallel(layer(2, 1))
        for parameter in model.parameters():  # From a start that happens to be good, the loss may rise.
            nn.init.ones_(parameter)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        listeners = [UIListener(), CheckpointListener(every_steps=1), ProfileListener(after=1, steps=1, rank=1)]
        with watch(model, optimizer, folder / name, listeners) as training:
            for step in (1, 2, 3):
                loss = model(torch.full((4, 2), torch.nan if (step, rank) == (3, 1) else float(rank))).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                training.step(loss)
    sharded = fully_shard(nn.Linear(2, 2))
    with pytest.raises(LayerglassError, match="the model is sharded"):
        watch(sharded, None, folder / "sharded", [CheckpointListener()])
    distributed.destroy_process_group()


def test_two_ranks_write_one_run_and_the_nan_is_traced_to_its_rank(tmp_path):
    torch.multiprocessing.spawn(train, (tmp_path,), nprocs=2)
    log = read_run(tmp_path / "plain")
    assert (log.status, log.ranks_of("loss"), log.ranks_of("update_ratio/weight")) == ("finished", [0, 1], [0])
    (finding,) = log.findings()
    assert (finding.step, finding.evidence) == (3, "The loss is nan: the argument 'input' holds NaN. On rank 1.")
    assert [saved.step for saved in list_checkpoints(tmp_path / "plain")] == [1, 2]
    gathering = read_run(tmp_path / "gathering")
    assert (gathering.status, gathering.graph(), log.graph() is None) == ("finished", None, False)
    assert (log.profile_steps(rank=0), log.profile_steps(rank=1)) == ([], [2])
    assert "c10d::allreduce_" in {row.operator for row in log.profile().operators}
    assert "talks to other ranks" in gathering.profile().notes[0]
