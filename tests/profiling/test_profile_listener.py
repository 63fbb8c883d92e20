import gzip
import json
import time

import pytest
import torch
from planted import DELAY, kinds, rows, stack
from torch.utils.data import DataLoader

import layerglass
from layerglass import LayerglassError
from layerglass.training import ProfileListener, UIListener


class Rows:
    def __init__(self, delay=0.0, count=8):
        self.delay, self.count = delay, count

    def __len__(self):
        return self.count

    def __getitem__(self, at):
        if at >= self.count:
            raise IndexError
        time.sleep(self.delay)
        return torch.randn(8)


class SlowSgd(torch.optim.SGD):
    def step(self):
        time.sleep(DELAY)
        super().step()


def train(folder, listeners, slow=None, epochs=1, count=8, model=None):
    model = stack(slow) if model is None else model
    optimizer = (SlowSgd if slow == "optimizer" else torch.optim.SGD)(model.parameters(), 0.1)
    data = Rows(DELAY * (slow in ("data", "own loader")), count)
    with layerglass.watch(model, optimizer, folder, listeners) as training:
        for _ in training.epochs(epochs):
            loader = data if slow == "own loader" else DataLoader(data)
            for batch in loader if slow == "data" else training.batches(loader):
                optimizer.zero_grad()
                (loss := torch.nn.functional.mse_loss(model(batch), batch)).backward()
                optimizer.step()
                time.sleep(DELAY * (slow == "other"))
                training.step(loss)
            time.sleep(3 * DELAY * (slow == "between epochs"))
    return model


@pytest.mark.parametrize("slow", ["data", "own loader", "forward", "backward", "optimizer", "other"])
def test_a_step_is_split_and_the_slow_part_gets_advice(tmp_path, slow):
    train(tmp_path, [listener := ProfileListener(after=1, steps=3)], slow, count=4)
    profile, phase = layerglass.read_run(tmp_path).profile(), "data" if slow == "own loader" else slow
    assert profile == listener.profile
    assert profile.phases[phase] >= DELAY > profile.seconds - profile.phases[phase]
    assert {"forward": "layer"}.get(phase, phase) in kinds(profile)
    assert next(row for row in profile.operators if row.operator == "mse_loss").backward_seconds > 0


def test_profiling_changes_no_result_and_repeats(tmp_path, caplog, cli):
    plain = train(tmp_path / "plain", [], epochs=2)
    watched = train(tmp_path / "run", [UIListener(), ProfileListener(after=2, steps=3, every=6)], epochs=2)
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))
    assert not caplog.records
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in watched.modules())
    run = layerglass.read_run(tmp_path / "run")
    assert {step: run.profile(step).steps for step in run.profile_steps()} == {5: 3, 11: 3, 16: 2}
    assert {row.calls for row in run.profile(11).modules} == {1}
    assert json.loads(gzip.decompress(run.profile_trace(5)))["traceEvents"]
    assert json.loads(cli("profile", tmp_path / "run", "--json").stdout) == run.profile().to_dict()
    assert "add a ProfileListener" in cli("profile", tmp_path / "plain").stderr
    trace = tmp_path / "run/profiles/step-5.rank0.trace.json.gz"
    trace.symlink_to(trace.rename(tmp_path / "elsewhere"))
    with pytest.raises(LayerglassError, match="outside the run"):
        run.profile_trace(5)


def test_what_happens_between_epochs_is_no_part_of_a_step(tmp_path):
    train(tmp_path, [listener := ProfileListener(after=1, steps=3)], "between epochs", epochs=2, count=2)
    assert listener.profile.steps == 3
    assert max(listener.profile.step_seconds) < 3 * DELAY


def test_an_evaluation_between_steps_is_no_forward_pass(tmp_path):
    model, listener = stack(), ProfileListener(after=1, steps=2)
    with layerglass.watch(model, torch.optim.SGD(model.parameters(), 1e-3), tmp_path, [listener]) as training:
        for _ in range(3):
            model.train()(torch.ones(8)).sum().backward()
            training.step()
            with torch.no_grad():
                model.eval()(torch.ones(8))
    assert rows(listener.profile)["0.0"].calls == 1


def test_a_compiled_model_is_not_compiled_again(tmp_path):
    graphs = []
    model = torch.compile(
        torch.nn.Sequential(torch.nn.Linear(8, 8)), backend=lambda graph, _: graphs.append(graph) or graph
    )
    train(tmp_path, [listener := ProfileListener(after=2, steps=2)], model=model)
    assert len(graphs) == 1
    assert rows(listener.profile)[""].backward_seconds > 0
    assert "compiled" in listener.profile.notes[0]


def test_a_failure_in_the_window_keeps_the_whole_steps_and_stops_the_profiler(tmp_path):
    model = stack()
    with pytest.raises(RuntimeError), layerglass.watch(model, None, tmp_path, [ProfileListener(after=1)]) as training:
        for width in (8, 8, 8, 9):
            training.step(model(torch.ones(width)).sum())
    assert layerglass.read_run(tmp_path).profile().steps == 2
    assert not torch.autograd._profiler_enabled()


def test_another_profiler_costs_a_warning_and_not_the_training(tmp_path, caplog):
    with torch.profiler.profile():
        train(tmp_path, [ProfileListener(after=1)])
    assert "another profiler is running" in caplog.text
    assert (layerglass.read_run(tmp_path).status, layerglass.read_run(tmp_path).profile()) == ("finished", None)
