"""Providers of ONNX Runtime whose kernels a table lists with their versions and types: CUDA and DirectML."""

from __future__ import annotations

import functools
from typing import NamedTuple

from layerglass.op_support import tables
from layerglass.op_support.answers import NO_SUCH_OPERATOR, Answer, Reason, unknown, unsupported
from layerglass.op_support.cases import Case, own_domain
from layerglass.op_support.dtypes import spelled
from layerglass.op_support.survey import Survey
from layerglass.op_support.tables import Opsets
from layerglass.op_support.targets.base import Target
from layerglass.op_support.targets.lists import UNKNOWN_DTYPE


class _Kernel(NamedTuple):
    versions: Opsets
    """Of the operator's definition, which is not the model's opset."""
    dtypes: dict[str, frozenset[str]]
    """By type variable, or by the name of a port."""


class KernelTarget(Target):
    def __init__(self, name: str, provider: str) -> None:
        super().__init__(name, f"a table of kernels, from {tables.credit('ort_kernels')}")
        self._rows: dict[tuple[str, str], list[dict[str, str]]] = {}
        for row in tables.rows("ort_kernels"):
            if row["provider"] == provider:
                self._rows.setdefault((own_domain(row["domain"]), row["op"]), []).append(row)
        self._domains = {domain for domain, _ in self._rows}
        self._newest = max(int(r["since_min"]) for (domain, _), rows in self._rows.items() if not domain for r in rows)
        self.opsets = [self._newest, 21, 18, 17, 13]

    def judge(self, case: Case, survey: Survey) -> Answer:
        rows = self._rows.get((case.domain, case.op), ())
        kernels = [_kernel(row["since_min"], row["since_max"], row["types"]) for row in rows]
        version = case.schema.since if case.schema else case.opset or 1
        current = [kernel for kernel in kernels if version in kernel.versions]
        if case.schema and not case.domain and version > self._newest:
            reason = unknown("opset", f"The table ends at opset {self._newest}, and the operator has changed since.")
        elif current:
            return Answer(tuple(_dtype_reasons(case, current)), accepted=case.schema is None)
        elif case.schema and case.schema.expands:
            reason = unknown("operator", f"{case.op} has no kernel here; ONNX Runtime runs its decomposition instead.")
        elif kernels:
            versions = ", ".join(sorted({str(kernel.versions) for kernel in kernels}))
            reason = unsupported("opset", f"{case.op} has kernels for its versions {versions}, not {version}.")
        elif case.domain in self._domains or case.standard:
            reason = unsupported("operator", NO_SUCH_OPERATOR)
        else:
            reason = unknown("operator", f"The table has nothing on the domain {case.domain}; a custom library may.")
        return Answer((reason,))


@functools.cache
def _kernel(first: str, last: str, types: str) -> _Kernel:
    constraints = (part.partition(":") for part in types.split(";") if part)
    dtypes = {name: frozenset(map(spelled, listed.split())) for name, _, listed in constraints}
    return _Kernel(Opsets.parse(f"{first}-{last}"), dtypes)


def _dtype_reasons(case: Case, kernels: list[_Kernel]) -> list[Reason]:
    """One kernel has to take all the node's dtypes. Failing that, the newest one's objections are given."""
    objections = [_objections(case, kernel) for kernel in sorted(kernels, key=lambda k: -k.versions.spans[0].start)]
    return max(objections, key=lambda reasons: min((reason.verdict for reason in reasons), default=3))


def _objections(case: Case, kernel: _Kernel) -> list[Reason]:
    if case.schema is None:
        return _objections_without_schema(case, frozenset().union(*kernel.dtypes.values()))
    pairs = case.schema.ports(case.inputs, case.outputs)
    used = [(kernel.dtypes.get(port.variable) or kernel.dtypes.get(port.name), value.dtype) for port, value in pairs]
    return [
        unsupported("dtype", f"{case.op} has no kernel for {dtype}.") if dtype else UNKNOWN_DTYPE
        for dtype in dict.fromkeys(dtype for listed, dtype in used if listed and dtype not in listed)
    ]


def _objections_without_schema(case: Case, listed: frozenset[str]) -> list[Reason]:
    """Which port has which type variable is not known, and a port of one fixed dtype, as for ids, has none."""
    dtypes = [value.dtype for value in (*case.inputs, *case.outputs) if value and value.dtype]
    dtype = next((dtype for dtype in dtypes if "float" in dtype), case.dtype)
    if dtype is None:
        return [UNKNOWN_DTYPE]
    return [] if dtype in listed or not listed else [unknown("dtype", f"No kernel of {case.op} lists {dtype}.")]
