"""Ports to JAX, each caught by one of its defaults. A model is a function of its inputs."""

from collections import OrderedDict

import torch
from torch import nn

from faults.reported.case import Case
from faults.reported.parts import trained_like
from faults.runtimes.builds import effect
from faults.runtimes.mobile import mobile


def _case(golden, inputs, port, where, truth):
    return Case(
        golden, port(False), port(True), inputs, where, truth, effect=effect(golden, inputs, lambda model, x: model(x))
    )


def jax_gelu_is_approximate(folder):
    """jax.nn.gelu is the tanh form unless told. The port is jitted, and scans over its stacked layers."""
    import jax
    import jax.numpy as jnp

    blocks = [OrderedDict(up=nn.Linear(32, 64), activation=nn.GELU(), down=nn.Linear(64, 32)) for _ in range(3)]
    golden = trained_like(nn.Sequential(*map(nn.Sequential, blocks)))
    stacked = [
        jnp.stack([weight.detach().numpy() for weight in same])
        for same in zip(*(block.parameters() for block in golden), strict=False)
    ]

    def port(right):
        def layer(x, weights):
            up, up_bias, down, down_bias = weights
            return jax.nn.gelu(x @ up.T + up_bias, approximate=not right) @ down.T + down_bias, None

        return jax.jit(lambda input: jax.lax.scan(layer, input, stacked)[0])

    return _case(golden, {"input": torch.randn(4, 12, 32)}, port, ("0.activation",), "tanh GELU for the exact one")


def flax_same_padding(folder):
    """Flax pads the SAME way unless told, which is one-sided at stride 2. The port is channels last."""
    import flax.linen as linen

    source, inputs = mobile()
    golden = nn.Sequential()
    for name, layer in {"stem": source.stem, "act": nn.SiLU(), "mix": source.blocks[0].expand}.items():
        golden.add_module(name, layer)
    convolutions = {"Conv_1": golden.stem, "Conv_0": golden.mix}
    params = {
        k: {"kernel": v.weight.detach().permute(2, 3, 1, 0).numpy(), "bias": v.bias.detach().numpy()}
        for k, v in convolutions.items()
    }

    def port(right):
        class Net(linen.Module):
            @linen.compact
            def __call__(self, x):
                return linen.Conv(48, (1, 1))(linen.silu(linen.Conv(16, (3, 3), 2, 1 if right else "SAME")(x)))

        return lambda input: Net().apply({"params": params}, input.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)

    return _case(golden, {"input": inputs["image"]}, port, ("stem",), "SAME padding")
