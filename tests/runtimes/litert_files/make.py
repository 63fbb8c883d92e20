"""Writes the files of this folder from the models of tests/zoo.py.

Run it in an environment of its own, with litert-torch 0.10, onnx and onnxruntime.
"""

import sys
from pathlib import Path

import litert_torch
from ai_edge_quantizer import qtyping, quantizer, recipe

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1]))

import zoo  # noqa: E402


def weights_in(bits, kind, algorithm, granularity="CHANNELWISE"):
    def configure(tool):
        stored = qtyping.TensorQuantizationConfig(bits, granularity=qtyping.QuantGranularity[granularity], dtype=kind)
        is_float = kind == "FLOAT"
        precision = qtyping.ComputePrecision.FLOAT if is_float else qtyping.ComputePrecision.INTEGER
        config = qtyping.OpQuantizationConfig(None, stored, precision, explicit_dequantize=is_float)
        tool.update_quantization_recipe(".*", qtyping.TFLOperationName.ALL_SUPPORTED, config, algorithm)

    return configure


FORMS = {
    "float16": weights_in(16, qtyping.TensorDataType.FLOAT, "float_casting"),
    "dynamic": lambda tool: tool.load_quantization_recipe(recipe.dynamic_wi8_afp32()),
    "weights": lambda tool: tool.load_quantization_recipe(recipe.weight_only_wi8_afp32()),
    "static": lambda tool: tool.load_quantization_recipe(recipe.static_wi8_ai8()),
    "int16": lambda tool: tool.load_quantization_recipe(recipe.static_wi8_ai16()),
    "blocks": weights_in(4, qtyping.TensorDataType.INT, "min_max_uniform_quantize", "BLOCKWISE_32"),
}


def write(model, inputs, stem, forms):
    litert_torch.convert(model, tuple(inputs.values())).export(source := f"{stem}.tflite")
    for form in forms:
        FORMS[form](tool := quantizer.Quantizer(source))
        batch = {f"args_{place}": x.numpy() for place, x in enumerate(inputs.values())}
        ranges = tool.calibrate({"serving_default": [batch]}, num_threads=1) if tool.need_calibration else None
        tool.quantize(ranges).export_model(f"{stem}-{form}.tflite", overwrite=True)


if __name__ == "__main__":
    write(*zoo.build("cnn"), HERE / "cnn", ("float16", "dynamic", "weights", "static", "int16"))
    write(*zoo.build("encoder"), HERE / "encoder", ("dynamic", "blocks"))
