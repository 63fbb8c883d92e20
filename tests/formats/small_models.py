"""Small models of each format, and ways to look at the graphs that are read from them."""

import struct

import flatbuffers
import numpy as np
import onnx
import tflite
from flatbuffers import flexbuffers
from onnx import numpy_helper

from layerglass.graph import ABSENT

CAFFE = """name: "tiny"
input: "data"
input_shape { dim: [1, 3, 9, 9] }
layer {
  name: "conv" type: "Convolution" bottom: "data" top: "conv"
  convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "xavier" } }
}
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool" pooling_param { pool: MAX kernel_size: 2 stride: 2 } }
layer { name: "classes" type: "InnerProduct" bottom: "pool" top: "classes" inner_product_param { num_output: 5 } }
"""

GRAPH_DEF = """node {
  name: "data" op: "Placeholder"
  attr { key: "dtype" value { type: DT_FLOAT } }
  attr { key: "shape" value { shape { dim { size: -1 } dim { size: 3 } } } }
}
node {
  name: "dense/kernel" op: "Const"
  attr { key: "dtype" value { type: DT_FLOAT } }
  attr { key: "value" value { tensor { dtype: DT_FLOAT tensor_shape { dim { size: 3 } dim { size: 2 } } } } }
}
node {
  name: "dense/MatMul" op: "MatMul" input: "data" input: "dense/kernel"
  attr { key: "T" value { type: DT_FLOAT } }
  attr { key: "_output_shapes" value { list { shape { dim { size: -1 } dim { size: 2 } } } } }
}
node { name: "dense/Relu" op: "Relu" input: "dense/MatMul:0" device: "/cpu:0" }
"""

OPENVINO = """<?xml version="1.0"?>
<net name="tiny" version="11">
<layers>
  <layer id="0" name="données" type="Parameter" version="opset1"><data shape="?,3" element_type="f32"/>
    <output><port id="0" precision="FP32" names="17,données"><dim>-1</dim><dim>3</dim></port></output></layer>
  <layer id="1" name="self.head.weight" type="Const" version="opset1">
    <data element_type="i4" shape="2, 3" offset="0" size="3"/>
    <output><port id="0" precision="I4"><dim>2</dim><dim>3</dim></port></output></layer>
  <layer id="2" name="Convert_2" type="Convert" version="opset1"><data destination_type="f32"/>
    <input><port id="0"/></input><output><port id="1" precision="FP32"><dim>2</dim><dim>3</dim></port></output></layer>
  <layer id="3" name="__module.net.head/aten::linear/MatMul" type="MatMul" version="opset1">
    <data transpose_a="false" transpose_b="true"/><input><port id="0"/><port id="1"/></input>
    <output><port id="2" precision="FP32" names="Result_4"><dim>-1</dim><dim>2</dim></port></output></layer>
  <layer id="4" name="Result_4" type="Result" version="opset1"><input><port id="0"/></input></layer>
</layers>
<edges>
  <edge from-layer="0" from-port="0" to-layer="3" to-port="0"/>
  <edge from-layer="1" from-port="0" to-layer="2" to-port="0"/>
  <edge from-layer="2" from-port="1" to-layer="3" to-port="1"/>
  <edge from-layer="3" from-port="2" to-layer="4" to-port="0"/>
</edges>
</net>
"""

RELAY = """#[version = "0.0.5"]
type Option[A] { Some(A), None, }
def @twice(%v: Tensor[(1, 2), float32]) { add(%v, %v) }
def @main(%data: Tensor[(1, 3), float32], %flag: bool) -> Tensor[(1, 2), float32] {
  %0 = nn.dense(%data, meta[relay.Constant][0] /* ty=Tensor[(2, 3), float32] */, units=2)
    /* ty=Tensor[(1, 2), float32] */;
  let %pair = (%0, 1e-05f);
  %1 = fn (%p, Composite="npu.relu") { nn.relu(%p) };
  %2 = %1(%pair.0);
  if (%flag) { @twice(%2) } else { match (Some(%2)) { Some(%s) => %s, None => %0, } }
}
"""

ONNX_TEXT = """<ir_version: 8, opset_import: ["" : 17]>
tiny (float[batch, 3] "data") => (float[batch, 2] result) <float[3, 2] weight = {1, 2, 3, 4, 5, 6}> {
  product = MatMul("data", weight)
  result = Relu(product)
}
"""


def onnx_model(nodes, inputs, outputs, weights=None, **options):
    """`inputs` maps names to shapes, and `weights` names to arrays."""
    helper = onnx.helper
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()],
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("own", 1)], **options
    )


def field(number, *parts):
    """One protobuf field, written by hand so that the readers' schemas are not checked against themselves."""
    if isinstance(parts[0], int):
        return _varint(number << 3) + _varint(parts[0])
    payload = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def _varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def caffemodel(*, v1=False):
    data = field(5, bytes(4 * 40 * 30))
    if v1:
        blob = field(1, 1) + field(2, 1) + field(3, 40) + field(4, 30) + data
        layer = field(2, field(2, "data"), field(3, "out"), field(4, "fc"), field(5, 14), field(6, blob))
    else:
        blob = field(7, field(1, bytes([40, 30]))) + data
        parts = field(1, "fc"), field(2, "InnerProduct"), field(3, "data"), field(4, "out"), field(7, blob)
        layer = field(100, *parts, field(4242, "a fork's own"))
    return field(1, "tiny") + field(3, "data") + layer


def binary_graph_def():
    shape = field(2, field(2, field(1, 40)), field(2, field(1, 30)))
    value = field(5, field(1, "value"), field(2, field(8, field(1, 1), shape, field(4, bytes(4 * 40 * 30)))))
    dtype = field(5, field(1, "dtype"), field(2, field(6, 1)))
    weight = field(1, field(1, "w"), field(2, "Const"), dtype, value)
    return weight + field(1, field(1, "y"), field(2, "Neg"), field(3, "w"))


class _Tables:
    def __init__(self):
        self.builder = flatbuffers.Builder()

    def make(self, kind, **fields):
        stored = {name: self._stored(value) for name, value in fields.items()}
        getattr(tflite, f"{kind}Start")(self.builder)
        for name, value in stored.items():
            getattr(tflite, f"{kind}Add{name}")(self.builder, value)
        return getattr(tflite, f"{kind}End")(self.builder)

    def _stored(self, value):
        if isinstance(value, str):
            return self.builder.CreateString(value)
        if isinstance(value, np.ndarray):
            return self.builder.CreateNumpyVector(value)
        if isinstance(value, list):
            self.builder.StartVector(4, len(value), 4)
            for table in reversed(value):
                self.builder.PrependUOffsetTRelative(table)
            return self.builder.EndVector()
        return value


def tflite_model(*, first_input=0):
    """A quantized layer, a custom operator, and an IF whose branches both use the layer's weight."""
    tables = _Tables()
    make, ints = tables.make, lambda *numbers: np.array(numbers, np.int32)

    def tensor(name, shape, scales=(0.5,), **more):
        zeros = np.full(len(scales), -3, np.int64)
        steps = make("QuantizationParameters", Scale=np.array(scales, np.float32), ZeroPoint=zeros)
        return make("Tensor", Name=name, Shape=ints(*shape), Type=tflite.TensorType.INT8, Quantization=steps, **more)

    def operator(code, inputs, output, kind=None, **options):
        if kind:
            kind_number = getattr(tflite.BuiltinOptions, kind)
            options = {"BuiltinOptions": make(kind, **options), "BuiltinOptionsType": kind_number}
        return make("Operator", OpcodeIndex=code, Inputs=ints(*inputs), Outputs=ints(output), **options)

    def code(number, **more):
        return make("OperatorCode", DeprecatedBuiltinCode=min(number, 127), BuiltinCode=number, **more)

    def weight():
        return tensor("dense/kernel", (2, 3), (0.25, 0.125), Buffer=1)

    def subgraph(name, tensors, operators):
        ends = {"Inputs": ints(0), "Outputs": ints(len(tensors) - 1)}
        return make("SubGraph", Name=name, Tensors=tensors, Operators=operators, **ends)

    settings = np.frombuffer(flexbuffers.Dumps({"max_detections": 10}), np.uint8)
    results = [tensor(name, (1, 2)) for name in ("dense/Relu;dense/MatMul", "found", "result")]
    operators = [
        operator(0, (first_input, 1, -1), 2, "FullyConnectedOptions", FusedActivationFunction=1),
        operator(1, (2,), 3, CustomOptions=settings),
        operator(2, (3,), 4, "IfOptions", ThenSubgraphIndex=1, ElseSubgraphIndex=2),
    ]
    graphs = [subgraph("main", [tensor("data", (1, 3), ShapeSignature=ints(-1, 3)), weight(), *results], operators)]
    for _ in range(2):
        graphs.append(subgraph("branch", [tensor("x", (1, 2)), weight(), tensor("y", (1, 2))], [operator(3, (0,), 2)]))
    known = tflite.BuiltinOperator
    only_new_field = make("OperatorCode", BuiltinCode=known.IF)
    codes = [code(known.FULLY_CONNECTED), code(known.CUSTOM, CustomCode="Detect"), only_new_field, code(known.GELU)]
    buffers = [make("Buffer"), make("Buffer", Data=np.arange(6, dtype=np.uint8))]
    tables.builder.Finish(make("Model", Version=3, OperatorCodes=codes, Subgraphs=graphs, Buffers=buffers), b"TFL3")
    return bytes(tables.builder.Output())


def safetensors_file(header):
    return struct.pack("<Q", len(header)) + header.encode()


def reads(graph, name):
    """The names of what the node called `name` reads."""
    node = next(node for node in graph.nodes if node.name == name)
    return [graph.values[index].name for index in node.inputs if index != ABSENT]


def value(graph, name):
    return next(value for value in graph.values if value.name == name)


def assert_well_formed(graph, outer=None):
    """Every index is in range, and every node comes after those that it reads from."""
    producers = graph.producers()
    for position, node in enumerate(graph.nodes):
        assert all(producers[index] < position for index in graph.reads(node))
        for inner in node.subgraphs.values():
            assert_well_formed(inner, graph)
    assert all(index < len(graph.values) for index in (*graph.inputs.values(), *graph.outputs.values()))
    assert all(index < len(outer.values) for index in graph.captures.values())
