"""An encoder of MiniLM's size with random weights, and its ports to JAX and MindSpore, for runtimes.py."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

WIDTH, HEADS, LAYERS = 384, 12, 6
Port = tuple[Any, Callable[[], object]]
"""The model, and a function that runs it to the end."""


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = (layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = self.first(x + self.out(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))
        return self.second(x + self.down(nn.functional.gelu(self.up(x))))


def encoder() -> tuple[nn.Module, dict[str, torch.Tensor]]:
    """With 8 texts of 128 tokens."""
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(LAYERS))).eval(), {"input": torch.randn(8, 128, WIDTH)}


def in_jax(golden: nn.Module, x: np.ndarray) -> Port:
    import jax
    from flax import linen

    class LinenBlock(linen.Module):
        @linen.compact
        def __call__(self, x: Any) -> Any:
            heads = (linen.Dense(WIDTH, name=name)(x).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")
            mixed = linen.dot_product_attention(*heads).reshape(x.shape)
            x = linen.LayerNorm(1e-5, name="first")(x + linen.Dense(WIDTH, name="out")(mixed))
            up = linen.gelu(linen.Dense(4 * WIDTH, name="up")(x), approximate=False)
            return linen.LayerNorm(1e-5, name="second")(x + linen.Dense(WIDTH, name="down")(up))

    def converted(layer: Any) -> dict[str, Any]:
        weight, bias = (jax.numpy.asarray(tensor.detach().numpy().T) for tensor in (layer.weight, layer.bias))
        return {"kernel" if weight.ndim > 1 else "scale": weight, "bias": bias}

    model = linen.Sequential([LinenBlock() for _ in golden])
    params = {
        f"layers_{number}": {name: converted(layer) for name, layer in block.named_children()}
        for number, block in enumerate(golden)
    }
    apply = jax.jit(model.apply)

    def port(input: Any) -> Any:
        return apply({"params": params}, input)

    return port, lambda: port(x).block_until_ready()


def in_mindspore(golden: nn.Module, x: np.ndarray) -> Port:
    import mindspore as ms

    class Cell(ms.nn.Cell):
        def __init__(self) -> None:
            super().__init__()
            self.q, self.k, self.v, self.out = (ms.nn.Dense(WIDTH, WIDTH) for _ in range(4))
            self.up, self.down = ms.nn.Dense(WIDTH, 4 * WIDTH), ms.nn.Dense(4 * WIDTH, WIDTH)
            self.first, self.second = (ms.nn.LayerNorm((WIDTH,), epsilon=1e-5) for _ in range(2))

        def construct(self, x: Any) -> Any:
            q, k, v = (layer(x).reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2) for layer in (self.q, self.k, self.v))
            shares = ms.ops.softmax(q @ k.swapaxes(2, 3) * q.shape[-1] ** -0.5, -1)
            x = self.first(x + self.out((shares @ v).swapaxes(1, 2).reshape(x.shape)))
            return self.second(x + self.down(ms.ops.gelu(self.up(x))))

    port = ms.nn.SequentialCell([Cell() for _ in golden]).set_train(False)
    for theirs, ours in zip(port.get_parameters(), golden.parameters(), strict=True):
        theirs.set_data(ms.Tensor(ours.detach().numpy()))
    return port, lambda: port(ms.Tensor(x)).asnumpy()
