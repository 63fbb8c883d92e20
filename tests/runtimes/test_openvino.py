"""OpenVINO as golden and as suspect, on models that its own converter and NNCF write."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import zoo
from click.testing import CliRunner
from torch import nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import layerglass
from layerglass.cli import main
from layerglass.runtimes import Placement, openvino
from layerglass.runtimes.conformance import RuntimeConformance
from layerglass.runtimes.registry import open_model

os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")
ov = pytest.importorskip("openvino", reason="OpenVINO is not installed")
nncf = pytest.importorskip("nncf", reason="NNCF is not installed")
ops = ov.opset13
pytestmark = pytest.mark.slow

FLOAT32 = {"suspect_dtype": "float32"}


def compressed(mode, **more):
    return lambda model, _: nncf.compress_weights(model, mode=nncf.CompressWeightsMode[mode], **more)


def quantized(overflow_fix="ENABLE", **more):
    """Weights of all 8 bits really saturate on a processor without VNNI."""
    more["advanced_parameters"] = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix[overflow_fix])
    return lambda model, inputs: nncf.quantize(model, nncf.Dataset([[x.numpy() for x in inputs.values()]]), **more)


FORMS = {
    "float32": lambda model, _: model,
    "float16": lambda model, _: model,
    "int8 weights": compressed("INT8_ASYM"),
    "int4": compressed("INT4_SYM", group_size=16),
    "int4 with zero points": compressed("INT4_ASYM", group_size=16),
    "nf4": compressed("NF4", group_size=16),
    "int8": quantized(),
    "int8 smoothed": quantized(model_type=nncf.ModelType.TRANSFORMER),
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A fresh copy of a model of the zoo, its IR in some form, and its inputs."""
    folder = tmp_path_factory.mktemp("openvino")

    @functools.cache
    def file(name, form):
        model, inputs = zoo.build(name)
        if form == "float32":
            made = ov.convert_model(model, example_input=tuple(inputs.values()))
        else:
            made = FORMS[form](ov.Core().read_model(file(name, "float32")), inputs)
        ov.save_model(made, path := folder / f"{name} {form}.xml", compress_to_fp16=form != "float32")
        return path

    return lambda name, form="float32": (zoo.build(name)[0], file(name, form), zoo.build(name)[1])


def saved(path, results, parameters):
    ov.save_model(ov.Model(results, parameters), path, compress_to_fp16=False)
    return path


class CachedLlama(nn.Module):
    """As Optimum exports a decoder. With `forgets`, the cache keeps keys that were not rotated."""

    def __init__(self, llama, forgets):
        super().__init__()
        self.model, self.lm_head, self.forgets = llama.model, llama.lm_head, forgets

    def forward(self, input_ids, position_ids, *past):
        x, presents = self.model.embed_tokens(input_ids), []
        tables = self.model.rotary_emb(x, position_ids)
        mask = torch.arange(past[0].shape[2] + x.shape[1]) <= position_ids[:, None, :, None]
        for layer, keys, values in zip(self.model.layers, past[::2], past[1::2], strict=True):
            own, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (f(normed).unflatten(-1, (2, 16)).transpose(1, 2) for f in (own.q_proj, own.k_proj, own.v_proj))
            q, rotated = apply_rotary_pos_emb(q, k, *tables)
            read = torch.cat([keys, rotated], 2), torch.cat([values, v], 2)
            presents += [torch.cat([keys, k], 2) if self.forgets else read[0], read[1]]
            x = x + own.o_proj(nn.functional.scaled_dot_product_attention(q, *read, mask).transpose(1, 2).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.lm_head(self.model.norm(x)), *presents


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """A Llama, a folder with its IR, and a prompt."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=60, initializer_range=0.15, **sizes))
    slots = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]

    @functools.cache
    def folder(stateful=True, forgets=False):
        example = torch.tensor([[1, 2, 3]]), torch.tensor([[2, 3, 4]]), *torch.randn(4, 1, 2, 2, 16)
        shapes = [[-1, -1], [-1, -1], *[[-1, 2, -1, 16]] * 4]
        made = ov.convert_model(CachedLlama(llama.eval(), forgets), example_input=example, input=shapes)
        pasts, presents = ([f"{word}.{slot}" for slot in slots] for word in ("past_key_values", "present"))
        for end, name in zip(
            made.inputs + made.outputs, ["input_ids", "position_ids", *pasts, "logits", *presents], strict=True
        ):
            end.get_tensor().set_names({name})
        if stateful:
            make_stateful(made, dict(zip(pasts, presents, strict=True)))
        ov.save_model(made, (home := tmp_path_factory.mktemp("llama")) / "openvino_model.xml", compress_to_fp16=False)
        return home

    return lambda **how: (llama, folder(**how), {"input_ids": torch.tensor([[5, 9, 2, 41, 17, 30]])})


def make_stateful(model, pairs):
    from openvino.passes import MakeStateful, Manager

    beams = ops.parameter([-1], np.int32, name="beam_idx")
    model.add_parameters([beams])
    for past in map(model.input, pairs):
        readers, reordered = past.get_target_inputs(), ops.gather(past, beams, 0)
        for reader in readers:
            reader.replace_source_output(reordered.output(0))
    (manager := Manager()).register_pass(MakeStateful(pairs))
    manager.run_passes(model)
    rows = ops.gather(ops.shape_of(model.input("input_ids")), [0], 0)
    for variable in (layer for layer in model.get_ops() if layer.get_type_name() == "ReadValue"):
        variable.set_arguments([ops.broadcast(np.float32(0), ops.concat([rows, np.array([2, 0, 16])], 0))])
    model.validate_nodes_and_infer_types()


class TestConformance(RuntimeConformance):
    runtime = openvino.RUNTIME

    @pytest.fixture(autouse=True, params=["vit", "encoder", "cnn", "lstm", "decoder"])
    def _file(self, request, built, decoder, monkeypatch):
        self.named = (decoder() if request.param == "decoder" else built(request.param))[1:]
        # The suite holds a run to float32, which is not every processor's default.
        exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
        deployment = self._opened[0].deployment
        self._opened[0].deployment = type(deployment)(deployment.path, "CPU", exact)

    def example(self):
        return self.named


@pytest.mark.parametrize("name", ["vit", "encoder", "cnn", "lstm"])
def test_a_float32_file_matches_as_suspect_and_as_golden(built, name):
    model, file, inputs = built(name)
    for report in (layerglass.diff(model, file, inputs, **FLOAT32), layerglass.diff(file, model, inputs)):
        # PyTorch's LSTM also stacks its last states, which this model does not use.
        assert report.verdict == "match" and report.coverage >= (0.9 if name == "lstm" else 1), str(report)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_passes_and_shows_a_small_fault(built, form):
    model, file, inputs = built("vit", form)
    report, golden = layerglass.diff(model, file, inputs), model(**inputs).detach().numpy()
    deployed = ov.Core().compile_model(file, "CPU")([x.numpy() for x in inputs.values()])[0]
    if form == "int8 smoothed" and np.linalg.norm(deployed - golden) > 0.1 * np.linalg.norm(golden):
        # Some releases really get this file wrong, when they move it to integer kernels.
        assert report.verdict == "inconclusive" and "Set LP_TRANSFORMS_MODE" in str(report), str(report)
    else:
        assert report.verdict in ("match", "noise"), str(report)
    model.blocks[1].norm2.eps = 1e-2
    report = layerglass.diff(model, file, inputs)
    assert [culprit["golden_module"] for culprit in report.to_dict()["culprits"]] == ["blocks.1.norm2"], str(report)
    assert "eps" in report.culprits[0].cause.text


def test_biases_that_nncf_corrected_pass_and_a_wrong_one_does_not(built):
    for name, bias, module in (("cnn", "2.1.bias", "2."), ("vit", "blocks.0.mlp.0.bias", "blocks.0.mlp.0")):
        model, file, inputs = built(name, "int8")
        assert layerglass.diff(model, file, inputs).verdict == "noise"
        zoo.change(model, bias, torch.zeros_like)
        (culprit,) = layerglass.diff(model, file, inputs).to_dict()["culprits"]
        assert culprit["golden_module"].startswith(module)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_integer_kernels_that_saturate_are_the_cause(built, tmp_path, name):
    model, file, inputs = built(name)
    ov.save_model(quantized("DISABLE")(ov.Core().read_model(file), inputs), file := tmp_path / "int8.xml")
    fast, written = (
        ov.Core().compile_model(file, "CPU", {"LP_TRANSFORMS_MODE": mode})(inputs["input"].numpy())[0]
        for mode in (True, False)
    )
    report = layerglass.diff(model, file, inputs)
    if np.linalg.norm(fast - written) < 0.05 * np.linalg.norm(written):  # This processor has VNNI.
        assert report.verdict in ("noise", "degraded"), str(report)
    else:
        assert {culprit.cause.kind for culprit in report.culprits} == {"saturation"}, str(report)
        assert "overflow_fix" in report.culprits[0].explanation and report.proof.complete


def test_a_range_that_cuts_smoothed_values_off_is_the_cause(built):
    model, file, inputs = built("mlp", "int8 smoothed")
    report = layerglass.diff(model, file, {"input": 5 * inputs["input"]})
    assert report.verdict == "diverged" and "Calibrate it again" in report.culprits[0].explanation


def test_the_default_precision_is_named_and_hides_no_fault(built):
    model, file, inputs = built("vit")
    if ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT") != ov.Type.bf16:
        pytest.skip("this processor has no bfloat16")
    report = layerglass.diff(model, file, inputs)
    assert report.verdict == "noise" and "bfloat16" in report.headline and "is f32" in report.notes[0]
    model.blocks[0].mlp[1].approximate = "tanh"
    assert zoo.modules(layerglass.diff(model, file, inputs)) == ["blocks.0.mlp.1"]


def test_outputs_that_bfloat16_ruins_get_the_setting_that_saves_them(tmp_path):
    if ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT") != ov.Type.bf16:
        pytest.skip("this processor has no bfloat16")
    x, weight = ops.parameter([16, 64], np.float32), zoo.normal(64, 64)
    file = saved(tmp_path / "m.xml", [ops.matmul(x, weight - weight.mean(0), False, False)], [x])
    report = layerglass.diff(file, file, zoo.normal(16, 64, seed=1) + 500)
    assert report.verdict not in ("match", "noise") and report.optimizer["error_after"] < 1e-3, str(report)
    assert "Set INFERENCE_PRECISION_HINT in OpenVINO" in str(report)


def test_a_layer_that_the_device_computes_wrongly_is_named(tmp_path):
    """The CPU computes int64 in 32 bits."""
    x = ops.parameter([4, 32], np.float32)
    large = ops.convert(ops.multiply(ops.tanh(x), np.float32(1e6)), np.int64)
    product = ops.multiply(large, np.int64(100_000), name="product")
    file = saved(tmp_path / "m.xml", [ops.multiply(ops.convert(product, np.float32), np.float32(1e-11))], [x])
    report = layerglass.diff(file, file, zoo.normal(4, 32), **FLOAT32)
    assert (zoo.nodes(report), report.culprits[0].stage) == (["product"], "optimized")


def test_onnx_runs_in_openvino_on_request(tmp_path):
    model, inputs = zoo.build("encoder")
    golden, arrays = zoo.export(model, inputs, tmp_path / "golden.onnx"), [x.numpy() for x in inputs.values()]
    assert layerglass.diff(golden, f"openvino:{golden}", arrays, **FLOAT32).verdict == "match"
    zoo.change(model, "blocks.1.attention.out.weight", torch.t)
    report = layerglass.diff(golden, f"openvino:{zoo.export(model, inputs, tmp_path / 'bad.onnx')}", arrays)
    assert "blocks.1/attention/out" in zoo.nodes(report)[0] and "transposed" in report.culprits[0].cause.text


def test_a_model_in_memory_can_be_compared(built):
    model, file, inputs = built("cnn")
    assert layerglass.diff(model, ov.Core().read_model(file), inputs, **FLOAT32).verdict == "match"


def test_a_branch_is_one_step_with_its_own_weights(tmp_path):
    text = """g (float[4, 8] x) => (float[4, 8] y) {
        h = MatMul(x, first)  total = ReduceSum <keepdims = 0> (h)  zero = Constant <value = float {0}> ()
        positive = Greater(total, zero)
        y = If(positive) <then_branch = a () => (float[4, 8] p) { p = MatMul(h, second) },
                          else_branch = b () => (float[4, 8] q) { q = MatMul(h, third) }> }"""
    first, second, third = zoo.normal(3, 8, 8)
    golden = zoo.write_onnx(tmp_path / "m.onnx", text, first=first, second=second, third=third)
    for sign in (1, -1):
        assert layerglass.diff(golden, f"openvino:{golden}", sign * zoo.normal(4, 8), **FLOAT32).verdict == "match"


@pytest.mark.parametrize("stateful", [True, False])
def test_a_decoder_generates_with_its_cache(decoder, stateful):
    report = layerglass.diff(*decoder(stateful=stateful), generate=6, **FLOAT32)
    assert report.verdict in ("match", "noise") and not any("cache" in note for note in report.notes), str(report)
    assert report.to_dict()["generation"]["first_different_token"] is None


@pytest.mark.parametrize("how", [{"generate": 4}, {}])
def test_a_fault_that_only_the_cache_shows_is_found(decoder, how):
    report = layerglass.diff(*decoder(forgets=True), **how)
    assert report.verdict == "diverged" and "layers.0.self_attn" in report.to_dict()["culprits"][0]["golden_module"]


def test_a_capture_holds_the_fault(built, tmp_path):
    model, file, inputs = built("vit", "int4")
    captured(file, inputs, tmp_path / "run")
    assert layerglass.diff(model, tmp_path / "run").verdict == "noise"
    zoo.change(model, "blocks.1.attention.out.weight", torch.t)
    assert zoo.modules(layerglass.diff(model, tmp_path / "run")) == ["blocks.1.attention.out"]


def captured(file, inputs, folder):
    from layerglass.capturing.one_run import capture_run

    capture_run(open_model(file, Placement(), "model"), inputs, folder)
    return folder


@pytest.mark.parametrize(("name", "form"), [("cnn", "int8"), ("vit", "int8"), ("vit", "int8 smoothed")])
def test_a_capture_of_a_static_int8_model_passes_with_a_few_values_cut_off(built, tmp_path, name, form):
    model, file, inputs = built(name, form)
    run = captured(file, {key: 1.15 * x for key, x in inputs.items()}, tmp_path / "run")
    assert layerglass.diff(model, run).culprits == []


@pytest.mark.parametrize("form", ["int8", "int8 smoothed"])
def test_a_bias_that_only_the_suspect_has_is_found_before_a_residual_sum(built, form):
    model, file, inputs = built("vit", form)
    zoo.change(model, "blocks.1.mlp.2.bias", torch.zeros_like)
    found = [one.node for one in layerglass.diff(model, file, inputs).culprits if one.stage == "forward"]
    assert len(found) == 1 and "blocks.1" in found[0], found


def test_a_corrected_bias_hides_no_wrong_gain_of_a_folded_norm(built, tmp_path):
    model, file, inputs = built("cnn", "int8")
    run = captured(file, inputs, tmp_path / "run")
    zoo.change(model, "2.1.weight", lambda gain: 1.06 * gain)
    for report in (layerglass.diff(model, file, inputs), layerglass.diff(model, run)):
        assert [culprit.golden_module[:2] for culprit in report.culprits] == ["2."], str(report)


@pytest.mark.parametrize("change", [lambda weight: 1.1 * weight, lambda weight: weight.flip(0)])
def test_a_wrong_weight_of_a_smoothed_layer_is_one_fault_of_that_layer(built, change):
    model, file, inputs = built("vit", "int8 smoothed")
    zoo.change(model, "blocks.1.mlp.2.weight", change)
    report = layerglass.diff(model, file, inputs)
    found = [(one.operator, one.golden_module) for one in report.culprits if one.stage == "forward"]
    assert found == [("MatMul", "blocks.1.mlp.2")], str(report)


def test_what_cannot_run_gets_one_line_with_the_reason(built, tmp_path, monkeypatch):
    model, file, inputs = built("vit")

    def refused(suspect, reason, **options):
        with pytest.raises(layerglass.LayerglassError, match=reason) as caught:
            layerglass.diff(model, suspect, inputs, **options)
        assert "\n" not in str(caught.value) and ".cpp" not in str(caught.value)

    (copy := tmp_path / "m.xml").write_text(file.read_text().replace('type="Gelu"', 'type="Unheard"'))
    refused(copy, "its weights are missing; put m.bin beside it")
    shutil.copy(file.with_suffix(".bin"), tmp_path / "m.bin")
    refused(copy, "OpenVINO cannot load it: .*Unheard")
    refused(file, "OpenVINO cannot load it: .*ABACUS", suspect_device="abacus")
    refused(file, "cannot compute in float64", suspect_dtype="float64")
    refused(f"openvino:{tmp_path / 'm.bin'}", "m.bin: OpenVINO cannot load it")
    refused(f"openvino:{tmp_path / 'gone.onnx'}", "gone.onnx: No such file")
    monkeypatch.setitem(sys.modules, "openvino", None)
    refused(file, r"running it needs openvino.* 'layerglass\[openvino\]'$")


def test_telemetry_is_never_imported(built, tmp_path):
    """A stand-in takes the place of the package that sends it, so that nothing is sent if this test fails."""
    mark = tmp_path / "imported"
    (tmp_path / "openvino_telemetry.py").write_text(f"open({str(mark)!r}, 'w').close()\nraise ImportError")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    del environment["OPENVINO_TELEMETRY_OPTOUT"]
    file = built("mlp")[1]
    np.save(tmp_path / "x.npy", zoo.normal(12, 64))
    command = [sys.executable, "-m", "layerglass", "diff", file, file, "--input", tmp_path / "x.npy"]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    assert not mark.exists()
    subprocess.run([sys.executable, "-c", "import openvino"], env=environment, check=True)
    assert mark.exists()


def test_the_commands_of_the_manual(built, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, file, inputs = built("cnn")
    ov.save_model(ov.Core().read_model(file), "model.xml")
    zoo.export(model, inputs, "model.onnx")
    Path("model.py").write_text("import zoo\n\ndef build():\n    return zoo.build('cnn')")
    page = (Path(__file__).parents[2] / "docs/reference/runtimes.md").read_text(encoding="utf-8")
    commands = re.findall(r"^layerglass (.*(?:\.xml|openvino:).*)$", page, re.M)
    assert len(commands) == 2
    for command in (*commands, "summary model.xml", "render model.xml"):
        assert (done := CliRunner().invoke(main, command.split())).exit_code == 0, done.output
