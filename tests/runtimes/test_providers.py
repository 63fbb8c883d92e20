"""ONNX Runtime's providers for devices. The stand-ins run on the CPU, and refuse or round as the real ones do."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import zoo

import layerglass
from layerglass.runtimes.onnx import builds
from layerglass.runtimes.onnx.providers import CANN, CPU, CUDA, TENSORRT, providers_for

_Session = ort.InferenceSession
NETWORK = """net (float[4, 6, 32] x) => (float[4, 32, 6] y) {
    a = MatMul(x, u)  b = Tanh(a)  c = Mul(b, gain)  d = MatMul(c, v)
    e = Softmax(d)  y = Transpose <perm = [0, 2, 1]> (e) }"""
INPUTS = {"x": zoo.normal(4, 6, 32, seed=3) * 3}


def network(path, gain=2.0, factor=1.0):
    weights = {"u": zoo.normal(32, 32), "v": zoo.normal(32, 32, seed=1) * np.float32(factor)}
    return zoo.write_onnx(path, NETWORK, gain=np.array(gain, np.float32), **weights)


class Compiling(_Session):
    fused_error = 0.0

    def __init__(self, model, options, providers, **settings):
        self._asked = providers
        graph = (onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)).graph
        self._is_whole = len(graph.node) > 1
        if providers[0] == TENSORRT and not all(x.type.tensor_type.HasField("shape") for x in graph.input):
            raise RuntimeError("TensorRT input has no shape specified")
        if providers[0] != CPU and options.optimized_model_filepath:
            raise RuntimeError("Unable to serialize model as it contains compiled nodes")
        super().__init__(model, options, [CPU], **settings)

    def get_providers(self):
        return self._asked

    def run(self, names, feeds):
        def rounded(x):
            is_narrowed = self._asked[0] == CANN and x.dtype == np.float32
            with np.errstate(over="ignore"):
                return np.asarray(x.astype(np.float16).astype(np.float32)) if is_narrowed else x

        results = [rounded(x) for x in super().run(names, {name: rounded(x) for name, x in feeds.items()})]
        return [x * (1 + self.fused_error) for x in results] if self._is_whole and self._asked[0] != CPU else results


@pytest.fixture
def devices(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [TENSORRT, CUDA, CANN, CPU])
    monkeypatch.setattr(ort, "InferenceSession", Compiling)


def test_what_tensorrt_cannot_take_stays_on_the_gpu(devices):
    assert providers_for("tensorrt") == [TENSORRT, CUDA, CPU]


@pytest.mark.parametrize(("provider", "verdict"), [("tensorrt", "match"), ("cann", "noise")])
def test_a_healthy_model_is_cleared_and_a_wrong_weight_is_found(devices, tmp_path, provider, verdict):
    golden, wrong = network(tmp_path / "golden.onnx"), network(tmp_path / "wrong.onnx", factor=1.03)
    report = layerglass.diff(golden, golden, INPUTS, suspect_provider=provider)
    assert report.verdict == verdict, str(report)
    assert zoo.nodes(layerglass.diff(golden, wrong, INPUTS, suspect_provider=provider)) == ["d"]


def test_a_float32_step_that_overflows_in_canns_float16_is_named(devices, tmp_path):
    path = zoo.write_onnx(
        tmp_path / "m.onnx", "net (float[4, 6, 32] x) => (float[4, 6, 32] y) { a = Mul(x, x)  y = Sqrt(a) }"
    )
    report = layerglass.diff(path, path, {"x": INPUTS["x"] * 1000}, suspect_provider="cann")
    assert zoo.nodes(report) == ["a"]
    assert report.culprits[0].precision == "float16"


@pytest.mark.parametrize("provider", ["tensorrt", "cann"])
def test_a_fault_in_a_compiled_graph_does_not_pass(devices, tmp_path, monkeypatch, provider):
    monkeypatch.setattr(Compiling, "fused_error", 0.1)
    path = network(tmp_path / "m.onnx")
    report = layerglass.diff(path, path, INPUTS, suspect_provider=provider)
    assert report.verdict == "inconclusive", str(report)
    assert sum("compiles the graph" in note for note in report.notes) == 1


def test_a_provider_without_its_libraries_is_named(devices, tmp_path, monkeypatch):
    def start(model, options, providers, **settings):
        if providers[0] == CANN:
            raise RuntimeError("onnxruntime::python::CreateExecutionProviderFactoryInstance failed")
        return _Session(model, options, providers, **settings)

    monkeypatch.setattr(ort, "InferenceSession", start)
    path = network(tmp_path / "m.onnx")
    with pytest.raises(layerglass.LayerglassError, match=f"^{CANN} did not start; check its drivers"):
        layerglass.diff(path, path, INPUTS, suspect_provider="cann")


def describe_package(folder, name, owns):
    (info := folder / f"{name.replace('-', '_')}-1.23.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.23.0\n")
    (info / "RECORD").write_text(f"{owns}/__init__.py,,\n")


REPAIR = "pip uninstall -y onnxruntime && pip install --force-reinstall --no-deps onnxruntime-gpu==1.23.0"


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(ort.__spec__, "origin", str(tmp_path / "onnxruntime" / "__init__.py"))
    describe_package(tmp_path, "onnxruntime", "onnxruntime")
    builds._installed.cache_clear()
    yield tmp_path
    builds._installed.cache_clear()


def test_two_builds_get_the_command_that_repairs_them(site):
    describe_package(site, "onnxruntime-gpu", "onnxruntime")
    path = network(site / "m.onnx")
    with pytest.raises(layerglass.LayerglassError, match=REPAIR):
        layerglass.diff(path, path, INPUTS, suspect_provider="cuda")
    assert sum(note.endswith(REPAIR) for note in layerglass.diff(path, path, INPUTS).notes) == 1


def test_a_package_with_a_folder_of_its_own_is_no_build(site):
    describe_package(site, "onnxruntime-genai", "onnxruntime_genai")
    assert builds.clash() is None


@pytest.mark.slow
def test_a_build_that_lost_its_files_is_told_how_to_get_them_back(tmp_path):
    (tmp_path / "onnxruntime").mkdir()
    (tmp_path / "onnxruntime" / "__init__.py").touch()
    describe_package(tmp_path, "onnxruntime-cann", "onnxruntime")
    path = network(Path(tmp_path, "m.onnx"))
    command, environment = [sys.executable, "-m", "layerglass", "diff", path, path], {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.strip().endswith("run: pip install --force-reinstall --no-deps onnxruntime-cann==1.23.0")
