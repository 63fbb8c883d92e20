"""MindSpore cells, as the golden and as the suspect, and captured inside a job."""

import json
import subprocess
import sys
import textwrap

import numpy as np
import ports
import pytest
import torch
from ports import HEADS, WIDTH, WORDS, assert_blames, assert_passes
from runtimes.frameworks.calm_mindspore import ms

import layerglass
from layerglass.runtimes.conformance import RuntimeConformance
from layerglass.runtimes.mindspore import RUNTIME

nn, ops = ms.nn, ms.ops
DECODER, DECODER_WEIGHTS, IDS = ports.decoder()
CNN, CNN_WEIGHTS, IMAGE = ports.cnn()
_NAMES = {"gamma": "weight", "beta": "bias", "embedding_table": "weight"}
_NAMES |= {"moving_mean": "running_mean", "moving_variance": "running_var"}


def loaded(cell, weights):
    for name, parameter in cell.parameters_and_names():
        path, _, key = name.rpartition(".")
        parameter.set_data(ms.Tensor(weights[f"{path}.{_NAMES.get(key, key)}"].copy()))
    return cell.set_train(False)


class Block(nn.Cell):
    def __init__(self, fault, act):
        super().__init__()
        self.fault, self.act = fault, act() if act else nn.GELU(fault == "gelu")
        self.norm = nn.LayerNorm((WIDTH,), **({} if fault == "epsilon" else {"epsilon": 1e-5}))
        self.qkv, self.out = nn.Dense(WIDTH, 3 * WIDTH), nn.Dense(WIDTH, WIDTH)
        self.up, self.down = nn.Dense(WIDTH, 40), nn.Dense(40, WIDTH)

    def construct(self, x):
        batch, length, _ = x.shape
        fused = self.qkv(self.norm(x)).reshape(batch, length, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        q, k, v = fused[0], fused[1], fused[2]
        scores = q @ k.swapaxes(-1, -2) / (WIDTH if self.fault == "scale" else WIDTH // HEADS) ** 0.5
        scores = scores + ms.Tensor(np.triu(np.full((length, length), -1e9, np.float32), 1))
        mixed = ops.softmax(scores, -1) @ v
        joined = ops.cat([mixed[:, 0], mixed[:, 1]], -1)
        result = ops.zeros(x.shape, x.dtype)
        result[:] = x + self.out(joined)
        return result + self.down(self.act(self.up(result)))


class Decoder(nn.Cell):
    def __init__(self, fault, act):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.SequentialCell(Block(fault, act), Block(fault, act))

    def construct(self, ids):
        return self.blocks(self.embed(ids)) @ self.embed.embedding_table.T


class Cnn(nn.Cell):
    def __init__(self, fault):
        super().__init__()
        padding = {} if fault == "padding" else {"pad_mode": "pad", "padding": 1}
        self.stem, self.bn = nn.Conv2d(3, 6, 3, 2, has_bias=True, **padding), nn.BatchNorm2d(6)
        self.pool, self.mix = nn.MaxPool2d(2, 2), nn.Conv2d(6, 8, 1, has_bias=fault != "bias")
        self.drop, self.head = nn.Dropout(p=0.25), nn.Dense(8, 5)

    def construct(self, image):
        x = self.pool(ops.relu(self.bn(self.stem(image))))
        return self.head(self.drop(ops.silu(self.mix(x))).mean((2, 3)))


class JittedCnn(Cnn):
    @ms.jit
    def construct(self, image):
        x = self.pool(ops.relu(self.bn(self.stem(image))))
        return self.head(ops.silu(self.mix(x)).mean((2, 3)))


def decoder(fault=None, act=None):
    return loaded(Decoder(fault, act), DECODER_WEIGHTS)


def cnn(fault=None, kind=Cnn):
    return loaded(kind(fault), CNN_WEIGHTS)


PAIRS = {"decoder": (DECODER, decoder, IDS), "cnn": (CNN, cnn, IMAGE)}


class TestConformance(RuntimeConformance):
    runtime = RUNTIME

    @pytest.fixture(autouse=True, params=PAIRS)
    def _model(self, request):
        _, self.build, self.inputs = PAIRS[request.param]

    def example(self):
        return self.build(), self.inputs


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("backward", [False, True])
def test_a_right_port_matches_either_way_round(name, backward):
    golden, build, inputs = PAIRS[name]
    assert_passes(layerglass.diff(golden, build(), inputs, backward))
    assert_passes(layerglass.diff(build(), golden, inputs, backward))


@pytest.mark.parametrize(
    ("name", "fault", "modules", "kind", "argument"),
    [
        ("decoder", "gelu", ["blocks.0.act", "blocks.1.act"], "activation", "approximate=False"),
        ("decoder", "scale", ["blocks.0", "blocks.1"], "scale", None),
        ("cnn", "padding", ["stem"], "padding", 'pad_mode="pad", padding=1'),
        ("cnn", "bias", ["mix"], "missing-bias", "has_bias=True"),
    ],
)
def test_a_fault_in_a_port_is_named(name, fault, modules, kind, argument):
    golden, build, inputs = PAIRS[name]
    report = layerglass.diff(golden, build(fault), inputs)
    assert_blames(report, modules, kind, argument=argument)
    assert [culprit.module for culprit in report.culprits] == modules
    assert "test_mindspore.py:" in report.culprits[0].source


@pytest.mark.parametrize(
    ("name", "fault", "module", "kind"),
    [("decoder", "epsilon", "blocks.0.norm", "epsilon"), ("cnn", "padding", "stem", "padding")],
)
def test_a_mindspore_golden_explains_a_pytorch_port(name, fault, module, kind):
    suspect, build, inputs = PAIRS[name]
    culprit = layerglass.diff(build(fault), suspect, inputs).culprits[0]
    assert (culprit.golden_module, culprit.cause.kind) == (module, kind)


def test_training_mode_is_named_and_the_running_statistics_are_left_as_they_were():
    port = cnn().set_train(True)
    report = layerglass.diff(CNN, port, IMAGE)
    assert [(c.module, c.cause.kind) for c in report.culprits] == [("bn", "training-mode"), ("drop", "training-mode")]
    np.testing.assert_equal(port.bn.moving_mean.asnumpy(), CNN_WEIGHTS["bn.running_mean"])


def test_a_wrong_bprop_is_blamed_on_the_backward_pass():
    class Gelu(nn.Cell):
        def construct(self, x):
            return ops.gelu(x)

        def bprop(self, x, out, gradient):
            return (gradient * ops.sigmoid(x),)

    assert_passes(layerglass.diff(DECODER, decoder(act=Gelu), IDS))
    report = layerglass.diff(DECODER, decoder(act=Gelu), IDS, backward=True)
    assert {(c.module, c.stage) for c in report.culprits} == {(f"blocks.{i}.act", "backward") for i in (0, 1)}


class ThroughNumpy(nn.Cell):
    def construct(self, x):
        return ms.Tensor(np.maximum(x.asnumpy(), 0))


def test_what_leaves_mindspore_is_still_followed():
    report = layerglass.diff(DECODER, decoder(act=ThroughNumpy), IDS)
    assert [(c.module, c.cause.kind) for c in report.culprits] == [(f"blocks.{i}.act", "activation") for i in (0, 1)]
    report = layerglass.diff(decoder(act=ThroughNumpy), DECODER, IDS)
    assert [(c.module, c.cause.kind) for c in report.culprits] == [(f"blocks.{i}.act", "activation") for i in (0, 1)]


def test_a_jitted_cell_shows_its_layers_and_is_checked_as_compiled():
    assert_passes(layerglass.diff(CNN, cnn(kind=JittedCnn), IMAGE))
    report = layerglass.diff(CNN, cnn("padding", JittedCnn), IMAGE)
    assert_blames(report, ["stem"], "padding", argument='pad_mode="pad", padding=1')


def test_float16_is_noise():
    assert_passes(layerglass.diff(CNN, cnn().to_float(ms.float16), IMAGE), "noise")


def test_a_cell_that_fails_gets_one_line_and_leaves_nothing_behind():
    methods = dict(vars(ms.Tensor)), nn.Cell.__call__
    for inputs in ({"ids": IDS["ids"] + WORDS}, {"ids": IDS["ids"][0]}):
        with pytest.raises(layerglass.LayerglassError, match="Decoder: it does not run on these inputs") as caught:
            layerglass.diff(decoder(), decoder(), inputs)
        assert "\n" not in str(caught.value)
    assert (dict(vars(ms.Tensor)), nn.Cell.__call__) == methods
    assert_passes(layerglass.diff(DECODER, decoder(), IDS))


def test_summary_counts_weights_and_multiply_adds_as_for_pytorch():
    own, theirs = (layerglass.summary((model, IMAGE)).to_dict() for model in (CNN, cnn()))
    assert theirs["format"] == "mindspore"
    assert (theirs["parameters"], theirs["multiply_adds"]) == (own["parameters"], own["multiply_adds"])


def train_step(cell):
    loss, gradients = ms.value_and_grad(lambda x: cell(x).square().sum(), None, cell.trainable_params())(
        ms.Tensor(IDS["ids"])
    )
    return [x.asnumpy() for x in (loss, *gradients)]


@pytest.mark.parametrize("level", ["op", "module"])
def test_a_capture_changes_no_result_and_is_diagnosed(level, tmp_path):
    for name, fault in (("right", None), ("wrong", "gelu")):
        with layerglass.capture(cell := decoder(fault), tmp_path / name, level):
            captured = train_step(cell)
        np.testing.assert_equal(captured, train_step(cell))
    assert_passes(layerglass.diff(DECODER, tmp_path / "right"))
    for golden in (DECODER, tmp_path / "right"):
        assert layerglass.diff(golden, tmp_path / "wrong").culprits[0].module == "blocks.0.act"
    assert '"gradient"' in (tmp_path / "right" / "rank0" / "step0.jsonl").read_text()


def test_a_captured_epsilon_is_named(tmp_path):
    with layerglass.capture(cell := nn.SequentialCell(nn.LayerNorm((32,))), tmp_path):
        cell(ms.Tensor(0.01 * np.random.default_rng(0).standard_normal((8, 32)), ms.float32))
    (culprit,) = layerglass.diff(torch.nn.LayerNorm(32), tmp_path).culprits
    assert "pass epsilon=1e-5" in culprit.explanation


def test_a_capture_of_a_jitted_cell_holds_its_outputs(tmp_path):
    for fault in (None, "padding"):
        with layerglass.capture(cell := cnn(fault, JittedCnn), tmp_path / str(fault)):
            cell(ms.Tensor(IMAGE["image"]))
        assert (layerglass.diff(CNN, tmp_path / str(fault)).verdict == "match") == (fault is None)


def test_a_capture_keeps_to_the_cells_asked_for(tmp_path):
    with layerglass.capture(cell := cnn(), tmp_path, modules="mix"):
        cell(ms.Tensor(IMAGE["image"]))
    lines = map(json.loads, (tmp_path / "rank0" / "step0.jsonl").read_text().splitlines())
    assert [line["op"] for line in lines if line["is"] == "call"] == ["Cnn", "Conv2d", "Conv2D", "BiasAdd"]


@pytest.mark.slow
def test_a_job_with_no_pytorch_is_captured(tmp_path):
    job = """
        import sys
        sys.modules["torch"] = None  # Importing it now fails.
        import layerglass, mindspore as ms, numpy as np

        net = ms.nn.SequentialCell(ms.nn.Dense(8, 16), ms.nn.LayerNorm((16,)), ms.nn.Dense(16, 4))
        with layerglass.capture(net, "run"):
            net(ms.Tensor(np.random.default_rng(0).standard_normal((3, 5, 8), np.float32) / 100))
        np.savez("weights.npz", *(parameter.asnumpy() for parameter in net.get_parameters()))
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(job)], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "NumPy" in done.stderr) == (0, False), done.stderr
    torch = ports.torch
    golden = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 4))
    golden.load_state_dict(
        dict(zip(golden.state_dict(), map(torch.tensor, np.load(tmp_path / "weights.npz").values()), strict=True))
    )
    assert_blames(layerglass.diff(golden, tmp_path / "run"), ["1"], "epsilon", argument="epsilon=1e-5")


@pytest.fixture
def graph_mode():
    ms.set_context(mode=ms.GRAPH_MODE)
    yield
    ms.set_context(mode=ms.PYNATIVE_MODE)


def test_a_training_step_in_graph_mode_is_captured_with_eager(graph_mode, tmp_path):
    cell, image = cnn(), ms.Tensor(IMAGE["image"])
    step = nn.TrainOneStepCell(nn.WithLossCell(cell, nn.MSELoss()), nn.SGD(cell.trainable_params(), 0.0))
    with pytest.warns(UserWarning, match="eager=True"), layerglass.capture(cell, tmp_path / "compiled"):
        step(image, ops.zeros((len(image), 5)))
    with layerglass.capture(cell, tmp_path / "eager", eager=True):
        step(image, ops.zeros((len(image), 5)))
    assert ms.get_context("mode") == ms.GRAPH_MODE
    assert_passes(layerglass.diff(CNN, tmp_path / "eager"))


def test_a_backward_pass_in_graph_mode_is_compared(graph_mode):
    assert_passes(layerglass.diff(CNN, cnn(), IMAGE, backward=True))
    assert [c.module for c in layerglass.diff(CNN, cnn("bias"), IMAGE, backward=True).culprits] == ["mix"]
