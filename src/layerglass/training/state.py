"""Gets and sets the state of a model, an optimizer or any other object that a checkpoint holds."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from layerglass.base.errors import LayerglassError, one_line

_Accessors = tuple[Callable[[], Any], Callable[[Any], Any]]
"""The getter and the setter of an object's state."""


def check_savable(objects: Mapping[str, Any]) -> None:
    """Refuses at the start what cannot be saved, since the first checkpoint may be hours away."""
    for name, item in objects.items():
        if hasattr(item, "named_parameters"):
            from layerglass.training.pytorch.shards import is_sharded

            if is_sharded(item):  # Asking one rank alone for its state would hang.
                raise LayerglassError(f"the {name} is sharded; save it with torch.distributed.checkpoint")
        try:
            _accessors(item)
        except TypeError as error:
            raise LayerglassError(f"{name}: {error}; keep plain values in a dictionary, and give that") from error


def state_of(item: Any) -> Any:
    return _accessors(item)[0]()


def restore(objects: Mapping[str, Any], state: Mapping[str, Any], path: object) -> None:
    objects = {name: item for name, item in objects.items() if item is not None}
    if missing := sorted(objects.keys() - state.keys()):
        raise LayerglassError(f"{path}: it holds no state of the {missing[0]}; leave that out")
    for name, item in objects.items():
        try:
            _accessors(item)[1](state[name])
        except (RuntimeError, ValueError, TypeError, LookupError) as error:
            raise LayerglassError(f"{path}: it does not fit this {name} ({one_line(error)})") from error


def unwrapped(model: Any) -> Any:
    """The user's own module inside a compiled or data-parallel one, so that names stay the same."""
    while True:
        kinds = {kind.__name__ for kind in type(model).__mro__}
        if "OptimizedModule" in kinds:
            model = model._orig_mod
        elif kinds & {"DistributedDataParallel", "DataParallel"}:
            model = model.module
        else:
            return model


def _accessors(item: Any) -> _Accessors:
    item = unwrapped(item)
    if isinstance(item, list | tuple):
        parts = [_accessors(each) for each in item]
        return (
            lambda: [get() for get, _ in parts],
            lambda states: [put(state) for (_, put), state in zip(parts, states, strict=True)],
        )
    if hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
        return item.state_dict, item.load_state_dict
    if isinstance(item, Mapping):
        return lambda: dict(item), lambda state: MutableMapping.update(item, state)
    if hasattr(item, "get_state"):  # PyTorch's random generators, and NumPy's older ones.
        return item.get_state, item.set_state
    if hasattr(item, "bit_generator"):
        return lambda: item.bit_generator.state, lambda state: setattr(item.bit_generator, "state", state)
    if isinstance(item, random.Random):
        return item.getstate, item.setstate
    raise TypeError(f"a checkpoint cannot restore this {type(item).__name__}, which has no load_state_dict")
