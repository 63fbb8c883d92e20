"""Decides whether several input files are the parts of one input, or separate inputs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.runtimes.inputs.files import read_inputs
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.inputs.nesting import leaves
from layerglass.runtimes.model import Model

_SIDE_INPUT = re.compile(r"mask|label|target|position|type|length", re.IGNORECASE)


def sets_of_files(
    files: Mapping[str, dict[str, Any]], shared: Mapping[str, Any], models: Sequence[Model], aliases: Mapping[str, str]
) -> dict[str, dict[str, Any]]:
    """Each set of inputs, by the files that it comes from. `shared` goes into all of them."""
    # Tensors with no names take the positions after those of the files before them, so they never clash.
    names = {spec: {name for name in stored if not name.isdigit()} for spec, stored in files.items()}
    counts = Counter(name for own in names.values() for name in own)
    overlapping = [spec for spec in files if any(counts[name] > 1 for name in names[spec])]
    groups: list[list[str]] = []
    for spec in overlapping:
        if not groups or any(names[spec] & names[earlier] for earlier in groups[-1]):
            groups.append([])
        groups[-1].append(spec)
    if groups:
        common = [spec for spec in files if spec not in overlapping]
        return {" + ".join(group): {**shared, **read_inputs([*group, *common])} for group in groups}
    together = {**shared, **read_inputs(list(files))}
    alone = {spec: {**shared, **stored} for spec, stored in files.items()}
    if _alike(list(files.values())) and not _all_used(together, models, aliases):
        return alone
    return {" + ".join(files): together}


def _alike(files: list[dict[str, Any]]) -> bool:
    """Whether one file could stand in for another, as cat.npy does for dog.npy and mask.npy does not for ids.npy."""
    forms = {
        tuple((x.ndim, x.dtype.kind in "iu", bool(_SIDE_INPUT.search(name))) for name, x in leaves("", stored))
        for stored in files
    }
    return len(forms) == 1


def _all_used(inputs: dict[str, Any], models: Sequence[Model], aliases: Mapping[str, str]) -> bool:
    try:
        feeds, _ = fit_inputs(models, inputs, aliases)
    except LayerglassError:
        return False
    used = {origin for own in feeds for origin in own.origins.values()}
    return all(leaf in used for name, thing in inputs.items() for leaf, _ in leaves(name, thing))
