import re
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import pytest
from support_models import model, single

from layerglass.op_support import remedies

GELU = "(float[2,4] x) => (float[2,4] y) { a = Relu(x) y = Gelu(a) }"


def only_remedy(result):
    [remedy] = result.facts["remedies"]
    return remedy


def test_following_the_advice_cures_the_model(run):
    new = model(GELU, opset=20)
    remedy = only_remedy(run(new, "--json"))
    assert (remedy["kind"], remedy["cures"], remedy["leaves"]) == ("opset", {"Relu": 1, "Gelu": 1}, [])
    assert "Replace Gelu" in remedy["advice"] and "opset 18" in remedy["advice"]
    typed = onnx.shape_inference.infer_shapes(new)
    expanded = onnx.inliner.inline_selected_functions(typed, [("", "Gelu")], inline_schema_functions=True)
    assert set(run(onnx.version_converter.convert_version(expanded, 18)).verdicts) == {"True"}


def test_what_a_conversion_leaves_is_named(run):
    remedy = only_remedy(run(model("(float[4] x) => (float[?] y) { a = Relu(x) y = Unique(a) }", opset=19), "--json"))
    assert (remedy["cures"], remedy["leaves"]) == ({"Relu": 1}, ["Unique"])


def test_a_conversion_that_fails_is_no_remedy(run):
    result = run(single("RegexFullMatch(x)", "string", opset=20, result="bool"), "--json")
    assert result.facts["remedies"] == []
    assert "cannot take the model to opset 18" in result.facts["notes"][-1]


@pytest.mark.parametrize(("listed", "kinds"), [("HardSigmoid Mul", ["decomposition"]), ("Mul", [])])
def test_a_decomposition_is_advised_only_if_its_parts_are_supported(run, tmp_path, listed, kinds):
    (tmp_path / "chip.csv").write_text("\n".join(["op", *listed.split()]))
    result = run(single("HardSwish(x)"), "--target", "chip.csv", "--json")
    assert [remedy["kind"] for remedy in result.facts["remedies"]] == kinds


def test_the_manuals_recipe_decomposes_an_operator_with_weights(run):
    text = "(float[2,2] x) => (float[2,2] y) <float[2] gain = {1, 1}> { y = RMSNormalization(x, gain) }"
    assert only_remedy(run(model(text, opset=23), "--json"))["cures"] == {"RMSNormalization": 1}
    manual = (Path(__file__).parents[2] / "docs/reference/analyze.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(import onnx.*?)```", manual, re.DOTALL)[1], {})
    assert set(run(onnx.version_converter.convert_version(onnx.load("converted.onnx"), 18)).verdicts) == {"True"}


def test_another_float_is_checked_without_reading_the_weights(run, tmp_path):
    wide = model("(double[1,1,99,99] x) => (double[?,?,?,?] y) <double[1] b = {1}> { a = Conv(x, w, b) y = Relu(a) }")
    wide.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1, 1, 64, 64)), "w"))
    onnx.save(wide, tmp_path / "wide.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    remedy = only_remedy(run(tmp_path / "wide.onnx", "--target", "directml", "--json"))
    assert "float32 instead of float64" in remedy["advice"]
    assert (remedy["cures"], remedy["leaves"]) == ({"Conv": 1, "Relu": 1}, [])


def test_integers_are_cast_around_the_operator(run):
    remedy = only_remedy(run(single("Abs(x)", "uint8"), "--target", "tensorrt", "--json"))
    assert remedy["advice"] == "Cast uint8 to int32 around Abs."
    assert run(single("Abs(x)", "uint16"), "--target", "tensorrt", "--json").facts["remedies"] == []  # Nor can Cast.


def test_a_cast_is_advised_only_around_the_operators_that_it_cures(run):
    text = "(uint8[1,1,4,4] x) => (uint8[?,?,?,?] y) { a = Abs(x) b = MaxPool<kernel_shape = [2, 2]>(a) y = Sign(b) }"
    remedy = only_remedy(run(model(text), "--target", "tensorrt", "--json"))
    assert remedy["advice"] == "Cast uint8 to int32 around Abs, Sign."
    assert (remedy["cures"], remedy["leaves"]) == ({"Abs": 1, "Sign": 1}, ["MaxPool"])


def test_an_operator_with_a_second_dtype_to_cure_is_not_named(run):
    text = "(uint8[4] x, int8[4] z) => (uint8[4] y, int8[4] w) { a = Abs(x) y = Sign(a) w = Abs(z) }"
    assert (
        only_remedy(run(model(text), "--target", "tensorrt", "--json"))["advice"] == "Cast uint8 to int32 around Sign."
    )


def test_an_excerpt_gives_the_same_advice_as_the_whole_model(run, monkeypatch):
    chain = model("(float[4] v0) => (float[4] v9) {" + " ".join(f"v{n + 1} = Gelu(v{n})" for n in range(9)) + "}", 20)
    whole = only_remedy(run(chain, "--json"))
    monkeypatch.setattr(remedies, "_MOST_NODES", 5)
    partial = only_remedy(run(chain, "--json"))
    assert "excerpt" in partial.pop("checked") and "excerpt" not in whole.pop("checked")
    assert partial == whole
    assert whole["cures"] == {"Gelu": 9}
