"""What every target provides."""

from __future__ import annotations

from collections.abc import Sequence

from layerglass.op_support.answers import Answer
from layerglass.op_support.cases import Case, Site
from layerglass.op_support.rules import Rules
from layerglass.op_support.survey import Survey


class Target:
    formats: tuple[str, ...] | None = ("onnx",)
    """The formats that it takes; None for any."""
    opsets: Sequence[int] = ()
    """Those worth converting a model to, best first."""
    inlines = True
    """It is known to expand an ONNX model's own functions."""
    basis = "table"
    """The kind of evidence behind `judge`, unless an answer names another."""

    def __init__(self, name: str, evidence: str, rules: Rules | None = None) -> None:
        self.name = name
        self.evidence = [evidence]
        """What the answers rest on, best first."""
        self.notes: list[str] = []
        self.rules = rules or Rules()
        self.watched = self.rules.watched

    def judge(self, case: Case, survey: Survey) -> Answer:
        """Whether the target has the operator at this opset and dtype, within its constraints."""
        raise NotImplementedError

    def attempt(self, survey: Survey) -> dict[Site, Answer]:
        """Try the model's file for real. Gives an answer for each operator on which that was conclusive."""
        return {}
