"""`layerglass capture`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from layerglass.cli._options import PATH, examples, input_options, placement_options, with_media
from layerglass.cli._terminal import progress_bar

_EXAMPLES = examples(
    "capture model.onnx -o run --input batch.npz --provider cuda",
    'capture hf:gpt2 -o run --text "Hello there" --device cuda --dtype float16',
    "diff hf:gpt2 run",
)


@click.command("capture", epilog=_EXAMPLES)
@click.argument("model")
@click.option("-o", "--output", required=True, type=PATH, metavar="FOLDER", help="Where the capture goes.")
@input_options
@click.option("--level", type=click.Choice(["op", "module"]), default="op", show_default=True, help="What to record.")
@click.option("--statistics", is_flag=True, help="Keep only each tensor's statistics.")
@click.option("--backward", is_flag=True, help="Record a backward pass too, from a seeded gradient.")
@click.option("--module", "modules", multiple=True, metavar="PATTERN", help="Record only these modules.")
@placement_options
@click.option("--weights", type=PATH, help="Load this state dict into a PyTorch model.")
def command(model: str, output: Path, level: str, statistics: bool, backward: bool, **given: Any) -> None:
    """Run MODEL once and record it, for `diff` to diagnose on another machine.

    MODEL is an ONNX file, FILE.py:NAME or hf:NAME.
    """
    from layerglass.capturing.one_run import capture_run
    from layerglass.diagnosis.recordings.optimizer_fault import add_optimizer_fault
    from layerglass.runtimes.inputs.files import read_inputs
    from layerglass.runtimes.model import Placement
    from layerglass.runtimes.registry import open_model

    with progress_bar():
        inputs = read_inputs(given["files"])
        opened = open_model(model, Placement(*map(given.get, ("device", "provider", "dtype", "weights"))), "model")
        feeds = with_media(inputs, given, opened.folder)
        notes = capture_run(
            opened, feeds, output, level, not statistics, backward, given["modules"], add_optimizer_fault
        )
    for note in notes:
        click.echo(f"Note: {note}", err=True)
    click.echo(f"Captured {opened.label} in {output}")
