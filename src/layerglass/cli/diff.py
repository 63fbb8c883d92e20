"""`layerglass diff`."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from layerglass.base.errors import LayerglassError
from layerglass.base.files import to_json
from layerglass.cli._options import PATH, examples, input_options, refuse_overwriting, with_media
from layerglass.cli._terminal import progress_bar, show
from layerglass.formats.recordings import is_recording

if TYPE_CHECKING:
    from layerglass.api import Report

_EXIT_STATUS = {"match": 0, "noise": 0, "degraded": 1, "diverged": 1, "inconclusive": 2}
_EXAMPLES = examples(
    "diff model.onnx model_int8.onnx --input batch.npz",
    'diff hf:gpt2 gpt2.onnx --text "Hello there"',
    'diff hf:t5-small t5-onnx/ --text "translate English to German: Hello" --generate 32',
    "diff model.py:build model.py:build --suspect-dtype bfloat16",
    "diff report.json",
    "diff dumps/gpu dumps/npu --step 4000",
)


@click.command("diff", epilog=_EXAMPLES)
@click.argument("golden")
@click.argument("suspect", required=False)
@input_options
@click.option("--generate", type=int, metavar="N", help="Decode N tokens after each prompt, each side with its cache.")
@click.option("--prompts", type=PATH, help="Decode each prompt in this .txt, .json or .jsonl file.")
@click.option("--chat", is_flag=True, help="Put each text into the tokenizer's chat template.")
@click.option("--backward", is_flag=True, help="Compare gradients too (PyTorch, JAX or MindSpore).")
@click.option("--suspect-dtype", metavar="DTYPE", help="Precision of a PyTorch or OpenVINO suspect, such as float16.")
@click.option("--suspect-compile", is_flag=True, help="Compile a PyTorch suspect. With no SUSPECT, compile the golden.")
@click.option("--weights", type=PATH, help="Load this state dict into a PyTorch suspect.")
@click.option("--golden-weights", type=PATH, help="Load this state dict into a PyTorch golden.")
@click.option("--golden-device", metavar="DEVICE", help="Device of the golden.")
@click.option("--suspect-device", metavar="DEVICE", help="Device of the suspect: cuda, or GPU in OpenVINO.")
@click.option("--golden-provider", metavar="NAME", help="Provider of the golden.")
@click.option(
    "--suspect-provider", metavar="NAME", help="Provider of the suspect: cuda, builtin in LiteRT, or a llama.cpp build."
)
@click.option("--map", "maps", multiple=True, metavar="GOLDEN=SUSPECT", help="Pair two names; or a file of pairs.")
@click.option("--ignore", multiple=True, metavar="PATTERN", help="Never blame this node, module, operator or output.")
@click.option("--tolerance", type=float, help="The relative error allowed per step, in place of the expected noise.")
@click.option("--max-error", type=float, metavar="ERROR", help="The largest relative error of the outputs that passes.")
@click.option("--max-kl", type=float, metavar="NATS", help="The largest mean KL divergence of logits that passes.")
@click.option("--min-top1", type=float, metavar="SHARE", help="The share of first choices or ids that must stay.")
@click.option("--min-cosine", type=float, metavar="COSINE", help="The lowest cosine of embeddings that passes.")
@click.option(
    "--sweep", is_flag=True, help="Vary sizes, padding and magnitude; diagnose the smallest input that fails."
)
@click.option(
    "--repro", type=PATH, metavar="FOLDER", help="Write each culprit alone, with a script that shows the fault."
)
@click.option("--save-input", type=PATH, metavar="FILE.npz", help="Save the input that the report is about.")
@click.option("--advise", is_flag=True, help="Find layers to keep in higher precision, to halve the error.")
@click.option("--target-error", type=float, metavar="ERROR", help="Advise, to reach this output error.")
@click.option("--step", type=int, help="Of a recording, compare only this step.")
@click.option("--rank", type=int, help="Of a recording, compare only this rank.")
@click.option("--tensors", multiple=True, type=PATH, metavar="FOLDER", help="Where a .vis file's tensors are.")
@click.option("--scheduler", metavar="ADDRESS", help="Compare steps and ranks on this Dask cluster.")
@click.option("--jobs", type=int, help="The number of local processes for steps and ranks.")
@click.option("-o", "--output", type=PATH, help="Save the report here, as JSON, .html, .txt, .svg, .vis or .vis.db.")
@click.option(
    "--with-values",
    is_flag=True,
    help="Add histograms, heat maps, elements and all attributes to the report. They give away inputs and weights.",
)
@click.option(
    "--with-texts", is_flag=True, help="Add the prompt and the generated texts to a saved report or to --json."
)
@click.option("--view", is_flag=True, help="Open the comparison in a browser.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def command(
    golden: str,
    suspect: str | None,
    output: Path | None,
    with_values: bool,
    with_texts: bool,
    as_json: bool,
    view: bool,
    **settings: Any,
) -> None:
    """Find the layer at which SUSPECT differs from GOLDEN, the model that you trust.

    A model is a file, file.py:name or hf:NAME. With one argument, show a saved report again.
    The suspect, or both, may be a capture or an msprobe dump. A .vis or .vis.db file is given alone.
    Exit status: 0 for match and noise, 1 for degraded and diverged, 2 for inconclusive and errors.
    """
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "10")  # NumPy's idle threads would spin while the imports run.
    from layerglass.formats.registry import no_garbage_collection

    with no_garbage_collection():
        from layerglass.api import Report
        from layerglass.report.redaction import without_values

    suspect = golden if suspect is None and settings["suspect_compile"] else suspect
    if suspect is None and not is_recording(golden):
        if _has_options(settings):
            raise LayerglassError(f"{golden}: these options apply to a comparison; name a suspect too")
        report = Report.load(golden)
    else:
        named = (settings[name] for name in ("weights", "golden_weights", "prompts"))
        given = (golden, suspect, *named, *settings["files"], *settings["maps"])
        refuse_overwriting((output, settings["save_input"]), given)
        report = _compare(golden, suspect, settings, for_viewer=view or output is not None)
    try:
        if output:
            report.save(output, with_values=with_values, with_texts=with_texts)
    finally:  # A report that cannot be saved is still shown.
        if as_json:
            click.echo(to_json(report.to_dict(with_values=with_values, with_texts=with_texts)))
        else:
            show(report if with_values else without_values(report, with_texts=True), _typed_command(suspect, settings))
    if view:
        from layerglass.cli.view import show_until_stopped

        # A graph that is opened as a file can be edited too, but its verdict then knows of no options.
        as_file = suspect is None and is_recording(golden) and not _has_options(settings)
        show_until_stopped(golden if as_file else report, quiet_stdout=as_json)
    raise SystemExit(_EXIT_STATUS[report.verdict])


def _typed_command(suspect: str | None, settings: dict[str, Any]) -> str | None:
    """Without the texts, since a report holds no values of the user's inputs."""
    if suspect not in sys.argv or settings["advise"] or settings["target_error"]:
        return None
    hidden = dict.fromkeys(settings["texts"], "...") | {f"--text={text}": "--text=..." for text in settings["texts"]}
    return shlex.join(["layerglass", *(hidden.get(word, word) for word in sys.argv[1:])])


def _has_options(settings: dict[str, Any]) -> bool:
    return any(setting or isinstance(setting, float) for setting in settings.values())  # A limit may be 0.


def _compare(golden: str, suspect: str | None, settings: dict[str, Any], for_viewer: bool) -> Report:
    from layerglass.api import Report
    from layerglass.diagnosis.dispatch import Selection, compare
    from layerglass.diagnosis.extras import USUAL_TOKENS, Extras
    from layerglass.diagnosis.options import Options
    from layerglass.diagnosis.user_inputs import Files
    from layerglass.locating.limits import Limits
    from layerglass.runtimes.model import Placement

    def some(*names: str) -> dict[str, Any]:
        return {name: settings[name] for name in names}

    if settings["prompts"]:
        from layerglass.runtimes.inputs.texts import read_prompts

        count = USUAL_TOKENS if settings["generate"] is None else settings["generate"]
        settings = {**settings, "texts": [*settings["texts"], *read_prompts(settings["prompts"])], "generate": count}
    if settings["chat"] and not settings["texts"]:
        raise LayerglassError("--chat has no text to work on; add --text or --prompts")
    changes = settings["suspect_dtype"], settings["weights"], settings["suspect_compile"]
    placements = (
        Placement(settings["golden_device"], settings["golden_provider"], weights=settings["golden_weights"]),
        Placement(settings["suspect_device"], settings["suspect_provider"], *changes),
    )
    limits = Limits(**some("max_error", "max_kl", "min_top1", "min_cosine"))
    with progress_bar() as progress:
        found = compare(
            (golden, suspect),
            placements,
            Files(settings["files"], lambda folder: with_media({}, settings, folder)),
            settings["maps"],
            Options(
                **some("backward", "ignore", "tolerance"), progress=progress, accumulates=for_viewer, limits=limits
            ),
            Extras(
                **some("sweep", "save_input", "advise", "target_error", "repro", "generate"),
                tokenizer=settings["processor"],
            ),
            Selection(**some("step", "rank", "tensors", "scheduler", "jobs")),
        )
    return Report(**vars(found))
