"""What one step of one rank shows. It is small and holds no tree, so that many can be gathered."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from layerglass.formats.calls import Part, Place
from layerglass.graph import Graph
from layerglass.locating.recorded.findings import Cause
from layerglass.locating.recorded.mapping import Overrides
from layerglass.report.result import Culprit, Output, Proof, Step, Verdict

MOST_LISTED = 100


@dataclass(frozen=True, slots=True)
class Task:
    place: Place
    suspect: Part
    golden: Part | None
    overrides: Overrides
    ignore: Sequence[str] = ()
    tolerance: float | None = None
    in_full: bool = False
    """Make the graph and the long lists too. Only one step of one rank is shown in full."""
    forward_only: bool = False
    """The golden was run for this comparison, and its backward pass was not asked for."""


@dataclass(frozen=True, slots=True)
class Exchange:
    """One collective, as far as NaN and Inf go."""

    node: str
    op: str
    sends: bool
    receives: bool


@dataclass(slots=True)
class Outcome:
    place: Place
    verdict: Verdict = "inconclusive"
    """What it is if none of the findings stands."""
    reason: str = ""
    findings: list[tuple[Cause, Culprit]] = field(default_factory=list)
    largest_error: float | None = None
    coverage: float = 0.0
    output_error: float | None = None
    one_sided: bool = False
    weights_agree: bool = True
    weights_apart: bool = False
    """Most modules' weights differ."""
    exchanges: list[Exchange] = field(default_factory=list)
    """Those up to the last that carries NaN or Inf."""
    arrival: str | None = None
    """The collective or the module's weight in which the first NaN or Inf appears, if it is not made here."""
    origin: Culprit | None = None
    """The call that makes the first NaN or Inf."""
    unused_names: set[str] = field(default_factory=set)
    unused_patterns: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    contributors: list[Step] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    graph: Graph | None = None
    proof: Proof | None = None
    written_report: str | None = None


def merged(findings: Iterable[tuple[Cause, Culprit]]) -> list[tuple[Cause, Culprit]]:
    """Repeated calls of one faulty place, and its backward twins, are one entry, named by the first."""
    firsts: dict[tuple[Any, ...], tuple[Cause, Culprit]] = {}
    repeats: dict[tuple[Any, ...], dict[str, None]] = {}
    for cause, culprit in findings:
        key = (cause, culprit.module, culprit.operator, culprit.source if culprit.module is None else None)
        firsts.setdefault(key, (cause, culprit))
        repeats.setdefault(key, {}).update(dict.fromkeys([culprit.node, *culprit.repeats]))
    return [
        (cause, dataclasses.replace(first, repeats=list(repeats[key])[1:MOST_LISTED]))
        for key, (cause, first) in firsts.items()
    ]
