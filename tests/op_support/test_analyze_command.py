import csv
import json
import sys
import types
from pathlib import Path

import pytest
from support_models import SAMPLES, model, needs_samples, single

import layerglass
from layerglass.cli.analyze import command

FLAWED = """(float[4] x) => (float[4] y) <float top = {1}> {
    [first] a = Relu(x)
    [constant] c = Constant<value = float {1}>()
    [invented] b = Frobnicate(a)
    [dangling] d = Add(a, nowhere)
    [omitted] e = Clip(a, "", top)
    [misspelt] f = Elu<alfa = 1.0>(a)
    g = Tanh(a)
    y = Tanh(g)
}"""


def test_each_operator_has_a_row_in_order_with_its_reason(run):
    result = run(model(FLAWED), "-soc", "Ascend310P3")
    header = b"ori_op_name,ori_op_type,op_name,op_type,soc_type,engine,is_supported,details\r\n"
    assert result.status == 0
    assert (result.folder / "result.csv").read_bytes().startswith(header)
    assert result.column("ori_op_name") == ["first", "invented", "dangling", "omitted", "misspelt", "", ""]
    assert result.verdicts == ["True", "False", "False", "True", "False", "True", "True"]
    assert set(result.column("soc_type")) == {"Ascend310P3"}
    assert result.row("invented")["details"].startswith("Op is unsupported.;")
    assert result.row("dangling")["details"] == "input nowhere is empty."
    assert result.row("misspelt")["details"] == "Unrecognized attribute: alfa for operator Elu"


def test_rows_keep_the_order_of_a_file_whose_nodes_are_not_sorted(run):
    unsorted = model("(float[4] x) => (float[4] y) { [late] y = Relu(a) [early] a = Tanh(x) }")
    assert run(unsorted).column("ori_op_name") == ["late", "early"]


def test_strict_fails_on_unsupported_operators_but_not_on_unknown_ones(run):
    assert run(model(FLAWED), "--strict").status == 1
    assert run(single("Relu(x)", opset=20), "--strict").status == 0


def test_without_a_chip_acl_is_asked_or_else_the_default_is_announced(run, monkeypatch):
    result = run(single("Relu(x)"))
    assert result.column("soc_type") == ["Ascend310"]
    assert "msit's default, Ascend310" in result.text
    monkeypatch.setitem(sys.modules, "acl", types.SimpleNamespace(get_soc_name=lambda: "Ascend999Z"))
    assert run(single("Relu(x)")).column("soc_type") == ["Ascend999Z"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("-soc", "Ascnd310P3"), "the nearest: Ascend310P3"),
        (("-soc", "910B3"), "the nearest: Ascend910B3"),
        (("--target", "Acsend910B2"), "the nearest: Ascend910B2"),
        (("--target", "tensorrrt"), "the nearest: tensorrt"),
        (("--target", "ort:nothing"), "ort:cpu"),
        (("--target", "absent.csv"), "absent.csv: No such file"),
        (("--framework", "3"), "its format is ONNX"),
        (("-w", "absent.caffemodel"), "absent.caffemodel: no such file"),
        (("-o", "model.onnx/below"), "model.onnx: a file, not a folder"),
    ],
)
def test_bad_arguments_get_one_line_and_leave_nothing_behind(run, flags, words):
    result = run(single("Relu(x)"), *flags)
    assert words in result.error
    assert not result.folder.exists()


def test_a_failed_run_leaves_the_earlier_result_whole(run, tmp_path, monkeypatch):
    result = run(model(FLAWED))
    sheet = result.folder / "result.csv"
    earlier = sheet.read_bytes()
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "model.onnx").read_bytes()[:60])
    assert "truncated" in run(tmp_path / "cut.onnx").error
    assert "no such file" in run(tmp_path / "absent.onnx").error

    def fill_the_disk(partial, target):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fill_the_disk)
        assert "No space left" in run(tmp_path / "model.onnx").error
    assert [file.read_bytes() for file in result.folder.iterdir()] == [earlier]
    sheet.chmod(0o440)  # As msit leaves it.
    assert run(single("Relu(x)")).verdicts == ["True"]


def test_names_stay_text_in_a_spreadsheet_and_cannot_steer_the_terminal(run):
    formulas, plain = ["=1+1", "+A1", "-2", "@SUM(A1)", " =x"], ["a,b", 'say "hi"', "two\nlines", "卷积层"]
    hostile = model("(float[4] x) => (float[4] y0) {" + " ".join(f"y{n} = Relu(x)" for n in range(10)) + "}")
    for node, name in zip(hostile.graph.node, [*formulas, *plain, "\x1b[2J"], strict=True):
        node.name = name
    hostile.graph.node[-1].op_type = "=Op"
    result = run(hostile, "--target", "cuda", "--target", "ascend")
    for name in ("result.csv", "matrix.csv"):
        assert (result.folder / name).read_bytes().startswith(b"\xef\xbb\xbf")
        rows = result.sheet(name)
        assert [row["ori_op_name"] for row in rows[:9]] == [f"'{formula}" for formula in formulas] + plain
        assert rows[9]["ori_op_type"] == "'=Op"
    assert "\\x1b[2J" in result.stdout


def test_several_targets_give_one_matrix(run):
    mixed = model("(float[4,4] x) => (float y) { [a] a = Relu(x) [b] y = Det(a) }")
    result = run(mixed, "-soc", "Ascend910B3", "--target", "TensorRT", "--target", "trt")
    assert result.sheet("matrix.csv") == [
        {"ori_op_name": "a", "ori_op_type": "Relu", "Ascend910B3": "True", "tensorrt-10.15": "True"},
        {"ori_op_name": "b", "ori_op_type": "Det", "Ascend910B3": "True", "tensorrt-10.15": "False"},
    ]
    assert result.column("soc_type") == ["Ascend910B3"] * 2 + ["tensorrt-10.15"] * 2
    assert "Det 1 yes NO" in result.text


def test_json_python_and_the_terminal_say_the_same(run, tmp_path):
    repeated = model("(float[4] x) => (float[4] y) { [p] a = Odd(x) [q] b = Odd(a) c = Relu(b) [r] y = Odd(c) }")
    printed, as_json = run(repeated), run(repeated, "--json")
    analysis = layerglass.analyze(tmp_path / "model.onnx")
    assert analysis.to_dict() == json.loads(as_json.stdout)
    assert str(analysis) == printed.stdout.rstrip()
    [problem] = as_json.facts["problems"]
    assert (problem["count"], problem["examples"]) == (3, ["p", "q", "r"])
    assert "3 Odd: p, q, r" in printed.text
    assert analysis.graph.overlays["support"] == {0: "unsupported", 1: "unsupported", 2: "supported", 3: "unsupported"}


def picture_of(flawed, folder):
    (folder / "flawed.onnx").write_bytes(flawed.SerializeToString())
    layerglass.analyze(folder / "flawed.onnx").render(folder / "support.svg")
    return (folder / "support.svg").read_text(encoding="utf-8")


def test_a_picture_is_coloured_by_support(tmp_path):
    svg = picture_of(model(FLAWED), tmp_path)
    assert svg.count('fill="#f6a89e"') == 3 + 1  # The boxes, and the legend.
    assert "input nowhere is empty." in svg


def test_a_picture_does_not_fold_a_problem_away(tmp_path):
    folded = model("(float[1] x) => (float[1] y) <float[1] w = {1}> { a = Abs<odd = 1>(w) y = Add(x, a) }")
    assert picture_of(folded, tmp_path).count('fill="#f6a89e"') == 2


@needs_samples
def test_the_rows_are_those_of_msit_without_its_mistakes(run):
    def rows(name):
        with (SAMPLES / "msit" / name).open(newline="") as file:
            return list(csv.DictReader(file))

    def chosen(table):
        return [
            [row[key] for key in ("ori_op_name", "ori_op_type", "op_type", "soc_type", "is_supported")] for row in table
        ]

    ours = run(SAMPLES / "msit" / "doc_example.onnx", "-soc", "Ascend310").sheet()
    assert chosen(ours) == chosen(rows("doc_example.Ascend310.result.csv"))
    expected = chosen(rows("quirks.Ascend310P3.result.csv"))
    expected[9][-1] = "True"  # An omitted optional input is not empty.
    expected.insert(11, ["", "Relu", "Relu", "Ascend310P3", "True"])  # msit merges the nodes without a name.
    assert chosen(run(SAMPLES / "msit" / "quirks.onnx", "-soc", "Ascend310P3").sheet()) == expected


@needs_samples
def test_every_caffe_and_tensorflow_sample_has_a_row_for_each_operator(run):
    paths = [*(SAMPLES / "models" / "caffe").iterdir(), *(SAMPLES / "models" / "tf").iterdir()]
    assert paths
    for path in paths:
        listed = layerglass.summary(path)
        counts = [*listed.ops.items(), *listed.function_ops.items()]
        expected = sum(count for op, count in counts if op not in ("Const", "Placeholder", "Input"))
        assert len(run(path).verdicts) == expected, path


@pytest.mark.parametrize("named", [[], ["a.onnx", "-gm", "b.onnx"]])
def test_it_takes_exactly_one_model(named, tmp_path):
    with pytest.raises(layerglass.LayerglassError, match="name one model"):
        command.main([*named, "-o", str(tmp_path)], standalone_mode=False)
