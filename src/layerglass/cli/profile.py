"""`layerglass profile`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from layerglass.base.errors import LayerglassError
from layerglass.base.files import to_json
from layerglass.cli._options import PATH, examples, input_options, placement_options, refuse_overwriting, with_media
from layerglass.cli._terminal import progress_bar

if TYPE_CHECKING:
    from layerglass.profiling import Profile

_EXAMPLES = examples(
    "profile model.onnx --input batch.npz --trace trace.json",
    'profile hf:gpt2 --text "Hello there" --optimizer adamw --view',
    "profile model.onnx model_int8.onnx",
    "profile runs/before runs/after",
)


@click.command("profile", epilog=_EXAMPLES)
@click.argument("model")
@click.argument("other", required=False)
@input_options
@click.option("--backward", is_flag=True, help="Time the backward pass too.")
@click.option("--optimizer", metavar="NAME", help="Time the backward pass and this optimizer's step, such as adamw.")
@click.option("--steps", type=click.IntRange(1, 1000), help="How many to time. [default: 3 to 20, in about 2 s]")
@placement_options
@click.option("--map", "maps", multiple=True, metavar="FIRST=SECOND", help="Pair two layers; or a JSON file of pairs.")
@click.option("--depth", type=click.IntRange(min=1), metavar="N", help="List the modules down to this level.")
@click.option("--top", type=click.IntRange(min=1), default=10, metavar="N", help="Rows of layers and operators (10).")
@click.option("-o", "--output", type=PATH, help="Save the profile here, to compare, render or view it later.")
@click.option("--trace", type=PATH, help="Save a trace for Perfetto here, as .json or .json.gz.")
@click.option("--view", is_flag=True, help="Show the times on the graph, in a browser.")
@click.option("--json", "as_json", is_flag=True, help="Print every row as JSON.")
def command(
    model: str,
    other: str | None,
    maps: tuple[str, ...],
    depth: int | None,
    top: int,
    output: Path | None,
    trace: Path | None,
    view: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Show where a model's time and memory go, or compare two layer by layer.

    MODEL and OTHER are each an ONNX file, FILE.py:NAME, hf:NAME, a saved profile, or a run that holds one.
    """
    from layerglass.profiling import compare_profiles
    from layerglass.profiling.text import comparison_text, profile_text

    names = [model] if other is None else [model, other]
    if other is not None and (output or trace or depth):
        raise LayerglassError("-o, --trace and --depth are for one model; save each, and then compare the files")
    if other is None and maps:
        raise LayerglassError("--map is for a comparison; name a second model")
    refuse_overwriting((output, trace), [model, *settings["files"]])
    profiles = _profiles(names, settings)
    if other is not None:
        comparison = compare_profiles(profiles[0], profiles[1], maps)
        click.echo(to_json(comparison.to_dict()) if as_json else comparison_text(comparison, top))
    else:
        click.echo(to_json(profiles[0].to_dict()) if as_json else profile_text(profiles[0], depth, top))
        if output:
            profiles[0].save(output)
        if trace:
            profiles[0].save_trace(trace)
    if view:
        from layerglass.cli.view import show_until_stopped

        show_until_stopped(*profiles, quiet_stdout=as_json)


def _profiles(names: list[str], settings: dict[str, Any]) -> list[Profile]:
    from layerglass.profiling.api import profile_models
    from layerglass.runtimes.inputs.files import read_inputs
    from layerglass.runtimes.model import Placement

    saved = [_saved_profile(name) for name in names]
    live = [name for name, found in zip(names, saved, strict=True) if found is None]
    if not live and any(settings.values()):
        raise LayerglassError(f"{names[0]}: it is profiled already, so these options do nothing; leave them out")

    def inputs_for(folder: str | None) -> dict[str, Any] | None:
        return with_media(read_inputs(settings["files"]), settings, folder)

    placement = Placement(settings["device"], settings["provider"], settings["dtype"])
    work = settings["steps"], settings["backward"], settings["optimizer"]
    with progress_bar():
        fresh = profile_models(live, inputs_for, placement, *work) if live else []
    return [found or fresh.pop(0) for found in saved]


def _saved_profile(name: str) -> Profile | None:
    """That of a file, or the last of a run. None if `name` is neither."""
    from layerglass.formats.builtin import is_profile
    from layerglass.profiling import Profile

    if "://" in name or os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises for long names)
        from layerglass.training.log import read_run

        if (found := read_run(name).profile()) is None:
            raise LayerglassError(f"{name}: the run holds no profile; add a ProfileListener to its listeners")
        return found
    return Profile.load(name) if os.path.isfile(name) and is_profile(Path(name)) else None  # noqa: PTH113
