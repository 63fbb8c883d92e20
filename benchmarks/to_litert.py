"""Converts an exported PyTorch program to LiteRT's formats. It runs in the converter's own environment.

    python to_litert.py PROGRAM.pt2 CALIBRATION.pt FORM=TARGET...

The forms are "float32" and the names of ai-edge-quantizer's recipes. float32 has to come first.
"""

import sys
from pathlib import Path

import litert_torch
import torch
from ai_edge_quantizer import quantizer, recipe


def main(program: str, calibration: str, *targets: str) -> None:
    batches = torch.load(calibration)
    (_, source), *others = (target.split("=", 1) for target in targets)
    if not Path(source).exists():
        litert_torch.convert(torch.export.load(program).module(), sample_kwargs=batches[0]).export(source)
    for form, target in others:
        tool = quantizer.Quantizer(source, getattr(recipe, form)())
        arrays = [{name: x.numpy() for name, x in batch.items()} for batch in batches]
        ranges = tool.calibrate({"serving_default": arrays}, num_threads=1) if tool.need_calibration else None
        tool.quantize(ranges).export_model(target, overwrite=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
