"""LiteRT as golden and as suspect. litert_files/make.py wrote the files."""

import re
import shutil
import signal
import sys
import threading
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
import torch
import zoo
from click.testing import CliRunner
from torch import nn

import layerglass
from layerglass.cli import main
from layerglass.runtimes import Placement, litert
from layerglass.runtimes.conformance import RuntimeConformance
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.registry import open_model

schema = pytest.importorskip("ai_edge_litert.schema_py_generated", reason="LiteRT is not installed")
pytestmark = pytest.mark.slow

FILES = Path(__file__).with_name("litert_files")
OPS, TYPES = schema.BuiltinOperator, schema.TensorType
LOW = ["cnn-float16", "cnn-weights", "cnn-dynamic", "cnn-static", "cnn-int16", "encoder-dynamic", "encoder-blocks"]


def pair(name):
    model, inputs = zoo.build(name.partition("-")[0])
    return model, FILES / f"{name}.tflite", inputs


def saved(model, path):
    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def edited(name, path, edit):
    """`edit` gets the model, its main graph, and its second convolution."""
    data = (FILES / f"{name}.tflite").read_bytes()
    model = schema.ModelT.InitFromPackedBuf(data)
    for buffer in model.buffers:
        if buffer.offset > 1:
            buffer.data, buffer.offset, buffer.size = np.frombuffer(data, np.uint8, buffer.size, buffer.offset), 0, 0
    graph = model.subgraphs[0]
    edit(model, graph, [x for x in graph.operators if model.operatorCodes[x.opcodeIndex].builtinCode == OPS.CONV_2D][1])
    return saved(model, path)


class Builder:
    """A model with operators that litert-torch does not write."""

    def __init__(self):
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()])
        self.begin()

    def begin(self):
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)

    def tensor(self, shape, kind=TYPES.FLOAT32, **fields):
        name = f"t{len(self.graph.tensors)}"
        self.graph.tensors.append(schema.TensorT(shape=list(shape), type=kind, name=name, **fields))
        return len(self.graph.tensors) - 1

    def input(self, *facts, **fields):
        self.graph.inputs.append(self.tensor(*facts, **fields))
        return self.graph.inputs[-1]

    def constant(self, array):
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
        return self.tensor(array.shape, getattr(TYPES, array.dtype.name.upper()), buffer=len(self.model.buffers) - 1)

    def add(self, code, inputs, outputs, options=None):
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), builtinCode=code))
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, outputs, builtinOptions=options)
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1], 0)
        self.graph.operators.append(operator)
        self.graph.outputs = outputs or self.graph.outputs
        return outputs[0] if outputs else None

    def dense(self, x, weight):
        shape = [self.graph.tensors[x].shape[0], len(weight)]
        options = schema.FullyConnectedOptionsT()
        return self.add(OPS.FULLY_CONNECTED, [x, self.constant(weight), -1], [self.tensor(shape)], options)


def linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = torch.tensor(weight)
    return layer


class TestConformance(RuntimeConformance):
    runtime = litert.RUNTIME

    @pytest.fixture(autouse=True, params=["cnn", "cnn-float16", "cnn-static", "encoder", "encoder-blocks"])
    def _file(self, request):
        self.name = request.param

    def example(self):
        return pair(self.name)[1:]


@pytest.mark.parametrize("name", ["cnn", "encoder", *LOW])
def test_a_healthy_file_passes_as_suspect_and_as_golden(name):
    model, file, inputs = pair(name)
    for report in (layerglass.diff(model, file, inputs), layerglass.diff(file, model, inputs)):
        assert (report.verdict, report.coverage) == ("noise" if name in LOW else "match", 1), str(report)


@pytest.mark.parametrize("name", ["cnn", *LOW[:5]])
def test_a_wrong_activation_is_found_inside_the_convolution_that_it_is_fused_into(name):
    model, file, inputs = pair(name)
    model[2][2] = nn.LeakyReLU(0.1)
    report = layerglass.diff(model, file, inputs)
    assert (zoo.modules(report), report.proof.complete) == (["2.0"], True)
    assert "ReLU where the golden uses" in report.culprits[0].cause.text


@pytest.mark.parametrize("name", ["encoder", *LOW[5:]])
def test_a_transposed_weight_is_found_in_each_precision(name):
    model, file, inputs = pair(name)
    zoo.change(model, "blocks.1.attention.value.weight", torch.t)
    (culprit,) = layerglass.diff(model, file, inputs).to_dict()["culprits"]
    assert (culprit["golden_module"], "transposed" in culprit["explanation"]) == ("blocks.1.attention.value", True)


def test_a_wrong_scale_is_found_with_no_pytorch_on_either_side(tmp_path):
    def edit(model, graph, conv):
        for index in conv.inputs[1:]:
            graph.tensors[index].quantization.scale = graph.tensors[index].quantization.scale * 1.1

    model, file, inputs = pair("cnn")
    suspect, arrays = edited("cnn-static", tmp_path / "m.tflite", edit), [x.numpy() for x in inputs.values()]
    for golden in (file, zoo.export(model, inputs, tmp_path / "m.onnx")):
        assert layerglass.diff(golden, FILES / "cnn-static.tflite", arrays).verdict == "noise"
        assert zoo.modules(layerglass.diff(golden, suspect, arrays)) == ["2.0"]


def test_as_a_golden_it_explains_another_padding():
    model, file, inputs = pair("cnn")
    model[2][0].padding_mode = "reflect"
    report = layerglass.diff(file, model, inputs)
    assert "pads with a reflection where the golden pads with zeros" in report.culprits[0].cause.text


def test_an_option_that_two_files_differ_in_is_named(tmp_path):
    def edit(model, graph, conv):
        conv.builtinOptions.fusedActivationFunction = schema.ActivationFunctionType.NONE

    _, file, inputs = pair("cnn")
    report = layerglass.diff(file, edited("cnn-dynamic", tmp_path / "m.tflite", edit), inputs)
    assert zoo.modules(report) == ["2.0"] and "relu" in report.culprits[0].cause.text.lower()


def test_an_input_beyond_its_range_is_blamed_on_the_range():
    model, file, inputs = pair("cnn-static")
    report = layerglass.diff(model, file, {"input": 5 * inputs["input"]})
    assert report.verdict == "diverged" and "Calibrate it again" in report.culprits[0].explanation


def test_a_result_that_its_range_cuts_off_is_the_cause(tmp_path):
    def edit(model, graph, conv):
        steps = graph.tensors[conv.outputs[0]].quantization
        reader = next(other for other in graph.operators if other.inputs[0] == conv.outputs[0])
        for narrowed in (steps, graph.tensors[reader.inputs[2]].quantization):
            narrowed.scale = narrowed.scale / 4
        bias = model.buffers[graph.tensors[reader.inputs[2]].buffer]
        bias.data = (bias.data.view(np.int32) * 4).view(np.uint8)

    model, _, inputs = pair("cnn")
    report = layerglass.diff(model, edited("cnn-static", tmp_path / "m.tflite", edit), inputs)
    assert zoo.modules(report) == ["2.0"] and "CONV_2D saturates" in report.culprits[0].cause.text


def test_a_bias_that_does_not_fit_int32_is_the_cause(tmp_path):
    """ai-edge-quantizer does this to the channels that a batch norm has all but switched off."""
    model, _, inputs = pair("cnn")
    model[2][1].weight.data[3], model[2][1].bias.data[3] = 1e-9, 0.5

    def edit(file, graph, conv):
        for index in conv.inputs[1:]:
            steps = graph.tensors[index].quantization
            steps.scale = steps.scale * np.where(np.arange(16) == 3, 1e-9, 1).astype(np.float32)
        bias = file.buffers[graph.tensors[conv.inputs[2]].buffer]
        bias.data = np.where(np.arange(16) == 3, 2**31 - 1, bias.data.view(np.int32)).astype(np.int32).view(np.uint8)

    report = layerglass.diff(model, edited("cnn-static", tmp_path / "m.tflite", edit), inputs)
    assert zoo.modules(report) == ["2.0"] and "overflows int32 in 1 of 16" in report.culprits[0].cause.text


def test_a_folded_norm_with_gains_of_both_signs_hides_no_small_fault(tmp_path):
    model, _, inputs = pair("cnn")
    signs = np.resize(np.array([1, -1], np.int8), 16)
    for part in (model[2][1].weight, model[2][1].bias):
        part.data *= torch.tensor(signs)

    def edit(file, graph, conv):
        for index, dtype in zip(conv.inputs[1:], (np.int8, np.float32), strict=True):
            stored = file.buffers[graph.tensors[index].buffer]
            stored.data = (stored.data.view(dtype).reshape(16, -1) * signs[:, None]).reshape(-1).view(np.uint8)

    suspect = edited("cnn-dynamic", tmp_path / "m.tflite", edit)
    assert layerglass.diff(model, suspect, inputs).verdict == "noise"
    model[2][2] = nn.LeakyReLU(0.005)
    assert zoo.modules(layerglass.diff(model, suspect, inputs)) == ["2.0"]


def test_real_inputs_are_quantized_and_levels_are_left_alone():
    _, file, inputs = pair("cnn-static")
    graph = layerglass.open_graph(file)
    grid = graph.values[next(iter(graph.inputs.values()))].quantization
    levels = np.rint(inputs["input"].numpy() / grid["scale"] + grid["zero_point"]).clip(-128, 127).astype(np.int8)
    opened = open_model(file, Placement(), "model")
    outputs = [opened.run(fit_inputs([opened], x)[0][0].arguments) for x in (inputs, levels)]
    np.testing.assert_equal(*outputs)
    assert outputs[0]["output_0"].dtype == np.float32


def test_other_kernels_can_be_chosen():
    model, file, inputs = pair("encoder-dynamic")
    reports = [layerglass.diff(model, file, inputs, suspect_provider=name) for name in ("XNNPACK", "reference")]
    assert [report.verdict for report in reports] == ["noise"] * 2
    assert reports[0].output_error != reports[1].output_error
    with pytest.raises(layerglass.LayerglassError, match="no provider 'gpu'; choose one of xnnpack, builtin"):
        layerglass.diff(model, file, inputs, suspect_provider="gpu")


def test_a_dynamic_batch_takes_the_size_of_the_input(tmp_path):
    built, weight = Builder(), zoo.normal(6, 8)
    built.dense(built.input([1, 8], shapeSignature=[-1, 8]), weight)
    file = saved(built.model, tmp_path / "m.tflite")
    assert layerglass.diff(linear(weight), file, zoo.normal(5, 8)).verdict == "match"
    assert zoo.nodes(layerglass.diff(linear(1.5 * weight), file, zoo.normal(5, 8))) == ["t2"]


def loop(path, first, turn, turns):
    built = Builder()
    x, count = built.dense(built.input([4, 8]), first), lambda n: built.constant(np.array(n, np.int32))
    made = [built.tensor([4, 8]), built.tensor([], TYPES.INT32)]
    built.add(OPS.WHILE, [x, count(0)], made, schema.WhileOptionsT(1, 2))
    built.graph.outputs = made[:1]
    built.begin()
    _, index = built.input([4, 8]), built.input([], TYPES.INT32)
    built.add(OPS.LESS, [index, count(turns)], [built.tensor([], TYPES.BOOL)])
    built.begin()
    x, index = built.dense(built.input([4, 8]), turn), built.input([], TYPES.INT32)
    built.graph.outputs = [x, built.add(OPS.ADD, [index, count(1)], [built.tensor([], TYPES.INT32)])]
    return saved(built.model, path)


def test_a_loop_is_one_step_that_can_run_again(tmp_path):
    first, turn = zoo.normal(2, 8, 8) / 3
    file, x = loop(tmp_path / "m.tflite", first, turn, 3), zoo.normal(4, 8)
    assert layerglass.diff(nn.Sequential(linear(first), *[linear(turn)] * 3), file, x).verdict == "match"
    report = layerglass.diff(nn.Sequential(linear(first.T.copy()), *[linear(turn)] * 3), file, x)
    assert (zoo.nodes(report), report.proof.complete) == (["t2"], True)


def test_each_run_starts_from_the_variables_of_the_file(tmp_path):
    built, weight, start = Builder(), zoo.normal(8, 8), zoo.normal(4, 8, seed=1)

    def handle():
        return built.add(OPS.VAR_HANDLE, [], [built.tensor([], TYPES.RESOURCE)], schema.VarHandleOptionsT("", "sum"))

    built.add(OPS.CALL_ONCE, [], [], schema.CallOnceOptionsT(1))
    x, total = built.dense(built.input([4, 8]), weight), handle()
    before = built.add(OPS.READ_VARIABLE, [total], [built.tensor([4, 8])])
    built.add(OPS.ASSIGN_VARIABLE, [total, built.add(OPS.ADD, [before, x], [built.tensor([4, 8])])], [])
    built.add(OPS.TANH, [built.add(OPS.READ_VARIABLE, [total], [built.tensor([4, 8])])], [built.tensor([4, 8])])
    built.begin()
    built.add(OPS.ASSIGN_VARIABLE, [handle(), built.constant(start)], [])
    built.graph.outputs = []
    file = saved(built.model, tmp_path / "m.tflite")
    golden = nn.Sequential(linear(weight), zoo.Apply(lambda x: torch.tanh(x + torch.tensor(start))))
    assert layerglass.diff(golden, file, zoo.normal(4, 8)).verdict == "match"
    opened = open_model(file, Placement(), "model")
    np.testing.assert_equal(*(opened.run({"t0": start}) for _ in range(2)))


def test_a_capture_holds_the_fault(tmp_path):
    from layerglass.capturing.one_run import capture_run

    model, file, inputs = pair("cnn-static")
    capture_run(open_model(file, Placement(), "model"), inputs, tmp_path / "run")
    assert layerglass.diff(model, tmp_path / "run").verdict == "noise"
    zoo.change(model, "3.0.weight", lambda weight: weight.flip(0))
    assert zoo.modules(layerglass.diff(model, tmp_path / "run")) == ["3.0"]


@pytest.mark.parametrize(("factor", "saturates"), [(1.5, False), (1.6, True), (1.9, True), (2, True), (5, True)])
def test_a_capture_may_cut_off_what_the_live_model_may(tmp_path, factor, saturates):
    from layerglass.capturing.one_run import capture_run

    model, file, inputs = pair("cnn-static")
    inputs = {"input": factor * inputs["input"]}
    capture_run(open_model(file, Placement(), "model"), inputs, tmp_path / "run")
    for report in (layerglass.diff(model, file, inputs), layerglass.diff(model, tmp_path / "run")):
        assert (report.verdict == "diverged") == saturates, str(report)


def test_a_file_that_litert_refuses_gets_the_reason(tmp_path):
    def edit(model, graph, conv):
        model.operatorCodes.append(schema.OperatorCodeT(OPS.CUSTOM, "MyConv", builtinCode=OPS.CUSTOM))
        conv.opcodeIndex = len(model.operatorCodes) - 1

    model, _, inputs = pair("cnn")
    with pytest.raises(layerglass.LayerglassError, match=r"m.tflite: LiteRT cannot load it: .*custom op: MyConv"):
        layerglass.diff(model, edited("cnn", tmp_path / "m.tflite", edit), inputs)


def test_a_crash_costs_one_answer(tmp_path):
    from layerglass.runtimes.litert.model import HOST

    endless = open_model(loop(tmp_path / "m.tflite", *zoo.normal(2, 8, 8), 2**31 - 1), Placement(), "model")
    threading.Timer(0.5, HOST._child.send_signal, [signal.SIGSEGV]).start()
    with pytest.raises(layerglass.LayerglassError, match=r"on these inputs: LiteRT crashed \(Segmentation"):
        endless.trace({"t0": zoo.normal(4, 8)}, True)
    assert layerglass.diff(*pair("cnn")).verdict == "match"


def test_without_litert_one_line_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(layerglass.LayerglassError, match=r"cnn.tflite: running it needs .* 'layerglass\[litert\]'$"):
        layerglass.diff(*pair("cnn"))


def test_the_commands_of_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FILES / "cnn.tflite", "model.tflite")
    shutil.copy(FILES / "cnn-static.tflite", "model-int8.tflite")
    np.savez("batch.npz", **zoo.build("cnn")[1])
    Path("model.py").write_text("import zoo\n\ndef build():\n    return zoo.build('cnn')")
    page = (Path(__file__).parents[2] / "docs/reference/runtimes.md").read_text(encoding="utf-8")
    commands = re.findall(r"^layerglass (.*(?:\.tflite).*)$", page, re.M)
    assert len(commands) == 2
    for command in (*commands, "summary model.tflite", "render model.tflite"):
        assert (done := CliRunner().invoke(main, command.split())).exit_code == 0, done.output
