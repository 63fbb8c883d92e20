"""A toolkit made of a stand-in for atc and small operator stores."""

import json
import os
import sys
import time
from pathlib import Path

import pytest
from support_models import SAMPLES, model, needs_samples, single

pytestmark = pytest.mark.skipif(os.name != "posix", reason="CANN runs on Linux")

STAND_IN = """#!{python} -IS
import json, os, shutil, subprocess, sys, time
plan = json.load(open({plan!r}))
options = dict(argument.split("=", 1) for argument in sys.argv[1:])
print(json.dumps(options), file=open({plan!r} + ".calls", "a"))
open("fusion_result.json", "w").close()
if "--json" in options:
    if plan["listing"]:
        shutil.copy(plan["listing"], options["--json"])
print(plan["output"], flush=True)
print("a warning", file=sys.stderr, flush=True)
if plan["end"] == "crash":
    os.kill(os.getpid(), 9)
if plan["end"] == "hang":
    worker = subprocess.Popen([sys.executable, "-IS", "-c", "import time; time.sleep(60)"])
    print(worker.pid, file=open({plan!r} + ".worker", "w"), flush=True)
    time.sleep(60)
sys.exit(0 if "run success" in plan["output"] else 255)
"""
NET = """(float[1,1,4,4] x, float[1,1,1,1] w) => (float[?,?,?,?] y) {{
    [Conv_52] a = {0}(x, w) [LeakyRelu_54] b = LeakyRelu(a) [Conv_112] c = {0}(b, w) [Conv_7] y = {0}(c, w) }}"""


@pytest.fixture
def atc(tmp_path):
    def install(output="ATC run success", listing=None, end=""):
        program, plan = tmp_path / "bin" / "atc", tmp_path / "plan"
        program.parent.mkdir(exist_ok=True)
        plan.write_text(json.dumps({"output": output, "listing": listing and str(listing), "end": end}))
        program.write_text(STAND_IN.format(python=sys.executable, plan=str(plan)))
        program.chmod(0o755)
        return tmp_path / "plan.calls"

    return install


def operator(name, kind, library, origins=()):
    settings = {"_ge_attr_op_kernel_lib_name": {"s": library}, "_datadump_original_op_names": {"list": {"s": origins}}}
    return {"name": name, "type": kind, "attr": [{"key": key, "value": value} for key, value in settings.items()]}


def test_a_compilation_gives_names_types_and_engines(run, atc, tmp_path):
    operators = [
        operator("fused", "Conv2D", "AIcoreEngine", ["Conv_52", "LeakyRelu_54"]),
        operator("layout", "TransData", "AIcoreEngine", ["Conv_52"]),
        operator("Conv_112", "Conv2D", "aicpu_ascend_kernel"),
    ]
    (tmp_path / "listing").write_text(json.dumps({"graph": [{"op": operators}]}))
    calls = atc(listing=tmp_path / "listing")
    result = run(model(NET.format("Conv"), opset=21), "-soc", "ascend310p3", "--input-shape", "x:1,4;w:1")
    assert result.verdicts == ["True"] * 4
    assert result.column("op_name") == ["fused", "fused", "Conv_112", ""]
    assert result.column("engine") == ["AICORE", "AICORE", "AICPU", "UNKNOWN"]
    assert "A compilation with" in result.text
    first = json.loads(calls.read_text().splitlines()[0])
    assert (first["--framework"], first["--soc_version"]) == ("5", "Ascend310P3")
    assert first["--input_shape"] == "x:1,4;w:1"
    assert first["--model"] == str(tmp_path / "model.onnx")
    assert not list(tmp_path.rglob("fusion_result.json"))


def test_a_compilation_counts_even_if_its_listing_is_missing(run, atc):
    atc()
    result = run(single("Relu(x)", opset=21))
    assert result.verdicts == ["True"]
    assert "converted names are not known" in result.text


@pytest.mark.parametrize(
    ("line", "blamed"),
    [
        ("E19010: No parser is registered for Op [Conv_52, optype [ai.onnx::11::Conv]].", [0, 2, 3]),
        ("E76002: No ONNX parser is registered for optype [ai.onnx::11::Conv].", [0, 2, 3]),
        (
            "EZ3003: No supported Ops kernel and engine are found for [Conv_112], optype [Conv].\n"
            "EZ3002: Optype [Conv] of Ops kernel [AIcoreEngine] is unsupported.",
            [2],
        ),
        ("EZ0501: IR for Op [Conv_112, optype [Conv2D]], is not registered.", [2]),
        ("EZ3002: Optype [LeakyRelu] of Ops kernel [AIcoreEngine] is unsupported.", [1]),
        (
            "EZ3003: No supported Ops kernel and engine are found for "
            "[PartitionedCall_Conv_7_Conv2D_9], optype [Conv2D].",
            [3],
        ),
        ("E10001: Something else.", []),
    ],
)
def test_a_failure_blames_the_operators_that_it_names(run, atc, line, blamed):
    atc(line)
    result = run(model(NET.format("Conv"), opset=11))
    assert [index for index, verdict in enumerate(result.verdicts) if verdict != "True"] == blamed
    assert all(line[:6] in result.column("details")[index] for index in blamed)
    assert f"did not compile: atc failed with {line[:6]}" in result.text


def test_a_kernel_that_refuses_one_form_of_an_operator_does_not_condemn_the_others(run, atc):
    atc("EZ3002: Optype [LeakyRelu] of Ops kernel [AIcoreEngine] is unsupported.")
    result = run(model(NET.format("Conv").replace("y = Conv(c, w)", "y = LeakyRelu <alpha = 0.3> (c)"), opset=11))
    assert result.verdicts == ["True", "Unknown", "True", "Unknown"]


def test_a_crash_falls_back_on_the_tables_and_says_so(run, atc):
    atc("ATC start working now", end="crash")
    result = run(single("Relu(x)", opset=21))
    assert (result.status, result.verdicts) == (0, ["Unknown"])
    assert "crashed with signal 9" in result.text


def test_a_hang_is_stopped_with_all_its_processes(run, atc, tmp_path):
    atc("ATC start working now", end="hang")
    result = run(single("Relu(x)"), "--atc-timeout", 2)
    assert result.verdicts == ["True"]
    assert "stopped after 2 s" in result.text
    state = Path("/proc", (tmp_path / "plan.worker").read_text().strip(), "stat")
    time.sleep(0.3)
    assert not state.exists() or state.read_text().split()[2] == "Z"


def test_atc_is_left_alone_on_request_and_for_a_net_without_weights(run, atc, tmp_path):
    calls = atc()
    net = ("net.prototxt", 'input: "x" layer { name: "relu" type: "ReLU" bottom: "x" top: "y" }')
    assert run(single("Relu(x)", opset=21), "--no-atc").verdicts == ["Unknown"]
    assert "give them with -w" in run(net).text
    assert not calls.exists()
    (tmp_path / "a b;c.caffemodel").touch()
    run(net, "-w", "a b;c.caffemodel")
    assert json.loads(calls.read_text().splitlines()[0])["--weight"] == str(tmp_path / "a b;c.caffemodel")


@needs_samples
def test_a_real_listing_is_read(run, atc):
    atc(listing=SAMPLES / "msit" / "test.om.json")
    result = run(SAMPLES / "msit" / "doc_example.onnx")
    assert result.verdicts == ["True"] * 8
    converted = [(row["op_name"], row["op_type"], row["engine"]) for row in result.sheet()]
    assert converted[2:4] == [("Pad_49", "PadV3", "AICORE"), ("PartitionedCall_Conv_52_Conv2D_12", "Conv2D", "AICORE")]
    assert converted[6] == ("BatchNormalization_60_BNInferenceD", "BNInferenceD", "AICORE")


@needs_samples
@pytest.mark.parametrize(
    ("code", "op", "blamed"),
    [
        ("e19010", "Convx", [0, 2, 3]),
        ("ez9010", "Convx", [0, 2, 3]),
        ("ez3002", "Convx", [0, 2, 3]),
        ("ez0501", "Conv", [0, 2]),
        ("ez3003", "Conv", [0, 2]),
        ("unknown", "Conv", []),
    ],
)
def test_real_failures_are_read(run, atc, code, op, blamed):
    atc((SAMPLES / "msit" / f"atc_err_{code}.txt").read_text())
    result = run(model(NET.format(op), opset=11))
    assert [index for index, details in enumerate(result.column("details")) if code.upper() in details] == blamed
    assert [index for index, verdict in enumerate(result.verdicts) if verdict == "False"] == blamed
    assert "did not compile" in result.text


@pytest.fixture
def stores(tmp_path, monkeypatch):
    home = tmp_path / "toolkit"
    core = "opp/built-in/op_impl/ai_core/tbe/config/{0}/aic-{0}-ops-info.json"
    files = {
        core.format("ascend310p"): {
            "Abs": {"input0": {"dtype": "float,int32"}},
            "ExpD": {"input0": {"dtype": "float16"}},
        },
        core.format("ascend910b"): {"Tanh": {"input0": {"dtype": "float"}}},
        "opp/built-in/op_impl/aicpu/tf_kernel/config/tf_kernel.json": {
            "Abs": {"input0": {"type": "DT_FLOAT,DT_DOUBLE"}}
        },
        "opp/built-in/op_proto/inc/math.h": "REG_OP(Tanh) REG_OP(Softsign)",
        "x86_64-linux/data/platform_config/Ascend310P9.ini": "[version]\r\nShort_SoC_version=Ascend310P\r\n",
    }
    for name, content in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(content if isinstance(content, str) else json.dumps(content))
    monkeypatch.setenv("ASCEND_TOOLKIT_HOME", str(home))
    return home / core.format("ascend310p")


VARIED = """(float[2] x, double[2] d, int8[2] i) => (float[2] y) {
    a = Abs(x) b = Abs(d) c = Abs(i) e = Exp(x) f = Tanh(x) g = Softsign(x) y = Identity(x) }"""


def test_the_stores_answer_for_the_chips_family(run, stores):
    result = run(model(VARIED), "-soc", "Ascend310P9")
    assert result.verdicts == ["True", "True", "Unknown", "True", "False", "Unknown", "True"]
    assert result.column("engine")[:2] == ["AICORE (predicted)", "AICPU (predicted)"]
    assert "lower float32" in result.column("details")[3]
    assert "operator stores for Ascend310P" in result.text
    assert run(model(VARIED), "-soc", "Ascend910B3").verdicts[3:5] == ["False", "True"]


def test_missing_or_damaged_stores_fall_back_on_the_tables(run, stores):
    assert "no operator store for Ascend910." in run(single("Tanh(x)"), "-soc", "Ascend910B").text
    stores.write_text("{")
    result = run(single("Tanh(x)"), "-soc", "Ascend310P3")
    assert result.verdicts == ["True"]
    assert "cannot be read" in result.text
