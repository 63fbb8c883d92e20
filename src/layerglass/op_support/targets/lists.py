"""Targets that a list of operators describes: TensorRT, some providers of ONNX Runtime, and a user's own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from layerglass.op_support import tables
from layerglass.op_support.answers import NO_SUCH_OPERATOR, Answer, Reason, caveat, unknown, unsupported
from layerglass.op_support.cases import Case, own_domain
from layerglass.op_support.dtypes import is_among
from layerglass.op_support.rules import Rules
from layerglass.op_support.survey import Survey
from layerglass.op_support.tables import Opsets
from layerglass.op_support.targets.base import Target

ANY_CUSTOM_DOMAIN = "?"
UNKNOWN_DTYPE = unknown("dtype", "Its dtype is neither in the file nor implied by it.")
_TENSORRT_OPSETS = {"10.15": range(9, 25), "10.1": range(9, 21)}


class Entry(NamedTuple):
    op: str
    domain: str = ""
    supported: bool = True
    opsets: Opsets = Opsets()
    dtypes: frozenset[str] = frozenset()
    restricted: bool = False
    """The source names restrictions, which the rules cover in part at best."""


class ListTarget(Target):
    """What the list leaves out is unsupported."""

    def __init__(self, name: str, evidence: str, entries: Iterable[Entry], rules: Rules | None = None) -> None:
        super().__init__(name, evidence, rules)
        self._entries: dict[tuple[str, str], list[Entry]] = {}
        for entry in entries:
            self._entries.setdefault((own_domain(entry.domain), entry.op), []).append(entry)

    def listed(self, case: Case) -> list[Entry]:
        custom = [] if case.standard else self._entries.get((ANY_CUSTOM_DOMAIN, case.op), [])
        return self._entries.get((case.domain, case.op), custom)

    def judge(self, case: Case, survey: Survey) -> Answer:
        entries = [entry for entry in self.listed(case) if entry.supported]
        if not entries:
            return Answer((unsupported("operator", NO_SUCH_OPERATOR),))
        current = [entry for entry in entries if case.opset in entry.opsets]
        if not current:
            opsets = ", ".join(dict.fromkeys(str(entry.opsets) for entry in entries))
            return Answer((unsupported("opset", f"{case.op} is listed for opsets {opsets}, not {case.opset}."),))
        reasons = list(self.dtype_reasons(case, current))
        for rule, broken in self.rules.unmet(case):
            reasons.append(unsupported("constraint", f"{rule}.") if broken else caveat(f"Not checked: {rule}."))
        if any(entry.restricted for entry in current):
            reasons.append(caveat("The target's manual has restrictions on it that are not all checked here."))
        return Answer(tuple(reasons), accepted=not case.standard)

    def dtypes_of(self, case: Case) -> list[str | None]:
        casts = case.op in ("Cast", "CastLike") and case.outputs and case.outputs[0]
        return list(dict.fromkeys([case.dtype, casts.dtype] if casts else [case.dtype]))

    def dtype_reasons(self, case: Case, entries: list[Entry]) -> Iterator[Reason]:
        if all(entry.dtypes for entry in entries):
            listed = frozenset().union(*(entry.dtypes for entry in entries))
            for dtype in self.dtypes_of(case):
                if dtype is None:
                    yield UNKNOWN_DTYPE
                elif not is_among(dtype, listed):
                    yield self.unlisted_dtype(case, dtype, listed)

    def unlisted_dtype(self, case: Case, dtype: str, listed: frozenset[str]) -> Reason:
        return unsupported("dtype", f"{case.op} is listed for {', '.join(sorted(listed))}, not {dtype}.")


class TensorRT(ListTarget):
    def __init__(self, version: str) -> None:
        table = f"tensorrt_{version}"
        entries = [
            Entry(row["op"], "", row["supported"] == "1", Opsets(), frozenset(row["dtypes"].split()), restricted)
            for row in tables.rows(table)
            for restricted in [row["has_restrictions"] == "1"]
        ]
        rules = Rules.of(tables.rows(f"{table}_constraints")) if version == "10.15" else None
        super().__init__(f"tensorrt-{version}", f"a table, from {tables.credit(table)}", entries, rules)
        self._covered = _TENSORRT_OPSETS[version]
        self.opsets = [self._covered[-1], 17, 13]

    def judge(self, case: Case, survey: Survey) -> Answer:
        if case.domain:
            return Answer((unknown("operator", f"The table has nothing on the domain {case.domain}; a plugin may."),))
        answer = super().judge(case, survey)
        if case.opset not in self._covered and (answer.verdict or (case.standard and not self.listed(case))):
            span = f"{self._covered[0]}-{self._covered[-1]}"
            return Answer((unknown("opset", f"The table covers opsets {span}, not {case.opset}."),))
        return answer

    def unlisted_dtype(self, case: Case, dtype: str, listed: frozenset[str]) -> Reason:
        if dtype == "float64" and "float32" in listed:
            return caveat("TensorRT computes float64 as float32.")
        return super().unlisted_dtype(case, dtype, listed)


class NamesOnly(ListTarget):
    """A provider of which only the names of the operators are known."""

    def __init__(self, name: str, provider: str) -> None:
        rows = [row for row in tables.rows("ort_providers") if row["provider"] == provider]
        entries = [Entry(row["op"], row["domain"], restricted=row["has_restrictions"] == "1") for row in rows]
        source = tables.credit(only=rows[0]["source"])
        super().__init__(name, f"a table of names without opsets or dtypes, from {source}", entries)

    def dtype_reasons(self, case: Case, entries: list[Entry]) -> Iterator[Reason]:
        """A listed operator runs in some dtype, and float32 is taken to be among them."""
        ports = (*case.schema.inputs[:2], *case.schema.outputs[:1]) if case.schema else ()
        if any("float32" in port.dtypes for port in ports) and not case.op.startswith(("Dequantize", "QLinear")):
            for dtype in self.dtypes_of(case):
                if dtype is None:
                    yield UNKNOWN_DTYPE
                elif dtype != "float32":
                    yield unknown("dtype", f"The table names the operator, but says nothing of {dtype}.")
