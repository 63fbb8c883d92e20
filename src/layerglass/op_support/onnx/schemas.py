"""ONNX's own definition of each operator, and whether a node keeps to it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from layerglass.base.errors import one_line
from layerglass.base.processes import ChildError, CrashError, Worker
from layerglass.formats.onnx import native
from layerglass.formats.onnx.schema import pb
from layerglass.graph import Value
from layerglass.op_support.answers import Reason, unknown, unsupported
from layerglass.op_support.cases import Case, own_domain
from layerglass.op_support.dtypes import spelled

_MOST_OPSET = 2**31 - 1


class Port(NamedTuple):
    name: str
    variable: str
    """Ports with the same type variable have the same dtype, unless they are `mixed`."""
    dtypes: frozenset[str]
    variadic: bool
    mixed: bool


@dataclass(frozen=True)
class Schema:
    since: int
    deprecated: bool
    expands: bool
    """The standard defines it in terms of simpler operators."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def ports(self, inputs: Sequence[Value | None], outputs: Sequence[Value | None]) -> Iterator[tuple[Port, Value]]:
        for ports, values in ((self.inputs, inputs), (self.outputs, outputs)):
            endless = itertools.chain(ports, itertools.repeat(ports[-1]) if ports and ports[-1].variadic else ())
            yield from ((port, value) for port, value in zip(endless, values, strict=False) if value)

    def fill_dtypes(self, inputs: Sequence[Value | None], outputs: Sequence[Value | None]) -> None:
        """Inference loses track after an operator that it lacks, but a weight still tells a MatMul's dtype."""
        pairs = [(port, value) for port, value in self.ports(inputs, outputs) if not port.mixed]
        bound = {port.variable: value.dtype for port, value in pairs if value.dtype}
        for port, value in pairs:
            if value.dtype is None:
                value.dtype = next(iter(port.dtypes)) if len(port.dtypes) == 1 else bound.get(port.variable)


class Schemas:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._found: dict[tuple[str, str, int], Schema | None] = {}
        self._checked: dict[tuple[bytes, int], list[Reason]] = {}
        self.newest: dict[str, int] = worker.call(native.newest_opsets)
        """For each standard domain, the last opset that the installed library knows."""

    def find(self, domain: str, op: str, opset: int | None) -> Schema | None:
        if opset is None or domain not in self.newest or not 0 < opset <= _MOST_OPSET:
            return None
        key = (domain, op, opset)
        if key not in self._found:
            found: Any = self._worker.call(native.schema, *key)
            self._found[key] = found and Schema(found[0], found[1], found[2], _ports(found[3]), _ports(found[4]))
        return self._found[key]

    def is_standard(self, domain: str, op: str) -> bool:
        """Whether any opset defines it."""
        return self.find(domain, op, self.newest.get(domain)) is not None

    def faults(self, case: Case, ir_version: int) -> list[Reason]:
        domain = case.domain or "ai.onnx"
        if case.opset is None:
            return [unsupported("schema", f"The model imports no opset of the domain {domain}.")]
        if case.domain not in self.newest:
            return []
        if case.opset > self.newest[case.domain]:
            return [unknown("opset", f"The installed onnx knows {domain} up to opset {self.newest[case.domain]}.")]
        if case.schema is None:
            return [unsupported("undefined", f"{domain} does not define {case.op} at opset {case.opset}.")]
        if case.schema.deprecated:
            return [unknown("undefined", f"{domain} has withdrawn {case.op} at opset {case.opset}.")]
        key = (_without_bodies(case.proto), case.opset)
        if key not in self._checked:
            self._checked[key] = self._check(key[0], {case.domain: case.opset}, ir_version)
        return self._checked[key] or list(_dtype_faults(case, case.schema))

    def _check(self, node: bytes, opsets: dict[str, int], ir_version: int) -> list[Reason]:
        try:
            self._worker.call(native.check_node, node, opsets, ir_version)
        except CrashError:
            return [unknown("schema", "ONNX's checker crashed on it.")]
        except ChildError as error:
            complaint = one_line(str(error).partition("==> Context")[0])
            return [unsupported("schema", complaint.replace("Node() with schema", "Node with schema"))]
        return []


def _ports(described: list[tuple[str, str, list[str], str, bool]]) -> tuple[Port, ...]:
    return tuple(
        Port(name, variable, frozenset(map(spelled, dtypes)), option == "Variadic", not homogeneous)
        for name, variable, dtypes, option, homogeneous in described
    )


def _without_bodies(node: pb.NodeProto) -> bytes:
    """A body's operators are checked one by one, and one complaint has to fit every node of the case."""
    bare = pb.NodeProto(op_type=node.op_type, domain=own_domain(node.domain))
    bare.input.extend(name and f"input{index}" for index, name in enumerate(node.input))
    bare.output.extend(name and f"output{index}" for index, name in enumerate(node.output))
    for attribute in node.attribute:
        if attribute.type == attribute.GRAPH:
            bare.attribute.add(name=attribute.name, type=attribute.type).g.name = "body"
        elif attribute.type == attribute.TENSOR and attribute.t.data_location == pb.TensorProto.EXTERNAL:
            bare.attribute.add(name=attribute.name, type=attribute.type, t={"data_type": 1, "dims": [0]})
        else:
            bare.attribute.append(attribute)
    return bare.SerializeToString()


def _dtype_faults(case: Case, schema: Schema) -> Iterator[Reason]:
    bound: dict[str, set[str]] = {}
    for port, value in schema.ports(case.inputs, case.outputs):
        if not value.dtype:
            continue
        seen = bound.setdefault(port.variable, set())
        if value.dtype not in seen and value.dtype not in port.dtypes:
            yield unsupported("schema", f"At opset {case.opset}, {port.name} of {case.op} cannot be {value.dtype}.")
        elif value.dtype not in seen and seen and not port.mixed:
            mixed = " and ".join(sorted({*seen, value.dtype}))
            yield unsupported("schema", f"{case.op} needs one dtype for {port.variable}, but has {mixed}.")
        seen.add(value.dtype)
