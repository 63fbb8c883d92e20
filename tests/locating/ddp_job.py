"""Trains under torchrun, once as it should and then with a fault in rank 1 from the third step."""

import sys
from pathlib import Path

import torch
from torch import distributed, nn

import layerglass


class Gain(nn.Module):
    factor = 1.0

    def forward(self, x):
        return x * self.factor


def train(folder, level, factor):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(8, 16), nn.GELU(), Gain(), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 2))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    torch.manual_seed(1 + distributed.get_rank())
    with layerglass.capture(model, folder, level, tensors=False) as recording:
        for step in range(5):
            layers[2].factor = factor if step >= 2 and distributed.get_rank() == 1 else 1.0
            optimizer.zero_grad()
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            recording.step()


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    for level in ("module", "op"):
        for name, factor in (("golden", 1.0), ("scaled", 1.2), ("nan", float("nan"))):
            train(Path(sys.argv[1], level, name), level, factor)
    distributed.destroy_process_group()
