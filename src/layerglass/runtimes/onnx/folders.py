"""A folder of ONNX files as one model: Optimum's encoder and decoders, or what ONNX Runtime GenAI builds."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.base.printing import first_few
from layerglass.runtimes.decoding import Decoder, UnknownCacheError
from layerglass.runtimes.model import InputSpec, Model
from layerglass.runtimes.onnx.decoder import Text, decoder_of, token_input
from layerglass.runtimes.onnx.export_settings import GENAI_CONFIG, genai_model
from layerglass.runtimes.onnx.model import OnnxModel
from layerglass.runtimes.onnx.parts import InParts, Runner, Tensor
from layerglass.runtimes.trace import Trace

_NAME = re.compile(r"(encoder_model|decoder_model_merged|decoder_with_past_model|decoder_model|model)(.*)")
_DECODER_IDS = "decoder_input_ids"


def open_folder(folder: Path, provider: str | None) -> Model:
    """If the folder holds its decoder twice, as Optimum leaves it, the second build is among the model's `others`."""
    home = folder if onnx_files(folder) else folder / "onnx"
    builds, left_out = ([_genai_build(home)], []) if (home / GENAI_CONFIG).is_file() else _builds(home)
    opened = {path: OnnxModel(path, provider) for path in dict.fromkeys(x for own in builds for x in own.values())}
    models = [_model({role: opened[path] for role, path in build.items()}, folder) for build in builds]
    models[0].others = {build["decoder"].name: model for build, model in zip(builds[1:], models[1:], strict=True)}
    if left_out:
        names = first_few([path.name for path in left_out], 3)
        models[0].notes.append(f"{folder} also holds {names}, which did not run. Give each build a folder of its own.")
    return models[0]


def onnx_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix.lower() == ".onnx")


def _genai_build(folder: Path) -> dict[str, Path]:
    model, build = genai_model(folder), {}
    if other := [name for name in ("vision", "speech", "embedding") if name in model]:
        raise LayerglassError(f"{folder}: its {other[0]} part is not supported; compare its ONNX files one at a time")
    for role in ("encoder", "decoder"):
        if isinstance(section := model.get(role), dict) and (name := section.get("filename")):
            build[role] = folder / str(name)
            if Path(str(name)).is_absolute() or ".." in Path(str(name)).parts or not build[role].is_file():
                raise LayerglassError(f"{folder / GENAI_CONFIG}: it names {name!r}, which is not in that folder")
    if "decoder" not in build:
        raise LayerglassError(f"{folder / GENAI_CONFIG}: it names no single file for the decoder; name an ONNX file")
    return build


def _builds(folder: Path) -> tuple[list[dict[str, Path]], list[Path]]:
    """The files of each build by their roles, and the other files. Of several precisions, the plain one is taken."""
    files = onnx_files(folder)
    if len(files) == 1 and not files[0].stem.lower().startswith(("encoder_model", "decoder_with_past_model")):
        return [{"decoder": files[0]}], []
    by_ending: dict[str, dict[str, Path]] = {}
    for path in files:
        if found := _NAME.fullmatch(path.stem.lower()):
            by_ending.setdefault(found[2], {})[found[1]] = path
    endings = [ending for ending, own in by_ending.items() if own.keys() - {"encoder_model", "decoder_with_past_model"}]
    if not endings or ("" not in endings and endings[1:]):
        names = first_few([path.name for path in files], 4)
        raise LayerglassError(
            f"{folder}: it holds {names}, which are not one model; name a file, or a folder with one "
            "decoder_model.onnx or decoder_model_merged.onnx and its other parts"
        )
    own = by_ending[min(endings)]
    encoders = [own, by_ending.get("", {})]  # People often quantize the decoder alone.
    encoder = next(({"encoder": one["encoder_model"]} for one in encoders if "encoder_model" in one), {})
    past = {"decoder with past": own["decoder_with_past_model"]} if "decoder_with_past_model" in own else {}
    builds = [{**encoder, "decoder": own["decoder_model"], **past}] if "decoder_model" in own else []
    builds += [{**encoder, "decoder": own["decoder_model_merged"]}] if "decoder_model_merged" in own else []
    builds += [{"decoder": own["model"]}] if "model" in own else []
    return builds, [path for path in files if not any(path in build.values() for build in builds)]


def _model(parts: dict[str, OnnxModel], folder: Path) -> Model:
    decoder = parts["decoder"]
    if "encoder" not in parts and "encoder_hidden_states" in decoder.graph.inputs:
        raise LayerglassError(f"{folder}: {decoder.path.name} reads an encoder's result; add encoder_model.onnx")
    if len(parts) == 1:
        return decoder
    if not token_input(decoder):
        raise LayerglassError(f"{decoder.path}: it takes no tokens; compare the folder's ONNX files one at a time")
    return ExportedParts(parts, str(folder))


class ExportedParts(InParts):
    """One pass, as the whole PyTorch model takes it: the encoder if there is one, and the decoder with no cache."""

    operator_domain = OnnxModel.operator_domain

    def __init__(self, parts: dict[str, OnnxModel], label: str) -> None:
        super().__init__(label)
        self._all = parts
        self.parts = {role: part for role, part in parts.items() if role != "decoder with past"}
        self.folder, self.notes = parts["decoder"].folder, parts["decoder"].notes

    def input_specs(self) -> list[InputSpec]:
        decoder = self.parts["decoder"]
        if "encoder" not in self.parts:
            return decoder.input_specs()
        ids = next(spec for spec in decoder.input_specs() if spec.name == token_input(decoder))
        shape = tuple(
            f"decoder {size}" if at and isinstance(size, str) else size for at, size in enumerate(ids.shape or ())
        )
        return [*self.parts["encoder"].input_specs(), InputSpec(_DECODER_IDS, ids.dtype, shape, limit=ids.limit)]

    def outputs(self, runner: Runner, feeds: Mapping[str, Any]) -> dict[str, Tensor]:
        given = {name: runner.input(name, array) for name, array in feeds.items()}
        if "encoder" not in self.parts:
            return runner.call(self.parts["decoder"], given)
        tokens = given.pop(_DECODER_IDS)
        text = Text(self.parts, runner, given)
        try:
            text.feed(tokens)
        except UnknownCacheError as error:
            raise LayerglassError(f"{self.label}: {error}; compare its ONNX files one at a time") from error
        return {**text.results, "encoder_last_hidden_state": next(iter(text.encoded.values()))}

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        trace = super().trace(feeds, keep_all)
        if later := self._all.get("decoder with past"):
            trace.skipped.append((f"{later.path.name}, which runs only while decoding", len(later.graph.nodes)))
        return trace

    def with_parts(self, parts: dict[str, OnnxModel]) -> ExportedParts:
        other = copy.copy(self)
        other.parts = parts
        return other

    def decoder(self) -> Decoder | None:
        return decoder_of(self, self._all)
