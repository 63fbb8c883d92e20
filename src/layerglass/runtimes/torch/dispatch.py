"""Describes the operator calls that a `TorchDispatchMode` sees.

Three tracers share this file, `scopes` and `memory`. They differ in what they may do to a run:
`recorder` (for `diff`) may change it, and keeps kernels that run again; `capture` must change no bit of it, and writes
to disk; the search for a NaN in training keeps only where each NaN came from.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from layerglass.runtimes.torch.private import HigherOrderOperator, schema_of
from layerglass.runtimes.trace import Kind

_MOVES = """_to_copy _unsafe_view cat clone constant_pad_nd copy embedding flip gather index index_select masked_select
pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d repeat replication_pad1d replication_pad2d roll
select_backward slice_backward stack unsafe_split unsafe_split_with_sizes squeeze unsqueeze transpose t"""
_SHAPES = "full_like new_full new_ones new_zeros ones_like zeros_like zero"
_KINDS = {**dict.fromkeys(_MOVES.split(), Kind.MOVE), **dict.fromkeys(_SHAPES.split(), Kind.SHAPE)}
_PLACES = tuple(map(str, range(32)))
# What these return is a window of known memory, whose value is worked out when it is read.
_ALIASES = ("detach", "alias", "lift_fresh", "as_strided", "as_strided_", "set_", "resize_", "record_stream")


@dataclass(frozen=True, slots=True)
class Operator:
    """What follows from an operator's name and schema."""

    name: str
    domain: str
    kind: Kind
    is_view: bool
    is_ignored: bool
    allocates: bool
    """It returns memory that holds leftover bytes, which differ between runs and may read as NaN."""
    written: tuple[tuple[int, str], ...]
    """The position and name of each argument that is changed in place."""
    parameters: tuple[str, ...]

    def effect(self, settings: Mapping[str, Any]) -> tuple[Kind, bool]:
        """The kind of one call, and whether it changes the data of an argument."""
        kind = Kind.MOVE if self.name == "native_dropout" and not settings.get("train") else self.kind
        return kind, (bool(self.written) and kind is not Kind.MOVE) or self.name == "copy_"

    @property
    def hides_writes(self) -> bool:
        """It changes statistics, noise or a workspace among its arguments without declaring that."""
        return "batch_norm" in self.name or "rrelu" in self.name or "rnn" in self.name

    def finishes_later(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """It may go on writing after it has returned, as a collective or a copy that does not block."""
        if "c10d" in self.domain or self.domain == "fsdp":
            return True
        return bool(kwargs.get("non_blocking")) or (self.name == "copy_" and len(args) > 2 and bool(args[2]))

    def results(self, result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        """What a call returned, and what it wrote without returning it."""
        made = tensors_in(result)
        for position, name in self.written:
            written = tensors_in(args[position] if position < len(args) else kwargs.get(name))
            made += [tensor for tensor in written if not any(tensor is other for other in made)]
        return made


@functools.cache
def describe(function: Any) -> Operator:
    if is_higher_order(function):
        return Operator(function.name(), "higher_order", Kind.ARITHMETIC, False, False, False, (), _PLACES)
    arguments = schema_of(function).arguments
    domain, _, name = schema_of(function).name.partition("::")
    written = tuple((i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write)
    kind = Kind.MOVE if function.is_view else _KINDS.get(name.rstrip("_"), Kind.ARITHMETIC)
    # Attention and recurrent operators are tagged as random for the sake of a dropout that is usually off.
    if torch.Tag.nondeterministic_seeded in function.tags and not any(w in name for w in ("attention", "rnn", "lstm")):
        kind = Kind.RANDOM
    ignored, allocates = name in _ALIASES or domain == "profiler", name.startswith(("empty", "new_empty"))
    return Operator(name, domain, kind, function.is_view, ignored, allocates, written, tuple(a.name for a in arguments))


def is_higher_order(function: Any) -> bool:
    """It takes functions among its arguments, as `torch.cond` and `flex_attention` do."""
    return isinstance(function, HigherOrderOperator)


def tensors_in(result: Any) -> list[torch.Tensor]:
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in tensors_in(item)]
    return [result] if isinstance(result, torch.Tensor) else []


def is_setting(argument: Any) -> bool:
    """Whether it is a number, a text or a list of numbers."""
    if isinstance(argument, list | tuple):
        return all(isinstance(item, int | float) for item in argument)
    return isinstance(argument, int | float | str)
