"""`layerglass runs`"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerglass.base.errors import LayerglassError
from layerglass.cli._options import examples

if TYPE_CHECKING:
    from layerglass.training.log import RunLog

_EXAMPLES = examples("runs runs/sweep --where status=finished --sort loss", "runs runs/before runs/after")


@click.command("runs", epilog=_EXAMPLES)
@click.argument("folder")
@click.argument("other", required=False)
@click.option("--where", multiple=True, metavar="TEST", help="Keep runs that pass, as in 'lr<0.1' or status=failed.")
@click.option("--sort", multiple=True, metavar="KEY", help="Sort by a config key or a tag; -KEY for descending.")
@click.option("--column", multiple=True, metavar="KEY", help="Show this config key or tag. [default: what differs]")
@click.option("--attempts", is_flag=True, help="Show earlier attempts in the table too, as NAME@1, NAME@2.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with every config key and metric.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document instead of tables.")
@click.option("--points", metavar="FILE", help="Also write every scalar of those runs to a .parquet or .csv file.")
def command(
    folder: str,
    other: str | None,
    where: tuple[str, ...],
    sort: tuple[str, ...],
    column: tuple[str, ...],
    attempts: bool,
    as_csv: bool,
    as_json: bool,
    points: str | None,
) -> None:
    """List the training runs in FOLDER and what is wrong with them, or compare two runs.

    It reads the logs of layerglass, TensorBoard, MindSpore and SameDiff.
    """
    from layerglass.base.files import to_json
    from layerglass.training import listing, text
    from layerglass.training.comparison import compare_runs
    from layerglass.training.log import read_run, read_runs

    if as_csv and as_json:
        raise LayerglassError("--csv and --json both take standard output; give one of them")
    if other is not None:
        if where or sort or column or as_csv or points or attempts:
            raise LayerglassError("two runs are compared, not listed; give one folder, or no option but --json")
        pair = read_run(folder), read_run(other)
        _warn([problem for run in pair for problem in run.problems])
        found = compare_runs(*pair)
        click.echo(to_json(found) if as_json else text.comparison(found))
        return
    runs = read_runs(folder)
    if not runs:
        raise LayerglassError(f"{folder}: no training log of a known format in or below it; check the path")
    if not any(run.is_readable for run in runs):
        raise LayerglassError(runs[0].problems[0])
    folds = not (attempts or as_json or as_csv)
    # A job that was preempted often has many long attempts, and each costs a diagnosis.
    needed = [run for run in runs if run.is_latest or not folds or where or points]
    everything = [run.to_dict() for run in needed]
    entries = listing.chosen(everything, where, sort)
    problems = [problem for entry in everything for problem in entry["problems"]]
    _warn(problems + [problem for run in runs for problem in run.problems])
    if points is not None:
        sources = {id(entry): run for entry, run in zip(everything, needed, strict=True)}
        _write_points([sources[id(entry)] for entry in entries], Path(points))
    if as_json or as_csv:
        click.echo(to_json(entries) if as_json else listing.as_csv(entries), nl=as_json)
    elif entries:
        click.echo(text.listing(listing.folded(entries) if folds else entries, column, folds))
    else:
        click.echo(f"None of the {len(runs)} runs passes.")


def _warn(problems: list[str]) -> None:
    for problem in dict.fromkeys(problems):
        click.echo(f"layerglass: {problem}", err=True)


def _write_points(runs: list[RunLog], path: Path) -> None:
    import pyarrow as pa
    from pyarrow import csv, parquet

    from layerglass.base.files import write_atomically

    write = {".parquet": parquet.write_table, ".csv": csv.write_csv}.get(path.suffix.lower())
    if write is None or not runs:
        raise LayerglassError(
            f"{path}: {'name a .parquet or .csv file' if runs else 'no run passes; nothing to write'}"
        )
    tables = [(run.name, run.to_arrow()) for run in runs]
    sink = pa.BufferOutputStream()
    write(pa.concat_tables(table.add_column(0, "run", pa.repeat(name, len(table))) for name, table in tables), sink)
    write_atomically(path, sink.getvalue())
