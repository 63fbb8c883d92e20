"""`layerglass analyze`, with the flags of `msit analyze`."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Any

import click

from layerglass.base.errors import LayerglassError
from layerglass.cli._options import examples

_TARGETS = (
    "An Ascend chip, tensorrt, tensorrt-10.1, cuda, directml, coreml, coreml-neuralnetwork, nnapi, qnn, cann, cpu, "
    "ort:PROVIDER to ask an installed provider, or your own table as FILE.csv. Repeat it for a matrix."
)

_EXAMPLES = examples(
    "analyze -gm model.onnx -o out -soc Ascend310P3", "analyze model.onnx -o out --target tensorrt --target coreml"
)


@click.command("analyze", epilog=_EXAMPLES)
@click.argument("model", required=False)
@click.option("-gm", "--golden-model", metavar="MODEL", help="The model, as msit names it.")
@click.option("-o", "--output", required=True, metavar="FOLDER", help="Gets result.csv. It is created if need be.")
@click.option("--framework", type=click.Choice(["0", "3", "5"]), help="0 Caffe, 3 TensorFlow, 5 ONNX. Optional.")
@click.option(
    "-w", "--weight", "--weights", "weight", metavar="FILE", help="A Caffe net's .caffemodel, which atc needs."
)
@click.option("-soc", "--soc-version", "soc", metavar="CHIP", help="[default: this machine's, or else Ascend310]")
@click.option("--target", "targets", multiple=True, metavar="NAME", help=_TARGETS)
@click.option("--input-shape", metavar="SHAPES", help="For atc, if the inputs are dynamic: 'x:1,3,224,224;y:1,8'.")
@click.option("--atc/--no-atc", default=True, help="Compile the model if atc is installed. [default: on]")
@click.option(
    "--atc-timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=1800,
    metavar="SECONDS",
    help="Stop a compilation that takes longer. [default: 1800]",
)
@click.option("--strict", is_flag=True, help="Exit with 1 if an operator is unsupported.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document instead of the report.")
@click.option("--view", is_flag=True, help="Open the graph in the viewer, coloured by support.")
def command(
    model: str | None,
    golden_model: str | None,
    output: str,
    framework: str | None,
    strict: bool,
    as_json: bool,
    view: bool,
    **options: Any,
) -> None:
    """Tell which of a model's operators a chip or a runtime supports.

    MODEL is an ONNX, Caffe or TensorFlow model.
    """
    from layerglass.base.files import to_json
    from layerglass.op_support import analyze
    from layerglass.op_support.analysis import check_folder

    named = [name for name in (model, golden_model) if name is not None]
    if len(named) != 1:
        raise LayerglassError("name one model, as MODEL or with -gm")
    check_folder(Path(output))  # Before a compilation, which can take many minutes.
    with contextlib.redirect_stdout(sys.stderr):  # acl prints as it loads.
        analysis = analyze(named[0], framework=None if framework is None else int(framework), **options)
    written = analysis.save(output)
    click.echo(to_json(analysis.to_dict()) if as_json else f"{analysis}\n")
    click.echo(f"Wrote {', '.join(map(click.format_filename, written))}", err=True)
    if view:
        from layerglass.cli.view import show_until_stopped

        show_until_stopped(analysis, quiet_stdout=as_json)
    if strict and analysis.unsupported:
        sys.exit(1)
