"""What keeps the way to the first picture short."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import layerglass
from layerglass.graph.literals import literal_in

FIRST_PICTURE = """
import sys
from layerglass.viewer.server import Viewer, workspace_of

assert "flask" not in sys.modules
from requests_to import Client

client = Client(Viewer(workspace_of((sys.argv[1],))))
opened = client.get("graphs/sheet", file="stack.onnx")["trees"][0]["opened"]
assert client.get("graphs/scene", file="stack.onnx", open=".".join(map(str, opened)))["boxes"]
assert not {"numpy", "onnx", "rich"} & sys.modules.keys()
"""


def test_it_listens_without_flask_and_draws_a_model_without_numpy(model, request):
    subprocess.run([sys.executable, "-c", FIRST_PICTURE, model], cwd=request.path.parent, check=True, timeout=120)


SIGNALLED_IN_A_FINALIZER = """
import signal, sys, weakref
from layerglass.cli import main
from layerglass.viewer.server import Viewer

# Python drops what a finalizer raises, and every import ends with one.
Viewer.open_browser = lambda viewer: weakref.finalize(set(), signal.raise_signal, signal.Signals[sys.argv[2]])
main(["view", sys.argv[1]])
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_during_the_start_stops_it(model, name):
    ended = subprocess.run(
        [sys.executable, "-c", SIGNALLED_IN_A_FINALIZER, model, name], capture_output=True, text=True, timeout=30
    )
    assert (ended.returncode, "Traceback" in ended.stderr) == (0, False)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int64", "int32", "int8", "uint8", "bool"])
def test_a_literal_is_the_same_as_its_array_however_it_is_stored(tmp_path, dtype):
    arrays = [
        np.full(shape, -2.5).astype("int8" if "int" in dtype else dtype).astype(dtype) for shape in ((), (1,), (1, 1))
    ]
    arrays += [np.array([3, -1, 0], dtype)] if dtype in ("int64", "int32") else []
    tensors = [numpy_helper.from_array(array, f"raw{n}") for n, array in enumerate(arrays)]
    tensors += [
        helper.make_tensor(f"listed{n}", tensors[0].data_type, a.shape, a.ravel()) for n, a in enumerate(arrays)
    ]
    graph = helper.make_graph([], "g", [], [helper.make_empty_tensor_value_info("raw0")], tensors)
    onnx.save(helper.make_model(graph), tmp_path / "literals.onnx")
    found = [literal_in(value) for value in layerglass.open_graph(tmp_path / "literals.onnx").values]
    assert repr(found) == repr([array.tolist() for array in arrays * 2])
