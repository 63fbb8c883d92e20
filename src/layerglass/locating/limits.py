"""The user's own limits on the outputs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

from layerglass.base.errors import LayerglassError


@dataclass(frozen=True, slots=True)
class Limits:
    max_error: float | None = None
    max_kl: float | None = None
    min_top1: float | None = None
    min_cosine: float | None = None
    has_defaults: bool = True
    """False if the outputs may differ by right, as when the user ignores a fault."""

    def __post_init__(self) -> None:
        for name, limit, lowest, highest, wanted in (
            ("error", self.max_error, 0, math.inf, "a relative error such as 0.05"),
            ("KL divergence", self.max_kl, 0, math.inf, "nats, such as 0.05"),
            ("first choices", self.min_top1, 0, 1, "a share from 0 to 1, such as 0.95"),
            ("cosine", self.min_cosine, -1, 1, "a cosine of at most 1, such as 0.99"),
        ):
            if limit is not None and not (isinstance(limit, Real) and lowest <= limit <= highest):
                raise LayerglassError(f"the limit on the {name} is {limit!r}; give {wanted}")
