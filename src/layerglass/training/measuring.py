"""Update ratios, gradient norms and samples for histograms, of PyTorch's tensors or anything that NumPy reads."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from layerglass.base.arrays import widened
from layerglass.training.payloads import as_array, is_torch

if TYPE_CHECKING:
    from layerglass.training.loop import Training

OF_UPDATES = frozenset({"update_ratios", "updates"})
OF_STEP = OF_UPDATES | {"gradient_norms", "gradients", "parameters"}
"""The measures that are taken around the optimizer's step."""

Collected = tuple[dict[str, float], dict[str, Any], set[str]]
"""Scalars and histogram samples by tag, and the measures that are still due."""

_SAMPLE = 2**14


def probe_for(training: Training, order: int) -> Any:
    if isinstance(training.model, Mapping):
        return _ArrayProbe(order)
    from layerglass.training.pytorch.layer_statistics import LayerStatistics

    return LayerStatistics(training, order)


def sample_of(tensor: Any) -> Any:
    """A copy of evenly spaced elements. The stride shares no factor with the size, so it visits every column."""
    flat = tensor.reshape(-1)
    stride = max(math.ceil(len(flat) / _SAMPLE), 1)
    while stride > 1 and math.gcd(stride, len(flat)) > 1:
        stride += 1
    return flat[::stride].clone() if is_torch(flat) else flat[::stride].copy()


def ratios(sizes: Mapping[str, float], moves: Mapping[str, float]) -> dict[str, float]:
    """A parameter that moves off zero has no ratio, and none is made up for it."""
    return {
        f"update_ratio/{name}": move and move / sizes[name] for name, move in moves.items() if sizes[name] or not move
    }


def gradient_norms(norms: Mapping[str, float], total: str = "gradient_norm") -> dict[str, float]:
    each = {f"gradient_norm/{name}": norm for name, norm in norms.items()}
    return {total: math.hypot(*norms.values()), **each} if norms else {}


def flattened(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, item in tree.items():
        if isinstance(item, Mapping | list | tuple):
            found |= flattened(item if isinstance(item, Mapping) else dict(enumerate(item)), f"{prefix}{name}.")
        elif item is not None:
            found[f"{prefix}{name}"] = item
    return found


class _ArrayProbe:
    """For a model that is a mapping of arrays. An update is whatever changed between two calls of `step`."""

    def __init__(self, order: int) -> None:
        self._order = order
        self._due: set[str] = set()
        self._before: dict[str, Any] = {}

    def arm(self, training: Training, due: set[str]) -> None:
        self._due = due
        self._before = {name: np.array(x) for name, x in _arrays(training.model).items()} if due & OF_UPDATES else {}

    def collect(self, training: Training) -> Collected:
        now = _arrays(training.model)
        gradients = _arrays(training.gradients or {})
        updates = {name: now[name] - before for name, before in self._before.items()}
        scalars: dict[str, float] = {}
        if "update_ratios" in self._due:
            scalars |= ratios(_norms(self._before, self._order), _norms(updates, self._order))
        if "gradient_norms" in self._due:
            scalars |= gradient_norms(_norms(gradients, 2))
        sources = {"parameters": now, "gradients": gradients, "updates": updates}
        due = (kind for kind in sources if kind in self._due)
        return scalars, {f"{kind}/{name}": sample_of(x) for kind in due for name, x in sources[kind].items()}, set()

    def close(self) -> None:
        self._before = {}


def _arrays(tree: Mapping[Any, Any]) -> dict[str, Any]:
    return {name: widened(as_array(item)) for name, item in flattened(tree).items()}


def _norms(arrays: Mapping[str, Any], order: int) -> dict[str, float]:
    with np.errstate(all="ignore"):
        return {name: float(np.linalg.norm(x.ravel().astype(np.float64), order)) for name, x in arrays.items()}
