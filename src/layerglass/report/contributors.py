"""The part of a report's text on the steps that do the outputs most harm."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from layerglass.base.printing import percent
from layerglass.report.result import Step
from layerglass.report.wording import Line, place_of, wrapped

HARM_MEASURES = {"kl": "KL divergence", "cosine": "cosine distance", "error": "error"}


def harm_text(harm: float, measure: str | None) -> str:
    return percent(harm) if measure == "error" else f"{harm:.2g}"


def contributor_lines(steps: Sequence[Step], width: int) -> Iterator[Line]:
    measure = next((step.measure for step in steps if step.measure), None)
    if measure:
        name = HARM_MEASURES.get(measure, measure)
        yield from wrapped(f"Steps that do most harm, by the outputs' {name} if only that step rounds:", width, "bold")
        yield [(f"  {'harm':>8} {'own error':>11}", "dim")]
    else:
        yield [("Steps with the largest rounding errors:", "bold")]
    told: set[str] = set()
    for step in steps:
        harm = f"  {'' if step.harm is None else harm_text(step.harm, measure):>8}" if measure else ""
        yield [
            (f"{harm} {percent(step.error):>11}  {place_of(step)}", ""),
            (f"  {step.operator}, {step.precision}", "dim"),
        ]
        if step.cause:
            text = "The same kind of cause." if step.cause.kind in told else step.cause.text
            told.add(step.cause.kind)
            yield from wrapped(text, width, label=[(f"{'cause':>{len(harm) + 12}}  ", "dim")])
    yield []
