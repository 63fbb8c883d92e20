"""The parts of a report's text on the optimizer, on a sweep and on precision."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from layerglass.base.arrays import FLOAT32_OUTPUT
from layerglass.base.printing import counted, first_few, percent
from layerglass.report.figures import FIGURES, figure_text
from layerglass.report.wording import Line, wrapped

if TYPE_CHECKING:
    from layerglass.report.result import Report

Entry = dict[str, Any]
"""As in the JSON, so a number may be the string "inf" in a report that was saved."""

_OUTCOMES = {
    "agrees": ("agrees", "green"),
    "differs": ("differs", "red"),
    "degraded": ("degraded", "red"),
    "fails": ("suspect fails", "red"),
    "declined": ("suspect rejects", "dim"),
    "refused": ("golden rejects", "dim"),
}
_MOST_NAMED = 6
_MOST_LAYERS = 8


def section_lines(report: Report, width: int) -> Iterator[Line]:
    for entry, lines in ((report.optimizer, _optimizer), (report.sweep, _sweep), (report.advice, _advice)):
        if entry:
            yield from lines(entry, width)
            yield []


def _optimizer(cure: Entry, width: int) -> Iterator[Line]:
    before, after = float(cure["error_before"]), float(cure["error_after"])
    if not (remedy := cure.get("remedy")):
        remedy = f"Switch off {' and '.join(cure['passes'])}" if cure["passes"] else f"Optimize at {cure['level']}"
        remedy += f" in ONNX Runtime {cure['runtime']}"
    yield from wrapped(f"{remedy}:", width, "bold")
    yield from _code(cure["code"])
    was = f"in place of {percent(before)}" if math.isfinite(before) else "where it now fails or gives NaN"
    checked = f"Checked: the model then differs from the graph as written by {percent(after)}, {was}."
    if not cure["passes"] and "level" in cure:
        checked += " No set of named passes does that."
    elif cure["passes"][1:]:
        checked += " No smaller set does that." if cure["smallest"] else " Each of these is needed."
    yield from wrapped(checked, width)


def _sweep(sweep: Entry, width: int) -> Iterator[Line]:
    trials = [trial for trial in sweep["trials"] if trial["varied"] == "given" or trial["outcome"] != "refused"]
    yield [(f"Tried {counted(len(trials), 'input')} that the golden takes:", "bold")]
    column = max(len(trial["varied"]) for trial in trials) + 4
    for varied in dict.fromkeys(trial["varied"] for trial in trials):
        own = sorted((trial for trial in trials if trial["varied"] == varied), key=lambda trial: trial["size"] or 0)
        if own[0]["size"] is None:
            own.sort(key=lambda trial: list(_OUTCOMES).index(trial["outcome"]))
        for index, (outcome, run) in enumerate(itertools.groupby(own, lambda trial: trial["outcome"])):
            word, style = _OUTCOMES[outcome]
            rows = textwrap.wrap(_run_of(list(run)), max(width - column - 18, 30), break_on_hyphens=False)
            yield [(f"  {'' if index else varied}".ljust(column), ""), (word.ljust(18), style), (rows[0], "")]
            yield from ([(" " * (column + 18) + row, "")] for row in rows[1:])
    yield from _distribution(sweep.get("distribution", {}))
    for fixed in sweep["fixed_sizes"]:
        if not sweep["diagnosed"].startswith(fixed["dimension"]) or fixed["how"] == "declared":
            yield from wrapped(fixed["explanation"], width)
    shapes = first_few([f"{name} {shape}" for name, shape in sweep["shapes"].items()], _MOST_NAMED)
    yield from wrapped(f"This report is on {sweep['diagnosed']}: {shapes}.", width)


def _distribution(spread: Entry) -> Iterator[Line]:
    columns = {"best": "best", "median": "median", "p90": "9 in 10", "worst": "worst"}
    if spread and float(spread["error"]["worst"]) > FLOAT32_OUTPUT:
        yield [(" " * 22 + "".join(f"{title:>11}" for title in columns.values()), "dim")]
        for name, row in spread.items():
            figures = "".join(f"{figure_text(name, float(row[key])):>11}" for key in columns)
            on = f"  on {row['worst_input']}" * (row["worst"] != row["best"])
            yield [(f"  {FIGURES[name]:20}{figures}", ""), (on, "dim")]


def _run_of(trials: list[Entry]) -> str:
    names = [trial["input"] if trial["size"] is None else str(trial["size"]) for trial in trials]
    if len(names) > _MOST_NAMED:
        sized = trials[0]["size"] is not None
        names = (
            [f"{len(names)} sizes from {names[0]} to {names[-1]}"] if sized else [*names[:4], f"{len(names) - 4} more"]
        )
    errors = [float(trial["error"]) for trial in trials if trial["error"] is not None]
    if any(trial["reason"] for trial in trials) and errors:
        return f"{', '.join(names)} (in shape)"
    return ", ".join(names) + (f" ({'up to ' * (len(errors) > 1)}{percent(max(errors))})" if errors else "")


def _advice(advice: Entry, width: int) -> Iterator[Line]:
    layers = advice["layers"]
    if advice.get("recalibrate"):
        first = "Calibrate again first, on inputs like these. The advice below is for the ranges as they are now."
        yield from wrapped(first, width, "bold")
        yield []
    yield [("Layers by their share of the output error:", "bold")]
    yield [(f"  {'share':>7}  {'own error':>9}  {'weights':>11}", "dim")]
    for layer in layers[:_MOST_LAYERS]:
        figures = f"  {float(layer['share']):>7.1%}  {percent(float(layer['error'])):>9}  {layer['weights']:>11,}  "
        yield [(figures + layer["name"], ""), (f"  {layer['operator']}", "dim")]
    if rest := layers[_MOST_LAYERS:]:
        yield [(f"  {sum(float(layer['share']) for layer in rest):>7.1%}  in {len(rest)} more; --json lists them", "")]
    yield []
    before, after, target = (percent(float(advice[key])) for key in ("error_before", "error_after", "target"))
    if not advice["code"]:
        ending = "already within" if advice["reached"] else "and no choice of nodes brought it down towards"
        yield from wrapped(f"The output error is {before}, {ending} {target}.", width)
        return
    kept = counted(len(advice["keep"]), "module" if advice["scheme"] == "pytorch" else "node")
    weights = f"{advice['weights_kept']:,} of the {advice['weights']:,} weights that are now in low precision"
    remedy = f"Keep {kept} in float32, with {weights}"
    if changed := " and ".join(f"{key}={value}" for key, value in advice.get("changed", {}).items()):
        remedy = f"Quantize with {changed}. {remedy if advice['keep'] else 'No more nodes need float32'}"
    yield from wrapped(f"{remedy}:", width, "bold")
    yield from _code(advice["code"])
    how = "Built and run" if advice["verified"] else "Estimated, not built"
    outcome = "within" if advice["reached"] else "still above"
    yield from wrapped(f"{how}: the output error goes from {before} to {after}, {outcome} {target}.", width)
    if (plain := advice.get("unchanged")) and plain["keep"]:
        cost = f"{counted(len(plain['keep']), 'node')} with {plain['weights_kept']:,} weights"
        left = percent(float(plain["error_after"]))
        yield from wrapped(
            f"With the suspect's own settings, keeping {cost} gives {left}; --json has that code.", width
        )


def _code(code: str) -> Iterator[Line]:
    """Never wrapped, so that it can be pasted."""
    return ([(f"    {row}", "cyan")] for row in code.split("\n"))
