"""`diff`, `assert_matches` and the `Report` that they return."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layerglass.base.errors import LayerglassError
from layerglass.base.files import write_atomically
from layerglass.diagnosis.dispatch import Selection, compare
from layerglass.diagnosis.extras import USUAL_TOKENS, Extras
from layerglass.diagnosis.options import Options
from layerglass.diagnosis.user_inputs import Files, Tensors, Texts, UserInputs
from layerglass.formats.recordings import GRAPH_SUFFIXES, is_recording
from layerglass.locating.limits import Limits
from layerglass.locating.verdict import PASSING
from layerglass.report import result
from layerglass.report.redaction import without_values
from layerglass.report.wording import report_text
from layerglass.runtimes.model import Placement

if TYPE_CHECKING:
    from layerglass.causes import Hypothesis


_PICTURE_SUFFIXES = (".svg", ".png", ".pdf", ".dot", ".gv")


class Report(result.Report):
    """The result of a comparison. It adds saving to the plain data, since some forms need the viewer."""

    def save(self, path: str | os.PathLike[str], *, with_values: bool = False, with_texts: bool = False) -> None:
        """As JSON, unless the name ends in .html, .txt, a picture's suffix, or .vis or .vis.db for tb-graph-ascend.

        `with_values` adds histograms, heat maps and elements of tensors, and attributes that hold data. Your inputs
        and weights can be recovered from those. `with_texts` adds only the prompt and what the models generated.
        """
        report = self if with_values else without_values(self, with_texts)
        target = Path(path)
        name = target.name.lower()
        if name.endswith(".txt"):
            write_atomically(target, f"{report_text(report)}\n".encode())
        elif name.endswith((".html", ".htm")):
            from layerglass.viewer.standalone import standalone_page

            write_atomically(target, standalone_page(report, with_values, with_texts).encode())
        elif name.endswith(_PICTURE_SUFFIXES):
            from layerglass.drawing import render

            render(report, target)
        elif name.endswith(GRAPH_SUFFIXES):
            from layerglass.diagnosis.recordings.vis_export import export

            export(report, target, report.to_stored())
        else:
            write_atomically(target, report.to_stored().encode())


def diff(
    golden: Any,
    suspect: Any = None,
    inputs: Any = None,
    backward: bool = False,
    generate: int | None = None,
    *,
    texts: str | Sequence[Any] = (),
    prompts: str | os.PathLike[str] | None = None,
    chat: bool = False,
    processor: str | os.PathLike[str] | None = None,
    mapping: Mapping[str, str] | str | os.PathLike[str] | None = None,
    ignore: str | Sequence[str] = (),
    tolerance: float | None = None,
    max_error: float | None = None,
    max_kl: float | None = None,
    min_top1: float | None = None,
    min_cosine: float | None = None,
    suspect_dtype: Any = None,
    suspect_compile: bool = False,
    weights: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    golden_weights: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    golden_device: Any = None,
    suspect_device: Any = None,
    golden_provider: str | None = None,
    suspect_provider: str | None = None,
    hypotheses: Sequence[Hypothesis] = (),
    repro: str | os.PathLike[str] | None = None,
    sweep: bool = False,
    save_input: str | os.PathLike[str] | None = None,
    advise: bool = False,
    target_error: float | None = None,
    step: int | None = None,
    rank: int | None = None,
    tensors: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    scheduler: str | None = None,
    jobs: int | None = None,
) -> Report:
    """Name the steps at which `suspect` departs from `golden`. Neither model is changed.

    A model is an `nn.Module`, the path of an ONNX file, "file.py:name" or "hf:NAME". `inputs` maps names to
    tensors or arrays; a tuple is taken by position, a path is read, and None makes seeded inputs. The keywords are
    the command's options, which docs/reference/diff.md describes. Bad input raises `LayerglassError`.
    A list of mappings is several sets of inputs, of which the smallest that fails is diagnosed.
    `generate` decodes that many tokens. `texts` and the file `prompts` take the place of `inputs` for a model with
    a tokenizer.

    The suspect, or both, may be a capture or an msprobe dump; a `.vis` file is given alone.
    See docs/reference/recordings.md.
    """
    suspect = golden if suspect is None and suspect_compile else suspect
    if suspect is None and not is_recording(golden):
        raise LayerglassError("there is no suspect; name two models, or open a saved report with Report.load")
    placements = (
        Placement(_text(golden_device), golden_provider, weights=_weights(golden_weights)),
        Placement(_text(suspect_device), suspect_provider, _text(suspect_dtype), _weights(weights), suspect_compile),
    )
    patterns = (ignore,) if isinstance(ignore, str) else tuple(ignore or ())
    folders = (Path(tensors),) if isinstance(tensors, str | os.PathLike) else tuple(map(Path, tensors))
    limits = Limits(max_error, max_kl, min_top1, min_cosine)
    given: UserInputs = Files([os.fspath(inputs)]) if isinstance(inputs, str | os.PathLike) else Tensors(inputs)
    if texts or prompts is not None or chat:
        if inputs is not None:
            raise LayerglassError("there are both inputs and texts; give one of the two")
        given = Texts(texts, Path(prompts) if prompts is not None else None, chat, _text(processor))
    generate = USUAL_TOKENS if generate is None and prompts is not None else generate
    paths = [Path(path) if path else None for path in (save_input, repro)]
    found = compare(
        (golden, suspect),
        placements,
        given,
        [mapping] if mapping else [],
        Options(backward, ignore=patterns, tolerance=tolerance, hypotheses=hypotheses, limits=limits),
        Extras(sweep, paths[0], advise, target_error, paths[1], generate, _text(processor)),
        Selection(step, rank, folders, scheduler, jobs),
    )
    return Report(**vars(found))


def assert_matches(
    golden: Any,
    suspect: Any,
    inputs: Any = None,
    backward: bool = False,
    *,
    max_error: float | None = None,
    max_kl: float | None = None,
    min_top1: float | None = None,
    min_cosine: float | None = None,
    **options: Any,
) -> Report:
    """Fail a test, with the report as its message, unless the verdict is "match" or "noise".

    The four limits replace the default ones on the outputs. Other keywords are `diff`'s.
    """
    __tracebackhide__ = True
    options |= {"max_error": max_error, "max_kl": max_kl, "min_top1": min_top1, "min_cosine": min_cosine}
    report = diff(golden, suspect, inputs, backward, **options)
    if report.verdict not in PASSING:
        raise AssertionError(f"the models do not match\n\n{report_text(without_values(report))}")
    return report


def _weights(weights: Any) -> Path | Mapping[str, Any] | None:
    if isinstance(weights, str | os.PathLike):
        return Path(weights)
    if weights is not None and not (isinstance(weights, Mapping) and weights):
        raise LayerglassError(f"the weights are {weights!r:.40}; give a path or a state dict")
    return weights


def _text(setting: Any) -> str | None:
    return None if setting is None else str(setting)
