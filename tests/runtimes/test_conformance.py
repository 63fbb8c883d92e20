"""Every runtime passes one suite, and the suite fails a runtime that breaks the interface."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import zoo

import layerglass
from layerglass.runtimes import Model, Op, OperatorTable, Runtime, capture, onnx, registry
from layerglass.runtimes import torch as pytorch
from layerglass.runtimes.conformance import RuntimeConformance
from layerglass.runtimes.torch.model import TorchModel


class Case(RuntimeConformance):
    @pytest.fixture(autouse=True, params=["vit", "encoder", "cnn"])
    def _model(self, request, tmp_path):
        self.module, self.inputs = zoo.build(request.param)
        self.folder = tmp_path

    def example(self):
        return self.named, self.inputs


class TestPyTorch(Case):
    runtime = pytorch.RUNTIME
    named = property(lambda self: self.module)


class TestOnnxRuntime(Case):
    runtime = onnx.RUNTIME

    @functools.cached_property
    def named(self):
        return zoo.export(self.module, self.inputs, self.folder / "m.onnx")


class TestCapture(Case):
    runtime = capture.RUNTIME

    @functools.cached_property
    def named(self):
        with layerglass.capture(self.module, self.folder), torch.no_grad():
            self.module(**self.inputs)
        return self.folder


class Boxed:
    def __init__(self, module, scale=1.0, kernels=True):
        self.module, self.scale, self.kernels = module, scale, kernels


class Plain(Model):
    """A third party's runtime with no optional ability. `scale` makes its deployed run differ from its trace."""

    def __init__(self, boxed):
        super().__init__("boxed")
        self._inner, self._boxed = TorchModel(boxed.module, "boxed"), boxed

    def input_specs(self):
        return self._inner.input_specs()

    def run(self, feeds):
        return {name: x * self._boxed.scale for name, x in self._inner.run(feeds).items()}

    def trace(self, feeds, keep_all):
        trace = self._inner.trace(feeds, keep_all)
        if not self._boxed.kernels:
            flow = layerglass.runtimes.dataflow.Dataflow(self, feeds, keep_all, trace)
            for value in range(len(flow.values)):
                trace.store.put(value, flow.tensor(value))
            trace.kernels = [None] * len(trace.kernels)
        return trace


PLAIN = Runtime("plain", lambda thing: isinstance(thing, Boxed), lambda boxed, _: Plain(boxed))


@pytest.fixture
def plain(monkeypatch):
    found = [PLAIN, *registry.runtimes()]
    monkeypatch.setattr(registry, "installed", lambda *_: found)


def test_a_trace_that_is_not_the_deployed_run_fails_the_suite_and_never_passes_diff(plain):
    model, inputs = zoo.build("mlp")
    suite = RuntimeConformance()
    suite.example = lambda: (Boxed(model, 1.01), inputs)
    with pytest.raises(AssertionError, match="is off by"):
        suite.test_the_trace_gives_the_outputs_of_the_run_as_deployed()
    assert layerglass.diff(model, Boxed(model), inputs).verdict == "match"
    for kernels in (True, False):
        report = layerglass.diff(model, Boxed(model, 1.01, kernels), inputs)
        assert (report.verdict, report.output_error) == ("inconclusive", pytest.approx(0.01, rel=1e-3))


def test_a_layer_without_a_canonical_operator_fails_the_suite(plain, monkeypatch):
    monkeypatch.setattr(OperatorTable, "canonical", lambda *_: Op.OTHER)
    model, inputs = zoo.build("mlp")
    suite = RuntimeConformance()
    suite.example = lambda: (Boxed(model), inputs)
    with pytest.raises(AssertionError, match="addmm has no canonical operator"):
        suite.test_steps_with_weights_have_canonical_operators()


@pytest.mark.parametrize("name", ["mlp", "moe"])
def test_where_the_suspect_cannot_run_again_the_cause_is_proven_on_the_golden(plain, name):
    (golden, inputs), (suspect, _) = zoo.build(name), zoo.build(name)
    zoo.change(suspect, weight := {"mlp": "3.weight", "moe": "blocks.0.attention.out.weight"}[name], torch.t)
    report = layerglass.diff(golden, Boxed(suspect, kernels=False), inputs)
    assert zoo.modules(report) == [weight.removesuffix(".weight")]
    assert (report.proof.side, report.proof.complete, "transposed" in report.culprits[0].cause.text) == (
        "golden",
        True,
        True,
    )
    assert report.proof.output_error < 1e-5 < 0.01 < report.output_error


def test_a_proof_on_the_golden_shows_when_a_cause_is_not_the_whole_story(plain):
    (golden, inputs), (suspect, _) = zoo.build("mlp"), zoo.build("mlp")
    zoo.change(suspect, "3.weight", torch.t)
    zoo.change(suspect, "9.bias", lambda bias: bias * 1.1)
    report = layerglass.diff(golden, Boxed(suspect, kernels=False), inputs, tolerance=0.05)
    assert (zoo.modules(report), report.proof.complete) == (["3"], False)


def test_a_missing_ability_is_named(plain, tmp_path):
    (golden, inputs), (suspect, _) = zoo.build("mlp"), zoo.build("mlp")
    with pytest.raises(layerglass.LayerglassError, match="boxed: its runtime has no backward pass"):
        layerglass.diff(golden, Boxed(suspect), inputs, backward=True)
    with pytest.raises(layerglass.LayerglassError, match="runs in plain, which takes no --suspect-dtype"):
        layerglass.diff(golden, Boxed(suspect), inputs, suspect_dtype="float16")
    with pytest.raises(layerglass.LayerglassError, match="its steps cannot run again"):
        layerglass.diff(Boxed(golden, kernels=False), suspect, inputs)
    zoo.change(suspect, "3.weight", torch.t)
    notes = layerglass.diff(golden, Boxed(suspect), inputs, repro=tmp_path / "bug").notes
    assert notes == ["Culprit 1 has no reproducer: the suspect's runtime cannot write one."]


def test_the_example_runtime_works_as_a_package_of_its_own(tmp_path):
    source = shutil.copytree(Path(__file__).parents[2] / "examples" / "numpy_runtime", tmp_path / "source")
    install = ["pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", source]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    tests = shutil.move(source / "test_numpy_runtime.py", tmp_path)
    paths = os.pathsep.join([str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", tests],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, " passed" in done.stdout) == (0, True), done.stdout
