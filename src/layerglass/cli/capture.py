"""`layerglass capture`."""

from __future__ import annotations

import os
import shutil
import signal
from pathlib import Path
from typing import Any

import click

from layerglass.base.errors import LayerglassError
from layerglass.base.printing import printable
from layerglass.cli._options import PATH, examples, input_options, placement_options, with_media
from layerglass.cli._terminal import progress_bar

_EXAMPLES = examples(
    "capture -o before --steps 4 -- python train.py",
    "capture -o after --steps 4 -- torchrun --nproc-per-node 2 train.py",
    "capture model.onnx -o run --input batch.npz --provider cuda",
    'capture hf:gpt2 -o run --text "Hello there" --device cuda --dtype float16',
    "diff hf:gpt2 run",
)


_STEPS = 4
_COMMAND = "layerglass.command"


class _Capture(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """What follows `--` is a command, unless it is one word that names no program."""
        at = args.index("--") if "--" in args else len(args)
        words = args[at + 1 :]
        if words[1:] or (words and shutil.which(words[0])):
            ctx.meta[_COMMAND], args = words, args[:at]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "MODEL | -- COMMAND..."]


@click.command("capture", cls=_Capture, epilog=_EXAMPLES)
@click.argument("model", required=False)
@click.option("-o", "--output", required=True, type=PATH, metavar="FOLDER", help="Where the capture goes.")
@click.option("--steps", type=click.IntRange(1), metavar="N", help=f"Record N optimizer steps.  [default: {_STEPS}]")
@click.option("--start", type=click.IntRange(0), metavar="STEP", help="Begin at this step, counted from 0.")
@click.option("--keep-going", is_flag=True, help="Let the command go on after the last recorded step.")
@click.option("--no-dropout", is_flag=True, help="Switch the command's dropout off, to compare two layouts.")
@input_options
@click.option(
    "--level", type=click.Choice(["op", "module"]), help="What to record.  [default: op; for a command, module]"
)
@click.option("--eager", is_flag=True, help="Run compiled code uncompiled, to see inside it.")
@click.option("--statistics", is_flag=True, help="Keep only each tensor's statistics.")
@click.option("--backward", is_flag=True, help="Record a backward pass too, from a seeded gradient.")
@click.option("--module", "modules", multiple=True, metavar="PATTERN", help="Record only these modules.")
@placement_options
@click.option("--weights", type=PATH, help="Load this state dict into a PyTorch model.")
def command(model: str | None, output: Path, level: str | None, statistics: bool, **given: Any) -> None:
    """Record the steps of a training COMMAND, or one run of MODEL, for `diff` to diagnose.

    The script that COMMAND runs needs no edit. MODEL is a model file, FILE.py:NAME or hf:NAME.
    """
    words = click.get_current_context().meta.get(_COMMAND)
    if bool(words) == bool(model):
        raise LayerglassError("name one model, or give a command after --")
    for_command = {name: given.pop(name) for name in ("steps", "start", "keep_going", "no_dropout")}
    shared = {name: given.pop(name) for name in ("modules", "eager")}
    _refuse(given if words else for_command, "a model" if words else "a command after --")
    if words:
        _capture_command(words, output, level or "module", not statistics, **for_command, **shared)
    elif model:
        _capture_model(model, output, level or "op", not statistics, given, **shared)


def _refuse(options: dict[str, Any], meant_for: str) -> None:
    for parameter in click.get_current_context().command.params:
        if options.get(parameter.name or "") not in (None, False, ()):
            raise LayerglassError(f"{parameter.opts[-1]} is for {meant_for}; leave it out")


def _capture_command(words: list[str], output: Path, level: str, tensors: bool, **chosen: Any) -> None:
    from layerglass.capturing.command import Order, capture_command

    steps = chosen["start"] or 0, chosen["steps"] or _STEPS
    order = Order(
        str(output), *steps, level, tensors, chosen["modules"], chosen["keep_going"], no_dropout=chosen["no_dropout"]
    )
    outcome = capture_command(words, order, chosen["eager"])
    click.echo(f"layerglass: {printable(outcome.message)}", err=True)
    if outcome.status < 0:  # The caller sees the same signal that ended the job.
        if -outcome.status != signal.SIGKILL:
            signal.signal(-outcome.status, signal.SIG_DFL)
        os.kill(os.getpid(), -outcome.status)
    raise SystemExit(outcome.status or 2 * outcome.is_empty)


def _capture_model(
    model: str, output: Path, level: str, tensors: bool, given: dict[str, Any], modules: Any, eager: bool
) -> None:
    from layerglass.capturing.one_run import capture_run
    from layerglass.diagnosis.recordings.optimizer_fault import add_optimizer_fault
    from layerglass.runtimes.inputs.files import read_inputs
    from layerglass.runtimes.model import Placement
    from layerglass.runtimes.registry import open_model

    with progress_bar():
        inputs = read_inputs(given["files"])
        device, provider, dtype, weights = map(given.get, ("device", "provider", "dtype", "weights"))
        opened = open_model(model, Placement(device, provider, dtype, weights), "model")
        feeds = with_media(inputs, given, opened.folder)
        notes = capture_run(
            opened, feeds, output, level, tensors, given["backward"], modules, add_optimizer_fault, eager
        )
    for note in notes:
        click.echo(f"Note: {note}", err=True)
    click.echo(f"Captured {opened.label} in {output}")
