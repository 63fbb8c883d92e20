"""Trains the demo's transformer for six steps. It does not import layerglass. Each option plants a common fault."""

import argparse

import torch
from demo import model
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--accumulate", type=int, default=1, help="split each batch, and forget to divide the loss")
parser.add_argument("--tanh-gelu", action="store_true", help="use a faster GELU, as a port to another device might")
options = parser.parse_args()

network = model()[0].train()
if options.tanh_gelu:
    for block in network.blocks:
        block.mlp[1] = nn.GELU("tanh")
optimizer = torch.optim.SGD(network.parameters(), lr=0.1)

for step, batch in enumerate(torch.randint(200, (6, 8, 17))):
    optimizer.zero_grad()
    for rows in batch.chunk(options.accumulate):
        loss = nn.functional.cross_entropy(network(rows[:, :-1]).transpose(1, 2), rows[:, 1:])
        loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
