import pytest
from support_models import model, single

CONV = "(float[1,1,8,8] x, float[1,1,3,3] w) => (float[?,?,?,?] y) {{ [node] y = Conv{}(x, w) }}"
PAD = """(float[4] x) => (float[?] y) <int64[2] pads = {{1, 1}}, float zero = {{0}}, float one = {{1}}> {{
    [zero] a = Pad(x, pads, zero) [one] b = Pad(x, pads, one) [edge] y = Pad<mode = "edge">(x, pads, one) }}"""


@pytest.mark.parametrize(
    ("onnx_model", "verdict", "words"),
    [
        (single("Relu(x)", opset=18), "True", ""),
        (single("Relu(x)", opset=19), "Unknown", "opsets 8-18, not 19"),
        (single("Relu(x)", opset=7), "Unknown", "opsets 8-18, not 7"),
        (single("Relux(x)", opset=21), "False", "does not define Relux"),
        (single("Gelu(x)", opset=17), "False", "does not define Gelu at opset 17"),
        (single("Unique(x)"), "False", "Op is unsupported."),
        (single("AscendQuant(x)", opset=11), "True", "does not define AscendQuant"),
        (single("Abs(x)", "uint64"), "Unknown", "listed for uint64"),
        (single("Sigmoid(x)", "int32"), "False", "X of Sigmoid cannot be int32"),
        (single("Add(x)"), "False", "input size 1"),
        (model("(float[1] x, double[1] z) => (float[1] y) { [node] y = Add(x, z) }"), "False", "float32 and float64"),
        (model(CONV.format("<strides = [63, 1]>")), "True", ""),
        (model(CONV.format("<strides = [64, 1]>")), "Unknown", "manual of 2022 says that strides of Conv"),
        (model(CONV.format("").replace("8,8", "H,W")), "True", "Not checked"),
        (
            model("(float[1] x) => (float[1] y) { [node] y = mine.Relu(x) }", 17, ', "mine" : 1'),
            "Unknown",
            "a plugin may",
        ),
        (model("(float[1] x) => (float[1] y) { [node] y = mine.Relu(x) }"), "False", "imports no opset of the domain"),
    ],
)
def test_the_tables_say_no_more_than_they_know(run, onnx_model, verdict, words):
    row = run(onnx_model).row("node")
    assert row["is_supported"] == verdict
    assert words in row["details"] if words else not row["details"]


def test_the_opset_is_that_of_the_nodes_domain(run):
    reordered = single("Relu(x)")
    reordered.opset_import.insert(0, type(reordered.opset_import[0])(domain="ai.onnx.ml", version=3))
    assert run(reordered).verdicts == ["True"]


def test_equal_nodes_with_other_constants_are_judged_apart(run):
    assert run(model(PAD.format())).verdicts == ["True", "Unknown", "True"]


def test_equal_nodes_with_other_sizes_are_judged_apart(run):
    ends = "(float[1,1,8,8] x, float[1,1,8,5000] wide, float[1,1,3,3] w) => (float[?,?,?,?] y)"
    assert run(model(ends + "{ a = Conv(x, w) y = Conv(wide, w) }")).verdicts == ["True", "Unknown"]


def test_an_engine_from_a_table_is_marked_as_a_prediction(run):
    result = run(model("(double[4] x) => (double[4] y) { a = Abs(x) y = Identity(a) }"))
    assert result.column("engine") == ["AICPU (predicted)", "UNKNOWN"]
    assert result.column("op_name") == ["", ""]
    assert "MulanPSL-2.0" in result.text


def test_a_caffe_net_gets_all_three_checks(run):
    net = """layer { name: "data" type: "Input" top: "data" input_param { shape { dim: 1 dim: 3 dim: 8 dim: 8 } } }
    layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
            convolution_param { num_output: 2 kernel_size: 3 } }
    layer { name: "sizeless" type: "Convolution" bottom: "data" top: "b" convolution_param { num_output: 2 } }
    layer { name: "lonely" type: "Eltwise" bottom: "conv" top: "c" }
    layer { name: "lost" type: "ReLU" bottom: "nowhere" top: "d" }
    layer { name: "script" type: "Python" bottom: "conv" top: "e" }"""
    result = run(("net.prototxt", net), "--framework", "0")
    assert result.column("op_type") == ["Conv2D", "Conv2D", "Eltwise", "LeakyRelu", ""]
    assert result.column("details") == [
        "",
        "Convolution needs kernel_size or kernel_h.",
        "Eltwise cannot have 1 as its number of bottoms.",
        "input nowhere is empty.",
        "Op is unsupported.",
    ]
    assert "tensorrt-10.15 takes ONNX" in run(("net.prototxt", net), "--target", "tensorrt").error


def test_a_tensorflow_graph_is_checked_with_its_functions(run):
    graph = """node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
    node { name: "sum" op: "AddV2" input: "x" input: "nowhere" }
    node { name: "call" op: "PartitionedCall" input: "x" attr { key: "f" value { func { name: "inner" } } } }
    node { name: "wait" op: "NoOp" input: "^call" }
    library { function {
        signature { name: "inner" input_arg { name: "a" type: DT_FLOAT } output_arg { name: "b" type: DT_FLOAT } }
        node_def { name: "script" op: "PyFuncStateless" input: "a" }
        ret { key: "b" value: "script:output:0" } } }"""
    result = run(("graph.pbtxt", graph))
    assert result.column("ori_op_name") == ["sum", "call", "script", "wait"]
    assert result.verdicts == ["False", "True", "False", "True"]
    assert "script in inner" in result.text
