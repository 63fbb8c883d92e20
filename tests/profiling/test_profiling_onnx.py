import json
from importlib.metadata import version

import numpy as np
import onnx
import pytest
import torch
import zoo
from onnxruntime.quantization import quantize_dynamic
from planted import rows
from torch import nn

import layerglass
from layerglass.profiling import compare_profiles


def timed_nodes(profile):
    return [profile.graph.nodes[at] for at in profile.graph.overlays["memory"] if profile.graph.overlays["memory"][at]]


@pytest.mark.parametrize("name", zoo.NAMES)
def test_every_kernel_finds_a_node_of_the_file(tmp_path, name):
    model, inputs = zoo.build(name)
    profile = layerglass.profile(zoo.export(model, inputs, tmp_path / "model.onnx"), steps=2)
    assert sum(profile.graph.overlays["time"].values()) == pytest.approx(profile.phases["forward"])
    assert sum(row.seconds for row in profile.operators) == pytest.approx(rows(profile)[""].seconds)
    assert profile.seconds == pytest.approx(sum(profile.step_seconds) / 2, rel=0.05)
    working = [node for node in profile.graph.nodes if node.op in ("Conv", "Gemm", "MatMul", "LSTM")]
    assert working
    assert all(node in timed_nodes(profile) for node in working)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize("names", ["kept", "none", 'a "quoted\\" name\n'])
def test_a_fused_convolution_is_put_down_to_the_convolution(tmp_path, names):
    model = onnx.load(zoo.export(*zoo.build("cnn"), tmp_path / "model.onnx"))
    for at, node in enumerate(model.graph.node):
        node.name = {"kept": node.name, "none": ""}.get(names, f"{names}{at}")
    onnx.save(model, tmp_path / "model.onnx")
    profile = layerglass.profile(tmp_path / "model.onnx", steps=1)
    ops = [node.op for node in timed_nodes(profile)]
    assert (ops.count("Conv"), ops.count("Relu")) == (3, 0)
    assert json.loads(profile.trace)


def test_a_loop_is_counted_once_with_its_body(tmp_path):
    text = """looping (float[4] x) => (float[4] y) <int64 count = {200}, bool go = {1}> {
        y = Loop(count, go, x) <body = step (int64 at, bool on, float[4] now) => (bool still, float[4] next) {
            still = Identity(on)
            next = Sin(now)
        }>
    }"""
    profile = layerglass.profile(zoo.write_onnx(tmp_path / "loop.onnx", text), steps=2)
    assert [(row.operator, row.calls) for row in profile.operators] == [("Loop", 1)]


def test_the_large_product_is_the_slowest_layer_and_memory_is_known(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2048), nn.Tanh(), nn.Linear(2048, 2048), nn.Tanh())
    profile = layerglass.profile(zoo.export(model, {"x": torch.ones(512, 8)}, tmp_path / "model.onnx"), steps=5)
    assert max(profile.modules, key=lambda row: row.self_seconds).module == "4"
    assert (rows(profile)["4"].bytes, rows(profile)["4"].weight_bytes) == (512 * 2048 * 4, 2049 * 2048 * 4)
    if version("onnxruntime").startswith("1.22."):  # Our lower bound, whose profiler does not follow memory.
        assert profile.peak_bytes is None
    else:
        assert 2 * 512 * 2048 * 4 <= profile.peak_bytes < 5 * 512 * 2048 * 4


def pairs(comparison):
    return {pair.first: pair.second for pair in comparison.layers if None not in (pair.first, pair.second)}


def test_a_module_is_matched_with_its_export_and_that_with_its_quantized_form(tmp_path):
    model, inputs = zoo.build("vit")
    quantize_dynamic(
        zoo.export(model, inputs, tmp_path / "a.onnx"), tmp_path / "b.onnx", op_types_to_quantize=["MatMul"]
    )
    live, exported, quantized = (
        layerglass.profile(side, tuple(inputs.values()), steps=1) for side in (model, *sorted(tmp_path.glob("?.onnx")))
    )
    linear = {path: path for path, module in model.named_modules() if isinstance(module, nn.Linear)}
    for sides in ((live, exported), (exported, quantized)):
        comparison = compare_profiles(*sides)
        assert linear.items() <= pairs(comparison).items()
        assert all(first == second for first, second in pairs(comparison).items())


def test_layers_with_no_names_are_matched_by_their_values(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)) for _ in range(4)))
    inputs = {"x": torch.randn(32, 16)}
    old = zoo.anonymous(zoo.export(model, inputs, tmp_path / "named.onnx"), tmp_path / "bare.onnx")
    sides = (layerglass.profile(side, np.array(inputs["x"]), steps=1) for side in (model, tmp_path / "bare.onnx"))
    found = {first: old[second].split("/")[2] for first, second in pairs(compare_profiles(*sides)).items() if first}
    assert found == {f"{block}.{at}": f"{block}.{at}" for block in range(4) for at in range(2)}


def test_a_quote_in_the_name_of_a_node_inside_a_branch_does_not_spoil_the_trace(tmp_path):
    text = """choosing (float[2] x, bool flag) => (float[2] y) {
        y = If(flag) <then_branch = yes () => (float[2] b) { b = Exp(x) },
                      else_branch = no () => (float[2] c) { c = Neg(x) }>
    }"""
    model = onnx.load(path := zoo.write_onnx(tmp_path / "if.onnx", text))
    for branch in model.graph.node[0].attribute:
        branch.g.node[0].name = f'the "{branch.name}"'
    onnx.save(model, path)
    profile = layerglass.profile(path, {"x": np.ones(2, np.float32), "flag": np.array(True)}, steps=1)
    assert [(row.operator, row.calls) for row in profile.operators] == [("If", 1)]
