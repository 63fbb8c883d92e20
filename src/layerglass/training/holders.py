"""Takes the state out of a model, an optimizer or whatever else a checkpoint holds, and puts it back."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from layerglass.base.errors import LayerglassError, one_line

_Access = tuple[Callable[[], Any], Callable[[Any], Any]]
"""What gives a holder's state, and what takes it."""


def check_holders(holders: Mapping[str, Any]) -> None:
    """At the start, since the first checkpoint may be hours away."""
    for name, holder in holders.items():
        if hasattr(holder, "named_parameters"):
            from layerglass.training.pytorch.shards import is_sharded

            if is_sharded(holder):  # Asking one rank alone for its state would hang.
                raise LayerglassError(f"the {name} is sharded; save it with torch.distributed.checkpoint")
        try:
            _access(holder)
        except TypeError as error:
            raise LayerglassError(f"{name}: {error}; keep plain values in a dictionary, and give that") from error


def state_of(holder: Any) -> Any:
    return _access(holder)[0]()


def restore(holders: Mapping[str, Any], state: Mapping[str, Any], path: object) -> None:
    holders = {name: holder for name, holder in holders.items() if holder is not None}
    if missing := sorted(holders.keys() - state.keys()):
        raise LayerglassError(f"{path}: it holds no state of the {missing[0]}; leave that out")
    for name, holder in holders.items():
        try:
            _access(holder)[1](state[name])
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


def _access(holder: Any) -> _Access:
    holder = unwrapped(holder)
    if isinstance(holder, list | tuple):
        parts = [_access(each) for each in holder]
        return (
            lambda: [get() for get, _ in parts],
            lambda states: [put(state) for (_, put), state in zip(parts, states, strict=True)],
        )
    if hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict"):
        return holder.state_dict, holder.load_state_dict
    if isinstance(holder, Mapping):
        return lambda: dict(holder), lambda state: MutableMapping.update(holder, state)
    if hasattr(holder, "get_state"):  # PyTorch's random generators, and NumPy's older ones.
        return holder.get_state, holder.set_state
    if hasattr(holder, "bit_generator"):
        return lambda: holder.bit_generator.state, lambda state: setattr(holder.bit_generator, "state", state)
    if isinstance(holder, random.Random):
        return holder.getstate, holder.setstate
    raise TypeError(f"a checkpoint cannot restore this {type(holder).__name__}, which has no load_state_dict")
