import json
from pathlib import Path

import pytest
from support_models import model, single

from layerglass.op_support import tables
from layerglass.op_support.rules import Rules

SQUEEZE = """(float[1,4] x, int64[1] fed) => (float[?] y) <int64[1] zero = {0}> {
    [computed] axes = Abs(zero) [fixed] a = Squeeze(x, axes) [fed] y = Squeeze(x, fed) }"""


@pytest.mark.parametrize(
    ("target", "onnx_model", "verdict", "words"),
    [
        ("tensorrt", single("Abs(x)", "uint8"), "False", "not uint8"),
        ("tensorrt", model("(bool[3] x) => (int64[1, n] y) { [node] y = NonZero(x) }"), "True", ""),
        ("tensorrt", single("Abs(x)", "double"), "True", "float64 as float32"),
        ("tensorrt", single("Cast<to = 4>(x)", result="uint16"), "False", "not uint16"),
        ("tensorrt", single("Abs(x)", opset=22), "True", ""),
        ("tensorrt-10.1", single("Abs(x)", opset=22), "Unknown", "opsets 9-20, not 22"),
        ("tensorrt", single("Gelu(x)", opset=17), "False", "does not define Gelu"),
        ("tensorrt", model("(bool[1] c, float[1] x) => (float[1] y) { [node] y = Where(c, x, x) }"), "True", ""),
        ("cuda", single("Abs(x)", "bfloat16", opset=13), "True", ""),
        ("cuda", single("Add(x, x)", "int8", opset=14), "True", ""),
        ("cuda", single("ArgMax(x)", "int32", result="int64"), "False", "no kernel for int32"),
        ("cuda", single("Det(x)"), "False", "Op is unsupported."),
        ("cuda", single("LayerNormalization(x, x)", opset=13), "True", "does not define"),
        ("dml", single("Softmax(x)", "double"), "False", "no kernel for float64"),
        ("coreml", single("Erf(x)"), "True", ""),
        ("coreml-neuralnetwork", single("Erf(x)"), "False", "Op is unsupported."),
        ("nnapi", single("Abs(x)", "double"), "Unknown", "says nothing of float64"),
        (
            "qnn",
            model(
                "(float[1] x) => (float[1] y) { [node] y = com.microsoft.QuickGelu(x) }", 17, ', "com.microsoft" : 1'
            ),
            "True",
            "",
        ),
        ("cann", single("Abs(x)"), "True", ""),
    ],
)
def test_a_table_answers_by_opset_and_dtype(run, target, onnx_model, verdict, words):
    row = run(onnx_model, "--target", target).row("node")
    assert row["is_supported"] == verdict
    assert words in row["details"]


def test_a_value_computed_from_constants_counts_as_constant(run):
    result = run(model(SQUEEZE), "--target", "tensorrt")
    assert result.verdicts == ["True", "True", "False"]
    assert "input1 of Squeeze must be a constant" in result.row("fed")["details"]


def test_a_constant_has_no_row_but_a_broken_rule_on_it_is_noted(run):
    words = model('() => (int64[0] y) { word = Constant<value_string = "hi">() y = Shape(word) }')
    assert "value_string of Constant must be left out" in run(words, "--target", "tensorrt").text


def test_the_ids_of_a_fused_operator_are_not_taken_for_its_dtype(run):
    text = "(int32[1,4] ids, float[9,8] w) => (float[1,4,8] y) { y = com.microsoft.EmbedLayerNormalization(ids, , w) }"
    assert run(model(text, 17, ', "com.microsoft" : 1'), "--target", "cuda").verdicts == ["True"]


def test_after_an_unknown_operator_a_weight_still_tells_the_dtype(run):
    chain = "(float[1] x) => (float[1] y) <float w = {1}> { a = Odd(x) b = Abs(a) c = Mul(b, w) y = Neg(c) }"
    assert run(model(chain), "--target", "cuda").verdicts == ["False", "Unknown", "True", "True"]


def test_every_table_has_its_source_and_licence_and_every_cell_parses():
    folder = Path(tables.__file__).with_name("data")
    credits = json.loads((folder / "sources.json").read_text())
    assert sorted(credits["tables"]) == sorted(file.name for file in folder.glob("*.csv"))
    for name, table in credits["tables"].items():
        for source in map(credits["sources"].get, table["sources"]):
            assert source["repo"] and source["version"] and source["licence"] in (folder / "NOTICE.md").read_text()
        rows = tables.rows(name.removesuffix(".csv"))
        assert all(tables.Opsets.parse(row.get("opsets", "")) for row in rows)
        assert "constraints" not in name or Rules.of(rows).watched


TABLE = """op,opsets,dtypes,supported,subject,test,operand
Relu,13-17,float32 float16,,,,
Abs,,fp16,,,,
Neg,18+,,,,,
Exp,,,0,,,
Elu,,,,attr.alpha,max,1
"""
USED = """(float[1] x) => (float[1] y) {
    a = Relu(x) b = Abs(x) c = Neg(x) d = Exp(x) e = Elu<alpha = 2.0>(x) f = Elu<alpha = 0.5>(x) y = Tanh(x) }"""


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", ";"),
        TABLE.replace("\n", ",remarks\n").replace(",0,", ",0.0,"),
        TABLE.replace(",", "\t"),
        "# layerglass-operators 1\n我们的芯片\n\n"
        + TABLE.replace("op,opsets,", " OP , Opsets,").replace(",0,", ",FALSE,")
        + ",,,\n",
    ],
)
def test_a_users_table_reads_the_same_however_it_was_saved(run, text):
    Path("chip.CSV").write_bytes(text.encode())
    result = run(model(USED), "--target", "chip.CSV")
    assert result.verdicts == ["True", "False", "False", "False", "False", "True", "False"]
    assert set(result.column("soc_type")) == {"chip"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name\nRelu\n", "no column is named op"),
        ("op\n", "lists no operator"),
        ("op,dtype\nRelu,float32\n", "'dtype' is unknown"),
        ("op,dtypes\nRelu,flaot32\n", "line 2: 'flaot32' is no dtype"),
        ("op,dtypes\nRelu,float32,float16\n", "line 2: more cells than columns"),
        ("op,opsets\nRelu,11-Sep\n", "line 2: '11-Sep' is no opset"),
        ("op\nConv.\n", "line 2: 'Conv.' is no operator's name"),
        ("op,dtypes,subject,test,operand\nConv,int8\nCONV,,attr.group,max,1\n", "a rule is for CONV, but Conv is"),
        ("op,supported\nRelu,maybe\n", "line 2: supported is 'maybe'"),
        ("op,subject,test,operand\nRelu,attr.x,range,1\n", "line 2: the test range takes 2"),
        ("# layerglass-operators 2\nop\nRelu\n", "upgrade layerglass"),
    ],
)
def test_a_mistake_in_a_users_table_is_named(run, text, words):
    Path("chip.csv").write_text(text)
    assert words in run(single("Relu(x)"), "--target", "chip.csv").error


@pytest.mark.parametrize(("encoding", "note"), [("gbk", "已支持"), ("cp1252", "vérifié"), ("shift_jis", "表示")])
def test_text_in_excels_code_page_matters_only_in_a_column_that_is_read(run, encoding, note):
    Path("chip.csv").write_bytes(f"{note},op,dtypes\r\n{note},Relu,float16\r\n".encode(encoding))
    assert "listed for float16" in run(single("Relu(x)"), "--target", "chip.csv").column("details")[0]
    Path("chip.csv").write_bytes(f"op,domain\r\nRelu,{note}\r\n".encode(encoding))
    assert (
        "line 2: the column domain holds text that is not UTF-8" in run(single("Relu(x)"), "--target", "chip.csv").error
    )


def test_a_table_in_utf_16_is_told_how_to_be_saved(run):
    Path("chip.csv").write_bytes("op\r\nRelu\r\n".encode("utf-16"))
    assert "save it as CSV UTF-8" in run(single("Relu(x)"), "--target", "chip.csv").error
