"""Writes the tables of runtimes in the manual and the README. Run it after a runtime gains an ability."""

from __future__ import annotations

import importlib
import inspect
import re
from importlib.metadata import entry_points
from pathlib import Path

from layerglass.runtimes import Model, Runtime, abilities

PAGE = Path(__file__).parents[1] / "docs/reference/runtimes.md"
README = Path(__file__).parents[1] / "README.md"
TABLE = re.compile(r"^\| Runtime \|.*\n(\|.*\n)*", re.MULTILINE)
COLUMNS = {
    "`--backward`": [abilities.Differentiable],
    "Cache in `--generate`": [abilities.Decoding],
    "Quantized weights": [abilities.Quantized],
    "Optimized or compiled code": [abilities.Compiled, abilities.Optimizing],
    "`--repro`": [abilities.Reproducing],
    "`capture` in your own job": [abilities.Hookable, abilities.Watchable],
}


def plugins() -> dict[str, Runtime]:
    """Ours, by their packages."""
    entries = [entry for entry in entry_points(group="layerglass.runtimes") if entry.module.startswith("layerglass.")]
    return {entry.module: entry.load() for entry in entries}


def row(package: str, runtime: Runtime) -> str:
    """Raises ImportError if the runtime's library is not installed."""
    module = importlib.import_module(f"{package}.model")
    kinds = [kind for _, kind in inspect.getmembers(module, inspect.isclass) if kind.__module__ == module.__name__]

    def has(ability: type) -> bool:
        methods = [name for name, _ in inspect.getmembers(ability, inspect.isfunction) if not name.startswith("_")]
        return any(issubclass(kind, Model) and all(hasattr(kind, name) for name in methods) for kind in kinds)

    cells = [
        runtime.name[0].upper() + runtime.name[1:] if " " in runtime.name else runtime.name,
        runtime.takes,
        f"`{runtime.extra}`" if runtime.extra else "",
        ", ".join(runtime.options),
        *("Yes" if any(map(has, wanted)) else "" for wanted in COLUMNS.values()),
    ]
    return f"| {' | '.join(cells)} |"


def table() -> str:
    headings = ["Runtime", "Takes", "Extra", "Options", *COLUMNS]
    rows = sorted((row(*plugin) for plugin in plugins().items()), key=str.lower)
    return "\n".join([f"| {' | '.join(headings)} |", "|---" * len(headings) + "|", *rows, ""])


def in_brief(whole: str) -> str:
    """The first three columns, for the README."""
    return "".join("|".join(line.split("|")[:4]) + "|\n" for line in whole.splitlines())


if __name__ == "__main__":
    for page, rows in ((PAGE, whole := table()), (README, in_brief(whole))):
        page.write_text(TABLE.sub(rows, page.read_text(encoding="utf-8")), encoding="utf-8")
