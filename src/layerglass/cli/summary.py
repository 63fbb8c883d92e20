"""`layerglass summary`"""

from __future__ import annotations

import contextlib
import sys

import click

from layerglass.cli._options import examples

_EXAMPLES = examples("summary model.onnx", "summary hf:gpt2 --depth 3 --json")


@click.command("summary", epilog=_EXAMPLES)
@click.argument("model")
@click.option(
    "--depth", type=click.IntRange(min=0), help="Levels in the table of scopes. [default: what fits a screen]"
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document instead of tables.")
def command(model: str, depth: int | None, as_json: bool) -> None:
    """List a model's inputs, outputs, operators, weights and multiply-adds.

    MODEL is a file or folder, FILE.py:NAME or hf:NAME.
    """
    from layerglass.base.files import to_json
    from layerglass.drawing.summary import summary

    with contextlib.redirect_stdout(sys.stderr):  # What a model's own code prints must not end up in the JSON.
        result = summary(model, depth)
    click.echo(to_json(result.to_dict()) if as_json else result)
