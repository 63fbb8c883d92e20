"""What the JSON files beside an exported language model say about running it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.limits import read_within

GENAI_CONFIG = "genai_config.json"


@dataclass(frozen=True, slots=True)
class ExportSettings:
    first_token: int = 0
    """What a decoder starts from, if it has an encoder."""
    max_length: int | None = None


def settings_beside(path: Path) -> ExportSettings:
    """Hugging Face repositories keep their exports one folder below the configuration."""
    folder = path.absolute().parent
    genai = genai_model(folder)
    names = ("generation_config.json", "config.json")
    configs = [_read(home / name) for home in (folder, folder.parent) for name in names]

    def number(key: str, *sections: Any) -> int | None:
        values = (section.get(key) for section in sections if isinstance(section, dict))
        return next((value for value in values if isinstance(value, int)), None)

    return ExportSettings(number("decoder_start_token_id", genai, *configs) or 0, number("context_length", genai))


def genai_model(folder: Path) -> dict[str, Any]:
    """The section "model" of ONNX Runtime GenAI's configuration, or nothing if the folder has none."""
    path = folder / GENAI_CONFIG
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(read_within(path))["model"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise LayerglassError(f"{path}: no configuration of a model ({one_line(error)}); build it again") from error


def _read(path: Path) -> Any:
    """Any program may have a file of that name, so one that cannot be read is not the model's."""
    try:
        return json.loads(read_within(path)) if path.is_file() else None
    except (OSError, ValueError, RecursionError, LayerglassError):
        return None
