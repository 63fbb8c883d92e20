"""PyTorch models in their less common forms."""

import copy

import numpy as np
import pytest
import torch
import zoo
from click.testing import CliRunner
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import layerglass
from layerglass.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")


class Around(nn.Module):
    def __init__(self, layer, width=32):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(width, 8)

    def forward(self, x):
        y = self.layer(x)
        return self.head(y[0] if isinstance(y, tuple) else y)


ROWS, STEPS, WORDS = zoo.normal(12, 32), zoo.normal(20, 3, 32), np.arange(60).reshape(6, 10)
WEIGHT_ONLY = quantization.float_qparams_weight_only_qconfig
QUANTIZED = {
    "lstm": (lambda: nn.LSTM(32, 16, 2, bidirectional=True), STEPS, torch.qint8),
    "gru": (lambda: nn.GRU(32, 32, 2), STEPS, torch.qint8),
    "lstm cell": (lambda: nn.LSTMCell(32, 32), ROWS, torch.qint8),
    "gru cell": (lambda: nn.GRUCell(32, 32), ROWS, torch.qint8),
    "rnn cell": (lambda: nn.RNNCell(32, 32), ROWS, torch.qint8),
    "relu cell": (lambda: nn.RNNCell(32, 32, nonlinearity="relu"), ROWS, torch.qint8),
    "float16 linear": (lambda: nn.Linear(32, 32), ROWS, torch.float16),
    "float16 lstm": (lambda: nn.LSTM(32, 32), STEPS, torch.float16),
    "float16 gru cell": (lambda: nn.GRUCell(32, 32), ROWS, torch.float16),
    "embedding": (lambda: nn.Embedding(60, 32), WORDS, WEIGHT_ONLY),
    "4-bit embedding": (lambda: nn.Embedding(60, 32), WORDS, quantization.float_qparams_weight_only_qconfig_4bit),
    "embedding bag": (lambda: nn.EmbeddingBag(60, 32, mode="sum"), WORDS, WEIGHT_ONLY),
}


@pytest.mark.parametrize("kind", QUANTIZED)
def test_dynamic_quantization_is_noise_and_a_fault_in_it_is_not(kind):
    make, x, setting = QUANTIZED[kind]
    torch.manual_seed(0)
    model = Around(make()).eval()
    if kind == "embedding bag":
        x = (torch.arange(60), torch.arange(0, 60, 10))
        model.layer.register_forward_pre_hook(lambda _, given: given[0], prepend=True)

    def quantized(model):
        if isinstance(setting, torch.dtype):
            return quantization.quantize_dynamic(model, {"layer"}, setting)
        copied = quantization.quantize_dynamic(model, {"layer": setting})
        copied.layer.dtype = setting.weight().dtype  # PyTorch forgets it, and would read 4 bits as 8.
        return copied

    report = layerglass.diff(model, quantized(model), {"x": x})
    assert (report.verdict, report.coverage > 0.9) == ("noise", True), str(report)
    faulty = copy.deepcopy(model)
    next(faulty.layer.parameters()).data *= 1.5
    assert zoo.modules(layerglass.diff(model, quantized(faulty), {"x": x})) == ["layer"]


class Spectral(nn.Module):
    def __init__(self, change=lambda z: z, end=torch.view_as_real):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.change, self.end = nn.Linear(32, 16), zoo.Apply(change), end
        self.filter = nn.Parameter(torch.randn(9, dtype=torch.complex64))

    def forward(self, x):
        return self.end(self.change(torch.fft.rfft(self.first(x))) * self.filter)


@pytest.mark.parametrize("backward", [False, True])
def test_a_conjugate_is_not_its_original(backward):
    golden, wrong = Spectral(lambda z: z * z.conj()), Spectral(lambda z: z * z)
    for same in (golden, Spectral(lambda z: z * z.conj_physical()), Spectral(lambda z: z.abs() ** 2 + 0j)):
        report = layerglass.diff(golden, same, [ROWS], backward)
        assert report.verdict == "match", str(report)
    assert zoo.modules(layerglass.diff(golden, wrong, [ROWS], backward)) == ["change"]
    assert zoo.modules(layerglass.diff(wrong, golden, [ROWS], backward)) == ["change"]


def test_the_imaginary_part_of_a_conjugate_is_negated():
    golden = Spectral(lambda z: z.conj().imag + z.real)
    assert layerglass.diff(golden, Spectral(lambda z: -z.imag + z.real), [ROWS]).verdict == "match"
    assert layerglass.diff(golden, Spectral(lambda z: z.imag + z.real), [ROWS]).verdict == "diverged"


@pytest.mark.parametrize("real", [torch.abs, torch.real])
def test_a_complex_output_against_a_real_one(real):
    models = Spectral(end=lambda z: z), Spectral(end=real)
    assert [layerglass.diff(*pair, [ROWS]).verdict for pair in (models, models[::-1])] == ["diverged"] * 2


def test_a_cast_keeps_complex_parameters():
    assert layerglass.diff(Spectral(), Spectral(), [ROWS], suspect_dtype="float64").verdict == "match"


@pytest.mark.parametrize(
    "change",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    ],
)
def test_a_model_with_computed_weights_can_be_cast(change):
    model, inputs = zoo.build("mlp")
    change(model[3])
    model.eval()(inputs["input"])
    assert layerglass.diff(model, model, inputs, suspect_dtype="bfloat16").verdict == "noise"
    assert model[3].weight.dtype == torch.float32


def test_a_model_that_cannot_be_copied():
    model, inputs = zoo.build("mlp")
    model.steps = (step for step in ())
    with pytest.raises(layerglass.LayerglassError, match="cannot copy it"):
        layerglass.diff(model, model, inputs, suspect_dtype="bfloat16")


def test_an_error_of_our_own_does_not_read_as_diverged(monkeypatch):
    monkeypatch.setattr(layerglass.Report, "load", lambda path: 1 / 0)
    result = CliRunner().invoke(main, ["diff", "report.json"])
    assert (result.exit_code, "ZeroDivisionError" in result.stderr) == (2, True)


class Stft(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(12))
        self.first, self.head = nn.Linear(32, 32), nn.Linear(9, 4)

    def forward(self, x):
        return self.head(torch.stft(self.first(x), 16, 4, 12, self.window, False, return_complex=False)[..., 0].mT)


def transformer():
    return nn.Transformer(32, 4, 1, 1, 64, dropout=0.0), (torch.from_numpy(STEPS), torch.from_numpy(STEPS[:5]))


FORMS = {
    "traced": torch.jit.trace,
    "frozen": lambda model, inputs: torch.jit.freeze(torch.jit.trace(model, inputs)),
    "exported": lambda model, inputs: torch.export.export(model, inputs).module(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "make", [lambda: (Stft(), (torch.from_numpy(ROWS),)), transformer], ids=["stft", "transformer"]
)
def test_captured_forms(make, form):
    torch.manual_seed(0)
    model, inputs = make()
    captured = FORMS[form](model.eval(), inputs)
    for pair in ((model, captured), (captured, model)):
        report = layerglass.diff(*pair, inputs)
        assert report.verdict == "match", str(report)
    faulty = copy.deepcopy(model)
    next(faulty.parameters()).data *= 1.1
    assert len(layerglass.diff(model, FORMS[form](faulty, inputs), inputs).culprits) == 1


def test_a_buffer_that_the_model_reshapes_in_place_is_put_back():
    model = zoo.Apply(lambda x: x @ model.table.t_().mul_(2))
    model.register_buffer("table", torch.from_numpy(ROWS.copy()))
    assert layerglass.diff(model, model, [ROWS]).verdict == "match"
    assert np.array_equal(model.table, ROWS)


def test_a_program_exported_with_keywords():
    model, inputs = zoo.build("encoder")
    ids, mask = inputs.values()
    exported = torch.export.export(model, (ids,), {"attention_mask": mask}).module()
    assert layerglass.diff(model, exported, inputs).verdict == "match"


def test_a_parameter_frozen_on_one_side_gets_a_note():
    model, inputs = zoo.build("mlp")
    frozen, _ = zoo.build("mlp")
    frozen[3].requires_grad_(False)
    (note,) = layerglass.diff(model, frozen, inputs, backward=True).notes
    assert "3.weight and 1 more" in note and "frozen in the suspect" in note
    assert not layerglass.diff(frozen, frozen, inputs, backward=True).notes


class Gain(nn.Module):
    def __init__(self, stored, used):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.used = nn.Linear(32, 32), used
        self.weight = nn.Parameter(stored(torch.rand(32, 32) + 0.5))

    def forward(self, x):
        return self.first(x) @ self.used(self.weight)


@pytest.mark.parametrize(
    "forms", [(torch.log, torch.exp), (lambda w: w * 2, lambda w: w / 2), (lambda w: w.T.contiguous(), torch.t)]
)
def test_a_parameter_stored_in_another_form_is_no_fault(forms):
    report = layerglass.diff(Gain(torch.clone, lambda w: w), Gain(*forms), [ROWS], backward=True)
    assert report.verdict == "match", str(report)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model, inputs = zoo.build("mlp")
    suspect = zoo.Apply(lambda x: checkpoint(suspect.inner, x, use_reentrant=reentrant))
    suspect.inner = model
    if reentrant:
        with pytest.raises(layerglass.LayerglassError, match="pass use_reentrant=False"):
            layerglass.diff(model, suspect, [inputs["input"]], backward=True)
    else:
        assert layerglass.diff(model, suspect, [inputs["input"]], backward=True).verdict == "match"


class Scaled(nn.Module):
    def forward(self, x, factor, steps, y):
        return (x * factor + steps).tanh() + y


@pytest.mark.parametrize("as_inputs", [True, False])
def test_python_numbers_among_positional_inputs(as_inputs, tmp_path):
    inputs = (torch.from_numpy(ROWS), 0.5, 3, torch.from_numpy(ROWS * 2))
    if as_inputs:
        torch.onnx.export(Scaled(), inputs, tmp_path / "m.onnx", dynamo=False)
    else:
        torch.onnx.export(Scaled(), inputs, tmp_path / "m.onnx", dynamo=True, verbose=False)
    assert layerglass.diff(Scaled(), tmp_path / "m.onnx", inputs).verdict == "match"


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_weights_as_a_state_dict(prefix):
    model, inputs = zoo.build("mlp")
    changed, _ = zoo.build("mlp")
    zoo.change(changed, "3.weight", torch.t)
    report = layerglass.diff(model, model, inputs, weights={prefix + k: x for k, x in changed.state_dict().items()})
    assert (zoo.modules(report), report.notes) == (["3"], [])


@pytest.mark.parametrize(
    "setting", [{"tolerance": "1e-3"}, {"tolerance": {"atol": 1}}, {"target_error": "1%"}, {"weights": 3}]
)
def test_a_setting_of_the_wrong_type(setting):
    model, inputs = zoo.build("mlp")
    with pytest.raises(layerglass.LayerglassError, match="; give a"):
        layerglass.diff(model, model, inputs, **setting)


@pytest.mark.parametrize("name", ["m.pt", "m.ts", "m.pt2"])
def test_a_torchscript_file_is_named_as_one(name, tmp_path):
    model, inputs = zoo.build("mlp")
    path = tmp_path / name
    if name.endswith("2"):
        torch.export.save(torch.export.export(model, (inputs["input"],)), path)
    else:
        torch.jit.script(model).save(path)
    for arguments, settings in (((model, path), {}), ((model, model), {"weights": path})):
        with pytest.raises(layerglass.LayerglassError, match=r"torch\.(jit|export)\.load"):
            layerglass.diff(*arguments, inputs, **settings)


@pytest.mark.parametrize("cell", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_a_tanh_after_a_faulty_cell_is_not_taken_for_the_cells_own(cell):
    torch.manual_seed(0)
    hidden = zoo.Apply(lambda state: state[0] if isinstance(state, tuple) else state)
    model = nn.Sequential(nn.Linear(32, 32), cell(32, 32), hidden, nn.Tanh(), nn.Linear(32, 8)).eval()
    faulty = copy.deepcopy(model)
    zoo.change(faulty, "1.weight_ih", lambda w: w.flip(0))
    report = layerglass.diff(model, quantization.quantize_dynamic(faulty, {"1"}), {"input": torch.randn(20, 32)})
    assert [(culprit.module, culprit.cause.kind) for culprit in report.culprits] == [("1", "weight-flipped")]
