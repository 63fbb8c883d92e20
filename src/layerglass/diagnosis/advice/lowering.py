"""How a suspect was lowered, as far as its steps tell, and to which nodes of the float model that was done."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable
from typing import NamedTuple

from layerglass.base.arrays import FLOAT32_ROUNDOFF, roundoff
from layerglass.runtimes.dataflow import CONVERSIONS, Dataflow

_DYNAMIC_OPS = ("MatMulInteger", "ConvInteger", "DynamicQuantizeLSTM", "QAttention", "QEmbedLayerNormalization")
_FUSED_DYNAMIC_OPS = ("DynamicQuantizeMatMul", "MatMulIntegerToFloat")
_BLOCK_OPS = ("MatMulNBits", "GatherBlockQuantized")
_SUFFIX = re.compile(r"_(quant|Q\d)$")


class Scheme(enum.StrEnum):
    DYNAMIC = "dynamic"
    QDQ = "qdq"
    OPERATORS = "qoperator"
    BLOCKS = "blocks"
    FLOAT16 = "float16"
    PYTORCH = "pytorch"


class Part(NamedTuple):
    """What can be kept in float on its own: an ONNX node under its name in the float model, or a PyTorch module."""

    name: str
    operator: str
    weights: int


class Lowering:
    def __init__(self, suspect: Dataflow, is_onnx: bool) -> None:
        self.suspect = suspect
        self.scheme = _scheme(suspect) if is_onnx else Scheme.PYTORCH
        self.parts = {step: self._part(step) for step in range(len(suspect.steps)) if self._is_lowered(step)}
        self.weights: dict[str, int] = {}
        for part in self.parts.values():
            self.weights[part.name] = max(part.weights, self.weights.get(part.name, 0))

    def to_keep(self, steps: Iterable[int]) -> frozenset[str]:
        """The parts to keep in float so that these steps do not round.

        A tensor stays in low precision for as long as either the node that makes it or one that reads it does.
        """
        suspect, needed = self.suspect, set(steps)
        if self.scheme in (Scheme.QDQ, Scheme.OPERATORS, Scheme.FLOAT16):
            for step in list(needed):
                if any(suspect.signal[made] and self._is_low(made) for made in suspect.outputs_of(step)):
                    needed |= self._neighbours(step)
        return frozenset(self.parts[step].name for step in needed if step in self.parts)

    def _neighbours(self, step: int) -> set[int]:
        """The steps that compute and use the step's result, and those that only move it in between."""
        suspect, found = self.suspect, set[int]()
        before, after = [step], [step]
        while before:
            if not suspect.works[current := before.pop()]:
                makers = {suspect.producer[read] for read in suspect.reads[current] if suspect.signal[read]}
                before += [maker for maker in makers - found if maker >= 0]
                found |= makers
        while after:
            readers = {other for made in suspect.outputs_of(after.pop()) for other in suspect.consumers[made]}
            after += [other for other in readers - found if not suspect.works[other]]
            found |= readers
        return found

    def _is_low(self, value: int) -> bool:
        return value in self.suspect.trace.grids or roundoff(self.suspect.values[value].dtype) > FLOAT32_ROUNDOFF

    def _is_lowered(self, step: int) -> bool:
        suspect = self.suspect
        op, reads, made = suspect.steps[step].op, suspect.reads[step], suspect.outputs_of(step)
        if suspect.canonical[step] in CONVERSIONS or op == "DynamicQuantizeLinear" or not reads:
            return False
        if self.scheme is Scheme.QDQ:
            restored = [read for read in reads if (node := suspect.node_of(read)) and node.op == "DequantizeLinear"]
            rounded = any(suspect.steps[other].op == "QuantizeLinear" for v in made for other in suspect.consumers[v])
            whole = all(read in restored for read in reads if suspect.signal[read] and suspect.real[read])
            return bool(restored) and whole and (rounded or any(map(suspect.is_weight, restored)))
        if step in suspect.trace.quantization or op in (*_DYNAMIC_OPS, *_FUSED_DYNAMIC_OPS):
            return True
        if self.scheme in (Scheme.DYNAMIC, Scheme.OPERATORS, Scheme.BLOCKS):
            table = op == "Gather" and suspect.is_weight(reads[0]) and "int8" in (suspect.values[reads[0]].dtype or "")
            return table or any(value in suspect.trace.grids for value in made)
        return any(map(self._is_low, made)) and (suspect.works[step] or self.scheme is Scheme.FLOAT16)

    def _part(self, step: int) -> Part:
        suspect, node = self.suspect, self.suspect.steps[step]
        quantization = suspect.trace.quantization.get(step)
        stored = sum(suspect.sizes[suspect.source[read]] for read in suspect.reads[step] if suspect.is_matrix(read))
        weights = sum(quantization.weights) if quantization and quantization.weights else stored
        if self.scheme is Scheme.PYTORCH:
            return Part(".".join(node.scope) or node.name, node.op, weights)
        renamed = self.scheme not in (Scheme.QDQ, Scheme.FLOAT16)
        return Part(_SUFFIX.sub("", node.name) if renamed else node.name, node.op, weights)


def _scheme(suspect: Dataflow) -> Scheme:
    ops = {node.op for node in suspect.steps}
    if ops.intersection(_BLOCK_OPS):
        return Scheme.BLOCKS
    if any(op.startswith(("QLinear", "QGemm")) for op in ops):
        return Scheme.OPERATORS
    if ops.intersection((*_DYNAMIC_OPS, *_FUSED_DYNAMIC_OPS)):
        return Scheme.DYNAMIC
    if "QuantizeLinear" in ops:
        return Scheme.QDQ
    return Scheme.DYNAMIC if "DequantizeLinear" in ops else Scheme.FLOAT16
