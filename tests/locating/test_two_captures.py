import pytest
import torch
import zoo
from recorded import captured, ported
from torch import nn

import layerglass
from layerglass import LayerglassError

WAYS = pytest.mark.parametrize(("level", "tensors"), [("module", False), ("module", True), ("op", False), ("op", True)])


def compared(tmp_path, golden, suspect, inputs, level, tensors=False, **options):
    own = captured(golden, inputs, tmp_path / "golden", level, tensors)
    return layerglass.diff(own, captured(suspect, inputs, tmp_path / "suspect", level, tensors), **options)


@WAYS
def test_renames_and_an_extra_module_lose_nothing(tmp_path, level, tensors):
    golden, inputs, port = ported()
    report = compared(tmp_path, golden, port, inputs, level, tensors)
    assert zoo.modules(report) == ["blocks.1.attention"]
    assert {"classifier": "head", "blocks.0.ln2": "blocks.0.norm2"}.items() <= report.recorded["renamed"].items()
    unmatched = report.recorded["unmatched"]
    assert unmatched == {"suspect": ["blocks.0.mlp.0", "blocks.0.mlp.0/backward"], "golden": []}
    assert any("miss a permutation" in note for note in report.notes) != tensors
    assert (report.output_error is not None) == tensors


@WAYS
@pytest.mark.parametrize("name", ["vit", "decoder", "encoder", "lstm", "cnn"])
def test_a_wrong_weight_is_the_only_culprit_and_autocast_is_noise(tmp_path, monkeypatch, name, level, tensors):
    if name == "lstm" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # PyTorch would call it all the same.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    (golden, inputs), (suspect, _) = zoo.build(name), zoo.build(name)
    weights = [key for key, weight in golden.named_parameters() if weight.ndim > 1]
    weight = weights[len(weights) // 2]
    zoo.change(suspect, weight, lambda tensor: tensor * 1.02)
    assert zoo.modules(compared(tmp_path, golden, suspect, inputs, level, tensors)) == [weight.rpartition(".")[0]]
    narrow = captured(golden, inputs, tmp_path / "narrow", level, tensors, autocast=True)
    assert layerglass.diff(tmp_path / "golden", narrow).verdict == "noise"


@pytest.mark.parametrize("tensors", [False, True])
def test_autocast_is_noise_in_a_module_that_takes_and_gives_float32(tmp_path, tensors):
    model = nn.Sequential(zoo.Apply(lambda x: x @ x.T @ x + x), nn.LayerNorm(8))
    inputs = {"input": torch.randn(4, 8, generator=torch.Generator().manual_seed(0))}
    wide, narrow = (captured(model, inputs, tmp_path / str(on), "module", tensors, on) for on in (False, True))
    assert layerglass.diff(wide, narrow).verdict == layerglass.diff(model, narrow, inputs).verdict == "noise"


@pytest.mark.parametrize("tensors", [False, True])
def test_a_fused_lstm_and_one_in_single_steps_differ_only_by_a_real_fault(tmp_path, tensors):
    """On a CPU, float32 has one kernel for a layer, and float16 has none."""
    x = torch.randn(4, 6, 16, generator=torch.Generator().manual_seed(0))
    for name, dtype in (("wide", torch.float32), ("narrow", torch.float16), ("wrong", torch.float16)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LSTM(16, 32, 2, batch_first=True)).to(dtype)
        model[0].batch_first = name != "wrong"
        model[0].register_forward_hook(lambda _, __, result: result[0])
        captured(model, {"input": x.to(dtype)}, tmp_path / name, "op", tensors)
    assert not layerglass.diff(tmp_path / "wide", tmp_path / "narrow").culprits
    assert not layerglass.diff(tmp_path / "narrow", tmp_path / "wide").culprits
    assert zoo.modules(layerglass.diff(tmp_path / "wide", tmp_path / "wrong"))[0] == "0"


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * 1.1


@pytest.mark.parametrize("level", ["module", "op"])
def test_a_fault_in_the_backward_pass_is_found(tmp_path, level):
    (golden, inputs), (suspect, _) = zoo.build("vit"), zoo.build("vit")
    golden.blocks[1].mlp[1], suspect.blocks[1].mlp[1] = zoo.Apply(torch.clone), zoo.Apply(WrongSlope.apply)
    report = compared(tmp_path, golden, suspect, inputs, level)
    assert [(culprit.module, culprit.stage) for culprit in report.culprits] == [("blocks.1.mlp.1", "backward")]


@pytest.mark.parametrize("level", ["module", "op"])
@pytest.mark.parametrize(
    ("change", "blamed"),
    [
        (lambda mlp: mlp.insert(2, nn.Tanh()), "blocks.1.mlp.2"),
        (lambda mlp: mlp.__setitem__(1, nn.ReLU()), "blocks.1.mlp.1"),
        (lambda mlp: mlp.pop(1), "blocks.1.mlp"),
    ],
    ids=["extra", "swapped", "missing"],
)
def test_a_change_of_structure_is_blamed_where_it_is(tmp_path, level, change, blamed):
    (golden, inputs), (suspect, _) = zoo.build("vit"), zoo.build("vit")
    change(suspect.blocks[1].mlp)
    assert zoo.modules(compared(tmp_path, golden, suspect, inputs, level)) == [blamed]


def test_a_wrapper_around_the_model_is_seen_through(tmp_path):
    (golden, inputs), (suspect, _) = zoo.build("cnn"), zoo.build("cnn")
    suspect[2][1].eps = 0.1
    assert zoo.modules(compared(tmp_path, golden, nn.Sequential(suspect), inputs, "module")) == ["0.2.1"]


@pytest.mark.parametrize("level", ["module", "op"])
def test_what_cannot_be_compared_does_not_pass(tmp_path, level):
    model, inputs = zoo.build("mlp")
    golden = captured(model, inputs, tmp_path / "golden", level)
    others = {
        "same data": (model, {"input": torch.randn(12, 64)}),
        "Most weights differ": (zoo.build("mlp", seed=1)[0], inputs),
        "one model": zoo.build("lstm"),
    }
    for number, (reason, other) in enumerate(others.items()):
        report = layerglass.diff(golden, captured(*other, tmp_path / str(number), level))
        assert (report.verdict, report.culprits) == ("inconclusive", [])
        assert reason in report.headline
    dropping = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 64))
    assert "random numbers" in compared(tmp_path / "dropout", dropping, dropping, inputs, level).headline


@pytest.mark.parametrize("more", [0, 1, 5])
def test_another_dropout_mask_with_much_the_same_statistics_is_no_fault(tmp_path, more):
    def kept(seed):
        torch.manual_seed(seed)
        return torch.empty(12, 64).bernoulli_(0.5).sum()

    model, inputs = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 64)), zoo.build("mlp")[1]
    for seed in (0, next(seed for seed in range(1, 1000) if kept(seed) == kept(0) + more)):
        torch.manual_seed(seed)
        last = captured(model, inputs, tmp_path / str(seed))
    report = layerglass.diff(tmp_path / "0", last)
    assert report.verdict == "inconclusive" and "random numbers" in report.headline, str(report)


def test_a_wrong_optimizer_is_blamed_once(tmp_path):
    for name, rate in (("golden", 0.01), ("suspect", 0.02)):
        model, inputs = zoo.build("mlp")
        optimizer = torch.optim.SGD(model.parameters(), rate)
        with layerglass.capture(model, tmp_path / name, "module", False) as recording:
            for _ in range(3):
                model(**inputs).sum().backward()
                optimizer.step()
                recording.step()
    (culprit,) = layerglass.diff(tmp_path / "golden", tmp_path / "suspect").culprits
    assert (culprit.step, culprit.stage, culprit.cause.kind) == (0, "optimizer", "learning_rate")
    later = layerglass.diff(tmp_path / "golden", tmp_path / "suspect", step=1)
    assert later.verdict == "inconclusive"
    assert "follows from a fault in step 0" in later.headline


def test_ignore_tolerance_and_bad_choices(tmp_path):
    golden, inputs, port = ported()
    assert compared(tmp_path, golden, port, inputs, "module", ignore="blocks.1.attention").verdict == "match"
    sides = tmp_path / "golden", tmp_path / "suspect"
    assert layerglass.diff(*sides, tolerance=10).verdict == "noise"
    mistakes = [
        ({"step": 4}, "no step 4"),
        ({"ignore": "absent"}, "--ignore absent"),
        ({"mapping": {"head": "absent"}}, "--map"),
        ({"inputs": inputs}, "nothing runs"),
        ({"suspect_dtype": "float16"}, "has run already"),
    ]
    for options, message in mistakes:
        with pytest.raises(LayerglassError, match=message):
            layerglass.diff(*sides, **options)
    with pytest.raises(LayerglassError, match="capture it too"):
        layerglass.diff(sides[0], port)


@pytest.mark.parametrize("tensors", [False, True])
def test_another_way_to_the_same_result_is_no_fault(tmp_path, tensors):
    (golden, inputs), (suspect, _) = zoo.build("mlp"), zoo.build("mlp")
    golden[2] = zoo.Apply(lambda x: (x @ x.T * 0.25).softmax(-1) @ x)
    suspect[2] = zoo.Apply(lambda x: (x * 0.25 @ x.T).softmax(-1) @ x)
    assert compared(tmp_path, golden, suspect, inputs, "op", tensors).verdict == "match"


@pytest.mark.parametrize("level", ["module", "op"])
def test_a_gradient_that_is_only_rounding_is_neither_blamed_nor_passed(tmp_path, level):
    """The sum of a fresh norm layer's output is constant."""
    for name, nudge in (("golden", 1.0), ("suspect", 1 + 2e-7)):
        model, inputs = zoo.build("mlp")
        model.append(nn.LayerNorm(64))
        with layerglass.capture(model, tmp_path / name, level):
            (model(inputs["input"] * nudge).sum() * 0.3).backward()
    report = layerglass.diff(tmp_path / "golden", tmp_path / "suspect")
    assert report.verdict == "match"
    assert any("cancels out" in part for part in report.not_compared)


def test_captures_of_different_levels_are_compared_by_their_modules(tmp_path):
    golden, inputs, port = ported()
    sides = captured(golden, inputs, tmp_path / "a", "module"), captured(port, inputs, tmp_path / "b", "op")
    assert zoo.modules(layerglass.diff(*sides)) == ["blocks.1.attention"]


@pytest.mark.parametrize("level", ["module", "op"])
def test_a_wrong_gradient_of_the_input_alone_is_a_fault(tmp_path, level):
    class First(nn.Linear):
        def forward(self, x):
            return super().forward(self.before(x))

    models = []
    for before in (lambda x: x * 1.0, WrongSlope.apply):
        torch.manual_seed(0)
        models.append(nn.Sequential(First(8, 8), nn.Linear(8, 8)))
        models[-1][0].before = before
    inputs = {"input": torch.randn(4, 8, requires_grad=True)}
    assert zoo.modules(compared(tmp_path, *models, inputs, level)) == ["0"]
