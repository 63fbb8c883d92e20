"""A report as text that fits one screen."""

from __future__ import annotations

import math
import os
import re
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from layerglass.base.printing import first_few, percent, printable
from layerglass.report.folding import folded

if TYPE_CHECKING:
    from layerglass.report.result import Culprit, Report, Step

Line = list[tuple[str, str]]
"""Pieces of text, each with a terminal style."""

WIDTH = 110
_STYLES = {
    "match": "bold green",
    "noise": "bold yellow",
    "degraded": "bold red",
    "diverged": "bold red",
    "inconclusive": "bold magenta",
}
_CULPRITS_IN_FULL = 3
_CULPRITS_IN_BRIEF = 5
_MOST_LISTED = 4


def report_text(report: Report) -> str:
    return "\n".join("".join(text for text, _ in line) for line in report_lines(report))


def report_lines(report: Report, width: int = WIDTH, command: str | None = None) -> list[Line]:
    """`command` is the one that made the report, so that the next one can be spelled out."""
    return [[(printable(text), style) for text, style in line] for line in _lines(report, width, command)]


def wrapped(text: str, width: int, style: str = "", label: Line | None = None) -> Iterator[Line]:
    """The `label` stands before the first row, and the other rows are indented by its length."""
    indent = sum(len(piece) for piece, _ in label or ())
    rows = textwrap.wrap(text, max(width - indent, 30), break_long_words=False, break_on_hyphens=False)
    for index, row in enumerate(rows):
        yield [*(label if label and not index else [(" " * indent, "")]), (row, style)]


def _lines(report: Report, width: int, command: str | None) -> Iterator[Line]:
    from layerglass.report.contributors import contributor_lines
    from layerglass.report.outputs import next_step_lines, output_lines

    def labelled(label: str, text: str) -> Iterator[Line]:
        return wrapped(text, width, label=[(f"   {label:8}", "dim")])

    verdict = [(report.verdict.upper(), _STYLES[report.verdict]), ("  ", "")]
    yield from wrapped(report.headline, width, label=verdict)
    yield []
    if report.generation:
        from layerglass.report.generation_text import generation_lines

        yield from generation_lines(report.generation, width)
    entries = folded(report.culprits)
    lowered = next((step.precision for step in report.contributors if step.precision != "float32"), None)
    for number, culprit, alike in entries[:_CULPRITS_IN_FULL]:
        yield [(f"{number}. ", ""), (culprit.module or culprit.node, "bold")]
        for label, fact in _facts(culprit, lowered):
            yield [(f"   {label:8}", "dim"), (fact, "")]
        if culprit.cause:
            yield from labelled("cause", culprit.explanation)
        else:
            yield from labelled("seen", " ".join(filter(None, (culprit.explanation, culprit.pattern))))
        if alike:
            yield from labelled("again", _again(alike))
        elif culprit.proof and report.culprits[1:]:
            left = percent(culprit.proof.output_error)
            yield [("   proof   ", "dim"), (f"fixing only this leaves an output error of {left}", "")]
        if culprit.repro:
            yield [("   repro   ", "dim"), (f"python {shlex.quote(culprit.repro)}", "")]
        yield []
    rest = entries[_CULPRITS_IN_FULL:]
    for number, culprit, alike in rest[:_CULPRITS_IN_BRIEF]:
        brief = f"  {culprit.operator}, {percent(culprit.error)}{f', {culprit.cause.kind}' if culprit.cause else ''}"
        yield [
            (f"{number}. ", ""),
            (place_of(culprit), "bold"),
            (brief + f", and {len(alike)} alike" * bool(alike), ""),
        ]
    if unlisted := sum(1 + len(alike) for _, _, alike in rest[_CULPRITS_IN_BRIEF:]):
        yield [(f"... and {unlisted} more; --json lists them all.", "")]
    if rest:
        yield []
    if report.proof:
        yield from wrapped(report.proof.text, width)
        yield []
    steps = [step for step in report.contributors if step.cause or not report.advice]  # Advice has its own ranking.
    if report.verdict in ("noise", "degraded"):
        yield from output_lines(report, width)
        yield from contributor_lines(steps, width) if steps else ()
    elif not report.generation and any(output.kl is not None for output in report.outputs):
        yield from output_lines(report, width)
    if report.verdict == "degraded" and not (report.advice or report.optimizer):
        yield from next_step_lines(report, width, command)
    if report.optimizer or report.sweep or report.advice:
        from layerglass.report.sections import section_lines

        yield from section_lines(report, width)
    if report.recorded and report.recorded.get("stages"):
        from layerglass.report.stages import stage_lines

        yield from stage_lines(report.recorded["stages"], report.recorded["parts_at"])
    elif report.recorded and report.recorded["places"][1:]:
        from layerglass.report.places import table_lines

        yield from table_lines(report.recorded["places"], width)
    coverage = f"Compared {math.floor(report.coverage * 100)}% of the suspect's operators."
    missing = report.not_compared[:_MOST_LISTED]
    if len(report.not_compared) > _MOST_LISTED:
        missing.append(f"{len(report.not_compared) - _MOST_LISTED} more, which --json lists")
    yield from wrapped(f"{coverage} Not compared: {'; '.join(missing)}." if missing else coverage, width)
    for note in report.notes:
        yield from wrapped(note, width, label=[("Note: ", "dim")])


def _again(alike: list[Culprit]) -> str:
    places = first_few([other.module or other.node for other in alike], _MOST_LISTED)
    if alike[0].cause:
        return f"the same cause in {places}"
    errors = sorted(other.error for other in alike if not math.isnan(other.error))
    sizes = " to ".join(dict.fromkeys(map(percent, errors[:1] + errors[-1:])))
    return f"a similar difference{f' of {sizes}' if sizes else ''} in {places}"


def place_of(step: Step) -> str:
    names_its_module = (step.module or "").replace(".", "/") in step.node.replace(".", "/")
    return step.node if names_its_module else f"{step.module} ({step.node})"


def _facts(culprit: Culprit, lowered: str | None) -> Iterator[tuple[str, str]]:
    stage = {"backward": ", in the backward pass", "optimized": ", in the optimized graph"}.get(culprit.stage, "")
    if culprit.operator == culprit.stage:  # A stage of a training step, which is no call.
        yield "stage", f"{culprit.stage}, in step {culprit.step}"
        if not math.isnan(culprit.error):
            yield "error", f"{percent(culprit.error)}, in the result of this stage"
        return
    yield "node", f"{culprit.node} ({culprit.operator}){stage}"
    if culprit.golden_module and not f".{culprit.module}".endswith(f".{culprit.golden_module}"):
        yield "golden", culprit.golden_module
    if culprit.step or culprit.rank:
        yield "in", f"step {culprit.step}, rank {culprit.rank}"
    if culprit.file:
        yield "file", culprit.file
    if (step := culprit.decoding_step) is not None:
        yield "when", f"at decoding step {step}, which reads new token {step}" if step else "while it reads the prompt"
    if culprit.source:
        source = re.sub(r".*[/\\](site|dist)-packages[/\\]", "", culprit.source)
        yield "source", source.removeprefix(f"{Path.cwd()}{os.sep}")
    if generated := (culprit.compiled or {}).get("file"):
        yield "code", generated
    # A float32 step may read weights whose own rounding could not be taken out.
    source = "rounding" if culprit.precision == "float32" and culprit.expected > 1e-4 else culprit.precision
    noise = f", where {source} explains {percent(culprit.expected)}" if culprit.expected else ""
    if lowered and source == "float32":
        noise = f" more error than the rounding to {lowered} explains"
    if not math.isnan(culprit.error):
        yield "error", f"introduces {percent(culprit.error)}{noise}"
    if culprit.repeats:
        yield "also at", first_few(culprit.repeats)
