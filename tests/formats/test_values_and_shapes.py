"""The values of stored weights, and the shapes that a file leaves to be inferred."""

import json
import struct

import ml_dtypes
import numpy as np
import pyarrow
import pytest
from small_models import field, value
from test_read_tensorflow import node

import layerglass
from layerglass import LayerglassError
from layerglass.graph.literals import literal_in

NUMBERS = np.arange(1200, dtype="f").reshape(40, 30)


def shape_field(number, shape):
    return field(number, b"", *(field(2, field(1, size)) for size in shape))


def const(name, dtype, shape, data):
    tensor = field(8, field(1, dtype), shape_field(2, shape), data)
    return field(1, field(1, name), field(2, "Const"), field(5, field(1, "value"), field(2, tensor)))


def integers(name, numbers):
    array = np.array(numbers)
    sizes = " ".join(f"dim {{ size: {size} }}" for size in array.shape)
    listed = " ".join(f"int_val: {number}" for number in array.flat)
    tensor = f'attr {{ key: "value" value {{ tensor {{ dtype: DT_INT32 tensor_shape {{ {sizes} }} {listed} }} }} }}'
    return node(name, "Const", more=tensor + 'attr { key: "dtype" value { type: DT_INT32 } }')


def placeholder(name, *shape):
    sizes = " ".join(f"dim {{ size: {size} }}" for size in shape)
    return node(name, "Placeholder", more=f'attr {{ key: "shape" value {{ shape {{ {sizes} }} }} }}')


def settings(**given):
    def spelled(setting):
        if isinstance(setting, list):
            return f"list {{ {' '.join(f'i: {number}' for number in setting)} }}"
        return f's: "{setting}"' if isinstance(setting, str) else f"i: {setting}"

    return " ".join(f'attr {{ key: "{key}" value {{ {spelled(setting)} }} }}' for key, setting in given.items())


@pytest.mark.parametrize("rows", [2, 40], ids=["small", "left in the file"])
@pytest.mark.parametrize(("number", "dtype"), [(5, "float32"), (8, "float64")])
def test_a_caffe_blob_has_its_numbers(opened, rows, number, dtype):
    blob = field(7, field(1, bytes([rows, 30]))) + field(number, NUMBERS[:rows].astype(dtype).tobytes())
    layer = field(100, field(1, "fc"), field(2, "InnerProduct"), field(3, "data"), field(4, "out"), field(7, blob))
    weight = value(opened("net.caffemodel", field(1, "tiny") + field(3, "data") + layer), "fc.weight")
    assert weight.dtype == dtype
    assert np.array_equal(weight.load(), NUMBERS[:rows])


def test_tensorflows_constants_are_read_in_each_form_until_the_file_changes(saved):
    halves = field(13, int(np.float16(1.5).view("u2")))
    content = const("raw", 1, (40, 30), field(4, NUMBERS.tobytes())) + const(
        "packed", 1, (40, 30), field(5, NUMBERS.tobytes())
    )
    content += const("filled", 19, (2, 2), halves) + const("zeros", 3, (3,), b"")
    graph = layerglass.open_graph(path := saved("model.pb", content))
    assert all(np.array_equal(value(graph, name).load(), NUMBERS) for name in ("raw", "packed"))
    assert value(graph, "filled").load().tolist() == [[1.5, 1.5]] * 2
    assert value(graph, "zeros").load().tolist() == value(graph, "zeros").load.listed() == [0, 0, 0]
    path.write_bytes(b"")
    with pytest.raises(LayerglassError, match="has changed"):
        value(graph, "raw").load()


def checkpoint_index(entries, compressed):
    def block(pairs, compressed):
        body = b"".join(bytes([0, len(key), len(stored)]) + key + stored for key, stored in pairs) + struct.pack(
            "<II", 0, 1
        )
        body = pyarrow.compress(body, "snappy", asbytes=True) if compressed else body
        return body + bytes([compressed, 0, 0, 0, 0]), len(body)

    data, size = block(entries, compressed)
    index, index_size = block([(b"~", bytes([0, size]))], False)
    return data + index + bytes([0, 0, len(data), index_size]).ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")


@pytest.mark.parametrize("compressed", [False, True])
def test_a_variable_is_read_from_the_checkpoint_under_the_key_that_restores_it(saved, compressed):
    keys = (
        'attr { key: "value" value { tensor { dtype: DT_STRING string_val: "other" string_val: "layer-0/kernel" } } }'
    )
    nodes = node("dense/kernel", "VarHandleOp") + node("file", "Placeholder") + node("keys", "Const", more=keys)
    nodes += node("restore", "RestoreV2", "file", "keys") + node(
        "assign", "AssignVariableOp", "dense/kernel", "restore:1"
    )
    path = saved("model/saved_model.pbtxt", f"meta_graphs {{ graph_def {{ {nodes} }} }}")
    entry = field(1, 1) + shape_field(2, (40, 30)) + field(4, 8) + field(5, NUMBERS.nbytes)
    index = checkpoint_index([(b"", field(1, 1)), (b"layer-0/kernel", entry)], compressed)
    saved("model/variables/variables.index", index)
    data = saved("model/variables/variables.data-00000-of-00001", bytes(8) + NUMBERS.tobytes())
    kernel = value(layerglass.open_graph(path.parent), "dense/kernel")
    assert np.array_equal(kernel.load(), NUMBERS)
    data.write_bytes(bytes(100))
    with pytest.raises(LayerglassError, match="lies outside"):
        kernel.load()
    for end in range(len(index)):
        saved("model/variables/variables.index", index[:end] + b"\xff" + index[end + 1 :])
        with pytest.raises(LayerglassError):
            value(layerglass.open_graph(path.parent), "dense/kernel").load()


def test_safetensors_are_read_in_types_that_numpy_lacks(opened):
    header = json.dumps({"w": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    content = len(header).to_bytes(8, "little") + header + np.array([1.5, -2], ml_dtypes.bfloat16).tobytes()
    assert value(opened("m.safetensors", content), "w").load().astype("f").tolist() == [1.5, -2]


def test_tensorflows_shapes_follow_through_windows_and_computed_sizes(opened):
    graph = opened(
        "graph.pbtxt",
        placeholder("x", -1, 33, 32, 3)
        + placeholder("w", 3, 3, 3, 8)
        + node("same", "Conv2D", "x", "w", more=settings(strides=[1, 2, 2, 1], padding="SAME"))
        + node("wide", "Conv2D", "x", "w", more=settings(strides=[1] * 4, dilations=[1, 2, 2, 1], padding="VALID"))
        + node("pool", "MaxPool", "same", more=settings(ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="VALID"))
        + node("sizes", "Shape", "pool")
        + "".join(integers(name, numbers) for name, numbers in {"one": [1], "two": [2], "rest": -1, "n": 64}.items())
        + node("height", "StridedSlice", "sizes", "one", "two", "one", more=settings(shrink_axis_mask=1))
        + node("asked", "Pack", "rest", "height", "n")
        + node("flat", "Reshape", "pool", "asked")
        + integers("perm", [1, 0, 2])
        + node("turned", "Transpose", "flat", "perm")
        + node("mean", "Mean", "turned", "two")
        + node("odd", "Mystery", "mean")
        + node("after", "Add", "odd", "mean"),
    )
    expected = {"same": (None, 17, 16, 8), "wide": (None, 29, 28, 8), "pool": (None, 8, 8, 8), "flat": (None, 8, 64)}
    expected |= {"turned": (8, None, 64), "mean": (8, None), "odd": None, "after": None}
    assert {name: value(graph, name).shape for name in expected} == expected
    assert literal_in(value(graph, "perm")) == [1, 0, 2]


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (
            "nn.conv2d(%x, meta[relay.Constant][0], strides=[2, 2], padding=[1, 1], channels=8, kernel_size=[3, 3])",
            (2, 8, 5, 6),
        ),
        (
            "nn.conv2d_transpose(%x, meta[relay.Constant][0], strides=[2, 2], channels=4, kernel_size=[2, 2])",
            (2, 4, 18, 24),
        ),
        ("nn.max_pool2d(%x, pool_size=[2, 2], strides=[2, 2], ceil_mode=True)", (2, 3, 5, 6)),
        ('nn.global_avg_pool2d(%x, layout="NHWC")', (2, 1, 1, 12)),
        ("reshape(%x, newshape=[0, -3, -4, 3, -1])", (2, 27, 3, 4)),
        ("reshape(%x, newshape=[-1, 0, 36])", (6, 3, 36)),
        ("mean(%x, axis=[1], exclude=True)", (3,)),
        ("split(%x, indices_or_sections=[2, 7], axis=2).1", (2, 3, 5, 12)),
        ("concatenate((%x, %x), axis=-1)", (2, 3, 9, 24)),
        ("strided_slice(%x, begin=[1], end=[-1], strides=[2], axes=[3])", (2, 3, 9, 5)),
        ("multiply(transpose(%x), 2f)", (12, 9, 3, 2)),
        ("add(%x, transpose(%x))", None),
        ("nn.relu(vendor.op(%x))", None),
    ],
)
def test_relays_shapes_are_inferred_or_left_unknown(opened, call, shape):
    graph = opened("m.relay", f"def @main(%x: Tensor[(2, 3, 9, 12), float32]) {{ {call} }}")
    assert graph.values[graph.outputs["output"]].shape == shape
