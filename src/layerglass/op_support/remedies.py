"""Looks for conversions that fix a model's problems. Each is carried out in memory, and its result checked again."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.processes import ChildError
from layerglass.formats.onnx import native
from layerglass.formats.onnx.schema import pb
from layerglass.op_support.answers import Answer, Verdict
from layerglass.op_support.cases import Site
from layerglass.op_support.judging import judge
from layerglass.op_support.onnx.excerpts import excerpt
from layerglass.op_support.onnx.retyping import cast_around, retyped
from layerglass.op_support.survey import Survey
from layerglass.op_support.targets.base import Target

_MOST_NODES = 2000
"""Of a larger model, one node of each case is converted, so that advice costs less than reading did."""
_MOST_DECOMPOSITIONS = 12
_FIXABLE = {"operator", "opset", "dtype", "constraint", "function"}
_FLOATS = {"float64": "float32", "bfloat16": "float32", "float16": "float32", "float32": "float16"}
_INTEGERS = {"int64": "int32", "int32": "int64", "uint32": "int64", "uint64": "int64"}
_INTEGERS |= dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), "int32")
_INLINE = "Inline the model's functions with onnx.inliner.inline_local_functions"
_FAILURES = (ChildError, LayerglassError)


class Remedy(NamedTuple):
    kind: str
    """One of "inline", "opset", "dtype" and "decomposition"."""
    advice: str
    cures: dict[str, int]
    """The operator types that have no problem afterwards, and how many of each had one."""
    leaves: list[str]
    """The operator types that still have one."""
    checked: str


class _Checked:
    """A model with the target's answers."""

    def __init__(self, survey: Survey, answers: dict[Site, Answer]) -> None:
        assert survey.onnx
        self.survey, self.source = survey, survey.onnx
        distinct = {answer: answer.verdict for answer in set(answers.values())}
        self.problems = {site: a for site, a in answers.items() if distinct[a] != Verdict.SUPPORTED and site.reached}
        self.counts = Counter(site.node.op for site in self.problems)
        self._kinds = {a: {r.kind for r in a.reasons if r.verdict != Verdict.SUPPORTED} for a in distinct}

    def having(self, *kinds: str) -> list[Site]:
        return [site for site, answer in self.problems.items() if not self._kinds[answer].isdisjoint(kinds)]


def find_remedies(survey: Survey, target: Target, answers: dict[Site, Answer]) -> tuple[list[Remedy], list[str]]:
    """The remedies, and notes on conversions that fail."""
    if survey.onnx is None:
        return [], []
    original = _Checked(survey, answers)
    if not original.having(*_FIXABLE):
        return [], []
    search = _Search(original, target)
    with contextlib.suppress(*_FAILURES):
        search.run()
    return sorted(search.found, key=lambda remedy: -sum(remedy.cures.values())), search.notes


class _Search:
    def __init__(self, original: _Checked, target: Target) -> None:
        self._original = self._base = original
        self._target = target
        self._unconverted = original.counts
        self._first_steps: list[str] = []
        self._checked = "the converted model"
        self.found: list[Remedy] = []
        self.notes: list[str] = []

    def run(self) -> None:
        survey = self._original.survey
        if len(survey.sites) > _MOST_NODES:
            cases = dict.fromkeys(site.cases[0] for site in survey.main)
            self._base = self._check(excerpt(self._base.source, cases))
            self._unconverted = self._base.counts
            self._checked = f"a converted excerpt with each of the model's {len(cases):,} distinct nodes"
        if self._base.source.file.proto.functions:  # No other conversion looks into functions.
            calls = {site.node.op for site in self._base.having("function")}
            self._base = self._check(self._base.source.rewritten(native.inline, self._base.source.file.proto))
            if calls and not self._base.having("function"):
                self._record("inline", [_INLINE], calls, self._base)
            self._first_steps = [_INLINE]
        self._try_opsets()
        self._try_dtypes()
        self._try_decompositions()

    def _check(self, model: pb.ModelProto) -> _Checked:
        source = self._base.source.replaced(model)
        survey = Survey(source.graph, source, self._target.watched)
        return _Checked(survey, judge(survey, self._target))

    def _try(self, kind: str, steps: list[str], converted: pb.ModelProto) -> bool:
        """A conversion counts if it clears some type of operator, and gives no type more problems than it had."""
        after = self._check(converted)
        fixed = self._base.counts.keys() - after.counts.keys()
        return not after.counts - self._base.counts and self._record(kind, self._first_steps + steps, fixed, after)

    def _record(self, kind: str, steps: list[str], fixed: set[str], after: _Checked) -> bool:
        cures = {op: count for op, count in self._original.counts.most_common() if op in fixed - after.counts.keys()}
        if cures:
            advice = ", then ".join([steps[0], *(step[0].lower() + step[1:] for step in steps[1:])]) + "."
            # In an excerpt, a computed constant is an input, which a rule may object to for no fault of the model.
            artefacts = self._unconverted.keys() - self._original.counts.keys()
            self.found.append(Remedy(kind, advice, cures, sorted(after.counts.keys() - artefacts), self._checked))
        return bool(cures)

    def _try_opsets(self) -> None:
        source, current = self._base.source, self._base.source.opsets.get("")
        needed = bool(self._base.having("opset"))
        if current is None or not (needed or self._base.having("dtype")):
            return
        opsets = sorted(set(self._target.opsets) - {current}, key=lambda opset: abs(opset - current))
        failure, floor = "", 0
        for opset in opsets[: None if needed else 2]:
            if opset < floor:  # The converter goes down one opset at a time, so it would fail at the same place.
                continue
            cases = [case for case in self._base.survey.cases.values() if case.schema and not case.domain]
            late = sorted(
                {c.op for c in cases if c.schema and c.schema.expands and not source.schemas.find("", c.op, opset)}
            )
            steps = [_decomposing(late)] * bool(late)
            steps.append(f"Convert the model to opset {opset} with onnx.version_converter.convert_version")
            try:
                model = source.expanded(late) if late else source.file.proto
                if self._try("opset", steps, source.rewritten(native.convert, model, opset)):
                    return
            except _FAILURES as error:
                failure = (
                    failure or f"ONNX's converter cannot take the model to opset {opset} ({_short_message(error)})"
                )
                floor = opset if opset < current else floor
        if failure and needed:
            self.notes.append(f"{failure}. Exporting it again at that opset may help, which is not checked.")

    def _try_dtypes(self) -> None:
        source, sites = self._base.source, self._base.having("dtype")
        for old in _dtypes_of(sites):
            with contextlib.suppress(*_FAILURES):
                if new := _FLOATS.get(old):
                    step = f"Export or convert the model in {new} instead of {old}"
                    self._try("dtype", [step], retyped(source, old, new))
                elif new := _INTEGERS.get(old):
                    self._try_casts([site for site in sites if site.cases[0].dtype == old], old, new)

    def _try_casts(self, sites: list[Site], old: str, new: str) -> None:
        """The advice names its operators, so it leaves out those that have a problem in the new dtype too."""
        source = self._base.source
        failing = self._check(cast_around(source, sites, old, new)).counts
        if chosen := [site for site in sites if site.node.op not in failing and site.node.op in self._original.counts]:
            ops = ", ".join(sorted({site.node.op for site in chosen}))
            step = f"Cast {old} to {new} around {ops}" + ", if the values fit" * (old in ("int64", "uint64"))
            self._try("dtype", [step], cast_around(source, chosen, old, new))

    def _try_decompositions(self) -> None:
        cases = (site.cases[0] for site in self._base.having("operator", "dtype", "constraint"))
        ops = Counter(case.op for case in cases if case.schema and case.schema.expands and not case.domain)
        for op, _ in ops.most_common(_MOST_DECOMPOSITIONS):
            with contextlib.suppress(*_FAILURES):
                self._try("decomposition", [_decomposing([op])], self._base.source.expanded([op]))


def _dtypes_of(sites: list[Site]) -> Iterator[str]:
    cases = dict.fromkeys(site.cases[0] for site in sites)
    yield from filter(None, dict.fromkeys(case.dtype for case in cases))


def _decomposing(ops: list[str]) -> str:
    return f"Replace {', '.join(ops)} by the standard decomposition with onnx.inliner.inline_selected_functions"


def _short_message(error: Exception) -> str:
    if "has no registered schema" in str(error):  # The library leaves the blanks in this message unfilled.
        return "it does not know one of the operators"
    return one_line(re.sub(r".*Assertion `.*?` failed: ", "", str(error)), 160).rstrip(".")
