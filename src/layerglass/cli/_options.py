"""Options that several commands share, so that each has one name and one meaning."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from layerglass.base.errors import LayerglassError

Command = TypeVar("Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)


def examples(*commands: str) -> str:
    return "\b\nExamples:\n" + "".join(f"  layerglass {command}\n" for command in commands)


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


input_options = _together(
    click.option(
        "--input", "files", multiple=True, metavar="[NAME=]FILE", help=".npz, .npy, .safetensors, .pt, .json."
    ),
    click.option("--text", "texts", multiple=True, help="A text for the model's tokenizer; repeat it for a batch."),
    click.option("--image", "images", multiple=True, type=PATH, help="A picture for the model's processor."),
    click.option("--audio", "sounds", multiple=True, type=PATH, help="A sound file for the model's processor."),
    click.option("--processor", metavar="NAME", help="Hub name or folder of the tokenizer or processor."),
)
placement_options = _together(
    click.option("--device", metavar="DEVICE", help="Run a PyTorch model on this device, such as cuda."),
    click.option("--dtype", metavar="DTYPE", help="Cast a PyTorch model first."),
    click.option("--provider", metavar="NAME", help="ONNX Runtime provider, such as cuda."),
)


def with_media(inputs: Mapping[str, Any], settings: Mapping[str, Any], folder: str | None) -> dict[str, Any] | None:
    """`inputs`, and the texts, pictures and sounds as the processor in `folder` encodes them. None if all are empty."""
    from layerglass.runtimes.inputs.media import encode

    media = settings["texts"], settings["images"], settings["sounds"]
    encoded = encode(settings["processor"] or folder, *media, settings.get("chat", False)) if any(media) else {}
    return {**encoded, **inputs} or None


def refuse_overwriting(targets: Iterable[Path | None], sources: Iterable[str | Path | None]) -> None:
    """A source may be spelled FILE, NAME=FILE or FILE:NAME."""
    spellings = [str(source) for source in sources if source]
    taken = [
        Path(name) for text in spellings for name in (text, text.partition("=")[2], text.rpartition(":")[0]) if name
    ]
    for target in filter(None, targets):
        if any(_is_same_file(target, other) for other in taken):
            raise LayerglassError(f"{target}: it would overwrite an input or another output; choose another path")
        taken.append(target)


def _is_same_file(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:
        return first.absolute() == second.absolute()
