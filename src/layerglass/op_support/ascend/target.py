"""An Ascend chip, judged by the best evidence at hand: a compilation, a toolkit's stores, or the tables."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from layerglass.op_support import tables
from layerglass.op_support.answers import NO_SUCH_OPERATOR, Answer, Reason, caveat, unknown, unsupported
from layerglass.op_support.ascend import atc, chips
from layerglass.op_support.ascend.stores import Kernel, Stores
from layerglass.op_support.ascend.toolkit import Toolkit
from layerglass.op_support.cases import Case, Site, own_domain
from layerglass.op_support.rules import Rules
from layerglass.op_support.survey import Survey
from layerglass.op_support.tables import Opsets
from layerglass.op_support.targets.base import Target

_COVERED = range(8, 19)
_TABLES = ("ascend_framework_map", "ascend_graph_ops", "ascend_kernels", "ascend_onnx_constraints")
_EXPANDED = "PartitionedCall"
_COMMON_DTYPES = {"float32", "float16", "int64", "int32", "int8", "uint8", "bool"}
_EFFECTS = {"runs_on_aicpu": "or it runs on the slower AICPU", "accuracy": "or its results may differ"}


@dataclass(frozen=True)
class Settings:
    model: Path | None = None
    chip: str | None = None
    weight: Path | None = None
    compile: bool = True
    timeout: float = 1800
    input_shape: str | None = None


class Ascend(Target):
    formats = tuple(atc.FRAMEWORKS)
    opsets = (18, 17, 16, 13, 11)
    inlines = False

    def __init__(self, name: str | None, settings: Settings) -> None:
        self._settings, self._toolkit = settings, Toolkit.find()
        stated = name or settings.chip
        detected = None if stated is not None else chips.of_this_machine()
        name = stated if stated is not None else detected or chips.DEFAULT
        rules = Rules.of(tables.rows("ascend_onnx_constraints"))
        super().__init__(name, f"tables that are not per chip, from {tables.credit(*_TABLES)}", rules)
        if detected:
            self.notes.append(f"No -soc was given; acl says that this machine has an {name}.")
            self._toolkit.chips.setdefault(name, Path())  # A chip that exists cannot be misspelt.
        elif stated is None:
            self.notes.append(f"No -soc was given and acl names no chip, so this is for msit's default, {name}.")
        self._chip, self._family = chips.identify(name, self._toolkit)
        self._stores: Stores | None = None
        if self._toolkit.opp:
            try:
                self._stores = Stores(self._toolkit.opp, self._family)
                self.evidence.insert(0, f"the operator stores for {self._family} in {self._toolkit.opp}")
            except ValueError as error:
                self.notes.append(f"The toolkit's stores are not used: {error}.")
        self._map: dict[tuple[str, str, str], list[dict[str, str]]] = {}
        for row in tables.rows("ascend_framework_map"):
            domain = own_domain(row["domain"])
            self._map.setdefault((row["framework"], domain, row["op"]), []).append(row)
        self._kernel_less = {row["ascend_op"] for row in tables.rows("ascend_graph_ops")}

    def judge(self, case: Case, survey: Survey) -> Answer:
        op_type, miss = self._mapped(case, survey.graph.format)
        if miss:
            return Answer((miss,), op_type=op_type)
        answer = self._by_kernels(case, op_type)
        if survey.onnx and not case.domain:
            answer = answer.adding(*self._constraints(case))
        # The parser has operators of its own in ONNX's domain, such as AscendQuant.
        return replace(answer, op_type=op_type, accepted=case.schema is None or case.schema.deprecated)

    def _mapped(self, case: Case, format: str) -> tuple[str, Reason | None]:
        rows = self._map.get((format, case.domain, case.op), [])
        for row in rows:
            if case.opset in Opsets.parse(row["opsets"]):
                return row["ascend_op"], None
        if format == "tensorflow" and (case.op in self._kernel_less or case.node.subgraphs.get("body")):
            return (case.op if case.op in self._kernel_less else _EXPANDED), None
        if case.domain:
            return "", unknown("operator", f"The tables lack this operator of {case.domain}; a plugin may have it.")
        if format == "onnx" and case.opset not in _COVERED and (case.standard or rows):
            return "", unknown("opset", f"The tables cover opsets {_COVERED[0]}-{_COVERED[-1]}, not {case.opset}.")
        if rows and case.schema:
            listed = ", ".join(str(Opsets.parse(row["opsets"])) for row in rows)
            return "", unsupported("opset", f"{case.op} is listed for opsets {listed}, not {case.opset}.")
        return "", unsupported("operator", NO_SUCH_OPERATOR)

    def _by_kernels(self, case: Case, op_type: str) -> Answer:
        evidence = "stores" if self._stores else "table"
        # A variable's handle does not tell what it holds, and a body's operators are judged themselves.
        dtype = None if case.dtype == "resource" or case.node.subgraphs else case.dtype
        kernels = self._stores.kernels(op_type) if self._stores else _listed_kernels(op_type)
        if op_type in self._kernel_less or (not kernels and not self._stores):
            if dtype is None or dtype in _COMMON_DTYPES or op_type in self._kernel_less - {_EXPANDED} or "(" in dtype:
                return Answer()
            return Answer((unknown("dtype", f"Nothing here says whether it runs in {dtype}."),))
        if not kernels:
            if self._stores and self._stores.is_rewritten(op_type):
                text = f"{op_type} has no kernel on any chip, so it runs only if atc rewrites it."
                return Answer((unknown("operator", text),), evidence)
            text = f"{NO_SUCH_OPERATOR} The stores of {self._family} have no kernel {op_type}."
            return Answer((unsupported("operator", text),), evidence)
        # The lists give the first input's dtypes, and a converted operator's first input may be another of the node's.
        dtypes = [dtype, *(value.dtype for value in case.inputs[:1] if value)]
        fitting = [k for k in kernels if dtype is None or not k.dtypes or not k.dtypes.isdisjoint(dtypes)]
        lowered = [kernel for kernel in kernels if dtype == "float32" and "float16" in kernel.dtypes]
        if not fitting and not lowered:
            text = f"No kernel of {op_type} is listed for {dtype}; atc may cast it."
            return Answer((unknown("dtype", text),), evidence)
        # MindSpore's list is partial: that it has only an AICPU kernel does not rule out one for AICORE.
        if not self._stores and all(kernel.engine != "AICORE" for kernel in kernels):
            return Answer()
        reasons = (caveat("Its kernel takes float16, so atc has to lower float32."),) * bool(
            self._stores and not fitting
        )
        return Answer(reasons, evidence, engine=(fitting or lowered)[0].engine, predicted=True)

    def _constraints(self, case: Case) -> Iterator[Reason]:
        for rule, broken in self.rules.unmet(case):
            if case.op == "Pad" and case.node.attributes.get("mode", "constant") != "constant":
                continue  # The rule is on the fill value, which only this mode uses.
            if rule.effect in _EFFECTS and broken:
                yield caveat(f"A manual of 2022 says that {rule}, {_EFFECTS[rule.effect]}.")
            elif broken:
                yield unknown("constraint", f"A manual of 2022 says that {rule}; newer toolkits may allow more.")
            elif rule.effect not in _EFFECTS:
                yield caveat(f"Not checked: a manual of 2022 says that {rule}.")

    def attempt(self, survey: Survey) -> dict[Site, Answer]:
        program, settings, format = self._toolkit.atc, self._settings, survey.graph.format
        if not program or not settings.compile or settings.model is None:
            return {}
        if format == "caffe" and settings.weight is None:
            self.notes.append("atc was not run, since it needs a Caffe net's weights; give them with -w.")
            return {}
        options = {
            "model": settings.model.absolute(),
            "framework": atc.FRAMEWORKS[format],
            "soc_version": self._chip,
            "weight": settings.weight.absolute() if settings.weight and format == "caffe" else None,
            "input_shape": settings.input_shape,
        }
        result = atc.compile_model(program, options, settings.timeout)
        if result.succeeded:
            self.evidence = [f"a compilation with {program}", *self.evidence * any(not s.reached for s in survey.sites)]
            if result.trouble:
                self.notes.append(f"The model compiles, but its converted names are not known: atc {result.trouble}.")
            return {site: _compiled(result.converted.get(site.node.name)) for site in survey.sites if site.reached}
        answers = self._blamed(result.complaints, survey)
        if answers:
            self.evidence.insert(0, f"a failed compilation with {program}, for the operators that it names")
        rest = "The operators that it does not name are" if answers else "It names no operator of the model, so all are"
        self.notes.append(f"The model did not compile: atc {result.trouble.rstrip('.')}. {rest} judged without it.")
        return answers

    def _blamed(self, complaints: list[atc.Complaint], survey: Survey) -> dict[Site, Answer]:
        named: dict[str, list[Site]] = {}
        typed: dict[str, list[Site]] = {}
        op_types = {case: self._mapped(case, survey.graph.format)[0] for case in survey.cases.values()}
        for site in survey.sites:
            case = site.cases[0]
            named.setdefault(site.node.name, []).append(site)
            for spelling in {case.op, op_types[case], f"{case.domain or 'ai.onnx'}::{case.opset}::{case.op}"} - {""}:
                typed.setdefault(spelling, []).append(site)
        answers: dict[Site, Answer] = {}
        for complaint in complaints:
            of_type = dict.fromkeys(typed.get(complaint.type, ()))
            # The parser names the parts of an expanded node as in PartitionedCall_Conv_52_Conv2D_12.
            part = re.fullmatch(rf"{_EXPANDED}_(.+)_[A-Za-z0-9]+_\d+", complaint.name or "")
            namesakes = named.get(complaint.name or "\0") or (named.get(part[1], []) if part else [])
            sites = [site for site in namesakes if site in of_type] or namesakes
            reason = unsupported("compiler", f"{NO_SUCH_OPERATOR} {complaint.text}")
            if complaint.is_general:
                sites = [*sites, *of_type]
            elif complaint.name is None and not any(c.name and c.type == complaint.type for c in complaints):
                sites = list(of_type)
                if len({site.cases[0] for site in sites}) > 1:
                    reason = unknown("compiler", f"For one or more operators of this type, {complaint.text}")
            for site in sites:
                answers[site] = answers.get(site, Answer((), "atc", op_type=op_types[site.cases[0]])).adding(reason)
        return answers


@functools.cache
def _listed_kernels(op_type: str) -> list[Kernel]:
    rows = [row for row in tables.rows("ascend_kernels") if row["ascend_op"] == op_type]
    return sorted(Kernel(row["engine"], frozenset(row["first_input_dtypes"].split())) for row in rows)


def _compiled(converted: atc.Converted | None) -> Answer:
    if converted is None:
        return Answer(
            (caveat("The compiled model has no operator for it: folded, fused or renamed."),), "atc", accepted=True
        )
    return Answer((), "atc", converted.name, converted.type, converted.engine, accepted=True)
