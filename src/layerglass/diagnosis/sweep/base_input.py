"""The given input, taken apart into tensors that can be varied and put together again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layerglass.base.arrays import Array, is_numeric
from layerglass.base.errors import LayerglassError
from layerglass.diagnosis.sweep.dimensions import Axis, Tensors, find_dimensions
from layerglass.diagnosis.sweep.roles import Role, role_of
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.inputs.nesting import leaves, rebuilt
from layerglass.runtimes.model import Model

_MASK = "attention_mask"


def tensors_of(inputs: Mapping[str, Any]) -> dict[str, Array]:
    return {leaf: x for name, thing in inputs.items() for leaf, x in leaves(name, thing) if is_numeric(x)}


class BaseInput:
    """A tensor that was given only by position takes the model's name for it, since a name shows the role."""

    def __init__(self, models: Sequence[Model], inputs: Mapping[str, Any], aliases: Mapping[str, str]) -> None:
        self._models, self._aliases = models, aliases
        self._inputs = _with_mask(models, inputs, aliases)
        given = tensors_of(self._inputs)
        feeds, _ = fit_inputs(models, self._inputs, aliases)
        self._names = {name: name for name in given}
        for own in reversed(feeds):
            self._names.update({origin: name for name, origin in own.origins.items() if _is_position(origin)})
        self.tensors = {self._names[name]: tensor for name, tensor in given.items()}
        self.limits: dict[str, int] = {}
        """For each input that indexes a table, the rows that the golden's has."""
        declared: dict[Axis, str] = {}
        for model, own in zip(models, feeds, strict=True):
            for spec in model.input_specs():
                if (origin := own.origins.get(spec.name, "")) in given:
                    name = self._names[origin]
                    if spec.limit:
                        self.limits.setdefault(name, spec.limit)
                    axes = enumerate(spec.shape or ())
                    declared.update({(name, axis): size for axis, size in axes if isinstance(size, str)})
        self.dimensions = find_dimensions(self.tensors, declared)

    def inputs(self, tensors: Tensors) -> dict[str, Any]:
        def replaced(leaf: str, tensor: Any) -> Any:
            return tensors.get(self._names.get(leaf, leaf), tensor)

        return {name: rebuilt(name, thing, replaced) for name, thing in self._inputs.items()}

    def one_sided_change(self, before: Tensors, after: Tensors, real: Array | None) -> str | None:
        """Names a tensor that changes for one model and that the other never gets. They would then differ by right."""
        try:
            old, new = (fit_inputs(self._models, self.inputs(x), self._aliases)[0] for x in (before, after))
        except LayerglassError:
            return None  # The trial finds out which model refuses it.
        for earlier, feeds, other in zip(old, new, new[::-1], strict=True):
            was = tensors_of(earlier.arguments)
            for name, tensor in tensors_of(feeds.arguments).items():
                if name in was and name in feeds.origins and feeds.origins[name] not in other.origins.values():
                    both = [was[name], tensor]
                    # Positions that are derived from a mask change where it pads, to no effect.
                    if real is not None and tensor.shape == real.shape and role_of(name, tensor) is Role.POSITIONS:
                        both = [x[real] for x in both]
                    if not np.array_equal(both[0], both[1]):
                        return name
        return None


def _is_position(name: str) -> bool:
    return name.partition(".")[0].removeprefix("arr_").isdigit()


def _with_mask(models: Sequence[Model], inputs: Mapping[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    """Models that both can take a mask get one, or padding could not be tried."""
    tensors = tensors_of(inputs)
    feeds, _ = fit_inputs(models, inputs, aliases)
    if not any(spec.name == _MASK for spec in models[0].input_specs()) or feeds[0].origins.get(_MASK) in tensors:
        return dict(inputs)
    ids = next((x for x in tensors.values() if x.ndim == 2 and x.dtype.kind in "iu"), None)
    if ids is None:
        return dict(inputs)
    past = next((x.shape[-2] for name, x in tensors.items() if role_of(name, x) is Role.CACHE), 0)
    masked = {**inputs, _MASK: np.ones((len(ids), past + ids.shape[1]), np.int64)}
    try:
        is_shared = all(_MASK in own.origins.values() for own in fit_inputs(models, masked, aliases)[0])
    except LayerglassError:
        is_shared = False
    return masked if is_shared else dict(inputs)
