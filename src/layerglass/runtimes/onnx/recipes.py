"""The call of ONNX Runtime's quantizer or float16 converter that makes the suspect, read from the suspect."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, dtype_name, is_float
from layerglass.base.processes import last_error_line, run_python
from layerglass.graph import ABSENT, Graph
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.low_precision import Tensors, list_source, string_source, wrapped_items
from layerglass.runtimes.model import Model
from layerglass.runtimes.onnx.low_precision import LowPrecisionNodes, Scheme
from layerglass.runtimes.onnx.model import OnnxModel
from layerglass.runtimes.trace import StepError

_RESULT = "mixed.onnx"
_LARGEST_FILE = 1_900_000_000
_TYPES = {f"{sign}int{bits}": f"QuantType.Q{sign.upper()}Int{bits}" for sign in ("", "u") for bits in (4, 8, 16)}
_PROLOGUES = {
    Scheme.DYNAMIC: "from onnxruntime.quantization import QuantType, quantize_dynamic",
    Scheme.QDQ: "from onnxruntime.quantization import QuantFormat, QuantType, quantize_static",
    Scheme.OPERATORS: "from onnxruntime.quantization import QuantFormat, QuantType, quantize_static",
    Scheme.BLOCKS: "from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer",
    Scheme.FLOAT16: "from onnxruntime.transformers.onnx_model import OnnxModel",
}
# The user's calibration data is not at hand, so the ranges that it gave are taken from the suspect.
_CALIBRATION = """
import json, pathlib, numpy
from onnxruntime.quantization import CalibrationDataReader

class Reader(CalibrationDataReader):
    stored = json.loads(pathlib.Path("calibration.json").read_text())
    batches = iter(stored["batches"])

    def get_next(self):
        batch = next(self.batches, None)
        return batch and {name: numpy.load(file) for name, file in batch.items()}

reader = Reader()
grids = {
    name: [{"scale": numpy.array(scale, numpy.float32), "zero_point": numpy.array(zero_point, dtype)}]
    for name, (scale, zero_point, dtype) in reader.stored["grids"].items()
}
"""


@dataclass(slots=True)
class OnnxRecipe:
    scheme: Scheme
    settings: dict[str, str]
    already: list[str]
    """Nodes that the suspect keeps in float, and must go on keeping."""
    is_large: bool
    golden: OnnxModel
    provider: str
    grids: dict[str, tuple[float, int, str]] = field(default_factory=dict)
    """The scale, zero point and dtype that calibration gave each activation."""
    runtime: str = "ONNX Runtime"

    def finer(self) -> Iterator[OnnxRecipe]:
        """A scale per channel uses more of the range, and so saturates more on x86 without VNNI. 7 bits never do."""
        if self.settings.get("per_channel") == "False":
            yield replace(self, settings=self.settings | {"per_channel": "True"})
        if self.settings.get("reduce_range") == "False" and self.settings["weight_type"] == _TYPES["int8"]:
            yield replace(self, settings=self.settings | {"per_channel": "True", "reduce_range": "True"})

    def code(self, keep: Sequence[str]) -> str:
        return self._script(self.golden.label, keep)

    @contextlib.contextmanager
    def built(self, keep: Sequence[str], calibration: Sequence[Tensors]) -> Iterator[OnnxModel]:
        """The quantizers log, print and may crash, so they get a process of their own."""
        source = str(self.golden.path.absolute())
        with tempfile.TemporaryDirectory(prefix="layerglass-", ignore_cleanup_errors=True) as folder:
            if self.scheme in (Scheme.QDQ, Scheme.OPERATORS):
                self._write_calibration(Path(folder), calibration)
                script = _CALIBRATION + self._script(source, keep, 'extra_options={"TensorQuantOverrides": grids}')
            else:
                script = self._script(source, keep)
            # With its list of nodes, the script can be too long for a command line.
            child = run_python("import sys; exec(sys.stdin.buffer.read())", script.encode(), folder)
            if child.returncode:
                raise StepError(last_error_line(child)[:200] or f"it ended with status {child.returncode}")
            yield OnnxModel(Path(folder, _RESULT), self.provider)

    def runners(self, model: Model) -> list[Callable[[Tensors], Tensors]]:
        assert isinstance(model, OnnxModel)
        if self.scheme is Scheme.FLOAT16:  # The CPU provider computes in float32, which a GPU does not.
            return [model.session(), lambda feeds: model.trace(feeds, False).outputs()]
        return [model.session()]

    def _write_calibration(self, folder: Path, calibration: Sequence[Tensors]) -> None:
        batches = []
        for index, feeds in enumerate(calibration):
            batches.append({name: f"{index}-{place}.npy" for place, name in enumerate(feeds)})
            for name, file in batches[-1].items():
                np.save(folder / file, feeds[name])
        (folder / "calibration.json").write_text(json.dumps({"batches": batches, "grids": self.grids}))

    def _script(self, source: str, keep: Sequence[str], more: str = "") -> str:
        """It writes _RESULT. Static quantization takes a calibration data reader by the name `reader`."""
        name, model = self.scheme.keyword, f"onnx.load({string_source(source)})"
        arguments = [f"{key}={value}" for key, value in {**self.settings, name: name}.items()] + [more] * bool(more)
        external = ", use_external_data_format=True" * self.is_large
        if self.scheme is Scheme.FLOAT16:
            calls = [f"model = OnnxModel({model})", _call("model.convert_float_to_float16", arguments)]
            calls.append(f'model.save_model_to_file("{_RESULT}"{external})')
        elif self.scheme is Scheme.BLOCKS:
            calls = [_call("quantizer = MatMulNBitsQuantizer", [model, *arguments]), "quantizer.process()"]
            calls.append(f'quantizer.model.save_model_to_file("{_RESULT}"{external})')
        elif self.scheme is Scheme.DYNAMIC:
            calls = [_call("quantize_dynamic", [model, f'"{_RESULT}"{external}', *arguments])]
        else:
            calls = [_call("quantize_static", [model, f'"{_RESULT}", reader{external}', *arguments])]
        return "\n".join(["import onnx", _PROLOGUES[self.scheme], list_source(name, [*keep, *self.already]), *calls])


def read_recipe(low: LowPrecisionNodes, golden: OnnxModel, provider: str) -> OnnxRecipe | None:
    """None if the suspect's nodes do not have the names of the golden's."""
    suspect, scheme, source = low.suspect, low.scheme, golden.graph
    ops = {node.name: node.op for node in source.nodes if node.name}
    if scheme is Scheme.DYNAMIC:  # That quantizer first turns each Gemm into a MatMul and an Add.
        ops |= {f"{name}_MatMul": "MatMul" for name, op in ops.items() if op == "Gemm"}
    if not ops.keys() >= low.weights.keys():
        return None
    types = {ops[name] for name in low.weights}
    present = {node.name: step for step, node in enumerate(suspect.steps)}
    if scheme in (Scheme.QDQ, Scheme.OPERATORS):  # These are folded into the range of the node before them.
        types |= {op for name, op in ops.items() if op in ("Relu", "Clip") and name not in present}
    already = [
        name
        for name, step in present.items()
        if name not in low.weights and name in ops and (ops[name] in types or scheme is Scheme.FLOAT16)
        if _could_be_lowered(low, step)
    ]
    shapes: list[Any] = [value.shape for value in source.values if value.constant and value.shape]
    is_large = 4 * sum(int(np.prod(shape)) for shape in shapes) > _LARGEST_FILE
    recipe = OnnxRecipe(scheme, {}, already, is_large, golden, provider)
    if scheme is Scheme.FLOAT16:
        graph = suspect.trace.graph
        edges = [graph.values[value].dtype for value in (*graph.inputs.values(), *graph.outputs.values())]
        recipe.settings = {"use_symbolic_shape_infer": "False", "keep_io_types": str("float16" not in edges)}
    elif scheme is Scheme.BLOCKS:
        recipe.settings = {**_block_settings(low), "op_types_to_quantize": str(tuple(sorted(types)))}
    else:
        recipe.settings = {**_weight_settings(low), "op_types_to_quantize": json.dumps(sorted(types))}
    if scheme in (Scheme.QDQ, Scheme.OPERATORS):
        recipe.grids = _grids(suspect, source)
        dtypes = [suspect.values[value].dtype or "" for value in suspect.trace.grids]
        recipe.settings["activation_type"] = _TYPES.get(max(dtypes, key=dtypes.count, default=""), _TYPES["int8"])
        recipe.settings["quant_format"] = "QuantFormat.QDQ" if scheme is Scheme.QDQ else "QuantFormat.QOperator"
    return recipe


def _could_be_lowered(low: LowPrecisionNodes, step: int) -> bool:
    suspect = low.suspect
    if not any(is_float(suspect.values[value].dtype) for value in suspect.outputs_of(step)):
        return False
    if low.scheme in (Scheme.DYNAMIC, Scheme.BLOCKS):
        return any(map(suspect.is_weight, suspect.reads[step]))
    return suspect.steps[step].op != "Cast" and any(suspect.signal[value] for value in suspect.outputs_of(step))


def _weight_settings(low: LowPrecisionNodes) -> dict[str, str]:
    suspect = low.suspect
    stored = {value.name: value for value in suspect.values if value.constant}
    tables = list(_tables(low))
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


def _tables(low: LowPrecisionNodes) -> Iterator[tuple[str, Array]]:
    """The integers that layers multiply by. Tables that are looked up take the activations' type."""
    suspect = low.suspect
    for step in filter(suspect.is_layer, low.parts):
        weight = suspect.source[next(filter(suspect.is_matrix, suspect.reads[step]))]
        if suspect.values[weight].dtype in _TYPES:
            yield suspect.values[weight].name, suspect.tensor(weight)


def _block_settings(low: LowPrecisionNodes) -> dict[str, str]:
    nodes = [low.suspect.steps[step] for step in low.parts]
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


def _call(function: str, arguments: Sequence[str]) -> str:
    return f"{function}({wrapped_items(arguments)})"
