"""A capture in low precision passes if it is healthy, and a fault does not hide in its rounding."""

import copy
import json

import numpy as np
import onnx
import pytest
import torch
import zoo
from low_precision_captures import by_hand, hooked, lowered, on_grid, spoiled
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from recorded import captured, dumped, tree_of
from torch import nn

import layerglass
from layerglass import LayerglassError
from layerglass.formats.precisions import infer_precisions
from layerglass.graph.operators import Op


def recorded(form, model, inputs, folder):
    return by_hand(model, inputs, folder) if form == "by hand" else hooked(model, inputs, folder, form)


def rounding_results(model, change, layers=None):
    model = copy.deepcopy(model)
    for layer in model if layers is None else (model[index] for index in layers):
        layer.register_forward_hook(lambda module, args, result: change(result))
    return model


def to_float16(x):
    return x.half().float()


def to_int8(x):
    levels, scale, zero_point = on_grid(x.detach().numpy())
    return torch.from_numpy((levels.astype(np.float32) - zero_point) * scale)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "encoder"])
def test_16_bit_arithmetic_dumped_as_float32_is_noise(tmp_path, name, precision):
    golden, inputs = zoo.build(name)
    suspect = by_hand(*lowered(golden, inputs, precision), tmp_path / "suspect")
    for side in (golden, by_hand(golden, inputs, tmp_path / "golden")):
        report = layerglass.diff(side, suspect)
        assert report.verdict == "noise", str(report)
        assert f"The suspect's float32 tensors hold {precision} values, so it is judged as {precision}." in report.notes


@pytest.mark.parametrize("change", [to_float16, to_int8])
def test_a_hooked_model_that_rounds_every_result_is_noise(tmp_path, change):
    golden, inputs = zoo.build("mlp")
    report = layerglass.diff(golden, hooked(rounding_results(golden, change), inputs, tmp_path, "module"))
    assert not report.culprits, str(report)
    assert report.verdict in ("noise", "degraded")


def test_a_dump_of_widened_tensors_is_noise(tmp_path):
    golden, inputs = zoo.build("mlp")
    models = {"golden": golden, "suspect": rounding_results(golden, lambda x: x + (to_float16(x) - x).detach())}
    dumps = [dumped(model, inputs, tmp_path / name, "tensor") for name, model in models.items()]
    assert not layerglass.diff(*dumps).culprits


@pytest.mark.parametrize("change", [to_float16, to_int8])
@pytest.mark.parametrize("layers", [[3], [3, 4, 5]])
def test_a_part_that_rounds_in_a_float32_model_is_a_fault(tmp_path, change, layers):
    golden, inputs = zoo.build("mlp")
    suspect = by_hand(rounding_results(golden, change, layers), inputs, tmp_path / "suspect")
    for side in (golden, by_hand(golden, inputs, tmp_path / "golden")):
        assert zoo.nodes(layerglass.diff(side, suspect))[0] == "3"


def test_a_layer_that_rounds_to_integers_is_a_fault_in_a_float16_model(tmp_path):
    golden, inputs = zoo.build("mlp")
    suspect = rounding_results(rounding_results(golden, to_int8, [4]), to_float16)
    assert zoo.nodes(layerglass.diff(golden, by_hand(suspect, inputs, tmp_path))) == ["4"]


@pytest.mark.parametrize("unit", [1, 0.5, 2**-6, 0])
def test_round_numbers_show_no_precision(tmp_path, unit):
    chance = np.random.default_rng(0)
    with layerglass.capture(None, tmp_path) as recording:
        recording.add("x", zoo.normal(4, 64), "input")
        recording.add("one-hot", np.eye(64, dtype=np.float32))
        recording.add("mask", np.triu(np.full((8, 8), -1e4, np.float32), 1))
        for largest in (3, 100, 250, 2000):
            recording.add(f"up to {largest}", chance.integers(largest, size=(4, 64)).astype(np.float32) * unit)
    assert infer_precisions(tree_of(tmp_path)) == []


def test_a_model_of_small_integers_stays_as_strict_as_float32(tmp_path):
    torch.manual_seed(0)
    golden = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(3))).requires_grad_(False)
    for layer in golden:
        layer.weight.copy_(torch.randint(-1, 2, (32, 32)))
    suspect = spoiled(copy.deepcopy(golden), "2", lambda y: y[0, :1].add_(1))
    capture = by_hand(suspect, {"input": torch.randint(-9, 9, (64, 32)).float()}, tmp_path)
    assert zoo.nodes(layerglass.diff(golden, capture)) == ["2"]


@pytest.mark.parametrize(("declared", "verdict"), [(None, "diverged"), ("float16", "noise"), (torch.half, "noise")])
def test_a_precision_that_the_values_do_not_show_can_be_declared(tmp_path, declared, verdict):
    golden, inputs = zoo.build("mlp")
    suspect = copy.deepcopy(golden)
    for layer in suspect:
        layer.register_forward_pre_hook(lambda module, args: to_float16(args[0]))
    capture = by_hand(suspect, inputs, tmp_path / "suspect", precision=declared)
    for side in (golden, by_hand(golden, inputs, tmp_path / "golden")):
        assert layerglass.diff(side, capture).verdict == verdict


def test_a_declared_float32_is_not_overruled(tmp_path):
    golden, inputs = zoo.build("mlp")
    capture = by_hand(rounding_results(golden, to_float16), inputs, tmp_path, precision="float32")
    assert layerglass.diff(golden, capture).verdict == "diverged"


@pytest.mark.parametrize(("accumulator", "verdict"), [(None, "diverged"), ("float16", "noise")])
def test_a_narrow_accumulator_is_noise_once_it_is_declared(tmp_path, accumulator, verdict):
    torch.manual_seed(0)
    golden, x = nn.Linear(4096, 48, bias=False), zoo.normal(16, 4096).astype(np.float16)
    total = np.zeros((16, 48), np.float16)
    for column, row in zip(x.T, golden.weight.detach().numpy().astype(np.float16).T, strict=True):
        total += column[:, None] * row
    for name, result in (("golden", golden(torch.from_numpy(x).float()).detach()), ("suspect", total)):
        with layerglass.capture(None, tmp_path / name) as recording:
            recording.add("input", x, "input")
            recording.add("y", result, accumulator=accumulator if name == "suspect" else None)
    for side in (golden, tmp_path / "golden"):
        assert layerglass.diff(side, tmp_path / "suspect").verdict == verdict


def quantized_by_hand(golden, x, folder, bits, fault=None):
    """Weights in groups of 16, each added with its scales. With 8 bits the results are integers too."""
    with layerglass.capture(None, folder) as recording, torch.no_grad():
        recording.add("input", x.numpy(), "input")
        for name, layer in golden.named_children():
            if isinstance(layer, nn.Linear):
                groups = layer.weight.numpy().reshape(64, 4, 16)
                scales = np.abs(groups).max(-1, keepdims=True) / (2 ** (bits - 1) - 1)
                levels = np.rint(groups / scales).astype(np.int8)
                scales = scales * (1.05 if (fault, name) == ("scale", "3") else 1)
                recording.add(f"{name}.weight", levels.reshape(64, 64), "weight", scale=scales[..., 0])
                bias = layer.bias * ((fault, name) != ("bias", "3"))
                x = nn.functional.linear(x, torch.from_numpy(levels * scales).reshape(64, 64), bias)
            else:
                x = layer(x)
            if bits == 8:
                levels, scale, zero_point = on_grid(x.numpy())
                recording.add(name, levels, scale=scale, zero_point=zero_point)
                x = to_int8(x)
            else:
                recording.add(name, x.numpy())
    return folder


@pytest.mark.parametrize("fault", [None, "bias", "scale"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_fault_under_declared_integer_weights_is_found(tmp_path, bits, fault):
    golden, inputs = zoo.build("mlp")
    report = layerglass.diff(golden, quantized_by_hand(golden, inputs["input"], tmp_path, bits, fault))
    assert [culprit.node for culprit in report.culprits] == ["3"] * bool(fault), str(report)
    assert report.verdict in (("diverged",) if fault else ("noise", "degraded"))


@pytest.mark.parametrize("fault", [None, "bias", "scale"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_fault_under_the_integer_weights_of_an_onnx_capture_is_found(tmp_path, cli, bits, fault):
    text = "m (float[24, 64] x) => (float[24, 64] y) { p = MatMul(x, w) q = Add(p, b) r = Tanh(q) y = MatMul(r, v) }"
    weights = {"w": zoo.normal(64, 64) / 8, "b": zoo.normal(64, seed=1) / 20, "v": zoo.normal(64, 64, seed=2)}
    golden = zoo.write_onnx(tmp_path / "golden.onnx", text, **weights)
    weights |= {"bias": {"b": 0 * weights["b"]}, "scale": {"w": 1.04 * weights["w"]}, None: {}}[fault]
    suspect = zoo.write_onnx(tmp_path / "suspect.onnx", text, **weights)
    if bits == 8:
        quantization.quantize_dynamic(suspect, suspect, weight_type=quantization.QuantType.QUInt8)
    else:
        (quantizer := MatMulNBitsQuantizer(onnx.load(suspect), block_size=32)).process()
        onnx.save(quantizer.model.model, suspect)
    assert cli("capture", suspect, "-o", tmp_path / "run").exit_code == 0
    report = layerglass.diff(golden, tmp_path / "run")
    assert [culprit.node[0] for culprit in report.culprits] == {None: [], "bias": ["q"], "scale": ["p"]}[fault]
    assert report.verdict in (("diverged",) if fault else ("noise", "degraded"))


@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.parametrize("level", ["module", "op"])
def test_a_hooked_int8_model_is_judged_on_its_own_weights(tmp_path, level, lost):
    (golden, inputs), (suspect, _) = zoo.build("mlp"), zoo.build("mlp")
    zoo.change(suspect, "3.bias", lambda bias: bias * (not lost))
    report = layerglass.diff(golden, hooked(*lowered(suspect, inputs, "int8"), tmp_path, level))
    assert [culprit.module for culprit in report.culprits] == ["3"] * lost
    assert report.verdict in (("diverged",) if lost else ("noise", "degraded"))


class Packed(nn.Module):
    def __init__(self, linear, factor):
        super().__init__()
        groups = linear.weight.detach().reshape(64, -1, 16)
        scales = groups.abs().amax(-1, keepdim=True) / 7
        levels = (groups / scales + 8).round().byte()
        self.register_buffer("words", levels[..., ::2] | levels[..., 1::2] << 4)
        self.register_buffer("scales", scales * factor)
        self.bias = linear.bias

    def forward(self, x):
        levels = torch.stack((self.words & 15, self.words >> 4), -1).flatten(-2)
        return nn.functional.linear(x, ((levels.float() - 8) * self.scales).flatten(1), self.bias)


@pytest.mark.parametrize(("level", "factor"), [("op", 1), ("op", 1.04), ("module", 1), ("module", 1.5)])
def test_a_capture_of_layers_that_unpack_their_own_weights_is_judged(tmp_path, level, factor):
    (golden, inputs), (suspect, _) = zoo.build("mlp"), zoo.build("mlp")
    for index in range(0, 12, 3):
        suspect[index] = Packed(suspect[index], factor if index == 3 else 1)
    report = layerglass.diff(golden, hooked(suspect, inputs, tmp_path, level))
    assert [culprit.module for culprit in report.culprits] == ["3"] * (factor != 1), str(report)
    assert report.verdict in (("noise", "degraded") if factor == 1 else ("diverged",))


@pytest.mark.parametrize("name", ["encoder", "moe", "cnn"])
def test_a_bfloat16_capture_passes_with_its_backward_pass(tmp_path, name):
    golden, inputs = zoo.build(name)
    capture = captured(*lowered(golden, inputs, "bfloat16"), tmp_path, tensors=True)
    assert not layerglass.diff(golden, capture, backward=True).culprits


def test_a_golden_runs_on_the_capture_of_a_graph_with_a_dot_in_an_input_name(tmp_path, cli):
    golden, inputs = zoo.build("cnn")
    path = zoo.export(golden, inputs, tmp_path / "model.onnx")
    assert "." in onnx.load(path).graph.input[0].name
    assert cli("capture", path, "-o", tmp_path / "run").exit_code == 0
    assert layerglass.diff(golden, tmp_path / "run").verdict == "match"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.parametrize("level", ["module", "op"])
def test_a_hooked_model_with_calibrated_int8_activations_is_judged(tmp_path, level, lost):
    torch.manual_seed(0)
    golden = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16)).eval()
    inputs, tools = {"input": torch.randn(32, 64)}, torch.ao.quantization
    suspect = nn.Sequential(tools.QuantStub(), *copy.deepcopy(golden), tools.DeQuantStub()).eval()
    zoo.change(suspect, "3.bias", lambda bias: bias * (not lost))
    suspect.qconfig = tools.get_default_qconfig()
    (suspect := tools.prepare(suspect))(**inputs)
    report = layerglass.diff(golden, hooked(tools.convert(suspect), inputs, tmp_path, level))
    assert [culprit.module for culprit in report.culprits] == ["3"] * lost, str(report)


def test_mixed_precision_dumped_as_float32_is_noise(tmp_path):
    golden, inputs = zoo.build("encoder")
    with torch.autocast("cpu", torch.bfloat16):
        capture = by_hand(golden, inputs, tmp_path)
    assert layerglass.diff(golden, capture).verdict == "noise"


def test_a_table_that_is_rounded_only_as_the_head_stays_exact_for_the_lookup(tmp_path):
    torch.manual_seed(0)
    golden = nn.Sequential(nn.Embedding(50, 32), nn.LayerNorm(32), nn.Linear(32, 50, bias=False))
    golden[2].weight = golden[0].weight
    capture = hooked(*lowered(golden, {"input": torch.randint(50, (20,))}, "int8"), tmp_path, "op")
    assert not layerglass.diff(golden, capture).culprits


_LOCAL = {
    "token": ("vit", "blocks.1.mlp.0", lambda y: y[0, 3].mul_(1.08)),
    "channel": ("vit", "blocks.1.mlp.0", lambda y: y[..., 5].mul_(1.08)),
    "head": ("vit", "blocks.1.attention.value", lambda y: y[..., 8:16].mul_(1.05)),
    "border": ("cnn", "2.0", lambda y: y[..., 0, :].mul_(1.06)),
}


@pytest.mark.parametrize("form", ["op", "module", "by hand"])
@pytest.mark.parametrize("fault", _LOCAL)
def test_a_local_fault_in_a_bfloat16_capture_is_found(tmp_path, fault, form):
    name, path, change = _LOCAL[fault]
    golden, inputs = zoo.build(name)
    suspect, inputs = lowered(golden, inputs, "bfloat16")
    [module] = zoo.modules(layerglass.diff(golden, recorded(form, spoiled(suspect, path, change), inputs, tmp_path)))
    assert path.startswith(module)


@pytest.mark.parametrize("form", ["op", "module", "by hand"])
@pytest.mark.parametrize(("precision", "factor"), [("float16", 1.05), ("bfloat16", 1.25)])
def test_two_recordings_show_one_wrong_token_among_a_thousand(tmp_path, form, precision, factor):
    golden, inputs = zoo.build("mlp")[0], {"input": torch.from_numpy(zoo.normal(1000, 64))}
    suspect, narrow = lowered(golden, inputs, precision)
    own = recorded(form, golden, inputs, tmp_path / "golden")
    assert layerglass.diff(own, recorded(form, suspect, narrow, tmp_path / "healthy")).verdict == "noise"
    spoiled(suspect, "5", lambda y: y[700].mul_(factor))
    report = layerglass.diff(own, recorded(form, suspect, narrow, tmp_path / "wrong"))
    assert zoo.modules(report) == ["5"]
    assert "at index 700 of axis 0" in report.culprits[0].explanation


def test_declared_inputs_keep_a_branch_from_inheriting_the_error_of_its_neighbour(tmp_path):
    x = zoo.normal(8, 16)
    for name, factor in (("golden", 1), ("suspect", 1.1)):
        with layerglass.capture(None, tmp_path / name) as recording:
            recording.add("x", x, "input")
            recording.add("left", left := np.sin(x) * factor)
            recording.add("right", right := np.cos(x) * factor, inputs="x")
            recording.add("sum", left + right, inputs=["left", "right"])
    assert zoo.nodes(layerglass.diff(tmp_path / "golden", tmp_path / "suspect")) == ["left", "right"]


@pytest.mark.parametrize(
    ("array", "declared", "message"),
    [
        (np.ones(4), {"precision": "fp16"}, "the precision is 'fp16'"),
        (np.ones(4), {"accumulator": "int32"}, "the accumulator is 'int32'"),
        (np.ones(4), {"inputs": ["later"]}, "'later' was not added"),
        (np.ones(4), {"role": "input", "inputs": ["x"]}, "only a result"),
        (np.ones(4, np.int8), {"precision": "int8"}, "no scale"),
        (np.ones(4, np.int8), {"precision": "float16", "scale": 1}, "a scale goes with integers"),
        (np.ones((4, 6), np.int8), {"scale": np.ones(4)}, "does not fit its shape"),
        (np.ones(4, np.int8), {"scale": 0}, "a scale is 0"),
        (np.arange(4.0) / 3, {"scale": 1}, "do not lie on a grid"),
        (np.arange(40), {"scale": 1, "precision": "int4"}, "do not lie on a grid of int4"),
        (np.arange(4.0) / 3, {"role": "weight", "precision": "float16"}, "do not fit float16"),
    ],
)
def test_a_declaration_that_cannot_be_true_is_refused(tmp_path, array, declared, message):
    with layerglass.capture(None, tmp_path) as recording:
        recording.add("x", np.ones(4), "input")
        with pytest.raises(LayerglassError, match=message):
            recording.add("y", array, **declared)
        recording.add("y", np.ones(4))
    assert layerglass.diff(tmp_path, tmp_path).verdict == "match"


@pytest.mark.parametrize(("stored", "canonical"), [("gelu", Op.GELU), ("of a later release", Op.OTHER)])
def test_a_stored_canonical_operator_overrules_the_name(tmp_path, stored, canonical):
    file = hooked(nn.ReLU(), {"input": torch.ones(2)}, tmp_path, "op") / "rank0" / "step0.jsonl"
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    file.write_text("\n".join(json.dumps(line | {"canonical": stored}) for line in lines))
    assert next(tree_of(tmp_path).root.walk()).canonical is canonical
