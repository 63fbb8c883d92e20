"""The result of a comparison, and the file that it is saved in."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_type_hints

from typing_extensions import Self

from layerglass.base.display import DisplayedWithGraph
from layerglass.base.errors import LayerglassError, one_line, refuse_newer
from layerglass.base.files import strict, to_json
from layerglass.base.limits import read_within
from layerglass.graph import Graph
from layerglass.graph.stored import from_stored, to_stored
from layerglass.report.generation import Generation
from layerglass.report.redaction import without_values
from layerglass.report.side_by_side import SideBySide

FORMAT = "layerglass-report"
VERSION = 1

Verdict = Literal["match", "noise", "degraded", "diverged", "inconclusive"]
Stage = Literal["weights", "data", "forward", "loss", "backward", "gradients", "optimizer", "optimized"]


@dataclass(frozen=True, kw_only=True)
class Step:
    """One of the suspect's operators, and the error that it introduces."""

    node: str
    module: str | None
    operator: str
    source: str | None
    error: float
    expected: float
    precision: str
    golden_module: str | None = None
    harm: float | None = None
    """For a contributor: how far its rounding alone moves the outputs, if that was measured."""
    measure: str | None = None
    """That of `harm`: "kl", "cosine" for 1 minus the cosine, or "error"."""
    cause: Cause | None = None


@dataclass(frozen=True, kw_only=True)
class Cause:
    """A hypothesis that reproduces the suspect's result. docs/reference/causes.md lists the kinds."""

    kind: str
    text: str
    details: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Remainder:
    output_error: float
    """What is left of it once the suspect has run again with its faults fixed."""


@dataclass(frozen=True, kw_only=True)
class Proof(Remainder):
    noise: float
    """The most that rounding should leave."""
    complete: bool
    text: str
    side: str = "suspect"
    """Which model ran again: the suspect with its faults fixed, or else the golden with them put in."""


@dataclass(frozen=True, kw_only=True)
class Culprit(Step):
    explanation: str
    stage: Stage
    golden_node: str | None
    region: list[str]
    """The nodes that the evidence cannot tell apart. `node` is the likeliest of them."""
    repeats: list[str]
    """Other nodes at which the same fault shows."""
    step: int | None = None
    rank: int | None = None
    """In a recording, where it first shows."""
    decoding_step: int | None = None
    """While decoding, the step at which it was first seen: 0 reads the prompt, and N the Nth new token."""
    file: str | None = None
    """For a model in several files, the one that holds the node."""
    pattern: str | None = None
    """What the error looks like, if no cause is known."""
    proof: Remainder | None = None
    """With only this culprit fixed."""
    repro: str | None = None
    """The path of its reproducer's script."""
    compiled: dict[str, str | None] | None = None
    """In compiled code: the compiler's `stage`, the `kernel` and the generated `file`, each if it is known."""


@dataclass(frozen=True, kw_only=True)
class Output:
    golden: str
    suspect: str
    error: float | None
    """Relative; for ids, the share that differ."""
    kind: str | None = None
    kl: float | None = None
    top1: float | None = None
    cosine: float | None = None
    agreement: float | None = None
    worst_part: float | None = None
    shortfall: str | None = None
    """Why it is not fit for use."""


@dataclass(frozen=True, kw_only=True)
class Report(DisplayedWithGraph):
    verdict: Verdict
    headline: str
    output_error: float | None
    coverage: float
    culprits: list[Culprit]
    contributors: list[Step]
    """The steps without a fault that do the outputs most harm, worst first."""
    not_compared: list[str]
    notes: list[str]
    outputs: list[Output]
    golden: str
    suspect: str
    graph: Graph = field(repr=False, compare=False)
    """The steps that the suspect took, with the overlays "status", "error" and "expected"."""
    proof: Proof | None = None
    """With all culprits fixed, or put into the golden."""
    recorded: dict[str, Any] | None = None
    """For a recording: its steps and ranks, and what was renamed or unmatched."""
    optimizer: dict[str, Any] | None = None
    """What to switch off, if ONNX Runtime's optimizer is at fault. See docs/guides/export.md."""
    sweep: dict[str, Any] | None = None
    """The inputs that were tried, if there were several. See docs/reference/sweep.md."""
    advice: dict[str, Any] | None = None
    """The layers to keep in higher precision, if that was asked for. See docs/guides/quantized.md."""
    generation: Generation | None = None
    """With `--generate`. See docs/guides/language-model.md."""
    holds_values: bool = field(default=True, compare=False)
    """False once values of the inputs, weights and activations have been left out."""
    tasks: Sequence[Any] = field(default=(), repr=False, compare=False)
    """How to read the recordings again, for writing a `.vis` file."""
    side_by_side: SideBySide | None = field(default=None, repr=False, compare=False)
    """What the viewer needs to show the golden too."""

    def to_dict(self, *, with_values: bool = False, with_texts: bool = False) -> dict[str, Any]:
        """What `--json` prints. `with_values` adds values of your data and `with_texts` the texts, as in `save`."""
        report = self if with_values else without_values(self, with_texts)
        fields = dataclasses.asdict(dataclasses.replace(report, graph=Graph(), tasks=(), side_by_side=None))
        del fields["graph"], fields["tasks"], fields["side_by_side"]
        return strict({"format": FORMAT, "version": VERSION, **fields})

    def __str__(self) -> str:
        from layerglass.report.wording import report_text

        return report_text(without_values(self, with_texts=True))

    def to_stored(self) -> str:
        """The saved form, with whatever values the report holds."""
        side_by_side = self.side_by_side.to_stored() if self.side_by_side else None
        return to_json({**self.to_dict(with_values=True), "graph": to_stored(self.graph), "exhibit": side_by_side})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return cls(**vars(parse_report(read_within(Path(path)), path)))
        except OSError as error:
            raise LayerglassError(f"{path}: {error.strerror}; check the path") from error


def parse_report(content: bytes | str, path: str | os.PathLike[str]) -> Report:
    import msgspec  # A comparison that loads no report starts faster without it.

    try:
        stored = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise LayerglassError(f"{path}: not a saved report; to compare two models, name both") from error
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise LayerglassError(f"{path}: not a saved report; to compare two models, name both")
    try:
        refuse_newer(f"{path}: the report", stored["version"], VERSION)
        types = get_type_hints(Report)
        names = (types.keys() & stored.keys()) - {"graph", "tasks", "side_by_side"}
        # Not strict, because NaN and Inf are stored as text.
        fields = {name: msgspec.convert(stored[name], types[name], strict=False) for name in names}
        side_by_side = SideBySide.from_stored(stored["exhibit"]) if stored.get("exhibit") else None
        report = Report(**fields, graph=_graph(stored.get("graph", {})), side_by_side=side_by_side)
        str(report)  # Finds values of the wrong type here, rather than in the middle of showing them.
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, ArithmeticError, RecursionError) as error:
        raise LayerglassError(f"{path}: the report is damaged ({one_line(error)}); save it again") from error
    return report


def _graph(stored: dict[str, Any]) -> Graph:
    """`--json` leaves the graph out, and what it printed can be loaded too."""
    graph = from_stored(stored)
    for name in graph.overlays.keys() & {"error", "expected", "accumulated"}:
        graph.overlays[name] = {node: float(error) for node, error in graph.overlays[name].items()}
    return graph
