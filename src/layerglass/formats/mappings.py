"""What `--map` takes: a pair of names, or a file of them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.limits import LARGEST_TABLE, read_within

MappingSpec: TypeAlias = Mapping[str, str] | str | os.PathLike[str]
"""A mapping, "GOLDEN=SUSPECT", or a JSON or YAML file."""


def read_mapping(spec: MappingSpec) -> Any:
    """Whatever it holds, unchecked."""
    if isinstance(spec, str) and "=" in spec and not os.path.isfile(spec):  # noqa: PTH113 (is_file raises for long names)
        name, _, other = spec.partition("=")
        return {name.strip(): other.strip()}
    return _load(Path(spec)) if isinstance(spec, str | os.PathLike) else spec


def name_pairs(specs: Iterable[MappingSpec]) -> dict[str, str]:
    """The suspect's name for each of the golden's."""
    pairs: dict[str, str] = {}
    for spec in specs:
        stored = read_mapping(spec)
        if not isinstance(stored, Mapping) or not all(isinstance(name, str) for name in (*stored, *stored.values())):
            raise LayerglassError(f'{spec}: not a mapping of names; write {{"golden name": "suspect name"}}')
        pairs.update(stored)
    return pairs


def _load(path: Path) -> Any:
    import yaml

    try:
        content = read_within(path, LARGEST_TABLE)
        # The base loader makes only strings, so a child named 0 or "on" keeps its name.
        return yaml.load(content, yaml.BaseLoader) if path.suffix.lower() in (".yaml", ".yml") else json.loads(content)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise LayerglassError(f"--map {path}: neither GOLDEN=SUSPECT nor a mapping file ({one_line(error)})") from error
