"""A comparison's inputs as a user gives them: as tensors, or as files and media."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from layerglass.base.errors import LayerglassError
from layerglass.runtimes.inputs.files import read_inputs
from layerglass.runtimes.model import Model

GIVEN = "the given input"


class UserInputs(Protocol):
    def as_one(self, folder: str | None) -> Any:
        """`folder` holds the model's tokenizer or processor."""

    def as_sets(self, models: Sequence[Model], mapping: Mapping[str, str]) -> dict[str, Any]:
        """Each set of inputs, by a name for the report."""


@dataclass(frozen=True, slots=True)
class Tensors:
    inputs: Any

    def as_one(self, folder: str | None) -> Any:
        return self.inputs

    def as_sets(self, models: Sequence[Model], mapping: Mapping[str, str]) -> dict[str, Any]:
        """A list of mappings is several sets. Anything else is one."""
        if isinstance(self.inputs, list) and self.inputs and all(isinstance(item, Mapping) for item in self.inputs):
            return {f"inputs[{index}]": item for index, item in enumerate(self.inputs)}
        return {GIVEN: self.inputs}


class Files:
    def __init__(self, specs: Sequence[str], media: Callable[[str | None], Any] = lambda folder: None) -> None:
        """`media` encodes the texts, pictures and sounds with the processor in a folder."""
        self._specs, self._media = specs, media
        # Read now, so that a bad file is refused before the models load.
        self._stored = {spec: read_inputs([spec]) for spec in specs}

    def as_one(self, folder: str | None) -> Any:
        stored = self._stored[self._specs[0]] if len(self._specs) == 1 else read_inputs(self._specs)
        return {**(self._media(folder) or {}), **stored} or None

    def as_sets(self, models: Sequence[Model], mapping: Mapping[str, str]) -> dict[str, Any]:
        folder = models[0].folder or models[1].folder
        if len(self._specs) < 2:
            return {GIVEN: self.as_one(folder)}
        from layerglass.diagnosis.sweep.input_sets import sets_of_files

        return sets_of_files(self._stored, self._media(folder) or {}, models, mapping)


class Texts(Files):
    def __init__(self, texts: str | Sequence[Any], file: Path | None, chat: bool, processor: str | None) -> None:
        from layerglass.runtimes.inputs.media import encode
        from layerglass.runtimes.inputs.texts import as_prompt, read_prompts

        entries = [texts] if isinstance(texts, str) else texts
        prompts = [as_prompt(entry, f"texts[{index}]") for index, entry in enumerate(entries)]
        prompts += read_prompts(file) if file else []
        if not prompts:
            raise LayerglassError("chat has no text to work on; give texts or prompts")
        super().__init__((), lambda folder: encode(processor or folder, prompts, (), (), chat))
