import contextlib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support_models import model, single

from layerglass.base.processes import CrashError, Worker
from layerglass.formats.onnx import native
from layerglass.formats.onnx.model import open_file
from layerglass.op_support.answers import Verdict
from layerglass.op_support.ascend.target import Settings
from layerglass.op_support.judging import judge
from layerglass.op_support.onnx.source import OnnxSource
from layerglass.op_support.survey import Survey
from layerglass.op_support.targets.names import find_target

PACKAGED = sorted((Path(onnx.__file__).parent / "backend" / "test" / "data").glob("[ls]*/**/*.onnx"))


@pytest.fixture(scope="module")
def worker():
    with contextlib.closing(Worker()) as shared:
        yield shared


def opens(path):
    options = ort.SessionOptions()
    options.log_severity_level, options.graph_optimization_level = 4, ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:
        if "locale" in str(error) or "IR version" in str(error):
            pytest.skip("the session fails for a reason other than its operators")
        return False
    return True


def verdict_by_operators(path, worker):
    """Without the session for the whole model, which would agree by construction."""
    source = OnnxSource(open_file(path), worker)
    answers = judge(Survey(source.graph, source, ()), find_target("cpu", Settings(), worker))
    return min(answer.verdict for answer in answers.values())


@pytest.mark.parametrize("path", PACKAGED, ids=lambda path: path.parent.name if path.stem == "model" else path.stem)
def test_the_operators_answers_agree_with_a_session_on_onnxs_models(path, worker):
    assert verdict_by_operators(path, worker) == (Verdict.SUPPORTED if opens(path) else Verdict.UNSUPPORTED)


def test_they_agree_on_missing_dtypes_and_operators(tmp_path, worker):
    seen = set()
    for op in ("Relu(x)", "Erf(x)", "Add(x, x)", "Tan(x)", "HardSwish(x)", "Mish(x)", "GlobalLpPool(x)", "Odd(x)"):
        for dtype in ("float", "double", "float16", "bfloat16", "int16", "uint64"):
            onnx.save(single(op, dtype, opset=18), path := tmp_path / f"{op}{dtype}.onnx")
            seen.add(expected := Verdict.SUPPORTED if opens(path) else Verdict.UNSUPPORTED)
            assert verdict_by_operators(path, worker) == expected, (op, dtype)
    assert len(seen) == 2


def test_only_the_operator_without_a_kernel_is_blamed(run):
    mixed = model(
        """(bfloat16[4] h, bool c) => (float[N] y) {
        a = Tan(h) b = Cast<to = 1>(a) s = SequenceConstruct(b, b) j = ConcatFromSequence<axis = 0>(s)
        y = If(c) <then_branch = yes () => (float[N] t) { t = Concat<axis = 0>(j, w) },
                   else_branch = no () => (float[N] e) { e = Neg(j) }> }""",
        opset=22,
    )
    mixed.graph.node[-1].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(np.ones(9999, "float32"), "w"))
    result = run(mixed, "--target", "CPUExecutionProvider")
    assert result.verdicts == ["False", *["True"] * 6]
    assert "float32 instead of bfloat16" in result.text


def test_the_runtime_has_the_last_word_on_its_own_operators(run):
    fused = model("(float[4] x) => (float[4] y) { a = com.microsoft.Gelu(x) y = Relu(a) }", 17, ', "com.microsoft" : 1')
    assert run(fused, "--target", "cpu").verdicts == ["True", "True"]


@pytest.mark.skipif("AzureExecutionProvider" not in ort.get_available_providers(), reason="needs a second provider")
@pytest.mark.skipif(not hasattr(ort.InferenceSession, "get_provider_graph_assignment_info"), reason="it does not tell")
def test_what_a_provider_leaves_to_the_cpu_is_unsupported(run):
    result = run(model("(float[4] x) => (float[4] y) { [named] a = Tanh(x) y = Neg(a) }"), "--target", "ort:azure")
    assert result.column("details") == ["AzureExecutionProvider leaves it to the CPU."] * 2


def test_a_crash_of_the_library_costs_one_answer(worker):
    worker.start().kill()
    with pytest.raises(CrashError):
        worker.call(native.newest_opsets)
    assert worker.call(native.newest_opsets)[""] == onnx.defs.onnx_opset_version()
