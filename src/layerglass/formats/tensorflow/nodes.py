"""What a NodeDef says of itself: its attributes, the functions that it calls, and the types of its outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from layerglass.formats.tensorflow.schema import DTYPES
from layerglass.graph import Shape

MOST_OUTPUTS = 100_000
VARIABLES = {"Variable", "VariableV2", "VarHandleOp"}
PLACEHOLDERS = {"Placeholder", "PlaceholderV2"}

_LONGEST_STRING = 256
_TYPE_ATTRIBUTES = ("dtype", "DstT", "out_type", "output_type", "Toutput", "Tparams", "T")
_TYPE_LISTS = ("Tout", "component_types", "output_types", "dtypes", "T")
_FIXED_TYPES = {
    **dict.fromkeys(
        ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "InTopK", "InTopKV2"), "bool"
    ),
    **dict.fromkeys(("IsNan", "IsInf", "IsFinite", "IsVariableInitialized", "VarIsInitializedOp"), "bool"),
    **dict.fromkeys(("Rank", "NonMaxSuppressionV2", "NonMaxSuppressionV3", "NonMaxSuppressionV4"), "int32"),
    **dict.fromkeys(("TensorArrayV3", "StackV2"), "resource"),
    "Where": "int64",
}
_DEFAULT_TYPES = {"Shape": "int32", "ShapeN": "int32", "Size": "int32", "ArgMax": "int64", "ArgMin": "int64"}
_UNIFORM = {"Split", "SplitV", "Unpack", "Switch", "RefSwitch", "ShapeN"}  # All their outputs have one type.


class Function(str):
    """An attribute that names a function of the library."""


@dataclass(frozen=True, slots=True)
class Port:
    """An output. The main graph refers to it by position, a function by the argument and the index in that."""

    argument: str
    index: int
    dtype: str | None


def shape_of(proto: Any) -> Shape | None:
    return None if proto.unknown_rank else tuple(axis.size if axis.size >= 0 else None for axis in proto.dim)


def settings_of(entries: Any) -> dict[str, Any]:
    return {entry.key: _setting(entry.value) for entry in entries}


def _setting(proto: Any) -> Any:
    for field, stored in proto.ListFields():
        if field.name == "list":
            return tuple(_plain(inner.name, item) for inner, items in stored.ListFields() for item in items)
        return _plain(field.name, stored)
    return None


def _plain(field: str, stored: Any) -> Any:
    match field:
        case "s":
            return stored[:_LONGEST_STRING].decode(errors="replace")
        case "type":
            return DTYPES.get(stored)
        case "shape":
            return shape_of(stored)
        case "tensor":  # Only its shape: the node's `dtype` has its type.
            return shape_of(stored.tensor_shape)
        case "func":
            return Function(stored.name)
    return stored


def listed(setting: Any) -> tuple[Any, ...]:
    return setting if isinstance(setting, tuple) else ()


def as_shape(setting: Any) -> Shape | None:
    """None if the attribute is not a shape, which a damaged file can cause."""
    return setting if isinstance(setting, tuple) and all(isinstance(size, int | None) for size in setting) else None


def output_shape(op: str, settings: Mapping[str, Any], position: int) -> Shape | None:
    recorded = listed(settings.get("_output_shapes"))
    inferred = as_shape(recorded[position]) if position < len(recorded) else None
    if op == "Const":
        return as_shape(settings.get("value"))
    if op in VARIABLES:  # The output is a handle, but what matters is what it holds.
        return as_shape(settings.get("shape"))
    if inferred is None and op.startswith("Placeholder"):
        # Before TensorFlow 1.2, an empty shape meant an unknown one.
        return as_shape(settings.get("shape")) or None
    return inferred


def declared_ports(operator: Any, settings: Mapping[str, Any]) -> list[Port]:
    """The outputs of a node whose operator the file defines."""
    settings = {attribute.name: _setting(attribute.default_value) for attribute in operator.attr} | dict(settings)
    ports: list[Port] = []
    for argument in operator.output_arg:
        count = settings.get(argument.number_attr, 1)
        if argument.type_list_attr:
            dtypes = listed(settings.get(argument.type_list_attr))
        elif isinstance(count, int) and len(ports) + count <= MOST_OUTPUTS:
            dtypes = (settings.get(argument.type_attr, DTYPES.get(argument.type)),) * count
        else:
            raise ValueError(f"{operator.name} has {count!r} outputs")
        ports += [Port(argument.name, index, _as_dtype(dtype)) for index, dtype in enumerate(dtypes)]
    return ports


def likely_dtype(op: str, settings: Mapping[str, Any], position: int) -> str | None:
    """A bare GraphDef defines no operators, but they name their type attributes by a convention."""
    for name in _TYPE_LISTS:
        if position < len(dtypes := listed(settings.get(name))):
            return _as_dtype(dtypes[position])
    if position and op not in _UNIFORM:
        return None
    if op in _DEFAULT_TYPES:
        return _as_dtype(settings.get("out_type") or settings.get("output_type")) or _DEFAULT_TYPES[op]
    return _FIXED_TYPES.get(op) or next(
        (_as_dtype(settings[name]) for name in _TYPE_ATTRIBUTES if name in settings), None
    )


def _as_dtype(setting: Any) -> str | None:
    return setting if isinstance(setting, str) else None
