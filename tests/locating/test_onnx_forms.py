"""Branches, loops, functions, sequences and external weights."""

import numpy as np
import onnx
import pytest
import zoo

import layerglass

WEIGHTS = {"w": zoo.normal(8, 8) / 3, "v": zoo.normal(8, 8, seed=1) / 3}
X = {"x": zoo.normal(4, 8, seed=2)}


def pair(folder, text, right, wrong, **weights):
    return [
        zoo.write_onnx(folder / f"{index}.onnx", text.replace("CHOICE", choice), **WEIGHTS, **weights)
        for index, choice in enumerate((right, wrong))
    ]


BRANCHES = """branches (float[4, 8] x) => (float[4, 8] y) {
    h = MatMul(x, w)
    s = CHOICE(h)
    total = ReduceSum <keepdims = 0> (s)
    positive = Greater(total, zero)
    z = If (positive) <
        then_branch = yes () => (float[4, 8] a) { p = MatMul(s, v)  a = Tanh(p) },
        else_branch = no () => (float[4, 8] b) { n = Neg(s)  m = MatMul(n, w)  b = Sigmoid(m) } >
    y = MatMul(z, v) }"""


def test_the_branch_taken_is_compared_and_the_other_reported(tmp_path):
    golden, _ = pair(tmp_path, BRANCHES, "Abs", "Abs", zero=np.float32(0))
    report = layerglass.diff(golden, golden, X)
    assert report.verdict == "match"
    assert report.not_compared == ["the else_branch of z, which did not run"]
    assert report.coverage < 1
    text = BRANCHES.replace("CHOICE", "Abs").replace("Tanh", "CHOICE")
    assert zoo.nodes(layerglass.diff(*pair(tmp_path, text, "Tanh", "Softsign", zero=np.float32(0)), X)) == ["a"]


def test_a_fault_that_changes_the_branch_is_the_only_culprit(tmp_path):
    text = BRANCHES.replace("s = CHOICE(h)", "g = Abs(h)  s = CHOICE(g)")
    models = pair(tmp_path, text, "Sqrt", "Neg", zero=np.float32(0))
    assert zoo.nodes(layerglass.diff(*models, X)) == ["s"]


def test_a_fault_in_a_loop_is_one_culprit(tmp_path):
    text = """loop (float[4, 8] x) => (float[4, 8] y, float[5, 4, 8] all) {
        h = MatMul(x, v)
        last, all = Loop (turns, , h) <body = body (int64 i, bool go, float[4, 8] state)
                                              => (bool again, float[4, 8] next, float[4, 8] shown) {
            again = Identity(go)  p = MatMul(state, w)  next = CHOICE(p)  shown = Neg(next) }>
        y = MatMul(last, v) }"""
    golden, suspect = pair(tmp_path, text, "Tanh", "Softsign", turns=np.int64(5))
    assert layerglass.diff(golden, golden, X).verdict == "match"
    assert zoo.nodes(layerglass.diff(golden, suspect, X)) == ["next"]


def test_a_scan_is_compared_as_a_whole_and_says_so(tmp_path):
    text = """scan (float[4, 8] x) => (float[4, 8] y) {
        h = MatMul(x, v)
        last, all = Scan <num_scan_inputs = 1, body = body (float[8] state, float[8] row)
                                                      => (float[8] next, float[8] shown) {
            p = MatMul(state, w)  s = Add(p, row)  next = CHOICE(s)  shown = Identity(next) }> (start, h)
        y = MatMul(all, v) }"""
    golden, suspect = pair(tmp_path, text, "Tanh", "Softsign", start=np.zeros(8, np.float32))
    assert "the inside of last, which ran as one step" in layerglass.diff(golden, golden, X).not_compared
    assert zoo.nodes(layerglass.diff(golden, suspect, X)) == ["last"]


def test_the_inside_of_a_function_is_compared(tmp_path):
    text = """calls (float[4, 8] x) => (float[4, 8] y) { h = MatMul(x, v)  z = own.layer(h, w)  y = MatMul(z, v) }
        <domain: "own", opset_import: ["" : 17]>
        layer (a, weight) => (out) { product = MatMul(a, weight)  out = CHOICE(product) }"""
    (culprit,) = layerglass.diff(*pair(tmp_path, text, "Tanh", "Softsign"), X).culprits
    assert culprit.operator == "Softsign"


def test_sequences_pass_through(tmp_path):
    text = """sequences (float[4, 8] x) => (float[4, 8] y) {
        h = MatMul(x, v)  rows = SplitToSequence(h)  none = SequenceEmpty()
        first = SequenceAt(rows, zero)  changed = CHOICE(first)  one = SequenceInsert(none, changed)
        joined = ConcatFromSequence <axis = 0> (one)  sum = Add(h, joined)  y = MatMul(sum, w) }"""
    golden, suspect = pair(tmp_path, text, "Tanh", "Softsign", zero=np.int64(0))
    assert layerglass.diff(golden, golden, X).verdict == "match"
    assert zoo.nodes(layerglass.diff(golden, suspect, X)) == ["changed"]


def test_external_weights_behind_links(tmp_path):
    model, inputs = zoo.build("mlp")
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    proto = onnx.load(zoo.export(model, inputs, tmp_path / "whole.onnx"))
    onnx.save(proto, blobs / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    for name in ("m.onnx", "m.data"):
        (snapshot / name).symlink_to(blobs / name)
    assert layerglass.diff(model, snapshot / "m.onnx", inputs).verdict == "match"
    (snapshot / "m.data").unlink()
    with pytest.raises(layerglass.LayerglassError, match=r"m\.data.*holds the weights"):
        layerglass.diff(model, snapshot / "m.onnx", inputs)


def test_a_large_tensor_that_states_its_own_location(tmp_path):
    model, inputs = zoo.build("mlp")
    proto = onnx.load(zoo.export(model, inputs, tmp_path / "m.onnx"))
    for tensor in proto.graph.initializer:
        tensor.data_location = onnx.TensorProto.DEFAULT
    onnx.save(proto, tmp_path / "m.onnx")
    assert layerglass.diff(model, tmp_path / "m.onnx", inputs).verdict == "match"


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_an_integer_division_by_zero_is_an_error_and_no_crash(tmp_path, op):
    model = zoo.write_onnx(tmp_path / "m.onnx", f"g (int64[2] a, int64[2] b) => (int64[2] y) {{ y = {op}(a, b) }}")
    with pytest.raises(layerglass.LayerglassError, match="integer division by zero"):
        layerglass.diff(model, model, {"a": np.array([4, 6]), "b": np.array([2, 0])})


def test_a_size_that_is_drawn_at_random_is_no_difference_in_shape(tmp_path):
    text = """g (float[4, 8] x) => (float[?, 8] y) {
        h = MatMul(x, w)
        draw = RandomUniform <shape = [4], seed = CHOICE> ()
        kept = Greater(draw, half)
        rows = Compress <axis = 0> (h, kept)
        y = MatMul(rows, v)
    }"""
    report = layerglass.diff(*pair(tmp_path, text, "1.0", "70000.0", half=np.float32(0.5)), X)
    assert (report.verdict, len(report.notes)) == ("match", 1), str(report)
