"""The part of a report's text on the outputs' figures, and on what to do about outputs that are not fit for use."""

from __future__ import annotations

from collections.abc import Iterator

from layerglass.report.figures import output_text
from layerglass.report.result import Report
from layerglass.report.wording import Line, wrapped

_MOST_OUTPUTS = 3
_LIMITS = {"kl": "--max-kl", "top1": "--min-top1", "agreement": "--min-top1", "cosine": "--min-cosine"}


def output_lines(report: Report, width: int) -> Iterator[Line]:
    """The unfit outputs come first."""
    shown = [output for output in report.outputs if output.error and output_text(output)]
    shown.sort(key=lambda output: output.shortfall is None)
    for output in shown[:_MOST_OUTPUTS]:
        kind = "" if output.kind in (output.suspect.rpartition(" ")[2], "other") else f" ({output.kind})"
        name = f'named "{output.suspect}"' if output.suspect.isdigit() else output.suspect
        name = kind.strip() if kind and name == "output" else name + kind
        yield from wrapped(f"{name}: {output_text(output)}", width, label=[("Output ", "dim")])
    if rest := shown[_MOST_OUTPUTS:]:
        yield [(f"... and {len(rest)} more; --json lists them all.", "dim")]
    if shown:
        yield []


def next_step_lines(report: Report, width: int, command: str | None) -> Iterator[Line]:
    """`command` is the one that made the report, if that is known."""
    label = [("Next: ", "bold")]
    has_cause = any(step.cause for step in report.contributors)
    start = "remove the cause above and compare again. If that is not enough, find" if has_cause else "find"
    task = f"{start} the layers to keep in higher precision"
    if report.recorded:
        yield from wrapped(f"{task}. Compare the two models themselves, with --advise.", width, label=label)
    elif all(step.precision == "float32" for step in report.contributors):
        yield from wrapped(
            "no step runs in low precision, so check whether real inputs give the same result.", width, label=label
        )
    elif command:
        yield from wrapped(f"{task}:", width, label=label)
        yield [(f"    {command} --advise", "cyan")]
    else:
        yield from wrapped(f"{task}. Compare again with --advise, or advise=True in Python.", width, label=label)
    unfit = [output for output in report.outputs if output.shortfall]
    options = dict.fromkeys(option for x in unfit for name, option in _LIMITS.items() if getattr(x, name) is not None)
    limits = " or ".join(options) or "--max-error"
    yield from wrapped(f"If these outputs are good enough for you, set your own limit with {limits}.", width)
    yield []
