"""A provider of the installed ONNX Runtime, asked by creating sessions: for the model, or else for each case."""

from __future__ import annotations

import re

from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.processes import ChildError, CrashError, Worker
from layerglass.formats.contents import is_text
from layerglass.op_support.answers import NO_SUCH_OPERATOR, Answer, Reason, unknown, unsupported
from layerglass.op_support.cases import ANY_OP, SIZES, Case, Site
from layerglass.op_support.onnx.excerpts import excerpt
from layerglass.op_support.survey import Survey
from layerglass.op_support.targets import ort_probe
from layerglass.op_support.targets.base import Target
from layerglass.op_support.targets.lists import UNKNOWN_DTYPE

CPU = "CPUExecutionProvider"
_PROBE_IR_VERSION = 10
"""A runtime refuses a newer IR version than its own, which says nothing of the operators."""
_TIMEOUT = 1800
_PREFIX = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|\S+\.(?:cc|h):\d+ (?:.*?\) )?"
    r"|This is an invalid model\. |In Node, .*? , Error "
)
_TAKEN = Answer(evidence="runtime", accepted=True)


class RuntimeTarget(Target):
    opsets = (23, 21, 18, 17, 13)
    basis = "runtime"

    def __init__(self, provider: str, version: str, worker: Worker) -> None:
        name = "ort:" + provider.removesuffix("ExecutionProvider").lower()
        super().__init__(name, f"sessions of the installed ONNX Runtime {version} with {provider}")
        self._provider, self._worker = provider, worker
        self.watched = {(ANY_OP, SIZES)}  # A provider may take or leave any operator by its shapes.
        self._left_to_cpu = Answer((unsupported("operator", f"{provider} leaves it to the CPU."),), "runtime")

    def attempt(self, survey: Survey) -> dict[Site, Answer]:
        assert survey.onnx
        path = survey.onnx.file.path
        model = (
            str(path.absolute()) if path.is_file() and not is_text(path) else survey.onnx.written.SerializeToString()
        )
        try:
            placed = dict(self._session(model, optimize=True))
        except ChildError as error:
            self.notes.append(
                f"No session opens for the whole model, so each operator was tried alone: {_short_message(error)}"
            )
            return {}
        sites = [site for site in survey.sites if site.reached]
        if self._provider == CPU:
            return dict.fromkeys(sites, _TAKEN)
        # A node without a name, or one that an optimization replaced, is left for a session of its own.
        return {
            site: _TAKEN if placed[site.node.name] == self._provider else self._left_to_cpu
            for site in sites
            if not site.place and site.node.name and site.node.name in placed
        }

    def judge(self, case: Case, survey: Survey) -> Answer:
        assert survey.onnx
        model = excerpt(survey.onnx, [case], assumed="float32")
        model.ir_version = min(model.ir_version, _PROBE_IR_VERSION)
        typed = all(value.dtype for value in case.inputs if value)
        try:
            placed = self._session(model.SerializeToString(), optimize=False)
        except CrashError:
            return Answer((unknown("operator", "ONNX Runtime crashed on it."),), "runtime")
        except ChildError as error:
            return Answer((_refusal(case, error, typed),), "runtime")
        if not typed:
            return Answer((UNKNOWN_DTYPE,), "runtime", accepted=True)
        if self._provider != CPU and not placed:
            return Answer((unknown("operator", "This ONNX Runtime does not tell where it puts a node."),), "runtime")
        return _TAKEN if all(provider == self._provider for _, provider in placed) else self._left_to_cpu

    def _session(self, model: str | bytes, optimize: bool) -> list[tuple[str, str]]:
        placed = self._worker.call(ort_probe.session, model, self._provider, optimize, timeout=_TIMEOUT)
        if placed is None:
            raise LayerglassError(f"{self._provider} did not start; check its drivers and libraries")
        return placed


def _refusal(case: Case, error: ChildError, typed: bool) -> Reason:
    message = str(error)
    if re.search(r"official (released|support)|under development", message):
        return unsupported("opset", f"This ONNX Runtime does not take opset {case.opset}.")
    if case.node.subgraphs:
        return (
            unsupported("body", f"No session opens for it with its subgraphs: {_short_message(error)}")
            if typed
            else UNKNOWN_DTYPE
        )
    if "is not a registered function/op" in message or f"No Op registered for {case.op} " in message:
        return unsupported("operator", NO_SUCH_OPERATOR)
    if not typed:
        return UNKNOWN_DTYPE
    if "Could not find an implementation" in message or "Failed to find kernel" in message:
        dtypes = ", ".join(dict.fromkeys(v.dtype for v in (*case.inputs, *case.outputs) if v and v.dtype))
        return unsupported("dtype", f"{case.op} has no kernel for {dtypes} at opset {case.opset}.")
    if "locale" in message:
        return unknown("constraint", f"This machine lacks a locale that it needs: {_short_message(error)}")
    return unsupported("constraint", f"ONNX Runtime refuses it: {_short_message(error)}")


def _short_message(error: ChildError) -> str:
    return one_line(_PREFIX.sub("", str(error)))
