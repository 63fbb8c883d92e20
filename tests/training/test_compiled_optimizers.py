import pytest
import torch
from torch import nn

import layerglass


@pytest.mark.parametrize("scheduled", [False, True])
def test_an_optimizer_calls_each_hook_once_after_a_compilation(tmp_path, scheduled):
    torch.compile(torch.sin, backend="eager")
    model, calls = nn.Linear(4, 4), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) if scheduled else None
    optimizer.register_step_pre_hook(lambda *_: calls.append(optimizer.param_groups[0]["lr"]))
    with layerglass.watch(model, optimizer, tmp_path) as training:
        for _ in range(3):
            optimizer.zero_grad()
            (loss := model(torch.ones(4)).sum()).backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
            training.step(loss)
    assert calls == ([0.1, 0.05, 0.025] if scheduled else [0.1] * 3)
