"""Profiles and their comparisons as tables for the terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable

from layerglass.base.printing import duration, printable, size, table
from layerglass.profiling.comparison import Both, Comparison, change
from layerglass.profiling.measured import BACKWARD
from layerglass.profiling.result import ModuleRow, Profile

_WIDTH = 110
_TREE_LINES = 30
_TOP = 10


def profile_text(profile: Profile, depth: int | None = None, top: int = _TOP) -> str:
    backward = BACKWARD in profile.phases

    def share(seconds: float) -> str:
        return f"{seconds / profile.seconds:.1%}" if profile.seconds else ""

    peak = "" if profile.peak_bytes is None else f" Its tensors take up to {size(profile.peak_bytes)} at once."
    heading = f"{profile.model} on {profile.device}: {duration(profile.seconds)} a step ({profile.steps} timed).{peak}"
    phases = [[phase, duration(seconds), share(seconds)] for phase, seconds in profile.phases.items()]
    shown = _to_depth(profile.modules, depth)
    tree = [["Module", "Type", "Time", "Share", "Backward", "Allocated", "Kept", "Weights"]] + [
        [
            "  " * row.module.count(".") + (row.module.rpartition(".")[2] or "(model)"),
            row.type,
            duration(row.seconds),
            share(row.seconds),
            _cell(row.backward_seconds, duration),
            _cell(row.bytes, size),
            _cell(backward and row.kept_bytes, size),
            _cell(row.weight_bytes, size),
        ]
        for row in shown
    ]
    slowest = [["Slowest layers", "Type", "Calls", "Own time", "Share"]] + [
        [row.module or "(model)", row.type, f"{row.calls:g}", duration(row.self_seconds), share(row.self_seconds)]
        for row in sorted(profile.modules, key=lambda row: -row.self_seconds)[:top]
        if row.self_seconds
    ]
    operators = [["Operator", "Calls", "Time", "Share", "Backward", "Allocated"]] + [
        [
            row.operator,
            f"{row.calls:g}" if row.calls else "",
            duration(row.seconds),
            share(row.seconds),
            _cell(row.backward_seconds, duration),
            _cell(row.bytes, size),
        ]
        for row in profile.operators[:top]
    ]
    return _joined(
        _wrapped("", [heading]),
        _wrapped("Advice: ", (advice.message for advice in profile.advice)),
        _table([["Phase", "Time", "Share"], *phases]) * backward,
        _table(tree, words=2) if len(shown) > 1 else "",
        _table(slowest, words=2) * (len(shown) < len(profile.modules) - 1 or len(shown) <= 1),
        _table(operators),
        _wrapped("Note: ", profile.notes),
    )


def comparison_text(comparison: Comparison, top: int = _TOP) -> str:
    def row(name: str, both: Both, unit: Callable[[float], str] = duration) -> list[str]:
        ratio = f"{both[1] / both[0]:.2f}" if both[0] and both[1] is not None else ""
        sides = ["-" if figure is None else unit(figure) for figure in both]
        return [name, *sides, "+" * (change(both) > 0) + unit(change(both)), ratio]

    columns = ["First", "Second", "Change", "Ratio"]
    whole = [["", *columns], row("step", comparison.seconds)]
    whole += [row(f"  {phase}", both) for phase, both in comparison.phases.items() if BACKWARD in comparison.phases]
    whole += [] if None in comparison.peak_bytes else [row("peak memory", comparison.peak_bytes, size)]
    layers = sorted(comparison.layers, key=lambda pair: -abs(change(pair.self_seconds)))[:top]
    return _joined(
        _wrapped("", [comparison.headline]),
        table([["First", comparison.models[0]], ["Second", comparison.models[1]]]),
        _table(whole),
        _table([["Layer (own time)", *columns], *(row(pair.name, pair.self_seconds) for pair in layers)]),
        _table([["Operator", *columns], *(row(op["operator"], op["seconds"]) for op in comparison.operators[:top])]),
        _wrapped("Note: ", comparison.notes),
    )


def _to_depth(rows: list[ModuleRow], depth: int | None) -> list[ModuleRow]:
    """By default as deep as fits a screen."""

    def down_to(depth: int) -> list[ModuleRow]:
        return [row for row in rows if row.module and row.module.count(".") < depth]

    if depth is not None:
        return down_to(depth)
    depths = range(1, max((row.module.count(".") for row in rows), default=0) + 2)
    return max((shown for shown in map(down_to, depths) if len(shown) <= _TREE_LINES), key=len, default=[])


def _cell(amount: float | None, unit: Callable[[float], str]) -> str:
    return unit(amount) if amount else ""


def _table(rows: list[list[str]], words: int = 1) -> str:
    """Without its empty columns."""
    kept = [at for at in range(len(rows[0])) if any(row[at] for row in rows[1:])]
    return table([[row[at] for at in kept] for row in rows], range(sum(at < words for at in kept), len(kept)))


def _wrapped(label: str, sentences: Iterable[str]) -> str:
    indent = " " * len(label)
    return "\n".join(textwrap.fill(printable(label + text), _WIDTH, subsequent_indent=indent) for text in sentences)


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
