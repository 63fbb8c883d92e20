import os
import pickle
import subprocess
import sys

import onnx
import pytest
from small_models import CAFFE, GRAPH_DEF, ONNX_TEXT, OPENVINO, RELAY, binary_graph_def, caffemodel, tflite_model

import layerglass
from layerglass import LayerglassError

MODELS = [
    ("onnx", onnx.parser.parse_model(ONNX_TEXT)),
    ("onnx", str(onnx.parser.parse_model(ONNX_TEXT))),
    ("caffe", CAFFE),
    ("caffe", "# node { op: 'x' } ir_version: 3\n" + CAFFE),
    ("caffe", caffemodel()),
    ("tensorflow", GRAPH_DEF),
    ("tensorflow", binary_graph_def()),
    ("tflite", tflite_model()),
    ("openvino", OPENVINO),
    ("relay", RELAY),
]


@pytest.mark.parametrize("name", ["model", "model.pb", "model.pbtxt", "model.prototxt", "MODEL.ONNX"])
@pytest.mark.parametrize(("expected", "content"), MODELS, ids=range(len(MODELS)))
def test_contents_decide_the_format(opened, name, expected, content):
    assert opened(name, content).format == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.onnx", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.prototxt", CAFFE.encode("utf-16"), "save it as UTF-8"),
        ("m.prototxt", CAFFE.replace("tiny", "café").encode("latin-1"), "save it as UTF-8"),
        ("notes.txt", "hello", "in no known format"),
    ],
    ids=["lfs", "utf-16", "latin-1", "unknown"],
)
def test_common_mistakes_are_named(opened, name, content, cause):
    with pytest.raises(LayerglassError, match=cause):
        opened(name, content)


def test_a_missing_file_and_a_folder_with_no_model_are_named(tmp_path):
    with pytest.raises(LayerglassError, match="no such file"):
        layerglass.open_graph(tmp_path / "absent.onnx")
    with pytest.raises(LayerglassError, match="name the model's file"):
        layerglass.open_graph(tmp_path)


def test_a_pickle_is_never_loaded(opened, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "loaded"),)

    with pytest.raises(LayerglassError, match="a pickle"):
        opened("model.pt", pickle.dumps(MakesAFolder()))
    assert not (tmp_path / "loaded").exists()


def test_the_documented_reader_plugs_in_and_a_broken_one_costs_only_a_warning(saved, pytestconfig):
    manual = (pytestconfig.rootpath / "docs/reference/extending.md").read_text(encoding="utf-8")
    page = manual.partition("## A format")[2]
    folder = saved("chain_format.py", page.partition("```python")[2].partition("```")[0]).parent
    saved("chain-1.dist-info/METADATA", "Name: chain\nVersion: 1\n")
    saved("chain-1.dist-info/entry_points.txt", "[layerglass.readers]\nchain = chain_format:READER\nbad = absent:X\n")
    command = [sys.executable, "-m", "layerglass", "summary", saved("m.chain", "Conv Relu Conv"), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, check=True)
    assert '"format": "chain"' in done.stdout
    assert '"ops": {"Conv": 2, "Relu": 1}' in done.stdout
    assert "the reader 'bad' is skipped" in done.stderr
