"""The part of TensorFlow's messages that we read. Field numbers are those of its .proto files."""

from __future__ import annotations

from layerglass.formats.protobuf import declare
from layerglass.formats.wire import DATA, LEFT_IN_FILE

_TYPES = """INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32 BFLOAT16 QINT16
    QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64 FLOAT8_E5M2 FLOAT8_E4M3FN FLOAT8_E4M3FNUZ
    FLOAT8_E4M3B11FNUZ FLOAT8_E5M2FNUZ INT4 UINT4 INT2 UINT2 FLOAT4_E2M1FN"""
_NUMPY_SPELLING = {"FLOAT": "float32", "DOUBLE": "float64", "HALF": "float16"}
_REFERENCE = 100  # Added to a type's number for a TensorFlow 1 variable of that type.

DTYPES = {
    number + offset: _NUMPY_SPELLING.get(name, name.lower())
    for number, name in enumerate(_TYPES.split())
    for offset in (0, _REFERENCE)
    if number
}

LAYOUT = {
    "SavedModel": {2: "MetaGraphDef"},
    "MetaGraphDef": {2: "GraphDef"},
    "GraphDef": {1: "Node", 2: "Library"},
    "Library": {1: "Function"},
    "Function": {3: "Node"},
    "Node": {5: "Attribute"},
    "Attribute": {2: "Setting"},
    "Setting": {8: "Tensor"},
    "Tensor": dict.fromkeys(range(4, 19), DATA),
}

# A map is written as repeated entries of a key and a value, in binary and in text alike.
_MESSAGES = {
    "SavedModel": "meta_graphs=2:MetaGraphDef*",
    "MetaGraphDef": "meta_info_def=1:MetaInfo graph_def=2:GraphDef signature_def=5:NamedSignature*",
    "MetaInfo": "stripped_op_list=2:Operators tags=4:string* tensorflow_version=5:string",
    "Operators": "op=1:Operator*",
    "Operator": "name=1:string input_arg=2:Argument* output_arg=3:Argument* attr=4:Default*",
    "Argument": "name=1:string type=3:Type type_attr=4:string number_attr=5:string type_list_attr=6:string",
    "Default": "name=1:string default_value=3:Setting",
    "NamedSignature": "key=1:string value=2:Signature",
    "Signature": "inputs=1:NamedTensor* outputs=2:NamedTensor*",
    "NamedTensor": "key=1:string value=2:TensorInfo",
    "TensorInfo": "name=1:string dtype=2:Type tensor_shape=3:Shape",
    "GraphDef": "node=1:Node* library=2:Library",
    "Library": "function=1:Function*",
    "Function": "signature=1:Operator node_def=3:Node* ret=4:Result* arg_attr=7:ArgumentAttributes*",
    "Result": "key=1:string value=2:string",
    "ArgumentAttributes": "key=1:uint32 value=2:Attributes",
    "Attributes": "attr=1:Attribute*",
    "Node": "name=1:string op=2:string input=3:string* attr=5:Attribute*",
    "Attribute": "key=1:string value=2:Setting",
    "Setting": """list=1:List s=2:bytes i=3:int64 f=4:float b=5:bool type=6:Type shape=7:Shape tensor=8:Tensor
        func=10:Call""",
    "List": "s=2:bytes* i=3:int64* f=4:float* b=5:bool* type=6:Type* shape=7:Shape* func=9:Call*",
    "Call": "name=1:string",
    "Tensor": f"""dtype=1:Type tensor_shape=2:Shape tensor_content=4:bytes float_val=5:float* double_val=6:double*
        int_val=7:int32* string_val=8:bytes* int64_val=10:int64* bool_val=11:bool* half_val=13:int32*
        uint32_val=16:uint32* uint64_val=17:uint64* {LEFT_IN_FILE}""",
    "BundleHeader": "num_shards=1:int32 endianness=2:int32",
    "BundleEntry": "dtype=1:Type shape=2:Shape shard_id=3:int32 offset=4:int64 size=5:int64 slices=7:bytes*",
    "Shape": "dim=2:Axis* unknown_rank=3:bool",
    "Axis": "size=1:int64",
}
_TYPE_NUMBERS = {
    f"DT_{name}{suffix}": number + offset
    for suffix, offset in (("", 0), ("_REF", _REFERENCE))
    for number, name in enumerate(_TYPES.split())
}

MESSAGES = declare("tensorflow", _MESSAGES, {"Type": _TYPE_NUMBERS})
