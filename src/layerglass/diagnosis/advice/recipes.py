"""The call of ONNX Runtime's quantizer or float16 converter that makes the suspect, read from the suspect."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, dtype_name, is_float
from layerglass.diagnosis.advice.lowering import Lowering, Scheme
from layerglass.graph import ABSENT, Graph
from layerglass.runtimes.dataflow import Dataflow

RESULT = "mixed.onnx"
_LARGEST_FILE = 1_900_000_000
_TYPES = {f"{sign}int{bits}": f"QuantType.Q{sign.upper()}Int{bits}" for sign in ("", "u") for bits in (4, 8, 16)}
_PROLOGUES = {
    Scheme.DYNAMIC: "from onnxruntime.quantization import QuantType, quantize_dynamic",
    Scheme.QDQ: "from onnxruntime.quantization import QuantFormat, QuantType, quantize_static",
    Scheme.OPERATORS: "from onnxruntime.quantization import QuantFormat, QuantType, quantize_static",
    Scheme.BLOCKS: "from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer",
    Scheme.FLOAT16: "from onnxruntime.transformers.onnx_model import OnnxModel",
}
_LISTS = {Scheme.FLOAT16: "node_block_list", Scheme.PYTORCH: "keep_in_float"}


@dataclass(slots=True)
class Recipe:
    scheme: Scheme
    settings: dict[str, str]
    """Keyword arguments, as source text."""
    already: list[str]
    """Nodes that the suspect keeps in float, and must go on keeping."""
    is_large: bool
    grids: dict[str, tuple[float, int, str]] = field(default_factory=dict)
    """The scale, zero point and dtype that calibration gave each activation."""

    def finer(self) -> Iterator[Recipe]:
        """Other settings of the same quantizer that may round less, and keep every weight in its type.

        A scale per channel uses more of the range, and so saturates more on x86 without VNNI. 7 bits never do.
        """
        if self.settings.get("per_channel") == "False":
            yield replace(self, settings=self.settings | {"per_channel": "True"})
        if self.settings.get("reduce_range") == "False" and self.settings["weight_type"] == _TYPES["int8"]:
            yield replace(self, settings=self.settings | {"per_channel": "True", "reduce_range": "True"})

    def code(self, source: str, keep: Sequence[str], more: str = "") -> str:
        """Writes RESULT. Static quantization takes a calibration data reader by the name `reader`."""
        name, model = _LISTS.get(self.scheme, "nodes_to_exclude"), f"onnx.load({_literal(source)})"
        arguments = [f"{key}={value}" for key, value in {**self.settings, name: name}.items()] + [more] * bool(more)
        external = ", use_external_data_format=True" * self.is_large
        if self.scheme is Scheme.FLOAT16:
            calls = [f"model = OnnxModel({model})", _call("model.convert_float_to_float16", arguments)]
            calls.append(f'model.save_model_to_file("{RESULT}"{external})')
        elif self.scheme is Scheme.BLOCKS:
            calls = [_call("quantizer = MatMulNBitsQuantizer", [model, *arguments]), "quantizer.process()"]
            calls.append(f'quantizer.model.save_model_to_file("{RESULT}"{external})')
        elif self.scheme is Scheme.DYNAMIC:
            calls = [_call("quantize_dynamic", [model, f'"{RESULT}"{external}', *arguments])]
        else:
            calls = [_call("quantize_static", [model, f'"{RESULT}", reader{external}', *arguments])]
        return "\n".join(["import onnx", _PROLOGUES[self.scheme], listed(self.scheme, [*keep, *self.already]), *calls])


def listed(scheme: Scheme, names: Sequence[str]) -> str:
    """The names alone, under the keyword that takes them."""
    return f"{_LISTS.get(scheme, 'nodes_to_exclude')} = [{_rows(list(map(_literal, names)))}]"


def read_recipe(lowering: Lowering, source: Graph) -> Recipe | None:
    """None if the suspect's nodes do not go by the names of those in `source`, the float model."""
    suspect, scheme = lowering.suspect, lowering.scheme
    ops = {node.name: node.op for node in source.nodes if node.name}
    if scheme is Scheme.DYNAMIC:  # That quantizer first turns each Gemm into a MatMul and an Add.
        ops |= {f"{name}_MatMul": "MatMul" for name, op in ops.items() if op == "Gemm"}
    if not ops.keys() >= lowering.weights.keys():
        return None
    types = {ops[name] for name in lowering.weights}
    present = {node.name: step for step, node in enumerate(suspect.steps)}
    if scheme in (Scheme.QDQ, Scheme.OPERATORS):  # These are folded into the range of the node before them.
        types |= {op for name, op in ops.items() if op in ("Relu", "Clip") and name not in present}
    already = [
        name
        for name, step in present.items()
        if name not in lowering.weights and name in ops and (ops[name] in types or scheme is Scheme.FLOAT16)
        if _could_be_lowered(lowering, step)
    ]
    shapes: list[Any] = [value.shape for value in source.values if value.constant and value.shape]
    recipe = Recipe(scheme, {}, already, 4 * sum(int(np.prod(shape)) for shape in shapes) > _LARGEST_FILE)
    if scheme is Scheme.FLOAT16:
        graph = suspect.trace.graph
        edges = [graph.values[value].dtype for value in (*graph.inputs.values(), *graph.outputs.values())]
        recipe.settings = {"use_symbolic_shape_infer": "False", "keep_io_types": str("float16" not in edges)}
    elif scheme is Scheme.BLOCKS:
        recipe.settings = {**_block_settings(lowering), "op_types_to_quantize": str(tuple(sorted(types)))}
    else:
        recipe.settings = {**_weight_settings(lowering), "op_types_to_quantize": json.dumps(sorted(types))}
    if scheme in (Scheme.QDQ, Scheme.OPERATORS):
        recipe.grids = _grids(suspect, source)
        dtypes = [suspect.values[value].dtype or "" for value in suspect.trace.grids]
        recipe.settings["activation_type"] = _TYPES.get(max(dtypes, key=dtypes.count, default=""), _TYPES["int8"])
        recipe.settings["quant_format"] = "QuantFormat.QDQ" if scheme is Scheme.QDQ else "QuantFormat.QOperator"
    return recipe


def _could_be_lowered(lowering: Lowering, step: int) -> bool:
    suspect = lowering.suspect
    if not any(is_float(suspect.values[value].dtype) for value in suspect.outputs_of(step)):
        return False
    if lowering.scheme in (Scheme.DYNAMIC, Scheme.BLOCKS):
        return any(map(suspect.is_weight, suspect.reads[step]))
    return suspect.steps[step].op != "Cast" and any(suspect.signal[value] for value in suspect.outputs_of(step))


def _weight_settings(lowering: Lowering) -> dict[str, str]:
    suspect = lowering.suspect
    stored = {value.name: value for value in suspect.values if value.constant}
    tables = list(_tables(lowering))
    dtype = dtype_name(tables[0][1].dtype) if tables else "int8"
    scales = [stored.get(name.removesuffix("_quantized") + "_scale") for name, _ in tables]
    spans = [int(table.max()) - int(table.min()) for _, table in tables if dtype.endswith("8")]
    return {
        "weight_type": _TYPES.get(dtype, _TYPES["int8"]),
        "per_channel": str(any(scale is not None and np.prod(scale.shape or ()) > 1 for scale in scales)),  # type: ignore[arg-type]
        "reduce_range": str(bool(spans) and max(spans) <= 128 and all(_fits_7_bits(table) for _, table in tables)),
    }


def _fits_7_bits(table: Array) -> bool:
    return bool(table.min() >= -64 and table.max() <= 64) if table.dtype.kind == "i" else bool(table.max() <= 127)


def _tables(lowering: Lowering) -> Iterator[tuple[str, Array]]:
    """The integers that layers multiply by. Tables that are looked up take the activations' type."""
    suspect = lowering.suspect
    for step in filter(suspect.is_layer, lowering.parts):
        weight = suspect.source[next(filter(suspect.is_matrix, suspect.reads[step]))]
        if suspect.values[weight].dtype in _TYPES:
            yield suspect.values[weight].name, suspect.tensor(weight)


def _block_settings(lowering: Lowering) -> dict[str, str]:
    nodes = [lowering.suspect.steps[step] for step in lowering.parts]
    node = next((node for node in nodes if node.op == "MatMulNBits"), nodes[0])
    settings = {
        key: str(node.attributes[key]) for key in ("bits", "block_size", "accuracy_level") if key in node.attributes
    }
    if settings.get("bits") == "4":  # The default, and ONNX Runtime 1.22 has no such keyword.
        del settings["bits"]
    return {**settings, "is_symmetric": str(node.inputs[3:4] in ((), (ABSENT,)))}


def _grids(suspect: Dataflow, source: Graph) -> dict[str, tuple[float, int, str]]:
    stored = {value.name: index for index, value in enumerate(suspect.values) if value.constant}
    grids = {}
    for name in (value.name for value in source.values if not value.constant):
        if f"{name}_scale" in stored and f"{name}_zero_point" in stored:
            scale, zero_point = (suspect.tensor(stored[name + part]) for part in ("_scale", "_zero_point"))
            if scale.size == 1 and zero_point.dtype.kind in "iu":
                grids[name] = (float(scale.item()), int(zero_point.item()), dtype_name(zero_point.dtype))
    return grids


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


def _call(function: str, arguments: Sequence[str]) -> str:
    return f"{function}({_rows(arguments)})"


def _rows(items: Sequence[str]) -> str:
    rows: list[str] = []
    for item in items:
        if rows and len(rows[-1]) + len(item) < 96:
            rows[-1] += f" {item},"
        else:
            rows.append(f"    {item},")
    return "\n".join(["", *rows, ""]) if rows else ""
