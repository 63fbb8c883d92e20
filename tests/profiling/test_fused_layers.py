import torch
from torch import nn

import layerglass


def test_an_encoder_layer_is_timed_on_the_fused_path_that_it_really_takes():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Linear(8, 2)).eval()
    profile = layerglass.profile(model, {"input": torch.randn(2, 4, 8)}, steps=2)
    assert "_transformer_encoder_layer_fwd" in {row.operator for row in profile.operators}
    calls = {row.module: row.calls for row in profile.modules}
    assert (calls["0"], calls["1"]) == (1, 1)
    assert not nn.modules.module._global_forward_hooks
