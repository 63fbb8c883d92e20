"""Progress and reports: styled on a terminal, plain when piped."""

from __future__ import annotations

import contextlib
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from layerglass.report.result import Report


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Standard output is kept for the report, so whatever a model prints goes to standard error."""
    with contextlib.redirect_stdout(sys.stderr):
        if not sys.stderr.isatty():
            yield lambda task, done, total: None
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            shown = {"": bar.add_task("Loading", total=None)}

            def update(task: str, done: int, total: int) -> None:
                if task not in shown:
                    bar.remove_task(shown.popitem()[1])
                    shown[task] = bar.add_task(task, total=total or None)
                bar.update(shown[task], completed=done)

            yield update


def show(report: Report, command: str | None = None) -> None:
    from layerglass.report.wording import WIDTH, report_lines

    width = min(shutil.get_terminal_size().columns, WIDTH) if sys.stdout.isatty() else WIDTH
    for line in report_lines(report, width, command):
        click.echo("".join(_styled(text, style.split()) for text, style in line))


def _styled(text: str, words: list[str]) -> str:
    colour = next((word for word in words if word not in ("bold", "dim")), None)
    return click.style(text, fg=colour, bold="bold" in words or None, dim="dim" in words or None) if words else text
