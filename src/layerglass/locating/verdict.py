"""Turns the facts of a comparison, live or recorded, into its verdict and its headline."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from typing_extensions import Unpack

from layerglass.base.arrays import FLOAT32_OUTPUT, PLAIN_FLOAT32
from layerglass.base.printing import counted
from layerglass.report.result import Verdict

WORST_FIRST: tuple[Verdict, ...] = ("diverged", "degraded", "inconclusive", "noise", "match")
PASSING: tuple[Verdict, ...] = ("noise", "match")
FAULTLESS: tuple[Verdict, ...] = ("degraded", *PASSING)
_MOST_AMPLIFIED = 1e-2
"""The largest error that is put down to a model amplifying float32 rounding."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Facts:
    error: float | None = None
    """The error of the outputs or, between recordings, the largest of any call."""
    difference: str = ""
    """A sentence that gives that error."""
    unit: str = "step"
    """What the headline calls the things that were compared."""
    faults: int = 0
    rest_is_verified: bool = False
    doubt: str | None = None
    """Why a fault could have been missed. With a doubt, the suspect never passes."""
    has_ignored_faults: bool = False
    has_tolerance: bool = False
    low_precisions: Sequence[str] = ()
    """The types narrower than float32 whose rounding was seen, the commonest first."""
    most_rounding: float = math.inf
    """The largest error that their rounding can explain. There is no limit if each step was checked by itself."""
    near_tie_flipped: bool = False
    only_compiled_differs: bool = False
    """The traces agree, and the error comes from running a model as compiled."""
    shortfall: str | None = None
    """Why the outputs are not fit for use."""
    outputs_are_fit: bool = False
    """They were measured, and are within the limits."""


def is_worse(verdict: Verdict, other: Verdict) -> bool:
    """Two verdicts that both pass count as equal."""
    return verdict not in PASSING and WORST_FIRST.index(verdict) < WORST_FIRST.index(other)


def hidden_kernels(name: str) -> str:
    return (
        f"{name} differs a little. It ran as compiled code, where an approximate kernel cannot be told from a fault. "
        "Capture it with eager=True."
    )


def decide(facts: Facts) -> tuple[Verdict, str]:
    verdict, *sentences = _verdict_and_sentences(facts)
    return verdict, " ".join(filter(None, sentences))


def _verdict_and_sentences(facts: Facts) -> tuple[Verdict, Unpack[tuple[str, ...]]]:
    error, difference, unit = facts.error or 0.0, facts.difference, facts.unit
    if facts.faults:
        rest = "All other compared steps are right." if facts.rest_is_verified else ""
        return "diverged", f"{counted(facts.faults, 'fault')}.", difference, rest
    if facts.doubt:
        return "inconclusive", facts.doubt, facts.shortfall or ""
    if facts.shortfall:
        return "degraded", facts.shortfall, difference if math.isfinite(error) else "", _why_no_fault(facts)
    if facts.only_compiled_differs and FLOAT32_OUTPUT < error < math.inf:
        return "noise", f"{difference.removesuffix('.')}, because compiled code rounds in other places."
    if facts.has_ignored_faults:
        return "noise" if facts.low_precisions else "match", "No fault, apart from what you ignore.", difference
    if not math.isfinite(error):
        return "inconclusive", f"No {unit} was found at fault.", difference
    if facts.has_tolerance and error > FLOAT32_OUTPUT:
        return "noise", f"No {unit} is off by more than your tolerance.", difference
    if facts.low_precisions and (facts.error is None or error > PLAIN_FLOAT32):
        rounding = f"{_rounding(facts)}, but"
        if error > facts.most_rounding:
            return "inconclusive", difference, rounding, "the error grows so large that a fault could hide in it."
        if facts.outputs_are_fit:
            return "noise", difference, f"{_rounding(facts)}, and the outputs are within the limits on this input."
        return "noise", difference, rounding, "that does not make the error harmless: check it against your own metric."
    if error <= FLOAT32_OUTPUT:
        return "match", f"Every {unit} compared agrees to float32 rounding.", difference
    if error <= _MOST_AMPLIFIED or facts.near_tie_flipped:
        return "noise", difference, f"Every {unit} agrees to float32 rounding, which this model amplifies."
    reasons = "the model amplifies it, or differs from run to run."
    return "inconclusive", difference, f"Yet every {unit} agrees to float32 rounding:", reasons


def _rounding(facts: Facts) -> str:
    return f"Rounding to {' and '.join(facts.low_precisions[:2])} explains every {facts.unit}"


def _why_no_fault(facts: Facts) -> str:
    if facts.has_ignored_faults:
        return "No fault was found, apart from what you ignore."
    if facts.only_compiled_differs:
        return "The uncompiled steps agree, and compiled code rounds in other places."
    if facts.has_tolerance:
        return f"No {facts.unit} is off by more than your tolerance."
    if not math.isfinite(facts.error or 0):
        return f"No {facts.unit} was found at fault."
    if not facts.low_precisions:
        return f"Every {facts.unit} agrees to float32 rounding."
    hides = ", but the error grows so large that a fault could hide in it"
    return f"{_rounding(facts)}{hides * ((facts.error or 0) > facts.most_rounding)}."
