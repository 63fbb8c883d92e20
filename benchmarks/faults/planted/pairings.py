"""Builds a golden and a suspect model for each way in which two versions of a model can differ."""

from __future__ import annotations

import copy
import functools
import hashlib
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
from torch import nn

from faults.planted import onnx_forms, quantized
from faults.planted.mistakes import Fault

CACHE = Path(__file__).parents[3] / "build" / "exports"

TORCH = ("torch", "port")
ONNX = ("export", "blind", "onnx", "fused")
FP32 = TORCH + ONNX
CASTS = {"bf16": torch.bfloat16, "fp16": torch.float16}
LOW = (*CASTS, "half")
QUANTIZED = tuple(quantized.SCHEMES)

Inputs = dict[str, torch.Tensor]
Build = Callable[[], tuple[nn.Module, Inputs]]


@dataclass(frozen=True)
class Case:
    """A model with its faults; with none it is a control, on which an alarm is false."""

    build: Build
    name: str
    faults: tuple[Fault, ...]
    pairings: tuple[str, ...]

    @property
    def label(self) -> str:
        return f"{self.build.__name__}-{self.name}"


@dataclass(frozen=True)
class Pair:
    """`truth` holds, for each fault, the values of a culprit's `field` that are right."""

    golden: nn.Module | Path
    suspect: nn.Module | Path
    inputs: Inputs
    field: str
    truth: list[set[str]]


def make(case: Case, pairing: str, scratch: Path) -> Pair:
    golden, inputs = copy.deepcopy(_built(case.build))
    if pairing == "int8":
        return _int8_pair(case, inputs, scratch)
    suspect = copy.deepcopy(golden)
    for fault in case.faults:
        fault.plant(suspect.get_submodule(fault.path))
    if pairing in QUANTIZED:
        return _quantized_pair(case, pairing, suspect, inputs, scratch)
    if pairing in (*ONNX, "half"):
        return _onnx_pair(case, pairing, golden, suspect, inputs, scratch)
    blamed = [[suspect.get_submodule(path) for path in fault.paths] for fault in case.faults]
    if pairing == "port":
        _rename_modules(suspect)
    if pairing in CASTS:
        suspect.to(CASTS[pairing])
    paths = {module: path for path, module in suspect.named_modules()}
    return Pair(golden, suspect, inputs, "module", [{paths[m] for m in group} for group in blamed])


@functools.lru_cache(maxsize=1)
def _built(build: Build) -> tuple[nn.Module, Inputs]:
    torch.manual_seed(0)
    model, inputs = build()
    return model.eval(), inputs


def _rename_modules(model: nn.Module) -> None:
    """Give every submodule another name and order, as a second implementation would."""
    shuffle = random.Random(0)
    for module in list(model.modules()):
        if isinstance(module, nn.Sequential | nn.ModuleList):
            continue
        children = shuffle.sample(list(module._modules.items()), len(module._modules))
        module.__dict__.update(children)
        module._modules = {f"m{index}": child for index, (_, child) in enumerate(children)}


def _export(label: str, model: nn.Module, inputs: Inputs) -> Path:
    with torch.no_grad():
        digest = hashlib.sha1(model(**inputs).numpy().tobytes()).hexdigest()[:8]
    path = CACHE / f"torch-{torch.__version__}" / f"{label}-{digest}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        program = torch.onnx.export(model, (), kwargs=inputs, dynamo=True, verbose=False)
        program.save(path.with_suffix(".part.onnx"), external_data=False)
        path.with_suffix(".part.onnx").rename(path)
    return path


def _clean_export(case: Case) -> Path:
    return _export(f"{case.build.__name__}-clean", *_built(case.build))


def _onnx_pair(case: Case, pairing: str, golden: nn.Module, suspect: nn.Module, inputs: Inputs, scratch: Path) -> Pair:
    clean = _clean_export(case)
    faulty = _export(case.label, suspect, inputs) if case.faults else clean
    truth = [onnx_forms.nodes_in(onnx.load(faulty), fault.paths) for fault in case.faults]
    if truth:
        truth[0] |= onnx_forms.first_changed(clean, faulty, {k: v.numpy() for k, v in inputs.items()})
    target = scratch / "suspect.onnx"
    if pairing == "fused":
        inside = onnx_forms.fuse(faulty, target)
        truth = [{name for name, parts in inside.items() if parts & nodes} for nodes in truth]
    elif pairing == "half":
        onnx_forms.halve(faulty, target)
    else:
        target.write_bytes(faulty.read_bytes())
    if pairing in ("blind", "fused"):
        renamed = onnx_forms.strip(target, target)
        truth = [{renamed[name] for name in nodes} for nodes in truth]
    assert all(truth), f"{case.label}/{pairing}: a fault has no node"
    return Pair(golden if pairing in ("export", "blind") else clean, target, inputs, "node", truth)


def _int8_pair(case: Case, inputs: Inputs, scratch: Path) -> Pair:
    clean, target = _clean_export(case), scratch / "suspect.onnx"
    nodes = onnx_forms.quantize(clean, target, case.faults[0].path if case.faults else None)
    return Pair(clean, target, inputs, "node", [nodes] if case.faults else [])


def _quantized_pair(case: Case, scheme: str, suspect: nn.Module, inputs: Inputs, scratch: Path) -> Pair:
    clean, target = _clean_export(case), scratch / "suspect.onnx"
    source = _export(case.label, suspect, inputs) if any(not fault.stored for fault in case.faults) else clean
    quantized.quantize(source, target, scheme, {name: tensor.numpy() for name, tensor in inputs.items()})
    truth = []
    for fault in case.faults:
        nodes = onnx_forms.nodes_in(onnx.load(source), fault.paths)
        if fault.stored:
            quantized.tamper(source, target, nodes, *fault.stored)
        truth.append(quantized.made_from(source, target, nodes))
    assert all(truth), f"{case.label}/{scheme}: a fault has no node"
    return Pair(clean, target, inputs, "node", truth)
