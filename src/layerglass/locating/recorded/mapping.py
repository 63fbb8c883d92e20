"""Reads `--map`: the pairs of calls that the user gives, which override the alignment."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from layerglass.base.errors import LayerglassError
from layerglass.formats.mappings import MappingSpec, read_mapping

TOP_LEVEL = ("TopLayer", "Cell")


@dataclass(slots=True)
class Overrides:
    names: dict[str, str] = field(default_factory=dict)
    """The suspect's name of a call or a module, and the golden's."""
    optional: set[str] = field(default_factory=set)
    """Those of the names that need not occur. The viewer lists each pair both ways, and for one step only."""
    layers: dict[str, dict[str, str]] = field(default_factory=dict)
    """msprobe's layer mapping: for each class of parent, the suspect's name of a child, and the golden's."""

    def unknown_names(self, golden: Iterable[str | None], suspect: Iterable[str | None]) -> list[str]:
        """What the layer mapping names although it is in none of that side's module paths."""
        pairs = [pair for children in self.layers.values() for pair in children.items()]
        found = []
        for side, (role, paths) in enumerate((("suspect", suspect), ("golden", golden)) if pairs else ()):
            known = " ".join(f".{path}." for path in set(paths))
            found += [f"the {role}'s {pair[side]!r}" for pair in pairs if f".{pair[side]}." not in known]
        return list(dict.fromkeys(found))


def read_overrides(entries: Iterable[MappingSpec]) -> Overrides:
    """Each entry is a mapping from golden names, "GOLDEN=SUSPECT", or a JSON, YAML or .vis.config file."""
    overrides = Overrides()
    for entry in entries:
        stored = read_mapping(entry)
        values = list(stored.values()) if isinstance(stored, Mapping) else [None]
        if all(isinstance(value, str) for value in values):
            if str(entry).lower().endswith(".config"):
                overrides.names.update(stored)
                overrides.optional.update(stored)
            else:
                overrides.names.update({theirs: own for own, theirs in stored.items()})
        elif all(isinstance(v, dict) and all(isinstance(name, str) for name in v.values()) for v in values):
            for parent, children in stored.items():
                overrides.layers.setdefault(parent, {}).update(children)
        else:
            raise LayerglassError(
                f"{entry}: not a mapping of names; give 'golden: suspect' pairs, or msprobe's layer mapping, "
                "with 'suspect: golden' pairs under each class of parent"
            )
    return overrides
