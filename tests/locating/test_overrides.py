import pytest
import torch
import zoo
from torch import nn

import layerglass


@pytest.fixture
def two_faults():
    golden, inputs = zoo.build("vit")
    suspect, _ = zoo.build("vit")
    suspect.blocks[0].mlp[1] = nn.GELU("tanh")
    zoo.change(suspect, "blocks.2.attention.out.weight", torch.t)
    return golden, suspect, inputs


@pytest.mark.parametrize("pattern", ["blocks.0", "*.mlp.1", "gelu", "blocks.0.mlp.1/gelu"])
def test_ignore_leaves_the_other_fault(two_faults, pattern):
    report = layerglass.diff(*two_faults, ignore=pattern)
    assert zoo.modules(report) == ["blocks.2.attention.out"]
    assert any("Ignored" in note and "blocks.0.mlp.1/gelu" in note for note in report.notes)


def test_ignoring_every_fault_says_so(two_faults):
    report = layerglass.diff(*two_faults, ignore=["blocks"])
    assert (report.verdict, report.culprits) == ("match", [])
    assert "apart from what you ignore" in report.headline
    assert report.coverage < 0.2


def test_a_pattern_that_names_nothing_is_refused(two_faults):
    with pytest.raises(layerglass.LayerglassError, match=r"--ignore blocks\.9"):
        layerglass.diff(*two_faults, ignore="blocks.9")


def test_tolerance_loosens_and_tightens(two_faults):
    assert zoo.modules(layerglass.diff(*two_faults, tolerance=1e-2)) == ["blocks.2.attention.out"]
    golden, inputs = zoo.build("mlp")
    assert layerglass.diff(golden, golden, inputs, suspect_dtype="float16", tolerance=1e-2).verdict == "noise"
    assert layerglass.diff(golden, golden, inputs, suspect_dtype="float16", tolerance=1e-5).verdict == "diverged"
    with pytest.raises(layerglass.LayerglassError, match="tolerance"):
        layerglass.diff(*two_faults, tolerance=float("nan"))


def test_a_mapping_splits_what_values_cannot():
    torch.manual_seed(0)
    stem, head, inputs = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(6, 8)
    golden = nn.Sequential(stem, nn.Tanh(), nn.Softplus(), head)
    suspect = nn.Sequential(stem, nn.Sigmoid(), nn.Softsign(), head)
    assert layerglass.diff(golden, suspect, inputs).culprits[0].region[:2] == ["1/sigmoid", "2/abs"]
    assert zoo.modules(layerglass.diff(golden, suspect, inputs, mapping={"1": "1"})) == ["1", "2"]
    with pytest.raises(layerglass.LayerglassError, match="no module, node or tensor 'seven'"):
        layerglass.diff(golden, suspect, inputs, mapping={"1": "seven"})


def test_a_mapping_pairs_inputs_and_outputs(tmp_path):
    def write(name, first, second, result):
        text = f"g (float[4, 8] {first}, float[4, 8] {second}) => (float[4, 8] {result}) {{ d = Sub(A, B)  {result} = MatMul(d, w) }}"  # noqa: E501
        a, b = sorted((first, second))
        return zoo.write_onnx(tmp_path / name, text.replace("(A, B)", f"({a}, {b})"), w=zoo.normal(8, 8))

    golden, suspect = write("g.onnx", "a", "b", "score"), write("s.onnx", "q", "p", "value")
    assert layerglass.diff(golden, suspect).verdict == "diverged"
    assert layerglass.diff(golden, suspect, mapping={"a": "p", "b": "q", "score": "value"}).verdict == "match"
    for name, text in (("a.json", '{"a": "p", "b": "q"}'), ("a.YAML", "\ufeffa: p\r\nb: q\r\n")):
        (tmp_path / name).write_bytes(text.encode())
        assert layerglass.diff(golden, suspect, mapping=tmp_path / name).verdict == "match"
    with pytest.raises(layerglass.LayerglassError, match="not a mapping of names"):
        layerglass.diff(golden, suspect, mapping={"a": 1})
