"""Times `--help`, beside a Python that does nothing. The exit status is 1 if the target is missed."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Iterator

from measuring import print_table, run_once

from layerglass.cli import main

TARGET = 0.3


def seconds(*arguments: str) -> float:
    return statistics.median(run_once([sys.executable, *arguments]).seconds for _ in range(11))


def cases() -> Iterator[tuple[str, str, str, bool]]:
    idle = seconds("-c", "pass")
    each = {name: seconds("-m", "layerglass", *name.split(), "--help") for name in ("", *main.list_commands(None))}
    result = f"{min(each.values()):.2f} to {max(each.values()):.2f} s; Python alone takes {idle:.2f} s"
    yield "`--help`, alone and of each command", result, f"{TARGET} s", max(each.values()) <= TARGET


if __name__ == "__main__":
    sys.exit(print_table(cases()))
