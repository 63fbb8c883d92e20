"""The task of comparing one step of one rank, and its result. A result holds no calls, so many can be kept."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from layerglass.formats.calls import Collective, Part, Place
from layerglass.graph import Graph
from layerglass.locating.limits import Limits
from layerglass.locating.recorded.jumps import JumpKind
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
    limits: Limits = field(default_factory=Limits)
    drifts: bool = False
    """Earlier updates were judged by themselves, so weights that differ are no finding."""
    with_graph: bool = True
    """False for the viewer, which draws the calls themselves."""


@dataclass(frozen=True, slots=True)
class Exchange:
    """One collective, and whether it sends and receives NaN or Inf."""

    node: str
    op: str
    kind: Collective
    sends: bool
    receives: bool


@dataclass(slots=True)
class StepResult:
    place: Place
    verdict: Verdict = "inconclusive"
    """The verdict if none of the findings turns out to be a fault."""
    reason: str = ""
    findings: list[tuple[JumpKind, Culprit]] = field(default_factory=list)
    largest_error: float | None = None
    coverage: float = 0.0
    output_error: float | None = None
    one_sided: bool = False
    weights_agree: bool = True
    most_weights_differ: bool = False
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


def merge_repeats(findings: Iterable[tuple[JumpKind, Culprit]]) -> list[tuple[JumpKind, Culprit]]:
    """Repeated calls of one faulty place, and their backward calls, are one entry, named by the first."""
    firsts: dict[tuple[Any, ...], tuple[JumpKind, Culprit]] = {}
    repeats: dict[tuple[Any, ...], dict[str, None]] = {}
    for kind, culprit in findings:
        key = (kind, culprit.module, culprit.operator, culprit.source if culprit.module is None else None)
        firsts.setdefault(key, (kind, culprit))
        repeats.setdefault(key, {}).update(dict.fromkeys([culprit.node, *culprit.repeats]))
    return [
        (kind, dataclasses.replace(first, repeats=list(repeats[key])[1:MOST_LISTED]))
        for key, (kind, first) in firsts.items()
    ]
