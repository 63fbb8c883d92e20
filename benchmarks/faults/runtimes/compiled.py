"""torch.compile with Inductor. Each module is right; only its compiled code is wrong."""

from collections import OrderedDict

import torch
from torch import nn

from faults.reported.case import Case
from faults.reported.parts import hf, tokens
from faults.runtimes.builds import Logits, compiled, rewriting
from faults.runtimes.mobile import mobile


def compiled_kernel_miscompiles_relu(folder):
    """The code generator emits something else for the one ReLU, in a kernel that it shares with its neighbours."""
    layers = {
        "first": nn.Linear(32, 64),
        "smooth": nn.GELU(),
        "second": nn.Linear(64, 64),
        "rectifier": nn.ReLU(),
        "norm": nn.LayerNorm(64),
    }
    golden = nn.Sequential(nn.Sequential(OrderedDict(layers))).eval()
    suspect = compiled(golden, **{"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})
    return Case(
        golden, suspect, compiled(golden), {"input": torch.randn(6, 32)}, ("rectifier",), "the kernel's ReLU adds 1"
    )


def compiled_pass_changes_epsilon(folder):
    """A graph pass gives one norm another epsilon."""
    golden = Logits(hf("Llama"))
    wrong = rewriting(
        torch.ops.aten.add.Tensor, "layers.1.post_attention_layernorm", lambda node: node.update_arg(1, 1e-2)
    )
    return Case(
        golden,
        compiled(golden, **wrong),
        compiled(golden),
        tokens(),
        ("layers.1.post_attention_layernorm",),
        "epsilon 1e-2",
    )


def compiled_bfloat16_pass_drops_a_bound(folder):
    """In bfloat16, where fused code is more exact than eager code, a pass lowers one Hardswish's upper bound."""
    golden, inputs = mobile()
    golden, inputs = golden.bfloat16(), {"image": inputs["image"].bfloat16()}
    wrong = rewriting(torch.ops.aten.clamp_max.default, "blocks.1.act", lambda node: node.update_arg(1, 4))
    return Case(
        golden, compiled(golden, **wrong), compiled(golden), inputs, ("blocks.1.act",), "Hardswish clamps at 4, not 6"
    )
