import copy
import io
import os
import pickle
import random
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import layerglass
from layerglass import LayerglassError, read_run, watch
from layerglass.training import CheckpointListener, Listener, ScoreListener, UIListener, list_checkpoints


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 1))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


@pytest.mark.parametrize(("ratio", "order"), [("mean_magnitude", 1), ("l2", 2)])
def test_update_ratios_and_gradient_norms_equal_a_direct_computation(tmp_path, ratio, order):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    expected = {}
    listener = UIListener(update_ratios=2, ratio=ratio, gradient_norms=2, learning_rate=1, histograms={"updates": 4})
    with watch(model, optimizer, tmp_path, [listener]) as training:
        for step in range(1, 5):
            before = {name: p.detach().double() for name, p in model.named_parameters()}
            loss = descend(optimizer, model(torch.randn(16, 4)).square().mean())
            scheduler.step()
            training.step(loss)
            for name, p in model.named_parameters():
                expected[f"update_ratio/{name}", step] = (p.detach() - before[name]).norm(order) / before[name].norm(
                    order
                )
                expected[f"gradient_norm/{name}", step] = p.grad.norm()
    log = read_run(tmp_path)
    for tag in {tag for tag, _ in expected}:
        steps, values = log.scalar(tag)
        assert steps.tolist() == ([2, 4] if tag == "update_ratio/1.bias" else [1, 2, 4])  # That one starts at zero.
        assert values == pytest.approx([float(expected[tag, step]) for step in steps], rel=1e-5)
    assert log.scalar("learning_rate")[1].tolist() == [0.01, 0.005, 0.0025, 0.00125]
    assert log.tags("histogram") == sorted(f"updates/{name}" for name in before)
    assert ("2",) in {node.scope for node in log.graph().nodes}


def test_watching_changes_nothing_and_leaves_nothing(tmp_path, caplog):
    plain = network()
    optimizer = torch.optim.Adam(plain.parameters())
    for _ in range(3):
        descend(optimizer, plain(torch.randn(8, 4)).sum())
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with watch(model, optimizer, tmp_path) as training:
        for _ in range(3):
            copy.deepcopy(model), pickle.dumps(model)
            training.step(descend(optimizer, model(torch.randn(8, 4)).sum()))
    assert all(map(torch.equal, plain.state_dict().values(), model.state_dict().values()))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    families = {tag.partition("/")[0] for tag in read_run(tmp_path).tags("histogram")}
    assert (families, caplog.text) == ({"parameters", "gradients", "updates", "activations"}, "")


def test_a_loop_without_pytorch(tmp_path):
    weights, printed = {"layer": {"w": np.ones(2)}}, io.StringIO()
    listeners = [ScoreListener(2, file=printed), UIListener(update_ratios=1), CheckpointListener()]
    with watch(weights, None, tmp_path, listeners) as training:
        for _ in training.batches([np.zeros((5, 2))] * 4):
            weights["layer"]["w"] *= 0.99
            training.step({"fit": 1.5, "decay": 0.5}, gradients={"layer": {"w": np.array([3.0, 4.0])}})
    log = read_run(tmp_path)
    assert log.scalar("update_ratio/layer.w")[1] == pytest.approx([0.01] * 4)
    assert [log.scalar(tag)[1][0] for tag in ("gradient_norm", "loss", "losses/fit")] == [5, 2, 1.5]
    lines = printed.getvalue().splitlines()
    assert lines[:2] == ["epoch 1  iteration 2  loss 2", "epoch 1  iteration 4  loss 2"]
    assert re.fullmatch(r"epoch 1 done: 4 steps in .* examples/s, .*%\) waiting for data", lines[2])
    listeners[2].load("last", restored := {})
    assert np.array_equal(restored["layer"]["w"], weights["layer"]["w"])


def test_a_broken_listener_does_not_stop_training(tmp_path, caplog):
    class Broken(Listener):
        def on_step(self, training):
            raise OSError(28, "No space left on device")

    with watch(None, None, tmp_path, [Broken(), UIListener()]) as training:
        for loss in (3, 2, 1):
            training.step(loss)
    assert (len(caplog.records), len(read_run(tmp_path).steps("loss"))) == (1, 3)


def count(folder, listener, scores, **options):
    weights = {"w": np.zeros(1)}
    with watch(weights, None, folder, [listener], **options) as training:
        for epoch in training.epochs(len(scores)):
            for _ in training.batches(range(2)):
                weights["w"] += 1
                training.step(1.0)
            training.log({"score": scores[epoch]})


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"every_epochs": 8}, [16, 32]),
        ({"every_steps": 15}, [15, 30]),
        ({"every_minutes": 1e-12, "keep_last": 2}, [39, 40]),
        ({"every_minutes": 60}, []),
        ({"keep_last": 3, "keep_every": 5}, [10, 20, 30, 36, 38, 40]),
        ({"keep_best": 2, "metric": "score"}, [14, 16, 40]),
        ({"every_steps": 25, "keep_best": 1, "metric": "score"}, [14, 25]),
        ({"keep_best": 1, "metric": "score", "mode": "max"}, [40]),
    ],
)
def test_when_checkpoints_are_saved_and_which_stay(tmp_path, options, steps):
    listener = CheckpointListener(**options)
    count(tmp_path, listener, [abs(epoch - 6.2) for epoch in range(20)])
    assert [(saved.step, saved.state()["model"]["w"][0]) for saved in listener.checkpoints()] == [(n, n) for n in steps]
    if options.get("metric") and "mode" not in options:
        assert listener.load("best", {}).metrics["score"] == pytest.approx(0.2)


def test_earlier_checkpoints_go_only_when_asked_and_only_ours(tmp_path):
    count(tmp_path, CheckpointListener(), [1, 2])
    foreign = tmp_path / "checkpoints" / "checkpoint-000009.safetensors"
    safetensors.torch.save_file({"w": torch.ones(1)}, foreign)
    count(tmp_path, CheckpointListener(keep_last=1), [1])
    assert len(list_checkpoints(tmp_path)) == 3
    count(tmp_path, CheckpointListener(delete_existing=True), [1])
    assert ([saved.number for saved in list_checkpoints(tmp_path)], foreign.exists()) == ([1], True)


def test_a_run_knows_the_run_that_it_resumed_from(tmp_path):
    count(tmp_path / "a", CheckpointListener(), [1, 2])
    count(tmp_path / "b", UIListener(), [1, 2, 3], resume=tmp_path / "a")
    log = read_run(tmp_path / "b")
    assert (log.lineage["resumed_from"]["run"], log.steps("loss").tolist()) == (str(tmp_path / "a"), [5, 6])


def test_a_pickle_is_not_loaded(tmp_path):
    torch.save({"model": network()}, tmp_path / "model.pt")
    with pytest.raises(LayerglassError, match="not a checkpoint"):
        watch({}, None, tmp_path, resume=tmp_path / "model.pt")


def fit(folder, stop_at, own_generator):
    model = network()
    random.seed(1), np.random.seed(1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler, scaler = (
        torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2]),
        torch.amp.GradScaler("cpu", growth_interval=3),
    )
    generator = torch.Generator().manual_seed(2) if own_generator else None
    loader = DataLoader(TensorDataset(torch.randn(32, 4)), 8, shuffle=True, generator=generator)
    listeners = [UIListener(), CheckpointListener(every_steps=2, every_epochs=2)]
    with watch(model, optimizer, folder, listeners, scheduler=scheduler, scaler=scaler, resume=True) as training:
        for _ in training.epochs(3):
            for (x,) in training.batches(loader):
                loss = (model(x) - random.random() - np.random.rand()).square().mean()
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer), scaler.update()
                training.step(loss)
                if training.steps == stop_at:
                    raise KeyboardInterrupt
            training.log({"val": torch.rand(())})
            scheduler.step()
    return [*model.state_dict().values(), torch.tensor(scaler.get_scale())]


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("stop_at", [3, 5, 7, 9])
def test_a_resumed_run_ends_with_the_same_bits_and_curves(tmp_path, stop_at, own_generator):
    expected = fit(tmp_path / "whole", None, own_generator)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "cut", stop_at, own_generator)
    assert all(map(torch.equal, fit(tmp_path / "cut", None, own_generator), expected))
    for tag in ("loss", "val"):
        np.testing.assert_array_equal(*(read_run(tmp_path / name).scalar(tag) for name in ("cut", "whole")))


class Head(nn.Module):
    def __init__(self, tail):
        super().__init__()
        self.linear, self.tail = nn.Linear(4, 4), tail

    def forward(self, features):
        scores = self.linear(features).masked_fill(torch.tensor([True, False, False, False]), -torch.inf)
        return self.tail(scores.softmax(1), features)


@pytest.mark.parametrize(
    ("tail", "loss_of", "operator", "words"),
    [
        (lambda p, x: p + x.log(), torch.sum, "log", "The loss is nan: log makes NaN"),
        (lambda p, x: p * x.sqrt().nan_to_num() / (x + 1), torch.sum, "div", "test_listeners.py"),
        (lambda p, x: (p[:, 1:] * (x[:, 1:] + 1)).sqrt(), torch.sum, "div", "gradient is not finite"),
        (lambda p, x: p + x, lambda y: y.sqrt().sum(), "sqrt", "the model's outputs are finite"),
    ],
)
def test_the_first_nan_is_traced_to_its_operator_and_its_batch_is_kept(tmp_path, tail, loss_of, operator, words):
    model = nn.Sequential(Head(tail))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    batches = [torch.ones(2, 4), -torch.ones(2, 4), torch.ones(2, 4)]
    with watch(model, optimizer, tmp_path, [UIListener()]) as training:
        for batch in batches:
            training.step(descend(optimizer, loss_of(model(batch))))
    (finding,) = [found for found in read_run(tmp_path).findings() if found.kind == "nonfinite"]
    assert (finding.step, finding.operator) == (2, operator)
    assert words in finding.evidence
    kept = safetensors.torch.load_file(finding.batch)
    assert torch.equal(kept["input"], batches[1])
    model.load_state_dict(safetensors.torch.load_file(finding.batch.replace("batch.", "weights.")))
    assert all(p.isfinite().all() for p in model.parameters())
    if operator == "sqrt":
        assert layerglass.diff(model, copy.deepcopy(model), kept).verdict == "match"


def test_unusual_models_are_watched_without_a_warning(tmp_path, caplog):
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.LazyLinear(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[3].weight = model[2].weight
    model(torch.arange(3))
    compiled = torch.compile(model.bfloat16(), backend="eager", fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    saver = CheckpointListener(every_steps=2)
    with watch(compiled, optimizer, tmp_path, [UIListener(), saver]) as training:
        for _ in range(2):
            training.step(descend(optimizer, compiled(torch.arange(3)).sum()))
    saved = saver.last().state()["model"]
    assert all(torch.equal(saved[name], tensor) for name, tensor in model.state_dict().items())
    assert "gradient_norm/0.weight" in read_run(tmp_path).tags()
    assert "layerglass" not in {record.name for record in caplog.records}


def test_the_data_pipeline_is_recorded(tmp_path):
    class Pictures(TensorDataset):
        def __init__(self):
            super().__init__(torch.zeros(10, 4))
            self.transform = nn.Sequential(nn.Dropout(0.3), nn.Flatten())

    loader = DataLoader(torch.utils.data.Subset(Pictures(), range(6)), 2, shuffle=True)
    with watch(None, None, tmp_path, []) as training:
        assert len(list(training.batches(loader))) == 3
    log = read_run(tmp_path)
    nodes = log.pipeline().nodes
    assert [node.op for node in nodes] == ["Pictures", "Dropout", "Flatten", "Subset", "RandomSampler", "DataLoader"]
    assert (nodes[1].attributes["p"], nodes[-1].inputs, log.lineage["dataset"]["size"]) == (0.3, (3, 4), 6)


def test_the_umask_decides_who_may_read_a_checkpoint(tmp_path):
    before = os.umask(0o027)
    try:
        count(tmp_path, CheckpointListener(), [1])
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "checkpoints").iterdir()] == [0o640]


def test_a_newer_checkpoint_stops_a_resumed_run_from_starting_over(tmp_path):
    count(tmp_path, UIListener(), [1, 2])
    (tmp_path / "checkpoints").mkdir()
    header = {"format": "layerglass-checkpoint", "version": "2"}
    safetensors.torch.save_file({}, tmp_path / "checkpoints" / "checkpoint-000001.safetensors", header)
    with pytest.raises(LayerglassError, match="newer layerglass"):
        count(tmp_path, UIListener(), [1], resume=True)
    assert read_run(tmp_path).to_dict()["scalars"]["loss"]["count"] == 4


def test_random_generators_of_ones_own_are_restored(tmp_path, capsys):
    own = [torch.Generator(), np.random.default_rng(), np.random.RandomState(), random.Random()]

    def drawn():
        return [torch.rand((), generator=own[0]).item(), *(generator.random() for generator in own[1:])]

    count(tmp_path, CheckpointListener(), [1], state={"generators": own})
    expected = drawn()
    count(tmp_path, ScoreListener(), [1], state={"generators": own}, resume=True)
    assert (drawn(), capsys.readouterr().out) == (expected, "resumed after iteration 2\n")


@pytest.mark.parametrize(("state", "words"), [({"best": 0.3}, "best: .* float"), ({"data": {}}, "its own 'data'")])
def test_state_that_a_checkpoint_would_lose_is_refused_at_the_start(tmp_path, state, words):
    with pytest.raises(LayerglassError, match=words):
        watch({}, None, tmp_path, [CheckpointListener()], state=state)
