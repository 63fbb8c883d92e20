import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import zoo
from locating.test_two_captures import WrongSlope
from recorded import captured, loss_of, ported

import layerglass
from layerglass import LayerglassError


@pytest.mark.parametrize("level", ["module", "op"])
def test_a_live_golden_finds_every_fault_in_a_capture(tmp_path, level):
    golden, inputs, port = ported()
    zoo.change(port, "blocks.2.mlp.2.weight", lambda weight: weight * 1.01)
    report = layerglass.diff(golden, captured(port, inputs, tmp_path, level, tensors=True))
    assert zoo.modules(report) == ["blocks.1.attention", "blocks.2.mlp.2"]
    assert report.coverage > 0.9


@pytest.mark.parametrize("name", zoo.NAMES)
def test_a_model_matches_its_own_capture_both_ways(tmp_path, name):
    model, inputs = zoo.build(name)
    assert layerglass.diff(model, captured(model, inputs, tmp_path, tensors=True), backward=True).verdict == "match"


def test_backward_replays_from_the_recorded_gradient(tmp_path):
    (golden, inputs), (suspect, _) = zoo.build("mlp"), zoo.build("mlp")
    golden.insert(3, zoo.Apply(torch.clone))
    suspect.insert(3, zoo.Apply(WrongSlope.apply))
    captured(suspect, inputs, tmp_path, tensors=True)
    assert layerglass.diff(golden, tmp_path).verdict == "match"
    assert zoo.modules(layerglass.diff(golden, tmp_path, backward=True)) == ["3"]


def test_a_late_step_is_replayed_with_its_own_weights(tmp_path):
    (golden, inputs), (model, _) = zoo.build("vit"), zoo.build("vit")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with layerglass.capture(model, tmp_path, steps=[1, 2]) as recording:
        for step in range(3):
            model.blocks[2].attention.scale *= 1.5 if step == 2 else 1
            loss_of(model(**inputs)).backward()
            optimizer.step()
            recording.step()
    report = layerglass.diff(golden, tmp_path)
    assert [(culprit.module, culprit.step) for culprit in report.culprits] == [("blocks.2.attention", 2)]
    assert "the weights" in report.not_compared
    assert torch.equal(golden.head.weight, zoo.build("vit")[0].head.weight)


def test_statistics_need_the_inputs(tmp_path):
    golden, inputs, port = ported()
    captured(port, inputs, tmp_path, "module")
    with pytest.raises(LayerglassError, match="--input"):
        layerglass.diff(golden, tmp_path)
    assert zoo.modules(layerglass.diff(golden, tmp_path, inputs)) == ["blocks.1.attention"]


@pytest.mark.parametrize("name", ["mlp", "tokens"])
@pytest.mark.parametrize("wrong", [None, 4])
def test_arrays_added_by_hand_make_a_suspect(tmp_path, name, wrong):
    golden, inputs = zoo.build("mlp")
    x = inputs["input"]
    if name == "tokens":
        golden.insert(0, torch.nn.Embedding(9, 64))
        x = torch.randint(9, (12,))
    with layerglass.capture(None, tmp_path) as recording, torch.no_grad():
        recording.add("x", x.numpy(), "input")
        for index, layer in enumerate(golden):
            x = layer(x) * (1.02 if index == wrong else 1)
            recording.add(f"layer{index}", x.numpy())
    report = layerglass.diff(golden, tmp_path)
    assert (report.verdict, [c.node for c in report.culprits]) == (("diverged", ["layer4"]) if wrong else ("match", []))


def test_the_command_captures_onnx_and_pytorch(tmp_path, cli):
    from onnxruntime.quantization import quantize_dynamic

    (golden, inputs), (suspect, _) = zoo.build("mlp"), zoo.build("mlp")
    suspect[4].eps = 0.01
    np.save(tmp_path / "x.npy", inputs["input"].numpy())
    good, bad = zoo.export(golden, inputs, tmp_path / "good.onnx"), zoo.export(suspect, inputs, tmp_path / "bad.onnx")
    quantize_dynamic(good, tmp_path / "int8.onnx", reduce_range=True)  # Full-range products saturate without VNNI.
    (tmp_path / "model.py").write_text("import zoo\ndef build():\n    return zoo.build('mlp')[0]\n")
    runs = {
        "bad": ([bad], "diverged"),
        "int8": ([tmp_path / "int8.onnx"], "noise"),
        "torch": ([f"{tmp_path}/model.py:build", "--backward", "--dtype", "bfloat16"], "noise"),
    }
    for name, (words, verdict) in runs.items():
        assert cli("capture", *words, "-o", tmp_path / name, "--input", tmp_path / "x.npy").exit_code == 0
        report = json.loads(cli("diff", good, tmp_path / name, "--json").stdout)
        assert report["verdict"] == verdict
        assert [culprit["node"] for culprit in report["culprits"]] == ["/4/LayerNormalization"] * (name == "bad")
    cli("capture", good, "-o", tmp_path / "good", "--input", tmp_path / "x.npy")
    quantized = layerglass.diff(tmp_path / "good", tmp_path / "int8")
    assert (quantized.verdict, quantized.headline[:26]) == ("inconclusive", "Only one side is quantized")
    again = cli("capture", bad, "-o", tmp_path / "bad")
    assert again.exit_code == 2
    assert "already holds a capture" in again.stderr
    assert "or use --provider" in cli("capture", bad, "-o", tmp_path / "other", "--device", "cpu").stderr


def test_a_run_that_fails_does_not_block_the_next(tmp_path, cli):
    (tmp_path / "model.py").write_text(
        "import torch\nnet = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(3, 2))"
    )
    for width, status in ((5, 2), (3, 0)):
        np.save(tmp_path / "x.npy", np.ones((1, width), np.float32))
        result = cli("capture", f"{tmp_path}/model.py:net", "-o", tmp_path / "run", "--input", tmp_path / "x.npy")
        assert result.exit_code == status, result.stderr


def captured_onnx(cli, folder, nodes):
    text = f'<ir_version: 8, opset_import: ["" : 17]> g (float[9] x) => (float[9] y) {{ {" ".join(nodes)} }}'
    onnx.save(onnx.parser.parse_model(text), folder.with_suffix(".onnx"))
    assert cli("capture", folder.with_suffix(".onnx"), "-o", folder).exit_code == 0
    return folder


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_capture_counts_the_parameters_that_its_onnx_file_has(in_a_loop, tmp_path, cli):
    steps = """half = Constant<value = float {0.5}>() axes = Constant<value = int64[1] {1}>()
        gains = Constant<value = float[4] {1, 2, 3, 4}>()
        a = MatMul(x, w) b = Mul(a, half) c = Mul(b, gains) y = ReduceSum(c, axes)"""
    if in_a_loop:
        body = (
            f"turn (int64 i, bool go) => (bool on, float[2,1] z) {{ on = Identity(go) {steps.replace('y =', 'z =')} }}"
        )
        steps = f'turns = Constant<value = int64 {{3}}>() all = Loop<body = {body}>(turns, "") y = ReduceMax(all)'
    path = zoo.write_onnx(tmp_path / "m.onnx", f"m (float[2,4] x) => (float[] y) {{ {steps} }}", w=zoo.normal(4, 4))
    assert cli("capture", path, "-o", tmp_path / "run").exit_code == 0
    counts = [json.loads(cli("summary", source, "--json").stdout)["parameters"] for source in (path, tmp_path / "run")]
    assert counts == [20, 20]


def test_two_captures_of_an_onnx_model_draw_the_same_random_numbers(tmp_path, cli):
    first = captured_onnx(cli, tmp_path / "a", ["noise = RandomNormalLike(x)", "y = Add(x, noise)"])
    subprocess.run([sys.executable, "-m", "layerglass", "capture", "a.onnx", "-o", "b"], cwd=tmp_path, check=True)
    assert layerglass.diff(first, tmp_path / "b").verdict == "match"


@pytest.mark.parametrize("slope", [0.1, 0.01])
def test_captures_of_a_graph_in_two_orders_are_aligned(tmp_path, cli, slope):
    def branch(name, ops):
        return [f"{name}{at} = {op}({f'{name}{at - 1}' if at else 'x'})" for at, op in enumerate(ops)]

    left, end = branch("a", ["Sin", "Exp", "Neg"] * 2), "y = Add(a5, b5)"
    right = [branch("b", ["Neg", "Cos", "Neg", f"LeakyRelu<alpha = {a}>", "Exp", "Sin"]) for a in (0.1, slope)]
    golden = captured_onnx(cli, tmp_path / "golden", [*left, *right[0], end])
    report = layerglass.diff(golden, captured_onnx(cli, tmp_path / "suspect", [*right[1], *left, end]))
    if slope == 0.1:
        assert (report.verdict, report.coverage) == ("match", 1)
    else:
        [culprit] = report.culprits
        assert culprit.explanation.endswith("alpha is 0.01 where the golden has 0.1.")


def test_a_format_that_cannot_run_is_named(tmp_path, cli):
    (tmp_path / "net.prototxt").write_text('layer { name: "a" type: "ReLU" }')
    assert "a caffe model can be shown but not run" in cli("capture", tmp_path / "net.prototxt", "-o", "run").stderr


@pytest.mark.parametrize(("level", "multiply_adds"), [("op", 5 * 3 * 2), ("module", None)])
def test_only_operators_have_a_known_cost(tmp_path, level, multiply_adds):
    captured(torch.nn.Linear(3, 2), {"input": torch.ones(5, 3)}, tmp_path, level)
    assert layerglass.summary(tmp_path).multiply_adds == multiply_adds


@pytest.mark.parametrize(("level", "verdict"), [("op", "match"), ("module", "inconclusive")])
def test_dropout_is_replayed_or_else_not_judged(tmp_path, level, verdict):
    model, inputs = zoo.build("mlp")
    model.insert(2, torch.nn.Dropout())
    assert layerglass.diff(model, captured(model, inputs, tmp_path, level, tensors=True)).verdict == verdict


def test_two_onnx_files_load_nothing_for_recordings(tmp_path):
    path = zoo.export(*zoo.build("mlp"), tmp_path / "model.onnx")
    code = "import sys, layerglass; layerglass.diff(sys.argv[1], sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True).stdout
    assert {"msgspec", "torch", "layerglass.capturing", "layerglass.locating.recorded"}.isdisjoint(loaded.split())


@pytest.mark.parametrize("exponent", [2, 4])
def test_the_capture_of_an_onnx_model_keeps_a_fault_of_the_optimizer(tmp_path, cli, exponent):
    text = """norm (float[6, 16] x) => (float[6, 16] y) {
        mean = ReduceMean <axes = [-1]> (x)  centred = Sub(x, mean)  power = Pow(centred, exponent)
        moment = ReduceMean <axes = [-1]> (power)  shifted = Add(moment, epsilon)  root = Sqrt(shifted)
        scaled = Div(centred, root)  gained = Mul(scaled, gain)  y = Add(gained, bias) }"""
    weights = {"gain": zoo.normal(16, seed=1), "bias": zoo.normal(16, seed=2), "epsilon": np.float32(1e-5)}
    path = zoo.write_onnx(tmp_path / "m.onnx", text, exponent=np.float32(exponent), **weights)
    live = layerglass.diff(path, path).verdict
    if exponent == 4 and live == "match":
        pytest.skip("this ONNX Runtime checks the exponent before it fuses a layer norm")
    assert ("names the pass" in cli("capture", path, "-o", tmp_path / "run").stderr) == (exponent == 4)
    report = layerglass.diff(path, tmp_path / "run")
    assert report.verdict == live
    assert [culprit.operator for culprit in report.culprits] == ["OptimizedSession"] * (exponent == 4)


def test_a_module_that_ran_outside_the_model_is_not_passed(tmp_path):
    model, inputs = zoo.build("mlp")
    with layerglass.capture(model, tmp_path):
        model(**inputs)
        model[0](inputs["input"])
    report = layerglass.diff(model, tmp_path)
    assert report.verdict == "inconclusive"
    assert "ran outside the model's own call" in report.headline


@pytest.mark.parametrize("level", ["module", "op"])
def test_the_faults_of_a_capture_are_proven_on_the_golden(tmp_path, level):
    golden, inputs, port = ported()
    zoo.change(port, "blocks.2.mlp.2.weight", lambda weight: weight * 1.01)
    report = layerglass.diff(golden, captured(port, inputs, tmp_path, level, tensors=True))
    assert (len(report.culprits), report.proof.side, report.proof.complete) == (2, "golden", True)
    assert report.proof.output_error < 1e-4 < report.output_error
    assert "put into the golden" in " ".join(str(report).split())
