"""A fault that the replay has found: where it is, and what is known of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from layerglass.base.arrays import Array
from layerglass.graph import Node
from layerglass.locating.anchors import Replay
from layerglass.locating.replay.narrowing import Origin
from layerglass.locating.replay.resync import Pair


class Extent(NamedTuple):
    """The steps that lead to a pair, once the golden computes the `released` values for itself."""

    pair: Pair
    released: frozenset[int]


@dataclass(slots=True)
class Fault:
    step: int
    scope: tuple[str, ...]
    region: list[int]
    """The suspect's steps that the comparison cannot tell apart. `step` is the likeliest."""
    error: float
    expected: float
    explanation: str
    golden_node: str | None = None
    constant: int | None = None
    """The suspect's stored tensor that differs, if that is the cause."""
    precision: str = "float32"
    omits: bool = False
    """The suspect lacks work that the golden does."""
    breaks: bool = False
    """The step makes NaN or Inf."""
    has_wrong_sums: bool = False
    """The step is a product of integers, and its own inputs show that its result is wrong."""
    replay: Replay | None = None
    """The replay without rounding, if the fault shows there. Its cause is then looked for there too."""
    origin: Origin | None = None
    noticed: Pair | None = None
    """The pair at which the replay met the difference, at or after the origin."""
    explained: Extent | None = None
    """Where a cause reproduced the suspect's result."""
    predicted: Array | None = None
    """What the golden gives there once that cause is put into it."""
    weights: tuple[Pair, ...] = ()
    """All the stored tensors that differ at the origin."""
    piece: Node | None = None
    """If `step` stands for several pieces: the first one that is wrong."""
    golden_piece: Node | None = None
    """The same on the golden's side, such as the one of its three projections that a fused layer gets wrong."""
    extent: str = ""
    """A sentence that says which pieces are wrong, if not all are."""
    shown: str | None = None
    """The kind of cause, if the replay itself has shown the one that `explanation` gives."""
