"""A call at which an error starts, and the sentence that says so."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from layerglass.base.arrays import LARGEST_FLOAT16, roundoff
from layerglass.base.printing import percent
from layerglass.formats.calls import MODULE, OPERATOR, Call, Slot, source_of
from layerglass.report.result import Culprit


class JumpKind(enum.Enum):
    CALL = enum.auto()
    OVERFLOW = enum.auto()
    WEIGHTS = enum.auto()
    """An earlier step may have caused it."""
    COLLECTIVE = enum.auto()
    """Another rank may have caused it."""
    DATA = enum.auto()
    """The runs were fed different things, which is no fault of the model."""
    RANDOM = enum.auto()


@dataclass(slots=True)
class ErrorJump:
    """A call at which the error grows more than rounding explains. It may become a culprit."""

    call: Call
    kind: JumpKind
    error: float
    allowed: float
    explanation: str
    region: list[Call] = field(default_factory=list)
    in_backward: bool = False
    """It lies before a backward call, in code that was not recorded."""

    @property
    def precision(self) -> str:
        return next((slot.dtype for slot in self.call.outputs if "float" in slot.dtype), "float32")

    @property
    def expected(self) -> float:
        return roundoff(self.precision) if self.error < math.inf else 0.0

    def culprit(self, partner: Call | None) -> Culprit:
        call = self.call
        return Culprit(
            node=call.name,
            module=call.module,
            operator=call.op,
            source=source_of(call),
            error=self.error,
            expected=self.expected,
            precision=self.precision,
            explanation=self.explanation,
            stage="backward" if call.backward else "forward",
            golden_node=partner.name if partner else None,
            golden_module=partner.module if partner else None,
            region=list(dict.fromkeys(other.name for other in (*self.region, call))),
            repeats=[],
        )


def amount(error: float, exact: bool) -> str:
    if error == math.inf:
        return "holds NaN or Inf"
    return f"differs by {percent(error)}" if exact else f"differs by {percent(error)} in its statistics"


def changed_setting(golden: Call, suspect: Call) -> tuple[str, float] | None:
    """Words for an argument that differs, and by how much if it is a real number."""
    changes = []
    for key, value in (suspect.settings or {}).items():
        other = (golden.settings or {}).get(key, value)
        if other != value and str(other) != str(value):
            real = isinstance(value, float) and isinstance(other, float) and min(value, other) > -1e3
            apart = abs(value - other) / (abs(other) or 1.0) if real else 0.0
            shown = [f"{float(f'{each:.7g}')}" if apart > 1e-6 else repr(each) for each in (value, other)]
            changes.append((f"its argument {key} is {shown[0]} where the golden has {shown[1]}", apart))
    return max(changes, key=lambda change: change[1], default=None)


def of_output(golden: Call, suspect: Call, error: float, inherited: float, exact: bool) -> str:
    before = f"its inputs differ by {percent(inherited)} at most" if inherited else "its inputs agree"
    if golden.op != suspect.op:
        reason = f"; the golden runs {golden.op} here"
    elif change := changed_setting(golden, suspect):
        reason = f"; {change[0]}"
    else:
        reason = "; no call recorded inside it explains that" if suspect.children else ""
    return f"Its {'gradient' if suspect.backward else 'result'} {amount(error, exact)} although {before}{reason}."


def of_overflow(call: Call, result: Slot) -> str:
    what = "NaN" if result.max is not None and math.isnan(result.max) else "Inf"
    reach = _reach(call.inputs)
    if result.dtype == "float16" and reach > LARGEST_FLOAT16:
        return f"It overflows: its input reaches {reach:.3g}, and float16 ends at 65,504."
    return f"It makes {what} in {result.dtype} from finite inputs" + (f" that reach {reach:.3g}." if reach else ".")


def unseen_overflow(before: Call, reader: Call, parent: Call, allowed: float) -> ErrorJump:
    """Blames the nearest operator with tensors. msprobe 26 names conversions without recording theirs."""
    following = parent.children[parent.children.index(before) + 1 :] if before in parent.children else []
    silent = list(itertools.takewhile(lambda call: call.kind == OPERATOR and not call.outputs, following))
    between = f"{silent[0].name} runs in between, but its tensors were" if silent else "the operator in between was"
    sentence = (
        f"Its result is finite and reaches {_reach(before.outputs):.3g}, and {reader.name} then meets NaN or Inf; "
        f"{between} not recorded."
    )
    return ErrorJump(before, JumpKind.OVERFLOW, math.inf, allowed, sentence, [before, *silent])


def of_gap(blamed: Call, reader: Call, before: Call | None, missing: list[Call], words: str) -> str:
    """The error is there when `reader` starts, and no recorded call made it."""
    if missing:
        return f"The golden runs {missing[0].name} and the suspect does not, so the input of {reader.name} {words}."
    if blamed is reader:
        return f"An input {words}, and no recorded call made it: it is a weight, or comes from an unrecorded operator."
    after = f" after {before.name}" if before and before.kind == MODULE else ""
    return f"The input of {reader.name} {words}, and the code that makes it{after} was not recorded."


def _reach(slots: Sequence[Slot]) -> float:
    ends = [abs(end) for slot in slots for end in (slot.max, slot.min) if end is not None]
    return max((end for end in ends if end < math.inf), default=0.0)
