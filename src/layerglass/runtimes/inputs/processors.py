"""Finds the tokenizer or processor that belongs to a model's file."""

from __future__ import annotations

from pathlib import Path

_MARKERS = ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json")


def processor_folder(path: Path) -> str | None:
    """Hugging Face repositories keep their exports one folder below the tokenizer."""
    homes = (path.absolute().parent, path.absolute().parent.parent)
    return next((str(home) for home in homes if any((home / name).exists() for name in _MARKERS)), None)
