"""Seeded properties of the parsers that we wrote."""

import contextlib
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.helper import make_node
from small_models import (
    CAFFE,
    GRAPH_DEF,
    OPENVINO,
    RELAY,
    assert_well_formed,
    binary_graph_def,
    caffemodel,
    onnx_model,
    tflite_model,
)

import layerglass
from layerglass.formats.caffe.fields import fields_of_text
from layerglass.formats.onnx.file import OnnxFile
from layerglass.formats.relay.annotations import Tensor, read_attribute, read_type
from layerglass.formats.relay.scanner import Scanner

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)


@contextlib.contextmanager
def file_of(name, content):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (path := Path(folder, name)).write_bytes(content)
        yield path


names = st.text("abXY_0éЖ层", min_size=1, max_size=5)
numbers = st.integers(-(2**40), 2**40) | st.floats(allow_nan=False, allow_infinity=False)


@st.composite
def wirings(draw):
    """For each node, the earlier values that it reads. Value 0 is the input, and node n makes value n + 1."""
    return [draw(st.lists(st.integers(0, n), min_size=1, max_size=3)) for n in range(draw(st.integers(1, 8)))]


def as_relay(wiring, name):
    calls = [f"%{name(n + 1)} = op({', '.join(f'%{name(v)}' for v in read)});" for n, read in enumerate(wiring)]
    return [f"def @main(%{name(0)}) {{", *calls, f"%{name(len(wiring))} }}"]


def as_caffe(wiring, name):
    bottoms = [" ".join(f'bottom: "{name(v)}"' for v in read) for read in wiring]
    layers = [f'layer {{ type: "op" top: "{name(n + 1)}" {read} }}' for n, read in enumerate(bottoms)]
    return [f'input: "{name(0)}"', *layers]


def as_graph_def(wiring, name):
    inputs = [" ".join(f'input: "{name(v)}:0"' for v in read) for read in wiring]
    nodes = [f'node {{ op: "op" name: "{name(n + 1)}" {read} }}' for n, read in enumerate(inputs)]
    return [*reversed(nodes), f'node {{ op: "Placeholder" name: "{name(0)}" }}']


@pytest.mark.parametrize("write", [as_relay, as_caffe, as_graph_def])
@seeded
@given(wirings(), names, st.sampled_from([" ", "\n", "\r\n", "\t# note }\n"]))
def test_any_wiring_comes_back_as_written(write, wiring, stem, gap):
    with file_of("model", gap.join(write(wiring, lambda n: f"{stem}~{n}")).encode()) as path:
        graph = layerglass.open_graph(path)
    assert_well_formed(graph)

    def number(index):
        return int(graph.values[index].name.rpartition("~")[2])

    found = {number(node.outputs[0]): list(map(number, node.inputs)) for node in graph.nodes if node.inputs}
    assert found == dict(enumerate(wiring, 1))


shapes = st.lists(st.none() | st.integers(0, 2**40), min_size=1, max_size=4).map(tuple)
tensors = st.builds(Tensor, st.sampled_from(["float32", "int4", "bool"]), shapes | st.just(()))


def written_type(kind):
    if isinstance(kind, tuple):
        return "(" + "".join(f"{written_type(part)}, " for part in kind) + ")"
    sizes = ", ".join("?" if size is None else str(size) for size in kind.shape)
    return f"Tensor[({sizes}), {kind.dtype}]" if kind.shape else kind.dtype


@seeded
@given(st.recursive(tensors, lambda parts: st.lists(parts, max_size=3).map(tuple), max_leaves=6))
def test_any_relay_type_comes_back_as_written(kind):
    assert read_type(Scanner(written_type(kind))) == kind


def written_attribute(setting):
    if isinstance(setting, tuple):
        return f"[{', '.join(map(written_attribute, setting))}]"
    return f'"{setting}"' if isinstance(setting, str) else repr(setting) + "f" * isinstance(setting, float)


plain = numbers | st.booleans() | st.none() | st.text("a ,)]/*#层", max_size=6)


@seeded
@given(st.recursive(plain, lambda parts: st.lists(parts, max_size=3).map(tuple), max_leaves=6))
def test_any_relay_attribute_comes_back_as_written(setting):
    assert read_attribute(Scanner(written_attribute(setting) + ")")) == setting


def written_fields(fields):
    def written(item):
        return f"{{ {written_fields(item)} }}" if isinstance(item, dict) else json.dumps(item, ensure_ascii=False)

    return "\n".join(f"{name}: {written(item)}" for name, items in fields.items() for item in items)


def messages(items):
    return st.dictionaries(st.sampled_from(["a", "b_param", "_c"]), st.lists(items, min_size=1, max_size=2))


@seeded
@given(messages(st.recursive(numbers | st.booleans() | st.text("a \"\\'#{}\n层", max_size=6), messages, max_leaves=4)))
def test_any_caffe_fields_come_back_as_written(fields):
    assert fields_of_text(written_fields(fields)) == fields


@seeded
@given(st.lists(st.integers(0, 5000), min_size=1, max_size=4))
def test_skipping_onnx_weights_loses_none_of_them(sizes):
    weights = {f"w{n}": np.arange(size, dtype=np.float32) + n for n, size in enumerate(sizes)}
    model = onnx_model([make_node("Concat", list(weights), ["y"], axis=0)], {}, ["y"], weights)
    with file_of("m.onnx", model.SerializeToString()) as path:
        file = OnnxFile(path)
        assert file.proto.ByteSize() < 4200 * len(sizes) + 200
        for tensor in file.proto.graph.initializer:
            np.testing.assert_array_equal(file.array(tensor), weights[tensor.name])


FILES = {
    "m.relay": RELAY.encode(),
    "m.prototxt": CAFFE.encode(),
    "m.pbtxt": GRAPH_DEF.encode(),
    "m.caffemodel": caffemodel(),
    "m.pb": binary_graph_def(),
    "m.tflite": tflite_model(),
    "m.xml": OPENVINO.encode(),
}


@pytest.mark.parametrize("name", FILES)
@settings(seeded, max_examples=100)
@given(st.randoms(use_true_random=True))
def test_a_damaged_file_is_read_whole_or_refused_in_one_line(name, random):
    content = bytearray(FILES[name])
    for _ in range(random.randint(1, 3)):
        at, source = random.randrange(min(len(content), 1500)), random.randrange(len(content))
        patch = random.choice([random.randbytes(1), b"\xff", content[source : source + random.randint(1, 8)]])
        content[at : at + random.choice([len(patch), len(patch), 0, 4])] = patch
    with file_of(name, content) as path:
        try:
            graph = layerglass.open_graph(path)
        except layerglass.LayerglassError as error:
            assert str(error).startswith(f"{path}: ")
            assert "\n" not in str(error)
        else:
            assert_well_formed(graph)
            assert str(layerglass.summary(graph)).startswith("Format")
