"""Healthy copies of a model for LiteRT and OpenVINO, made with their own tools.

OpenVINO's need the packages openvino and nncf. LiteRT's converter pins other versions of what we use, so it gets an
environment of its own in the cache, unless LITERT_PYTHON names the Python of one.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from measuring import install
from torch import nn

os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")

Inputs = dict[str, torch.Tensor]
IN_LITERT = {"LiteRT float32": "float32", "LiteRT int8 dynamic": "dynamic_wi8_afp32", "LiteRT int8": "static_wi8_ai8"}
IN_OPENVINO = (
    "OpenVINO float32",
    "OpenVINO float16",
    "OpenVINO int8 weights",
    "OpenVINO int4 weights",
    "OpenVINO int8",
)
EVERY = (*IN_LITERT, *IN_OPENVINO)
_CONVERTER = ("litert-torch==0.10.0", "torch==2.13.0")


def converted(precision: str, model: nn.Module, calibration: Sequence[Inputs], stem: Path) -> Path:
    """The file, whose name starts with `stem`. One that exists is kept."""
    target = _path(stem, precision)
    if not target.exists():
        (_to_litert if precision in IN_LITERT else _to_openvino)(precision, model, calibration, stem)
    return target


def _path(stem: Path, precision: str) -> Path:
    suffix = ".tflite" if precision in IN_LITERT else ".xml"
    return stem.with_name(f"{stem.name}-{''.join(filter(str.isalnum, precision))}{suffix}")


def _to_litert(precision: str, model: nn.Module, calibration: Sequence[Inputs], stem: Path) -> None:
    python = Path(os.environ.get("LITERT_PYTHON", stem.with_name("litert-torch") / "bin" / "python"))
    if "LITERT_PYTHON" not in os.environ:
        install(python.parents[1], _CONVERTER)
    with tempfile.TemporaryDirectory() as folder:
        program, batches = Path(folder, "program.pt2"), Path(folder, "batches.pt")
        if not _path(stem, "LiteRT float32").exists():
            torch.export.save(torch.export.export(model, (), calibration[0]), program)
        torch.save(list(calibration), batches)
        forms = [f"{IN_LITERT[name]}={_path(stem, name)}" for name in dict.fromkeys(("LiteRT float32", precision))]
        command = [python, Path(__file__).with_name("to_litert.py"), program, batches, *forms]
        if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
            sys.exit(done.stderr[-3000:])


class _Positional(nn.Module):
    """OpenVINO's converter traces, which takes no keywords."""

    def __init__(self, inner: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.inner, self._names = inner, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.inner(**dict(zip(self._names, inputs, strict=True)))


def _to_openvino(precision: str, model: nn.Module, calibration: Sequence[Inputs], stem: Path) -> None:
    import nncf
    import openvino

    source, example = _path(stem, "OpenVINO float32"), calibration[0]
    if not source.exists():
        made = openvino.convert_model(_Positional(model, list(example)).eval(), example_input=tuple(example.values()))
        for given, name in zip(made.inputs, example, strict=True):
            given.get_tensor().set_names({name})
        openvino.save_model(made, source, compress_to_fp16=False)
    if precision == "OpenVINO float32":
        return
    made = openvino.Core().read_model(source)
    nncf.disable_logging()
    if precision.endswith("weights"):
        four_bits = {"mode": nncf.CompressWeightsMode.INT4_ASYM, "group_size": 32}
        made = nncf.compress_weights(made, **(four_bits if "int4" in precision else {}))
    elif precision.endswith("int8"):
        batches = nncf.Dataset([{name: x.numpy() for name, x in batch.items()} for batch in calibration])
        kind = nncf.ModelType.TRANSFORMER if "input_ids" in example else None
        safe = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)  # For x86 without VNNI.
        made = nncf.quantize(made, batches, subset_size=len(calibration), model_type=kind, advanced_parameters=safe)
    openvino.save_model(made, _path(stem, precision))
