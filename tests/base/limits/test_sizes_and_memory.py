import json
import os
import subprocess
import sys
from itertools import pairwise

import numpy as np
import onnx
import pyarrow as pa
import pytest
import torch
from click.testing import CliRunner
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

import layerglass
from layerglass import LayerglassError
from layerglass.base import limits
from layerglass.cli import main
from layerglass.formats.msprobe.tensors import read_tensor
from layerglass.locating.recorded.mapping import read_overrides
from layerglass.op_support.targets.custom import read_table
from layerglass.runtimes.onnx import model as onnx_runner

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")


def saved(path, nodes, shape, **weights):
    ends = [make_tensor_value_info("x", 1, shape)], [make_tensor_value_info(nodes[-1].output[0], 1, None)]
    graph = make_graph(nodes, "g", *ends, [onnx.numpy_helper.from_array(w, name) for name, w in weights.items()])
    onnx.save(make_model(graph, opset_imports=[make_opsetid("", 17)], ir_version=8), path)
    return path


def sparse(path, start, size):
    path.write_bytes(start.ljust(2**16))
    os.truncate(path, size)
    return path


def capped(*arguments, megabytes=1500):
    command = ["sh", "-c", f'ulimit -v {megabytes * 1024}; exec "$@"', "sh", sys.executable, "-m", "layerglass"]
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=120, check=False)


@on_linux
@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("net.prototxt", b"layer { }"),
        ("model.relay", b"def @main"),
        ("report.json", b'{"format": "layerglass-report"'),
        ("profile.json", b'{"format": "layerglass-profile"'),
        ("dump.json", b"{"),
        ("graph.vis", b"{"),
    ],
)
def test_a_document_over_the_limit_is_refused_unread(tmp_path, name, start):
    result = capped("summary", sparse(tmp_path / name, start, limits.LARGEST_DOCUMENT + 1))
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "over the limit of 16,384 MiB" in result.stderr


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("map.yaml", lambda path: read_overrides([path])),
        ("table.csv", read_table),
        ("model.safetensors.index.json", layerglass.open_graph),
    ],
)
def test_a_table_over_the_limit_is_refused(tmp_path, name, read):
    with pytest.raises(LayerglassError, match="over the limit of 64 MiB"):
        read(sparse(tmp_path / name, b'{"weight_map"', limits.LARGEST_TABLE + 1))


@on_linux
def test_a_stream_without_an_end_is_refused():
    with pytest.raises(LayerglassError, match="for a pipe"):
        read_overrides(["/dev/zero"])


@on_linux
@pytest.mark.parametrize("cause", ["a file to read", "a file to map", "ONNX Runtime", "PyTorch"])
def test_running_out_of_memory_ends_in_one_line(tmp_path, cause):
    if cause == "a file to read":
        arguments = ["summary", sparse(tmp_path / "net.prototxt", b"layer { }", 2**32)]
    elif cause == "a file to map":
        arguments = ["summary", sparse(tmp_path / "model.onnx", b"\x08\x08", 2**32)]
    elif cause == "ONNX Runtime":
        model = saved(tmp_path / "a.onnx", [make_node("Expand", ["x", "n"], ["y"])], [1], n=np.array([2**31]))
        arguments = ["diff", model, model]
    else:
        (tmp_path / "net.py").write_text("import torch\ndef net():\n    return torch.nn.Linear(2**16, 2**16)\n")
        arguments = ["diff", f"{tmp_path}/net.py:net", f"{tmp_path}/net.py:net"]
    result = capped(*arguments, megabytes=3000)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert result.stderr.startswith("layerglass: out of memory (")


def test_a_name_that_speaks_of_memory_is_no_lack_of_it():
    error = LayerglassError("out of memory.onnx: no such file")
    error.__cause__ = FileNotFoundError(2, "No such file", "out of memory.onnx")
    assert limits.lack_of_memory(error) is None


def test_a_session_that_finds_no_memory_does_not_blame_the_optimizer(tmp_path, monkeypatch):
    def refuse(*_):
        raise RuntimeError("Exception during initialization: std::bad_alloc")

    model = saved(tmp_path / "a.onnx", [make_node("Relu", ["x"], ["y"])], [2])
    monkeypatch.setattr(onnx_runner, "new_session", refuse)
    with pytest.raises(MemoryError):
        layerglass.diff(model, model)


def test_a_batch_that_finds_no_memory_does_not_count_as_damaged(tmp_path, monkeypatch):
    def refuse(*_):
        raise pa.ArrowMemoryError("malloc failed")

    with layerglass.Run(tmp_path) as run:
        run.log({"loss": 1})
    monkeypatch.setattr(pa.ipc, "read_record_batch", refuse)
    with pytest.raises(MemoryError):
        layerglass.read_run(tmp_path)


def test_an_input_larger_than_the_machine_is_not_made(tmp_path):
    model = saved(tmp_path / "a.onnx", [make_node("Relu", ["x"], ["y"])], [2**31, 2**31, 2**31])
    with pytest.raises(LayerglassError, match=r"the input 'x'.* GiB of memory"):
        layerglass.diff(model, model)


def test_a_view_larger_than_the_machine_is_refused(tmp_path):
    torch.save(torch.ones(1).expand(2**25, 2**25), tmp_path / "a.pt")
    with pytest.raises(LayerglassError, match="GiB of memory"):
        read_tensor(tmp_path, "a.pt")


@pytest.mark.parametrize(("length", "doubles", "size"), [(2000, False, 4002), (29, True, 2**30)])
def test_chains_of_concat_keep_their_shapes(tmp_path, length, doubles, size):
    names = ["x", *map(str, range(length))]
    nodes = [make_node("Concat", [a, a if doubles else "x"], [b], axis=0) for a, b in pairwise(names)]
    summary = layerglass.summary(saved(tmp_path / "a.onnx", nodes, [2]))
    assert summary.outputs[0]["shape"] == (size,)
    assert "not followed" in summary.metadata["shapes"]


def test_shapes_that_many_concats_compute_are_followed(tmp_path):
    nodes = []
    for at in range(300):
        nodes += [
            make_node("Shape", [f"y{at - 1}" if at else "x"], [f"s{at}"], start=-1),
            make_node("Concat", ["one", f"s{at}"], [f"c{at}"], axis=0),
            make_node("Reshape", [f"y{at - 1}" if at else "x", f"c{at}"], [f"y{at}"]),
        ]
    summary = layerglass.summary(saved(tmp_path / "a.onnx", nodes, [6], one=np.array([1])))
    assert (summary.outputs[0]["shape"], summary.metadata.get("shapes")) == ((1, 6), None)


@pytest.mark.parametrize("name", ["report.json", "dump.json", "graph.vis", "net.prototxt", "graph.pbtxt", "a.relay"])
def test_nesting_without_end_is_refused(tmp_path, name):
    start, repeated = {
        "report.json": ('{"format": "layerglass-report", "graph": ', "["),
        "net.prototxt": ("", "layer { "),
        "graph.pbtxt": ('node { op: "A" ', "a { "),
        "a.relay": ("def @main() { ", "("),
    }.get(name, ('{"data": ', "["))
    (tmp_path / name).write_text(start + repeated * 100_000)
    with pytest.raises(LayerglassError):
        layerglass.open_graph(tmp_path / name)


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be written there")
def test_weights_are_not_read_from_a_file_that_was_written_over(tmp_path):
    nodes, weight = [make_node("Add", ["x", "w"], ["y"])], np.ones(50_000, np.float32)
    graph = layerglass.open_graph(saved(tmp_path / "a.onnx", nodes, [1], w=weight))
    saved(tmp_path / "a.onnx", nodes, [1], w=weight[:1])
    with pytest.raises(LayerglassError, match="has changed"):
        graph.values[0].load()


def test_names_survive_a_pipe_with_a_code_page(tmp_path):
    model = saved(tmp_path / "a.onnx", [make_node("Relu", ["x"], ["输出"], "/层/Relu")], [2])
    command, environment = [sys.executable, "-m", "layerglass"], os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert b"\\u8f93" in subprocess.check_output([*command, "summary", model], env=environment)
    assert b"Relu" in subprocess.check_output([*command, "render", model], env=environment)
    printed = subprocess.check_output([*command, "summary", model, "--json"], env=environment)
    assert json.loads(printed)["outputs"][0]["name"] == "输出"


@pytest.mark.parametrize(
    "words",
    [
        "summary M",
        "diff M M",
        "diff M M --sweep",
        "diff M M --advise",
        "capture M -o OUT",
        "profile M",
        "analyze M -o OUT --target cpu",
    ],
)
def test_no_command_expands_functions_past_the_limit(tmp_path, monkeypatch, words):
    monkeypatch.setattr("layerglass.formats.assembly.MOST_EXPANDED_NODES", 100)
    opsets = [make_opsetid("", 17), make_opsetid("f", 1)]
    bodies = [[make_node(f"F{n + 1}", [a], [b], domain="f") for a, b in ("xm", "my")] for n in range(8)]
    bodies.append([make_node("Relu", ["x"], ["y"])])
    functions = [onnx.helper.make_function("f", f"F{n}", ["x"], ["y"], body, opsets) for n, body in enumerate(bodies)]
    ends = ([make_tensor_value_info(name, 1, [2])] for name in "xy")
    graph = make_graph([make_node("F0", ["x"], ["y"], domain="f")], "m", *ends)
    onnx.save(make_model(graph, opset_imports=opsets, ir_version=9, functions=functions), tmp_path / "M")
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, words.split(), catch_exceptions=False)
    assert result.exit_code == 2
    assert "expand to over 100 nodes" in result.stderr
