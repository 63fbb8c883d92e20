"""Combines the three checks of each operator: the target's, the format's own, and that no input is empty."""

from __future__ import annotations

from layerglass.op_support import caffe_layers
from layerglass.op_support.answers import Answer, Reason, Verdict, caveat, unknown, unsupported
from layerglass.op_support.cases import Case, Site
from layerglass.op_support.survey import Survey
from layerglass.op_support.targets.base import Target

_FUNCTION = unknown("function", "It calls a function of the model, and the target is not known to expand those.")
_IN_BODY = {
    Verdict.UNSUPPORTED: unsupported("body", "Its function holds an unsupported operator."),
    Verdict.UNKNOWN: unknown("body", "Its function holds an operator whose support is unknown."),
}


def judge(survey: Survey, target: Target, attempted: dict[Site, Answer] | None = None) -> dict[Site, Answer]:
    """An answer for each site, in the survey's order. What a real attempt has settled is not asked again."""
    return _Judge(survey, target, attempted or {}).all()


class _Judge:
    def __init__(self, survey: Survey, target: Target, attempted: dict[Site, Answer]) -> None:
        self._survey, self._target, self._attempted = survey, target, attempted
        self._by_case: dict[tuple[Case, Answer | None], Answer] = {}
        self._faults: dict[Case, list[Reason]] = {}
        self._phased = survey.graph.format == "caffe" and any("phase" in s.node.attributes for s in survey.sites)

    def all(self) -> dict[Site, Answer]:
        return {site: self._of_site(site) for site in self._survey.sites}

    def _of_site(self, site: Site) -> Answer:
        settled = self._attempted.get(site)
        answer = self._of_case(site.cases[0], settled)
        for case in site.cases[1:]:
            other = self._of_case(case, settled)
            answer, other = (other, answer) if other.verdict < answer.verdict else (answer, other)
            answer = answer.adding(*other.reasons)
        return answer

    def _of_case(self, case: Case, settled: Answer | None) -> Answer:
        if (case, settled) not in self._by_case:
            answer = settled or self._of_target(case)
            if case not in self._faults:
                self._faults[case] = self._own_faults(case)
            # The target has the last word on what it takes, but the fault is still worth knowing.
            overruled = {"undefined"}
            if answer.evidence in ("atc", "runtime") and answer.verdict == Verdict.SUPPORTED:
                overruled |= {"schema", "opset"} | ({"input"} if settled else set())
            faults = [
                caveat(fault.text) if answer.accepted and fault.kind in overruled else fault
                for fault in self._faults[case]
            ]
            self._by_case[case, settled] = answer.adding(*faults)
        return self._by_case[case, settled]

    def _of_target(self, case: Case) -> Answer:
        if not case.calls:
            return self._target.judge(case, self._survey)
        if not case.node.subgraphs:
            return Answer((unsupported("schema", "A function of an ONNX model must not call itself."),))
        answer = Answer(evidence=self._target.basis)
        if not self._target.inlines:
            listed = self._target.judge(case, self._survey)
            if listed.verdict == Verdict.SUPPORTED:
                return listed
            answer = answer.adding(_FUNCTION)
        worst = min((self._of_case(inner, None).verdict for inner in case.runs), default=Verdict.SUPPORTED)
        return answer.adding(_IN_BODY[worst]) if worst in _IN_BODY else answer

    def _own_faults(self, case: Case) -> list[Reason]:
        missing = dict.fromkeys(value.name for value in case.inputs if value and value.missing)
        faults = [unsupported("input", f"input {','.join(missing)} is empty.")] if missing else []
        if onnx := self._survey.onnx:
            return faults + ([] if case.calls else onnx.schemas.faults(case, onnx.written.ir_version))
        return faults + (caffe_layers.faults(case, self._phased) if self._survey.graph.format == "caffe" else [])
