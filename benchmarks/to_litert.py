"""Converts an exported PyTorch program to LiteRT's formats. It runs in the converter's own environment.

    python to_litert.py PROGRAM.pt2 CALIBRATION.pt FORM=TARGET...

The forms are "float32" and the names of ai-edge-quantizer's recipes. float32 has to come first.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import litert_torch
import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe


def overflowing(content: bytes) -> Iterator[str]:
    """The results of the layers whose bias the quantizer cuts off. That is a real fault, in ResNet-50."""
    model = Interpreter(model_content=bytes(content))
    tensors = model.get_tensor_details()
    for layer in (layer for layer in model._get_ops_details() if layer["op_name"] == "CONV_2D"):
        if (np.abs(model.get_tensor(layer["inputs"][2]).astype(np.int64)) >= 2**31 - 1).any():
            yield next(tensor["name"] for tensor in tensors if tensor["index"] == layer["outputs"][0])


def main(program: str, calibration: str, *targets: str) -> None:
    batches = torch.load(calibration)
    (_, source), *others = (target.split("=", 1) for target in targets)
    if not Path(source).exists():
        litert_torch.convert(torch.export.load(program).module(), sample_kwargs=batches[0]).export(source)
    for form, target in others:
        tool = quantizer.Quantizer(source, getattr(recipe, form)())
        arrays = [{name: x.numpy() for name, x in batch.items()} for batch in batches]
        ranges = tool.calibrate({"serving_default": arrays}, num_threads=1) if tool.need_calibration else None
        for name in overflowing(tool.quantize(ranges).quantized_model) if ranges else ():
            tool.update_quantization_recipe(f"^{re.escape(name)};?$", "CONV_2D", algorithm_key="no_quantize")
        tool.quantize(ranges).export_model(target, overwrite=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
