"""Which of ONNX Runtime's tools made the suspect, as far as its steps tell, and which nodes the tool changed."""

from __future__ import annotations

import re
from collections.abc import Iterable

from layerglass.base.backports import StrEnum
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.low_precision import LowPrecision, Part

_DYNAMIC_OPS = ("MatMulInteger", "ConvInteger", "DynamicQuantizeLSTM", "QAttention", "QEmbedLayerNormalization")
_FUSED_DYNAMIC_OPS = ("DynamicQuantizeMatMul", "MatMulIntegerToFloat")
_BLOCK_OPS = ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized")
_SUFFIX = re.compile(r"_(quant|Bnb4|Q\d)$")


class Scheme(StrEnum):
    DYNAMIC = "dynamic"
    QDQ = "qdq"
    OPERATORS = "qoperator"
    BLOCKS = "blocks"
    FLOAT16 = "float16"

    @property
    def keyword(self) -> str:
        """The tool's argument for the nodes that stay in float."""
        return "node_block_list" if self is Scheme.FLOAT16 else "nodes_to_exclude"


class LowPrecisionNodes(LowPrecision):
    scheme: Scheme

    def __init__(self, suspect: Dataflow) -> None:
        self.scheme = _scheme(suspect)
        self.keyword = self.scheme.keyword
        super().__init__(suspect)

    def to_keep(self, steps: Iterable[int]) -> frozenset[str]:
        """A tensor stays in low precision for as long as either the node that makes it or one that reads it does."""
        suspect, needed = self.suspect, set(steps)
        if self.scheme in (Scheme.QDQ, Scheme.OPERATORS, Scheme.FLOAT16):
            for step in list(needed):
                if any(suspect.signal[made] and self._is_low(made) for made in suspect.outputs_of(step)):
                    needed |= self._neighbours(step)
        return super().to_keep(needed)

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

    def _rounds(self, step: int) -> bool:
        suspect = self.suspect
        op, reads, made = suspect.steps[step].op, suspect.reads[step], suspect.outputs_of(step)
        if op == "DynamicQuantizeLinear":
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
        name, renamed = self.suspect.steps[step].name, self.scheme not in (Scheme.QDQ, Scheme.FLOAT16)
        return super()._part(step)._replace(name=_SUFFIX.sub("", name) if renamed else name)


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
