import contextlib
import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import layerglass
from layerglass.training import CheckpointListener, Listener, ProfileListener, UIListener


class Evaluating(Listener):
    def on_step(self, training):
        with torch.no_grad(), torch.random.fork_rng():
            training.log({"val": training.model(torch.ones(2, 4)).sum()})


def recorded(folder, level, watched, closure):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 1))
    optimizer, data = torch.optim.Adam(model.parameters()), torch.randn(16, 4)
    data[12:] = torch.nan
    loader = DataLoader(data, 4, shuffle=False)
    every = {"update_ratios": 1, "gradient_norms": 1, "activations": 1, "histograms": 1}
    listeners = [
        UIListener(**every),
        CheckpointListener(every_steps=1),
        ProfileListener(after=1, steps=1),
        Evaluating(),
    ]
    watch = layerglass.watch(model, optimizer, folder / "run", listeners) if watched else contextlib.nullcontext()
    with layerglass.capture(model, folder, level) as recording, watch as training:
        for x in training.batches(loader) if watched else loader:

            def backward(x=x):
                optimizer.zero_grad()
                (loss := model(x).square().mean()).backward()
                return loss

            loss = optimizer.step(backward) if closure else (backward(), optimizer.step())[0]
            if watched:
                training.step(loss)
                training.run.log({"loss again": loss})
                training.run.log_histogram("weights", model[0].weight)
                training.run.log_image("batch", x)
                training.run.log_graph(model, {"input": x})
            recording.step()
    return [
        [json.loads(line) for line in path.read_text().splitlines()]
        for path in sorted(folder.glob("rank0/step*.jsonl"))
    ]


def outline(line):
    return {key: fact for key, fact in line.items() if key not in ("seconds", "stack", "frames", "time")}


@pytest.mark.parametrize(("level", "closure"), [("op", False), ("op", True), ("module", False)])
def test_a_capture_holds_the_same_with_and_without_watch(tmp_path, level, closure):
    alone, together = (recorded(tmp_path / str(watched), level, watched, closure) for watched in (False, True))
    assert len(alone) == len(together) == 4
    for first, second in zip(alone, together, strict=True):
        assert [outline(line) for line in first if "frames" not in line] == [
            outline(line) for line in second if "frames" not in line
        ]
    log = layerglass.read_run(tmp_path / "True" / "run")
    assert (log.profile_steps(), [found.kind for found in log.findings()][-1]) == ([2], "nonfinite")


def test_a_listener_can_open_a_capture_of_its_own(tmp_path):
    class Capturing(Listener):
        def on_step(self, training):
            with layerglass.capture(training.model, tmp_path / "capture"):
                training.model(torch.ones(1, 2))

    with layerglass.watch(nn.Linear(2, 2), None, tmp_path, [Capturing()]) as training:
        training.step(1.0)
    assert "addmm" in (tmp_path / "capture" / "rank0" / "step0.jsonl").read_text()
