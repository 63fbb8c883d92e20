"""MindSpore's approximate CPU kernels and its recurrent layers: healthy ports pass however they are compared."""

import itertools

import numpy as np
import pytest
import torch
from runtimes.frameworks.calm_mindspore import ms
from torch.nn import functional

import layerglass

nn, ops = ms.nn, ms.ops
X, SEED = (np.random.default_rng(width).standard_normal((4, 12, width), np.float32) for width in (32, 16))
PASSING = {"match", "noise"}


def gelu_by_hand(x):
    return 0.5 * x * (1 + (0.7978845608028654 * (x + 0.044715 * x * x * x)).tanh())


def tanh_gelu(x):
    return functional.gelu(x, approximate="tanh")


class Cell(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, x):
        return self.function(x)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Port(nn.Cell):
    def __init__(self, act):
        super().__init__()
        self.up, self.act, self.down = nn.Dense(32, 64), act, nn.Dense(64, 16)

    def construct(self, x):
        return self.down(self.act(self.up(x)))


class JittedPort(Port):
    @ms.jit
    def construct(self, x):
        return self.down(self.act(self.up(x)))


class Golden(torch.nn.Module):
    def __init__(self, act):
        super().__init__()
        self.up, self.act, self.down = torch.nn.Linear(32, 64), act, torch.nn.Linear(64, 16)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


def loaded(port, golden):
    for name, parameter in port.parameters_and_names():
        parameter.set_data(ms.Tensor(golden.state_dict()[name].numpy().copy()))
    return golden.eval(), port


def pair(golden_act, act, scale=3, shift=0, kind=Port):
    """The activation's inputs have about that size and mean."""
    torch.manual_seed(0)
    golden = Golden(golden_act)
    golden.up.weight.data *= scale * 3**0.5
    golden.up.bias.data += shift
    return loaded(kind(act), golden)


def captured(golden, port, folder, level="op", tensors=True, backward=False):
    with layerglass.capture(golden, folder / "golden", level, tensors):
        result = golden(torch.tensor(X))
        if backward:
            golden.zero_grad()
            (result * torch.tensor(SEED)).sum().backward()
    with layerglass.capture(port, folder / "port", level, tensors):
        if backward:
            ms.grad(lambda x: (port(x) * ms.Tensor(SEED)).sum(), None, port.trainable_params())(ms.Tensor(X))
        else:
            port(ms.Tensor(X))
    return folder / "golden", folder / "port"


def compared_in_every_way(golden, port, tmp_path, gradients=(False, True)):
    reports = {}
    for backward in gradients:
        reports["live", backward] = layerglass.diff(golden, port, X, backward)
        reports["live, swapped", backward] = layerglass.diff(port, golden, X, backward)
    for way in itertools.product(("op", "module"), (True, False), gradients):
        own, theirs = captured(golden, port, tmp_path / "-".join(map(str, way)), *way)
        reports["captures", way] = layerglass.diff(own, theirs)
        reports["captures, swapped", way] = layerglass.diff(theirs, own)
        if way[1:] == (True, False):
            reports["live golden", way] = layerglass.diff(golden, theirs)
            reports["live golden, swapped", way] = layerglass.diff(port, own)
    return reports


HEALTHY = {
    "tanh": lambda: pair(torch.nn.Tanh(), nn.Tanh()),
    "tanh in the model's own code": lambda: pair(torch.tanh, ops.tanh),
    "exp": lambda: pair(Module(lambda x: (x / 2).exp()), Cell(lambda x: ops.exp(x / 2)), 8),
    "GELU by hand": lambda: pair(Module(gelu_by_hand), Cell(gelu_by_hand), 1),
    "GELU by hand against a fused one": lambda: pair(Module(tanh_gelu), Cell(gelu_by_hand)),
    "GELU where it cancels": lambda: pair(Module(tanh_gelu), Cell(gelu_by_hand), 1, -2.5),
    "Mish": lambda: pair(Module(functional.mish), Cell(ops.mish)),
    "Mish by hand": lambda: pair(Module(functional.mish), Cell(lambda x: x * ops.tanh(ops.log1p(ops.exp(x)))), 8),
}
FAULTY = {
    "the other GELU": lambda: pair(Module(functional.gelu), Cell(gelu_by_hand)),
    "the other GELU where it cancels": lambda: pair(Module(functional.gelu), Cell(gelu_by_hand), 1, -2.5),
    "a small factor": lambda: pair(Module(torch.tanh), Cell(lambda x: ops.tanh(x) * 1.0003)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_an_approximate_kernel_is_no_fault(name, tmp_path):
    reports = compared_in_every_way(*HEALTHY[name](), tmp_path)
    assert {way: str(report) for way, report in reports.items() if report.verdict not in PASSING} == {}


@pytest.mark.parametrize("name", FAULTY)
def test_it_hides_no_fault_beside_it(name, tmp_path):
    reports = compared_in_every_way(*FAULTY[name](), tmp_path)
    blamed = {way: [culprit.module for culprit in report.culprits[:1]] for way, report in reports.items()}
    assert blamed == {way: ["act"] for way in reports}


@pytest.mark.parametrize("level", ["op", "module"])
def test_captured_gradients_show_a_wrong_derivative_of_tanh(level, tmp_path):
    class Tanh(nn.Cell):
        def construct(self, x):
            return ops.tanh(x)

        def bprop(self, x, out, gradient):
            return (gradient * (1.01 - out * out),)

    report = layerglass.diff(*captured(*pair(torch.nn.Tanh(), Tanh()), tmp_path, level, backward=True))
    assert (report.verdict, report.culprits[0].module, report.culprits[0].stage) == ("diverged", "up", "backward")


def test_a_tanh_at_its_ends_excuses_no_wrong_gradient(tmp_path):
    golden_act = Module(lambda x: x + torch.tanh(x.abs() + 5))
    act = Cell(lambda x: 0.9 * x + ops.stop_gradient(0.1 * x) + ops.tanh(x.abs() + 5))
    report = layerglass.diff(*captured(*pair(golden_act, act), tmp_path, "module", backward=True))
    assert [(culprit.module, culprit.stage) for culprit in report.culprits[:1]] == [("up", "backward")]


@pytest.mark.parametrize("level", ["op", "module"])
def test_measuring_changes_no_result_of_a_captured_job(level, tmp_path):
    _, port = pair(Module(tanh_gelu), Cell(gelu_by_hand))

    def step(cell):
        loss, gradients = ms.value_and_grad(lambda x: cell(x).square().sum(), None, cell.trainable_params())(
            ms.Tensor(X)
        )
        return [x.asnumpy() for x in (loss, *gradients)]

    with layerglass.capture(port, tmp_path, level):
        results = step(port)
    np.testing.assert_equal(results, step(port))
    assert '"approximation"' in (tmp_path / "rank0" / "step0.jsonl").read_text()


@pytest.mark.parametrize(("act", "verdict"), [(nn.Tanh, "inconclusive"), (nn.Sigmoid, "diverged")])
def test_in_captured_compiled_code_a_small_difference_is_undecided(act, verdict, tmp_path):
    golden, port = pair(torch.nn.Tanh(), act(), kind=JittedPort)
    own, theirs = captured(golden, port, tmp_path, "module")
    for report in (layerglass.diff(golden, theirs), layerglass.diff(own, theirs)):
        assert (report.verdict, "eager=True" in report.headline) == (verdict, verdict == "inconclusive")
    assert (layerglass.diff(golden, port, X).verdict in PASSING) == (act is nn.Tanh)


@pytest.mark.parametrize(("kind", "is_deep"), [("GRU", False), ("GRU", True), ("RNN", False), ("LSTM", False)])
def test_a_recurrent_layer_is_one_module(kind, is_deep, tmp_path):
    settings = {"num_layers": 1 + is_deep, "batch_first": True, "bidirectional": is_deep}
    golden, port = Golden(None), Port(None)
    golden.up, golden.act = getattr(torch.nn, kind)(32, 64 >> is_deep, **settings), lambda results: results[0]
    port.up, port.act = getattr(nn, kind)(32, 64 >> is_deep, **settings), lambda results: results[0]
    reports = compared_in_every_way(*loaded(port, golden), tmp_path, gradients=[False])
    assert {way: str(report) for way, report in reports.items() if report.verdict not in PASSING} == {}
    golden.up.bias_hh_l0.data += 0.1
    assert layerglass.diff(golden, port, X).culprits[0].module == "up"


@pytest.mark.parametrize("is_wrong", [False, True])
def test_captures_with_the_same_layers_and_no_operator_in_common_are_compared(is_wrong, tmp_path):
    golden = torch.nn.Sequential(*(torch.nn.Conv1d(12, 12, 3, padding=1) for _ in range(3)))
    layers = [nn.Conv1d(12, 12, 3, pad_mode="pad", padding=1, has_bias=True) for _ in range(3)]
    for layer, own in zip(layers, golden, strict=True):
        for parameter, tensor in zip(layer.get_parameters(), own.parameters(), strict=True):
            parameter.set_data(ms.Tensor(tensor.detach().numpy().copy().reshape(parameter.shape)))
    golden[1].padding_mode = "reflect" if is_wrong else "zeros"
    report = layerglass.diff(*captured(golden, nn.SequentialCell(layers), tmp_path))
    assert (report.verdict, [c.module for c in report.culprits]) == (("diverged", ["1"]) if is_wrong else ("match", []))
