"""What a check says of one operator."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal, NamedTuple


class Verdict(IntEnum):
    """Worst first, so that `min` joins verdicts."""

    UNSUPPORTED = 0
    UNKNOWN = 1
    SUPPORTED = 2

    @property
    def word(self) -> str:
        return self.name.lower()


Kind = Literal[
    "operator", "opset", "dtype", "constraint", "undefined", "schema", "input", "function", "body", "compiler", "caveat"
]


class Reason(NamedTuple):
    """Operators with an equal reason are reported together. With the verdict SUPPORTED it is only a caveat."""

    verdict: Verdict
    kind: Kind
    text: str


NO_SUCH_OPERATOR = "Op is unsupported."
"""msit's words, which users' scripts look for."""


@dataclass(frozen=True, slots=True, eq=False)
class Answer:
    reasons: tuple[Reason, ...] = ()
    evidence: str = "table"
    """One of "atc", "stores", "runtime" and "table"."""
    op_name: str = ""
    op_type: str = ""
    engine: str = "UNKNOWN"
    predicted: bool = False
    """The engine comes from a list, and not from a compilation."""
    accepted: bool = False
    """The target takes this very operator, whatever the format's standard says of it."""

    @property
    def verdict(self) -> Verdict:
        return min((reason.verdict for reason in self.reasons), default=Verdict.SUPPORTED)

    def adding(self, *reasons: Reason) -> Answer:
        return replace(self, reasons=tuple(dict.fromkeys(self.reasons + reasons))) if reasons else self


def unsupported(kind: Kind, text: str) -> Reason:
    return Reason(Verdict.UNSUPPORTED, kind, text)


def unknown(kind: Kind, text: str) -> Reason:
    return Reason(Verdict.UNKNOWN, kind, text)


def caveat(text: str) -> Reason:
    return Reason(Verdict.SUPPORTED, "caveat", text)
